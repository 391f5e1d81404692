"""What the tests of commands share: a file of networks, and readers of what commands write."""

import csv
from pathlib import Path

import safetensors.torch

NETS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, in_channels, num_classes, trouble=None):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(in_channels, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU())
        self.middle, self.head = Middle(trouble), nn.Linear(4, 5 if trouble == "shape" else num_classes)

    def forward(self, x):
        return self.head(self.middle(self.stem(x)).mean((2, 3)))

class Middle(nn.Module):
    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def forward(self, x):
        if self.trouble == "branch" and x.max() > 0:
            return -x
        if self.trouble == "kink":
            return (x - x).sqrt()
        return x.missing if self.trouble == "bug" else x * float("nan") if self.trouble == "nan" else x

def volumes(in_channels):
    return nn.Sequential(nn.Conv3d(in_channels, 8, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten())
"""

# With these rates, a run that is trained further equals one that was longer from the start.
STEADY = "train.schedule=constant train.warmup=0"


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def weights(folder):
    return safetensors.torch.load_file(f"{folder}/model/model.safetensors")
