"""Pixels and file writers that the tests of several formats share."""

import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps

from tests.support.slides import noise

VOLUME, BYTES = noise(1, 11, 45, 52, dtype=np.int16), noise(3, 45, 52)


def last(values):
    return np.ascontiguousarray(np.moveaxis(values, 0, -1))


def metaimage(path, values, compressed=False, size="52 45 11", more=""):
    data = zlib.compress(values.tobytes()) if compressed else values.tobytes()
    header = (
        f"ObjectType = Image\nNDims = 3\nDimSize = {size}\nCompressedData = {compressed}\n{more}"
        f"CompressedDataSize = {len(data)}\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    path.write_bytes(header.encode() + data)


RGB = {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"}


def write_turned(path, picture, orientation):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    picture.save(path, exif=exif)
    return path
