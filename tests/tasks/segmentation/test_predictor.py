"""Predicted masks are written as files that independent readers agree with."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import shapely
import slicerio
import tifffile
import torch
from torch.utils.flop_counter import FlopCounterMode

import gigatrain
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.writers import write_seg_nrrd
from gigatrain.models.unet import unet
from gigatrain.tasks.segmentation.predictor import MaskPredictor
from gigatrain.tasks.segmentation.task import Segmentation
from tests.support.files import OBLIQUE, write_volumes
from tests.support.project import rows
from tests.support.segmentation import (
    UNET,
    write_masks,
)
from tests.support.slides import noise


@pytest.mark.slow
def test_slides_are_segmented_alike_at_any_tile_size(run):
    run(
        f"fit run.yaml {UNET} {write_masks()} data.mpp=1 data.crop=100 train.epochs=14 train.lr=0.01 train.schedule=cosine train.seed=1"
    )
    assert float(rows("runs/run/metrics.csv")[-1]["val_dice"]) > 0.9
    run("predict 3.tiff --output whole --probabilities")
    run("predict 3.tiff --memory 200KiB")
    mask = tifffile.imread("predictions/3/mask.ome.tif")
    assert np.array_equal(mask, tifffile.imread("whole/3/mask.ome.tif"))
    assert np.unique(mask).tolist() == [0, 255]  # as in the training masks
    slide, written = gigatrain.open("3.tiff"), gigatrain.open("predictions/3/mask.ome.tif")
    assert mask.shape == slide.shape[1:] and written.spacing == pytest.approx(slide.spacing)
    assert gigatrain.open("whole/3/probabilities.ome.tif").shape == (2, 121, 104)
    mask = mask > 0
    features = json.loads(Path("predictions/3/annotations.geojson").read_text())["features"]
    area = shapely.union_all([shapely.geometry.shape(f["geometry"]) for f in features])
    y, x = np.indices(mask.shape) + 0.5
    assert np.array_equal(shapely.contains_xy(area, x, y), mask)
    assert sum(int(row["pixels"]) for row in rows("predictions/3/findings.csv")) == mask.sum()
    coarse = gigatrain.load("runs/run", memory="200KiB").predict("3.tiff").image[0]
    assert np.array_equal(coarse, mask[:-1:2, :-1:2])
    assert float(rows("predictions/predictions.csv")[0]["pixels_foreground"]) == coarse.sum() > 2000


@pytest.mark.parametrize(
    "spacing", ["", pytest.param("data.spacing=[1,1.3,1.5]", marks=pytest.mark.in_full)]
)
@pytest.mark.slow
def test_volumes_come_back_on_their_own_grid(spacing, run):
    write_volumes(Path())
    settings = "train.epochs=12 train.schedule=constant train.warmup=0 data.augment=false"
    run(f"fit run.yaml {UNET} data.table=volumes.csv {settings} {spacing}")
    run("predict v1.nii.gz")
    found, truth = (nibabel.load(path) for path in ("predictions/v1/mask.nii.gz", "m1.nii.gz"))
    assert np.allclose(found.affine, OBLIQUE, atol=1e-5)
    assert np.mean(found.get_fdata() == truth.get_fdata()) > 0.96 > np.mean(truth.get_fdata() == 0)
    segments = slicerio.read_segmentation("predictions/v1/mask.seg.nrrd")
    assert np.array_equal(segments["voxels"], found.get_fdata())
    assert np.allclose(np.diag([-1, -1, 1, 1]) @ segments["ijkToLPS"], OBLIQUE, atol=1e-5)
    assert "dice_2" in run("evaluate runs/run")
    (case,), (mean, *_) = (
        rows(f"runs/run/evaluation/val/{name}.csv") for name in ("cases", "metrics")
    )
    run(f"predict {(name := Path(case['image']).name)}")
    written = nibabel.load(f"predictions/{name.partition('.')[0]}/mask.nii.gz").get_fdata()
    truth = nibabel.load(name.replace("v", "m")).get_fdata()
    pairs = [(written == number, truth == number) for number in (1, 2)]
    dice = np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    assert float(case["dice"]) == float(mean["value"]) == pytest.approx(dice)
    millilitres = (written == 2).sum() * abs(np.linalg.det(OBLIQUE)) / 1000
    assert float(case["predicted_ml_2"]) == pytest.approx(millilitres, rel=1e-5)
    assert float(rows("predictions/predictions.csv")[-1]["ml_2"]) == pytest.approx(
        millilitres, 1e-5
    )


def test_predicting_a_large_image_costs_little_more_than_one_pass():
    net, x = unet(3, 2, "none", (1, 1)).to("meta"), torch.empty(1, 3, 16384, 16384, device="meta")
    counts = []
    for wrap in (
        lambda m: m,
        lambda m: gigatrain.stream(m, memory="4GiB", host_memory=0, scratch=False),
    ):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            wrap(MaskPredictor(Segmentation(classes=["a", "b"]), net)._classes)(x)
        counts.append(counter.get_total_flops())
    assert 1 < counts[1] / counts[0] <= 1.2


@pytest.mark.parametrize(
    ("values", "written"), [([0, 4, 500], [0, 4, 500]), ([1, 0, 2], [0, 1, 2])]
)
def test_slicers_file_has_the_values_that_its_format_allows(values, written, tmp_path):
    mask, path = noise(1, 4, 5, 6) % 3, tmp_path / "mask.seg.nrrd"
    write_seg_nrrd(path, InMemory(mask), np.eye(4), ["background", "a", "b"], False, values)
    found = slicerio.read_segmentation(str(path))
    assert np.array_equal(found["voxels"], np.array(written)[mask[0]])
    assert [segment["labelValue"] for segment in found["segments"]] == written[1:]
