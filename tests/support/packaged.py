"""Fixtures of a project whose pictures share one name, and whose network is in a package."""

import logging
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.support.files import write_volumes

NET = """from torch import nn
from .parts import SIDE
def make(in_channels, num_classes):
    layer = nn.Conv2d(in_channels, num_classes, SIDE, SIDE)
    return nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
VOXELS = """from torch import nn
def make(in_channels, num_classes):
    return nn.Conv3d(in_channels, num_classes, 1)
"""
FIT = "fit small.yaml output=runs/run"


def picture(name, seed):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    values = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    PIL.Image.fromarray(values).save(name, "BMP")  # all of one size


@pytest.fixture
def project(run):
    """Four pictures with one name, and a network in a package."""
    for seed, patient in enumerate("abcd"):
        picture(f"{patient}/x.bmp", seed)
    lines = "a/x.bmp,0,A,train", "b/x.bmp,1,B,train", "c/x.bmp,0,C,val", "d/x.bmp,1,D,val"
    Path("small.csv").write_text("\n".join(["image,label,patient,split", *lines]))
    Path("small.yaml").write_text(
        "task: classification\ndata: small.csv\nmodel: own.net:make\ntrain: {epochs: 1}\n"
    )
    Path("own").mkdir()
    for name, text in ("__init__", ""), ("net", NET), ("parts", "SIDE = 8\n"):
        Path(f"own/{name}.py").write_text(text)
    yield run
    forget_package()


def forget_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "own"]:
        del sys.modules[name]


@pytest.fixture
def fitted(project, trained):
    """As `project`, with the run runs/run."""
    trained(FIT.removeprefix("fit "))
    return project


@pytest.fixture
def volumes(project):
    """As `project`, with a segmentation of volumes as runs/run."""
    write_volumes(Path(), 2)
    Path("voxels.py").write_text(VOXELS)
    Path("v.yaml").write_text("task: segmentation\ndata: volumes.csv\nmodel: voxels.py:make\n")
    project("fit v.yaml train.epochs=1 output=runs/run")
    return project


@pytest.fixture
def warnings(monkeypatch):
    texts = []
    monkeypatch.setattr(
        logging.getLogger("gigatrain"), "warning", lambda text, *parts: texts.append(text % parts)
    )
    return texts


def contents(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}
