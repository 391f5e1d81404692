"""Findings: the connected components of a predicted mask, each with its score, place and size."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from gigatrain.images.image import Image, View
from gigatrain.images.masks.components import Block, Components
from gigatrain.images.regions import Region, corner

_CORE = 0.99  # the share of a finding's score that the pixel at its place must reach


def _row_type(rank: int) -> np.dtype:
    scalars = [("number", "i4"), ("label", "u1"), ("score", "f4"), ("pixels", "i8")]
    vectors = [("low", "i4", rank), ("high", "i4", rank), ("place", "i4", rank)]
    return np.dtype([*scalars, *vectors, ("moment", "i8", rank), ("distance", "f8")])


class _Above(View):
    def __init__(self, source: Image, threshold: float) -> None:
        super().__init__(source, dtype=np.uint8)
        self._threshold = threshold

    def _read(self, region: Region) -> np.ndarray:
        return (self._source._read(region) > self._threshold).view(np.uint8)


class _Runs(NamedTuple):
    """The runs of pixels with one number along the last axis, without the background's."""

    numbers: np.ndarray
    firsts: np.ndarray  # the first pixel of each, as a row of indices
    lengths: np.ndarray
    peaks: np.ndarray  # the highest score in each

    @classmethod
    def of(cls, numbers: np.ndarray, scores: np.ndarray, region: Region) -> Self:
        begins = np.ones(numbers.shape, bool)
        np.not_equal(numbers[..., 1:], numbers[..., :-1], out=begins[..., 1:])
        starts = np.flatnonzero(begins)
        indices = np.unravel_index(starts, numbers.shape)
        runs = (
            numbers[indices],
            np.column_stack(indices) + corner(region),
            np.diff(starts, append=numbers.size),
            np.maximum.reduceat(scores.ravel(), starts),
        )
        return cls(*(values[runs[0] > 0] for values in runs))


class Findings:
    """The findings of one image, in 2D or 3D. They are measured a block at a time.

    A finding's *score* is the highest of its pixels. Its *place* is the pixel nearest to its
    centroid among those that reach 99% of the score. Unlike the highest pixel, that is central in
    a plateau, and does not jump when the scores' last bits change.

    Findings come as rows of a structured array, with the fields `number` and `label` (both from
    1), `score`, `pixels`, `place`, and the box from `low` to just before `high`. They count the
    pixels of `labels`, in its order of axes.

    Args:
        names: the classes that the numbers 1, 2 and so on in `labels` stand for.
        labels: class numbers as uint8, with 0 for the background.
        scores: one channel on the same grid, with the probability of each pixel's class.
        steps: the stored pixels for each pixel along each axis, by default 1.
        folder: where temporary files go.
    """

    def __init__(
        self,
        names: Sequence[str],
        labels: Image,
        scores: Image,
        steps: Sequence[float] | None = None,
        folder: Path | None = None,
    ) -> None:
        self.names, self.rank = list(names), len(labels.shape) - 1
        self.steps = np.array(steps or [1] * self.rank, float)
        self.components, self._scores = Components(labels, folder), scores

    @classmethod
    def above(
        cls,
        name: str,
        probabilities: Image,
        threshold: float = 0.5,
        steps: Sequence[float] | None = None,
        folder: Path | None = None,
    ) -> Self:
        """The findings of one class, from a one-channel map. NaN is background."""
        return cls([name], _Above(probabilities, threshold), probabilities, steps, folder)

    def __len__(self) -> int:
        return len(self.components.classes) - 1

    def places(self, rows: np.ndarray) -> np.ndarray:
        """The stored pixel at the place of each row."""
        return np.floor((rows["place"] + 0.5) * self.steps).astype(np.int64)

    def no_rows(self) -> np.ndarray:
        return np.zeros(0, _row_type(self.rank))

    def table(self) -> np.ndarray:
        """All rows, in the order of their numbers."""
        return np.concatenate([self.no_rows(), *(rows for _, rows in self.by_block())])

    def by_block(self) -> Iterator[tuple[Block, np.ndarray]]:
        """Yield each block with the rows of the findings that end in it."""
        shared = self._shared.copy()
        for block in self.components.blocks():
            scores = self._scores._read(block.region)[0]
            rows = self._measured(block, scores)
            at, is_shared = _look_up(shared["number"], rows["number"])
            rows[is_shared] = shared[at[is_shared]]
            _place(rows, block, scores)
            shared[at[is_shared]] = rows[is_shared]
            yield block, rows[rows["number"] < block.ending.stop]

    @cached_property
    def _shared(self) -> np.ndarray:
        """The rows of the findings that several blocks have, without their places."""
        total = self._blank_rows(self.components.shared)
        for block in self.components.blocks():
            # Such a finding has a pixel on a face of the widened block.
            faces = (block.widened.take([0, -1], axis) for axis in range(self.rank))
            if any(face.any() for face in faces):
                rows = self._measured(block, self._scores._read(block.region)[0])
                at, is_shared = _look_up(total["number"], rows["number"])
                _add(total, at[is_shared], rows[is_shared])
        return total

    def _blank_rows(self, numbers: np.ndarray) -> np.ndarray:
        rows = np.zeros(len(numbers), _row_type(self.rank))
        rows["number"], rows["label"] = numbers, self.components.classes[numbers]
        rows["score"], rows["distance"], rows["low"] = -np.inf, np.inf, np.iinfo(np.int32).max
        return rows

    def _measured(self, block: Block, scores: np.ndarray) -> np.ndarray:
        """The rows of a block's findings, from its own pixels alone, without their places."""
        runs = _Runs.of(block.numbers, scores, block.region)
        ending = np.arange(block.ending.start, block.ending.stop)
        rows = self._blank_rows(np.union1d(runs.numbers, ending))
        high, moment = runs.firsts + 1, runs.firsts * runs.lengths[:, None]
        high[:, -1] += runs.lengths - 1
        moment[:, -1] += runs.lengths * (runs.lengths - 1) // 2
        parts = {"score": runs.peaks, "pixels": runs.lengths, "moment": moment}
        at = np.searchsorted(rows["number"], runs.numbers)
        _add(rows, at, parts | {"low": runs.firsts, "high": high})
        return rows


