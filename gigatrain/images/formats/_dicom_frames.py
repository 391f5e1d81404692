"""The header and the decoded frames of one DICOM file."""

import io
import math
import os
import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import generate_frames, get_frame
from pydicom.pixels import apply_color_lut, as_pixel_options, convert_color_space, get_decoder

from gigatrain.errors import Error
from gigatrain.images.formats._jpeg2000 import Codestream
from gigatrain.images.storage.blocks import check_jpeg_end, check_piece_size, check_size, damaged
from gigatrain.images.storage.stored import Rescale

# Files that stray from the standard in ways that do not touch their pixels are common.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")

_PIXEL_TAGS = {0x10: "PixelData", 0x08: "FloatPixelData", 0x09: "DoubleFloatPixelData"}
_UNDEFINED = 0xFFFFFFFF
_AIR = -1024  # Hounsfield units
_CODECS: dict[str, Any] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, imagecodecs.jpeg_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
}


def lookup_table(item: Any, signed: bool, little_endian: bool) -> tuple[int, np.ndarray]:
    """Return the first input value of a DICOM lookup table, and the table's entries."""
    count, first, _ = map(int, item.LUTDescriptor)
    data, count = item.LUTData, count % 2**16 or 2**16
    if isinstance(data, bytes):
        data = np.frombuffer(
            data, "u1" if len(data) < 2 * count else "<u2" if little_endian else ">u2"
        )
    first -= 2**16 if signed and first >= 2**15 else 0
    return first, np.atleast_1d(data)[:count].astype(np.uint16)


