"""Keeps decoded blocks of images in RAM: for backward, and ahead of the next call.

Blocks lie in slabs that are used again and again. Handing gigabytes back to the system after each
image, and faulting them in for the next, would take longer than a GPU can wait.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gigatrain.tile_source import TileSource

SLAB = 2**24  # bytes
_LEAST = 2**12  # the least bytes that a block counts for, to cover Python's overhead
_LOCKS = 256


class KeptBlocks:
    """The cached blocks of one image. Any thread may use it."""

    def __init__(self, new_slab: Callable[[], np.ndarray | None]) -> None:
        self.growing = True  # whether new blocks are added
        self._new_slab, self._filling = new_slab, threading.Lock()
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self.clear()

    def clear(self) -> None:
        with self._filling:
            self._blocks: dict[Hashable, np.ndarray] = {}
            self._rest = np.empty(0, np.uint8)

    def block(self, number: Hashable, decode: Callable[[Any], np.ndarray]) -> np.ndarray | None:
        """The block, from the cache or decoded now. None if it is absent and the cache is full."""
        if (cached := self._blocks.get(number)) is not None:
            return cached
        # A thread that reads ahead may be decoding this very block.
        with self._locks[hash(number) % _LOCKS]:
            if (cached := self._blocks.get(number)) is not None or not self.growing:
                return cached
            values = decode(number)
            if (place := self._place(values.nbytes)) is None:
                self.growing = False
                return values
            # Channels last, as decoders give them and as they travel.
            kept = np.ndarray((*values.shape[1:], len(values)), values.dtype, place)
            kept = kept.transpose(-1, *range(values.ndim - 1))
            kept[...] = values
            self._blocks[number] = kept
            return kept

    def _place(self, size: int) -> np.ndarray | None:
        size = -(-size // _LEAST) * _LEAST
        with self._filling:
            if size > len(self._rest):
                if size > SLAB or (slab := self._new_slab()) is None:
                    return None
                self._rest = slab
            place, self._rest = self._rest[:size], self._rest[size:]
            return place


class DecodeCache:
    """The blocks of all images of one streamed module, within one limit."""

    def __init__(self) -> None:
        self._limit = self._slabs = 0
        self._unused: list[np.ndarray] = []
        self._lock = threading.RLock()  # a slab can come back during any allocation
        self._users: weakref.WeakSet[KeptBlocks] = weakref.WeakSet()
        self._ahead: list[tuple[object, KeptBlocks]] = []

    @property
    def nbytes(self) -> int:
        return self._slabs * SLAB

    def limit(self, size: int) -> None:
        self._limit = size
        self._give_back()
        if self.nbytes > size:
            for kept in list(self._users):
                kept.clear()

    def blocks_of(self, image: object, growing: bool) -> KeptBlocks:
        """The block cache of `image`, with what was read ahead. It lasts while the result lives."""
        kept = next((kept for other, kept in self._ahead if other is image), None)
        kept = kept or KeptBlocks(self._new_slab)
        kept.growing = growing
        self._users.add(kept)
        return kept

    def read_ahead(self, images: Iterable[Any]) -> None:
        """Start decoding `images` in the background, in place of any that were read ahead."""
        sources = [i for i in images if isinstance(i, TileSource) and i.reader() is not None]
        self._ahead = [(source.stored, self.blocks_of(source.stored, True)) for source in sources]
        for source, (_, kept) in zip(sources, self._ahead, strict=True):
            # A weak proxy, so that the work ends when no call can use it any more.
            reader = source.reader(weakref.proxy(kept))
            assert reader is not None
            steps = reader.decode_ahead()
            threading.Thread(target=_exhaust, args=[steps], name="gigatrain-ahead").start()

    def _new_slab(self) -> np.ndarray | None:
        with self._lock:
            if not self._unused and self.nbytes + SLAB > self._limit:
                return None
            if not self._unused:
                self._unused.append(np.empty(SLAB, np.uint8))
                self._slabs += 1
            memory = self._unused.pop()
        # Every view of this array keeps it alive, so the memory is reused only when none is left.
        slab = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(slab, _returned, weakref.ref(self), memory)
        return slab

    def _give_back(self, *slabs: np.ndarray) -> None:
        with self._lock:
            self._unused += slabs
            while self._unused and self.nbytes > self._limit:
                self._unused.pop()
                self._slabs -= 1


def _returned(cache: Callable[[], DecodeCache | None], slab: np.ndarray) -> None:
    if owner := cache():
        owner._give_back(slab)


def _exhaust(steps: Iterator[None]) -> None:
    with suppress(Exception):  # a damaged block is reported by the call that needs it
        for _ in steps:
            pass
