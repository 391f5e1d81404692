"""The losses of segmentation agree with their formulas, whatever the tiles."""

import pytest
import torch
import torch.nn.functional as F
from monai.losses import DiceCELoss
from torch import nn
from torch.testing import assert_close

from gigatrain.tasks.segmentation.channels import Exclusive
from gigatrain.tasks.segmentation.losses import SegmentationLoss
from tests.support.segmentation import (
    assert_tiles_change_nothing,
    configure,
    inputs_of,
    step_of,
    tensors,
)


def test_each_scale_counts_half(run):
    step = step_of(configure("residual"))
    x, labels = tensors(inputs_of(step))
    (fine, coarse), shrunk = step.module.module(x), labels[..., ::2, ::2, :]  # one axis is thick
    each = [
        step.module._loss(a, step.module.channels.truth(b), b != 255)
        for a, b in ((fine, labels), (coarse, shrunk))
    ]
    assert step.module(x, labels)[0].item() == pytest.approx((2 * each[0] + each[1]).item() / 3)


def test_the_loss_of_regions(run):
    step = step_of(configure("residual", "regions: {any: [1, 2], dark: 2}"))
    assert_tiles_change_nothing(step.module, images := inputs_of(step))
    x, labels = tensors(images)
    logits, known = step.module.eval().module(x)[0], labels[0, 0] != 255
    logits, truth = (
        logits[:, known],
        torch.stack([labels > 0, labels == 2])[:, 0, 0][:, known].double(),
    )
    dice = (2 * (logits.sigmoid() * truth).sum(1) + 1) / ((logits.sigmoid() + truth).sum(1) + 1)
    wanted = F.binary_cross_entropy_with_logits(logits, truth) + 1 - dice.mean()
    assert step.module(x, labels)[0].item() == pytest.approx(wanted.item())


@pytest.mark.parametrize(
    "name", ["DiceCELoss", "DiceFocalLoss", "TverskyLoss", "GeneralizedDiceLoss"]
)
def test_losses_of_monai(run, name):
    train = f"loss: 'monai.losses:{name}', loss_args: {{to_onehot_y: true}}"
    step = step_of(configure(train=train))
    assert_tiles_change_nothing(step.module, inputs_of(step))
    if name == "DiceCELoss":
        x, labels = tensors(inputs_of(step, 1))
        wanted = DiceCELoss(to_onehot_y=True, softmax=True)(step.module.module(x), labels)
        assert step.module(x, labels)[0].item() == pytest.approx(wanted.item())


def test_the_loss_weighs_classes_and_leaves_out_ignored_pixels():
    logits, labels = torch.randn(1, 3, 9, 11, requires_grad=True), torch.randint(3, (1, 1, 9, 11))
    labels[..., :4] = 255
    weight = torch.tensor([1.0, 2, 5])
    objective = SegmentationLoss(nn.Identity(), Exclusive(3), [1.0, 2, 5], None, False)
    shares, truth = logits[0, ..., 4:].softmax(0), F.one_hot(labels[0, 0, :, 4:]).movedim(-1, 0)
    dice = (2 * (shares * truth).sum((1, 2)) + 1) / ((shares + truth).sum((1, 2)) + 1)
    expected = F.cross_entropy(logits, labels[:, 0], weight, ignore_index=255)
    assert_close(
        objective(logits, labels.float())[0], expected + (weight * (1 - dice))[1:].sum() / 7
    )
    nothing = objective(logits, torch.full((1, 1, 9, 11), 255.0))[0]
    assert nothing == 0 and not torch.autograd.grad(nothing, logits)[0].any()
