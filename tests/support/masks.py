"""Mask files, and the classes that a run reads from them."""

from pathlib import Path

import nrrd
import numpy as np
import PIL.Image

from gigatrain.data.masks import open_mask
from gigatrain.images.formats import read_pyramid
from tests.support.slides import noise


def picture(height=20, width=20):
    PIL.Image.fromarray(noise(height, width, 3)).save("image.png")
    return read_pyramid(Path("image.png"))


def classes_of(name, image, numbers=None, options=None, classes=()):
    return open_mask(Path(name), image, None, numbers or {"1": 1}, 0, options, classes)[0]


def png(name, values, palette=None):
    saved = PIL.Image.fromarray(np.asarray(values, np.uint8))
    if palette:
        saved.putpalette(palette)
    saved.save(name)
    return name


def slicer(name, voxels, segments=(), origin=(0, 0, 0)):
    """Voxels are (k, j, i), or several layers of that. A segment is (name, layer, value)."""
    layered = voxels.ndim == 4
    header = {
        "space": "right-anterior-superior",
        "space origin": np.array(origin, float),
        "kinds": ["list"] * layered + ["domain"] * 3,
        "space directions": np.vstack([np.full((int(layered), 3), np.nan), np.eye(3)]),
    }
    nrrd.write(name, np.moveaxis(voxels.T, -1, 0) if layered else voxels.T, header)
    fields = "".join(
        f"\nSegment{n}_Name:={text}\nSegment{n}_Layer:={layer}\nSegment{n}_LabelValue:={value}"
        for n, (text, layer, value) in enumerate(segments)
    )
    Path(name).write_bytes(Path(name).read_bytes().replace(b"\n\n", f"{fields}\n\n".encode(), 1))
    return Path(name)


ORGANS = np.zeros((6, 8, 10), np.uint8)
ORGANS[1:5, 2:7, 3:9], ORGANS[2:4, 3:5, 4:6] = 1, 2
SWAPPED = np.array([0, 2, 1], np.uint8)[ORGANS]
NAMED = [("liver", 0, 1), ("cyst", 0, 2)]
