"""Inflating a 2D CNN into a 3D one, after Carreira and Zisserman (2017)."""

from contextlib import ExitStack, suppress

import torch
from torch import nn

from gigatrain.errors import Error
from gigatrain.models.layers import layer

_TRIAL = 32  # the side of the test volume, in voxels
_POOLS = nn.MaxPool2d, nn.AvgPool2d


def _cube(size: int | tuple[int, ...]) -> int | tuple[int, ...]:
    return size if isinstance(size, int) else (size[0], *size)


@torch.no_grad()
def _inflated(old: nn.Module) -> nn.Module:
    """The 3D form of a layer. Kernels are divided by their depth, which keeps the output scale."""
    if type(old) is nn.Conv2d and not isinstance(old.padding, str):
        sizes = map(_cube, (old.kernel_size, old.stride, old.padding, old.dilation))
        channels, depth = (old.in_channels, old.out_channels), old.kernel_size[0]
        new = layer("Conv", 3)(*channels, *sizes, old.groups, old.bias is not None)
        new.weight.copy_(old.weight[:, :, None] / depth)
        new.bias = old.bias
    elif isinstance(old, nn.BatchNorm2d):
        new = nn.BatchNorm3d(old.num_features, old.eps, old.momentum, old.affine)
        new.load_state_dict(old.state_dict(), strict=False)
        if following := list(old.children()):  # timm puts the activation inside
            new = nn.Sequential(new, *following)
    elif isinstance(old, _POOLS) and type(old) in _POOLS:
        sizes = map(_cube, (old.kernel_size, old.stride, old.padding))
        new = layer(type(old).__name__.removesuffix("2d"), 3)(*sizes, ceil_mode=old.ceil_mode)
    else:
        return old
    return new


def _require_cube(module: nn.Module, inputs: tuple) -> None:
    """Raise unless the input is a cube. It is not after 2D-only code, as in an SE block."""
    if len(set(inputs[0].shape[-3:])) > 1:
        raise ValueError("it treats the axes differently")


@torch.no_grad()
def inflate(net: nn.Module, features: nn.Module | None, channels: int, name: str) -> None:
    """Make the layers of `net` 3D in place, and check the result by running `features`."""
    for owner in list(net.modules()):
        for key, child in owner.named_children():
            setattr(owner, key, _inflated(child))
    with ExitStack() as hooks:
        for convolution in (m for m in net.modules() if isinstance(m, nn.Conv3d)):
            hooks.enter_context(convolution.register_forward_pre_hook(_require_cube))
        with suppress(Exception):  # each network fails in its own way
            if features and features.eval()(torch.zeros(1, channels, *[_TRIAL] * 3)).ndim == 5:
                return
    raise Error(
        f"{name} takes 2D images, and has no 3D form. For volumes, set model.name to a ResNet, "
        "a DenseNet or tiny, or give a 3D network of your own as model.backbone."
    )
