"""Findings, a block at a time, against SciPy and MONAI on the whole image."""

import numpy as np
import pytest
from monai import metrics as monai
from scipy import ndimage

from gigatrain.images.masks import components
from gigatrain.images.masks.findings import Findings
from gigatrain.images.masks.matching import Hits, Shapes, match
from gigatrain.images.storage.arrays import InMemory
from gigatrain.tasks.lesions import RATES, FrocChart, lesion_metrics

SHAPES = [(45, 52), (9, 20, 17)]


@pytest.fixture(params=[(7, 5, 6), (100, 100, 100)], ids=["blocks", "whole"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(components, "_BLOCK", {2: request.param[:2], 3: request.param})


def field(shape, seed):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 0.9)
    return values / values.std()


def classes_of(values):
    return ((values > 1.2) + 2 * (values < -1.3)).astype(np.uint8)


def findings_of(values, **options):
    scores = (np.tanh(abs(values) / 2) * 20).round().astype(np.float32) / 20  # with ties
    images = InMemory(classes_of(values)[None]), InMemory(scores[None])
    return Findings(["a", "b"], *images, **options), scores


def numbered(mask):
    return ndimage.label(mask, np.ones([3] * mask.ndim))[0]


@pytest.mark.parametrize("shape", SHAPES)
def test_findings_are_measured_alike_in_any_blocks(shape, blocks):
    findings, scores = findings_of(values := field(shape, 0))
    wanted = []
    for label in (1, 2):
        numbers = numbered(classes_of(values) == label)
        for number in range(1, numbers.max() + 1):
            pixels, own = np.argwhere(numbers == number), scores[numbers == number]
            core = pixels[own >= 0.99 * own.max()]
            place = core[((core - pixels.mean(0)) ** 2).sum(1).argmin()]
            wanted.append((label, own.max(), len(own), *pixels.min(0), *pixels.max(0) + 1, *place))
    rows = findings.table()
    got = np.column_stack([rows[n] for n in ("label", "score", "pixels", "low", "high", "place")])
    assert sorted(map(tuple, got.tolist())) == sorted(wanted) and len(findings) == len(wanted) > 20
    assert np.array_equal(findings.components.at(rows["place"]), np.arange(len(rows)) + 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_froc_is_that_of_monai_and_lesions_are_found_if_touched(shape, blocks):
    cases, theirs, counts = [], [], np.zeros(4)
    for seed in range(3):
        values = field(shape, seed)
        truth = classes_of(0.8 * values + 0.6 * field(shape, seed + 9))
        findings = findings_of(values)[0]
        cases.append(match(findings, InMemory(truth[None])))
        rows, lesions = findings.table(), numbered(truth == 2)
        rows, ours = rows[rows["label"] == 2], numbered(classes_of(values) == 2)
        theirs.append(monai.compute_fp_tp_probs_nd(rows["score"], rows["place"], lesions))
        both = (ours > 0) & (lesions > 0)
        counts += len(set(lesions[both])), lesions.max(), len(set(ours[both])), ours.max()
    false, true, lesions = zip(*theirs, strict=True)
    curve = monai.compute_froc_curve_data(np.hstack(false), np.hstack(true), sum(lesions), 3)
    got = {name: values[1] for name, values in lesion_metrics(cases).items()}
    assert 0.1 < got["froc"] == pytest.approx(monai.compute_froc_score(*curve, RATES), abs=1e-12)
    assert [got["lesion_recall"], got["lesion_precision"]] == list(counts[::2] / counts[1::2])
    rows = [list(row.values())[2:] for row in FrocChart(cases).rows() if row["class"] == "b"]
    assert np.array_equal(np.transpose(rows[::-1]), curve)


def test_froc_without_lesions_or_findings_and_of_a_perfect_result():
    one, none = np.ones(1, np.float32), np.zeros(0, np.float32)
    case = {"perfect": Hits(one, none, 1, 1, 1), "missed": Hits(-np.inf * one, none, 0, 0, 0)}
    case["absent"] = Hits(none, one, 0, 1, 0)
    assert np.array_equal(lesion_metrics([case])["froc"], [1, 0, np.nan], equal_nan=True)


def three_squares():
    """Findings whose places are the stored pixels (5, 5), (5, 25) and (25, 5)."""
    scores = np.full((1, 20, 20), np.nan, np.float32)
    scores[0, 1:4, 1:4], scores[0, 1:4, 11:14], scores[0, 11:14, 1:4] = 0.875, 0.75, 0.625
    return Findings.above("a", InMemory(scores), steps=(2, 2))


def test_a_finer_mask_with_ignored_pixels(blocks):
    truth = np.zeros((1, 41, 40), np.uint8)
    truth[0, 5, 5], truth[0, 7, 27], truth[0, 8, 5], truth[0, 20:] = 1, 1, 1, 255
    hits = match(three_squares(), InMemory(truth))["a"]
    assert sorted(hits.lesion_scores) == [-np.inf, -np.inf, 0.875]
    assert (hits.false_scores.tolist(), *hits[2:]) == ([0.75], 2, 2, 2)


@pytest.mark.parametrize(
    ("shapes", "best", "false"),
    [
        ([(1, (8, 8), (3, 3), False), (1, (8, 28), (3, 3), True)], [0.875, -np.inf], 2),
        ([(1, (5, 15), (1, 11), True), (1, (5, 25), (2, 2), False)], [0.875, 0.75], 1),
        ([(1, (23, 3), (0, 0), False), (1, (26, 6), (0, 0), False)], [-np.inf, 0.625], 2),
        ([(1, (9, 5), (0, 0), False), (2, (5, 5), (3, 3), False)], [-np.inf], 3),
        ([], [], 3),
    ],
)
def test_boxes_circles_and_points(shapes, best, false):
    shapes = Shapes(*(np.array([shape[k] for shape in shapes]) for k in range(4)))
    hits = match(three_squares(), shapes)["a"]
    assert (hits.lesion_scores.tolist(), len(hits.false_scores)) == (best, false)
    assert hits[2:] == (np.isfinite(best).sum(), 3, 3 - false)
    nothing = Findings.above("a", InMemory(np.zeros((1, 9, 9), np.float32)))
    assert match(nothing, shapes)["a"][2:] == (0, 0, 0)
