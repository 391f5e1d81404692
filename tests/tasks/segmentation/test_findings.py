"""`evaluate` scores the findings that `predict` writes, as MONAI does."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from monai import metrics as monai
from scipy import ndimage

from gigatrain.tasks.lesions import RATES
from tests.support.project import rows
from tests.support.slides import write_slide

# Bright pixels are the last class. It needs no training.
NET = """
from torch import nn

def bright(in_channels, num_classes, rank):
    layer = (nn.Conv2d, nn.Conv3d)[rank - 2](in_channels, num_classes, 3, padding=1)
    layer.weight.data[:], layer.bias.data[:] = 0, 0
    layer.weight.data[-1], layer.bias.data[-1] = 8 / layer.weight[0].numel(), -5.5
    return layer
"""
TURNED = np.array([[0, -1.5, 0, 9], [0, 0, 2, -4], [-1, 0, 0, 3], [0, 0, 0, 1]])


def write_case(name, shape, seed):
    """Write an image of blobs, and a mask that agrees with it in part. Returns the mask."""
    fields = np.random.default_rng(seed).normal(size=(2, *shape))
    seen, other = (f / f.std() for f in ndimage.gaussian_filter(fields, (0, *[2] * len(shape))))
    pixels = (110 + 30 * seen).clip(0, 255).astype(np.uint8)
    mask = (0.8 * seen + 0.6 * other > 1.2).astype(np.uint8)
    if len(shape) == 2:
        write_slide(Path(name), np.dstack([pixels] * 3), factors=(1, 2))
        tifffile.imwrite(f"m{name}", mask)
    else:
        nibabel.save(nibabel.Nifti1Image(pixels, TURNED), name)
        nibabel.save(nibabel.Nifti1Image(mask, TURNED), f"m{name}")
    return mask


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape", "axes", "settings"),
    [
        ("tiff", (101, 122), "yx", "data.mpp=1"),
        ("nii", (36, 30, 27), "ijk", "data.spacing=[1.3,2,2] data.regions={any:[1]}"),
    ],
)
def test_froc_is_monais_on_the_written_files(kind, shape, axes, settings, run):
    truth = [write_case(f"c{n}.{kind}", shape, n) for n in range(4)][2:]
    splits = enumerate(["train", "val", "test", "test"])
    lines = [f"c{n}.{kind},mc{n}.{kind},{split}" for n, split in splits]
    Path("cases.csv").write_text("\n".join(["image,mask,split", *lines]))
    Path("own.py").write_text(NET)
    model = f"model.name=own.py:bright model.args.rank={len(shape)} train.lr=1e-9"
    run(
        f"fit run.yaml task=segmentation data.table=cases.csv data.background=keep data.augment=false {model} {settings}"
    )
    assert not any("lesion" in name or "froc" in name for name in rows("runs/run/metrics.csv")[0])
    run(f"predict c2.{kind} c3.{kind}")
    run(f"predict c3.{kind} --memory 150KiB --probabilities --output tiled")
    run("evaluate runs/run")

    tables, parts = [rows(f"predictions/c{n}/findings.csv") for n in (2, 3)], []
    for table, mask in zip(tables, truth, strict=True):
        scores = np.array([float(row["score"]) for row in table])
        places = np.array([[int(row[axis]) for axis in axes] for row in table])
        lesions = ndimage.label(mask, np.ones([3] * mask.ndim))[0]
        parts.append(monai.compute_fp_tp_probs_nd(scores, places, lesions))
    false, true, counts = zip(*parts, strict=True)
    curve = monai.compute_froc_curve_data(np.hstack(false), np.hstack(true), sum(counts), 2)
    folder = Path("runs/run/evaluation/test")
    metrics = {row.pop("metric"): row for row in rows(folder / "metrics.csv")}
    value, low, high = map(float, metrics["froc"].values())
    assert 0.1 < value == pytest.approx(monai.compute_froc_score(*curve, RATES), abs=1e-12)
    assert low < high and next(iter(metrics)) == "dice" and (folder / "froc.svg").exists()
    assert all(
        0 < float(metrics[f"lesion_{name}"]["value"]) <= 1 for name in ("recall", "precision")
    )
    points = [
        (row["false_findings_per_case"], row["sensitivity"]) for row in rows(folder / "froc.csv")
    ]
    assert np.array_equal(np.array(points[::-1], float).T, curve) and curve[0][0] > 0

    for whole, tiled in zip(tables[1], rows("tiled/c3/findings.csv"), strict=True):
        assert float(whole.pop("score")) == pytest.approx(float(tiled.pop("score")), abs=1e-6)
        assert whole == tiled
