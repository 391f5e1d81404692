"""Predicts a segmentation, and writes it."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.engine.backend.devices import scratch_folder
from gigatrain.errors import Error
from gigatrain.images import preview, writers
from gigatrain.images.image import Image, pieces
from gigatrain.images.masks.components import cleaned
from gigatrain.images.masks.labels import IGNORED, Relabelled, label_counts
from gigatrain.images.planes import planes_page
from gigatrain.images.storage.arrays import OnDisk
from gigatrain.images.views.masked import masked_like
from gigatrain.tasks.base import dense
from gigatrain.tasks.base.averaging import averaged
from gigatrain.tasks.base.pixel_classes import Outputs
from gigatrain.tasks.base.prediction import (
    OpenedImage,
    Prediction,
    Predictor,
    Stream,
    Writer,
    check_finite,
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


class _Probabilities(_Classes):
    def result(self, logits: Tensor) -> Tensor:
        return self.outputs.probabilities(logits)


class MaskPredictor(Predictor[Any]):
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

        def run(network: nn.Module, image: Image, number: int = 0, passes: int = 1) -> Image:
            result, total = stream(network)(image, number=number, passes=passes)
            check_finite(total)
            return dense.as_image(result, opened)

        if options.mirror or options.windows or (options.probabilities and files):
            predict = partial(run, _Probabilities(module, outputs))
            probabilities = averaged(predict, opened.normalized, options)
            mask = _likeliest(probabilities, outputs)
        else:
            mask = run(_Classes(module, outputs), opened.normalized)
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
            present, values=pixels, image=mask, millilitres=self._volumes(counts, view)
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

    def _volumes(self, counts: dict[int, int], view: Image) -> dict[str, float]:
        if not view.spacing or len(view.spacing) != 3:
            return {}
        members = {name: [n] for n, name in enumerate(self.task.classes) if n} | self.task.regions
        voxel = math.prod(view.spacing) / 1000
        return {name: voxel * sum(counts.get(n, 0) for n in own) for name, own in members.items()}

    def _write(
        self, mask: Image, probabilities: Image | None, opened: OpenedImage, folder: Path
    ) -> None:
        write = self._write_planar if opened.preprocessing.rank == 2 else self._write_volume
        write(mask, probabilities, opened, folder)

    def _write_planar(
        self, mask: Image, probabilities: Image | None, opened: OpenedImage, folder: Path
    ) -> None:
        pyramid, scaled, classes = opened.pyramid, opened.scaled, self.task.classes
        writers.write_ome_tiff(folder / "mask.ome.tif", mask, True, opened.name)
        if probabilities:
            names = list(self.task.regions) or classes
            writers.write_ome_tiff(
                folder / _PROBABILITIES[2], probabilities, False, opened.name, names
            )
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
        restored = dense.write_volume(folder / "mask.nii.gz", mask, opened, labels=True)
        affine, reverse = dense.geometry(pyramid)
        writers.write_seg_nrrd(folder / "mask.seg.nrrd", restored, affine, classes, reverse)
        if pyramid.dicom_frames and pyramid.affine is not None:
            writers.write_dicom_seg(folder / _DICOM, restored, pyramid, classes)
        if probabilities:
            dense.write_volume(folder / _PROBABILITIES[3], probabilities, opened, labels=False)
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
