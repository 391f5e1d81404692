"""The demo: make synthetic slides and their config, train, and predict."""

import itertools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from gigatrain.commands.demo import synthetic
from gigatrain.commands.fit import cross_validate, fit_run
from gigatrain.commands.predict import Options, predict
from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.infer.finding import case_of
from gigatrain.report.epochs import describe
from gigatrain.store.run import Run
from gigatrain.text import write_text

log = logging.getLogger("gigatrain")

_MARK = "# Written by `gigatrain demo`. The slides are synthetic."
_MEMORY = "memory:\n  device: {}  # too little for a whole slide, so that they are tiled\n"


class _Demo(NamedTuple):
    name: str  # of its config and its run folder
    slides: int
    write: Callable[[synthetic.Slide], synthetic.Cells]
    settings: str  # the rest of the config


_DEMOS = {
    "classification": _Demo(
        "demo",
        56,
        synthetic.with_class,
        "  val_fraction: 0.3\nmodel: {name: tiny, heads: 1}\n"
        "train: {epochs: 5, lr: 1e-3, schedule: constant, warmup: 0}\n" + _MEMORY.format("12MiB"),
    ),
    "regression": _Demo(
        "regression",
        80,
        synthetic.with_grade,
        "  label: grade\nmodel: {name: tiny, pooling: mean}\n"
        "train: {epochs: 4, schedule: cosine}\n" + _MEMORY.format("32MiB"),
    ),
    "segmentation": _Demo(
        "segmentation",
        16,
        synthetic.with_mask,
        "  labels: {1: tissue, 2: nucleus}\n  mpp: 1.0\n  crop: false\n"
        "model: {name: unet, args: {widths: [8, 16, 32]}}\n"
        "train: {epochs: 8, lr: 1e-2, schedule: cosine}\n" + _MEMORY.format("64MiB"),
    ),
    "translation": _Demo(
        "translation",
        16,
        synthetic.with_target,
        "  crop: 256\nmodel: {name: generator, args: {width: 8, blocks: 1}}\n"
        "train: {epochs: 12, lr: 3e-3, schedule: cosine}\n" + _MEMORY.format("64MiB"),
    ),
}


def demo(folder: Path, task: str, overrides: Sequence[str] = ()) -> None:
    """Run the demo. A second one in a folder reuses the slides, with a run folder of its own."""
    ours = any(path.read_text(errors="replace").startswith(_MARK) for path in folder.glob("*.yaml"))
    if not ours and (folder.is_file() or any(folder.glob("*"))):
        raise Error(f"{folder} is in use. Name a new or empty folder for the demo.")
    name, count, write, settings = _DEMOS[task]
    path = folder / f"{name}.yaml"
    if not path.exists():
        write_text(path, f"{_MARK}\ntask: {task}\ndata:\n  table: {task}.csv\n{settings}")
    print("The demo's slides are synthetic, and its model is of no medical use.", flush=True)
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    unused = (
        n for n in names if not any((folder / p / n).exists() for p in ("runs", "predictions"))
    )
    run = folder / "runs" / next(unused)
    config = load_config(path, [f"output={run}", *overrides])
    if not (folder / f"{task}.csv").exists():
        log.info("Drawing %d slides in %s", count + 2, folder / task)
        synthetic.write_slides(folder, task, count, write)
    if config.data.fold == "all":
        cross_validate(config, Job())
    else:
        print(f"Best: {describe(fit_run(config, Job()).best)}")
    unseen = [case_of(folder / synthetic.slide_name(task, number)) for number in (count, count + 1)]
    output = folder / "predictions" / config.output.name
    if predict(
        Run.open(config.output).members, unseen, output, Options(config.memory.device), Job()
    ):
        raise Error(f"Prediction failed. See {output / 'predictions.csv'}.")
    print(f"Now open {run / 'report.html'} and {output / unseen[-1].paths[0].stem / 'preview.png'}")
