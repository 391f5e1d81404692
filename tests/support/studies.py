"""Specs, preprocessing and opened images, for tests that need no training."""

from pathlib import Path

from gigatrain.config.conditions import DataSummary
from gigatrain.config.files import apply_override, make_config
from gigatrain.config.resolve import resolve
from gigatrain.data.cases import Case, ImageFiles
from gigatrain.data.inputs import measuring
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.infer.ensemble import load_model
from gigatrain.store.run import Run


def config_of(overrides, **data):
    """The config of these `key=value` pairs, for a table that need not exist."""
    settings = {"task": "classification", "data": {"table": "t.csv"} | data, "output": "run"}
    for override in overrides.split():
        apply_override(settings, override)
    return make_config(settings, "test", Path.cwd())


def spec_of(overrides, kind="slide", rank=2):
    return resolve(config_of(overrides), DataSummary(kind, rank))


def settled(pyramids, **data):
    """The preprocessing of a study of these images, as it is read back from the model."""
    config = config_of("", **data)
    spec = resolve(config, measuring.summarize(config.data, pyramids, {}))
    preprocessing = measuring.measure(spec.data, pyramids, {}, spec.summary, by_names=False)
    return Preprocessing.model_validate_json(preprocessing.model_dump_json())


def opened_by(run, path):
    """The images of a file, as a run's model prepares them."""
    model = load_model([Run.open(Path(run))], False)
    return model.open(Case(0, (ImageFiles((Path(path),)),))).images
