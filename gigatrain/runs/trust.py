"""Which of the Python files that runs name this user has allowed."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from gigatrain.config.schema import Model
from gigatrain.errors import Error


def _trust_mark(model: Model) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    call = json.dumps([model.name, model.model_dump(mode="json")["args"]], sort_keys=True)
    return cache / "gigatrain" / "trusted" / hashlib.sha256(call.encode()).hexdigest()


def trust(model: Model) -> None:
    """Note that this user has chosen to run this factory, so that loading need not ask."""
    with suppress(OSError):  # a read-only home: loading will ask
        _trust_mark(model).parent.mkdir(parents=True, exist_ok=True)
        _trust_mark(model).touch()


def check_trusted(run: Path, model: Model) -> None:
    if model.is_factory and not _trust_mark(model).exists():
        raise Error(
            f"{run} needs to run the Python code {model.name}, which you have not trained with "
            "on this machine. If you trust it, pass --trust-code (trust_code=True in Python)."
        )