def _look_up(known: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The position of each number among the sorted `known`, and whether it is there."""
    at = np.searchsorted(known, numbers)
    return at, np.searchsorted(known, numbers, "right") > at


def _add(rows: np.ndarray, at: np.ndarray, parts: np.ndarray | dict[str, np.ndarray]) -> None:
    """Merge the measurements of some parts into the rows `at`."""
    merges = {"score": np.maximum, "low": np.minimum, "high": np.maximum}
    for name, merge in (merges | {"pixels": np.add, "moment": np.add}).items():
        merge.at(rows[name], at, parts[name])


def _place(rows: np.ndarray, block: Block, scores: np.ndarray) -> None:
    """Move the place of each row to a pixel of this block, if that is nearer to its centroid."""
    numbers, core = block.numbers, np.zeros(scores.shape, np.int32)
    runs, inside = _Runs.of(numbers, scores, block.region), numbers > 0
    peaks = rows["score"][np.searchsorted(rows["number"], runs.numbers)]
    least = np.minimum(peaks, _CORE * peaks).repeat(runs.lengths)
    core[inside] = numbers[inside] * (scores[inside].astype(np.float32) >= least)
    runs = _Runs.of(core, scores, block.region)
    at, places = np.searchsorted(rows["number"], runs.numbers), runs.firsts
    centroids = rows["moment"][at] / rows["pixels"][at, None]
    nearest = np.ceil(centroids[:, -1] - 0.5)
    places[:, -1] = nearest.clip(places[:, -1], places[:, -1] + runs.lengths - 1)
    distances = np.append(((places - centroids) ** 2).sum(1), rows["distance"])
    at, places = np.append(at, np.arange(len(rows))), np.concatenate([places, rows["place"]])
    # Of equally near pixels the first in the image wins, whichever block has it.
    order = np.lexsort((*places.T[::-1], distances, at))
    best = order[np.searchsorted(at[order], np.arange(len(rows)))]
    rows["place"], rows["distance"] = places[best], distances[best]
