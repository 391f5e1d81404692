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
    name: str,
    args: dict[str, Any],
    channels: int,
    rank: int,
    download: bool,
    library: str | None = None,
    all_maps: bool = False,
) -> Backbone:
    """`library` pins a stored model to where its name was first found.

    With `all_maps`, it gives a map for each resolution, as a U-Net needs.
    """
    library = library or _library(name)
    if rank != 2 and library != "gigatrain":
        raise Error(
            f"{name} takes 2D images. For volumes, set model.name to tiny or unet, or to a 3D "
            "network of your own, as file.py:factory."
        )
    if all_maps and library != "timm":
        raise Error(f"{name} cannot be a U-Net's encoder. Set model.name to unet or a timm CNN.")
    try:
        if library == "gigatrain":
            return Backbone(tiny(channels, rank, **args), library)
        if library == "timm":
            import timm

            args = args | ({"features_only": True} if all_maps else {"num_classes": 0})
            net: Any = timm.create_model(name, download, in_chans=channels, **args)
            statistics = tuple(net.pretrained_cfg["mean"]), tuple(net.pretrained_cfg["std"])
            return Backbone(net if all_maps else _TimmFeatures(net), library, statistics)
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


def probe(backbone: nn.Module, name: str, channels: int, rank: int) -> tuple[int, int]:
    """The channels and the stride of its feature map."""
    sizes = [(1, channels, *[128 if rank == 2 else 8] * (rank - 1), side) for side in (128, 256)]
    try:
        with torch.no_grad():
            short, long = (backbone.eval()(torch.zeros(size)).shape for size in sizes)
    except (RuntimeError, AssertionError) as error:
        raise Error(
            f"The model {name} cannot take {channels}-channel images of any size ({error}). "
            "Choose a convolutional network from timm."
        ) from None
    if len(short) != rank + 2 or short[:-1] != long[:-1] or short == long:
        raise Error(f"The model {name} gives no feature map. Choose a convolutional network.")
    return short[1], max(round(128 / (long[-1] - short[-1])), 1)
