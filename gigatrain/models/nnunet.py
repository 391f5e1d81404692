"""The networks that nnU-Net's plans describe, and the checkpoints that hold their weights."""

import importlib
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.errors import Error
from gigatrain.models.factories import describe_failure
from gigatrain.models.layers import crop_or_pad, rounded_up
from gigatrain.models.padding import pad_inputs
from gigatrain.models.weights import NUMPY_NAMES, load_tensors

HEADS = "decoder.seg_layers."  # the start of the names of the layers that give logits
_LIBRARY = "dynamic_network_architectures"
_NETWORKS = {
    f"{_LIBRARY}.architectures.{module}.{name}": f"{_LIBRARY}.architectures.unet.{name}"
    for module in ("unet", "residual_unet")  # some plans name a module that no release has
    for name in ("PlainConvUNet", "ResidualEncoderUNet")
}
_SPATIAL = "Conv", "InstanceNorm", "BatchNorm", "Dropout"
_POINTWISE = "LeakyReLU", "ReLU", "PReLU", "ELU", "GELU", "SiLU", "Mish", "Dropout"
_LAYERS = {
    f"{module}.{name}": name
    for name in (*(f"{kind}{rank}d" for kind in _SPATIAL for rank in (2, 3)), *_POINTWISE)
    for module in ("torch.nn", getattr(nn, name).__module__)
}


def unknown_code(args: Mapping[str, Any]) -> list[str]:
    """The classes in a network's `model.args` that are not known to be harmless."""
    layers = (name for name in dict(args.get("layers", {})).values() if name is not None)
    unknown = [str(name) for name in layers if str(name) not in _LAYERS]
    return (
        unknown if str(args.get("network")) in _NETWORKS else [str(args.get("network")), *unknown]
    )


def on_slices(args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a 2D network, as those of a 3D network that looks at one slice at a time."""

    def thin(sizes: Any) -> list[list[int]]:
        stages = [sizes] * args["settings"]["n_stages"] if isinstance(sizes, int) else sizes
        return [[1, *np.broadcast_to(size, 2).tolist()] for size in stages]

    settings = {key: thin(args["settings"][key]) for key in ("kernel_sizes", "strides")}
    layers = {key: name.replace("2d", "3d") for key, name in args["layers"].items() if name}
    return {**args, "settings": args["settings"] | settings, "layers": args["layers"] | layers}


class PlannedUNet(nn.Module):
    """A plain or residual U-Net, with nnU-Net's names for its weights.

    With `deep_supervision`, it also returns the coarser logits in training.
    """

    def __init__(self, network: Any, deep_supervision: bool) -> None:
        super().__init__()
        self.encoder, self.decoder = network.encoder, network.decoder
        self.deep_supervision = deep_supervision
        steps = (np.broadcast_to(step, self.head.weight.ndim - 2) for step in self.encoder.strides)
        self.multiple: list[int] = np.prod(list(steps), 0).tolist()

    @property
    def head(self) -> Any:
        """The last layer, a 1×1 convolution."""
        return self.decoder.seg_layers[-1]

    def decoded(self, x: Tensor, every_scale: bool = False) -> list[Tensor]:
        """The decoder's finest feature map, or all of them from the coarsest on.

        The sides of `x` must be multiples of `multiple`.
        """
        *skips, x = self.encoder(x)
        maps = []
        for enlarge, stage in zip(self.decoder.transpconvs, self.decoder.stages, strict=True):
            x = stage(torch.cat([enlarge(x), skips.pop()], 1))
            maps += [x] if every_scale or not skips else []
        return maps

    def last_map(self, x: Tensor) -> Tensor:
        """The input of `head`, for an image of any size."""
        padded = crop_or_pad(x, rounded_up(x.shape[2:], self.multiple))
        return crop_or_pad(self.decoded(padded)[0], x.shape[2:])

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        maps = self.decoded(x, self.training and self.deep_supervision)
        logits = [
            head(y) for head, y in zip(self.decoder.seg_layers[::-1], maps[::-1], strict=False)
        ]
        return logits if logits[1:] else logits[0]


def _locate(name: str) -> Any:
    module, _, attribute = _NETWORKS.get(name, name).rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        fix = "Install the package that has it"
        if name in _NETWORKS:
            fix = "Install it with: pip install 'gigatrain[nnunet]'"
        raise Error(f"The network needs {name}, which is missing ({error}). {fix}.") from None


def planned_network(channels: int, outputs: int, args: Mapping[str, Any]) -> nn.Module:
    """Build a network from `model.args`. It imports what they name, so ask `unknown_code` first.

    They have the `network`'s class, its `settings`, the classes of its `layers`, and
    `deep_supervision`.
    """
    try:
        layers = {key: name and _locate(name) for key, name in args["layers"].items()}
        settings = args["settings"] | layers | {"deep_supervision": False}
        module = _locate(args["network"])(input_channels=channels, num_classes=outputs, **settings)
        if args["network"] in _NETWORKS:
            module = PlannedUNet(module, bool(args.get("deep_supervision")))
            pad_inputs(module, module.multiple)
        return module
    except Error:
        raise
    except Exception as error:  # each network checks its arguments in its own way
        raise Error(
            f"nnU-Net's network cannot be built ({describe_failure(error)}). Use plans as nnU-Net "
            "wrote them, and in a config give their folder as model.start_from."
        ) from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """One of nnU-Net's checkpoints. Its tensors are read when they are used."""
    try:
        content = load_tensors(path, mmap=True)
        weights = {
            key.removeprefix("module.").removeprefix("_orig_mod."): value
            for key, value in content["network_weights"].items()
        }
        return content | {"network_weights": weights}
    except pickle.UnpicklingError:
        names = sorted(
            {*torch.serialization.get_unsafe_globals_in_checkpoint(path)} - {*NUMPY_NAMES}
        )
        raise Error(
            f"{path} holds Python objects ({', '.join(names) or 'of an unknown kind'}), and "
            "reading those could run code. Save it again with only tensors, numbers and text."
        ) from None
    except Exception as error:  # torch.load raises many types
        cause = (
            getattr(error, "strerror", "") or "it is cut short, or not a checkpoint of nnU-Net v2"
        )
        raise Error(f"{path} cannot be read: {cause}. Copy it again.") from None
