"""Metrics of agreement between the surfaces of two label volumes."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gigatrain.images.image import Image, View
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.regions import Region, slabs


class Agreement(NamedTuple):
    """The metrics of one comparison. Each field has one entry per class."""

    hd95: np.ndarray  # NaN unless the class is in both volumes
    surface_dice: np.ndarray  # NaN if the class is in neither


class _WithoutIgnored(View):
    def __init__(self, prediction: Image, truth: Image) -> None:
        super().__init__(prediction)
        self._truth = truth

    def _read(self, region: Region) -> np.ndarray:
        return self._source._read(region) * (self._truth._read(region) != IGNORED)


def compare(prediction: Image, truth: Image, classes: int, tolerance: float) -> Agreement:
    """Compare the classes 1 to `classes`. Distances are in mm, and NaN without a spacing."""
    prediction = _WithoutIgnored(prediction, truth)
    distances = np.full((2, classes), np.nan)
    if truth.spacing:
        surfaces = _surfaces(prediction), _surfaces(truth)
        for number in range(1, classes + 1):
            first, second = (
                np.concatenate(predicted[number]) * truth.spacing for predicted in surfaces
            )
            distances[:, number - 1] = _surface_scores(first, second, tolerance)
    return Agreement(*distances)


def _surfaces(labels: Image) -> dict[int, list[np.ndarray]]:
    """Each class's surface voxels: those with a face on another class or on the image's edge."""
    rank, length = len(labels.shape) - 1, labels.shape[1]
    surfaces: dict[int, list[np.ndarray]] = defaultdict(lambda: [np.zeros((0, rank), np.int32)])
    for (lo, hi), *rest in slabs(labels.shape[1:]):
        values = labels._read(((max(lo - 1, 0), min(hi + 1, length)), *rest))[0]
        values = np.pad(values, [(int(lo == 0), int(hi == length))] + [(1, 1)] * (rank - 1))
        inner = (slice(1, -1),) * rank
        centre, edge = values[inner], np.zeros(values[inner].shape, bool)
        for axis in range(rank):
            for shift in (slice(None, -2), slice(2, None)):
                edge |= centre != values[(*inner[:axis], shift, *inner[axis + 1 :])]
        edge &= (centre > 0) & (centre != IGNORED)
        places, numbers = np.argwhere(edge).astype(np.int32), centre[edge]
        places[:, 0] += lo
        for number in np.unique(numbers).tolist():
            surfaces[number].append(places[numbers == number])
    return surfaces


def _surface_scores(first: np.ndarray, second: np.ndarray, tolerance: float) -> tuple[float, float]:
    """The 95th-percentile Hausdorff distance and the surface Dice of two sets of points."""
    from scipy.spatial import KDTree

    if not len(first) or not len(second):
        return np.nan, 0 if len(first) + len(second) else np.nan
    both = [KDTree(to).query(points)[0] for points, to in ((first, second), (second, first))]
    near = np.concatenate(both) <= tolerance * (1 + 1e-6)  # files round their spacings
    return max(float(np.percentile(distances, 95)) for distances in both), float(near.mean())
