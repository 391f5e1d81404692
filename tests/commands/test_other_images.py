"""`predict` and `evaluate` on other images and tables than the run's own."""

from pathlib import Path

import numpy as np
import tifffile

from tests.support.project import rows
from tests.support.slides import noise, write_slide


def test_folders_are_searched_and_finished_images_skipped(run, trained):
    trained("run.yaml")
    assert run("predict .").count(".tiff") == 6
    write_slide(Path("2.tiff"), noise(70, 80, 3))
    assert [line[:6] for line in run("predict .").splitlines()[:-1]] == ["2.tiff"]
    with tifffile.TiffFile("predictions/0/heatmap.ome.tif") as file:
        assert "Attention, not probability" in file.ome_metadata


def test_evaluation_on_another_table(cohort, trained):
    trained("cohort.yaml output=a")
    Path("more.csv").write_text("image,label\n24.png,a\n25.png,b\n26.png,b\n27.png,a\n28.png,a\n")
    cohort("evaluate a --data more.csv")
    cases, (_, accuracy, *_) = (
        rows(f"a/evaluation/more/{name}.csv") for name in ("cases", "metrics")
    )
    assert float(accuracy["value"]) == np.mean(
        [case["label"] == case["prediction"] for case in cases]
    )
    assert float(accuracy["low"]) < float(accuracy["value"]) < float(accuracy["high"])
    Path("more.csv").write_text("image,label\n24.png,c\n")
    assert "line 2: no training image has the label 'c'" in cohort(
        "evaluate a --data more.csv", fails=True
    )


def test_a_moved_run_is_evaluated_on_all_of_its_split(run, trained):
    trained("run.yaml")
    Path("runs/run").rename("moved")
    assert "2 images of val" in run("evaluate moved data.table=slides.csv")
    gone = next(
        Path(row["image"]).name for row in rows("moved/splits.csv") if row["split"] == "val"
    )
    Path("slides.csv").write_text(Path("slides.csv").read_text().replace(gone, "other.tiff"))
    assert f"no longer has {gone}" in run("evaluate moved data.table=slides.csv", fails=True)


def test_a_corrected_resolution_is_not_carried_over_to_other_files(run):
    run("fit run.yaml data.source_mpp=1 data.mpp=2")
    Path("new.csv").write_text("image,split\n0.tiff,external\n")
    assert "wrong in the training files" in run("predict new.csv --output a", fails=True)
    assert rows("a/predictions.csv")[0]["status"].startswith("failed")
    assert (
        run("predict new.csv --source-mpp 1 --output a").splitlines()[0]
        == run("predict 0.tiff --source-mpp 1").splitlines()[0]
    )
