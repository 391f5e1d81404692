"""Settings as YAML files and `key=value` overrides, with errors in the user's terms."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from gigatrain.config.keys import keys, refusal
from gigatrain.config.model_names import is_local_folder
from gigatrain.config.resolve import with_defaults
from gigatrain.config.schema import Config
from gigatrain.config.values import names_published_folds
from gigatrain.errors import Error
from gigatrain.text import as_path, read_text

_MOST_VALUES = 100_000
_LIST = re.compile(r"\[.*,.*\]")
_MAP = re.compile(r"\{[^{}]+: .*\}")  # unlike a template such as {id:stem}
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
    """Raise if YAML aliases expand to too many values. A few lines can stand for billions."""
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


def read_settings(path: Path) -> dict[str, Any]:
    """The content of a config file, with each section as a mapping."""
    given = _parse(read_text(path).replace("\xa0", " "), str(path))  # text copied from web pages
    if not isinstance(given, dict):
        raise Error(
            f"{path} holds no settings. Start with 'task: classification' and 'data: slides.csv'."
        )
    for section, key in (("data", "table"), ("model", "name")):
        if isinstance(given.get(section), str):
            given[section] = {key: given[section]}
    return given


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Load a config. Its paths are relative to the file, those in `overrides` to the cwd."""
    settings = read_settings(path)
    for override in overrides:
        apply_override(settings, override)
    settings["output"] = settings.get("output") or Path.cwd() / "runs" / path.stem
    return make_config(settings, str(path), path.absolute().parent)


def make_config(settings: dict[str, Any], where: str, folder: Path) -> Config:
    """Check the settings, whose paths count from `folder`. Messages begin with `where`."""
    config = with_defaults(validate(Config, settings, where, folder))
    if refusal(config) and (problem := refusal(config, _stored_config(config.output))):
        raise Error(f"{where}: {problem}")
    return config


def _stored_config(run: Path) -> Config | None:
    """The config that `fit` stored in a run's folder, if there is one."""
    path = run / "config.yaml"
    try:
        return validate(Config, read_settings(path), str(path), run) if path.is_file() else None
    except Error:
        return None


def apply_override(given: dict, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise Error(f"'{override}' is not an override. Write key=value, as in train.epochs=5.")
    key = {"data": "data.table", "model": "model.name"}.get(key, key)
    verbatim = key in _VERBATIM.split() and not (key == "data.image" and _LIST.fullmatch(text))
    verbatim = key.startswith("data.mask.") or (
        verbatim and not (key == "data.mask" and _MAP.fullmatch(text))
    )
    value = text if verbatim and override != "data.mask=null" else _parse(text, override)
    is_path = key in (
        "output",
        "data.table",
        "data.boxes",
        "memory.scratch",
        "model.pretrained",
        "model.start_from",
    )
    is_path |= key == "data.folds" and names_published_folds(text, Path.cwd())
    if is_path and isinstance(value, str) and value.lower() not in ("yes", "no", "on", "off"):
        value = str(as_path(value).absolute())
    elif (
        key in ("model.name", "model.backbone")
        and (".py:" in text or is_local_folder(text, Path.cwd()))
    ) or (key in ("model.pooling", "train.loss", "train.logger") and ".py:" in text):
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
        messages: dict[str, str] = {}  # a union reports each of its choices
        for problem in unknown or sorted(problems, key=lambda p: p["type"] == "bool_type"):
            key, text = _describe(problem)
            messages.setdefault(key, text)
        raise Error(f"{where}: " + "\n  ".join(messages.values())) from None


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


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
