"""Records what a release does with stored runs. The tests ask the same of today's code.

    python tests/stored/record.py FOLDER

Run it with the release's code on PYTHONPATH, once its runs are in FOLDER. See README.md.
"""

import csv
import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import safetensors.numpy
import yaml

import gigatrain
from gigatrain.cli.commands import app


def predictions(run, requests):
    """The results as cells by name, and as arrays by name. A request has `predict`'s arguments."""
    model, cells, arrays = gigatrain.load(run, trust_code=True), {}, {}
    for number, request in enumerate(requests):
        result = model.predict(**request)
        cells |= {f"{number} probability {k}": v for k, v in result.probabilities.items()}
        cells |= {f"{number} value {k}": v for k, v in result.values.items()}
        if result.probabilities:
            cells[f"{number} prediction"] = result.prediction
        if result.image is not None:
            arrays[f"image {number}"] = np.ascontiguousarray(result.image[:])
    return cells, arrays


def _rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def resumed(run, config):
    """Train one more epoch. Return the sides and the losses as cells, and the last weights."""
    epochs = yaml.safe_load(config.read_text())["train"]["epochs"] + 1
    app(["fit", str(config), f"output={run}", f"train.epochs={epochs}"], standalone_mode=False)
    cells, arrays = {}, {}
    for member in sorted(run.glob("fold[0-9]")) or [run]:
        name, rows = member.name, _rows(member / "metrics.csv")
        cells[f"{name} sides"] = " ".join(row["split"] for row in _rows(member / "splits.csv"))
        cells[f"{name} train_loss"] = float(rows[epochs - 1]["train_loss"])
        state = safetensors.numpy.load_file(member / "checkpoints/last.safetensors")
        arrays |= {f"{name} {k}": v for k, v in state.items() if k.startswith("network.")}
    return cells, arrays


def record(folder):
    """In a copy of the folder, since the stored runs must stay as they are."""
    expected = folder / "expected"
    expected.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home, chdir(shutil.copytree(folder, f"{home}/copy")):
        for name, plan in yaml.safe_load(Path("runs.yaml").read_text()).items():
            results = {"predicted": predictions(Path(name), plan["predict"])}
            if "resume" in plan:
                results["resumed"] = resumed(Path(name), Path(plan["resume"]))
            for kind, (cells, arrays) in results.items():
                (expected / f"{name}.{kind}.json").write_text(json.dumps(cells, indent=1) + "\n")
                np.savez_compressed(expected / f"{name}.{kind}.npz", **arrays)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
