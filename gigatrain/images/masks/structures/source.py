"""What each kind of file with structures provides."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.segments import Segment
from gigatrain.images.regions import Region

# A structure's position in the list, a region of the image, and which of its pixels are inside.
Pieces = Iterator[tuple[int, Region, np.ndarray]]


class Structures:
    path: Path
    segments: Sequence[Segment]
    has_values = False  # whether data.labels may refer to a segment by its value
    has_positions = False  # whether it is placed by coordinates in the scanner
    frame_shape: tuple[int, ...] = ()  # of its frames, if it has some

    def pieces(self, pyramid: Pyramid, wanted: Collection[int], options: MaskOptions) -> Pieces:
        """On level 0 of `pyramid`, in its own axes."""
        raise NotImplementedError
