"""Building a backbone from timm, torchvision or transformers."""

from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.config.model_names import (
    TRANSFORMERS,
    BuiltIn,
    PresetName,
    TimmRepository,
    parse_model_name,
)
from gigatrain.config.presets import IMAGENET, Preset, Statistics
from gigatrain.errors import Error
from gigatrain.models import from_transformers, hub
from gigatrain.models.inflating import inflate
from gigatrain.models.patch_encoders import (
    PatchEncoder,
    TimmEncoder,
    TimmTokens,
    TransformersEncoder,
    TransformersTokens,
)
from gigatrain.models.sources import Source, find_source, timm_args
from gigatrain.models.tiny import tiny
from gigatrain.models.weights import HEADS, load_weights, read_state, recorded_loads


@dataclass
class Backbone:
    net: nn.Module  # the library's network, without its classifier
    library: str | None
    statistics: Statistics = IMAGENET  # the mean and standard deviation of its training images
    size: int | None = None  # the side of its training images, in pixels
    offline: dict[str, Any] = field(default_factory=dict)  # name and args to rebuild it offline
    preset: Preset | None = None
    weights: Path | None = None  # the file or folder that all of its weights came from
    repository: str | None = None  # the hub repository, if that folder is in the hub's cache
    misfit: str | None = None  # any mismatch of weights that the library reported
    all_maps: bool = False  # whether `net` returns a feature map at each resolution

    def for_images(self) -> nn.Module | None:
        """The module that computes its feature map, or None if it can only run on patches."""
        if self.preset or self.library == "transformers":
            return None
        return _TimmFeatures(self.net) if self.library == "timm" else self.net

    def for_patches(self, resize: bool) -> PatchEncoder:
        kinds = {"timm": TimmEncoder, "transformers": TransformersEncoder}
        kind = kinds.get(self.library or "", PatchEncoder)
        if self.preset:
            return kind(self.net, self.size, self.preset.crop, self.preset.with_mean)
        return kind(self.net, self.size if resize else None)

    @property
    def input_side(self) -> int | None:
        """The side of the pixels that the network itself takes, after any resizing and cropping."""
        return (self.preset and self.preset.crop) or self.size

    def for_tokens(self, resize: bool) -> PatchEncoder:
        """The encoder from patches to maps. It never crops, since every pixel needs its token."""
        kind = TimmTokens if self.library == "timm" else TransformersTokens
        return kind(self.net, self.input_side if resize else None)


class _TimmFeatures(nn.Module):
    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net.forward_features(x)


def make_backbone(
    name: str,
    args: dict[str, Any],
    channels: int,
    rank: int,
    weights: bool | Path,
    library: str | None = None,
    all_maps: bool = False,
    pretrained: bool = False,
) -> Backbone:
    """Build the named backbone. `weights` is True for the published weights, or a file or folder.

    `library` is the one that a stored run was built with, so that the name keeps its meaning.
    With `all_maps`, a timm CNN returns a feature map at each resolution, as a U-Net needs.
    `pretrained` selects the published input normalisation, even if no weights are loaded now.
    """
    parsed = parse_model_name(name)
    if rank != 2 and (all_maps or isinstance(parsed, PresetName)) and parsed != BuiltIn("tiny"):
        raise Error(
            f"{name} takes 2D images. For volumes, set model.name to "
            f"{'unet' if all_maps else 'a ResNet'}, or to a 3D network of your own, as "
            "file.py:factory."
        )
    folder = weights if isinstance(weights, Path) and weights.is_dir() else None
    file = weights if isinstance(weights, Path) and not folder else None
    source = find_source(name, args, weights is True, folder, library)
    folder = folder or (source.folder if weights is True else None)
    download = weights is True and not folder
    try:
        if source.library == "transformers":
            return _transformers(source, file or folder, library is None)
        if source.library == "timm":
            backbone = _timm(source, channels, download, folder, all_maps and _is_cnn(source))
        elif source.library == "torchvision":
            backbone = _torchvision(name, args, download, pretrained)
        else:
            backbone = Backbone(tiny(channels, rank, **args), source.library)
    except Error:
        raise
    except Exception as error:  # a failed download and bad arguments raise many types
        fix = "Check model.name and model.args."
        if download:
            fix = f"{fix[:-1]}, and the connection; or set model.pretrained to a weights file, "
            fix += "or false."
            if isinstance(parsed, TimmRepository):
                fix += f" {hub.download_advice(parsed.repository)}"
        elif folder and not source.preset:
            fix += " For a copy of a preset, name that, with the folder as model.pretrained."
        raise Error(f"Cannot make the model {name}: {hub.first_line(error)}. {fix}") from None
    if folder and source.library != "timm":
        raise Error(f"model.pretrained: {folder} is a folder. For {name}, give a weights file.")
    if file:
        load_weights(backbone.net, file)
        backbone.weights, backbone.repository = file, None
    if rank != 2 and source.library != "gigatrain":
        inflate(backbone.net, backbone.for_images(), channels, name)
    return backbone


def _is_cnn(source: Source) -> bool:
    """Whether a timm model has feature maps for a U-Net, and is not run on patches."""
    import timm

    name = source.name
    if isinstance(parse_model_name(name), TimmRepository):
        name = timm.models.load_model_config_from_hf(timm.models.parse_model_name(name)[1])[1]
    return not (source.preset or name.startswith(TRANSFORMERS))


