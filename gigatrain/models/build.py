"""The network that a config asks for."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.config.model_names import POOLING, Architecture, BuiltIn, Factory, parse_model_name
from gigatrain.config.presets import IMAGENET
from gigatrain.config.schema import Model
from gigatrain.errors import Error
from gigatrain.models import batchnorm
from gigatrain.models.backbones import Backbone, feature_map, make_backbone
from gigatrain.models.classifier import Classifier, Foreground
from gigatrain.models.factories import call_factory, describe_failure
from gigatrain.models.gan import Generator
from gigatrain.models.hub import WeightFiles
from gigatrain.models.padding import find_multiple, pad_inputs
from gigatrain.models.tuning import backbone_of, tune
from gigatrain.models.unet import UNet, unet
from gigatrain.models.weights import load_weights, recorded_loads
from gigatrain.patchwise import Patchwise, encoded


@dataclass(frozen=True)
class NetworkRequirements:
    """What the data and the task require of a network."""

    channels: int
    outputs: int
    rank: int = 2
    dense: bool = False  # an output for each pixel
    spacing: tuple[float, ...] | None = None
    background: float | None = None  # the constant to leave out of pooling: 0 black, 1 white
    statistics: tuple[tuple[float, ...], ...] | None = None  # a stored run's mean and deviation
    patch: int | None = None  # run even a CNN on patches, by default of this size
    covariates: int = 0  # numbers that join the pooled vector
    batches: bool = False  # whether several crops go through the network together
    is_new: bool = False  # a stored run's network is built as it was, without trials


@dataclass
class Frozen:
    """Parameters that stay as they are in pretrained files, so that a run need not store them."""

    files: WeightFiles
    parameters: set[Tensor]


@dataclass
class Built:
    module: nn.Module
    channels: int  # a grey image is repeated to fill them
    library: str | None = None  # of the backbone
    statistics: tuple[tuple[float, ...], ...] = IMAGENET  # its usual mean and deviation
    offline: dict[str, Any] = field(default_factory=dict)  # settings that rebuild it without a hub
    frozen: Frozen | None = None
    misfit: str | None = None  # a sentence on how the weights that were loaded fail to fit


def build(
    model: Model, need: NetworkRequirements, weights: bool = True, library: str | None = None
) -> Built:
    """Without `weights`, none are downloaded or read. `library` is that of a stored run."""
    backbone = None
    kept: set[Any] = set()  # BatchNorm layers that a factory froze
    with recorded_loads() as loads:
        match parse_model_name(model.name):
            case Factory() if not model.backbone:
                built = Built(*_from_factory(model, need, weights, num_classes=need.outputs))
                kept = batchnorm.frozen_layers(built.module)
                _pad(built, model, need)
            case BuiltIn("unet" | "generator"):
                built = Built(_built_in(model, need), need.channels)
                if weights and isinstance(model.pretrained, Path):
                    load_weights(built.module, model.pretrained)
            case BuiltIn(name) if name == POOLING:
                classifier = _pooled(model, need, nn.Identity(), need.channels, None)
                built = Built(classifier, need.channels)
            case _:
                backbone, channels = _backbone(model, need, weights, library)
                kept = batchnorm.frozen_layers(backbone.net) if model.backbone else kept
                built = (_unet if need.dense else _classifier)(model, need, backbone, channels)
    built.misfit = (backbone and backbone.misfit) or loads.left_random(built.module)
    if not is_stock(model):  # timm itself leaves out layers, as for a U-Net's encoder
        built.misfit = built.misfit or loads.left_over()
    if model.tune != "all":
        tune(part := backbone_of(built.module, model, "model.tune"), model)
        # For a stored run, the files are known already.
        if backbone and backbone.weights and not library:
            frozen: set[Tensor] = {p for p in part.parameters() if not p.requires_grad}
            built.frozen = Frozen(WeightFiles.of(backbone.weights, backbone.repository), frozen)
    if need.is_new and model.batchnorm is None:
        _prepare_batchnorm(built, model, need, kept, weights)
    built.statistics = tuple(_per_channel(need.statistics or built.statistics, built.channels))
    return built


def is_stock(model: Model) -> bool:
    """Whether it is a library's own network, unchanged, with the library's own weights."""
    is_architecture = isinstance(parse_model_name(model.name), Architecture)
    return is_architecture and model.pretrained is True and not model.args


def _prepare_batchnorm(
    built: Built, model: Model, need: NetworkRequirements, kept: set, weights: bool
) -> None:
    """New layers learn their statistics from batches. Without batches, they get fixed ones."""
    net: Any = built.module
    size = [128] * 2 if need.rank == 2 else [64] * need.rank
    layers = batchnorm.new_layers(net, model, kept)
    if isinstance(net, Classifier):
        net = net.backbone
    if isinstance(net, Patchwise):
        net, size = net.encoder, [net.size] * 2
    elif need.batches and not model.start_from:
        trained = [part for part in layers if not part.affine or part.weight.requires_grad]
        batchnorm.let_learn(trained)
        layers = [part for part in layers if part not in trained]
    if weights:
        batchnorm.calibrate(net, layers, [built.channels, *size])


def _pad(built: Built, model: Model, need: NetworkRequirements) -> None:
    """Make a factory's network take images of any size."""
    given = (model.multiple,) * need.rank if isinstance(model.multiple, int) else model.multiple
    if given and len(given) != need.rank:
        raise Error(f"model.multiple: give one number, or one for each of the {need.rank} axes.")
    if need.dense and need.is_new:
        given = given or find_multiple(built.module, built.channels, need.rank)
    if need.dense and (multiple := given):
        pad_inputs(built.module, multiple)
        built.offline["multiple"] = multiple


