"""Classes come from the masks, and a segmentation trains alike at any tile size."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from gigatrain.tasks.segmentation.classes import _label_values
from tests.support.files import write_volumes
from tests.support.segmentation import (
    UNET,
    losses,
    write_masks,
)


@pytest.mark.parametrize(
    ("numbers", "values"),
    [
        ({"1": 1, "2": 2}, []),
        ({"tumour": 1, "#ff0000": 2}, []),
        ({"1": 1, "2": 2, "4": 3}, [0, 1, 2, 4]),
        ({"7": 1, "3": 1, "500": 2}, [0, 7, 500]),
        ({"0": 255, "1": 0, "2": 1}, [1, 2]),
        ({"tumour": 1, "1": 2, "2": 255}, [0, 3, 1]),
        ({"0": 1}, [1, 0]),
    ],
)
def test_each_class_has_its_value_in_the_users_masks(numbers, values):
    assert _label_values(numbers, len(values) or 3) == values


@pytest.mark.slow
def test_forced_tiles_follow_the_untiled_run(run):
    write_volumes(Path())
    for name, setting in (("whole", ""), ("tiled", "memory.tile=11")):
        run(f"fit run.yaml {UNET} data.table=volumes.csv train.epochs=2 output={name} {setting}")
    assert losses("tiled") == pytest.approx(losses("whole"), rel=1e-4)
    assert "Exact" in run(f"verify run.yaml {UNET} data.table=volumes.csv")


def test_masks_that_disagree_on_255_are_refused(run):
    setting = write_masks(foreground=1)
    PIL.Image.fromarray(255 * np.asarray(PIL.Image.open("2.tiff.png"))).save("2.tiff.png")
    assert "Say in data.labels what 255 is" in run(f"fit run.yaml {UNET} {setting}", fails=True)


def test_masks_with_shades_are_refused(run):
    setting = write_masks()
    PIL.Image.open("2.tiff.png").save("2.tiff.png", "JPEG")
    assert "2.tiff.png has shades" in run(f"fit run.yaml {UNET} {setting}", fails=True)


def test_overrides_describe_the_evaluated_table_or_are_refused(run):
    run(f"fit run.yaml {UNET} {write_masks()} data.mpp=2 train.epochs=2")
    expected = run("evaluate runs/run")
    write_masks(foreground=7)
    assert run('evaluate runs/run data.labels={"7":foreground}') == expected
    assert "cannot change a trained model" in run("evaluate runs/run data.mpp=1", fails=True)
