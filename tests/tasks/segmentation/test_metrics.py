"""Pixels are counted by class and by region."""

import numpy as np
import pytest
import torch

from gigatrain.images.storage.arrays import InMemory
from gigatrain.tasks.segmentation.channels import Exclusive, Overlapping
from gigatrain.tasks.segmentation.metrics import MaskRecord, measure
from gigatrain.tasks.segmentation.task import Segmentation


@pytest.mark.parametrize(
    ("outputs", "members"),
    [(Exclusive(3), [[1], [2]]), (Overlapping([[1, 2], [2]]), [[1, 2], [2]])],
)
def test_pixels_are_counted_over_many_pieces(outputs, members):
    random, (truth, mask) = np.random.default_rng(0), np.zeros((2, 1, 1500, 3000), np.uint8)
    truth[:, :90, :90] = random.choice([0, 1, 2, 255], (90, 90))
    mask[:, :90, :90] = random.integers(3, size=(90, 90))
    truth[:, 1400:], mask[:, 1400:] = 2, 1  # these fill some pieces
    pairs = [(np.isin(mask, own) & (truth != 255), np.isin(truth, own)) for own in members]
    wanted = [[(ours & theirs).sum(), ours.sum(), theirs.sum()] for ours, theirs in pairs]
    record = measure(InMemory(mask), InMemory(truth), outputs, 1)
    counts = np.transpose([record.correct, record.predicted, record.labelled])
    assert counts.tolist() == wanted


def test_a_class_that_is_rightly_absent_is_left_out_of_the_mean():
    task = Segmentation(classes=["background", "a", "b"])
    counts = np.array([[(1, 0), (2, 0), (2, 0)], [(0, 0), (3, 0), (0, 0)]])
    found = task.metrics([], [MaskRecord(*case) for case in counts], full=False)
    assert (found["dice"], found["iou_a"]) == (0.25, pytest.approx(1 / 6)) and np.isnan(
        found["dice_b"]
    )


def test_nested_regions_become_classes():
    outputs = Overlapping([[1, 2, 3], [1, 3], [3]])
    logits = torch.tensor([(-1, -2, -3), (1, -2, -3), (3, 1, -1), (3, 2, 1), (-1, 4, -1.0)])
    assert outputs.labels(logits).ravel().tolist() == [0, 2, 1, 3, 1]
