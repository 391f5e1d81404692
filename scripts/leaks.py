"""The out-of-fold AUC on random labels, for each way of naming patients.

    python scripts/leaks.py FOLDER [WAY...]

Each patient has three near-identical pictures, which a linear model learns by heart. An honest
interval includes 0.5. The way `nothing` names no patients, and shows what a leak would give.
"""

import contextlib
import csv
import io
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pydicom
from gigatrain.runs.folds.fit import fit_folds

from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job

PATIENTS, SIDE = 40, 16
NETWORK = f"""from torch import nn
def make(in_channels, num_classes):
    layer = nn.Conv2d(in_channels, num_classes, {SIDE})
    return nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())
def backbone(in_channels):
    return nn.Conv2d(in_channels, 8, {SIDE})
"""
CONFIG = """task: classification
data: {{table: table.csv, folds: 3, fold: all, {}}}
model: {}
train: {{epochs: 4, lr: 1e-2}}
output: run
"""
# A file's name, a column with its cell, and keys of the config.
WAYS = {
    "nothing": ("{n}.png", "site", "a", ""),
    "patient": ("{n}.png", "patient", "H{p}", ""),
    "patient_id": ("{n}.png", "patient_id", "H{p}", ""),
    "subject": ("{n}.png", "Subject", "{p}", ""),
    "animal": ("{n}.png", "Animal ID", "M{p}", ""),
    "spellings": ("{n}.png", "patient", "{spelling}{p}", ""),
    "barcodes": ("TCGA-A1-{p:04}-01Z-00-DX{n}.png", "site", "a", ""),
    "names": ("patient_{p:03}_node_{n}.png", "site", "a", ""),
    "dicom": ("{n}.dcm", "site", "a", ""),
    "score_by": ("{n}.png", "exam", "E{p}", "score_by: exam"),
    "bag": ("{n}.png", "exam", "E{p}", "bag: exam"),
    "copies": ("{n}.{format}", "site", "a", ""),
}


def write_image(path: Path, values: np.ndarray, patient: int) -> None:
    if path.suffix != ".dcm":
        return PIL.Image.fromarray(values).save(path)
    data = pydicom.Dataset()
    data.SOPClassUID, data.PatientID = pydicom.uid.SecondaryCaptureImageStorage, f"H{patient}"
    data.set_pixel_data(values, "MONOCHROME2", 8)
    data.save_as(path, enforce_file_format=True)


def write_study(folder: Path, way: str) -> None:
    name, column, cell, keys = WAYS[way]
    folder.mkdir(parents=True)
    generator, lines = np.random.default_rng(0), [f"image,label,{column}"]
    for patient, label in enumerate(generator.permutation(PATIENTS) % 2):
        own = generator.integers(0, 250, (SIDE, SIDE))
        for k in range(3):
            values = own + generator.integers(0, 4, own.shape) * (way != "copies")
            fields = {"p": patient, "n": f"{patient:02}{k}", "spelling": ("P", "p", "P-")[k]}
            file = name.format(format=("png", "tif", "bmp")[k], **fields)
            write_image(folder / file, values.astype(np.uint8), patient)
            lines.append(f"{file},{label},{cell.format(**fields)}")
    (folder / "table.csv").write_text("\n".join(lines))
    (folder / "network.py").write_text(NETWORK)
    model = "{backbone: network.py:backbone}" if way == "bag" else "network.py:make"
    (folder / "config.yaml").write_text(CONFIG.format(keys, model))


def main() -> None:
    for way in sys.argv[2:] or WAYS:
        write_study(folder := Path(sys.argv[1], way), way)
        with contextlib.redirect_stdout(io.StringIO()):
            fit_folds(load_config(folder / "config.yaml"), Job())
        rows = csv.DictReader((folder / "run/out_of_fold_metrics.csv").read_text().splitlines())
        auc = next(row for row in rows if row["metric"] == "auc")
        value, low, high = (float(auc[key]) for key in ("value", "low", "high"))
        print(f"{way}: {value:.2f} [{low:.2f}, {high:.2f}]", flush=True)


if __name__ == "__main__":
    main()
