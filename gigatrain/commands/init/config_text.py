"""The text of a new config: its keys, and as comments the values that the data would get."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gigatrain.config.keys import keys
from gigatrain.images.intensity import Intensity
from gigatrain.train.study import Study

_SECTIONS = "data", "model", "train", "translation", "memory"
_HEADING = "# Written by `gigatrain init`. Read it, then run `gigatrain check` and `gigatrain fit`."
_ABOUT_COMMENTS = (
    "# The keys in comments show what is chosen for this data. Uncomment one to change it."
)

Chosen = dict[str, dict[str, Any]]  # values by section and name


def chosen_values(study: Study, folder: Path) -> Chosen:
    """The values that the study got from its data, as a config in `folder` would give them."""
    spec, preprocessing, fields = study.spec, study.preprocessing, keys()
    settings, chosen = spec.as_settings(folder), {name: dict[str, Any]() for name in _SECTIONS}
    if (spacing := preprocessing.millimetres) and not (spec.data.mpp or spec.data.spacing):
        is_slide = preprocessing.kind == "slide" and len(set(spacing)) == 1
        settings["data"] |= {"mpp": 1000 * spacing[0]} if is_slide else {"spacing": list(spacing)}
    if preprocessing.rank == 3 and spec.data.intensity == "auto":
        rules = list(map(_as_setting, preprocessing.rules))
        settings["data"]["intensity"] = rules if rules[1:] else rules[0]
    for section in _SECTIONS:
        for name, value in settings[section].items():
            key = f"{section}.{name}"
            is_chosen = value not in (None, fields[key].default) or key == "train.epochs"
            if is_chosen and key not in spec.given:
                if key == "data.augment" and value:
                    value = {kind: strength for kind, strength in value.items() if strength}
                chosen[section][name] = _rounded(value)
    return chosen


def _as_setting(rule: Intensity) -> Any:
    if rule.moments:
        return {"window": rule.limits, "mean": rule.moments[0], "std": rule.moments[1]}
    return rule.limits if rule.kind == "window" else rule.kind


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_rounded, value))
    return float(f"{value:.6g}") if isinstance(value, float) else value


def config_text(settings: Mapping[str, Any], chosen: Chosen) -> str:
    lines = [_HEADING, *([_ABOUT_COMMENTS] if chosen else [])]
    lines.append(f"task: {settings['task']}")
    lines += _lines({"output": settings["output"]} if "output" in settings else {}, "")
    for section in _SECTIONS:
        body = [*_lines(settings.get(section, {}), "  "), *_lines(chosen.get(section, {}), "  # ")]
        lines += [f"{section}:", *body] if body else []
    return "\n".join(lines) + "\n"


def _lines(values: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, value in values.items():
        yield f"{prefix}{key}: {json.dumps(value, ensure_ascii=False)}"