def _from_factory(
    model: Model, need: NetworkRequirements, weights: bool, **offered: int
) -> tuple[nn.Module, int]:
    """The user's network, and the channels that it takes."""
    module = call_factory(model.name, model.args, in_channels=need.channels, **offered)
    if weights and isinstance(model.pretrained, Path):
        load_weights(module, model.pretrained)
    first = next((p for p in module.parameters() if p.ndim == need.rank + 2), None)
    takes_rgb = need.channels == 1 and first is not None and first.shape[1] == 3
    return module, 3 if takes_rgb else need.channels


def _built_in(model: Model, need: NetworkRequirements) -> nn.Module:
    if not need.dense:
        raise Error(f"{model.name} gives an image. Choose tiny, or a CNN such as resnet18.")
    first = need.channels, need.outputs, model.norm or "none"
    try:
        if model.name == "unet":
            return unet(*first, need.spacing or [1] * need.rank, **model.args)
        return Generator(*first, need.rank, **model.args)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        known = "width, blocks and bottleneck"
        if model.name == "unet":
            known = "widths, a list; blocks, a list as long; and deep_supervision"
        raise Error(f"model.args do not suit {model.name} ({error}). It takes {known}.") from None


def _backbone(
    model: Model, need: NetworkRequirements, weights: bool, library: str | None
) -> tuple[Backbone, int]:
    """And the channels that it takes."""
    if model.backbone:
        net, channels = _from_factory(model, need, weights)
        backbone = Backbone(net, None)
        if settings := getattr(net, "pretrained_cfg", None):  # the factory returns a timm model
            backbone.statistics = tuple(settings["mean"]), tuple(settings["std"])
            size = getattr(getattr(net, "patch_embed", None), "img_size", None)
            backbone.size = (size or settings["input_size"])[-1]
        if weights and isinstance(model.pretrained, Path):
            backbone.weights = model.pretrained
        return backbone, channels
    is_built_in = isinstance(parse_model_name(model.name), BuiltIn)
    channels = 3 if need.channels == 1 and not is_built_in else need.channels
    given = (model.pretrained or False) if weights else False
    pretrained = bool(model.pretrained)
    backbone = make_backbone(
        model.name, model.args, channels, need.rank, given, library, need.dense, pretrained
    )
    if need.channels == 1 and backbone.library == "transformers":
        channels = backbone.offline["args"].get("num_channels", channels)
    return backbone, channels


def _unet(model: Model, need: NetworkRequirements, backbone: Backbone, channels: int) -> Built:
    net: Any = backbone.net
    steps = itertools.pairwise([1, *net.feature_info.reduction()])
    strides, norm = [[b // a] * 2 for a, b in steps], model.norm or "none"
    module = UNet(net, channels, net.feature_info.channels(), strides, need.outputs, norm)
    return Built(module, channels, backbone.library, backbone.statistics, backbone.offline)


def _classifier(
    model: Model, need: NetworkRequirements, backbone: Backbone, channels: int
) -> Built:
    net, offline = backbone.for_images(), backbone.offline
    found = "takes one size" if net is None else feature_map(net, channels, need.rank)
    if net is not None and isinstance(found, tuple) and not (model.patch or need.patch):
        features, stride = found
    else:
        own = backbone.preset.patch if backbone.preset else backbone.size
        stride = model.patch or own or need.patch or 0
        if not stride or need.rank != 2:
            fix = "Choose a convolutional network"
            if need.rank == 2:
                fix += " or a transformer from timm; for a patch encoder, set model.patch"
            fact = "cannot run on patches of a volume" if model.patch else found
            raise Error(f"The model {model.name} {fact}. {fix}.")
        net = Patchwise(backbone.for_patches(resize=isinstance(found, str)), stride)
        features, offline = _patch_features(net, model, channels), offline | {"patch": stride}
    foreground = None
    if need.background is not None and not model.pool_background:
        pairs = zip(*_per_channel(need.statistics or backbone.statistics, channels), strict=True)
        foreground = Foreground([(need.background - m) / s for m, s in pairs], stride)
    module = _pooled(model, need, net, features, foreground)
    return Built(module, channels, backbone.library, backbone.statistics, offline)


def _pooled(
    model: Model,
    need: NetworkRequirements,
    net: nn.Module,
    features: int,
    foreground: Foreground | None,
) -> Classifier:
    heads = model.heads if model.pooling == "attention" else 1
    if features % heads:
        raise Error(f"model.heads must divide the {features} features of {model.name}. Change it.")
    return Classifier(
        net,
        features,
        need.outputs,
        model.pooling,
        foreground,
        need.rank,
        heads,
        model.standardize,
        need.covariates,
    )


@torch.no_grad()
def _patch_features(net: Patchwise, model: Model, channels: int) -> int:
    """The length of a patch's vector. Refuses an encoder that cannot be trained on patches."""
    if batchnorm.batchnorms(net) and model.batchnorm == "train" and model.tune != "none":
        raise Error(
            f"{model.name} has BatchNorm layers, which would make its patches depend on each "
            "other. Set model.batchnorm: frozen."
        )
    try:
        return encoded(net.encoder.eval(), torch.zeros(1, channels, net.size, net.size)).shape[1]
    except Error:
        raise
    except Exception as error:  # each network checks its input in its own way
        raise Error(
            f"The model {model.name} cannot take {channels}-channel patches of {net.size} pixels "
            f"({describe_failure(error)}). Check model.patch and model.args."
        ) from None


def _per_channel(statistics: tuple[tuple[float, ...], ...], count: int) -> list[tuple[float, ...]]:
    return [s if len(s) == count else (sum(s) / len(s),) * count for s in statistics]
