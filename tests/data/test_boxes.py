"""Tables of boxes, circles and points, as the masks that they stand for."""

from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest

from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.images.masks.labels import IGNORED
from gigatrain.tasks.segmentation.findings import _in_file_axes
from gigatrain.train.opening import open_study
from tests.support.studies import config_of

ROWS, COLUMNS = np.indices((40, 60)) + 0.5
BOX = (COLUMNS > 10) & (COLUMNS < 30) & (ROWS > 4) & (ROWS < 12)
CIRCLE = (COLUMNS - 20) ** 2 + (ROWS - 8) ** 2 < 5**2
VINDR = """study_id,image_id,height,width,finding_categories,finding_birads,xmin,ymin,xmax,ymax
s,a,40,60,"['Suspicious Calcification', 'Mass']",BI-RADS 4,10.2,3.9,30.1,12.3
s,b,40,60,['No Finding'],,,,,
"""
RSNA = "patientId,x,y,width,height,Target\na,10.0,4.0,20.0,8.0,1\nb,,,,,0\n"
MIAS = "REFNUM BG CLASS SEVERITY X Y RADIUS \na G CIRC B 20 32 5\nb D NORM \n"


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s").mkdir()
    for seed, name in enumerate("abc"):
        values = np.random.default_rng(seed).integers(255, size=(40, 60), dtype=np.uint8)
        PIL.Image.fromarray(values).save(f"s/{name}.png")
    Path("t.csv").write_text("image\ns/a.png\ns/b.png\n")


def study_of(boxes, settings=""):
    Path("boxes.csv").write_text(boxes)
    usual = "task=segmentation data.boxes=boxes.csv data.val_fraction=0 data.patient=false"
    study = open_study(config_of(f"{usual} {settings}"), Job())
    study.prepare()
    return study


def labels_of(boxes, settings=""):
    study = study_of(boxes, settings)
    return study.task.classes[1:], [study.sample(case).labels[:] for case in study.dataset.cases]


@pytest.mark.parametrize(
    ("table", "settings", "classes", "expected"),
    [
        (VINDR, "", ["Mass", "Suspicious Calcification"], BOX),
        (
            VINDR,
            "data.table=boxes.csv data.image={study_id}/{image_id}.png data.labels.*=any",
            ["any"],
            BOX,
        ),
        (RSNA, "", ["finding"], BOX),
        (MIAS, "", ["CIRC"], CIRCLE),
        ("file;cx;cy;w;h;class_id\ns\\a.png;20,0;8;20;8;0\n", "", ["class_0"], BOX),
        ("id,x,y\na.png,20,8\n", "", ["finding"], CIRCLE),
        (
            "of,x,y,size\na,20,32,10\n",
            "data.box_columns.image=of data.box_columns.diameter=size "
            "data.box_coordinates=bottom_left",
            ["finding"],
            CIRCLE,
        ),
    ],
)
def test_layouts(table, settings, classes, expected):
    names, (marked, empty) = labels_of(table, settings)
    assert names == classes and not empty.any()
    assert all(np.array_equal(layer, expected) for layer in marked)


def test_scaling_moves_findings_and_loses_none():
    _, (marked, tiny) = labels_of("id,x,y,w,h\na,10,4,20,8\nb,40.3,20.3,0.2,0\n", "data.scale=0.5")
    assert np.array_equal(marked[0], BOX[::2, ::2])
    assert np.argwhere(tiny[0]).tolist() == [[10, 20]]


def test_what_an_image_without_coordinates_means(caplog):
    Path("t.csv").write_text("image\ns/a.png\ns/b.png\ns/c.png\n")
    table = MIAS.replace("b D NORM", "a G CALC M *NOTE 3*\nb D CALC B 9 9 2")
    names, (scattered, placed, unlisted) = labels_of(table)
    assert names == ["CALC", "CIRC"] and (scattered[0] == IGNORED).all()
    assert np.array_equal(scattered[1], CIRCLE) and placed.max() == 1 and not unlisted.any()
    assert "boxes.csv has nothing on c.png" in caplog.text
    assert len(labels_of(table, "data.unannotated=ignore")[1]) == 2
    assert len(labels_of(RSNA + "c,,,,,1\n")[1]) == 2  # its finding has no place
    partly, empty, _ = labels_of(RSNA, "data.outside=ignore")[1]
    assert np.array_equal(partly[0], np.where(BOX, 1, IGNORED)) and not empty.any()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (
            RSNA + "a,10,50,5,5,1\n",
            r"boxes.csv, line 4: the finding at \(12.5, 52.5\) lies outside",
        ),
        (RSNA + "a,10,5,,5,1\n", "line 4: 'width' is empty"),
        ("id,x1,y1,x2,y2\na,30,4,10,12\n", "line 2: 'x2' is 10, which gives a size below 0"),
        ("id,cx,cy,w,h\na,0.3,0.2,0.1,0.1\n", "fractions of the image"),
        ("id,x,y\nz,3,4\n", "No row of .* belongs to an image"),
        ("id,left,top\na,3,4\n", "no columns of coordinates"),
        ("id,x,y,z\na,3,4,5\n", "has a z"),
        ("id,x,y,diameter_mm\na,3,4,5\n", "give all numbers in pixels"),
        ("id,x,y,class\na,3,4,Mass\nb,3,4,mass\n", "line 3: the class 'mass' is also written"),
    ],
)
def test_mistakes(table, cause):
    with pytest.raises(Error, match=cause):
        study_of(table)


