"""Predicts a segmentation, and writes it."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.engine.backend.devices import scratch_folder
from gigatrain.errors import Error
from gigatrain.images import preview, writers
from gigatrain.images.image import Image, Region, View, pieces
from gigatrain.images.masks.components import cleaned
from gigatrain.images.masks.labels import IGNORED, Relabelled, label_counts
from gigatrain.images.planes import planes_page
from gigatrain.images.storage.arrays import OnDisk
from gigatrain.images.views.masked import masked_like
from gigatrain.tasks.base import dense
from gigatrain.tasks.base.averaging import output_of
from gigatrain.tasks.base.pixel_classes import Outputs
from gigatrain.tasks.base.prediction import (
    Inference,
    OpenedImage,
    Prediction,
    Stream,
    Writer,
    save_preview,
)

log = logging.getLogger("gigatrain")

_PROBABILITIES = {2: "probabilities.ome.tif", 3: "probabilities.nii.gz"}
_DICOM = "mask.dcm"


class _Classes(nn.Module):
    """Returns the class of each pixel, and a mean that shows whether the logits are finite."""

    def __init__(self, module: nn.Module, outputs: Outputs) -> None:
        super().__init__()
        self.module, self.outputs = module, outputs

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = dense.dense_output(self.module(x), x, self.outputs.channels)
        return self.result(logits), logits.mean()

    def result(self, logits: Tensor) -> Tensor:
        return self.outputs.labels(logits).to(torch.uint8)


class Probabilities(_Classes):
    def result(self, logits: Tensor) -> Tensor:
        return self.outputs.probabilities(logits)


class _AsValues(View):
    """Class numbers as the values that the user's masks have for them."""

    def __init__(self, mask: Image, values: Sequence[int]) -> None:
        super().__init__(mask, dtype=np.result_type(*map(np.min_scalar_type, values)))
        self._values = np.array(values, self.dtype)

    def _read(self, region: Region) -> np.ndarray:
        return self._values[self._source._read(region)]


