"""The user's own network, from `file.py:factory` or `package.module:factory`."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from gigatrain.errors import Error


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.append(str(Path.cwd()))  # a console script does not look there by itself
        return importlib.import_module(source)
    path = Path(source)
    if not path.is_file():
        raise Error(f"model.name: {path} does not exist. Check the path.")
    sys.path.append(str(path.parent))  # for the files beside it
    spec: Any = importlib.util.spec_from_file_location(f"gigatrain_user_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def describe_failure(error: BaseException) -> str:
    """An exception from the user's code in one line, with the last place outside libraries."""
    own = str(Path(__file__).parents[1])
    frames = [
        f" at {frame.filename}, line {frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if "-packages" not in frame.filename
        and not frame.filename.startswith(("<", own, sys.prefix, sys.base_prefix))
    ]
    return f"{type(error).__name__}{frames[-1] if frames else ''}: {error}"


def call_factory(name: str, args: dict[str, Any], **offered: int) -> nn.Module:
    """Call it with `args`, and with those of `offered` that it names."""
    source, _, function = name.rpartition(":")
    try:
        factory = getattr(_import(source), function, None)
        if not callable(factory):
            raise Error(
                f"model.name: {source} has no function or class '{function}'. Check the name."
            )
        named = inspect.signature(factory).parameters
        module = factory(**{key: value for key, value in offered.items() if key in named} | args)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{name} failed with {describe_failure(error)}. Mend it, or model.args."
        ) from None
    if not isinstance(module, nn.Module):
        raise Error(f"{name} returned a {type(module).__name__}. It must return an nn.Module.")
    return module
