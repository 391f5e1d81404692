"""Where a feature file's patches lie on their slide, for heatmaps."""

from dataclasses import dataclass

import numpy as np
import PIL.Image

from gigatrain.errors import Error
from gigatrain.features.files import FeatureFile
from gigatrain.images.levels.pyramid import Pyramid

_FINER = 4  # cells to a patch's side, where the patches are not on one grid


@dataclass
class Places:
    corners: np.ndarray  # (N, 2): y and x
    side: np.ndarray  # of a patch, along y and x
    extent: np.ndarray  # of the slide; all three have one unit

    def painted(self, values: np.ndarray, cells: int) -> tuple[np.ndarray, list[float]]:
        """A map of each patch's value, at most `cells` a side, and how many cells the slide spans.

        It has the mean where patches overlap, and NaN where there is none.
        """
        steps = self.corners / self.side
        on_grid = np.abs(steps - steps.round()).max() < 1 / (2 * _FINER)
        cell = self.side / (1 if on_grid else _FINER)
        cell = cell * max((self.extent / cell).max() / cells, 1)
        covered = self.extent / cell
        shape = np.ceil(covered - 1e-9).astype(int)
        starts = np.rint(self.corners / cell).clip(0, shape - 1).astype(int)
        stops = np.maximum(np.rint((self.corners + self.side) / cell).astype(int), starts + 1)
        total, count = np.zeros((2, *shape))
        for (top, left), (bottom, right), value in zip(starts, stops, values, strict=True):
            total[top:bottom, left:right] += value
            count[top:bottom, left:right] += 1
        return (total / np.where(count, count, np.nan)).astype(np.float32), covered.tolist()


def places_on(file: FeatureFile, slide: Pyramid) -> Places | None:
    """The patches' positions in the slide's level-0 pixels. None without coordinates."""
    if (patches := file.vectors.patches()) is None:
        return None
    (corners, side, in_um, size, _), name = patches, slide.levels[0]._name
    extent = slide.levels[0].shape[1:]
    if in_um and not slide.spacing:
        raise Error(
            f"{file.path} has coordinates in µm, and {name} does not give its resolution. State it "
            "with --source-mpp."
        )
    unit = 1000 * np.array(slide.spacing[-2:]) if in_um and slide.spacing else np.ones(2)
    corners, sides = corners / unit, side / unit
    other_size = len(extent) != 2 or (all(size) and size != extent)
    if other_size or not ((corners > -sides) & (corners < np.add(extent, sides))).all():
        raise Error(
            f"The patches of {file.path} do not lie on {name}. Name the slide that they are "
            "from, or predict with --table-only."
        )
    return Places(corners, sides, np.array(extent))


def outline(file: FeatureFile, side: int) -> PIL.Image.Image | None:
    """A picture with the patches dark, for want of the slide. None without usable coordinates."""
    try:
        patches = file.vectors.patches()
    except Error:  # training does not need them
        patches = None
    if patches is None or not np.isfinite(patches[0]).all():
        return None
    corners, patch = patches[0] - patches[0].min(0), np.full(2, patches[1])
    heat = Places(corners, patch, corners.max(0) + patch).painted(np.ones(len(corners)), side)[0]
    picture = PIL.Image.fromarray(np.where(np.isnan(heat), 240, 120).astype(np.uint8))
    size = [max(round(length * side / max(picture.size)), 1) for length in picture.size]
    return picture.resize(size, PIL.Image.Resampling.NEAREST)
