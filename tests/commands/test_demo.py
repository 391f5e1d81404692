"""`demo`."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from gigatrain.commands.demo import command as demo
from gigatrain.commands.demo import synthetic


@pytest.mark.slow
@pytest.mark.parametrize("task", list(demo._DEMOS))
def test_the_demo_runs_and_says_what_it_is(task, run, monkeypatch):
    monkeypatch.setitem(demo._DEMOS, task, demo._DEMOS[task]._replace(slides=4))
    assert "synthetic" in run(f"demo --task {task} train.epochs=1")
    assert len(list(Path("demo/predictions").glob("*/*/preview.png"))) == 2


def test_the_demos_label_shows_only_at_full_resolution():
    plain, textured = (
        PIL.Image.fromarray(synthetic.draw_slide(np.random.default_rng(0), t)[0])
        for t in (False, True)
    )
    gaps = [
        np.abs(np.subtract(plain.reduce(k), textured.reduce(k), dtype=int)).max() for k in (1, 8)
    ]
    assert gaps[0] > 40 and gaps[1] <= 1
