"""What a few of the training images show: stained tissue, and the values under CT's labels."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from gigatrain.data.cases import IGNORE, canonical_label
from gigatrain.data.masks import OTHERS, contents_of, open_mask
from gigatrain.errors import Error
from gigatrain.images.image import pieces
from gigatrain.images.intensity import Intensity
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.options import MaskOptions

T = TypeVar("T")

_PICTURES, _SCANS = 7, 20  # that are read, at most
_VOXELS = 10_000  # that are drawn of each scan
_COLOURED = 16  # of 255: the least difference between a coloured pixel's channels
_UNLABELLED = "0", "background", IGNORE


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: -(-len(items) // most) or 1]


def are_stained(pictures: Sequence[Pyramid]) -> bool:
    """Whether most of the pictures that have any colour look like haematoxylin and eosin."""
    votes = []
    for picture in _spread(pictures, _PICTURES):
        if picture.levels[0].shape[0] == 3 and picture.levels[0].dtype == np.uint8:
            with suppress(Error):  # it is reported with its row, when the image is read
                votes.append(_looks_stained(picture.thumbnail(64)[:]))
    return votes.count(True) > votes.count(False)


def _looks_stained(picture: np.ndarray) -> bool | None:
    """Whether an RGB picture is bright, and pink or purple. None if it has hardly any colour.

    Both stains absorb green most. Skin, mucosa and the retina absorb blue about as much, or more.
    """
    coloured = np.ptp(picture, axis=0) >= _COLOURED
    if coloured.mean() < 0.02:
        return None
    red, green, blue = picture[:, coloured].astype(int)
    stained = (red > green) & (4 * (blue - green) > red - green)
    return bool(stained.mean() > 2 / 3 and np.median(picture.max(0)) > 100)


def labelled_window(
    scans: Sequence[tuple[Pyramid, Path]],
    channel: int,
    classes: Mapping[str, str],
    options: MaskOptions,
) -> Intensity | None:
    """nnU-Net's rule for CT, from scans and their masks. None if the labelled values do not vary.

    The window is from the 0.5th to the 99.5th percentile of the labelled voxels, whose mean and
    standard deviation then standardise it. `classes` is as data.labels.
    """
    samples = [np.zeros(0)]
    for scan, mask in tqdm(_spread(scans, _SCANS), "Reading", leave=False, disable=None, delay=2):
        with suppress(Error):  # it is reported with its row, when the mask is checked
            samples.append(_labelled_values(scan, mask, channel, classes, options))
    values = np.concatenate(samples)
    if not (values := values[np.isfinite(values)]).size:
        return None
    limits = np.percentile(values, (0.5, 99.5))
    values = values.clip(*limits)  # so that metal does not decide the standard deviation
    low, high, mean, std = (float(f"{n:.6g}") for n in (*limits, values.mean(), values.std()))
    return Intensity("window", (low, high), (mean, std)) if low < high else None


def _labelled_values(
    scan: Pyramid, mask: Path, channel: int, classes: Mapping[str, str], options: MaskOptions
) -> np.ndarray:
    """A random sample of the voxels that have a foreground class. Reads piece by piece."""
    given, numbers = {canonical_label(key): name for key, name in classes.items()}, {}
    for label, alias in contents_of(mask, scan, None, options).labels.items():
        keys = (label, alias) if label == "0" else (alias, label, OTHERS)
        name = next((given[key] for key in keys if key in given), label)
        numbers[label] = int(name.lower() not in _UNLABELLED)
    view, generator = scan.view(None), np.random.default_rng(0)
    kept, count = np.zeros(0), 0
    for region, (labels,) in pieces(open_mask(mask, scan, None, numbers, 0, options)):
        if new := int(np.count_nonzero(labels)):
            drawn = generator.choice(view._read(region)[channel][labels > 0], _VOXELS)
            count += new
            replaced = generator.random(_VOXELS) * count < new
            kept = np.where(replaced, drawn, kept) if kept.size else drawn
    return kept