def _timm(
    source: Source, channels: int, download: bool, folder: Path | None, all_maps: bool
) -> Backbone:
    import timm

    args = _preset_args(source.preset) | source.args if source.preset else source.args
    options: dict[str, Any] = {"features_only": True} if all_maps else {"num_classes": 0}
    if folder:
        # timm would unpickle a file without restriction, so it gets only safetensors as a path.
        file = hub.require_weights(folder)[0]
        is_safe = file.suffix == ".safetensors"
        overlay = {"file": str(file)} if is_safe else {"state_dict": read_state(file)}
        options["pretrained_cfg_overlay"] = overlay | {"custom_load": False, "source": None}
    with recorded_loads() as loads:
        net: Any = timm.create_model(
            source.name, download or bool(folder), in_chans=channels, **args | options
        )
    settings = net.pretrained_cfg
    settings.pop("state_dict", None)
    offline = {}
    if isinstance(parse_model_name(source.name), TimmRepository):
        offline = _offline_settings(source.name, args)
    elif source.folder and not source.preset:
        offline = {"name": source.name, "args": args}
    size = offline.get("args", args).get("img_size") or settings["input_size"]
    size = size if isinstance(size, int) else size[-1]
    if source.preset and source.preset.crop:
        size = source.preset.size
    statistics = tuple(settings["mean"]), tuple(settings["std"])
    backbone = Backbone(net, "timm", statistics, size, offline, source.preset, all_maps=all_maps)
    complete = all(id(parameter) in loads.loaded for parameter in net.parameters())
    # With these arguments, timm takes weights from elsewhere.
    if complete and not args.keys() & {"checkpoint_path", "pretrained_cfg_overlay", "cache_dir"}:
        if folder:
            backbone.weights, backbone.repository = folder, source.repository
        elif download and not settings.keys() & {"hf_hub_filename", "file"}:
            backbone.repository = repository = settings.get("hf_hub_id")
            backbone.weights = hub.cached(repository) if repository else None
    return backbone


def _preset_args(preset: Preset) -> dict[str, Any]:
    import timm

    mean, std = preset.statistics
    # With no classes on either side, timm insists that the weights fit exactly.
    settings = {"mean": mean, "std": std, "num_classes": 0, "first_conv": "patch_embed.proj"}
    args: dict[str, Any] = {"img_size": preset.crop or preset.size, "init_values": 1e-5}
    args |= preset.args
    if "mlp_layer" in args:
        args["mlp_layer"] = getattr(timm.layers, args["mlp_layer"])
    return args | {"pretrained_cfg": settings}


def _offline_settings(name: str, args: dict[str, Any]) -> dict[str, Any]:
    """The timm architecture and arguments that rebuild a hub model without its config.json."""
    import timm

    repository = timm.models.parse_model_name(name)[1]
    settings, architecture, published = timm.models.load_model_config_from_hf(repository)
    return {"name": architecture, "args": timm_args(settings, published, args)}


def _transformers(source: Source, weights: Path | None, is_new: bool) -> Backbone:
    net, config, misfit = from_transformers.make_network(source, weights)
    size, statistics = from_transformers.preprocessing(source, config, is_new and bool(weights))
    offline: dict[str, Any] = {"args": config | {"input_size": size}}
    if not source.preset:
        offline["name"] = source.name
    backbone = Backbone(net, "transformers", statistics, size, offline, source.preset)
    backbone.misfit = misfit
    if weights and not misfit:
        backbone.weights = weights
        backbone.repository = source.repository if weights == source.folder else None
    return backbone


def _torchvision(name: str, args: dict[str, Any], download: bool, pretrained: bool) -> Backbone:
    import torchvision

    net = torchvision.models.get_model(name, weights="DEFAULT" if download else None, **args)
    parts = ((key, part) for key, part in net.named_children() if not key.startswith(HEADS))
    statistics = _torchvision_statistics(name, net, args) if pretrained else IMAGENET
    return Backbone(nn.Sequential(OrderedDict(parts)), "torchvision", statistics)


def _torchvision_statistics(name: str, net: nn.Module, args: dict[str, Any]) -> Statistics:
    import torchvision

    # With `transform_input`, a pretrained network rescales its input to [−1, 1] in `forward`.
    # The backbone runs only the child modules, so the normalisation has to do that instead.
    if args.get("transform_input", hasattr(net, "transform_input")):
        return (0.5,) * 3, (0.5,) * 3
    transform = torchvision.models.get_model_weights(name)["DEFAULT"].transforms()
    return tuple(transform.mean), tuple(transform.std)


@torch.no_grad()
def feature_map(backbone: nn.Module, channels: int, rank: int) -> tuple[int, int] | str:
    """The channels and stride of the backbone's feature map, or the reason why it has none."""
    sizes = [(1, channels, *[128 if rank == 2 else 32] * (rank - 1), side) for side in (128, 256)]
    try:
        short, long = (backbone.eval()(torch.zeros(size)).shape for size in sizes)
    except Exception as error:  # each network checks its input in its own way
        return f"cannot take {channels}-channel images of any size ({hub.first_line(error)})"
    if len(short) != rank + 2 or short[:-1] != long[:-1] or short == long:
        return "gives no feature map"
    return short[1], max(round(128 / (long[-1] - short[-1])), 1)