def test_a_name_that_fits_two_images_is_refused():
    Path("s/c.png").rename("a.png")
    Path("t.csv").write_text("image\ns/a.png\na.png\n")
    with pytest.raises(Error, match="line 2: the row fits both"):
        study_of("id,x,y\na,3,4\n")


def test_boxes_on_the_stored_pixels_of_a_turned_picture():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.open("s/a.png").save("a.jpg", exif=exif)
    Path("t.csv").write_text("image\na.jpg\n")
    (marked,) = labels_of("id,x,y,w,h\na,44,4,14,8\n")[1]  # which fits only the stored pixels
    assert np.array_equal(marked[0], np.rot90((COLUMNS > 44) & (COLUMNS < 58) & BOX[:, 20:21], -1))


@pytest.mark.parametrize("settings", ["data.spacing=stored", "data.spacing=1"])
def test_luna16_is_in_the_scanners_millimetres(settings):
    """A MetaImage whose x and y run backwards, as some of LUNA16's do."""
    k, j, i = np.indices((10, 24, 30))
    x, y, z = 100 - 0.7 * i, -50 - 0.8 * j, -300 + 2.0 * k
    ball = (x - 95) ** 2 + (y + 62) ** 2 + (z + 288.5) ** 2 <= 4**2
    (1000 * ball).astype("<i2").tofile("1.3.6.raw")
    Path("1.3.6.mhd").write_text(
        "NDims = 3\nDimSize = 30 24 10\nElementType = MET_SHORT\nOffset = 100 -50 -300\n"
        "TransformMatrix = -1 0 0 0 -1 0 0 0 1\nElementSpacing = 0.7 0.8 2\n"
        "ElementDataFile = 1.3.6.raw\n"
    )
    Path("t.csv").write_text("image\n1.3.6.mhd\n")
    table = "seriesuid,coordX,coordY,coordZ,diameter_mm\n1.3.6,95,-62,-288.5,8\n"
    study = study_of(table, settings)
    sample = study.sample(study.dataset.cases[0])
    labels, bright = sample.labels[0], sample.source.image[0] > 500
    assert (labels != bright).sum() <= (0 if "stored" in settings else 0.2 * bright.sum())
    with pytest.raises(Error, match=r"lies outside .* x from -100 to -79, .* mm in RAS"):
        study_of(table, "data.box_coordinates=ras")


def test_a_box_in_a_volume_with_exchanged_axes():
    affine = np.array([[0, -2, 0, 10], [0, 0, 1, -5], [3, 0, 0, 0], [0, 0, 0, 1.0]])
    values = np.zeros((6, 8, 12), np.int16)
    values[1:3, 4:7, 2:4] = 1000  # in RAS: x from -2 to 2, y from -3 to -2, z from 3 to 6
    nibabel.save(nibabel.Nifti1Image(values, affine), "v.nii")
    Path("t.csv").write_text("image\nv.nii\n")
    table = "image,xmin,ymin,zmin,xmax,ymax,zmax\nv.nii,-3,-3.5,1.5,3,-1.5,7.5\n"
    study = study_of(table, "data.box_coordinates=ras data.spacing=stored")
    sample = study.sample(case := study.dataset.cases[0])
    assert np.array_equal(sample.labels[0], sample.source.image[0] > 500)
    lesions = _in_file_axes(sample.shapes, study.dataset.image(case))
    assert np.allclose([lesions.centres[0], lesions.radii[0]], [(2, 5.5, 3), (1, 1.5, 1)])


def test_a_thumbnail_shows_a_finding_of_one_pixel():
    study = study_of("id,x,y,w,h\na,41,21,1,1\n")
    picture = np.asarray(study.thumbnail(study.dataset.cases[0], 20)).astype(int)
    coloured = np.argwhere(np.ptp(picture, axis=2) > 0)
    assert len(coloured) > 20 and np.allclose(coloured.mean(0), (7, 13.8), atol=1)
