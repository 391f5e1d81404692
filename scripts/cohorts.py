"""Trains on synthetic cohorts whose truth is known, and prints what comes out.

python scripts/cohorts.py bags FOLDER       one slide in three shows a patient's finding
python scripts/cohorts.py survival FOLDER   censored times, whose hazard grows with the nuclei
python scripts/cohorts.py sampling FOLDER   under 1% of a slide decides: exact, sampled, random bag

Times are CPU seconds of `gigatrain fit`. Slides and finished runs in FOLDER are used again.
It exits with the number of targets missed.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from lifelines.utils import concordance_index
from measuring import command, read_rows, table_head, table_row

from gigatrain.commands.demo.synthetic import write_pyramid
from gigatrain.text import write_csv

SEEDS = 0, 1, 2
_TISSUE, _NUCLEUS, _STAINED = np.array([(228, 168, 200), (112, 76, 156), (120, 70, 30)])


def draw(path: Path, side: int, seed: int, finding: int = 0, crowding: float = 1) -> str:
    """Tissue with nuclei.

    The finding is a disc of that radius, where they are dense and brown.
    """
    if path.exists():
        return path.name
    random = np.random.default_rng(seed)
    picture = np.tile((_TISSUE + random.normal(0, 3, 3)).astype(np.float32), (side, side, 1))
    disc = np.hypot(*np.ogrid[-6:7, -6:7]) < 6

    def paint(centres: np.ndarray, colour: np.ndarray) -> None:
        for y, x in centres.astype(int):
            picture[y - 6 : y + 7, x - 6 : x + 7][disc] = colour + random.normal(0, 8, 3)

    paint(random.uniform(6, side - 7, (int(crowding * side**2 / 900), 2)), _NUCLEUS)
    if finding:
        area, turn = random.random((2, finding**2 // 60))
        inside = ((finding - 6) * area**0.5 * np.exp(2j * np.pi * turn)).view(float).reshape(-1, 2)
        paint(inside + random.uniform(finding, side - finding - 1, 2), _STAINED)
    picture += 3 * random.standard_normal((side, side, 1), np.float32)
    write_pyramid(path, picture.round().clip(0, 255).astype(np.uint8))
    return path.name


def configure(folder: Path, rows: list[dict[str, Any]], task: str, data: str, rest: str) -> None:
    write_csv(folder / "cohort.csv", rows)
    (folder / "cohort.yaml").write_text(
        f"task: {task}\ndata: {{table: cohort.csv, background: keep, {data}}}\n{rest}\n"
    )


def trained(folder: Path, name: str, *settings: str) -> dict[str, float]:
    """The figures on the test rows, and the seconds of training."""
    run, record = folder / "runs" / name, folder / f"{name}.json"
    if not record.exists():
        seconds = command("fit", folder / "cohort.yaml", f"output={run}", *settings)
        command("evaluate", run)
        found = read_rows(run / "evaluation" / "test" / "metrics.csv")
        figures = {row["metric"]: float(row["value"] or "nan") for row in found}
        record.write_text(json.dumps(figures | {"seconds": seconds}))
    return json.loads(record.read_text())


def _split(number: int, training: int) -> str:
    return "train" if number < training else "test"


def _each(runs: list[dict[str, float]], key: str) -> str:
    return ", ".join(f"{run[key]:.3f}" for run in runs)


def _mean(runs: list[dict[str, float]], key: str) -> float:
    return float(np.mean([run[key] for run in runs]))


def bags(folder: Path) -> list[bool]:
    rows = [
        {"image": draw(folder / f"{n}.tiff", 128, n, 12 * (n // 3 % 2) * (n % 3 == n // 6 % 3))}
        | {"patient": n // 3, "label": n // 3 % 2, "split": _split(n // 3, 40)}
        for n in range(3 * 140)
    ]
    data, rest = (
        "val_fraction: 0, augment: false",
        "model: tiny\ntrain: {epochs: 16, schedule: cosine}",
    )
    configure(folder, rows, "classification", data, rest)
    ways = {"bags": "data.bag=patient", "slides": "data.score_by=patient"}
    table_head("labels", "AUC of patients, by seed", "Brier score")
    found = {}
    for name, setting in ways.items():
        found[name] = [trained(folder, f"{name}{s}", setting, f"train.seed={s}") for s in SEEDS]
        table_row(name, _each(found[name], "auc"), _each(found[name], "brier"))
    ours, theirs = found.values()
    return [
        _mean(ours, "auc") >= _mean(theirs, "auc"),
        _mean(ours, "brier") < _mean(theirs, "brier"),
    ]


def survival(folder: Path) -> list[bool]:
    random = np.random.default_rng(0)
    risks = random.uniform(-2, 2, 400)  # the logarithm of the hazard
    events, ends = random.exponential(24 * np.exp(-risks)), random.uniform(0, 100, len(risks))
    times, seen = np.minimum(events, ends).round(2), events <= ends
    rows = [
        {"image": draw(folder / f"{n}.tiff", 192, n, crowding=1.6 + 0.7 * risk)}
        | {"months": times[n], "dead": int(seen[n]), "split": _split(n, 200)}
        for n, risk in enumerate(risks)
    ]
    rest = "model: tiny\ntrain: {epochs: 4, lr: 3e-4}"
    configure(folder, rows, "survival", "time: months, event: dead, augment: false", rest)
    truth = concordance_index(times[200:], -risks[200:], seen[200:])
    runs = [trained(folder, f"survival{s}", f"train.seed={s}") for s in SEEDS]
    table_head("censored", "concordance of the true risk", "of the model, by seed")
    table_row(f"{1 - seen.mean():.0%}", f"{truth:.3f}", _each(runs, "c_index"))
    return [run["c_index"] >= truth - 0.05 for run in runs]


def sampling(folder: Path) -> list[bool]:
    rows = [
        {"image": draw(folder / f"{n}.tiff", 2048, n, finding=100 * (n % 2))}
        | {"label": n % 2, "split": _split(n, 24)}
        for n in range(24 + 40)
    ]
    rest = "model: tiny\nmemory: {device: 256MiB, host: 256MiB}\ntrain: {epochs: 6}"
    configure(folder, rows, "classification", "val_fraction: 0, augment: false", rest)

    def by_seed(name: str, *settings: str) -> list[dict[str, float]]:
        runs = [trained(folder, f"{name}{s}", *settings, f"train.seed={s}") for s in SEEDS]
        seconds = f"{_mean(runs, 'seconds'):.0f} s"
        table_row(name, " ".join(settings), _each(runs, "auc"), seconds)
        return runs

    table_head("training", "settings", "AUC, by seed", "time")
    exact, sampled = by_seed("exact"), by_seed("sampled", "train.backward_samples=4")
    # As many pixels go backward as in a sampled step. Its epochs are set to take the same time.
    bag = "data.patches=4", "model.patch=256"
    short, long = (trained(folder, f"trial{n}", *bag, f"train.epochs={n}") for n in (2, 26))
    epoch = (long["seconds"] - short["seconds"]) / 24
    epochs = 2 + round((_mean(sampled, "seconds") - short["seconds"]) / epoch)
    by_seed("bag", *bag, f"train.epochs={epochs}")
    return [
        _mean(sampled, "auc") >= _mean(exact, "auc") - 0.02,
        _mean(sampled, "seconds") <= _mean(exact, "seconds") / 2,
    ]


if __name__ == "__main__":
    parts: dict[str, Callable[[Path], list[bool]]] = {
        part.__name__: part for part in (bags, survival, sampling)
    }
    if len(sys.argv) != 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    (place := Path(sys.argv[2]).absolute() / sys.argv[1]).mkdir(parents=True, exist_ok=True)
    sys.exit(sum(not met for met in parts[sys.argv[1]](place)))
