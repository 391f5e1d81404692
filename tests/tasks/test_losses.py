"""`train.loss`, class weights, and the loss of several targets."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai import losses as monai

from gigatrain.config.schema import Train
from gigatrain.data.cases import IGNORE, Case
from gigatrain.errors import Error
from gigatrain.tasks import losses
from gigatrain.tasks.pooled.targets import Classification, Regression
from gigatrain.tasks.pooled.task import Pooled
from gigatrain.tasks.segmentation.channels import Exclusive
from gigatrain.tasks.segmentation.losses import PIXEL_LOSSES
from tests.support.cohorts import column
from tests.support.project import rows

OWN = """from torch import nn
def scaled(factor, kind):
    loss = getattr(nn, kind)()
    return lambda output, target: factor * loss(output, target)
"""
STILL = "fit cohort.yaml train.lr=1e-12"  # so that every run scores the same network


def train_loss(cohort, settings):
    run = f"run{len(list(Path().glob('run[0-9]')))}"
    cohort(f"{STILL} {settings} output={run}")
    return float(rows(f"{run}/metrics.csv")[0]["train_loss"])


def test_the_focal_loss():
    logits, target = torch.tensor([[0.3, 1.2]]), torch.tensor([1])
    p = logits.softmax(1)[0, 1].item()
    assert losses.focal(3)(logits, target).item() == pytest.approx(-((1 - p) ** 3) * np.log(p))


@pytest.mark.parametrize("name", ["dice", "tversky", "cross_entropy"])
def test_segmentation_losses_are_the_usual_ones(name):
    logits, labels = torch.randn(1, 3, 20, 20), torch.randint(3, (1, 20, 20))
    truth, known = F.one_hot(labels).movedim(-1, 1), torch.ones(1, 1, 20, 20, dtype=torch.bool)
    options = {"include_background": False, "softmax": True}
    wanted = {
        "dice": monai.DiceLoss(smooth_nr=1, smooth_dr=1, **options),
        "tversky": monai.TverskyLoss(alpha=0.3, beta=0.7, smooth_nr=0.5, smooth_dr=0.5, **options),
        "cross_entropy": F.cross_entropy,
    }[name](logits, truth.float())
    found = PIXEL_LOSSES[name]()(logits, truth.bool(), known, torch.ones(3), Exclusive(3))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("task", "built_in", "kind"),
    [
        ("", "cross_entropy", "CrossEntropyLoss"),
        ("task=regression data.label=grade", "mse", "MSELoss"),
        ("task=segmentation model=small.py:dense", "cross_entropy", "CrossEntropyLoss"),
        (
            "task=translation data.target=image translation.adversarial=0 model=small.py:dense",
            "mse",
            "MSELoss",
        ),
    ],
)
def test_your_own_loss(cohort, task, built_in, kind):
    Path("own.py").write_text(OWN)
    own = f"train.loss=own.py:scaled train.loss_args.factor=3 train.loss_args.kind={kind}"
    usual = train_loss(cohort, f"{task} train.loss={built_in}")
    assert train_loss(cohort, f"{task} {own}") == pytest.approx(3 * usual, rel=1e-4)


def test_class_weights(cohort):
    weighted = train_loss(cohort, "train.class_weights.b=4")
    cohort("evaluate run0 --split train --output scores")
    cases = rows("scores/cases.csv")
    b, p = column(cases, "label", str) == "b", column(cases, "prob_b")
    assert weighted == pytest.approx(np.where(b, -4 * np.log(p), -np.log(1 - p)).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.loss=dice", "Write cross_entropy, focal"),
        ("train.loss=focal train.loss_args.alpha=1", "takes gamma"),
        ("train.class_weights.c=2", "'c' is none of a, b"),
    ],
)
def test_mistakes(cohort, settings, message):
    assert message in cohort(f"fit cohort.yaml {settings}", fails=True)


def test_the_loss_of_several_targets_is_the_weighted_sum_of_those_with_a_label():
    size = Regression(classes=["size"], mean=[2], std=[4])
    task = Pooled(classes=[], targets={"kind": Classification(classes=["a", "b"]), "size": size})
    task.choose_loss(Train(loss_args={"weights": {"size": 3}}))
    logits = torch.tensor([0.3, 1.2, 0.75], requires_grad=True)
    of_kind, of_size = -logits[:2].log_softmax(0)[1].item(), 0.5 * (0.75 - (4 - 2) / 4) ** 2
    labels = ("b", "4"), ("b", IGNORE), (IGNORE, "4"), (IGNORE, IGNORE)
    each = [task.losses(logits[None], [Case(0, (), own)]) for own in labels]
    assert [loss.item() for loss in each] == pytest.approx(
        [of_kind + 3 * of_size, of_kind, 3 * of_size, 0]
    )
    assert all(loss.requires_grad for loss in each)
    with pytest.raises(Error, match="'age' is none of kind, size"):
        task.choose_loss(Train(loss_args={"weights": {"age": 1}}))
