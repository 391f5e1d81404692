"""Records which model code this user has allowed. Loading a run executes the code it names."""

import hashlib
import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from gigatrain.config.model_names import NNUNET, parse_code
from gigatrain.config.schema import Model
from gigatrain.disk_cache import user_cache
from gigatrain.errors import Error
from gigatrain.models.factories import code_digest, code_files, import_roots
from gigatrain.models.nnunet import unknown_code


def _is_in_file(name: str) -> bool:
    factory = parse_code(name)
    return bool(factory and factory.path)


def _mark(model: Model, *more: object, key: str = "name") -> Path:
    args = model.model_dump(mode="json")["args"] if key == "name" else {}
    call = json.dumps([model.factories[key], args, *more], sort_keys=True)
    return user_cache() / "trusted" / hashlib.sha256(call.encode()).hexdigest()


def _marks(model: Model, key: str) -> list[Path]:
    """The marker files for one of the model's factories. If any one exists, it is trusted."""
    name, mark = model.factories[key], partial(_mark, model, key=key)
    if _is_in_file(name):  # the name holds the file's whole path
        return [mark()]
    roots = import_roots(name)
    marks = [mark(list(map(str, roots)))]
    if code_files(name):  # so that a project can move
        marks.append(mark(code_digest(name)))
    # A name alone says nothing of a module that happens to be in the current folder.
    return marks if Path.cwd().resolve() in roots else [*marks, mark()]


def trust(model: Model) -> None:
    """Note that this user has chosen to run the model's factories, so that loading need not ask."""
    with suppress(OSError):  # a read-only home: loading will ask
        for mark in (mark for key in model.factories for mark in _marks(model, key)):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def check_trusted(run: Path, model: Model) -> None:
    if model.name == NNUNET and (names := unknown_code(model.args)):
        raise Error(
            f"{run} needs to import {', '.join(names)}, which is not one of nnU-Net's usual "
            "classes. If you trust it, pass --trust-code (trust_code=True in Python)."
        )
    for key, name in model.factories.items():
        if not any(mark.exists() for mark in _marks(model, key)):
            files = [] if _is_in_file(name) else code_files(name)
            where = f" from {files[0]}" if files else ""
            raise Error(
                f"{run} needs to run the Python code {name}{where}, which you have not trained "
                "with on this machine. If you trust it, pass --trust-code (trust_code=True in "
                "Python)."
            )
