"""Building the network that a config describes."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.config.model_names import (
    NNUNET,
    POOLING,
    Architecture,
    BuiltIn,
    Factory,
    parse_model_name,
)
from gigatrain.config.presets import IMAGENET
from gigatrain.config.schema import Model
from gigatrain.errors import Error
from gigatrain.models import batchnorm
from gigatrain.models.aggregator import Aggregated
from gigatrain.models.backbones import Backbone, feature_map, make_backbone
from gigatrain.models.classifier import Classifier, Foreground
from gigatrain.models.decoder import LightUNet, TokenPyramid
from gigatrain.models.factories import call_factory, describe_failure
from gigatrain.models.gan import Generator
from gigatrain.models.hub import WeightFiles
from gigatrain.models.nnunet import planned_network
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
    dense: bool = False  # whether there is an output for each pixel
    spacing: tuple[float, ...] | None = None
    background: float | None = None  # the pixel value to leave out of pooling: 0 black, 1 white
    statistics: tuple[tuple[float, ...], ...] | None = None  # a stored run's mean and std
    patch: int | None = None  # if set, even a CNN runs on patches; this is their default size
    covariates: int = 0  # how many values are appended to the pooled vector
    bias: float | None = None  # that a new U-Net's logits start at
    dense_head: tuple[float, ...] = ()  # of a pooled network: the logits that it starts at
    batches: bool = False  # whether several crops go through the network together
    fits_heads: bool = False  # whether to take fewer heads if they do not divide the features
    is_new: bool = False  # false for a stored run, which skips calibration and the padding search


@dataclass
class Frozen:
    """Frozen pretrained parameters and their files. A run does not have to store them."""

    files: WeightFiles
    parameters: set[Tensor]


@dataclass
class Built:
    module: nn.Module
    channels: int  # input channels; a grey image is repeated to fill them
    library: str | None = None  # the backbone's library
    statistics: tuple[tuple[float, ...], ...] = IMAGENET  # input mean and standard deviation
    offline: dict[str, Any] = field(default_factory=dict)  # settings that rebuild it offline
    frozen: Frozen | None = None
    misfit: str | None = None  # a sentence on any mismatch between the weights and the network


def build(
    model: Model, required: NetworkRequirements, weights: bool = True, library: str | None = None
) -> Built:
    """Build the network, and load its weights if `weights` is true. `library` is a stored run's."""
    backbone = None
    frozen_norms: set[Any] = set()  # BatchNorm layers that a factory froze
    with recorded_loads() as loads:
        match parse_model_name(model.name):
            case Factory() if not model.backbone:
                net, channels = _from_factory(model, required, weights)
                built, frozen_norms = Built(net, channels), batchnorm.frozen_layers(net)
                _pad(built, model, required)
            case BuiltIn("unet" | "generator" | "nnunet"):
                built = Built(_built_in(model, required), required.channels)
                if weights and isinstance(model.pretrained, Path):
                    load_weights(built.module, model.pretrained)
            case BuiltIn(name) if name == POOLING:
                classifier = _pooled(model, required, nn.Identity(), required.channels, None)
                built = Built(classifier, required.channels)
            case _:
                backbone, channels = _backbone(model, required, weights, library)
                frozen_norms = batchnorm.frozen_layers(backbone.net) if model.backbone else set()
                add_head = _unet if required.dense else _classifier
                built = add_head(model, required, backbone, channels)
    if required.dense_head and isinstance(built.module, Classifier):
        built.module.add_dense_head(required.dense_head, required.rank)
    built.misfit = (backbone and backbone.misfit) or loads.left_random(built.module)
    if not is_stock(model):  # timm drops layers on purpose, as for a U-Net's encoder
        built.misfit = built.misfit or loads.left_over()
    if model.tune != "all":
        tune(part := backbone_of(built.module, model, "model.tune"), model)
        # A stored run has already recorded its weight files.
        if backbone and backbone.weights and not library:
            frozen: set[Tensor] = {p for p in part.parameters() if not p.requires_grad}
            built.frozen = Frozen(WeightFiles.of(backbone.weights, backbone.repository), frozen)
    if required.fits_heads and isinstance(built.module, Classifier) and built.module.attention:
        built.offline["heads"] = built.module.heads
    if required.is_new and model.batchnorm is None:
        _prepare_batchnorm(built, model, required, frozen_norms, weights)
    built.statistics = tuple(_per_channel(required.statistics or built.statistics, built.channels))
    return built


def is_stock(model: Model) -> bool:
    """Whether the model is an unmodified timm or torchvision network with its default weights."""
    is_architecture = isinstance(parse_model_name(model.name), Architecture)
    return is_architecture and model.pretrained is True and not model.args


