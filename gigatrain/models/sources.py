"""Resolving a model's name to a library, an architecture and the location of its weights."""

import difflib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gigatrain.config.model_names import (
    BuiltIn,
    HubRepository,
    LocalFolder,
    PresetName,
    TimmRepository,
    parse_model_name,
)
from gigatrain.config.presets import PRESETS, Preset
from gigatrain.errors import Error
from gigatrain.models import hub

# The keys of timm's `pretrained_cfg` that are needed to build the network and load its weights.
_TIMM_SETTINGS = "hf_hub_id input_size fixed_input_size mean std first_conv classifier num_classes"


@dataclass(frozen=True)
class Source:
    library: str  # gigatrain, timm, torchvision or transformers
    name: str  # the model's name in that library
    args: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None  # holds config.json, the weights, or both
    repository: str | None = None  # the hub repository, if `folder` is in the hub's cache
    preset: Preset | None = None


def find_source(
    name: str, args: dict[str, Any], download: bool, folder: Path | None, library: str | None
) -> Source:
    """The source of a backbone. It may download a config, and with `download` the weights too.

    `folder` is a local copy of the model. `library` is given for a stored run, whose name and
    `args` describe the whole architecture.
    """
    match parse_model_name(name):
        case PresetName(preset, repository):
            source = Source(preset.library, preset.architecture, args, folder, preset=preset)
            if download and not folder:
                return replace(source, folder=hub.download(repository, True), repository=repository)
            return source
        case _ if library:
            return Source(library, name, args, folder)
        case LocalFolder(path):
            return _from_folder(path, args)
        case HubRepository() | TimmRepository() if folder and (folder / "config.json").is_file():
            return _from_folder(folder, args)
        case HubRepository(repository):
            source = _from_folder(hub.download(repository, download and not folder), args)
            return replace(source, folder=folder) if folder else replace(source, repository=name)
        case TimmRepository():
            return Source("timm", name, args, folder)
        case BuiltIn():
            return Source("gigatrain", name, args, folder)
        case _:
            return Source(_library(name), name, args, folder)


def _library(name: str) -> str:
    import timm
    import torchvision

    if timm.is_model(name):
        return "timm"
    torchvision_names = torchvision.models.list_models(torchvision.models)
    if name in torchvision_names:
        return "torchvision"
    names = ["tiny", *PRESETS, *timm.list_models(), *torchvision_names]
    near = difflib.get_close_matches(name.lower(), names, 1, 0)
    raise Error(
        f"model.name: neither timm nor torchvision has '{name}'. Did you mean '{near[0]}'? "
        "For a network of your own, write file.py:factory."
    )


def _from_folder(folder: Path, args: dict[str, Any]) -> Source:
    path = folder / "config.json"
    if not path.is_file():
        fact = "has no config.json" if folder.is_dir() else "is not a folder"
        raise Error(
            f"model.name: {folder} {fact}. Give a folder that timm or transformers saved. For "
            "weights alone, name the architecture, and set model.pretrained to the file."
        )
    config = hub.read_settings(path)
    if "architecture" in config:
        settings = config.get("pretrained_cfg", config) | {
            key: config[key] for key in ("num_classes",) if key in config
        }
        create_args = timm_args(settings, config.get("model_args", {}), args)
        return Source("timm", config["architecture"], create_args, folder)
    if "model_type" in config:
        return Source("transformers", config["model_type"], args, folder)
    raise Error(
        f"{path} is neither timm's nor transformers'. Build the network in a file of your own, "
        "and set model.backbone to file.py:factory."
    )


def timm_args(
    settings: dict[str, Any], published: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of timm's `create_model` that replace a model's config.json."""
    kept = {key: settings[key] for key in _TIMM_SETTINGS.split() if key in settings}
    published = {key: value for key, value in published.items() if key != "in_chans"}
    return published | overrides | {"pretrained_cfg": kept}
