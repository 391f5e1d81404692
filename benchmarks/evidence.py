"""Whether boxes on a fifth of the images raise the AUC, where labels alone are too few.

Each picture has a noisy background with bars and dots. A positive one also has one to three
rings, in place of as many of those. Each seed draws a cohort, and trains `tiny` on it twice by the
default recipe: with the labels alone, and with boxes or `No Finding` for every fifth picture.
Nothing is validated, so each run keeps its last epoch. Both are scored on the same new pictures.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
from scipy import ndimage
from sklearn.metrics import roc_auc_score

import gigatrain
from benchmarks.measuring import parser_for, table_head, table_row
from gigatrain.commands.fit import fit
from gigatrain.config.files import make_config
from gigatrain.distributed.job import Job
from gigatrain.text import write_csv

_SIDE, _REACH, _MARKS = 96, 3, 12  # a picture's side, half that of a mark, and marks in a picture
_Y, _X = np.mgrid[-_REACH : _REACH + 1, -_REACH : _REACH + 1]
_RING = abs(np.hypot(_Y, _X) - 2.7) < 0.7
_DISTRACTORS = _Y == 0, _X == 0, np.hypot(_Y, _X) < 2
_ANNOTATED = 5  # one picture in so many


def picture(is_positive: bool, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A picture, and the centre (y, x) of each of its rings."""
    shades = ndimage.gaussian_filter(random.normal(size=(_SIDE, _SIDE)), 6)
    values = 100 + 15 * shades / shades.std() + random.normal(0, 8, shades.shape)
    centres = random.integers(_REACH, _SIDE - _REACH, (_MARKS, 2))
    rings = random.integers(1, 4) * is_positive
    for number, (y, x) in enumerate(centres):
        mark = _RING if number < rings else _DISTRACTORS[random.integers(len(_DISTRACTORS))]
        values[y - _REACH : y + _REACH + 1, x - _REACH : x + _REACH + 1] += 80 * mark
    return values.clip(0, 255).astype(np.uint8), centres[:rings]


def write_cohort(folder: Path, training: int, tests: int, seed: int) -> list[tuple[Path, int]]:
    """Write the pictures and both tables. Returns each test picture with its label."""
    random, rows, boxes = np.random.default_rng(seed), [], list[dict[str, object]]()
    for number in range(training + tests):
        values, rings = picture(label := number % 2 == 1, random)
        PIL.Image.fromarray(values).save(folder / (name := f"{number}.png"))
        rows.append({"image": name, "label": int(label)})
        if number < training and number % _ANNOTATED == 0:
            size = dict.fromkeys(("width", "height"), 2 * _REACH + 1)
            own = [{"class": "ring", "x": x, "y": y} | size for y, x in rings - _REACH]
            boxes += [{"image": name} | box for box in own or [{"class": "No Finding"}]]
    write_csv(folder / "cohort.csv", rows[:training])
    write_csv(folder / "boxes.csv", boxes)
    return [(folder / str(row["image"]), n % 2) for n, row in enumerate(rows) if n >= training]


def auc(folder: Path, boxes: str | None, tests: list[tuple[Path, int]], seed: int) -> float:
    data = {"table": "cohort.csv", "boxes": boxes, "val_fraction": 0, "patient": False}
    settings = {"task": "classification", "data": data, "model": {"name": "tiny"}}
    settings |= {"train": {"seed": seed}, "output": "with" if boxes else "without"}
    fit(config := make_config(settings, "the benchmark", folder), Job())
    model = gigatrain.load(config.output)
    scores = [model.predict(path).probabilities["1"] for path, _ in tests]
    return float(roc_auc_score([label for _, label in tests], scores))


def main(arguments: list[str]) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--images", type=int, default=40, help="for training")
    parser.add_argument("--tests", type=int, default=200, help="the images that are scored")
    parser.add_argument("--toy", action="store_true", help="one seed, with a few images")
    given, results = parser.parse_args(arguments), {}
    if given.toy:
        given.seeds, given.images, given.tests = [0], 10, 4
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as name:
            tests = write_cohort(folder := Path(name), given.images, given.tests, seed)
            results[str(seed)] = [auc(folder, boxes, tests, seed) for boxes in (None, "boxes.csv")]
    results["mean"] = list(map(statistics.mean, zip(*results.values(), strict=True)))
    table_head("seed", "AUC with labels alone", "with boxes on a fifth")
    for name, both in results.items():
        table_row(name, *(f"{value:.3f}" for value in both))
    print(f"{time.process_time():.0f} CPU seconds")
    return 0
