"""The dotted keys of the schema: which there are, which are set, and which do nothing."""

import typing
from collections.abc import Iterator
from functools import cache
from operator import attrgetter

from pydantic.fields import FieldInfo

from gigatrain.config.conditions import DataSummary, Idle
from gigatrain.config.model_names import POOLING
from gigatrain.config.schema import Config
from gigatrain.config.values import Section


@cache
def keys(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Every dotted key, with its field."""
    fields = {}
    for name, field in section.model_fields.items():
        fields[prefix + name] = field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                fields |= keys(kind, f"{prefix}{name}.")
    return fields


def given_keys(section: Section, prefix: str = "") -> set[str]:
    """The keys that the user wrote, whatever their values."""
    given = set()
    for name in section.model_fields_set:
        given.add(prefix + name)
        if isinstance(value := getattr(section, name), Section):
            given |= given_keys(value, f"{prefix}{name}.")
    return given


def why_idle(key: str, config: Config, summary: DataSummary | None = None) -> Idle | None:
    """The first circumstance in which the key does nothing. Those that are errors come first."""
    conditions = (part for part in keys()[key].metadata if isinstance(part, Idle))
    holding = [condition for condition in conditions if condition.holds(config, summary)]
    return max(holding, key=lambda condition: condition.is_error, default=None)


def idle_keys(config: Config, summary: DataSummary | None = None) -> Iterator[tuple[str, Idle]]:
    """Yield each key that is set and does nothing, with the reason.

    A key at its default counts as not set, since a run's own config.yaml lists every key.
    """
    for key, field in keys().items():
        if condition := why_idle(key, config, summary):
            value = attrgetter(key)(config)
            default = field.default
            if isinstance(value, Section) and isinstance(default, Section):
                value, default = dict(value), dict(default)
            # Augmentation is off where it is idle, unless it is asked for.
            if value if key == "data.augment" else value not in (None, default):
                yield key, condition


def refusal(config: Config, stored: Config | None = None) -> str | None:
    """Why the keys do not go together, if they do not.

    A key that is idle in `stored` too may keep its value: that run began before it was refused.
    """
    for key, condition in idle_keys(config):
        value = attrgetter(key)(config)
        is_stored = stored and attrgetter(key)(stored) == value and why_idle(key, stored)
        if condition.is_error and value and not (condition.was_warning and is_stored):
            return f"{key} would do nothing {condition.where.format(config)}. Leave it out."
    data, model = config.data, config.model
    if model.pretrained is True and not model.is_published:
        return f"{model.name} has no published weights. Set model.pretrained to a file, or false."
    if model.name == POOLING and not data.features:
        return f"The model {POOLING} takes feature files. Set data.features."
    if data.patches and data.crop:
        return "Give either data.patches or data.crop, not both."
    if data.patches and model.is_whole_network and not data.features:
        return "data.patches is for a backbone. Give the factory as model.backbone."
    if (data.bag or data.covariates) and model.is_whole_network:
        return (
            "data.bag and data.covariates need the built-in pooling. Give a factory for the "
            "backbone alone, as model.backbone."
        )
    return None


def warnings(config: Config, summary: DataSummary) -> Iterator[str]:
    """Yield a sentence for each key that is set and does nothing."""
    for key, condition in idle_keys(config, summary):
        yield f"{key} does nothing {condition.where.format(config)}. Leave it out."
