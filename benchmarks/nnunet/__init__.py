"""nnU-Net's results folders, beside nnunetv2 itself, which must be installed for this.

    python -m benchmarks nnunet Task04_Hippocampus/ work/ [PART...]

  agreement  nnunetv2 briefly trains narrow models on the hippocampus, and both predict with them
  tuning     the Dice of such a folder, and that of a run which starts from it
  large      the memory and the time for a large scan and 117 classes

The hippocampus is Task04 of the Medical Segmentation Decathlon. The trained models and nnU-Net's
masks stay in the work folder, and are used again. The exit status is the number of missed targets.
"""

import csv
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image

from benchmarks.measuring import (
    GIGATRAIN,
    GiB,
    Targets,
    in_new_process,
    parser_for,
    table_head,
    table_row,
)
from benchmarks.nnunet import reference
from benchmarks.nnunet.reference import STUDIES
from gigatrain.text import bare_name, write_csv

_FULL, _SURVIVED = (512, 512, 458), (256, 256, 128)
_AS_TRAINED = {"as trained": "imagesTs"}
_TESTS = _AS_TRAINED | {"resampled": "imagesResampled"}


def _measured(folder: Path, *command: object) -> tuple[float, float]:
    """Run a command. Returns its peak of resident memory in GiB, and its CPU seconds."""
    variables = os.environ | reference.environment(folder)
    child = subprocess.Popen(list(map(str, command)), stdout=sys.stderr, env=variables)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(map(str, command))} failed. See above.")
    return usage.ru_maxrss * 1024 / GiB, usage.ru_utime + usage.ru_stime


def _theirs(folder: Path, model: Path, *pairs: tuple[Path, Path]) -> tuple[float, float]:
    code = "import sys; from benchmarks.nnunet.reference import predict; predict(*sys.argv[1:])"
    return _measured(folder, sys.executable, "-c", code, model, *sum(pairs, ()))


def _ours(folder: Path, model: Path, images: Path, output: Path) -> tuple[float, float]:
    shutil.rmtree(output, ignore_errors=True)
    return _measured(folder, *GIGATRAIN, "predict", images, "--model", model, "--output", output)


def _model(name: str, folder: Path) -> Path:
    study = STUDIES[name]
    pattern = f"{study.dataset}/*__{study.configuration}/fold_{study.folds - 1}/*_final.pth"
    for finished in (folder / "results").glob(pattern):
        return finished.parents[1]
    return Path(in_new_process(reference.train, name, **reference.environment(folder)))


def _pixels(path: Path) -> np.ndarray:
    if path.name.endswith(".nii.gz"):
        return np.asarray(nibabel.load(path).dataobj)
    return np.asarray(PIL.Image.open(path))


def _compared(ours: Path, theirs: Path) -> tuple[int, float, float]:
    """The cases, their lowest share of equal voxels, and the lowest Dice of a class in any."""
    shares, scores = [], []
    for path in (*theirs.glob("*.nii.gz"), *theirs.glob("*.png")):
        name = "mask.ome.tif" if path.suffix == ".png" else "mask.nii.gz"
        first, second = _pixels(path), _pixels(ours / f"{bare_name(path)}_0000" / name)
        pairs = np.zeros((256, 256), int)
        for a, b in zip(first.T, second.T, strict=True):
            pairs += np.bincount(a.ravel() * np.int64(256) + b.ravel(), None, 2**16).reshape(
                256, -1
            )
        both = (pairs.sum(0) + pairs.sum(1))[1:]
        shares.append(pairs.trace() / pairs.sum())
        scores.append((2 * pairs.diagonal()[1:][both > 0] / both[both > 0]).min())
    return len(shares), min(shares), min(scores)


def _their_masks(
    name: str, folder: Path, kinds: Mapping[str, str] = _TESTS
) -> dict[str, tuple[Path, Path]]:
    """For each kind of a study's test scans, the folder of its images and of nnU-Net's masks."""
    study, pairs = STUDIES[name], {}
    for kind, part in kinds.items():
        here = folder / "tests" / f"{study.dataset}-{study.configuration}-{part}"
        for path in sorted((folder / "raw" / study.dataset / part).glob("*"))[: study.tested]:
            (here / "images").mkdir(parents=True, exist_ok=True)
            shutil.copy(path, here / "images")
            pairs[kind] = here / "images", here / "theirs"
    if missing := [pair for pair in pairs.values() if not pair[1].exists()]:
        _theirs(folder, _model(name, folder), *missing)
    return pairs


def agreement(folder: Path, only: str) -> Targets:
    table_head("Model", "Scans", "Cases", "Equal voxels, worst case", "Dice, worst class and case")
    for name in (name for name in STUDIES if only in name):
        for kind, (images, theirs) in _their_masks(name, folder).items():
            _ours(folder, _model(name, folder), images, ours := theirs.with_name("ours"))
            cases, share, dice = _compared(ours, theirs)
            table_row(name, kind, cases, f"{share:.3%}", f"{dice:.4f}")
            yield f"{name}, {kind}: 99.9% equal, Dice 0.99", share >= 0.999 and dice >= 0.99


