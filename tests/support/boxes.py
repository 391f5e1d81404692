"""A cohort of small pictures with bright squares, and a table of their boxes."""

from pathlib import Path

import numpy as np
import PIL.Image

BACKBONE = """from torch import nn
def backbone(in_channels):
    return nn.Sequential(nn.Conv2d(in_channels, 4, 3, 2, 1), nn.Tanh(), nn.Conv2d(4, 4, 3, 2, 1))
class pooling(nn.Module):
    def __init__(self, in_features):
        super().__init__()
        self.layer = nn.Linear(in_features, 3)
    def forward(self, vectors, coords):
        return self.layer(vectors).tanh().mean(0)
"""
CONFIG = """task: classification
data: {table: cohort.csv, boxes: boxes.csv, augment: false}
model: {backbone: "net.py:backbone"}
train: {epochs: 1, lr: 1e-2}
"""
HEIGHT, WIDTH, SIDE = 37, 50, 6


def corner(number):
    """The x and y of the square in a picture with an odd number."""
    return 3 + 3 * number, 26 - 2 * number


def write_boxed_cohort():
    """Twelve pictures; the odd ones have a square. Pictures 2, 3, 8 and 9 are not annotated."""
    random, rows = np.random.default_rng(0), ["image,label,split,pair,outline"]
    boxes = ["image,class,x,y,width,height"]
    for number in range(12):
        (x, y), mask = corner(number), np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[y : y + SIDE, x : x + SIDE] = number % 2
        values = random.integers(60, size=mask.shape) + 190 * mask
        PIL.Image.fromarray(values.astype(np.uint8)).save(f"{number}.png")
        if is_annotated := number not in (2, 3, 8, 9):
            PIL.Image.fromarray(mask).save(f"m{number}.png")
            place = f"spot,{x},{y},{SIDE},{SIDE}" if number % 2 else "No Finding,,,,"
            boxes.append(f"{number}.png,{place}")
        split, pair = "train" if number < 6 else "val", f"{number < 6}{number % 2}"
        rows.append(f"{number}.png,{number % 2},{split},{pair},{f'm{number}.png' * is_annotated}")
    Path("cohort.csv").write_text("\n".join(rows))
    Path("boxes.csv").write_text("\n".join(boxes))
    Path("net.py").write_text(BACKBONE)
    Path("run.yaml").write_text(CONFIG)
