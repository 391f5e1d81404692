"""Reads the feature files of `embed`, TRIDENT, CLAM and STAMP: h5, or an array in a .pt file."""

import math
import pickle
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from scipy.spatial import KDTree

from gigatrain.errors import Error
from gigatrain.features.pickled import pickled_array
from gigatrain.features.vectors import FLOAT, Vectors
from gigatrain.images.storage.blocks import damaged

SUFFIXES = ".h5", ".hdf5", ".pt", ".pth"
_NAMES = "features", "feats"  # of the data set; the second is STAMP's
# Opening a small file takes longer than pooling it, so some of those stay in RAM.
_SMALL, _KEPT_BYTES = 2**20, 2**27
_CHECKED = 2**22  # values that `check` reads at a time
_USUAL_SIDE = 256  # of a patch whose file does not give its size
_OLD_STAMP = 224, 256  # its first files count 224 for each 256 µm, and name no unit


@dataclass(eq=False)
class FeatureFile:
    path: Path
    vectors: "_FileVectors"
    encoder: str | None = None  # as the file names it, with the size of its patches
    magnification: float | None = None  # of the patches, if the file states it


class Patches(NamedTuple):
    """Where a file's patches lie on their slide."""

    corners: np.ndarray  # (N, 2): y and x
    side: float
    in_um: bool  # whether those two are in µm, and not in level-0 pixels
    size: tuple  # of the slide, if it is given
    pixels: float  # a patch's side as the encoder saw it


class _Rows:
    """Slices of an h5 data set or of a tensor, which may be (N, D), (1, N, D) or (D,)."""

    def __init__(self, path: Path, values: Any) -> None:
        shape = tuple(values.shape or ())
        is_tensor = isinstance(values, torch.Tensor)
        if not shape or 0 in shape:
            raise Error(
                f"{path} has no vectors, as happens when no tissue is found. Make it again, or "
                "leave it out."
            )
        if math.prod(shape[:-2]) != 1:
            raise Error(f"{path} has features of shape {shape}. Give one vector a patch, (N, D).")
        if not (values.is_floating_point() if is_tensor else values.dtype.kind == "f"):
            raise Error(f"{path} holds {values.dtype} values. Give features, which are floats.")
        self._values, self.shape = values, (1, *shape)[-2:]

    def __getitem__(self, span: slice) -> np.ndarray:
        axes = len(self._values.shape)
        block = self._values[(*[0] * (axes - 2), span)] if axes > 1 else self._values[:][None]
        if isinstance(block, torch.Tensor):
            return block.detach().float().numpy()
        return np.require(block, requirements="W")


def _data_set(path: Path, file: h5py.File) -> h5py.Dataset:
    for name in _NAMES:
        if isinstance(entry := file.get(name), h5py.Dataset):
            return entry
    held = ", ".join(f"'{name}'" for name in list(file)[:5]) or "nothing"
    raise Error(
        f"{path} has no data set 'features' or 'feats'; it holds {held}. Give the file with the "
        "features, not the one with the coordinates alone."
    )


def _tensor(path: Path) -> torch.Tensor | np.ndarray:
    """The tensor or the NumPy array in a .pt file. No code in the pickle is run."""
    advice = "Save the features alone, with torch.save(tensor, path)."
    if (array := pickled_array(path)) is not None:
        return array
    try:
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise Error(
            f"{path} is not a plain tensor. It is not loaded, since a pickle can run code. {advice}"
        ) from None
    if not isinstance(loaded, torch.Tensor) or loaded.layout != torch.strided:
        raise Error(f"{path} holds a {type(loaded).__name__}, not a bare dense tensor. {advice}")
    return loaded


@contextmanager
def opened(path: Path) -> Iterator[h5py.Dataset | torch.Tensor | np.ndarray]:
    """The features. Whatever fails while they are read becomes an error that names the file."""
    try:
        if path.is_file() and not path.stat().st_size:
            raise Error(f"{path} is empty. Make it again, or leave it out.")
        if not path.exists():
            raise Error(f"{path} does not exist. Check the path.")
        if path.suffix.lower() in SUFFIXES[:2] or (path.is_file() and h5py.is_hdf5(path)):
            with h5py.File(path, "r", locking=False) as file:
                yield _data_set(path, file)
        elif path.suffix.lower() in SUFFIXES:
            yield _tensor(path)
        else:
            raise Error(
                f"{path} is not a feature file, as this model needs. Give an .h5 or .pt file from "
                "the encoder that it is trained on, as `gigatrain embed` writes."
            )
    except Error:
        raise
    except PermissionError as error:
        raise Error(f"{path} cannot be read. Check its permissions.") from error
    except Exception as error:  # a damaged file can fail anywhere in a parser
        raise damaged(path, str(error).partition("\n")[0][:120]) from error


class _Room:
    """A count of the bytes of RAM that are left for keeping vectors."""

    def __init__(self) -> None:
        self._free = _KEPT_BYTES

    def take(self, owner: object, size: int) -> bool:
        """Take `size` bytes for as long as `owner` lives, if there are as many."""
        if size > self._free:
            return False
        self._add(-size)
        weakref.finalize(owner, self._add, size)
        return True

    def _add(self, size: int) -> None:
        self._free += size


_ROOM = _Room()


