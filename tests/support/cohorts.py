"""A cohort of small pictures, and a network of one layer, so that a fit takes about a second."""

from pathlib import Path

import numpy as np
import PIL.Image

NET = """from torch import nn
def pooled(in_channels, num_classes):
    layer = nn.Conv2d(in_channels, num_classes, 4, 4)
    return nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())
def dense(in_channels, num_classes):
    return nn.Conv2d(in_channels, num_classes, 3, padding=1)
"""
CONFIG = """task: classification
data: {table: cohort.csv, augment: false}
model: small.py:pooled
train: {epochs: 1, lr: 1e-2}
"""


def write_cohort(name, patients, first=0):
    """Two pictures a patient. Brightness tells the label, but not always."""
    lines, random = ["image,mask,patient,label,grade,site,eye"], np.random.default_rng(first)
    for number in range(2 * first, 2 * (first + patients)):
        patient = number // 2
        values = random.integers(60, size=(16, 16, 3)) + random.integers(90) + patient % 2 * 50
        PIL.Image.fromarray(values.astype(np.uint8)).save(f"{number}.png")
        PIL.Image.fromarray((values[..., 0] > values.mean()).astype(np.uint8)).save(
            f"m{number}.png"
        )
        site = ("north", "<b>south", "=west")[patient % 3]
        label = "ab"[patient % 2]
        lines.append(f"{number}.png,m{number}.png,p{patient},{label},{patient % 4},{site},L")
    Path(name).write_text("\n".join(lines) + "\n")


def column(table, name, kind=float):
    return np.array([kind(row[name]) for row in table])
