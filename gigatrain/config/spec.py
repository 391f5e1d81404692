"""A run's settings with every default decided. Training, estimates and stored runs read these."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from gigatrain.config.conditions import DataSummary
from gigatrain.config.keys import keys, why_idle
from gigatrain.config.model_names import portable_name
from gigatrain.config.schema import Augment, Config, Data, Train, Translation
from gigatrain.text import relative

_NAMES = (
    ("model", "name"),
    ("model", "backbone"),
    ("model", "pooling"),
    ("train", "loss"),
    ("train", "logger"),
)


class DataSpec(Data):
    crop: tuple[int, ...] | None = None
    crops: int
    crop_foreground: float
    augment: Augment | Literal[False]  # with every setting, if it is on


class TrainSpec(Train):
    lr: float
    weight_decay: float
    batch_size: int
    deep_supervision: bool
    # These two are no keys.
    beta1: float  # of AdamW and Muon
    patch_encoder_share: float  # of `lr`, for the weights of a pretrained patch encoder


class TranslationSpec(Translation):
    adversarial: float


class RunSpec(Config):
    """A config with every default resolved. A value of None means that its feature is off."""

    data: DataSpec
    train: TrainSpec
    translation: TranslationSpec
    summary: DataSummary = Field(exclude=True)
    # The mean and the standard deviation of the input, in place of the network's own.
    input_statistics: tuple[float, float] | None = Field(None, exclude=True)

    def values(self) -> dict[str, Any]:
        """Every value by its dotted key, as in JSON. Paths count from the table's folder."""
        return flattened(portable_settings(self, self.data.table.parent))

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with some of its `values` replaced."""
        sections: dict[str, Any] = {}
        for key, value in sorted(values.items()):
            section, name, *inner = key.split(".")
            fields = sections.setdefault(section, dict(getattr(self, section)))
            if inner:  # a setting of data.augment
                fields[name] = dict(fields[name]) | {inner[0]: value}
            else:
                fields[name] = (fields[name] or {}) if key == "data.augment" and value else value
        update = {
            name: type(getattr(self, name)).model_validate(fields, context=self.data.table.parent)
            for name, fields in sections.items()
        }
        return self.model_copy(update=update).with_literal_table(self.data.literal)

    def as_settings(self, folder: Path) -> dict[str, Any]:
        """The content of a config in `folder` that gives this spec."""
        settings = portable_settings(self, folder)
        del settings["train"]["beta1"], settings["train"]["patch_encoder_share"]
        settings["data"]["crop"] = settings["data"]["crop"] or False  # a blank would be chosen anew
        for key, field in keys().items():
            section, _, name = key.partition(".")
            is_idle = why_idle(key, self, self.summary) or why_idle(section, self)
            keeps = not is_idle or (
                key in self.given and (is_idle.was_warning or not is_idle.is_error)
            )
            if name and name in settings[section] and not keeps:
                settings[section][name] = False if key == "data.augment" else field.default
        return settings


def portable_settings(config: Config, folder: Path) -> dict[str, Any]:
    """Every key of the config, with paths that count from `folder`."""

    def portable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: portable(item) for key, item in value.items()}
        if isinstance(value, Path):
            return relative(value, folder)
        return list(value) if isinstance(value, tuple) else value

    settings = portable(config.model_dump())
    for section, key in _NAMES:
        if name := settings[section][key]:
            settings[section][key] = portable_name(name, folder)
    return settings


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings by their dotted keys. `data.augment` says whether it is on."""
    values: dict[str, Any] = {}
    for section, content in settings.items():
        pairs = content.items() if isinstance(content, dict) else [("", content)]
        values |= {f"{section}.{name}".rstrip("."): value for name, value in pairs}
    return json.loads(json.dumps(with_augment_keys(values)))


def with_augment_keys(values: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(augment := values["data.augment"], dict):
        return values
    return values | {"data.augment": True} | {f"data.augment.{k}": v for k, v in augment.items()}
