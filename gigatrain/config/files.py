"""Settings as YAML files and `key=value` overrides, with errors in the user's terms."""

import difflib
import os
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from gigatrain.config.model_names import is_local_folder
from gigatrain.config.schema import Config, Model
from gigatrain.config.values import Section
from gigatrain.errors import Error
from gigatrain.text import as_path, read_text

_MOST_VALUES = 100_000
_LIST = re.compile(r"\[.*,.*\]")
# Overrides of these are text, however they look.
_VERBATIM = (
    "output data.table data.image data.mask data.target data.foreground data.patient_pattern"
    " data.features"
)


class _Loader(yaml.SafeLoader):
    """Reads scalars as people mean them: `1e-4` is a number, `no` and `0012` are text."""

    yaml_implicit_resolvers: Any = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and (key.value in seen or seen.add(key.value)):  # type: ignore[func-returns-value]
                problem = f"the key '{key.value}' is there twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for something else."""

    yaml_implicit_resolvers: Any = {}


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def _check_size(root: yaml.Node | None, where: str) -> None:
    """Aliases of aliases can make a few lines stand for billions of values."""
    pending = [root]
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        if isinstance(node := pending.pop(), yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            pending += [part for pair in node.value for part in pair]
        if len(pending) > _MOST_VALUES:
            break
    raise Error(f"{where} stands for more than {_MOST_VALUES} values. Use fewer YAML aliases.")


def _parse(text: str, where: str) -> Any:
    try:
        _check_size(yaml.compose(text, _Loader), where)
        return yaml.load(text, _Loader)
    except RecursionError:
        raise Error(f"{where} is nested too deeply. Is it a config?") from None
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        line = f", line {mark.line + 1}" if mark else ""
        raise Error(
            f"{where}{line}: {problem}. Indent with spaces, give each key once, and put text "
            "with special characters in 'single quotes'."
        ) from None


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Paths in the file are relative to it, and paths in `overrides` to the current folder."""
    given = _parse(read_text(path).replace("\xa0", " "), str(path))  # text copied from web pages
    if not isinstance(given, dict):
        raise Error(
            f"{path} holds no settings. Start with 'task: classification' and 'data: slides.csv'."
        )
    for section, key in (("data", "table"), ("model", "name")):
        if isinstance(given.get(section), str):
            given[section] = {key: given[section]}
    for override in overrides:
        apply_override(given, override)
    given["output"] = given.get("output") or Path.cwd() / "runs" / path.stem
    return validate(Config, given, str(path), path.absolute().parent)


def apply_override(given: dict, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise Error(f"'{override}' is not an override. Write key=value, as in train.epochs=5.")
    key = {"data": "data.table", "model": "model.name"}.get(key, key)
    verbatim = key in _VERBATIM.split() and not (key == "data.image" and _LIST.fullmatch(text))
    value = text if verbatim else _parse(text, override)
    is_path = key in (
        "output",
        "data.table",
        "memory.scratch",
        "model.pretrained",
        "model.start_from",
    )
    if is_path and isinstance(value, str) and value.lower() not in ("yes", "no", "on", "off"):
        value = str(as_path(value).absolute())
    elif (
        key in ("model.name", "model.backbone")
        and (".py:" in text or is_local_folder(text, Path.cwd()))
    ) or (key in ("train.loss", "train.logger") and ".py:" in text):
        value = str(as_path(text).absolute())
    *sections, last = key.split(".")
    for section in sections:
        if given.get(section) in (None, True):  # as in `augment: true`
            given[section] = {}
        if not isinstance(given := given[section], dict):
            raise Error(f"'{override}': {section} has no keys under it.")
    given[last] = value


def validate(schema: Any, given: Any, where: str, folder: Path) -> Any:
    """An instance of `schema`, with paths taken from `folder`, or an error for the user."""
    try:
        return schema.model_validate(given, context=folder)
    except pydantic.ValidationError as error:
        problems = error.errors()
        unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        found: dict[str, str] = {}  # a union reports each of its choices
        for problem in unknown or sorted(problems, key=lambda p: p["type"] == "bool_type"):
            key, text = _describe(problem)
            found.setdefault(key, text)
        raise Error(f"{where}: " + "\n  ".join(found.values())) from None


def keys(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its field."""
    found = {}
    for name, field in section.model_fields.items():
        found[prefix + name] = field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                found |= keys(kind, f"{prefix}{name}.")
    return found


def _describe(problem: Any) -> tuple[str, str]:
    # A union names the section that it tried.
    path = (str(part) for part in problem["loc"] if "Augment" not in str(part))
    known, key = keys(), ".".join(path)
    if problem["type"] == "extra_forbidden":
        name = str(problem["loc"][-1]).lower()

        def likeness(other: str) -> float:
            pairs = (name, other.rpartition(".")[2]), (key, other)
            first, second = (difflib.SequenceMatcher(None, a, b).ratio() for a, b in pairs)
            return 2 * first + second

        return key, f"unknown key '{key}'. Did you mean '{max(known, key=likeness)}'?"
    key = max((other for other in known if f"{key}.".startswith(f"{other}.")), key=len, default=key)
    if problem["type"] == "missing":
        return key, f"'{key}' is missing. Add it."
    reason = (
        problem["msg"]
        .removeprefix("Value error, ")
        .replace("Input should", "It should")
        .rstrip(".")
    )
    if not key:
        return key, f"{reason}."
    value = "" if isinstance(problem["input"], dict) else f" cannot be {problem['input']!r}"
    return key, f"'{key}'{value}: {reason}."


def dump_config(config: Config, folder: Path) -> str:
    settings = portable_settings(config, folder)
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def portable_settings(config: Config, folder: Path) -> dict[str, Any]:
    """For a file in `folder`: all defaults filled in, and paths relative to it."""

    def portable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: portable(item) for key, item in value.items()}
        if isinstance(value, Path):
            return relative(value, folder)
        return list(value) if isinstance(value, tuple) else value

    settings = portable(config.model_dump())
    settings["model"] |= portable_names(config.model, folder)
    for key in ("loss", "logger"):
        source, _, function = (settings["train"][key] or "").rpartition(":")
        if source.endswith(".py"):
            settings["train"][key] = f"{relative(Path(source), folder)}:{function}"
    return settings


def relative(path: Path, folder: Path) -> str:
    return os.path.relpath(path, folder)


def portable_names(model: Model, folder: Path) -> dict[str, str | None]:
    """`model.name` and `model.backbone`, with any path in them relative to `folder`."""
    name = model.name
    source, _, function = name.rpartition(":")
    if source.endswith(".py"):
        name = f"{relative(Path(source), folder)}:{function}"
    elif Path(name).is_absolute():
        name = relative(Path(name), folder)
        name = name if name.startswith(".") else f"./{name}"
    return {"name": name, "backbone": name if model.backbone else None}
