"""The sources of a network's input. Each opens, measures, describes and draws its own files.

To add one, write a subclass of `Input`, list it in `SOURCES`, and give it a key in `Data.source`.
"""

from gigatrain.data.cases import Case
from gigatrain.data.inputs.base import Input, PreparedImage
from gigatrain.data.inputs.features import FeatureInput
from gigatrain.data.inputs.pixels import PixelInput
from gigatrain.images.levels.pyramid import Orientation

__all__ = ["SOURCES", "Input", "PixelInput", "PreparedImage", "open_case"]

SOURCES: dict[str, type[Input]] = {"pixels": PixelInput, "features": FeatureInput}


def open_case(case: Case, orientation: Orientation) -> list[Input]:
    """An input for each of the case's images. `orientation` is for those that state none."""
    return [SOURCES[files.source](files, orientation) for files in case.images]
