"""A folder with a volume for each organ, as TotalSegmentator writes it."""

from collections.abc import Collection, Sequence
from pathlib import Path

from gigatrain.errors import Error
from gigatrain.images.formats import read_as_stored
from gigatrain.images.image import pieces
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.colours import Values
from gigatrain.images.masks.labels import in_axes_of
from gigatrain.images.masks.options import MaskOptions
from gigatrain.images.masks.segments import Segment
from gigatrain.images.masks.structures.source import Pieces, Structures
from gigatrain.text import bare_name


class Organs(Structures):
    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self.path, self._files = path, files
        self.segments = [Segment(bare_name(file), layer, 1) for layer, file in enumerate(files)]

    def pieces(self, pyramid: Pyramid, wanted: Collection[int], options: MaskOptions) -> Pieces:
        for number in wanted:
            mask = read_as_stored(file := self._files[number])
            labels = in_axes_of(file, mask, Values(mask.levels[0], options), pyramid, options)
            marks = set()
            for region, (values,) in pieces(labels):
                if (inside := values != 0).any():
                    marks |= {values[inside].min(), values[inside].max()}
                    yield number, region, inside
            if len(marks) > 1:
                raise Error(
                    f"{file} has several values, so it is not one organ's mask. Keep only such "
                    f"masks in {self.path}, or give that file itself as the mask."
                )
