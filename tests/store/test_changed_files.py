"""A run notices that its images, its code, its model or its checkpoint have changed."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest

from gigatrain import Error, load
from gigatrain.store import checkpoint
from gigatrain.store.run import WEIGHTS
from tests.support import packaged
from tests.support.packaged import FIT, VOXELS, contents
from tests.support.project import weights

project, fitted, volumes, warnings = (
    packaged.project,
    packaged.fitted,
    packaged.volumes,
    packaged.warnings,
)


def test_fit_notices_changed_images_and_masks(volumes, warnings):
    line = "fit v.yaml train.epochs=2 output=runs/run"
    for name in "v0.nii.gz", "m1.nii.gz":
        saved, image = Path(name).read_bytes(), nibabel.load(name)
        nibabel.save(nibabel.Nifti1Image(np.flip(image.dataobj, 0), image.affine), name)
        assert f"changed since: {name}." in volumes(line, fails=True)
        Path(name).write_bytes(saved)
    Path("runs/run/sources.json").rename("sources.json")  # as an earlier release left it
    warnings.clear()
    volumes("fit v.yaml train.epochs=1 output=runs/run")
    assert "since the checkpoint: v0.nii.gz, m1.nii.gz." in warnings[-1]
    Path("sources.json").replace("runs/run/sources.json")
    Path("voxels.py").write_text(VOXELS + "# changed\n")
    assert volumes(line).startswith("epoch 2") and "voxels.py:make has changed" in warnings[-1]


def test_fit_notices_a_deleted_model_and_an_outdated_evaluation(fitted, warnings, monkeypatch):
    before = contents("runs/run/model")
    fitted("evaluate runs/run")
    shutil.rmtree("runs/run/model")
    fitted(FIT)
    assert contents("runs/run/model") == before and "is missing" in warnings[0]
    assert Path("runs/run/evaluation/val/metrics.csv").exists()  # the model is the same
    monkeypatch.setattr("gigatrain.report.epochs._rank", lambda _, row: -row["epoch"])
    fitted(f"{FIT} train.epochs=2")
    Path("runs/run/model/model.json").unlink()
    fitted(f"{FIT} train.epochs=2")
    assert contents("runs/run/model") == before
    shutil.rmtree("runs/run/model")
    assert "after the best epoch, 1" in fitted(f"{FIT} train.epochs=2", fails=True)


def test_one_changed_byte_in_a_checkpoint_or_a_model_is_found(fitted):
    last, model = Path("runs/run") / checkpoint.LAST, Path("runs/run") / WEIGHTS
    assert set(weights("runs/run")) == {"0.weight", "0.bias"}  # any reader still opens it
    data = last.read_bytes()
    for damaged in data[:-1] + bytes([data[-1] ^ 1]), data.replace(b'epoch\\": 1', b'epoch\\": 3'):
        last.write_bytes(damaged)
        assert "last.safetensors is damaged" in fitted(FIT, fails=True)
    data = model.read_bytes()
    model.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(Error, match="checksum"):
        load("runs/run")