class MaskPredictor(dense.DensePredictor[Any]):
    takes_options: ClassVar[bool] = True
    optional_files: ClassVar = frozenset((*_PROBABILITIES.values(), _DICOM))

    def file_names(self, rank: int) -> list[str]:
        asked = [_PROBABILITIES[rank]] if self.options.probabilities else []
        if rank == 2:
            return ["mask.ome.tif", "annotations.geojson", *asked]
        return ["mask.nii.gz", "mask.seg.nrrd", _DICOM, *asked]

    def predict(
        self, module: nn.Module, stream: Stream, opened: OpenedImage, files: bool
    ) -> tuple[Prediction, Writer]:
        options, classes, outputs = self.options, self.task.classes, self.task.channels
        view, probabilities = opened.scaled.image, None
        smallest = self._smallest(opened)

        if options.mirror or options.windows or (options.probabilities and files):
            probabilities = self.task.averaged_output(module, stream, opened.normalized, options)
            mask = _likeliest(probabilities, outputs)
        else:
            mask = output_of(stream(_Classes(module, outputs)), opened.normalized, Inference())
        mask = masked_like(view, mask, 0)
        if smallest or options.largest:
            # The classes of regions lie inside each other, and are one lesion.
            whole = Relabelled(mask, {n: min(n, 1) for n in range(IGNORED)})
            grouped = whole if self.task.regions else mask
            mask = cleaned(mask, grouped, smallest, options.largest, scratch_folder(None))
        counts = label_counts(mask)
        pixels = {name: float(counts.get(k, 0)) for k, name in enumerate(classes)}
        present = ";".join(name for name in classes[1:] if pixels[name])
        result = Prediction(
            present, values=pixels, image=mask, millilitres=self._volumes(mask, opened)
        )
        kept = (
            masked_like(view, probabilities, 0) if probabilities and options.probabilities else None
        )
        return result, partial(self._write, mask, kept, opened)

    def _smallest(self, opened: OpenedImage) -> float:
        """In pixels."""
        size, spacing = self.options.min_size, opened.scaled.image.spacing
        if size and not spacing:
            raise Error("It has no spacing, which --min-size needs. State it with source_spacing.")
        return size and size * (1000 if len(spacing or ()) == 3 else 1) / math.prod(spacing or ())

    def _volumes(self, mask: Image, opened: OpenedImage) -> dict[str, float]:
        """The millilitres of each class and region."""
        if not mask.spacing or len(mask.spacing) != 3:
            return {}
        voxel = math.prod(mask.spacing) / 1000
        if self.task.own_grid:
            mask, voxel = opened.restored(mask, True), dense.voxel_millilitres(opened.pyramid)
        members = {name: [n] for n, name in enumerate(self.task.classes) if n} | self.task.regions
        counts = label_counts(mask)
        return {name: voxel * sum(counts.get(n, 0) for n in own) for name, own in members.items()}

    def _as_values(self, mask: Image) -> Image:
        return _AsValues(mask, self.task.values) if self.task.values else mask

    def _write(
        self, mask: Image, probabilities: Image | None, opened: OpenedImage, folder: Path
    ) -> None:
        write = self._write_planar if opened.preprocessing.rank == 2 else self._write_volume
        write(mask, probabilities, opened, folder)

    def _write_planar(
        self, mask: Image, probabilities: Image | None, opened: OpenedImage, folder: Path
    ) -> None:
        pyramid, scaled, classes = opened.pyramid, opened.scaled, self.task.classes

        def write(name: str, image: Image, labels: bool, channels: Sequence[str] = ()) -> None:
            # A slide's level 0 can have hundreds of times the pixels, and viewers go by the scale.
            if self.task.own_grid and pyramid.kind != "slide":
                image = opened.restored(image, labels)
            writers.write_ome_tiff(folder / name, image, labels, opened.name, channels)

        write("mask.ome.tif", self._as_values(mask), True)
        if probabilities:
            write(_PROBABILITIES[2], probabilities, False, list(self.task.regions) or classes)
        scale, path = pyramid.grid(opened.preprocessing.spacing)[1], folder / "annotations.geojson"
        origin = (0, 0) if opened.preprocessing.masks.origin == "image" else pyramid.bounds
        if (side := writers.write_geojson(path, mask, classes, scale, origin)) > 1:
            log.warning(
                "%s: the mask is so intricate that its outlines are %d times coarser", path, side
            )
        backdrop = preview.Backdrop(pyramid, scaled.image, scaled.tones)
        right = backdrop.with_labels(mask)
        save_preview(folder, preview.page(opened.name, backdrop.plain, right, classes=classes))

    def _write_volume(
        self, mask: Image, probabilities: Image | None, opened: OpenedImage, folder: Path
    ) -> None:
        pyramid, scaled, classes = opened.pyramid, opened.scaled, self.task.classes
        restored, (affine, reverse) = opened.restored(mask, labels=True), dense.geometry(pyramid)
        dense.write_volume(folder / "mask.nii.gz", self._as_values(restored), pyramid)
        writers.write_seg_nrrd(
            folder / "mask.seg.nrrd", restored, affine, classes, reverse, self.task.values
        )
        if pyramid.dicom_frames and pyramid.affine is not None:
            writers.write_dicom_seg(folder / _DICOM, restored, pyramid, classes)
        if probabilities:
            probabilities = opened.restored(probabilities, labels=False)
            dense.write_volume(folder / _PROBABILITIES[3], probabilities, pyramid)
        page = planes_page(opened.name, pyramid, scaled.image, scaled.tones, mask, classes)
        save_preview(folder, page)


def _likeliest(probabilities: Image, outputs: Outputs) -> Image:
    shape = 1, *probabilities.shape[1:]
    mask = OnDisk(shape, np.uint8, probabilities.spacing, scratch_folder(None))
    for region, values in pieces(probabilities):
        mask.write(
            region, outputs.labels(outputs.logits(torch.from_numpy(values)[None]))[0].numpy()
        )
    return mask
