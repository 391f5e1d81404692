"""An image's heatmap as files for viewers, and as pictures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from gigatrain.data.inputs import PreparedImage
from gigatrain.images import preview, writers
from gigatrain.images.image import Cropped
from gigatrain.images.preview import Scale
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.spatial import Resampled
from gigatrain.tasks.dense.outputs import write_volume
from gigatrain.tasks.prediction import save_preview
from gigatrain.text import replacing, write_csv

_MAIN, _CONTRIBUTIONS, _TOP = "heatmap", "contributions", "top_patches"
_BOXES = 20_000  # at most, in GeoJSON
_PANELS = 4  # contributions in the preview
_PATCHES = 8
_PATCH = {2: 256, 3: 48}  # pixels a side at least, by the number of axes
_SHOWN = 256  # a patch's side in its picture
_FINER = 4  # parts of a cell, where a mirrored map must be cut at the image's edge


@dataclass
class Layer:
    name: str
    values: np.ndarray  # NaN where there is background
    scale: Scale

    @property
    def known(self) -> np.ndarray:
        return np.where(np.isnan(self.values), -np.inf, self.values)


@dataclass
class Heatmap:
    """An image's heatmap. Layers may be mirrored, as the network saw it; files never are."""

    opened: PreparedImage
    title: str
    covered: Sequence[float]  # the image's extent, in cells
    main: Layer
    contributions: Sequence[Layer] = ()

    def write(self, folder: Path) -> None:
        self._write_layers(folder, _MAIN, [self.main], [self.main.scale.meaning])
        if layers := self.contributions:
            self._write_layers(folder, _CONTRIBUTIONS, layers, [layer.name for layer in layers])
        if len(self.covered) == 2:
            self._write_geojson(folder / f"{_MAIN}.geojson")
        self._write_top_patches(folder)
        backdrop = self._backdrop()
        panels = [(self._over(backdrop, layer), layer.scale) for layer in self._shown(_PANELS)]
        save_preview(folder, preview.heat_page(self.title, backdrop.plain, panels))

    def pictures(self, side: int) -> list[tuple[str, PIL.Image.Image]]:
        """The image, its heatmap and its largest contribution, with captions."""
        backdrop = self._backdrop(side=side)
        panels = [(layer.scale.meaning, self._over(backdrop, layer)) for layer in self._shown(1)]
        return [(self.opened.name, backdrop.plain), *panels]

    @cached_property
    def _cell(self) -> np.ndarray:
        """A cell's size, in pixels at the model's resolution."""
        return np.divide(self.opened.scaled.image.shape[1:], self.covered)

    def boxes(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corners, in those pixels, of cells given as rows of indices."""
        extent = self.opened.scaled.image.shape[1:]
        low, high = cells * self._cell, np.minimum((cells + 1) * self._cell, extent)
        if self.opened.scaled.mirrored:
            low[:, -1], high[:, -1] = extent[-1] - high[:, -1], extent[-1] - low[:, -1]
        return low, high

    def _unmirrored(self, values: np.ndarray) -> tuple[np.ndarray, Sequence[float]]:
        """A 2D map, or several, and how many of its cells the image spans."""
        if not self.opened.scaled.mirrored:
            return values, self.covered
        finer = _FINER if self.covered[-1] % 1 else 1
        width = max(round(self.covered[-1] * finer), 1)
        values = values.repeat(finer, -2).repeat(finer, -1)[..., :width]
        return values[..., ::-1].copy(), (self.covered[0] * finer, width)

    def _measurements(self, cell: np.ndarray) -> dict[str, float]:
        layers = {self.main.name: self.main} | {
            f"contribution_{layer.name}": layer for layer in self.contributions
        }
        return {name: float(f"{own.values[tuple(cell)]:.5g}") for name, own in layers.items()}

    def _write_layers(
        self, folder: Path, stem: str, layers: Sequence[Layer], channels: Sequence[str]
    ) -> None:
        view = self.opened.scaled.image
        values, covered = self._unmirrored(np.stack([layer.values for layer in layers]))
        cell = np.divide(view.shape[1:], covered)
        spacing = tuple((cell * view.spacing).tolist()) if view.spacing else None
        path = folder / f"{stem}.ome.tif"
        writers.write_ome_tiff(path, InMemory(values, spacing), False, self.opened.name, channels)
        if len(covered) == 3:  # viewers of volumes leave 0 clear, and handle NaN in many ways
            steps = (1 / cell).tolist()
            full = Resampled(InMemory(np.nan_to_num(values)), view.shape[1:], steps, nearest=True)
            restored = self.opened.restored(full, labels=True)
            write_volume(folder / f"{stem}.nii.gz", restored, self.opened.pyramid)

    def _write_geojson(self, path: Path) -> None:
        """Write the cells that are not transparent in the preview."""
        main, preprocessing, pyramid = self.main, self.opened.preprocessing, self.opened.pyramid
        cells = np.argwhere(main.known > main.scale.clear)
        cells = cells[np.argsort(-main.values[tuple(cells.T)], kind="stable")[:_BOXES]]
        origin = (0, 0) if preprocessing.masks.origin == "image" else pyramid.bounds
        steps = pyramid.grid(preprocessing.spacing)[1]
        low, high = (corners * steps - origin for corners in self.boxes(cells))
        colours = main.scale.colours(main.values[tuple(cells.T)])
        writers.write_boxes(path, low, high, colours, map(self._measurements, cells))

    def _top_patches(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The highest cells, each with the corners of a patch round it that has no higher one."""
        extent, left = np.array(self.opened.scaled.image.shape[1:]), self.main.known
        size = np.minimum(np.maximum(self._cell.round(), _PATCH[len(extent)]), extent).astype(int)
        reach = np.ceil(size / self._cell - 0.01).astype(int) - 1
        patches: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        while len(patches) < _PATCHES and left.max() > -np.inf:
            cell = np.array(np.unravel_index(left.argmax(), left.shape))
            centre = np.mean(self.boxes(cell[None]), (0, 1))
            low = (centre - size / 2).round().clip(0, extent - size).astype(int)
            patches.append((cell, low, low + size))
            left[tuple(map(slice, (cell - reach).clip(0), cell + reach + 1))] = -np.inf
        return patches

    def _place(self, low: np.ndarray, high: np.ndarray) -> dict[str, int]:
        """A patch's box, or the voxel at the centre of its cell, in the file's own pixels."""
        pyramid = self.opened.pyramid
        steps = pyramid.grid(self.opened.preprocessing.spacing)[1]
        if len(low) == 2:
            (y, x), (height, width) = (np.rint(part * steps).tolist() for part in (low, high - low))
            return {"x": int(x), "y": int(y), "width": int(width), "height": int(height)}
        voxel, sizes = [0, 0, 0], pyramid.levels[0].shape[1:]
        for at, axis, flipped in zip((low + high) / 2 * steps, *pyramid.turn, strict=True):
            at = min(math.floor(at), sizes[axis] - 1)
            voxel[axis] = sizes[axis] - 1 - at if flipped else at
        return dict(zip("ijk", voxel if pyramid.ijk else voxel[::-1], strict=True))

    def _write_top_patches(self, folder: Path) -> None:
        scaled, pyramid, pictures = self.opened.scaled, self.opened.pyramid, []
        view, rows = self.opened.preprocessing.view(pyramid), list[dict[str, Any]]()
        for rank, (cell, low, high) in enumerate(self._top_patches(), start=1):
            first, last = (corners[0] for corners in self.boxes(cell[None]))
            place = self._place(low, high) if len(cell) == 2 else self._place(first, last)
            rows.append({"rank": rank} | place | self._measurements(cell))
            patch = Cropped(view, tuple(zip(low.tolist(), high.tolist(), strict=True)))
            depth = ((first[0] + last[0]) / 2 - low[0]) / (high[0] - low[0])
            picture = preview.Backdrop(pyramid, patch, scaled.tones, depth, _SHOWN, whole=False)
            at = ", ".join(f"{key} {place[key]}" for key in place if len(key) == 1)
            pictures.append((f"{rank}. {at}: {self.main.values[tuple(cell)]:.3g}", picture.plain))
        if rows:
            write_csv(folder / f"{_TOP}.csv", rows)
            with replacing(folder / f"{_TOP}.png") as partial:
                preview.contact_sheet(pictures, _SHOWN, min(len(rows), 4), ()).save(partial)

    def _backdrop(self, **size: Any) -> preview.Backdrop:
        """The picture under the heatmap. For a volume, it is the plane with the highest value."""
        known, scaled = self.main.known, self.opened.scaled
        hottest = np.unravel_index(known.argmax(), known.shape)[0]
        depth = min((hottest + 0.5) / self.covered[0], 1 - 1e-9)
        return preview.Backdrop(self.opened.pyramid, scaled.image, scaled.tones, depth, **size)

    def _shown(self, count: int) -> list[Layer]:
        """The main layer, and the contributions that reach highest, in their order."""
        layers = list(self.contributions)
        highest = sorted(range(len(layers)), key=lambda k: -layers[k].known.max())[:count]
        return [self.main, *(layers[k] for k in sorted(highest))]

    def _over(self, backdrop: preview.Backdrop, layer: Layer) -> PIL.Image.Image:
        return backdrop.with_heat(*self._unmirrored(layer.values), layer.scale)