def _mean_dice(predicted: Path, labels: Path) -> float:
    """The mean Dice of the two regions: the whole hippocampus, and its posterior part."""
    masks = ((_pixels(path), _pixels(labels / path.name)) for path in predicted.glob("*.nii.gz"))
    pairs = ((a >= n, b >= n) for a, b in masks for n in (1, 2))
    return float(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))


def _column(path: Path, name: str) -> list[float]:
    return [float(row[name]) for row in csv.DictReader(path.read_text().splitlines())]


def tuning(folder: Path, only: str) -> Targets:
    name, here = "3D residual, regions", folder / "tuning"
    raw, config = folder / "raw" / STUDIES[name].dataset, here / "tune.yaml"
    shutil.rmtree(here, ignore_errors=True)
    here.mkdir()
    rows = [
        {"image": raw / f"images{part}" / f"{bare_name(mask)}_0000.nii.gz", "mask": mask}
        | {"split": split}
        for part, split, count in (("Tr", "train", None), ("Ts", "val", STUDIES[name].tested))
        for mask in sorted((raw / f"labels{part}").glob("*.nii.gz"))[:count]
    ]
    write_csv(here / "cases.csv", rows)
    config.write_text("task: segmentation\ndata: cases.csv\ntrain: {epochs: 1}\n")
    start = _mean_dice(_their_masks(name, folder, _AS_TRAINED)["as trained"][1], raw / "labelsTs")
    table_head("Model", "Dice", "`val_dice`")
    table_row("the folder, by nnunetv2", f"{start:.4f}", "")
    runs = {"an epoch at a learning rate of 1e-12": ["train.lr=1e-12"], "an epoch by default": []}
    for number, (kind, settings) in enumerate(runs.items()):
        run, model = here / f"run{number}", f"model.start_from={_model(name, folder)}"
        _measured(folder, *GIGATRAIN, "fit", config, f"output={run}", model, *settings)
        _measured(folder, *GIGATRAIN, "evaluate", run)
        dice = float(np.mean(_column(run / "evaluation/val/cases.csv", "dice")))
        table_row(kind, f"{dice:.4f}", f"{_column(run / 'metrics.csv', 'val_dice')[0]:.4f}")
        if settings:
            yield "a run starts within 0.001 of the folder's Dice", abs(dice - start) < 0.001


def large(folder: Path, only: str) -> Targets:
    here, first = folder / "large", next(iter(STUDIES))
    if not (model := here / "model").exists():
        in_new_process(reference.write_large_model, str(_model(first, folder)), str(model))
    table_head("Voxels", "Predicted by", "Peak resident", "CPU seconds", "Equal voxels")
    for size in (_SURVIVED, _FULL):
        name = "×".join(map(str, size))
        if only not in name:
            continue
        images, ours, theirs = (here / f"{kind}-{size[0]}" for kind in ("scan", "ours", "theirs"))
        if not images.exists():
            in_new_process(reference.write_large_scan, str(images / "scan_0000.nii.gz"), size)
        peak, seconds = _ours(folder, model, images, ours)
        table_row(name, "gigatrain", f"{peak:.2f} GiB", f"{seconds:.0f}", "")
        if size == _FULL:
            yield f"{name} within 4 GiB", peak <= 4
        else:
            shutil.rmtree(theirs, ignore_errors=True)
            peak, seconds = _theirs(folder, model, (images, theirs))
            share = _compared(ours, theirs)[1]
            table_row(name, "nnunetv2", f"{peak:.2f} GiB", f"{seconds:.0f}", f"{share:.3%}")


def main(arguments: list[str]) -> int:
    parts, parser = (
        {part.__name__: part for part in (agreement, tuning, large)},
        parser_for(__doc__),
    )
    parser.add_argument("source", type=Path, help="the hippocampus, with its images and labels")
    parser.add_argument("folder", type=Path, help="for the data sets, the models and the masks")
    parser.add_argument("parts", nargs="*", default=list(parts), help="by default, all")
    parser.add_argument("--only", default="", help="skip the models and sizes that lack this text")
    given, targets = parser.parse_args(arguments), []
    if unknown := [name for name in given.parts if name not in parts]:
        parser.error(f"There is no part '{unknown[0]}'. Choose from {', '.join(parts)}.")
    if not any(given.source.glob("images*/*.nii.gz")):
        parser.error(f"{given.source} has no images/ or imagesTr/. Give the hippocampus's folder.")
    if not ((folder := given.folder.absolute()) / "raw").exists():
        reference.write_datasets(given.source, folder / "raw")
    for name in given.parts:
        targets += parts[name](folder, given.only)
        print()
    for description, met in targets:
        print(f"{'met' if met else 'MISSED'}: {description}")
    return sum(not met for _, met in targets)
