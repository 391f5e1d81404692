"""Every kind of view, and random regions to read from them."""

import numpy as np

from gigatrain.images.image import Cropped, Turned
from gigatrain.images.intensity import Jitter, Normalized
from gigatrain.images.masks.labels import Relabelled
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.masked import Masked
from gigatrain.images.views.spatial import Resampled, Warped
from tests.support.slides import noise

EXTENTS = {2: (97, 120), 3: (41, 36, 45)}


def regions(image):
    generator = np.random.default_rng(0)
    starts = [generator.integers(image.shape[1:]) for _ in range(7)]
    some = [[slice(at, at + generator.integers(1, 30)) for at in start] for start in starts]
    return [(slice(None), *region) for region in some] + [(slice(None),)]


def island(rank, dtype=np.uint8):
    """Noise below 255 near the middle, and 255 all round."""
    mask = np.zeros((8,) * rank, bool)
    mask[(slice(3, 5),) * rank] = True
    return Masked(InMemory(noise(3, *EXTENTS[rank]).astype(dtype)), mask, 1, 255)


def holed(rank):
    values = noise(2, *EXTENTS[rank]).astype(np.float32)
    return InMemory(np.where(values < 3, np.nan, values))


def matrix(rank):
    return np.eye(rank) + np.random.default_rng(1).uniform(-0.25, 0.25, (rank, rank))


def resampled(source, nearest=False):
    steps = (0.7, 1.9, 1)[: len(source.shape) - 1]
    extent = [int(size / step) for size, step in zip(source.shape[1:], steps, strict=True)]
    return Resampled(source, extent, steps, nearest)


JITTER = Jitter.draw(np.random.default_rng(0), 3, 0.2, 0.2, 0.2)
BLANK = {
    "resampled": lambda rank: resampled(island(rank)),
    "nearest": lambda rank: resampled(island(rank), True),
    "turned": lambda rank: Turned(
        island(rank), np.roll(range(rank), 1), [True, False, True][:rank]
    ),
    "cropped": lambda rank: Cropped(island(rank), tuple((3, n - 2) for n in EXTENTS[rank])),
    "warped": lambda rank: Warped(island(rank), matrix(rank), False, 255),
    "warped floats": lambda rank: Warped(island(rank, np.float32), matrix(rank), False, 255),
    "warped labels": lambda rank: Warped(island(rank), matrix(rank), True, 255),
    "warped onto black": lambda rank: Warped(island(rank), matrix(rank), False, 0),
    "relabelled": lambda rank: Relabelled(island(rank), {value: value for value in range(256)}),
}
VIEWS = BLANK | {
    "resampled NaN": lambda rank: resampled(holed(rank)),
    "warped NaN": lambda rank: Warped(holed(rank), matrix(rank), False, 0),
    "NaN turned by a warp": lambda rank: Warped(holed(rank), np.eye(rank)[::-1], False, 0),
    "jittered": lambda rank: Normalized(island(rank), 0.5, 0.2, jitter=JITTER),
}
