"""One module per format, imported only when a file matches its signature.

Each has `read(path) -> Pyramid | None`, which returns None if the format is another after all.
"""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from gigatrain.errors import Error
from gigatrain.images.formats.signatures import files_in, formats_of, is_zarr
from gigatrain.images.levels.orientation import with_orientation
from gigatrain.images.levels.pyramid import Orientation, Pyramid
from gigatrain.images.storage.blocks import damaged, unsupported


def _candidates(path: Path) -> Iterator[str]:
    if path.is_file():
        yield from formats_of(path)
        yield "openslide"
    elif is_zarr(path):
        yield "zarr"
    else:
        dicom = any("dicom" in formats_of(file) for file in files_in(path))
        yield "dicom" if dicom else "slices"


def read_pyramid(path: Path, orientation: Orientation | None = None) -> Pyramid:
    return with_orientation(read_as_stored(path), orientation)


def read_as_stored(path: Path) -> Pyramid:
    try:
        if not path.exists():
            raise Error(f"{path} does not exist. Check the path.")
        for name in _candidates(path):
            if pyramid := import_module(f"gigatrain.images.formats.{name}").read(path):
                return pyramid
    except (Error, ImportError):
        raise
    except NotImplementedError as error:
        raise unsupported(path, f"it needs a feature ({error})", "Save it as a TIFF.") from error
    except Exception as error:  # a broken header can fail anywhere in a parser
        if isinstance(error, OSError) and error.errno:
            raise Error(
                f"{error.filename or path} cannot be read: {error.strerror}. "
                "Check the path and its permissions."
            ) from None
        raise damaged(path, f"{type(error).__name__}: {error}") from error
    if path.is_dir():
        raise Error(f"{path} holds no image. Give the folder that the slices themselves are in.")
    if path.suffix.lower() == ".mrxs":
        raise Error(
            f"{path} is only a preview without the folder {path.stem} and its Slidedat.ini. "
            "Put that folder beside it."
        )
    what = "not an image of a known format" if path.stat().st_size else "empty"
    raise Error(
        f"{path} is {what}. Give a slide, or a TIFF, DICOM, PNG, JPEG, PGM, NIfTI, NRRD, MHA, "
        "Zarr or .npy image. Bio-Formats' bfconvert turns most other formats into OME-TIFF."
    )


def looks_like_image(path: Path) -> bool:
    """Whether a file or a whole folder is one image, judged from a few headers."""
    try:
        if path.is_file():
            return path.name != "DICOMDIR" and bool(formats_of(path))
        if is_zarr(path):
            return True
        name = next(_candidates(path))
        return import_module(f"gigatrain.images.formats.{name}").is_one_image(path)
    except (OSError, Error):
        return False
