"""Recognises Hounsfield units by their values, since most formats do not name the modality."""

import numpy as np

from gigatrain.images.image import Image

AIR = -1000
_AIR_RANGE = -1100, -800  # wide enough for noise and for lung
_BELOW_WATER = -30  # fat and air lie below this, and nearly every CT shows one of them
_LEAST_SHARE = 0.005  # the share of the voxels that a range of values must have to count
_PLANES = 16  # the number of planes that are read


def in_hounsfield_units(image: Image, axis: int) -> tuple[bool | None, ...]:
    """Whether each channel is CT: True if it shows air, False if nothing is lighter than water.

    Otherwise it is None: a CT that was cropped to soft tissue looks like any other signed image.
    Evenly spaced planes across the spatial `axis` are read.
    """
    if image.dtype.kind == "u" or image.dtype.itemsize == 1:
        return (False,) * image.shape[0]
    size = image.shape[axis + 1]
    places = np.unique((np.arange(_PLANES) + 0.5) * size // _PLANES).astype(int)
    planes = (image[:, *[slice(None)] * axis, at].reshape(image.shape[0], -1) for at in places)
    air, mirrored, negative = np.mean([_shares(plane) for plane in planes], axis=0)
    # A phase map or a subtraction has values near -1000 too, but as many near +1000.
    shows_air = (air > _LEAST_SHARE) & (air > 2 * mirrored)
    pairs = zip(shows_air, negative > _LEAST_SHARE, strict=True)
    return tuple(True if is_ct else None if may_be else False for is_ct, may_be in pairs)


def _shares(values: np.ndarray) -> list[np.ndarray]:
    """Each row's shares of values near -1000 (air), near +1000, and below water."""
    low, high = _AIR_RANGE
    air, mirrored = (low <= values) & (values <= high), (-high <= values) & (values <= -low)
    return [air.mean(1), mirrored.mean(1), (values < _BELOW_WATER).mean(1)]
