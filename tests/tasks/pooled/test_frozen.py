"""A frozen backbone's features are computed once, and the cache never changes a result."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from gigatrain.config.files import load_config
from gigatrain.tasks.pooled import frozen
from tests.support.encoders import save_timm
from tests.support.pooled import keep_three_slides, skip_report, step_of
from tests.support.project import weights

FROZEN = "model.tune=none data.mpp=1"


@pytest.fixture
def encoded(run, tmp_path, monkeypatch):
    """The names of the images whose features were computed."""
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path / "kept"))
    skip_report(monkeypatch)
    keep_three_slides()
    names, encode = [], frozen.encode

    def counted(function, image, session):
        names.append(Path(image._name).name)
        return encode(function, image, session)

    monkeypatch.setattr(frozen, "encode", counted)
    return names


def test_cold_warm_and_small_caches_train_alike(run, encoded, monkeypatch):
    save_timm(Path("encoder"))
    line = f"fit run.yaml {FROZEN} model=encoder model.standardize=true train.epochs=2"
    run(f"{line} output=cold")
    assert sorted(encoded) == ["0.tiff", "1.tiff", "2.tiff"]
    run(f"{line} output=warm")
    run("evaluate warm")
    assert len(encoded) == 3
    limit = max(file.stat().st_size for file in Path("kept/features").glob("*.f32"))
    shutil.rmtree("kept")
    monkeypatch.setenv("GIGATRAIN_CACHE_SIZE", f"{limit}B")
    run(f"{line} output=small")
    # What finds no room is computed for the baseline, for standardising, and in each epoch.
    assert sorted(encoded[3:].count(name) for name in ("0.tiff", "1.tiff")) == [1, 4]
    assert sum(file.stat().st_size for file in Path("kept/features").glob("*.f32")) <= limit
    for other in ("warm", "small"):
        assert_close(weights(other), weights("cold"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    ["memory.tile=40 model.heads=2", "model.pooling=max", "model.patch=16 memory.tile=16"],
)
def test_pooling_kept_features_equals_the_whole_network(settings, encoded):
    step = step_of(f"{FROZEN} {settings}")
    module, case = step.module, step.study.dataset.cases[0]
    (loss,) = step.losses(batch := step.study.whole(case))
    (image,) = step.objective.as_module(batch)[1]
    pixels = torch.from_numpy(image[:])[None].to(loss.device)
    plain = step.study.task.losses(module(pixels), [case])[0]
    trained = [p for p in module.parameters() if p.requires_grad]
    assert_close(
        (loss, *torch.autograd.grad(loss, trained)), (plain, *torch.autograd.grad(plain, trained))
    )
    mask = module.encode(pixels)[1]
    vectors = step.objective.backbone.vectors(case.only_image, image, image, step.session)
    assert vectors.count == mask.sum() < mask.numel()
    assert encoded == ["0.tiff"]


def test_the_key_has_all_that_features_depend_on(encoded):
    def key(settings=""):
        step = step_of(f"{FROZEN} {settings}")
        return step.objective.backbone._key(step.study.dataset.cases[0].only_image, step.session)

    first = key()
    assert key("model.pooling=mean train.lr=0.1 memory.device=1GiB") == first
    changes = "data.mpp=2 data.source_mpp=0.6 data.background=keep model.pool_background=true data.intensity=percentiles train.seed=1 train.precision=fp16 model.patch=32"
    keys = [first, *map(key, changes.split())]
    shutil.copy("4.tiff", "0.tiff")
    assert len({*keys, key()}) == len(keys) + 1


def test_augmentation_that_is_asked_for_is_kept(run, encoded):
    assert load_config(Path("run.yaml"), ["model.tune=none"]).data.augment is False
    assert load_config(Path("run.yaml"), ["model.tune=lora"]).data.augment is True
    assert not step_of(f"{FROZEN} data.augment=true").objective.caches_features
    run(f"fit run.yaml {FROZEN} data.augment=true train.epochs=2")
    assert encoded == ["0.tiff", "1.tiff", "2.tiff"]  # once, for the baseline and for validation
    assert step_of("model.tune=1").objective.backbone is None
