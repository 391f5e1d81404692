"""Other ways to save memory, each as a function from a network to what runs in its place."""

import copy
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_BLOCK = 4  # convolutions and linear layers, at most


def _recomputed(forward: Callable, x: Tensor | list[Tensor]) -> Tensor:
    kept = list(x) if isinstance(x, list) else x  # a DenseNet goes on to fill its list
    return checkpoint(forward, kept, use_reentrant=False)


def checkpointed(model: nn.Module) -> nn.Module:
    """A copy that recomputes each block in backward, and keeps only the blocks' inputs."""

    def wrap(part: nn.Module) -> None:
        layers = sum(isinstance(m, (nn.Conv2d, nn.Conv3d, nn.Linear)) for m in part.modules())
        if 1 < layers <= _BLOCK and not isinstance(part, nn.ModuleList):
            part.forward = partial(_recomputed, part.forward)
        else:
            for child in part.children():
                wrap(child)

    model = copy.deepcopy(model)
    for child in model.children():
        wrap(child)
    return model


class Lightstream(nn.Module):
    """A ResNet whose feature layers lightstream runs. Its own backward starts from theirs."""

    def __init__(self, resnet: nn.Module, tile: int) -> None:
        from lightstream.core.constructor import StreamingConstructor

        super().__init__()
        *features, pool, linear = resnet.children()
        self.features, self.head = (
            nn.Sequential(*features),
            nn.Sequential(pool, nn.Flatten(), linear),
        )
        options = {"statistics_on_cpu": True, "normalize_on_gpu": False, "verbose": False}
        constructor = StreamingConstructor(
            self.features, tile, add_keep_modules=[nn.BatchNorm2d], **options
        )
        constructor.statistics_on_cpu = False  # or it would move the network to a GPU afterwards
        with redirect_stdout(sys.stderr):
            self.tiled = constructor.prepare_streaming_model()
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        self.tiled.device = x.device
        features = self.tiled.forward(x).requires_grad_()
        features.register_hook(torch.enable_grad()(lambda grad: self.tiled.backward(x, grad)))
        return self.head(features)


def sliding_window(model: nn.Module, side: int) -> Callable[[Tensor], Tensor]:
    """MONAI's, with its default overlap of a quarter."""
    from monai.inferers import sliding_window_inference

    def predict(x: Tensor) -> Tensor:
        even = x.new_ones([side] * (x.ndim - 2))  # its default, which it cannot make on meta
        return sliding_window_inference(x, side, 1, model, roi_weight_map=even)

    return predict
