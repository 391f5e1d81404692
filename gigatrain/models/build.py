"""The network that a config asks for."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from gigatrain.config.schema import Model
from gigatrain.errors import Error
from gigatrain.models.backbones import IMAGENET, make_backbone, probe
from gigatrain.models.classifier import Classifier, Foreground
from gigatrain.models.factories import call_factory


@dataclass
class Built:
    module: nn.Module
    library: str | None  # of the backbone
    mean: tuple[float, ...]
    std: tuple[float, ...]


def build(
    model: Model,
    channels: int,
    classes: int,
    background: float | None = None,
    weights: bool = True,
    library: str | None = None,
) -> Built:
    """`background` is the constant of skipped background, from 0 for black to 1 for white.

    Without `weights`, nothing is downloaded or read.
    """
    if model.is_factory:
        module = call_factory(model.name, model.args, in_channels=channels, num_classes=classes)
        loaded, (mean, std) = module, _per_channel(IMAGENET, channels)
    else:
        download = weights and model.pretrained is True
        backbone = make_backbone(model.name, model.args, channels, download, library)
        library, (mean, std) = backbone.library, _per_channel(backbone.statistics, channels)
        features, stride = probe(backbone.module, model.name, channels)
        foreground = None
        if background is not None and not model.pool_background:
            constant = [(background - m) / s for m, s in zip(mean, std, strict=True)]
            foreground = Foreground(constant, stride)
        module = Classifier(backbone.module, features, classes, model.pooling, foreground)
        loaded = getattr(backbone.module, "net", backbone.module)
    if weights and isinstance(model.pretrained, Path):
        load_weights(loaded, model.pretrained)
    return Built(module, library, mean, std)


def _per_channel(statistics: tuple[tuple[float, ...], ...], count: int) -> list[tuple[float, ...]]:
    return [s if len(s) == count else (sum(s) / len(s),) * count for s in statistics]


def set_training(module: nn.Module, model: Model) -> None:
    module.train()
    if model.batchnorm == "frozen":
        for part in module.modules():
            if isinstance(part, nn.modules.batchnorm._BatchNorm):
                part.eval()


def load_weights(module: nn.Module, path: Path) -> None:
    """Every weight of `module` must be in the file. Others, such as an old head's, are passed over."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        state = (
            safetensors.torch.load_file(path)
            if is_safetensors
            else torch.load(path, "cpu", weights_only=True)
        )
        state = dict(state.get("state_dict", state))
    except Exception as error:  # each reader has its own
        cause = (
            error.strerror
            if isinstance(error, OSError)
            else "it is damaged, or holds more than tensors"
        )
        raise Error(
            f"{path} cannot be read: {cause}. Give a safetensors file or a saved state_dict."
        ) from None
    wanted = {k: v for k, v in module.state_dict().items() if not k.endswith("num_batches_tracked")}
    # Training wrappers put a prefix on every key, such as "module.".
    first = next(iter(wanted), "")
    prefixes = [key.removesuffix(first) for key in state if key.endswith(first)]
    prefix = max(
        prefixes, key=lambda p: (sum(p + key in state for key in wanted), -len(p)), default=""
    )
    for key, value in wanted.items():
        if getattr(state.get(prefix + key), "shape", None) != value.shape:
            raise Error(
                f"{path} has no '{key}' of shape {tuple(value.shape)}, so it is for another "
                "network. Check model.name and model.args."
            )
    module.load_state_dict(
        {k: state[prefix + k] for k in module.state_dict() if prefix + k in state}, strict=False
    )
