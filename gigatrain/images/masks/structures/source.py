"""The interface of masks that store each structure separately."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.segments import Segment
from gigatrain.images.regions import Region

# Each item is a structure's index, a region of the image, and the structure's mask there.
Pieces = Iterator[tuple[int, Region, np.ndarray]]


class Structures:
    path: Path
    segments: Sequence[Segment]
    has_values = False  # whether data.labels may refer to a segment by its value
    has_positions = False  # whether it is placed by scanner coordinates
    frame_shape: tuple[int, ...] = ()  # the shape of its frames, if it has any

    def pieces(self, pyramid: Pyramid, wanted: Collection[int], options: MaskOptions) -> Pieces:
        """Yield the masks of the `wanted` structures, on level 0 of `pyramid` in its own axes."""
        raise NotImplementedError
