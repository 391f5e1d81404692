"""The config.yaml that a run writes gives the run's values again, without an error or a warning."""

from dataclasses import replace
from pathlib import Path

import pytest

from gigatrain.config import keys
from gigatrain.config.conditions import DataSummary
from gigatrain.config.files import as_yaml, load_config
from gigatrain.config.resolve import resolve, with_network
from gigatrain.config.schema import Model
from tests.support.studies import config_of, spec_of

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
PLANAR = [DataSummary("slide", 2), DataSummary("xray", 2, skips_background=False)]
VOLUMES = [
    DataSummary("ct", 3, table_names_validation=True),
    DataSummary("ct", 3, cases=80, size=(600, 512, 512), spacing=(1, 1, 1)),
]
# The dense recipe chooses only for images that have a size.
ALL = [*PLANAR, DataSummary("picture", 2, cases=50, size=(3000, 4000)), *VOLUMES]
SEGMENT, TRANSLATE = "task=segmentation", "task=translation"


def assert_reads_back(config, spec, folder):
    (path := folder / "config.yaml").write_text(as_yaml(spec.as_settings(folder)), "utf-8")
    stored = load_config(path)
    assert not list(keys.warnings(config, spec.summary)), "the test's own config has an idle key"
    assert not list(keys.warnings(stored, spec.summary))
    again = resolve(stored, spec.summary)
    assert again.values() == spec.values() and again.input_statistics == spec.input_statistics
    assert (again.data.table, again.output) == (spec.data.table, spec.output)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_the_example_configs(path, tmp_path):
    config = load_config(path)
    for summary in VOLUMES if path.stem == "hippocampus" else ALL:
        assert_reads_back(config, resolve(config, summary), tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=tiny data.augment=false train.optimizer=sgd",
        "data.crop=8",
        "data.crop=8 data.crops=3",
        "data.label=[a,b] data.foreground=fg data.where.site=007",
        "data.bag=exam data.covariates=[age,sex] data.score_by=patient",
        "data.folds=3 data.fold=all data.patient=false",
        "data.folds=site data.fold=1",
        "data.image=[t1,t2] data.intensity=[zscore,[0,9]]",
        "data.source_mpp=column data.spacing=stored",
        "model.tune=none",
        "model.tune=2 model.start_from=earlier model.pretrained=weights/a.pt",
        "model.pooling=max train.balance=true train.class_weights.1=2",
        "model=nets/a.py:make model.args.deep_supervision=true",
        "model=nets.py:make model.tune=none",
        "model.backbone=nets.py:make model.patch=32 model.tune=none",
        "train.loss=losses.py:make train.logger=logs.py:make train.logger_args.name=1e3",
        "memory.device=2GB memory.scratch=here",
        "task=regression data.label=[a,b]",
        "task=survival data.time=t data.censored=c",
        "task=mixed data.targets.a=regression data.time=t data.event=e",
        SEGMENT,
        f"{SEGMENT} train.batch_size=2",
        f"{SEGMENT} data.crop=8",
        f"{SEGMENT} data.crop=8 data.crops=1",
        f"{SEGMENT} data.crop=8 train.batch_size=4",
        f"{SEGMENT} data.crop=8 data.outside=ignore data.regions.any=[1,2]",
        f"{SEGMENT} model=nets.py:make model.args.deep_supervision=true",
        f"{SEGMENT} model=resnet18 model.tune=none",
        TRANSLATE,
        f"{TRANSLATE} data.crop=8 data.crops=2 train.loss=mse",
        f"{TRANSLATE} model=nets.py:make translation.adversarial=0.01",
        f"{TRANSLATE} translation.kind=unpaired translation.adversarial=0",
        f"{TRANSLATE} translation.kind=reconstruction",
    ],
)
def test_other_configs(overrides, tmp_path):
    config = config_of(overrides)
    for summary in ALL:
        assert_reads_back(config, resolve(config, summary), tmp_path)


@pytest.mark.parametrize(
    "overrides", ["", "data.patches=4", "model=nets.py:make", "model.tune=none"]
)
def test_configs_of_feature_files(overrides, tmp_path):
    config = config_of(f"data.features=f {overrides}")
    summary = DataSummary("features", 2, skips_background=False)
    assert_reads_back(config, resolve(config, summary), tmp_path)


@pytest.mark.parametrize(
    ("overrides", "built"),
    [
        ("model=uni", Model(patch=256)),
        ("model=uni model.tune=none", Model(patch=256)),
        ("model=uni model.tune=lora", Model(patch=256)),
        ("data.patches=4", Model(patch=256)),
        (f"{SEGMENT} model=nets.py:make", Model(multiple=(2, 4))),
    ],
)
def test_values_that_the_network_decides(overrides, built, tmp_path):
    config = config_of(overrides)
    for summary in (replace(summary, has_validation=False) for summary in PLANAR):
        spec = with_network(resolve(config, summary), built, built.patch is not None)
        assert_reads_back(config, spec, tmp_path)


def test_the_config_has_the_resolved_values(tmp_path):
    settings = spec_of(f"{SEGMENT} data.crop=8 data.crops=3", "ct", 3).as_settings(tmp_path)
    data, model, train = (settings[name] for name in ("data", "model", "train"))
    assert (data["crop"], data["augment"]["rotate"], data["background"]) == ([8] * 3, 10, "keep")
    assert (model["name"], model["norm"]) == ("unet", "none")
    assert (train["lr"], train["weight_decay"], train["batch_size"]) == (1e-3, 0.01, 2)


def test_values_are_replaced_one_by_one():
    spec = spec_of("data.crop=8")
    changes = {"train.lr": 0.5, "data.augment.stain": 0.3, "data.crop": [4, 6]}
    assert spec.with_values(changes).values() == spec.values() | changes
    assert spec.with_values({"data.augment": False}).data.augment is False
