"""What the recipe for pooled tasks chooses, from a summary of the data."""

from pathlib import Path

import pytest

from gigatrain.config.conditions import DataSummary
from gigatrain.config.files import apply_override, make_config
from gigatrain.config.resolve import resolve


def chosen(cases, overrides=""):
    settings = {"task": "classification", "data": {"table": "cases.csv"}, "output": "run"}
    for override in overrides.split():
        apply_override(settings, override)
    kind = "features" if "data.features" in overrides else "slide"
    return resolve(make_config(settings, "test", Path("/")), DataSummary(kind, 2, cases))


@pytest.mark.parametrize("vectors", ["data.features=file", "model.tune=none"])
@pytest.mark.parametrize(
    ("cases", "batch", "epochs"), [(10, 1, 30), (100, 4, 20), (640, 32, 25), (50_000, 32, 3)]
)
def test_vectors_get_batches_and_a_short_run(vectors, cases, batch, epochs):
    spec = chosen(cases, vectors)
    assert (spec.train.batch_size, spec.train.epochs, spec.train.lr) == (batch, epochs, 1e-3)
    assert (spec.model.heads, spec.model.standardize) == (4, True)
    assert (spec.train.schedule, spec.train.warmup) == ("cosine", pytest.approx(epochs / 10))


def test_a_tuned_backbone_gets_one_image_at_a_time():
    spec = chosen(100)
    assert (spec.train.batch_size, spec.train.epochs, spec.train.lr) == (1, 10, 1e-4)
    assert not spec.model.standardize


def test_given_keys_win():
    given = "train.epochs=50 train.batch_size=1 train.lr=0.5 model.heads=1 model.standardize=false"
    spec = chosen(640, f"data.features=file {given}")
    assert (spec.train.epochs, spec.train.batch_size, spec.train.lr) == (50, 1, 0.5)
    assert (spec.model.heads, spec.model.standardize, spec.train.warmup) == (1, False, 5)


def test_the_backbone_is_trained_after_any_frozen_epochs():
    assert chosen(600, "train.freeze_epochs=5").train.epochs == 5 + chosen(600).train.epochs