def _prepare_batchnorm(
    built: Built, model: Model, required: NetworkRequirements, frozen_norms: set, weights: bool
) -> None:
    """Let new BatchNorm layers learn their statistics from batches, or else calibrate them."""
    net: Any = built.module
    size = [128] * 2 if required.rank == 2 else [64] * required.rank
    layers = batchnorm.new_layers(net, model, frozen_norms)
    if isinstance(net, Classifier):
        net = net.backbone
    if isinstance(net, Patchwise):
        net, size = net.encoder, [net.size] * 2
    elif required.batches and not model.start_from:
        trained = [part for part in layers if not part.affine or part.weight.requires_grad]
        batchnorm.let_learn(trained)
        layers = [part for part in layers if part not in trained]
    if weights:
        batchnorm.calibrate(net, layers, [built.channels, *size])


def _pad(built: Built, model: Model, required: NetworkRequirements) -> None:
    """Make a factory's network take images of any size."""
    rank = required.rank
    multiple = (model.multiple,) * rank if isinstance(model.multiple, int) else model.multiple
    if multiple and len(multiple) != rank:
        raise Error(f"model.multiple: give one number, or one for each of the {rank} axes.")
    if required.dense and required.is_new:
        multiple = multiple or find_multiple(built.module, built.channels, rank)
    if required.dense and multiple:
        pad_inputs(built.module, multiple)
        built.offline["multiple"] = multiple


def _from_factory(
    model: Model, required: NetworkRequirements, weights: bool
) -> tuple[nn.Module, int]:
    """The network that the user's factory returns, and its number of input channels."""
    offered = {} if model.backbone else {"num_classes": required.outputs}
    module = call_factory(model.name, model.args, in_channels=required.channels, **offered)
    if weights and isinstance(model.pretrained, Path):
        load_weights(module, model.pretrained)
    first = next((p for p in module.parameters() if p.ndim == required.rank + 2), None)
    takes_rgb = required.channels == 1 and first is not None and first.shape[1] == 3
    return module, 3 if takes_rgb else required.channels


def _built_in(model: Model, required: NetworkRequirements) -> nn.Module:
    if not required.dense:
        raise Error(f"{model.name} gives an image. Choose tiny, or a CNN such as resnet18.")
    if model.patch:
        raise Error(
            f"model.patch is for a patch encoder, and {model.name} is not one. Leave it out."
        )
    if model.name == NNUNET:
        return planned_network(required.channels, required.outputs, model.args)
    common = required.channels, required.outputs, model.norm or "none"
    try:
        if model.name == "unet":
            net = unet(*common, required.spacing or [1] * required.rank, **model.args)
            return net.with_bias(required.bias)
        return Generator(*common, required.rank, **model.args)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        known = "width, blocks and bottleneck"
        if model.name == "unet":
            known = "widths, a list; blocks, a list as long; and deep_supervision"
        raise Error(f"model.args do not suit {model.name} ({error}). It takes {known}.") from None


def _backbone(
    model: Model, required: NetworkRequirements, weights: bool, library: str | None
) -> tuple[Backbone, int]:
    """The backbone and its number of input channels."""
    if model.backbone:
        net, channels = _from_factory(model, required, weights)
        backbone = Backbone(net, None)
        if settings := getattr(net, "pretrained_cfg", None):  # the factory returns a timm model
            backbone.statistics = tuple(settings["mean"]), tuple(settings["std"])
            size = getattr(getattr(net, "patch_embed", None), "img_size", None)
            backbone.size = (size or settings["input_size"])[-1]
        if weights and isinstance(model.pretrained, Path):
            backbone.weights = model.pretrained
        return backbone, channels
    is_built_in = isinstance(parse_model_name(model.name), BuiltIn)
    channels = 3 if required.channels == 1 and not is_built_in else required.channels
    to_load = (model.pretrained or False) if weights else False
    rank, pretrained = required.rank, bool(model.pretrained)
    all_maps = required.dense and not (model.patch and rank == 2)
    backbone = make_backbone(
        model.name, model.args, channels, rank, to_load, library, all_maps, pretrained
    )
    if required.channels == 1 and backbone.library == "transformers":
        channels = backbone.offline["args"].get("num_channels", channels)
    return backbone, channels


