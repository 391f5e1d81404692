"""Records which model code this user has allowed. Loading a run executes the code it names."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from gigatrain.config.model_names import parse_code
from gigatrain.config.schema import Model
from gigatrain.disk_cache import user_cache
from gigatrain.errors import Error
from gigatrain.models.factories import code_digest, code_files, import_roots


def _is_in_file(model: Model) -> bool:
    factory = parse_code(model.name)
    return bool(factory and factory.path)


def _mark(model: Model, *more: object) -> Path:
    call = json.dumps([model.name, model.model_dump(mode="json")["args"], *more], sort_keys=True)
    return user_cache() / "trusted" / hashlib.sha256(call.encode()).hexdigest()


def _marks(model: Model) -> list[Path]:
    """The marker files for this model's code. If any one exists, the code is trusted."""
    if _is_in_file(model):  # the name holds the file's whole path
        return [_mark(model)]
    roots = import_roots(model.name)
    marks = [_mark(model, list(map(str, roots)))]
    if code_files(model.name):  # so that a project can move
        marks.append(_mark(model, code_digest(model.name)))
    # A name alone says nothing of a module that happens to be in the current folder.
    return marks if Path.cwd().resolve() in roots else [*marks, _mark(model)]


def trust(model: Model) -> None:
    """Note that this user has chosen to run this factory, so that loading need not ask."""
    with suppress(OSError):  # a read-only home: loading will ask
        for mark in _marks(model):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def check_trusted(run: Path, model: Model) -> None:
    if model.is_factory and not any(mark.exists() for mark in _marks(model)):
        files = [] if _is_in_file(model) else code_files(model.name)
        where = f" from {files[0]}" if files else ""
        raise Error(
            f"{run} needs to run the Python code {model.name}{where}, which you have not trained "
            "with on this machine. If you trust it, pass --trust-code (trust_code=True in Python)."
        )
