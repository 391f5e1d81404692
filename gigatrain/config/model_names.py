"""Parsing of `model.name`, and of the factories in `train.loss` and `train.logger`."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gigatrain.config.presets import PRESETS, Preset, find_preset, repository_of
from gigatrain.text import as_path

POOLING = "pooling"  # the model for feature files, which has no backbone
NNUNET = "nnunet"  # the network that nnU-Net's plans describe
BUILT_IN = "tiny", "unet", "generator", POOLING, NNUNET
# How the names of timm's transformers begin. In segmentation, they run on patches.
TRANSFORMERS = "vit_", "deit", "beit", "eva", "flexivit", "swin"
WEIGHTED, TRANSFORMER = ("attention", "mean", "max"), "transformer"  # values of `model.pooling`


@dataclass(frozen=True)
class BuiltIn:
    """One of the networks in `BUILT_IN`."""

    name: str


@dataclass(frozen=True)
class Factory:
    """The user's code: `file.py:function` or `package.module:function`."""

    module: str  # the text before the last colon
    function: str

    @property
    def path(self) -> Path | None:
        """The Python file, or None for an importable module."""
        return Path(self.module) if self.module.endswith(".py") else None


@dataclass(frozen=True)
class PresetName:
    """A preset, named by its short name or by its repository."""

    preset: Preset
    repository: str  # `owner/name`, with any `@revision`


@dataclass(frozen=True)
class TimmRepository:
    """A timm model on the Hugging Face hub: `hf-hub:owner/name`."""

    repository: str


@dataclass(frozen=True)
class HubRepository:
    """A timm or transformers model on the hub: `owner/name`. Its config.json tells which."""

    repository: str


@dataclass(frozen=True)
class LocalFolder:
    """A folder that timm or transformers saved."""

    path: Path


@dataclass(frozen=True)
class Architecture:
    """A timm or torchvision model. In a stored run, it may also be a transformers model type."""

    name: str


ModelName = (
    BuiltIn | Factory | PresetName | TimmRepository | HubRepository | LocalFolder | Architecture
)


@cache
def parse_model_name(name: str) -> ModelName:
    """The kind of model that a name refers to, from its text alone.

    A relative folder such as `models/vit` looks like a repository, so apply `absolute_name` first.
    """
    repository = repository_of(name)
    has_hub_prefix = repository != name
    if not has_hub_prefix and (factory := parse_code(name)):
        return factory
    if name in BUILT_IN:
        return BuiltIn(name)
    if preset := find_preset(name):
        return PresetName(preset, repository if "/" in name else preset.repository)
    if has_hub_prefix:
        return TimmRepository(repository)
    if name.startswith(("/", ".", "~")):
        return LocalFolder(as_path(name))
    return HubRepository(name) if "/" in name else Architecture(name)


def parse_code(text: str) -> Factory | None:
    """The factory that `text` names, or None for a plain name, such as a built-in loss."""
    module, colon, function = text.rpartition(":")
    return Factory(module, function) if colon else None


def is_local_folder(name: str, base: Path) -> bool:
    """Whether a model's name refers to a folder. Relative paths start at `base`."""
    if ":" in name or name in BUILT_IN:
        return False
    if isinstance(parse_model_name(name), LocalFolder):
        return True
    if not (base / as_path(name) / "config.json").is_file():
        return False
    if "/" in name:
        return True
    # A folder that happens to be called resnet18 does not change what that name means.
    import timm
    import torchvision

    published = timm.is_model(name) or name in torchvision.models.list_models()
    return not published and name.lower() not in PRESETS


def absolute_name(name: str, base: Path) -> str:
    """The name with its file or folder, if it has one, made absolute from `base`."""

    def absolute(path: Path) -> str:
        return os.path.normpath(base / as_path(str(path)))

    factory = parse_code(name)
    if factory and factory.path and not factory.path.is_absolute():
        return f"{absolute(factory.path)}:{factory.function}"
    return absolute(Path(name)) if is_local_folder(name, base) else name


def portable_name(name: str, folder: Path) -> str:
    """The name with its file or folder, if it has one, made relative to `folder`."""
    factory = parse_code(name)
    if factory and factory.path:
        return f"{os.path.relpath(factory.path, folder)}:{factory.function}"
    if not Path(name).is_absolute():
        return name
    relative = os.path.relpath(name, folder)
    return relative if relative.startswith(".") else f"./{relative}"
