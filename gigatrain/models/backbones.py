"""Backbones by name: images in, a feature map out."""

import difflib
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.errors import Error
from gigatrain.models.tiny import tiny

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HEADS = ("avgpool", "classifier", "fc", "dropout", "aux", "head", "flatten")


@dataclass
class Backbone:
    module: nn.Module
    library: str
    statistics: tuple[tuple[float, ...], tuple[float, ...]] = IMAGENET  # of its training images


class _TimmFeatures(nn.Module):
    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net.forward_features(x)


def _library(name: str) -> str:
    if name == "tiny":
        return "gigatrain"
    import timm
    import torchvision

    if timm.is_model(name) or ":" in name:
        return "timm"
    others = torchvision.models.list_models(torchvision.models)
    if name in others:
        return "torchvision"
    near = difflib.get_close_matches(name.lower(), ["tiny", *timm.list_models(), *others], 1, 0)
    raise Error(
        f"model.name: neither timm nor torchvision has '{name}'. Did you mean '{near[0]}'? "
        "For a network of your own, write file.py:factory."
    )


def make_backbone(
    name: str, args: dict[str, Any], channels: int, download: bool, library: str | None = None
) -> Backbone:
    """`library` pins a stored model to where its name was first found."""
    library = library or _library(name)
    try:
        if library == "gigatrain":
            return Backbone(tiny(channels, **args), library)
        if library == "timm":
            import timm

            net: Any = timm.create_model(name, download, num_classes=0, in_chans=channels, **args)
            statistics = tuple(net.pretrained_cfg["mean"]), tuple(net.pretrained_cfg["std"])
            return Backbone(_TimmFeatures(net), library, statistics)
        import torchvision

        net = torchvision.models.get_model(name, weights="DEFAULT" if download else None, **args)
    except Exception as error:  # of the network, the hub or the arguments
        fix = "Check model.name and model.args"
        if download:
            fix += ", and the connection; or set model.pretrained to a weights file, or false"
        raise Error(
            f"Cannot make the model {name}: {str(error).strip().splitlines()[0]}. {fix}."
        ) from None
    parts = ((key, part) for key, part in net.named_children() if not key.startswith(_HEADS))
    return Backbone(nn.Sequential(OrderedDict(parts)), library)


def probe(backbone: nn.Module, name: str, channels: int) -> tuple[int, int]:
    """The channels and the stride of its feature map."""
    try:
        with torch.no_grad():
            shapes = [
                backbone.eval()(torch.zeros(1, channels, 128, side)).shape for side in (128, 256)
            ]
    except (RuntimeError, AssertionError) as error:
        raise Error(
            f"The model {name} cannot take {channels}-channel images of any size ({error}). "
            "Choose a convolutional network from timm."
        ) from None
    if len(shapes[0]) != 4 or shapes[0][:3] != shapes[1][:3] or shapes[0] == shapes[1]:
        raise Error(f"The model {name} gives no feature map. Choose a convolutional network.")
    return shapes[0][1], max(round(128 / (shapes[1][3] - shapes[0][3])), 1)
