"""`check` lists every problem of a table with its row."""

import re
from pathlib import Path

import PIL.Image

from tests.support.files import write_xray
from tests.support.slides import noise, write_slide


def damage(path):
    write_slide(Path(path), noise(128, 128, 3), compression="zlib")
    Path(path).write_bytes(Path(path).read_bytes()[:-3000] + bytes(3000))


def test_check_lists_every_problem_with_its_row(run):
    assert "No problems found" in run("check run.yaml")
    assert PIL.Image.open("checks/run/thumbnails-1.png").width > 1000
    damage("3.tiff")
    Path("empty.tiff").touch()
    with Path("slides.csv").open("a") as table:
        table.write("gone.tiff,a\nempty.tiff,b\n0.tiff,b\n1.tiff,\n")
    found = re.findall(
        r"line (\d+): .*(damaged|not exist|empty|another)", run("check run.yaml", fails=True)
    )
    assert found == [
        ("5", "damaged"),
        ("8", "not exist"),
        ("9", "empty"),
        ("10", "another"),
        ("11", "empty"),
    ]


def test_check_names_the_rows_without_a_resolution(run):
    PIL.Image.new("RGB", (90, 80), "pink").save("bare.png")
    Path("slides.csv").write_text(Path("slides.csv").read_text() + "bare.png,a\n")
    assert re.search("line 8: .*bare.png states no plausible", run("check run.yaml", fails=True))


def test_check_warns_of_an_image_that_its_scale_makes_flat(run):
    for i in range(2):
        write_xray(Path(f"{i}.dcm"), noise(60, 50, seed=i).astype(int) // 8)
    # Only a failure shows standard error.
    Path("slides.csv").write_text("image,label\n0.dcm,a\n1.dcm,b\ngone.dcm,c\n")
    assert "0.dcm is a uniform grey after scaling" in run("check run.yaml", fails=True)
    assert "uniform grey" not in run("check run.yaml data.intensity=percentiles", fails=True)
