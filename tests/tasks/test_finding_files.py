"""The files of findings, read back with shapely and nibabel."""

import json

import nibabel
import numpy as np
import pytest
import shapely
import tifffile

from gigatrain.images.formats import read_as_stored
from gigatrain.images.masks import components
from gigatrain.images.masks.findings import Findings
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.writers import class_colour, geojson
from gigatrain.tasks import finding_files
from gigatrain.tasks.dense.outputs import write_volume
from gigatrain.tasks.finding_files import write_findings
from tests.support.files import OBLIQUE
from tests.support.project import rows


@pytest.fixture
def picture(tmp_path, monkeypatch):
    """An image of 60 × 80 pixels of 2 µm, whose findings are looked for in small blocks."""
    monkeypatch.setattr(components, "_BLOCK", {2: (7, 10)})
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((60, 80), np.uint8))
    pyramid = read_as_stored(tmp_path / "a.tif")
    pyramid.override = 0.002, 0.002
    return pyramid


def findings_of(mask, names=("a", "=b"), steps=(2, 2)):
    scores = np.random.default_rng(0).uniform(0.5, 1, mask.shape).astype(np.float32)
    return Findings(names, InMemory(mask[None].astype(np.uint8)), InMemory(scores[None]), steps)


def objects_in(folder):
    features = json.loads((folder / "findings.geojson").read_text())["features"]
    return [(f["properties"], shapely.geometry.shape(f["geometry"])) for f in features]


@pytest.mark.parametrize("shares", [(0.6, 0.2, 0.2), (0.2, 0.7, 0.1)])
def test_each_row_has_a_valid_object_with_exactly_its_pixels(shares, picture, tmp_path):
    mask = np.random.default_rng(1).choice(3, (30, 40), p=shares)
    layers = [findings_of(mask), findings_of(mask[::-1] == 2, ["c"])]
    write_findings(tmp_path, layers, picture, origin=(5, 100))
    wanted = [(own, row) for own in layers for row in own.table()]
    table, (y, x) = rows(tmp_path / "findings.csv"), np.indices((60, 80)) + 0.5
    assert [int(cells["finding"]) for cells in table] == list(range(1, len(wanted) + 1))
    for (own, row), cells, (about, shape) in zip(wanted, table, objects_in(tmp_path), strict=True):
        pixels = (own.components[0] == row["number"]).repeat(2, 0).repeat(2, 1)
        shape = shapely.affinity.translate(shape, 100, 5)
        assert shape.is_valid and np.array_equal(shapely.contains_xy(shape, x, y), pixels)
        assert shape.bounds == tuple(int(cells[k]) for k in ("x_min", "y_min", "x_max", "y_max"))
        assert pixels[int(cells["y"]), int(cells["x"])] and int(cells["pixels"]) == pixels.sum()
        assert float(cells["area_mm2"]) == pytest.approx(pixels.sum() * 4e-6)
        assert float(cells["score"]) == float(row["score"])
        assert all(float(cells[name]) == value for name, value in about["measurements"].items())
        name = about["classification"]["name"]
        assert about["classification"]["color"] == list(class_colour(" abc".index(name[-1])))
        assert cells["class"] == name.replace("=", "'=") and about["objectType"] == "detection"


def test_too_many_vertices_make_a_box_and_too_many_objects_a_warning(
    picture, tmp_path, monkeypatch, caplog
):
    mask = np.indices((30, 40)).sum(0) % 2
    mask[:, 30:], mask[3:20, 33], mask[3, 33:36] = 0, 1, 1
    monkeypatch.setattr(geojson, "MAX_VERTICES", 500)
    write_findings(tmp_path, [findings_of(mask)], picture)
    areas = {s.area: "outlined_as_box" in p["measurements"] for p, s in objects_in(tmp_path)}
    assert areas == {4 * 19: False, 60 * 60: True}
    monkeypatch.setattr(finding_files, "MAX_OBJECTS", 1)
    write_findings(tmp_path / "many", [findings_of(mask)], picture)
    assert [path.name for path in (tmp_path / "many").iterdir()] == ["findings.csv"]
    assert len(rows(tmp_path / "many/findings.csv")) == 2 and "has 2 findings" in caplog.text


def test_no_findings_leave_a_header(picture, tmp_path):
    write_findings(tmp_path, [findings_of(np.zeros((30, 40)))], picture)
    header = "finding,class,score,x,y,x_min,y_min,x_max,y_max,pixels,area_mm2,diameter_mm\n"
    assert (tmp_path / "findings.csv").read_text() == header and not objects_in(tmp_path)


@pytest.mark.parametrize("ijk", [True, False])
def test_a_volumes_findings_have_the_indices_of_the_written_mask(ijk, tmp_path):
    mask = np.zeros((6, 9, 12), np.uint8)
    mask[1:4, 2:5, 7:10] = 1
    nibabel.save(nibabel.Nifti1Image(mask, OBLIQUE), tmp_path / "a.nii")
    pyramid = read_as_stored(tmp_path / "a.nii")
    pyramid.ijk, pyramid.nifti_fields = ijk, None
    write_volume(tmp_path / "mask.nii.gz", InMemory(mask[None]), pyramid)
    write_findings(tmp_path, [Findings.above("a", InMemory(mask[None] * 0.75))], pyramid)
    (cells,), written = rows(tmp_path / "findings.csv"), nibabel.load(tmp_path / "mask.nii.gz")
    voxels = np.argwhere(written.get_fdata())
    for suffix, wanted in ("", voxels.mean(0)), ("_min", voxels[0]), ("_max", voxels[-1] + 1):
        assert [int(cells[axis + suffix]) for axis in "ijk"] == wanted.tolist()
    world = nibabel.affines.apply_affine(written.affine, voxels.mean(0))
    assert np.allclose([float(cells[f"{axis}_ras_mm"]) for axis in "xyz"], world, atol=1e-4)
    volume = 27 * abs(np.linalg.det(OBLIQUE))
    assert float(cells["ml"]) == pytest.approx(volume / 1000, 1e-5)
    assert np.pi / 6 * float(cells["diameter_mm"]) ** 3 == pytest.approx(volume, 1e-4)
