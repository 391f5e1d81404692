"""Classes and findings as targets."""

import numpy as np
import torch

from gigatrain.data.cases import Case
from gigatrain.tasks.pooled.records import PooledRecord
from gigatrain.tasks.pooled.targets.classification import Classification


def metrics_of(cases, scores):
    target = Classification(classes=["a", "b"])
    records = [PooledRecord(np.asarray(own), target.cutoffs) for own in scores]
    return target.metrics(target.scored(cases, records), full=False)


def test_groups_are_scored_as_one():
    cases = [
        Case(i, (), (label,), group=(group,))
        for i, (label, group) in enumerate(["aL", "aL", "bR", "aR"])
    ]
    scores = [(1 - p, p) for p in (0.9, 0.0, 0.5, 0.6)]
    assert metrics_of(cases, scores) == {"auc": 1, "accuracy": 1}


def test_unknown_findings_give_no_gradient():
    logits = torch.zeros(1, 2, requires_grad=True)
    task = Classification(classes=["a", "b"], multilabel=True)
    task.loss(logits[0], task.truth(("1", "ignore")), None).backward()
    assert logits.grad[0].tolist() == [-0.25, 0]


def test_sure_predictions_are_still_ranked():
    task, cases = Classification(classes=["a", "b"]), [Case(0, (), ("a",)), Case(1, (), ("b",))]
    scores = [task.scores(torch.tensor([0.0, gap]).double()).numpy() for gap in (50, 60)]
    assert metrics_of(cases, scores)["auc"] == 1
