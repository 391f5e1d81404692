"""Importing, calling and hashing the user's code: `file.py:factory` or `package.module:factory`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from gigatrain.config.model_names import Factory, parse_code
from gigatrain.errors import Error


def _import(factory: Factory) -> ModuleType:
    if (path := factory.path) is None:
        sys.path.append(str(Path.cwd()))  # a console script does not look there by itself
        return importlib.import_module(factory.module)
    if not path.is_file():
        raise Error(f"{path} does not exist. Check its path in the config.")
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    spec: Any = importlib.util.spec_from_file_location(f"gigatrain_user_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_roots(name: str) -> list[Path]:
    """The folders that a factory's module would be imported from. Nothing is imported."""
    if (factory := parse_code(name)) is None:
        return []
    if factory.path:
        return [factory.path.parent.resolve()]
    sys.path.append(str(Path.cwd()))
    try:
        spec = importlib.util.find_spec(factory.module.partition(".")[0])
        places = spec.submodule_search_locations if spec else None
        if places is None:
            places = [spec.origin] if spec and spec.has_location and spec.origin else []
        return list(dict.fromkeys(Path(place).parent.resolve() for place in places))
    except (ImportError, ValueError):  # the real import will report the problem
        return []
    finally:
        sys.path.pop()


def _module_files(root: Path, module: str) -> Iterator[Path]:
    """A module's file, and those of its parent packages."""
    for part in filter(None, module.split(".")):
        root = root / part
        yield from filter(Path.is_file, (root / "__init__.py", root.with_name(f"{part}.py")))


@lru_cache(maxsize=256)
def _imports(code: bytes) -> tuple[ast.Import | ast.ImportFrom, ...]:
    """The import statements in `code`. Parsing is slow, so they are cached by the file's text."""
    nodes = ast.walk(ast.parse(code))
    return tuple(node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))


def _imported_files(file: Path, roots: list[Path]) -> Iterator[Path]:
    with suppress(OSError, SyntaxError, ValueError):
        for node in _imports(file.read_bytes()):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            for root in file.parents[level - 1 : level] if level else roots:
                for alias in node.names:
                    yield from _module_files(root, f"{package}.{alias.name}")


def code_files(name: str) -> list[Path]:
    """A factory's file and, unless it is installed, all local files that it imports."""
    if (factory := parse_code(name)) is None:
        return []
    roots = import_roots(name)
    if factory.path:
        files = [factory.path.absolute()] if factory.path.is_file() else []
    else:
        files = [file for root in roots for file in _module_files(root, factory.module)]
    local_roots = [root for root in roots if not root.name.endswith("-packages")]
    for file in files if local_roots else ():  # also visits the files that are appended
        files += [f for f in dict.fromkeys(_imported_files(file, local_roots)) if f not in files]
    return files


def code_digest(name: str) -> str:
    """A hash of the contents of `code_files`, which does not depend on their paths."""
    parts = [hashlib.sha256(file.read_bytes()).digest() for file in code_files(name)]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def describe_failure(error: BaseException) -> str:
    """A one-line description of an exception, with the innermost line of the user's code."""
    package = str(Path(__file__).parents[1])
    frames = [
        f" at {frame.filename}, line {frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if "-packages" not in frame.filename
        and not frame.filename.startswith(("<", package, sys.prefix, sys.base_prefix))
    ]
    return f"{type(error).__name__}{frames[-1] if frames else ''}: {error}"


def call_code(name: str, args: dict[str, Any], args_key: str, **offered: Any) -> Any:
    """Call a factory with `args` (from the config key `args_key`) and any `offered` it accepts."""
    factory = parse_code(name)
    assert factory, name
    try:
        function = getattr(_import(factory), factory.function, None)
        if not callable(function):
            raise Error(
                f"{factory.module} has no function or class '{factory.function}'. Check the name."
            )
        accepted = inspect.signature(function).parameters
        return function(**{key: value for key, value in offered.items() if key in accepted} | args)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{name} failed with {describe_failure(error)}. Correct the code, or {args_key}."
        ) from None


def call_factory(
    name: str, args: dict[str, Any], args_key: str = "model.args", /, **offered: int
) -> nn.Module:
    module = call_code(name, args, args_key, **offered)
    if not isinstance(module, nn.Module):
        raise Error(f"{name} returned a {type(module).__name__}. It must return an nn.Module.")
    return module
