"""Trains the default recipe on IDRiD's four lesions at several sizes, and tabulates their AUPR.

    python -m benchmarks idrid "A. Segmentation" study/ --run half
    python -m benchmarks idrid "A. Segmentation" study/

The first trains one run, and scores it on the 27 test images. Several can go at once. The second
prints the table of those that have finished. The epoch is chosen on a fifth of the training images.

The data set is by Porwal et al., "Indian Diabetic Retinopathy Image Dataset (IDRiD)", Data 3(3),
2018, under CC BY 4.0.
"""

import csv
import json
import subprocess
import time
from pathlib import Path

from benchmarks.measuring import GIGATRAIN, parser_for
from gigatrain.text import write_text

LESIONS = "microaneurysms", "haemorrhages", "hard_exudates", "soft_exudates"
RUNS = {
    "eighth": "data.scale=0.125 data.crop=224",  # so small a picture is not cropped by default
    "half": "data.scale=0.5",
    "full": "",
    "context": "data.scale=0.5 data.crop=512",  # half size validates better than full size
}
_TOY = "data.crop=64 data.crops=2 train.batch_size=4 train.epochs=1"


def write_config(source: Path, folder: Path) -> Path:
    """Write the table as `init` does, and a config without the optic disc, which is no lesion."""
    from gigatrain.commands.init.folders import tabulate

    kinds = tabulate(source, folder / "idrid.csv", wants_labels=False).mask_kinds
    masks = {name: kind for name in LESIONS for kind in kinds if kind.startswith(name)}
    if len(masks) < len(LESIONS):
        raise SystemExit(f"{source} lacks the masks of some lesions. Give 'A. Segmentation'.")
    settings = {"data": {"table": "idrid.csv", "mask": masks}, "model": "resnet18"}
    write_text(config := folder / "idrid.yaml", json.dumps({"task": "segmentation"} | settings))
    return config


def timed(*arguments: object) -> float:
    """Run a command of gigatrain, and return its minutes by the clock."""
    start = time.monotonic()
    if status := subprocess.run([*GIGATRAIN, *map(str, arguments)], check=False).returncode:
        raise SystemExit(status)
    return (time.monotonic() - start) / 60


def train_and_score(source: Path, folder: Path, settings: list[str]) -> None:
    """Make one run in `folder`, and leave its figures in result.json there."""
    from gigatrain.store import checkpoint

    folder.mkdir(parents=True)
    config, run = write_config(source, folder), folder / "run"
    fit = timed("fit", config, *settings, f"output={run}")
    evaluate = timed("evaluate", run, *(s for s in settings if s.startswith("memory.")))
    with (run / "evaluation" / "test" / "metrics.csv").open(encoding="utf-8-sig") as file:
        metrics = {row.pop("metric"): row for row in csv.DictReader(file)}
    saved = checkpoint.read(run)
    assert saved
    steps = max(int(value) for key, value in saved.tensors.items() if key.endswith(".step"))
    result = {"settings": settings, "steps": steps, "fit": fit, "evaluate": evaluate}
    write_text(folder / "result.json", json.dumps(result | {"metrics": metrics}))


def table(output: Path) -> str:
    """The finished runs as a Markdown table, with each AUPR's 95% interval."""
    names = [name.replace("_", " ") for name in LESIONS]
    rows = [["run", *names, "mean", "steps", "`fit`, min", "`evaluate`, min"]]
    rows.append(["---"] * len(rows[0]))
    for name in RUNS:
        if (path := output / name / "result.json").exists():
            result = json.loads(path.read_text())
            each = (result["metrics"][key] for key in (*(f"aupr_{n}" for n in LESIONS), "aupr"))
            numbers = ([float(m[key] or "nan") for key in ("value", "low", "high")] for m in each)
            cells = [f"{value:.3f} ({low:.2f} to {high:.2f})" for value, low, high in numbers]
            times = (f"{result[command]:.1f}" for command in ("fit", "evaluate"))
            rows.append([name, *cells, str(result["steps"]), *times])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments: list[str]) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("source", type=Path, help="the data set's folder 'A. Segmentation'")
    parser.add_argument("output", type=Path, help="the folder for the runs")
    parser.add_argument("settings", nargs="*", help="for fit, as in memory.device=16GB")
    parser.add_argument("--run", choices=RUNS, help="the run to make")
    parser.add_argument("--minutes", type=float, default=25, help="for its fit; by default 25")
    parser.add_argument("--weights", type=Path, help="a file with ResNet-18's pretrained weights")
    parser.add_argument("--toy", action="store_true", help="train for only a few small steps")
    given = parser.parse_intermixed_args(arguments)
    if given.run:
        if (folder := given.output / given.run).exists():
            parser.error(f"{folder} exists. Move it away, or choose another folder.")
        settings = RUNS[given.run].split()
        settings += _TOY.split() if given.toy else [f"train.hours={given.minutes / 60}"]
        settings += [f"model.pretrained={given.weights}"] if given.weights else []
        train_and_score(given.source, folder, [*settings, *given.settings])
    print(table(given.output))
    return 0
