"""Resolves a mask that can be read in two ways: the only reading that fits is used."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from gigatrain.errors import Error
from gigatrain.images.image import Image, pieces
from gigatrain.images.levels.pyramid import Pyramid

T = TypeVar("T")

_MEANINGS = {
    "exif": "it was drawn on the picture as viewers show it",
    "stored": "it was drawn on the pixels as they are stored",
    "sform": "it was made with nibabel or FSL",
    "qform": "it was made with a program that uses the qform, as ITK and Slicer may",
    "xy": "the NIfTI file has x first, as from ITK, Slicer or MONAI",
    "yx": "the NIfTI file is a picture's array that was saved with nibabel",
    "bounds": "it counts from the scanned area, as QuPath does",
    "image": "it counts from the image's corner, as most scripts do",
}


class AmbiguousMask(Error):
    """Two readings fit. Unlike other errors, this one ends the search for a reading."""


def same_pixels(first: Image, second: Image) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(values, second._read(region)) for region, values in pieces(first)
    )


def only_fit(
    readings: Mapping[str, Callable[[], T]],
    key: str,
    mask: object,
    image: Pyramid,
    same: Callable[[T, T], bool],
) -> T:
    """Return the result of the only reading that fits. Results that are the `same` count as one.

    `readings` has one or two values of the config's `key`, each with a function that raises an
    `Error` if the mask does not fit in that way. If none fits, the first error is raised.
    """
    results: list[T] = []
    misfits: list[Error] = []
    for read in readings.values():
        try:
            results.append(read())
        except AmbiguousMask:
            raise
        except Error as error:
            misfits.append(error)
    if not results:
        raise misfits[0]
    if len(results) > 1 and not same(*results):
        choices = ", or ".join(f"to {value} if {_MEANINGS[value]}" for value in readings)
        raise AmbiguousMask(
            f"{mask} fits {image.levels[0]._name} in two ways, which put its labels in different "
            f"places. Set {key} {choices}."
        )
    return results[0]


def on_qform(pyramid: Pyramid) -> Pyramid:
    """Return the pyramid with its qform as the affine, if it has both affines."""
    return pyramid if pyramid.qform is None else replace(pyramid, affine=pyramid.qform)