class _FileVectors(Vectors):
    """A file's vectors. With no open descriptor, thousands can be kept and sent between ranks."""

    def __init__(self, path: Path, count: int, width: int, is_h5: bool) -> None:
        super().__init__(str(path), count, width)
        self._path, self._is_h5 = path.absolute(), is_h5
        self._kept: np.ndarray | None = None

    @contextmanager
    def rows(self) -> Iterator[Any]:
        if self._kept is not None:
            yield self._kept
            return
        with opened(self._path) as values:
            rows = _Rows(self._path, values)
            if rows.shape != (self.count, self.width):
                raise Error(f"{self._name} has changed since it was opened. Run the command again.")
            size = self.count * self.width * FLOAT.itemsize
            if size > _SMALL or not _ROOM.take(self, size):
                yield rows
                return
            self._kept = np.array(rows[0 : self.count], FLOAT)
        yield self._kept

    def patches(self) -> Patches | None:
        """The places of the patches, or None if the file has no coordinates."""
        if not self._is_h5:
            return None
        with opened(self._path) as features:
            assert isinstance(features, h5py.Dataset)
            if not isinstance(coords := features.file.get("coords"), h5py.Dataset):
                return None
            if coords.shape[-2:] != (self.count, 2) or coords.size != 2 * self.count:
                raise Error(
                    f"{self._name} has {self.count} vectors, but coords of shape {coords.shape}. "
                    "Make it again, or predict with --table-only."
                )
            return _patches(coords)

    def coords(self) -> np.ndarray | None:
        if (patches := self.patches()) is None:
            return None
        if not np.isfinite(patches.corners).all():
            raise Error(f"{self._name} has coords that are NaN or infinite. Make it again.")
        return patches.corners[:, ::-1] * patches.pixels / patches.side

    def check(self, count: float) -> None:
        """Read up to `count` vectors, to find damage early."""
        count = math.ceil(min(self.count, count))
        for first in range(0, count, step := max(_CHECKED // self.width, 1)):
            self._read(((first, min(first + step, count)), (0, 1)))


def attribute(holder: Any, *names: str) -> Any:
    """The first of these h5 attributes that `holder` has, as plain text or a number."""
    for name in names:
        if holder is not None and (value := np.asarray(holder.attrs.get(name, ()))).size == 1:
            scalar = value.item()
            return scalar.decode(errors="replace") if isinstance(scalar, bytes) else scalar
    return None


def _distance(corners: np.ndarray) -> float:
    """The median distance between neighbouring patches. CLAM's files give no patch size."""
    nearest = KDTree(distinct := np.unique(corners, axis=0)).query(distinct, [2], p=np.inf)[0]
    return float(np.median(nearest)) if len(distinct) > 1 else _USUAL_SIDE


def _patch_pixels(file: h5py.File) -> Any:
    return attribute(file.get("coords"), "patch_size") or attribute(file, "tile_size_px")


def _patches(coords: h5py.Dataset) -> Patches:
    corners, whole = np.asarray(coords, float).reshape(-1, 2)[:, ::-1], coords.file
    size = attribute(coords, "level0_height"), attribute(coords, "level0_width")
    side = attribute(coords, "patch_size_level0") or attribute(whole, "tile_size_um")
    in_um = attribute(whole, "unit") == "um" or "tile_size_um" in whole.attrs
    side = float(side or attribute(whole, "tile_size") or _distance(corners))
    is_stamp = "features" not in whole
    if is_stamp and not in_um and round(side) == _OLD_STAMP[0]:
        corners, side = corners * _OLD_STAMP[1] / _OLD_STAMP[0], _OLD_STAMP[1]
    pixels = float(_patch_pixels(whole) or _USUAL_SIDE)
    return Patches(corners, side, in_um or is_stamp, size, pixels)


def _encoder(features: h5py.Dataset) -> str | None:
    file = features.file
    name = attribute(features, "encoder") or attribute(file, "extractor")
    patch = _patch_pixels(file)
    return name and (f"{name} on patches of {patch} pixels" if patch else str(name))


def same_encoder(first: str, second: str) -> bool:
    """Whether two of `FeatureFile.encoder` agree, in their patches too if both give those."""
    parts = (text.casefold().split(" on patches of ") for text in (first, second))
    return all(a == b for a, b in zip(*parts, strict=False))


def _magnification(features: h5py.Dataset) -> float | None:
    stated = attribute(features.file.get("coords"), "target_magnification")
    return stated if isinstance(stated, (int, float)) and stated > 0 else None


def _is_unfinished(values: Any, rows: _Rows) -> bool:
    """Whether chunks or the last vector were never written. They would be read as zeros."""
    if isinstance(values, h5py.Dataset) and values.chunks:
        counts = (-(-size // step) for size, step in zip(values.shape, values.chunks, strict=True))
        if values.id.get_num_chunks() < math.prod(counts):
            return True
    return not rows[rows.shape[0] - 1 : rows.shape[0]].any()


def open_features(path: Path) -> FeatureFile:
    with opened(path) as values:
        rows = _Rows(path, values)
        if _is_unfinished(values, rows):
            raise Error(
                f"{path} has vectors that are all zeros, as when the job that wrote it was "
                "stopped, or when it was padded. Make it again, or leave it out."
            )
        count, width = rows.shape
        file = FeatureFile(path, _FileVectors(path, count, width, isinstance(values, h5py.Dataset)))
        if isinstance(values, h5py.Dataset):
            file.encoder, file.magnification = _encoder(values), _magnification(values)
    return file
