"""Reads a NumPy array that torch.save has pickled, as TRIDENT does, without running its code.

The names in the pickle get stand-ins that only keep their arguments. NumPy's own constructors are
not safe to call, since they can make an array of raw pointers.
"""

import pickle
import zipfile
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

_NUMPY = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}
_LEGACY_HEADERS = 3  # pickles before the content, in a file that is no zip archive


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Both are made anew each time, since a pickle can set attributes on what it is given.
        class Call:
            def __init__(self, *arguments: Any) -> None:
                self.arguments = arguments

            def __setstate__(self, state: Any) -> None:
                self.state = state

        if (module, name) in _NUMPY:
            return Call
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 writes bytes
            return lambda text, _: text.encode("latin1")
        if (module, name) == ("__builtin__", "bytes"):  # and empty ones
            return lambda: b""
        raise pickle.UnpicklingError(f"{module}.{name} is not part of an array")


def _content(path: Path) -> Any:
    with ExitStack() as stack:
        stream: IO[bytes]
        if zipfile.is_zipfile(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            stream = stack.enter_context(archive.open(name))
        else:
            stream = stack.enter_context(path.open("rb"))
            for _ in range(_LEGACY_HEADERS):
                _Unpickler(stream).load()
        return _Unpickler(stream).load()


@lru_cache(maxsize=1)  # it can only be read whole, and is then asked for piece by piece
def _array(path: Path, version: tuple[int, ...]) -> np.ndarray | None:
    try:
        _, shape, kind, fortran, data = _content(path).state
        dtype = np.dtype(f"{kind.state[1]}{kind.arguments[0]}")
        return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
    except Exception:  # torch.load then finds a tensor, or says what is wrong
        return None


def pickled_array(path: Path) -> np.ndarray | None:
    """The file's array, which is read-only. None if the file holds anything else."""
    status = path.stat()
    return _array(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))
