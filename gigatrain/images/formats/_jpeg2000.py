"""The fields of a JPEG 2000 header that the decoder does not report."""

import struct
from dataclasses import dataclass

import numpy as np
import PIL.Image

_START, _CODING_STYLE = b"\xff\x4f\xff\x51", b"\xff\x52"


@dataclass(frozen=True)
class Codestream:
    dtype: np.dtype
    colour_transform: bool  # whether the stream has a colour transform, which the decoder undoes
    # False if the decoder converts to RGB, as it does for subsampled components and JP2 files.
    left_as_coded: bool

    @classmethod
    def of(cls, data: bytes) -> "Codestream":
        start = data.index(_START)
        depth = data[start + 42]  # followed by two subsampling steps, and the next component
        subsampled = data[start + 41] == 3 and data[start + 46] != 1
        at = start + 2
        while data[at : at + 2] != _CODING_STYLE:
            at += 2 + struct.unpack_from(">H", data, at + 2)[0]
        bits = (depth & 0x7F) + 1
        size = 1 if bits <= 8 else 2 if bits <= 16 else 4
        dtype = np.dtype(f"{'i' if depth & 0x80 else 'u'}{size}")
        return cls(dtype, bool(data[at + 8]), start == 0 and not subsampled)


def rgb_from_ycbcr(values: np.ndarray) -> np.ndarray:
    """Convert an 8-bit (H, W, 3) array from YCbCr to RGB."""
    picture = PIL.Image.frombytes("YCbCr", values.shape[1::-1], values.tobytes())
    return np.asarray(picture.convert("RGB"))
