"""Tiled, pyramidal, lossless OME-TIFF."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image, Region
from gigatrain.images.storage.spool import Spool, spool_beside
from gigatrain.images.storage.stored import working_dtype
from gigatrain.text import replacing

_TYPES = {"float32": "float", "float64": "double"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32)
}
_BLOCK_BYTES = 2**22  # for one tile with all its channels and slices; each level holds one
_CLASSIC_BYTES = 2**31  # some readers take a classic TIFF's offsets as signed
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def valid_xml(text: str) -> str:
    """Replace each character that XML forbids, even when escaped, with U+FFFD."""
    return _NOT_XML.sub("\ufffd", text)


def write_ome_tiff(
    path: Path, image: Image, labels: bool, name: str, channel_names: Sequence[str] | None = None
) -> None:
    """Write `image`, reading each pixel once. With `labels`, levels are sampled, not averaged."""
    import tifffile

    pyramid = _Pyramid(image, labels)
    if pyramid.dtype.name not in _TYPES:
        raise Error(
            f"{path} cannot be written: OME-TIFF has no {image.dtype} pixels. "
            "Convert the image to floats, or to integers of up to 32 bits."
        )
    description = _description(pyramid, image.spacing, name, channel_names)
    planes, rgb = pyramid.channels * pyramid.depth, pyramid.samples == 3
    with replacing(path) as partial, spool_beside(path) as spool:
        pyramid.compress(spool)
        with tifffile.TiffWriter(partial, bigtiff=spool.size > _CLASSIC_BYTES, ome=False) as writer:
            for level, extent in enumerate(pyramid.extents):
                options: dict[str, Any] = {"subfiletype": 1}
                if level == 0:
                    options = {"description": description, "subifds": len(pyramid.extents) - 1}
                if image.spacing:
                    per_cm = [10 / (mm * 2**level) for mm in image.spacing[:-3:-1]]
                    options |= {"resolution": per_cm, "resolutionunit": "CENTIMETER"}
                writer.write(
                    pyramid.tiles(spool, level),
                    shape=(planes, *extent, 3) if rgb else (planes, *extent),
                    dtype=pyramid.dtype,
                    tile=(pyramid.tile, pyramid.tile),
                    photometric="rgb" if rgb else "minisblack",
                    compression="zlib",
                    predictor=pyramid.differenced,
                    software="gigatrain",
                    metadata=None,
                    **options,
                )


class _Pyramid:
    """Builds all levels in one walk down a quadtree. A spool reorders the tiles for TIFF."""

    def __init__(self, image: Image, labels: bool) -> None:
        self._image, self._labels = image, labels
        self.dtype = working_dtype(image.dtype)
        self.samples = 3 if image.shape[0] == 3 and image.dtype == np.uint8 and not labels else 1
        self.channels = image.shape[0] // self.samples
        self.depth = image.shape[1] if len(image.shape) == 4 else 1
        self.differenced = self.dtype.kind != "f" and not labels
        pixel = image.shape[0] * self.dtype.itemsize
        self.tile = next((side for side in (512, 256) if side**2 * pixel <= _BLOCK_BYTES), 128)
        self._slab = max(1, _BLOCK_BYTES // (self.tile**2 * pixel))
        self.extents = [image.shape[-2:]]
        while max(self.extents[-1]) > self.tile:
            self.extents.append(tuple(-(-size // 2) for size in self.extents[-1]))

    def compress(self, spool: Spool) -> None:
        for z in range(0, self.depth, self._slab):
            self._make(spool, len(self.extents) - 1, range(self.depth)[z : z + self._slab], 0, 0)

    def tiles(self, spool: Spool, level: int) -> Iterator[bytes]:
        corners = (range(0, size, self.tile) for size in self.extents[level])
        for key in itertools.product(range(self.channels), range(self.depth), *corners):
            yield spool[level, *key]

    def _make(self, spool: Spool, level: int, zs: range, y: int, x: int) -> np.ndarray:
        """Build the tile at (y, x) as (C, Z, H, W), and spool it with every finer tile under it."""
        height, width = np.minimum(np.subtract(self.extents[level], (y, x)), self.tile).tolist()
        shape = (self._image.shape[0], len(zs), height, width)
        region = self._under(level, zs, y, x)
        if (value := self._image._uniform(region)) is not None:
            tile = np.broadcast_to(value.reshape(-1, 1, 1, 1), (*shape[:2], *[self.tile] * 2))
            self._repeat(spool, tile[:, 0], level, zs, region)
            return tile[..., :height, :width]
        if level == 0:
            values = self._image._read(region).reshape(shape)
        else:
            values, half = np.empty(shape, self.dtype), self.tile // 2
            for dy, dx in itertools.product(range(0, height, half), range(0, width, half)):
                finer = self._make(spool, level - 1, zs, 2 * (y + dy), 2 * (x + dx))
                values[..., dy : dy + half, dx : dx + half] = (
                    finer[..., ::2, ::2] if self._labels else _halved(finer)
                )
        for channel, z in itertools.product(range(self.channels), zs):
            plane = values[channel * self.samples : (channel + 1) * self.samples, z - zs.start]
            spool[level, channel, z, y, x] = self._encoded(plane)
        return values

    def _under(self, level: int, zs: range, y: int, x: int) -> Region:
        """The region of the image that the tile at (y, x) of `level` covers."""
        ends = zip((y, x), self.extents[0], strict=True)
        plane = tuple((at << level, min((at + self.tile) << level, size)) for at, size in ends)
        return ((zs.start, zs.stop), *plane) if len(self._image.shape) == 4 else plane

    def _repeat(self, spool: Spool, tile: np.ndarray, top: int, zs: range, region: Region) -> None:
        """Spool one `tile` for all of `region`, from level `top` down. It is compressed once."""
        for channel, plane in enumerate(np.split(tile, self.channels)):
            data = self._encoded(plane)
            for level in range(top + 1):
                corners = (range(lo >> level, -(-hi >> level), self.tile) for lo, hi in region[-2:])
                for key in itertools.product(zs, *corners):
                    spool[level, channel, *key] = data

    def _encoded(self, plane: np.ndarray) -> bytes | bytearray:
        import imagecodecs

        tile = np.zeros((self.tile, self.tile, self.samples), self.dtype)
        tile[: plane.shape[1], : plane.shape[2]] = plane.transpose(1, 2, 0)
        if self.differenced:
            tile = imagecodecs.delta_encode(tile, axis=1)
        return imagecodecs.deflate_encode(tile.tobytes(), level=3)


def _halved(values: np.ndarray) -> np.ndarray:
    """The mean of each 2×2 pixels, leaving out NaN."""
    values = np.pad(values, [(0, 0), (0, 0), *((0, n % 2) for n in values.shape[2:])], "edge")
    quarters = [values[..., y::2, x::2] for y in (0, 1) for x in (0, 1)]
    if values.dtype.kind != "f":
        wide = np.int64 if values.itemsize > 2 else np.int32
        return (sum(quarter.astype(wide) for quarter in quarters) + 2) // 4  # type: ignore[return-value]
    stacked = np.stack(quarters)
    with np.errstate(invalid="ignore"):  # four NaN give NaN
        return np.nansum(stacked, 0, float) / (~np.isnan(stacked)).sum(0)


def _description(
    pyramid: _Pyramid, spacing: Sequence[float] | None, name: str, channels: Sequence[str] | None
) -> str:
    def add(parent: ElementTree.Element, tag: str, **attributes: Any) -> ElementTree.Element:
        text = {key: valid_xml(str(value)) for key, value in attributes.items()}
        return ElementTree.SubElement(parent, tag, text)

    schema = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
    root = ElementTree.Element("OME", xmlns=schema, Creator="gigatrain")
    # OME's default unit is the micrometre.
    sizes = zip("XYZ", reversed(spacing or ()), strict=False)
    pixels = add(
        add(root, "Image", ID="Image:0", Name=name),
        "Pixels",
        ID="Pixels:0",
        DimensionOrder="XYZCT",
        Type=_TYPES[pyramid.dtype.name],
        SizeX=pyramid.extents[0][1],
        SizeY=pyramid.extents[0][0],
        SizeZ=pyramid.depth,
        SizeC=pyramid.channels * pyramid.samples,
        SizeT=1,
        Interleaved="true" if pyramid.samples > 1 else "false",
        **{f"PhysicalSize{axis}": f"{mm * 1000:.12g}" for axis, mm in sizes},
    )
    for index in range(pyramid.channels):
        named = {"Name": channels[index]} if channels and pyramid.samples == 1 else {}
        add(pixels, "Channel", ID=f"Channel:0:{index}", SamplesPerPixel=pyramid.samples, **named)
    add(pixels, "TiffData", IFD=0, PlaneCount=pyramid.channels * pyramid.depth)
    # A TIFF tag is ASCII, so other letters go in as character references.
    return '<?xml version="1.0" encoding="UTF-8"?>' + ElementTree.tostring(root).decode("ascii")
