"""The connected components of a label image, found a block at a time.

Each block is labelled together with the pixels just before it along every axis. Two neighbouring
pixels then always share a block, and two neighbouring blocks share a face. A component's part in
one block is a *piece*. The pieces wait in a temporary file, so that memory holds only a byte for
each, and the links between those that meet on a face.
"""

import tempfile
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gigatrain.images.image import Image
from gigatrain.images.masks.labels import IGNORED
from gigatrain.images.regions import DEFAULT_BLOCK, Region, blocks_in, corner, lengths, slices
from gigatrain.images.storage.arrays import OnDisk
from gigatrain.images.storage.spool import Spool
from gigatrain.text import unwritable

_BLOCK = DEFAULT_BLOCK
_IN_MEMORY = 2**22  # bytes of pieces, beyond which they go to the file


def _pieces(values: np.ndarray, corners: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's piece, counted from 1 and -1 where it is ignored, and each piece's class."""
    from scipy import ndimage

    pieces, classes = np.zeros(values.shape, np.int32), [np.zeros(0, np.uint8)]
    pieces[values == IGNORED], before = -1, 0
    touching = ndimage.generate_binary_structure(values.ndim, values.ndim if corners else 1)
    for value, box in enumerate(ndimage.find_objects(values, IGNORED - 1), start=1):
        if box:
            own, count = ndimage.label(inside := values[box] == value, touching)
            np.add(own, before, out=pieces[box], where=inside)
            classes.append(np.full(count, value, np.uint8))
            before += count
    return pieces, np.concatenate(classes)


def _widened(region: Region) -> Region:
    return tuple((max(lo - 1, 0), hi) for lo, hi in region)


class Block(NamedTuple):
    """The component numbers of one block."""

    region: Region
    widened: np.ndarray  # with the pixels just before the region, where the image has any
    ending: range  # the components that no later block has, even when it is widened

    @property
    def numbers(self) -> np.ndarray:
        return self.widened[slices(self.region, corner(_widened(self.region)))]


class Components(Image):
    """An image of each pixel's component number: from 1, with 0 for background and -1 if ignored.

    `labels` has class numbers as uint8. Pixels of one class that touch at a corner are connected,
    or without `corners` only those that share a face.
    Components are numbered in the order of the blocks in which they end.

    Attributes:
        classes: the class of each component, after a 0 for the background.
        shared: the numbers, in rising order, of the components that several blocks have.
    """

    def __init__(self, labels: Image, folder: Path | None = None, corners: bool = True) -> None:
        super().__init__(labels._name, labels.shape, np.int32, labels.spacing)
        self._side, self._corners = _BLOCK[len(labels.shape) - 1], corners
        self._folder = Path(folder or tempfile.gettempdir())
        file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(self._folder))  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._runs = Spool(file)
        self._kept: dict[tuple[int, ...], tuple[Region, range]] = {}  # blocks, with their pieces
        classes, links = self._label(labels)
        self._join(links)
        self.classes = np.delete(classes, self._absorbed)

    def _label(self, labels: Image) -> tuple[np.ndarray, np.ndarray]:
        """Store the pieces. Returns the class of each, and the pairs of those that meet."""
        classes, links, count = [np.zeros(1, np.uint8)], [np.zeros((2, 0), np.int64)], 0
        faces: dict[tuple[int, ...], np.ndarray] = {}  # by their axis and the block after them
        for index, region in blocks_in(tuple((0, n) for n in self.shape[1:]), self._side):
            values = labels._read(_widened(region))[0]
            if not values.any():
                continue
            pieces, own = _pieces(values, self._corners)
            for axis, (lo, hi) in enumerate(region):
                first, last = (face[face > 0] + count for face in pieces.swapaxes(0, axis)[[0, -1]])
                if lo and len(first):
                    links.append(np.unique(np.stack([faces.pop((axis, *index)), first]), axis=1))
                if hi < self.shape[axis + 1] and len(last):
                    faces[axis, *(i + (k == axis) for k, i in enumerate(index))] = last
            self._store(index, pieces.ravel())
            self._kept[index] = region, range(count + 1, count + 1 + len(own))
            classes.append(own)
            count += len(own)
        return np.concatenate(classes), np.concatenate(links, axis=1)

    def _store(self, index: tuple[int, ...], pieces: np.ndarray) -> None:
        ends = np.append(np.flatnonzero(pieces[1:] != pieces[:-1]), len(pieces) - 1)
        try:
            self._runs[index] = np.array([pieces[ends], np.diff(ends, prepend=-1)], "i4").tobytes()
        except OSError as error:
            raise unwritable(self._folder, error) from None

    def _join(self, links: np.ndarray) -> None:
        """Let the last piece of each component absorb the others."""
        from scipy.sparse import coo_array, csgraph

        linked, pairs = np.unique(links, return_inverse=True)
        graph = coo_array((np.ones(links.shape[1], bool), tuple(pairs)), (len(linked),) * 2)
        count, groups = csgraph.connected_components(graph, directed=False)
        lasts = np.zeros(count, np.int64)
        np.maximum.at(lasts, groups, linked)
        is_absorbed = lasts[groups] != linked
        self._absorbed, self._into = linked[is_absorbed], lasts[groups][is_absorbed]
        self.shared = self._number(np.sort(lasts))

    def _number(self, pieces: np.ndarray) -> np.ndarray:
        return pieces - np.searchsorted(self._absorbed, pieces)

    def _decoded(self, index: tuple[int, ...]) -> Block:
        region, own = self._kept[index]
        lo, hi = np.searchsorted(self._absorbed, [own.start, own.stop]).tolist()
        lasts = np.arange(own.start, own.stop)
        lasts[self._absorbed[lo:hi] - own.start] = self._into[lo:hi]
        numbers = np.concatenate([[0], self._number(lasts), [-1]]).astype(self.dtype)
        pieces, counts = np.frombuffer(self._runs[index], "i4").reshape(2, -1)
        widened = numbers[pieces].repeat(counts).reshape(lengths(_widened(region)))
        return Block(region, widened, range(own.start - lo, own.stop - hi))

    def blocks(self) -> Iterator[Block]:
        """Yield the blocks that are not all background."""
        return map(self._decoded, self._kept)

    def _read(self, region: Region) -> np.ndarray:
        out = np.zeros((1, *lengths(region)), self.dtype)
        for index, part in blocks_in(region, self._side):
            if index in self._kept:
                block = self._decoded(index)
                out[slices(part, corner(region))] = block.numbers[
                    slices(part, corner(block.region))
                ]
        return out

    def at(self, places: np.ndarray) -> np.ndarray:
        """The numbers at some pixels, each of which is a row of indices."""
        numbers, indices = np.zeros(len(places), self.dtype), places // self._side
        order = np.lexsort(indices.T)
        for rows in np.split(order, np.flatnonzero(np.diff(indices[order], axis=0).any(1)) + 1):
            if len(rows) and (index := tuple(indices[rows[0]].tolist())) in self._kept:
                numbers[rows] = self._decoded(index).numbers[*(places[rows] % self._side).T]
        return numbers

    @cached_property
    def sizes(self) -> np.ndarray:
        """The pixels of each component, after a 0 for the background."""
        sizes = np.zeros(len(self.classes), np.int64)
        for block in self.blocks():
            np.add.at(sizes, block.numbers[block.numbers > 0], 1)
        return sizes


def cleaned(
    labels: Image, grouped: Image, min_pixels: float, largest: bool, folder: Path | None
) -> Image:
    """Remove from `labels` the small components of `grouped`, in which classes may be merged."""
    components = Components(grouped, folder)
    kept = components.sizes >= min_pixels
    if largest:
        order = np.argsort(-components.sizes, kind="stable")
        firsts = order[np.unique(components.classes[order], return_index=True)[1]]
        kept &= np.isin(np.arange(len(kept)), firsts)
    result = OnDisk(labels.shape, labels.dtype, labels.spacing, folder)
    for block in components.blocks():
        result.write(block.region, labels._read(block.region) * kept[block.numbers.clip(0)])
    return result