@dataclass(frozen=True)
class Values:
    """The mapping from a frame's stored bits to its values: a modality LUT or a rescale."""

    bits: int  # 0 for floats
    signed: bool
    rescale: Rescale
    table: tuple[int, np.ndarray] | None
    padding: tuple[int, int, int] | None = None  # the first and last padding value, and black

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self.bits:
            # The unused high bits may hold an overlay, or zeros in place of the sign.
            size = max(values.dtype.itemsize, -(-self.bits // 8))
            unused, words = 8 * size - self.bits, values.astype(f"u{size}")
            kind = f"{'i' if self.signed else 'u'}{size}"
            values = (words << unused).view(kind) >> unused
            if self.padding:
                first, last, black = self.padding
                for stored in (values, words.view(kind)):  # padding may use the unused bits
                    values[(first <= stored) & (stored <= last)] = black
        if self.table:
            return self.table[1].take(values.astype(np.int32) - self.table[0], mode="clip")
        return values if self.rescale == Rescale(1, 0) else self.rescale(values)

    @property
    def range(self) -> tuple[float, float]:
        if self.table:
            return float(self.table[1].min()), float(self.table[1].max())
        ends = np.array([0, 2**self.bits - 1]) - self.signed * 2 ** (self.bits - 1)
        return float(self.rescale(ends).min()), float(self.rescale(ends).max())

    def dtype(self, stored: np.dtype) -> np.dtype:
        """The smallest suitable dtype for the mapped values."""
        if self.table:
            return np.dtype(np.uint16)
        if self.rescale == Rescale(1, 0):
            return np.dtype(stored.name)
        if self.bits and self.rescale.slope % 1 == self.rescale.intercept % 1 == 0:
            low, high = self.range
            for kind in (np.int16, np.int32):
                if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max:
                    return np.dtype(kind)
        return np.dtype(np.float32)


class Instance:
    """One DICOM file: its header, and the position of its pixel data."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as stream:
                self.header = pydicom.dcmread(stream, force=True, stop_before_pixels=True)
                self.syntax = self._syntax()
                self.is_image = "Rows" in self.header or "Image" in self._class_name()
                if self.is_image:
                    self._find_pixels(stream)
        except (Error, PermissionError):
            raise
        except Exception as error:  # a broken header can fail anywhere in the parser
            raise damaged(path, f"{type(error).__name__}: {error}") from error

    def _class_name(self) -> str:
        return getattr(self.header.file_meta.get("MediaStorageSOPClassUID"), "name", "")

    def _syntax(self) -> uid.UID:
        implicit, little = self.header.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        usual = uid.ImplicitVRLittleEndian if implicit else explicit
        return self.header.file_meta.get("TransferSyntaxUID") or usual

    def _ends_with_an_element(self, size: int) -> bool:
        """Whether the file's last element is complete, and nothing follows it."""
        if not self.header:
            return False
        last = self.header.get_item(max(self.header.keys()), keep_deferred=True)
        return not isinstance(last, RawDataElement) or last.value_tell + last.length == size

    def _find_pixels(self, stream: BinaryIO) -> None:
        header, syntax = self.header, self.syntax
        if syntax not in (*_CODECS, uid.RLELossless, *uid.UncompressedTransferSyntaxes):
            raise Error(
                f"{self.path} is compressed as {syntax.name}, which cannot be read. "
                "Export it uncompressed, or as JPEG, JPEG-LS, JPEG 2000 or RLE."
            )
        order, size = "<" if syntax.is_little_endian else ">", self.path.stat().st_size
        head = b"" if syntax.is_deflated else stream.read(8)
        if len(head) < 8 and not syntax.is_deflated:
            if head or not self._ends_with_an_element(size):
                raise damaged(self.path, "it ends before its pixels")
            raise Error(f"{self.path} is a DICOM header without pixels. Export it with them.")
        self.count = int(header.get("NumberOfFrames") or 1)
        self.photometric = str(header.get("PhotometricInterpretation", "MONOCHROME2")).strip()
        samples = int(header.get("SamplesPerPixel", 1))
        self.shape = header.Rows, header.Columns, 3 if "PALETTE" in self.photometric else samples
        self.keyword = _PIXEL_TAGS[struct.unpack(f"{order}H", head[2:4])[0] if head else 0x10]
        kind = "f" if "Float" in self.keyword else "i" if header.get("PixelRepresentation") else "u"
        self.stored = np.dtype(f"{order}{kind}{max(header.BitsAllocated // 8, 1)}")
        check_size(self.path, (samples, self.count, *self.shape[:2]))
        check_piece_size(
            self.path, (self.count if syntax.is_deflated else 1, *self.shape), self.stored.itemsize
        )
        if syntax.is_deflated:
            return
        explicit = head[4:6] in (b"OB", b"OW", b"OF", b"OD", b"UN") and head[6:] == b"\0\0"
        (length,) = struct.unpack(f"{order}I", stream.read(4) if explicit else head[4:])
        self.offset, self._vr = stream.tell(), "OB" if head[4:6] == b"OB" else "OW"
        if (length == _UNDEFINED) != syntax.is_encapsulated:
            raise damaged(self.path, f"its pixels are not {syntax.name}, as its header says")
        if syntax.is_encapsulated:
            starts = []  # the offset table's start, then each fragment's
            while (item := stream.read(8))[:4] == b"\xfe\xff\x00\xe0":
                starts.append(stream.tell())
                stream.seek(int.from_bytes(item[4:], "little"), io.SEEK_CUR)
            if item[:4] != b"\xfe\xff\xdd\xe0" or len(starts) <= self.count:
                raise damaged(self.path, "its compressed frames are cut short")
            self._starts = np.array([*starts[1:], stream.tell()])
            return
        per_pixel = header.BitsAllocated * (2 if self.photometric == "YBR_FULL_422" else samples)
        needed = self.count * header.Rows * header.Columns * per_pixel // 8
        if needed > (held := min(length, size - self.offset)):
            raise damaged(self.path, f"it holds {held} of {needed} bytes of pixels")

    @property
    def is_plain(self) -> bool:
        """Whether its frames are stored as one uncompressed greyscale array."""
        packed = self.syntax.is_encapsulated or self.syntax.is_deflated
        whole_words = self.syntax.is_little_endian or self.header.BitsAllocated > 8
        return not packed and whole_words and self.shape[2] == 1 and self.header.BitsAllocated >= 8

    @property
    def inverted(self) -> bool:
        """Whether high values are dark. Both attributes say so, and many files have both."""
        shape = self.header.get("PresentationLUTShape")
        return shape == "INVERSE" or self.photometric == "MONOCHROME1"

    def get(self, frame: int, group: str, name: str) -> Any:
        """Look up an attribute in the frame's groups, then the shared ones, then the header."""
        per_frame = self.header.get("PerFrameFunctionalGroupsSequence") or []
        shared = self.header.get("SharedFunctionalGroupsSequence") or []
        groups = [*per_frame[frame : frame + 1], *shared]
        owners = [item for owner in groups for item in owner.get(f"{group}Sequence") or []]
        values = (owner.get(name) for owner in (*owners, self.header))
        return next((value for value in values if value is not None and value != ""), None)

    def values(self, frame: int) -> Values:
        signed, table = self.stored.kind == "i", None
        if self.shape[2] > 1:
            return Values(0, False, Rescale(1, 0), None)
        if tables := self.header.get("ModalityLUTSequence"):
            table = lookup_table(tables[0], signed, self.syntax.is_little_endian)
        slope, intercept = (
            self.get(frame, "PixelValueTransformation", f"Rescale{name}")
            for name in ("Slope", "Intercept")
        )
        bits = self.header.get("BitsStored") or self.header.BitsAllocated
        rescale = Rescale(float(slope or 1), float(intercept or 0))
        if self.stored.kind == "f":
            return Values(0, signed, rescale, table)
        return Values(bits, signed, rescale, table, self._padding(bits, rescale))

    def _padding(self, bits: int, rescale: Rescale) -> tuple[int, int, int] | None:
        """The range of padding values that would look bright, and their black replacement."""
        padding = [self.header.get(f"PixelPadding{name}") for name in ("Value", "RangeLimit")]
        if isinstance(padding[0], bytes):  # where the file does not say whether it is signed
            padding = [value and int.from_bytes(value, "little") for value in padding]
        if padding[0] is None:
            return None
        # Files confuse signed and unsigned values, such as -2000 and 63536.
        ends = np.array([value for value in padding if value is not None]).astype(self.stored)
        first, last, signed = int(ends.min()), int(ends.max()), self.stored.kind == "i"
        top = 2 ** (bits - signed) - 1
        middle = min(top // 2, 2047)  # 16 bits often hold 12
        if self.inverted != (rescale.slope < 0):
            return (first, last, top) if last < middle else None
        air = round((_AIR - rescale.intercept) / rescale.slope)
        black = max(min(air, 0), -top - 1) if signed and self.header.get("Modality") == "CT" else 0
        return (first, last, black) if first > middle else None

    def frames(self) -> Iterator[np.ndarray]:
        """Decode every frame as (H, W, C): greyscale as stored, and colour as RGB."""
        return map(self._as_picture, self._decoded())

    def frame(self, index: int) -> np.ndarray:
        """Decode one frame, as `frames` does. Thread-safe."""
        if self.syntax in _CODECS:
            return self._as_picture(self._decode(self.encoded(index)))
        with self.path.open("rb") as stream:
            stream.seek(self.offset)
            frame, _ = get_decoder(self.syntax).as_array(stream, index=index, **self._options())
        return self._as_picture(frame)

    def encoded(self, index: int) -> bytes:
        with self.path.open("rb", buffering=0) as stream:
            if len(self._starts) == self.count + 1:  # each frame is one fragment
                start, following = self._starts[index : index + 2].tolist()
                return os.pread(stream.fileno(), following - 8 - start, start)
            stream.seek(self.offset)
            return get_frame(stream, index, number_of_frames=self.count)

    def _options(self) -> dict[str, Any]:
        # Big-endian files swap 8-bit pixels in pairs under OW, and not under OB.
        options = as_pixel_options(self.header, pixel_keyword=self.keyword, pixel_vr=self._vr)
        return options | {"correct_unused_bits": self.shape[2] > 1}  # `Values` corrects grey

    def _as_picture(self, frame: np.ndarray) -> np.ndarray:
        if "PALETTE" in self.photometric:
            frame = apply_color_lut(frame, self.header)[..., :3]
            frame = frame >> 8 if frame.itemsize > self.stored.itemsize else frame
        if frame.shape[:2] != self.shape[:2] or frame.size != math.prod(self.shape):
            raise ValueError(f"a frame is {frame.shape}, and its header says {self.shape}")
        return frame.reshape(self.shape)

    def _decoded(self) -> Iterator[np.ndarray]:
        if self.header.BitsAllocated == 1 and not self.syntax.is_encapsulated:
            yield from self._bit_frames()
            return
        if self.syntax.is_deflated:
            yield from pydicom.pixels.iter_pixels(
                pydicom.dcmread(self.path), correct_unused_bits=self.shape[2] > 1
            )
            return
        with self.path.open("rb") as stream:
            stream.seek(self.offset)
            if self.syntax in _CODECS:
                yield from map(self._decode, generate_frames(stream, number_of_frames=self.count))
                return
            frames = get_decoder(self.syntax).iter_array(stream, **self._options())
            yield from (frame for frame, _ in frames)

    def _bit_frames(self) -> Iterator[np.ndarray]:
        """Unpack 1-bit frames. pydicom cannot read one alone if it starts within a byte."""
        size, deflated = math.prod(self.shape), self.syntax.is_deflated
        whole = io.BytesIO(pydicom.dcmread(self.path).PixelData) if deflated else None
        with whole or self.path.open("rb") as stream:
            for first, skip in (divmod(k * size, 8) for k in range(self.count)):
                stream.seek(first + (0 if deflated else self.offset))
                data = np.frombuffer(stream.read(size // 8 + 2), np.uint8)
                bits = np.unpackbits(data, bitorder="little")
                yield bits[skip : skip + size].reshape(self.shape)

    def _decode(self, data: bytes) -> np.ndarray:
        check_jpeg_end(data)
        lossy_jpeg = self.syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
        if lossy_jpeg and self.photometric == "RGB" and b"JFIF" not in data[:32]:
            return imagecodecs.jpeg_decode(data, colorspace="RGB", outcolorspace="RGB")
        frame = _CODECS[self.syntax](data)
        ycbcr = self.photometric.startswith("YBR_FULL") and not lossy_jpeg
        if self.syntax in uid.JPEG2000TransferSyntaxes and self.photometric.startswith("YBR"):
            # Frames copied from an Aperio slide are called YBR_ICT, yet have no transform.
            stream = Codestream.of(data)
            copied = self.photometric == "YBR_ICT" and not stream.colour_transform
            ycbcr = (ycbcr or copied) and stream.left_as_coded and frame.dtype == np.uint8
        return convert_color_space(frame, "YBR_FULL", "RGB") if ycbcr else frame
