"""A frozen backbone's features are computed once, and the cache never changes a result."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gigatrain.train.scoring import Scorer
from torch.testing import assert_close

from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.features.cache import FeatureCache
from gigatrain.features.spool import Spool
from gigatrain.features.vectors import RawBag
from gigatrain.train import frozen
from gigatrain.train.trainer import Trainer
from tests.support.encoders import save_timm
from tests.support.project import weights

FROZEN = "model.tune=none data.mpp=1"


@pytest.fixture
def encoded(run, tmp_path, monkeypatch):
    """The names of the images whose features were computed."""
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path / "kept"))
    monkeypatch.setattr("gigatrain.report.training.Reporter.write", lambda *_: None)
    monkeypatch.setattr("gigatrain.train.trainer.Trainer.report_heatmaps", lambda _: None)
    Path("slides.csv").write_text(
        "image,label,split\n0.tiff,a,train\n1.tiff,b,train\n2.tiff,a,val\n"
    )
    names, encode = [], frozen.encode

    def counted(runner, image, on_tile):
        names.append(Path(image._name).name)
        return encode(runner, image, on_tile)

    monkeypatch.setattr(frozen, "encode", counted)
    return names


def scorer_of(settings):
    return Trainer(load_config(Path("run.yaml"), f"{FROZEN} {settings}".split()), Job()).scorer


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
    assert encoded[3:].count("0.tiff") == 1 and encoded[3:].count("1.tiff") == 3
    assert sum(file.stat().st_size for file in Path("kept/features").glob("*.f32")) <= limit
    for other in ("warm", "small"):
        assert_close(weights(other), weights("cold"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    ["memory.tile=40 model.heads=2", "model.pooling=max", "model.patch=16 memory.tile=16"],
)
def test_pooling_kept_features_equals_the_whole_network(settings, encoded):
    scorer = scorer_of(settings)
    module = scorer.runner.module
    batch = scorer.study.whole(scorer.study.dataset.cases[0])
    loss = scorer.forward(batch, None)[0].sum()
    pixels = torch.from_numpy(scorer.study.arguments(batch)[0][:])[None].to(loss.device)
    plain = scorer.study.task.loss(module(pixels), batch.cases)[0].sum()
    trained = [p for p in module.parameters() if p.requires_grad]
    assert_close(
        (loss, *torch.autograd.grad(loss, trained)), (plain, *torch.autograd.grad(plain, trained))
    )
    mask = module.features(pixels)[1]
    assert scorer.prepared(batch)[1][0].count == mask.sum() < mask.numel()
    assert encoded == ["0.tiff"]


def test_the_key_has_all_that_features_depend_on(encoded):
    def key(settings=""):
        scorer = scorer_of(settings)
        return scorer._key(scorer.study.dataset.cases[0].images[0])

    first = key()
    assert key("model.pooling=mean train.lr=0.1 memory.device=1GiB") == first
    changes = "data.mpp=2 data.source_mpp=0.6 data.background=keep model.pool_background=true data.intensity=percentiles train.seed=1 train.precision=fp16 model.patch=32"
    keys = [first, *map(key, changes.split())]
    shutil.copy("4.tiff", "0.tiff")
    assert len({*keys, key()}) == len(keys) + 1


def test_augmentation_that_is_asked_for_is_kept(run, encoded):
    assert load_config(Path("run.yaml"), ["model.tune=none"]).data.augment is False
    assert load_config(Path("run.yaml"), ["model.tune=lora"]).data.augment is True
    run(f"fit run.yaml {FROZEN} data.augment=true train.epochs=2")
    assert encoded == ["2.tiff"]
    assert type(scorer_of("model.tune=1")) is Scorer


def filled(seed, extent=(5, 7, 6)):
    values = np.random.default_rng(seed).normal(size=(4, *extent)).astype(np.float32)
    spool = Spool(values.shape, values.dtype, None)
    for span in ((4, extent[-1]), (0, 4)):
        spool.write((*((0, n) for n in extent[:-1]), span), values[..., slice(*span)])
    return spool, values


def test_a_spool_keeps_the_foreground_in_row_order():
    spool, values = filled(0)
    mask = values[-1] > 0
    np.testing.assert_array_equal(
        np.concatenate([v for _, v in spool.pieces()]), values[:3, mask].T
    )
    box = slice(None), slice(1, 4), slice(2, 7), slice(3, 6)
    np.testing.assert_array_equal(spool[box], np.concatenate([values[:3] * mask, mask[None]])[box])


def test_entries_that_are_cut_old_or_abandoned(tmp_path, monkeypatch):
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path))
    monkeypatch.setenv("GIGATRAIN_CACHE_SIZE", "2kB")
    (spool, values), folder = filled(1), tmp_path / "features"
    bag = RawBag("old", *FeatureCache().add("old", spool), 3, 3)
    (folder / "killed.part").write_bytes(bytes(1500))
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    (cache := FeatureCache()).add("new", spool).file.close()
    assert sorted(file.name for file in folder.iterdir()) == ["new.f32", "total"]
    np.testing.assert_array_equal(bag[:, :, 0, 0], values[:3, values[-1] > 0])  # though removed
    os.truncate(folder / "new.f32", 12 * 5 + 8)
    assert cache.find("new", 3) is None
    monkeypatch.setenv("GIGATRAIN_CACHE", str(folder / "new.f32"))  # which cannot be a folder
    with (cache := FeatureCache()).locked("key"):
        assert RawBag("", *cache.add("key", spool), 3, 3).count == spool.count


def test_runs_share_the_limit_and_list_the_folder_once_each(tmp_path, monkeypatch):
    spool, folder = filled(1)[0], tmp_path / "features"
    monkeypatch.setenv("GIGATRAIN_CACHE", str(tmp_path))
    monkeypatch.setenv("GIGATRAIN_CACHE_SIZE", f"{4 * (12 * spool.count + 8)}B")

    def add(cache, key):
        cache.add(key, spool).file.close()
        return "".join(sorted(path.stem for path in folder.glob("*.f32")))

    for age, key in enumerate("abc"):
        add(FeatureCache(), key)
        os.utime(folder / f"{key}.f32", (age, age))
    first, second, surveys, survey = FeatureCache(), FeatureCache(), [], FeatureCache._survey
    monkeypatch.setattr(FeatureCache, "_survey", lambda own: surveys.append(own) or survey(own))
    assert add(first, "d") == "abcd"
    assert add(second, "e") == "bcde"
    first.find("b", 3).file.close()
    assert add(first, "f") == "bdef"
    assert add(second, "g") == "bdef"
    assert surveys == [first, second]
    shutil.rmtree(folder)
    assert add(second, "g") == "g"
