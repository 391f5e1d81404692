"""Outputs are averaged over sliding windows, mirror images and models."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference

import gigatrain
from gigatrain.distributed.progress import Progress
from gigatrain.images.storage.arrays import InMemory
from gigatrain.tasks.dense.averaging import averaged
from gigatrain.tasks.prediction import Inference
from gigatrain.tasks.segmentation.ranking import STEPS
from tests.support.project import rows, weights
from tests.support.segmentation import configure
from tests.support.studies import opened_by


@pytest.mark.slow
def test_a_run_on_crops_resumes_and_predicts_in_windows(run):
    configure(
        data="crop: 12, crops: 2, regions: {any: [1, 2], dark: [2]}",
        train="images_per_step: 2, schedule: constant, warmup: 0",
    )
    run("fit seg.yaml")
    run("fit seg.yaml train.epochs=2")
    run("fit seg.yaml train.epochs=2 output=straight")
    assert all(torch.equal(v, weights("straight")[k]) for k, v in weights("runs/seg").items())
    assert {"val_dice_any", "val_dice_dark"} < rows("straight/metrics.csv")[0].keys()
    run("evaluate straight")
    run("evaluate straight --windows --largest")
    found = {row["metric"]: row["value"] for row in rows("straight/evaluation/val/metrics.csv")}
    assert float(found["dice"]) == pytest.approx(
        max(float(r["val_dice"]) for r in rows("straight/metrics.csv"))
    )
    assert rows("straight/evaluation/val-windows-largest/cases.csv")[0]["lesion_precision_any"]


def test_windows_are_those_of_monai():
    x, net = torch.randn(1, 1, 16, 24), torch.nn.Conv2d(1, 2, 5, padding=2).requires_grad_(False)
    options = Inference(windows=(8, 16))
    found = averaged(
        lambda i, *_: InMemory(net(torch.tensor(i[:])).numpy()), InMemory(x[0].numpy()), options
    )
    bell = [torch.exp(-0.5 * ((torch.arange(n) - (n - 1) / 2) / (n / 8)) ** 2) for n in (8, 16)]
    wanted = sliding_window_inference(x, (8, 16), 1, net, 0.5, roi_weight_map=torch.outer(*bell))
    assert np.allclose(found[:], wanted[0], atol=1e-5) and not np.allclose(
        wanted, net(x), atol=0.01
    )


def test_an_ensemble_with_mirroring_gives_the_mean_probability(run, monkeypatch):
    configure(data="augment: {flip: [0, 2]}")
    for seed in range(2):
        run(f"fit seg.yaml train.seed={seed} output=r{seed}")
    line = "predict v1.nii.gz --model r0 --model r1"
    run(line)
    shares = []
    monkeypatch.setattr(Progress, "on_tile", lambda _, done, tiles, share: shares.append(share))
    run(f"{line} --mirror --probabilities --memory 400KiB")  # the first result is out of date
    assert shares == sorted(shares) and shares[0] < 0.25 and shares[-1] == pytest.approx(1)
    models = [gigatrain.load(f"r{seed}") for seed in range(2)]
    (image,) = opened_by("r0", "v1.nii.gz")
    x = torch.tensor(image.normalized[:])[None]
    each = [
        m.module.cpu()(x.flip(a)).softmax(1).flip(a)
        for m in models
        for a in ((), (2,), (4,), (2, 4))
    ]
    wanted = image.pyramid.restore(InMemory(torch.cat(each).mean(0).detach().numpy()), None, False)[
        :
    ]
    found = nibabel.load("predictions/v1/probabilities.nii.gz").get_fdata()
    assert np.allclose(np.moveaxis(found, -1, 0), wanted, rtol=0, atol=0.5 / STEPS + 1e-6)
    assert np.array_equal(nibabel.load("predictions/v1/mask.nii.gz").dataobj, wanted.argmax(0))
    run(f"{line} --min-size 1000")
    assert not nibabel.load("predictions/v1/mask.nii.gz").get_fdata().any()
    assert not Path("predictions/v1/probabilities.nii.gz").exists()
    assert "one data.crop" in run(f"{line} --windows", fails=True)


def test_flags_for_masks_are_refused_elsewhere(run, trained):
    trained("run.yaml")
    assert "--mirror is for segmentation" in run("predict 0.tiff --mirror", fails=True)
