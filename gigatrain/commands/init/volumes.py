"""Settings for segmenting volumes, chosen from the data by the rules of nnU-Net.

Isensee et al., Nature Methods 18, 2021.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from gigatrain.config.schema import Data
from gigatrain.data.cases import IGNORE, ImageFiles
from gigatrain.data.columns import TaskColumns
from gigatrain.data.masks import labels_in, open_mask
from gigatrain.data.problems import Problems
from gigatrain.data.splits import read_given
from gigatrain.images.image import pieces
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.opening import open_channels

Keys = dict[str, tuple[Any, str]]  # each key's value, and a note
T = TypeVar("T")

_HEADERS, _VOLUMES = 500, 40  # that are read, at most
_SAMPLE = 10_000  # foreground voxels of each volume
_THICK = 3  # times the other axes' spacing
_SMALLEST_MAP, _WIDTHS = 4, (32, 64, 128, 256, 320, 320)
_STEPS, _EPOCHS = 25_000, (20, 1000)
_AUGMENT = {"rotate": 20, "scale": 0.2, "gamma": 0.3, "noise": 0.1, "blur": 1}
_AUGMENT |= {"brightness": 0.25, "contrast": 0.25, "low_resolution": 0.5}
_ENDING = """\
  # crop: [128, 128, 128]  # to train on crops, in place of whole volumes
  # crops: 4               # of each volume in an epoch
model:
  name: unet
  args:
    widths: {widths}  # the median volume, {size}, is halved while {least} voxels are left
    deep_supervision: true
    # blocks: {blocks}  # for a residual encoder
train:
  epochs: {epochs}  # about {steps} steps
  lr: 1e-3
  schedule: cosine
  warmup: 1
  clip: 12
# memory:
#   device: 20GB           # by default, a share of what is free
"""


def choices(data: Data, modalities: Sequence[str]) -> tuple[Keys, str] | None:
    """Keys under `data`, and the rest of a config. None unless the images are volumes."""
    problems, columns = (
        Problems(data.table),
        TaskColumns(files={"mask": data.mask}, optional_files=("mask",)),
    )
    cases = [case for case in read_given(data, columns, problems)[1] if case.split == "train"]
    problems.stop_if_any()
    files = _spread([case.only_image for case in cases], _HEADERS)
    if not files or len(open_channels(files[0].paths).levels[0].shape) != 4:
        return None
    opened = [
        (f, open_channels(f.paths))
        for f in tqdm(files, "Opening", leave=False, disable=None, delay=2)
    ]
    views = [view for _, pyramid in opened if len((view := pyramid.view(None)).shape) == 4]
    keys: Keys = {}
    sizes, spacing = np.array([view.shape[1:] for view in views], float), np.ones(3)
    if all(view.spacing for view in views):
        spacings = np.array([view.spacing for view in views])
        spacing, note = _spacing(spacings, sizes)
        keys["spacing"], sizes = (_rounded(spacing), note), sizes * spacings / spacing
    keys["intensity"] = _intensity(_spread(opened, _VOLUMES), data, modalities)
    keys["augment"] = _AUGMENT, "add flip: true if left and right have the same classes"
    size = np.median(sizes, 0).round()
    depth, epochs = _depth(size, spacing), int(np.clip(round(_STEPS / len(cases)), *_EPOCHS))
    return keys, _ENDING.format(
        widths=list(_WIDTHS[:depth]),
        size="×".join(f"{n:.0f}" for n in size),
        least=_SMALLEST_MAP,
        blocks=[1, 3, 4, 6, 6, 6][:depth],
        epochs=epochs,
        steps=epochs * len(cases),
    )


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: -(-len(items) // most) or 1]


def _rounded(numbers: Any) -> list[float]:
    return [float(f"{number:.6g}") for number in numbers]


def _spacing(spacings: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, str]:
    spacing, size = np.median(spacings, 0), np.median(sizes, 0)
    axis = int(spacing.argmax())
    finer = np.delete(spacing, axis).max()
    if spacing[axis] > _THICK * finer and _THICK * size[axis] < np.delete(size, axis).min():
        spacing[axis] = max(np.percentile(spacings[:, axis], 10), finer)
        return spacing, "mm: the median, but for thick slices the 10th percentile"
    return spacing, "mm: the median"


def _depth(size: np.ndarray, spacing: np.ndarray) -> int:
    """Follows the strides of the built-in U-Net, which halves thick slices later."""
    for depth in range(1, len(_WIDTHS)):
        strides = np.where(spacing < 2 * spacing.min(), 2, 1)
        size, spacing = size / strides, spacing * strides
        if size[strides > 1].min() < _SMALLEST_MAP:
            return max(depth, 2)
    return len(_WIDTHS)


def _intensity(
    opened: Sequence[tuple[ImageFiles, Pyramid]], data: Data, modalities: Sequence[str]
) -> tuple[Any, str]:
    is_ct = list(map(bool, opened[0][1].hounsfield))
    if len(modalities) == len(is_ct):
        is_ct = [ct or name.casefold() == "ct" for ct, name in zip(is_ct, modalities, strict=True)]
    if not any(is_ct):
        return "zscore", "each channel of each volume by its own mean and deviation"
    alike = (pair for pair in opened if len(pair[1].files) == len(is_ct))
    each = [
        _foreground(*pair, data)
        for pair in tqdm([*alike], "Reading", leave=False, disable=None, delay=2)
    ]
    rules: list[Any] = []
    for values, ct in zip(np.concatenate(each, 1), is_ct, strict=True):
        values = values[np.isfinite(values)].astype(float)
        window = _rounded(np.percentile(values, (0.5, 99.5))) if values.size else [0, 0]
        if ct and window[0] < window[1]:
            mean, std = _rounded((values.mean(), values.std()))
            rules.append({"window": window, "mean": mean, "std": std})
        else:
            rules.append("zscore")
    note = "for CT, the foreground's 0.5th and 99.5th percentiles, its mean and its deviation"
    return rules if len(rules) > 1 else rules[0], note


def _foreground(files: ImageFiles, pyramid: Pyramid, data: Data) -> np.ndarray:
    """A sample of the labelled voxels, with a row for each channel."""
    names, view = labels_in(files.mask, pyramid, None) - {"0"}, pyramid.view(None)
    numbers = {name: int((data.labels or {}).get(name) != IGNORE) for name in names}
    mask, generator = open_mask(files.mask, pyramid, None, numbers, 0), np.random.default_rng(0)
    kept, count = np.zeros((view.shape[0], 0), view.dtype), 0
    for region, (labels,) in pieces(mask):
        if new := int(np.count_nonzero(labels)):
            drawn = generator.choice(view._read(region)[:, labels > 0], _SAMPLE, axis=1)
            count += new
            replaced = generator.random(_SAMPLE) * count < new
            kept = np.where(replaced, drawn, kept) if kept.size else drawn
    return kept
