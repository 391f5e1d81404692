"""Write the manual's generated pages: the commands, the config keys and the Python names."""

import inspect
import re
import textwrap
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from typer.models import ArgumentInfo

import gigatrain
from gigatrain.cli.commands import app
from gigatrain.config.keys import keys
from gigatrain.infer.trained import Trained
from gigatrain.tasks.prediction import Prediction

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTE = "<!-- Written by scripts/reference.py from {}. Do not edit it. -->"

COMMANDS = """\
`gigatrain COMMAND --help` prints the same text, and `gigatrain --version` the version.
`KEY=VALUE` overrides a key of the [config](config.md). `python -m gigatrain` works too.

| Environment variable | Effect |
|---|---|
| `GIGATRAIN_CACHE`, `GIGATRAIN_CACHE_SIZE` | the folder and size of [the cache](formats.md#the-cache) |
| `GIGATRAIN_TRACEBACK=1` | shows a traceback with each error |
| `CUDA_VISIBLE_DEVICES` | chooses the GPUs; if it is empty, the CPU is used |
"""  # noqa: E501

CONFIG = """\
A config is a YAML file. Only `task` and `data.table` are required.

```yaml
task: classification
data: slides.csv      # short for data: {table: slides.csv}
model: resnet18       # short for model: {name: resnet18}
```

Every command that takes a config also takes overrides, such as `train.epochs=5`. An unknown or
repeated key is an error. Sizes are bytes or text: `512MiB` is binary and `24GB` decimal. `1e-4` is
a number, and `no` and `0012` stay text where text is expected.

| A path in | Is relative to |
|---|---|
| a config, such as `data.table` | the config's folder |
| an override | the current folder |
| a cell of the table | the table's folder |
| a template such as `"images/{id}.tiff"`, in a config or an override | the table's folder |

The *pooled* tasks give one result for each image or bag of images. They are `classification`,
`regression`, `survival` and `mixed`.
"""

PYTHON = """\
These names are the public Python interface. For an introduction, see the tutorial on
[your own training loop](../tutorials/own_loop.md).
"""

_SECTIONS = "data", "model", "train", "translation", "memory"
_KINDS = {"integer": "a whole number", "number": "a number", "array": "a list", "object": "a map"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def commands_page() -> list[str]:
    blocks = ["# Commands", NOTE.format("gigatrain/cli/commands.py"), COMMANDS]
    for command in app.registered_commands:
        function = command.callback
        name, usage, rows = function.__name__.replace("_", "-"), [], []
        for parameter in inspect.signature(function).parameters.values():
            kind, info = typing.get_args(parameter.annotation)
            is_required = parameter.default is parameter.empty
            if isinstance(info, ArgumentInfo):
                usage.append(info.metavar)
            else:
                flag = _flag(parameter.name, kind, info)
                usage += [flag] * is_required
                has_default = not is_required and parameter.default
                default = f" Default: `{parameter.default}`." if has_default else ""
                choices = " One of {}.".format(", ".join(_choices(kind))) * bool(_choices(kind))
                rows.append(f"| `{flag}` | {info.help}{choices}{default} |")
        blocks += [f"## `{name}`", inspect.getdoc(function)]
        blocks.append(f"Usage: `{' '.join(['gigatrain', name, *usage])}`")
        examples = textwrap.dedent(command.epilog.partition("Examples:\n")[2])
        blocks.append(f"```sh\n{examples}\n```")
        blocks += ["\n".join(["| Option | Meaning |", "|---|---|", *rows])] * bool(rows)
    return blocks


def _flag(name: str, kind: Any, info: Any) -> str:
    """An option as it is typed. Within `Annotated`, typer holds an explicit flag as `default`."""
    flag = info.default if isinstance(info.default, str) else f"--{name.replace('_', '-')}"
    return flag if bool in (kind, *typing.get_args(kind)) else f"{flag} {name.upper()}"


def _choices(kind: Any) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return [f"`{choice}`" for choice in typing.get_args(kind)]
    return [choice for part in typing.get_args(kind) for choice in _choices(part)]


def config_page() -> list[str]:
    entries: dict[str, list[str]] = {section: [] for section in ("", *_SECTIONS)}
    for key, field in keys().items():
        if key in _SECTIONS:
            continue
        schema = TypeAdapter(typing.Annotated[field.annotation, field]).json_schema()
        *others, last = dict.fromkeys(_values(schema))
        facts = f"{', '.join(others)} or {last}" if others else last
        is_chosen = "By default" in field.description
        if not (field.is_required() or field.default in (None, {}, "") or is_chosen):
            facts += f". Default: `{str(field.default).lower()}`"
        entries[key.rpartition(".")[0].partition(".")[0]].append(
            f"**`{key}`** ({facts})<br>\n{field.description}"
        )
    blocks = ["# Configuration", NOTE.format("gigatrain/config/schema.py"), CONFIG]
    for section, described in entries.items():
        blocks += [f"## `{section}`" if section else "## The task and the run", *described]
    return blocks


def _values(schema: dict[str, Any]) -> list[str]:
    """The values that a JSON schema allows, as phrases."""
    if "anyOf" in schema:
        return [phrase for part in schema["anyOf"] for phrase in _values(part)]
    if "enum" in schema or "const" in schema:
        return [f"`{str(value).lower()}`" for value in schema.get("enum") or [schema["const"]]]
    kind = schema.get("type", "object")
    if kind == "string":
        return ["a path" if schema.get("format") == "path" else "text"]
    if kind == "boolean":
        return ["`true`", "`false`"]
    bounds = [f"{word} {schema[key]}" for key, word in _BOUNDS.items() if key in schema]
    phrase = _KINDS.get(kind)
    return [f"{phrase} {' and '.join(bounds)}".strip()] if phrase else []


def python_page() -> list[str]:
    blocks = ["# Python", NOTE.format("the docstrings"), PYTHON]
    names = sorted(gigatrain.__all__, key=lambda name: (name[0].isupper(), "Error" in name))
    for name in names:
        blocks += _described(f"gigatrain.{name}", getattr(gigatrain, name), "##")
        if name == "Image":
            for member in ("normalized", "flip", "rot90", "crop", "foreground"):
                blocks += _described(f"image.{member}", getattr(gigatrain.Image, member), "###")
        if name == "load":
            blocks += _described("Trained", Trained, "###")
            blocks += _described("Trained.predict", Trained.predict, "###")
            blocks += _described("Prediction", Prediction, "###")
    return blocks


def _described(name: str, thing: Any, heading: str) -> list[str]:
    blocks = [f"{heading} `{name}`"]
    if inspect.isfunction(thing) or thing is gigatrain.Patchwise:
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(thing).parameters.values()
            if parameter.name != "self"
        ]
        blocks.append(f"`{name}{inspect.Signature(parameters)}`")
    for paragraph in inspect.getdoc(thing).split("\n\n"):
        if paragraph.startswith("    "):
            blocks.append(f"```python\n{textwrap.dedent(paragraph)}\n```")
        elif paragraph.startswith(("Args:", "Attributes:")):
            items = re.sub(r"\n {8}", " ", paragraph).partition("\n")[2]
            blocks.append(re.sub(r"(?m)^ {4}([\w, ]+):", r"- `\1`:", items))
        else:
            blocks.append(paragraph)
    return blocks


PAGES: dict[str, Callable[[], list[str]]] = {
    "commands.md": commands_page,
    "config.md": config_page,
    "python.md": python_page,
}


def text_of(page: str) -> str:
    return "\n\n".join(block.strip() for block in PAGES[page]()) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (FOLDER / page).write_text(text_of(page))
