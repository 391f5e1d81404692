"""Specks and dust on a slide's glass, which are no tissue."""

import numpy as np

from gigatrain.images.negligible import negligible

_SPECK = 0.01  # the largest area of a speck, in mm²
_SPECK_SHARE = 0.005  # the same as a share of the image, which matters in a small crop
_SPECK_STAIN = 1e-4 * 0.25  # a speck's most stain: 100 µm² at a strength of 0.25, or two nuclei
_GAP = 0.05  # parts that are closer than this, in mm, are one piece, as the walls of fat cells are
_MOST_LOST = 0.01  # the largest share of a slide's stain that may go with its specks


def without_specks(
    kept: np.ndarray, stain: np.ndarray, margin: int, cell: tuple[float, ...]
) -> np.ndarray:
    """The mask `kept` without its small, faint pieces, as far as those hold little of the stain.

    Args:
        kept: the foreground, with its holes filled and `margin` cells around it.
        stain: how strongly each cell is stained, from 0 to 1.
        cell: the height and width of a cell in mm.
    """
    from scipy import ndimage

    reach = [max(round(_GAP / side) - 2 * margin, 0) + 1 for side in cell]
    pieces, count = ndimage.label(ndimage.maximum_filter(kept, reach), np.ones((3, 3)))
    inner = ndimage.minimum_filter(kept, 2 * margin + 1, mode="constant")
    areas = np.bincount(pieces[inner], minlength=count + 1)
    stains = np.bincount(pieces[kept], stain[kept], minlength=count + 1)
    small = areas < min(_SPECK / np.prod(cell), _SPECK_SHARE * kept.size)
    small &= stains * np.prod(cell) < _SPECK_STAIN
    return kept & ~negligible(stains, small, _MOST_LOST)[pieces]
