"""What is measured of the training images, and that a run keeps what it chose from that."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from gigatrain.commands.estimate.workload import epoch_loads
from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.images.intensity import Intensity
from gigatrain.store.run import Run
from gigatrain.train.opening import open_study
from gigatrain.train.step import build_step
from tests.support.slides import write_nifti


def study(overrides=""):
    return open_study(load_config(Path("run.yaml"), overrides.split()), Job())


def write_scans(thicknesses=(1, 1, 1), side=16):
    """CT with soft tissue of 0 to 100 under the label 1, and bone under the label 2."""
    rows = ["image,mask,split,label"]
    for i, thickness in enumerate(thicknesses):
        scan, mask = np.full((side,) * 3, -1000, np.int16), np.zeros((side,) * 3, np.uint8)
        scan[2:12, 2:12, 2:12] = np.random.default_rng(i).integers(0, 101, (10,) * 3)
        mask[2:12, 2:12, 2:12] = 1
        scan[13:], mask[13:] = 700, 2
        for name, values in (("scan", scan), ("mask", mask)):
            write_nifti(Path(f"{name}{i}.nii"), values, np.diag([1, 1, thickness, 1]))
        rows.append(f"scan{i}.nii,mask{i}.nii,{'train' if i else 'val'},{i % 2}")
    Path("scans.csv").write_text("\n".join(rows))
    Path("run.yaml").write_text("task: segmentation\ndata: scans.csv\n")


def test_ct_is_scaled_by_its_labelled_voxels(run):
    write_scans()
    assert study().preprocessing.intensity.limits == pytest.approx((0, 700), abs=1)
    rule = study("data.labels.1=organ data.labels.2=ignore").preprocessing.intensity
    assert rule.limits == pytest.approx((0, 100), abs=1)
    assert rule.moments == pytest.approx((50, 29), abs=2)
    assert study("data.intensity=[-5,5]").preprocessing.intensity == Intensity("window", (-5, 5))
    assert study("task=classification").preprocessing.intensity.limits == (-1000, 1000)


@pytest.mark.parametrize("rule", ["auto", "ct"])
def test_no_held_out_mask_chooses_the_window_of_a_fold(rule, run):
    write_scans((1,) * 6)
    Path("scans.csv").write_text(Path("scans.csv").read_text().replace(",val,", ",train,"))
    opened = study(f"data.folds=2 data.fold=0 data.intensity={rule}")
    assert opened.preprocessing.intensity == Intensity("window", (-1000, 1000))


def test_thick_slices_get_the_spacing_of_the_thinner_scans(run):
    write_scans((5, 2.5, 5, 5, 5))
    opened = study()
    assert opened.preprocessing.spacing == opened.spec.summary.spacing == (2.5, 1, 1)
    assert opened.spec.summary.size == (32, 16, 16)
    assert study("task=classification").preprocessing.spacing == (5, 1, 1)
    assert study("data.spacing=2").spec.summary.size == (40, 8, 8)


@pytest.mark.parametrize(
    ("colour", "around", "is_stained"),
    [
        ((230, 150, 190), 240, True),  # eosin
        ((90, 60, 150), 240, True),  # haematoxylin
        ((190, 90, 40), 0, False),  # a retina
        ((200, 150, 140), (200, 150, 140), False),  # skin
        ((200, 0, 200), 0, False),  # fluorescence
        (120, 240, False),
    ],
)
def test_pictures_of_stained_tissue_are_augmented_as_slides(run, colour, around, is_stained):
    for i in range(6):
        picture = np.full((48, 48, 3), around, np.uint8)
        picture[: 12 + i] = colour
        PIL.Image.fromarray(picture).save(f"{i}.png")
    Path("slides.csv").write_text(Path("slides.csv").read_text().replace(".tiff", ".png"))
    augment = study("data.patient=false").spec.data.augment
    assert (augment.flip, augment.turn, bool(augment.stain)) == (is_stained,) * 3


def test_an_estimate_counts_the_overlap_of_validation_windows(run):
    write_scans()
    opened = study("data.crop=8")
    loads = epoch_loads(build_step(opened, Job().session(opened.spec.memory, None)))
    assert [load.pixels for load in loads.validation] == [3**3 * 8**3]


@pytest.mark.slow
def test_a_resumed_run_and_a_tuned_one_keep_what_was_chosen(run, monkeypatch):
    monkeypatch.setattr("gigatrain.config.recipes.dense._CROPS", {3: (8**3, 2)})
    monkeypatch.setattr("gigatrain.config.recipes.dense._WHOLE", {3: 2 * 8**3})
    write_scans()
    run("fit run.yaml train.epochs=1")
    first = Run(Path("runs/run")).spec()
    assert (first.data.crop, first.model.args["widths"]) == ((8, 8, 8), [16, 32])
    run("fit run.yaml train.epochs=2")
    assert Run(Path("runs/run")).spec().values() == first.values() | {"train.epochs": 2}
    tuned = study("model.start_from=runs/run data.crop=false").spec.model
    assert (tuned.args, tuned.norm) == (first.model.args, "instance")
