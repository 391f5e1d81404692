"""Choosing which BatchNorm layers update their statistics in training, and calibrating the rest.

In train mode, one image is normalised by its own statistics. That hides what sets it apart from
other images, such as its brightness, and prediction then uses other statistics than training did.
So by default a layer is in train mode only if it is new and gets batches.
"""

from collections.abc import Sequence, Set
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from gigatrain.config.schema import Model
from gigatrain.models.decoder import LightUNet
from gigatrain.models.unet import UNet

_LEARNS = "gigatrain_learns_statistics"  # an attribute on the layer, so that copies keep it


def batchnorms(module: nn.Module) -> list[BatchNorm]:
    return [part for part in module.modules() if isinstance(part, BatchNorm)]


def frozen_layers(module: nn.Module) -> set[BatchNorm]:
    """The layers that a factory has put into eval mode, or whose weights it has frozen."""
    return {
        layer
        for layer in batchnorms(module)
        if not layer.training or (layer.affine and not layer.weight.requires_grad)
    }


def _in_new_decoders(module: nn.Module) -> list[BatchNorm]:
    """The BatchNorm layers in the decoder that a U-Net adds to a published backbone."""
    nets = (
        net
        for net in module.modules()
        if isinstance(net, LightUNet) or (isinstance(net, UNet) and net.from_image)
    )
    parts = (part for net in nets for part in net.children() if part is not net.backbone)
    return [layer for part in parts for layer in batchnorms(part)]


def new_layers(module: nn.Module, model: Model, frozen: Set[BatchNorm]) -> list[BatchNorm]:
    """The layers whose statistics were neither loaded nor frozen."""
    return [
        layer
        for layer in (_in_new_decoders(module) if model.pretrained else batchnorms(module))
        if layer not in frozen
        and layer.running_mean is not None
        and layer.running_var is not None
        and not layer.running_mean.any()
        and layer.running_var.eq(1).all()
    ]


def let_learn(layers: Sequence[BatchNorm]) -> None:
    for layer in layers:
        setattr(layer, _LEARNS, True)


@torch.no_grad()
def calibrate(net: nn.Module, layers: Sequence[BatchNorm], shape: Sequence[int]) -> None:
    """Set each layer's running variance so that it scales its input to an RMS of 1, on noise.

    With the initial variance of 1, the signal of a random EfficientNet shrinks to 1e-14 by its last
    layer, and that of a ResNet-101 grows a hundredfold. No mean is subtracted, since per-channel
    statistics from the training images gave no better results.
    """

    def measure(layer: BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        if layer.running_var is not None and 0 < (square := inputs[0].square().mean()) < torch.inf:
            layer.running_var.fill_(square)

    if not layers:
        return
    hooks = [layer.register_forward_pre_hook(measure) for layer in layers]
    noise = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    # A network may reject this input size, usually in its head. The earlier layers are calibrated
    # by then, and a real error shows up with the first image.
    with torch.random.fork_rng([]), suppress(Exception):
        net.eval()(noise)
    for hook in hooks:
        hook.remove()


def freeze_statistics(module: nn.Module, model: Model) -> None:
    """Put the BatchNorm layers that do not update their statistics into eval mode."""
    if model.batchnorm == "train":
        return
    # `batchnorm: frozen` keeps pretrained statistics, and a new decoder has none.
    decoders = _in_new_decoders(module) if model.batchnorm == "frozen" else []
    for layer in batchnorms(module):
        if not getattr(layer, _LEARNS, False) and layer not in decoders:
            layer.eval()
