"""Matches an image's findings with its true lesions, which are a mask or a list of shapes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.masks.components import Components
from gigatrain.images.masks.findings import Findings
from gigatrain.images.views.spatial import Resampled


class Shapes(NamedTuple):
    """Lesions as boxes, circles or points. Each field has a row for each.

    Coordinates are stored pixels, in the findings' order of axes. Pixel i reaches from i to i + 1.
    """

    labels: np.ndarray  # the class, counted from 1 as in the findings
    centres: np.ndarray
    radii: np.ndarray  # half the extent along each axis; all 0 for a point
    round: np.ndarray  # whether it is the ellipse or ellipsoid inside that box

    def select(self, rows: np.ndarray) -> "Shapes":
        """The shapes in these rows, which are indices or a mask."""
        return Shapes(*(values[rows] for values in self))

    def as_one_class(self) -> "Shapes":
        return self._replace(labels=np.ones_like(self.labels))


class Hits(NamedTuple):
    """How the findings of one class match its lesions, in one image or several."""

    lesion_scores: np.ndarray  # for each lesion, the best score that hits it, or -inf
    false_scores: np.ndarray  # of the findings that hit no lesion
    lesions_found: int  # the lesions that a finding touches
    findings: int
    findings_true: int  # the findings that touch a lesion


class _Pairs(NamedTuple):
    """Pairs of a finding's row and a lesion's row, of any classes."""

    lesion_labels: np.ndarray
    hitting: np.ndarray  # (2, pairs)
    touching: np.ndarray
    ignored: np.ndarray  # for each finding, whether its place is


def match(findings: Findings, truth: Image | Shapes, folder: Path | None = None) -> dict[str, Hits]:
    """The hits of each class of the findings, by its name.

    A mask has the findings' class numbers on the stored grid, and each of its components is a
    lesion. A finding *hits* the lesions at its place, and *touches* those that it overlaps. It is
    neither true nor false if its place is ignored. With shapes, to touch is to hit, and a point is
    hit by a finding whose box holds it, unless another such point is nearer to the place.
    """
    rows = findings.table()
    if isinstance(truth, Shapes):
        pairs = _with_shapes(findings, rows, truth)
    else:
        pairs = _with_mask(findings, rows, Components(truth, folder))
    (hitters, hit), (touchers, touched) = (
        both[:, rows["label"][both[0]] == pairs.lesion_labels[both[1]]]
        for both in (pairs.hitting, pairs.touching)
    )
    best = np.full(len(pairs.lesion_labels), -np.inf, np.float32)
    np.maximum.at(best, hit, rows["score"][hitters])
    is_false, is_true = ~pairs.ignored, np.zeros(len(rows), bool)
    is_false[hitters], is_true[touchers] = False, True
    found = pairs.lesion_labels[np.unique(touched)]
    return {
        name: Hits(
            best[pairs.lesion_labels == label],
            rows["score"][(own := rows["label"] == label) & is_false],
            int((found == label).sum()),
            int((own & (is_true | ~pairs.ignored)).sum()),
            int((own & is_true).sum()),
        )
        for label, name in enumerate(findings.names, start=1)
    }


def _with_mask(findings: Findings, rows: np.ndarray, lesions: Components) -> _Pairs:
    extent, count = lesions.shape[1:], len(lesions.classes)
    numbers = Resampled(findings.components, extent, (1 / findings.steps).tolist(), nearest=True)
    codes = [np.zeros(0, np.int64)]
    for block in lesions.blocks():
        if (inside := block.numbers > 0).any():
            ours, theirs = numbers._read(block.region)[0][inside], block.numbers[inside]
            new = ours > 0
            new[1:] &= (ours[1:] != ours[:-1]) | (theirs[1:] != theirs[:-1])
            codes.append(np.unique(ours[new].astype(np.int64) * count + theirs[new]))
    under = lesions.at(np.minimum(findings.places(rows), np.subtract(extent, 1)))
    hitting = np.stack([np.flatnonzero(under > 0), under[under > 0] - 1])
    touching = np.stack(np.divmod(np.concatenate(codes), count)) - 1
    return _Pairs(lesions.classes[1:], hitting, np.hstack([touching, hitting]), under < 0)


def _with_shapes(findings: Findings, rows: np.ndarray, shapes: Shapes) -> _Pairs:
    labels, is_round = np.asarray(shapes.labels, int), np.asarray(shapes.round, bool)
    centres, radii = (np.reshape(v, (-1, findings.rank)) for v in (shapes.centres, shapes.radii))
    places, is_point = findings.places(rows) + 0.5, ~radii.any(1)
    # A shape that is thinner than a pixel still holds the pixels that it lies in.
    areas, radii = np.flatnonzero(~is_point), np.maximum(radii, 0.5)
    area, finding = _inside(centres[areas], radii[areas], places)
    area = areas[area]
    offsets = (places[finding] - centres[area]) / radii[area]
    hitting = np.stack([finding, area])[:, ~is_round[area] | ((offsets**2).sum(1) <= 1)]

    low, high = rows["low"] * findings.steps, rows["high"] * findings.steps
    points = np.flatnonzero(is_point)
    finding, point = _inside((low + high) / 2, (high - low) / 2, centres[points])
    near = np.stack([finding, points[point]])
    near = near[:, rows["label"][near[0]] == labels[near[1]]]
    near = near[:, np.argsort(((places[near[0]] - centres[near[1]]) ** 2).sum(1), kind="stable")]
    hitting = np.hstack([hitting, near[:, np.unique(near[0], return_index=True)[1]]])
    return _Pairs(labels, hitting, hitting, np.zeros(len(rows), bool))


def _inside(centres: np.ndarray, radii: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The pairs of a box and a point that it holds, as two rows of indices."""
    from scipy.spatial import KDTree

    near = KDTree(points).query_ball_point(centres, radii.max(1), p=np.inf, return_sorted=True)
    pairs = np.array([(box, n) for box, own in enumerate(near) for n in own], int).reshape(-1, 2).T
    return pairs[:, (abs(points[pairs[1]] - centres[pairs[0]]) <= radii[pairs[0]]).all(1)]
