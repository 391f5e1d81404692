"""`TileSource`, the interface through which the engine reads an image."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

if TYPE_CHECKING:
    import torch

_Region = tuple[tuple[int, int], ...]  # a start and a stop for each spatial axis


class BlockCache(Protocol):
    """The engine's cache of one image's decoded blocks."""

    def block(
        self, number: tuple[int, ...], decode: Callable[[tuple[int, ...]], np.ndarray]
    ) -> np.ndarray | None: ...


class RegionReader(Protocol):
    """A reader that separates decoding from computing views. `images.reading` implements it."""

    @property
    def base(self) -> Any: ...

    def read(self, region: _Region) -> np.ndarray: ...

    def sizes(self, region: _Region) -> tuple[int, int]: ...

    def split(self, region: _Region, decoded: float, workspace: float) -> Iterator[_Region]: ...

    def piece(self, region: _Region) -> Any: ...

    def decode(self, need: _Region, boxes: Sequence[_Region], out: np.ndarray) -> None: ...

    def decode_ahead(self) -> Iterator[None]: ...


class _Self:
    """An attribute that defaults to its owner. Unlike a property, it can be assigned to."""

    def __get__(self, instance: object, owner: type) -> object:
        return instance


class TileSource:
    """A lazy image of shape (C, *spatial), which any thread may slice like an array.

    A subclass sets `shape` and `dtype`, and defines `__getitem__`. The rest is optional.

    Attributes:
        stored: the source that tiles are read from, by default this one. Its tiles go to the
            device in their own dtype, and `prepare` turns them into this source's values.
        batch: the number of images whose channels lie one after the other in `shape[0]`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    stored = cast("TileSource", _Self())
    batch = 1

    def __getitem__(self, index: Any) -> np.ndarray:
        raise NotImplementedError

    def prepare(self, tile: "torch.Tensor", dtype: "torch.dtype") -> "torch.Tensor":
        """This source's values for a tile of `stored`, computed pixel by pixel on its device.

        The engine casts the result to `dtype`, if this method has not.
        """
        return tile

    def reader(self, kept: BlockCache | None = None) -> RegionReader | None:
        """A reader of `stored`, or None if the engine is to slice `stored` instead.

        With a reader, decoded blocks are cached in `kept`, and views can be computed on a GPU.
        """
        return None

    def blank(self, spans: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
        """A mask of the regions that are all background, or None if there is no background.

        `spans` has arrays of starts and stops for each axis, and the mask has an entry for each
        combination of them. All background must have the same constant value.
        """
        return None

    @property
    def identity(self) -> object:
        """A value that must be equal on all ranks that share a call."""
        return None

    @property
    def worth_a_table(self) -> bool:
        """Whether `stored` is 8-bit RGB, and `prepare` is faster as a table of all colours."""
        return False


class ArraySource(TileSource):
    """The `TileSource` for any other object that has a shape and a NumPy dtype, and is sliced."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, tuple(array.shape), array.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._array[index]
