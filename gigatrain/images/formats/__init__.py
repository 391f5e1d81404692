"""One module per format, tried in order and imported only then.

Each has `read(path) -> Pyramid | None`, and gives None for content that is not its own.
"""

from importlib import import_module
from pathlib import Path

from gigatrain.errors import Error
from gigatrain.images.pyramid import Pyramid

FORMATS = ("tiff", "openslide")


def read_pyramid(path: Path) -> Pyramid:
    try:
        if not path.exists():
            raise Error(f"{path} does not exist. Check the path.")
        found = (import_module(f"gigatrain.images.formats.{name}").read(path) for name in FORMATS)
        pyramid = next(filter(None, found), None)
    except OSError as error:
        raise Error(
            f"{path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    if pyramid is None:
        what = (
            "empty" if path.is_file() and not path.stat().st_size else "not a slide, or is damaged"
        )
        raise Error(f"{path} is {what}. Give a TIFF, SVS, NDPI or other file that OpenSlide reads.")
    return pyramid
