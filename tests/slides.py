"""Images for tests: the public samples, and small ones made on the spot."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile

from gigatrain.images.image import Image, slices

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"


def sample(name):
    path = SAMPLES / name
    if not path.exists():
        outcome = pytest.fail if os.environ.get("GIGATRAIN_NEED_SAMPLES") else pytest.skip
        outcome(f"the public sample {name} is not in ../shared/samples")
    return path


class InMemory(Image):
    def __init__(self, values):
        super().__init__("array", values.shape, values.dtype, None)
        self.values, self.reads = values, []

    def _read(self, region):
        self.reads.append(region)
        return self.values[slices(region, [0] * len(region))].copy()


def write_slide(path, picture, mpp=0.5, factors=(1,), **options):
    """A tiled TIFF from an array (H, W) or (H, W, 3), with averaged levels."""
    with tifffile.TiffWriter(path) as writer:
        for factor in factors:
            h, w = (size // factor for size in picture.shape[:2])
            blocks = picture[: h * factor, : w * factor].reshape(
                h, factor, w, factor, *picture.shape[2:]
            )
            resolution = (
                {"resolution": (1e4 / mpp / factor,) * 2, "resolutionunit": 3} if mpp else {}
            )
            writer.write(
                blocks.mean((1, 3)).round().astype(picture.dtype),
                subfiletype=int(factor > 1),
                **{"tile": (64, 64), "metadata": None} | resolution | options,
            )
    return path


def noise(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
