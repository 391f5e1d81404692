"""The options with which a run reads its masks."""

from dataclasses import dataclass, replace
from typing import Literal, Self

Axes = Literal["auto", "xy", "yx"]
Origin = Literal["auto", "bounds", "image"]


@dataclass(frozen=True)
class MaskOptions:
    """Mask options, stored with a model. The defaults apply to a model that lacks a field.

    Version 1 guesses where a file has two readings, paints in the order of data.labels, treats
    black paint as background, and drops the rim of a contour through voxel centres.
    """

    axes: Axes = "auto"  # data.mask_axes
    origin: Origin = "auto"  # data.annotation_origin
    segment_names: bool = False  # whether the classes were found from segment names, not values
    version: Literal[1, 2] = 1

    @classmethod
    def new(cls, axes: Axes = "auto", origin: Origin = "auto", segment_names: bool = False) -> Self:
        """The options of a new run."""
        return cls(axes, origin, segment_names, version=2)

    def for_table(self, axes: Axes, origin: Origin, has_labels: bool) -> Self:
        """Adapt a model's options to another table, whose own config keys describe its masks."""
        by_names = self.segment_names and not has_labels
        return replace(self, axes=axes, origin=origin, segment_names=by_names)
