"""Frozen patch encoders, with their preprocessing and a hash that identifies their features."""

import hashlib
import json
from dataclasses import dataclass

import torch
from torch import nn

from gigatrain.config.model_names import Factory, parse_model_name
from gigatrain.config.presets import find_preset
from gigatrain.config.schema import Model
from gigatrain.errors import Error
from gigatrain.models.build import NetworkRequirements, build
from gigatrain.models.classifier import Classifier
from gigatrain.models.factories import code_digest
from gigatrain.models.tracing import computation_digest, tensor_bytes
from gigatrain.models.weights import refuse_misfit
from gigatrain.patchwise import Patchwise

CNN_PATCH = 224  # the default patch size for a network that takes any size


@dataclass(frozen=True)
class Encoder:
    module: Patchwise  # in eval mode; it takes normalised images
    channels: int  # the number of input channels
    width: int  # the number of features per patch
    patch: int
    mpp: float | None  # the resolution that it was trained at, if known
    mean: tuple[float, ...]
    std: tuple[float, ...]
    identity: str  # a hash of its architecture, patch size and weights


def load_encoder(model: Model, channels: int = 3) -> Encoder:
    """The model's backbone as a frozen patch encoder: `load_encoder(config.model)`."""
    if isinstance(parse_model_name(model.name), Factory) and not model.backbone:
        raise Error(f"{model.name} is a whole network. Give an encoder as model.backbone.")
    assert model.pretrained is not None  # or `with_defaults` has yet to decide it
    model = model.model_copy(update={"tune": "all", "batchnorm": "frozen", "heads": 1})
    with torch.random.fork_rng([]):
        built = build(model, NetworkRequirements(channels, 1, patch=CNN_PATCH))
    refuse_misfit(built.misfit, model, model.name)
    classifier = built.module.eval().requires_grad_(False)
    assert isinstance(classifier, Classifier) and isinstance(classifier.backbone, Patchwise)
    net, preset, (mean, std) = classifier.backbone, find_preset(model.name), built.statistics
    identity = backbone_identity(net, model.model_copy(update=built.offline))
    if model.backbone:
        identity += computation_digest(net, built.channels, 2)
    width, mpp = classifier.width, preset.mpp if preset else None
    return Encoder(net, built.channels, width, net.size, mpp, mean, std, identity)


def backbone_identity(backbone: nn.Module, model: Model) -> str:
    """A hash of the backbone's architecture, patch size and weights, but not its preprocessing.

    Pass `model` as a run stores it, with `Built.offline` applied. Paths and devices are ignored.
    """
    name = model.name
    if isinstance(factory := parse_model_name(name), Factory):
        name = f"{code_digest(name)}:{factory.function}"
    args = model.model_dump(mode="json")["args"]
    digest = hashlib.sha256(json.dumps([name, args, model.patch], sort_keys=True).encode())
    for key, value in backbone.state_dict().items():
        digest.update(f"{key} {value.dtype} {list(value.shape)}".encode())
        digest.update(tensor_bytes(value))
    return digest.hexdigest()
