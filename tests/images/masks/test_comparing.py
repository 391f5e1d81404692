"""Components and surfaces, a slab at a time, against libraries that take the whole volume."""

import numpy as np
import pytest
import torch
from monai import metrics
from scipy import ndimage

from gigatrain.images import regions
from gigatrain.images.masks import components
from gigatrain.images.masks.comparing import compare
from gigatrain.images.masks.findings import Findings
from gigatrain.images.masks.matching import match
from gigatrain.images.storage.arrays import InMemory
from gigatrain.tasks.segmentation.channels import Exclusive
from gigatrain.tasks.segmentation.metrics import measure

SHAPE, SPACING = (14, 30, 26), (3.0, 0.7, 1.1)


@pytest.fixture(autouse=True, params=[1, 4, 100])
def planes_in_a_slab(request, monkeypatch):
    monkeypatch.setattr(regions, "_SLAB", request.param * SHAPE[1] * SHAPE[2])
    monkeypatch.setattr(components, "_BLOCK", {3: (request.param, 16, 16)})


def blobs(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 1.2)
    return ((field > 0.12) + 2 * (field < -0.15)).astype(np.uint8)


def image(values):
    return InMemory(values[None], SPACING)


def numbered(mask):
    return ndimage.label(mask, np.ones((3, 3, 3)))[0]


def test_surface_metrics_are_those_of_monai():
    ours, truth = blobs(0), blobs(1)
    found = compare(image(ours), image(truth), 2, 2.0)
    masks = [torch.tensor(np.stack([v == 1, v == 2])[None]) for v in (ours, truth)]
    options = {"include_background": True, "spacing": SPACING}
    hd95 = metrics.compute_hausdorff_distance(*masks, percentile=95, **options)
    assert np.allclose(found.hd95, hd95[0], rtol=1e-6) and found.hd95.min() > 3
    dice = metrics.compute_surface_dice(*masks, [2.0, 2.0], **options)
    assert np.allclose(found.surface_dice, dice[0], rtol=1e-6) and 0.1 < dice.min() < 0.9


def test_lesions_are_found_if_they_are_touched():
    ours, truth = blobs(0), blobs(1)
    found = measure(image(ours), image(truth), Exclusive(3), 1)
    matched = match(Findings(["a", "b"], image(ours), image(ours / 2)), image(truth))
    for k, hits in enumerate(matched.values()):
        findings, lesions = numbered(ours == k + 1), numbered(truth == k + 1)
        both = (findings > 0) & (lesions > 0)
        assert (len(hits.lesion_scores), hits.findings) == (lesions.max(), findings.max())
        assert 0 < hits.lesions_found == len(set(lesions[both])) < lesions.max()
        assert hits.findings_true == len(set(findings[both]))
        assert (found.correct[k], found.labelled[k]) == (both.sum(), (lesions > 0).sum())


def test_absent_classes_and_ignored_voxels():
    ours, truth = np.zeros((2, *SHAPE), np.uint8)
    ours[:2], ours[5], truth[:2] = 1, 2, 255
    found = measure(image(ours), image(truth), Exclusive(3), 1)
    assert found.predicted.tolist() == [0, 30 * 26] and np.isnan(found.hd95).all()
    assert np.array_equal(found.surface_dice, [np.nan, 0], equal_nan=True)


@pytest.mark.parametrize(("least", "largest"), [(20, False), (0, True), (10**6, True)])
def test_small_components_are_dropped(least, largest):
    labels, wanted = blobs(2), np.zeros(SHAPE)
    for value in (1, 2):
        sizes = np.bincount((own := numbered(labels == value)).ravel())
        kept = sizes >= max(least, sizes[1:].max() if largest else 0)
        wanted[kept[own] & (own > 0)] = value
    found = components.cleaned(image(labels), image(labels), least, largest, None)
    assert np.array_equal(found[0], wanted) and (wanted != labels).any()
