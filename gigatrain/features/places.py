"""Where a feature file's patches lie on their slide, for heatmaps."""

from dataclasses import dataclass

import h5py
import numpy as np
import PIL.Image
from scipy.spatial import KDTree

from gigatrain.errors import Error
from gigatrain.features.files import FeatureFile, attribute, opened
from gigatrain.images.levels.pyramid import Pyramid

_USUAL_SIDE = 256  # for a lone patch, whose file does not give its size
_FINER = 4  # cells to a patch's side, where the patches are not on one grid
_OLD_STAMP = 224, 256  # its first files count 224 for each 256 µm, and name no unit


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


def _distance(corners: np.ndarray) -> float:
    """The median distance between neighbouring patches. CLAM's files give no patch size."""
    nearest = KDTree(distinct := np.unique(corners, axis=0)).query(distinct, [2], p=np.inf)[0]
    return float(np.median(nearest)) if len(distinct) > 1 else _USUAL_SIDE


def _read(file: FeatureFile) -> tuple[np.ndarray, float, bool, tuple] | None:
    """The corners, a patch's side, whether both are in µm, and the slide's size if it is given."""
    with opened(file.path) as features:
        coords = features.file.get("coords") if isinstance(features, h5py.Dataset) else None
        if not isinstance(coords, h5py.Dataset):
            return None
        corners, count = np.asarray(coords, float), file.vectors.count
        if corners.shape[-2:] != (count, 2) or corners.size != 2 * count:
            raise Error(
                f"{file.path} has {count} vectors, but coords of shape {corners.shape}. Make it "
                "again, or predict with --table-only."
            )
        corners, whole = corners.reshape(-1, 2)[:, ::-1], coords.file
        size = attribute(coords, "level0_height"), attribute(coords, "level0_width")
        side = attribute(coords, "patch_size_level0") or attribute(whole, "tile_size_um")
        in_um = attribute(whole, "unit") == "um" or "tile_size_um" in whole.attrs
        side = float(side or attribute(whole, "tile_size") or _distance(corners))
        is_stamp = "features" not in whole
        if is_stamp and not in_um and round(side) == _OLD_STAMP[0]:
            corners, side = corners * _OLD_STAMP[1] / _OLD_STAMP[0], _OLD_STAMP[1]
        return corners, side, in_um or is_stamp, size


def places_on(file: FeatureFile, slide: Pyramid) -> Places | None:
    """The patches' positions in the slide's level-0 pixels. None without coordinates."""
    if (patches := _read(file)) is None:
        return None
    (corners, side, in_um, size), name = patches, slide.levels[0]._name
    extent = slide.levels[0].shape[1:]
    if in_um and not slide.spacing:
        raise Error(
            f"{file.path} has its places in µm, and {name} does not give its resolution. State it "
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
        patches = _read(file)
    except Error:  # training does not need them
        patches = None
    if patches is None or not np.isfinite(patches[0]).all():
        return None
    corners, patch = patches[0] - patches[0].min(0), np.full(2, patches[1])
    heat = Places(corners, patch, corners.max(0) + patch).painted(np.ones(len(corners)), side)[0]
    picture = PIL.Image.fromarray(np.where(np.isnan(heat), 240, 120).astype(np.uint8))
    size = [max(round(length * side / max(picture.size)), 1) for length in picture.size]
    return picture.resize(size, PIL.Image.Resampling.NEAREST)
