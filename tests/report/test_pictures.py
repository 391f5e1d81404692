"""What a report draws of survival, and of feature files."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from matplotlib.figure import Figure

from gigatrain.tasks.pooled.targets.survival_metrics import kaplan_meier


def test_kaplan_meier_curves_have_the_numbers_at_risk_below_their_ticks():
    truth = np.array([(20, 1), (40, 0), (70, 1), (80, 0), (5, 1), (10, 0), (20, 1), (45, 1)], float)
    axes = (figure := Figure((3.8, 2.5))).add_axes((0.15, 0.18, 0.8, 0.77))
    kaplan_meier(truth, np.arange(8)).draw(axes)
    texts = [text.get_text() for text in axes.texts]
    assert texts == ["at risk", "low risk", *"44321", "high risk", *"42100"]
    assert [text.xy[0] for text in axes.texts[2:7]] == [0, 20, 40, 60, 80]
    figure.draw_without_rendering()
    assert all(min(text.get_window_extent().min) >= 0 for text in axes.texts)


@pytest.mark.parametrize("has_places", [False, True])
def test_feature_files_get_pictures_only_if_they_have_places(has_places, run):
    for i in range(6):
        with h5py.File(f"{i}.h5", "w") as file:
            file["features"] = np.random.default_rng(i).random((3, 8), np.float32)
            if has_places:
                file["coords"] = [(0, 0), (256, 0), (0, 256)]
    Path("f.csv").write_text("file,label\n" + "".join(f"{i}.h5,{i % 2}\n" for i in range(6)))
    Path("f.yaml").write_text("task: classification\ndata: {table: f.csv, features: file}\n")
    run("fit f.yaml train.epochs=1")
    page = Path("runs/f/report.html").read_text()
    assert ".h5</b>" in page and "Skipped background" not in page
    assert ("<img" in page) == ("patches lie" in page) == has_places
