"""Runs a per-pixel network, and averages its output over mirror images and sliding windows."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from gigatrain.engine import Session, scratch_folder
from gigatrain.images.image import Image, Region, pieces
from gigatrain.images.storage.arrays import InMemory, OnDisk
from gigatrain.tasks.dense.outputs import dense_output
from gigatrain.tasks.prediction import Inference, check_finite

_DEVIATION = 1 / 8  # of a window's side, for its Gaussian weights, as in nnU-Net


def _windows(size: int, side: int, on_pixel: bool = False) -> Iterator[tuple[int, np.ndarray]]:
    """The starts of windows that overlap by half or more, with weights that add up to 1.

    The weights peak in the middle, or with `on_pixel` at the pixel after it, as nnU-Net's do.
    """
    side = min(side, size)
    count = math.ceil(2 * (size - side) / side) + 1
    starts = np.linspace(0, size - side, count).round().astype(int).tolist()
    centre = side // 2 if on_pixel else (side - 1) / 2
    bell = np.exp(-0.5 * ((np.arange(side) - centre) / (_DEVIATION * side)) ** 2)
    total = np.zeros(size)
    for start in starts:
        total[start : start + side] += bell
    return ((start, bell / total[start : start + side]) for start in starts)


def times_covered(extent: Sequence[int], windows: Sequence[int]) -> float:
    """The mean number of windows that a pixel lies in."""
    axes = map(_windows, extent, windows)
    return math.prod(sum(len(weights) for _, weights in axis) for axis in axes) / math.prod(extent)


def _subsets(axes: Sequence[int]) -> list[tuple[int, ...]]:
    return [some for n in range(len(axes) + 1) for some in itertools.combinations(axes, n)]


class MappedOutput(nn.Module):
    """A dense network, with a function on its output."""

    def __init__(
        self, module: nn.Module, channels: int, finish: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        super().__init__()
        self.module, self.channels, self.finish = module, channels, finish
        self.training = False

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The finished output, and a mean that shows whether the network's is finite."""
        output = dense_output(self.module(x), x, self.channels)
        return self.finish(output), output.mean()


class _WrittenOnce(OnDisk):
    """An output whose tiles of zeros take no room on the disk."""

    def write(self, region: Region, array: np.ndarray) -> None:
        if array.any():
            super().write(region, array)


def on_disk(shape: Sequence[int], dtype: Any) -> OnDisk:
    """The sink for outputs that are as large as their image."""
    return _WrittenOnce(tuple(shape), dtype, folder=scratch_folder(None))


def output_of(
    network: MappedOutput,
    image: Image,
    session: Session,
    options: Inference,
    skip_blank: bool,
    on_pixel: bool = False,
) -> Image:
    """The network's output, averaged as the `options` say."""

    def predict(part: Image, number: int, passes: int) -> Image:
        result, mean = session.run(network, [part], sink=on_disk, part=(number, passes))
        check_finite(mean)
        # A call returns a tensor if it fitted whole, and otherwise an image on disk.
        output = InMemory(result[0].cpu().numpy()) if isinstance(result, Tensor) else result
        output.spacing = image.spacing
        return output

    return averaged(predict, image, options, skip_blank, on_pixel)


def _passes(
    predict: Callable[[Image, int, int], Image],
    window: Image,
    flips: Sequence[tuple[int, ...]],
    first: int,
    count: int,
    merges: bool,
) -> Iterator[tuple[Image, tuple[int, ...]]]:
    """Yield the output for each mirror image of a window, with the axes that it is mirrored in.

    If it `merges`, outputs in memory are added up there, so that the disk sees the window once.
    """
    merged = None
    for number, flipped in enumerate(flips, first):
        axes = tuple(axis + 1 for axis in flipped)
        result = predict(window.flip(axes) if axes else window, number, count)
        if not (merges and isinstance(result, InMemory)):
            yield result, flipped
        elif merged is None:
            merged = np.flip(result._array, axes)
        else:
            merged += np.flip(result._array, axes)
        del result
    if merged is not None:
        yield InMemory(merged), ()


def averaged(
    predict: Callable[[Image, int, int], Image],
    image: Image,
    options: Inference,
    skip_blank: bool = True,
    on_pixel: bool = False,
) -> Image:
    """The weighted mean of all passes. Each is a call of its own, and the sum is kept on disk.

    `predict` also gets the pass's number and the count of passes, to report progress. With
    `skip_blank`, windows that are all background are left at 0. `on_pixel` is as in `_windows`.
    """
    if not options.mirror and not options.windows:
        return predict(image, 0, 1)
    extent, flips, total = image.shape[1:], _subsets(options.mirror), None
    sides = zip(extent, options.windows or extent, strict=True)
    places = list(itertools.product(*(_windows(size, side, on_pixel) for size, side in sides)))
    for index, axes in enumerate(places):
        starts, weights = zip(*axes, strict=True)
        window = image.crop(starts, [len(along) for along in weights])
        blank = window._blank([(np.array([0]), np.array([n])) for n in window.shape[1:]])
        if skip_blank and total is not None and blank is not None and blank.all():
            continue
        numbers = index * len(flips), len(places) * len(flips)
        for result, flipped in _passes(predict, window, flips, *numbers, bool(options.windows)):
            shape = result.shape[0], *extent
            total = total or OnDisk(shape, result.dtype, image.spacing, scratch_folder(None))
            for region, values in pieces(result):
                spans = [
                    (size - hi, size - lo) if axis in flipped else (lo, hi)
                    for axis, ((lo, hi), size) in enumerate(
                        zip(region, result.shape[1:], strict=True)
                    )
                ]
                own = np.ix_(
                    *(along[lo:hi] for along, (lo, hi) in zip(weights, spans, strict=True))
                )
                values = np.flip(values, tuple(axis + 1 for axis in flipped))
                values *= np.divide(math.prod(own), len(flips)).astype(values.dtype)
                place = tuple(
                    (lo + at, hi + at) for (lo, hi), at in zip(spans, starts, strict=True)
                )
                sums = total._read(place)
                sums += values
                total.write(place, sums)
            del result  # and its file, before the next is made
    assert total is not None
    return total
