"""A small study in the current folder, with a mask file for each of two classes that overlap."""

from pathlib import Path

import numpy as np
import PIL.Image
import torch

from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.train.opening import open_study

CLASSES = "spot", "patch"
_CONFIG = """task: segmentation
data:
  table: lesions.csv
  image: '{id}.png'
  mask: {spot: 'spot/{id}.png', patch: 'patch/{id}.png'}
model: {name: unet, args: {widths: [4, 4]}}
train: {epochs: 1}
"""


def write_lesions():
    """Write five pictures and lesions.yaml, and return their masks. Every second has no patch."""
    random, masks = np.random.default_rng(0), np.zeros((5, 2, 36, 46), bool)
    for number, own in enumerate(masks):
        own[0] = (random.random((18, 23)) < 0.1).repeat(2, 0).repeat(2, 1)
        own[1, 5 + number : 21, 9:30] = number % 2 == 0
        pixels = random.integers(120, size=(3, 36, 46), dtype=np.uint8)
        pixels[:2] += own * np.uint8(100)
        PIL.Image.fromarray(pixels.transpose(1, 2, 0)).save(f"{number}.png")
        for name, mask in zip(CLASSES, own, strict=True):
            Path(name).mkdir(exist_ok=True)
            if mask.any():
                PIL.Image.fromarray(mask * np.uint8(255)).save(f"{name}/{number}.png")
    Path("lesions.csv").write_text("id,split\n0,train\n1,train\n2,val\n3,test\n4,test\n")
    Path("lesions.yaml").write_text(_CONFIG)
    return masks


def lesion_config(*overrides):
    return load_config(Path("lesions.yaml"), overrides)


def lesion_study(*overrides):
    return open_study(lesion_config(*overrides), Job(device=torch.device("cpu")))
