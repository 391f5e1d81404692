"""The demo: make synthetic slides and their config, train, and predict."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from gigatrain.config.files import load_config
from gigatrain.data.cases import read_cases
from gigatrain.errors import Error
from gigatrain.runs import synthetic
from gigatrain.runs.fit import best, describe, fit
from gigatrain.runs.predict import predict_files
from gigatrain.runs.trained import load
from gigatrain.text import write_text

log = logging.getLogger("gigatrain")

_SLIDES = 80
_MARK = "# Written by `gigatrain demo`. The slides are synthetic."
_CONFIG = f"""{_MARK}
task: classification
data:
  table: slides.csv
  val_fraction: 0.3
model:
  name: tiny
train:
  epochs: 4
  lr: 1e-3
memory:
  device: 32MiB  # too little for a whole slide, so that they are tiled
"""


def demo(folder: Path, overrides: Sequence[str] = ()) -> None:
    """A second demo in one folder uses the same slides, and gets a run folder of its own."""
    path = folder / "demo.yaml"
    ours = path.is_file() and path.read_text(errors="replace").startswith(_MARK)
    if not ours:
        if folder.is_file() or any(folder.glob("*")):
            raise Error(f"{folder} is in use. Name a new or empty folder for the demo.")
        write_text(path, _CONFIG)
    print("The demo's slides are synthetic, and its model is of no medical use.", flush=True)
    names = itertools.chain(["demo"], (f"demo-{n}" for n in itertools.count(2)))
    run = next(run for name in names if not (run := folder / "runs" / name).exists())
    config = load_config(path, [f"output={run}", *overrides])
    if not (folder / "slides.csv").exists():
        log.info("Drawing %d slides in %s", _SLIDES + 2, folder / "slides")
        synthetic.write_slides(folder, _SLIDES)
    print(f"Best: {describe(best(fit(config)))}")
    unseen = [case.image for case in read_cases(config.data, 0) if case.split == "test"]
    output = folder / "predictions" / config.output.name
    if predict_files(load(config.output, memory=config.memory.device), unseen, output):
        raise Error(f"Prediction failed. See {output / 'predictions.csv'}.")
    print(f"The run is in {run}. For a heatmap, open {output / unseen[-1].stem / 'preview.png'}")
