"""The runs of earlier releases predict and resume as they did. See tests/stored/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import gigatrain
from tests.stored import record

STORED = Path(__file__).parents[1] / "stored"
PLANS = {
    f"{path.parent.name}/{name}": plan
    for path in sorted(STORED.glob("*/runs.yaml"))
    for name, plan in yaml.safe_load(path.read_text()).items()
}


@pytest.fixture
def stored(name, run):
    """The run's folder, in a copy of its project."""
    shutil.copytree((STORED / name).parent, ".", dirs_exist_ok=True)
    if name == "format1/segmentation":
        for i in range(6):
            np.save(f"{i}.tiff.npy", (gigatrain.open(f"{i}.tiff")[0] < 200).astype(np.uint8))
    return Path(Path(name).name)


def expected(stored, kind):
    stem = f"expected/{stored}.{kind}"
    with np.load(f"{stem}.npz") as arrays:
        return json.loads(Path(f"{stem}.json").read_text()), dict(arrays)


def about(cells, **tolerance):
    return {k: v if isinstance(v, str) else pytest.approx(v, **tolerance) for k, v in cells.items()}


@pytest.mark.parametrize("name", PLANS)
def test_a_stored_run_predicts_as_it_did(name, stored):
    cells, images = record.predictions(stored, PLANS[name]["predict"])
    old_cells, old_images = expected(stored, "predicted")
    # Rounding on another CPU may change a pixel or two, and the cells of a mask count pixels.
    assert cells == about(old_cells, rel=1e-4, abs=2 if old_images else 1e-5)
    assert images.keys() == old_images.keys()
    for key, old in old_images.items():
        assert images[key].shape == old.shape
        assert np.count_nonzero(images[key] != old) <= 2


@pytest.mark.parametrize("name", [name for name, plan in PLANS.items() if "resume" in plan])
def test_a_stored_run_resumes_as_it_did(name, stored):
    cells, weights = record.resumed(stored, Path(PLANS[name]["resume"]))
    old_cells, old_weights = expected(stored, "resumed")
    assert cells == about(old_cells, rel=1e-4)
    assert weights.keys() == old_weights.keys()
    for key, old in old_weights.items():  # an epoch moves a weight by about 0.01
        np.testing.assert_allclose(weights[key], old, rtol=1e-4, atol=1e-4, err_msg=key)