def _unet(model: Model, required: NetworkRequirements, backbone: Backbone, channels: int) -> Built:
    if not backbone.all_maps:
        return _on_tokens(model, required, backbone, channels)
    net: Any = backbone.net
    widths, strides = net.feature_info.channels(), net.feature_info.reduction()
    norm, module = model.norm or "none", nn.Module()
    if model.decoder == "light":
        module = LightUNet(net, widths, strides, required.outputs, norm, required.bias)
    else:
        steps = [[b // a] * 2 for a, b in itertools.pairwise([1, *strides])]
        module = UNet(net, channels, widths, steps, required.outputs, norm).with_bias(required.bias)
    return Built(module, channels, backbone.library, backbone.statistics, backbone.offline)


def _on_tokens(
    model: Model, required: NetworkRequirements, backbone: Backbone, channels: int
) -> Built:
    """A decoder on the maps that a patch encoder gives, laid side by side."""
    side = model.patch or backbone.input_side
    if backbone.library not in ("timm", "transformers") or not side:
        raise Error(
            f"{model.name} cannot be a U-Net's encoder. Set model.name to unet, or to a model of "
            "timm or transformers."
        )
    try:
        shape = _patch_shape(net := Patchwise(backbone.for_tokens(False), side), model, channels)
    except Error:  # it takes only one size
        shape = _patch_shape(net := Patchwise(backbone.for_tokens(True), side), model, channels)
    if side % shape[-1]:
        raise Error(
            f"{model.name} gives {shape[-1]} tokens along a patch of {side} pixels, so they lie "
            f"between pixels. Set model.patch to a multiple of {shape[-1]}."
        )
    norm = model.norm or "none"
    maps = TokenPyramid(channels, shape[0], side // shape[-1], norm)
    module = LightUNet(
        net, maps.channels, maps.strides, required.outputs, norm, required.bias, maps
    )
    offline = backbone.offline | {"patch": side}
    return Built(module, channels, backbone.library, backbone.statistics, offline)


def _classifier(
    model: Model, required: NetworkRequirements, backbone: Backbone, channels: int
) -> Built:
    net, offline = backbone.for_images(), backbone.offline
    probe = "takes one size" if net is None else feature_map(net, channels, required.rank)
    if net is not None and isinstance(probe, tuple) and not (model.patch or required.patch):
        features, stride = probe
    else:
        native_size = backbone.preset.patch if backbone.preset else backbone.size
        stride = model.patch or native_size or required.patch or 0
        if not stride or required.rank != 2:
            fix = "Choose a convolutional network"
            if required.rank == 2:
                fix += " or a transformer from timm; for a patch encoder, set model.patch"
            fact = "cannot run on patches of a volume" if model.patch else probe
            raise Error(f"The model {model.name} {fact}. {fix}.")
        net = Patchwise(backbone.for_patches(resize=isinstance(probe, str)), stride)
        features, offline = _patch_shape(net, model, channels)[0], offline | {"patch": stride}
    foreground = None
    if required.background is not None and not model.pool_background:
        means, stds = _per_channel(required.statistics or backbone.statistics, channels)
        pairs = zip(means, stds, strict=True)
        foreground = Foreground([(required.background - m) / s for m, s in pairs], stride)
    module = _pooled(model, required, net, features, foreground)
    module.stride = stride
    return Built(module, channels, backbone.library, backbone.statistics, offline)


def _pooled(
    model: Model,
    required: NetworkRequirements,
    net: nn.Module,
    features: int,
    foreground: Foreground | None,
) -> Classifier:
    if model.has_aggregator:
        sizes = features, required.outputs, required.rank, required.covariates
        return Aggregated(net, model.pooling, foreground, model.standardize, *sizes)
    heads = model.heads if model.pooling == "attention" else 1
    heads = math.gcd(heads, features) if required.fits_heads else heads
    if features % heads:
        raise Error(f"model.heads must divide the {features} features of {model.name}. Change it.")
    return Classifier(
        net,
        features,
        required.outputs,
        model.pooling,
        foreground,
        required.rank,
        heads,
        model.standardize,
        required.covariates,
    )


@torch.no_grad()
def _patch_shape(net: Patchwise, model: Model, channels: int) -> torch.Size:
    """The shape of a patch's features. Raises if the encoder cannot be trained on patches."""
    if batchnorm.batchnorms(net) and model.batchnorm == "train" and model.tune != "none":
        raise Error(
            f"{model.name} has BatchNorm layers, which would make its patches depend on each "
            "other. Set model.batchnorm: frozen."
        )
    try:
        return encoded(net.encoder.eval(), torch.zeros(1, channels, net.size, net.size)).shape[1:]
    except Error:
        raise
    except Exception as error:  # each network checks its input in its own way
        raise Error(
            f"The model {model.name} cannot take {channels}-channel patches of {net.size} pixels "
            f"({describe_failure(error)}). Check model.patch and model.args."
        ) from None


def _per_channel(statistics: tuple[tuple[float, ...], ...], count: int) -> list[tuple[float, ...]]:
    return [s if len(s) == count else (sum(s) / len(s),) * count for s in statistics]
