"""Predicts a segmentation, and writes it."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.data.inputs import PreparedImage
from gigatrain.engine import Session, scratch_folder
from gigatrain.errors import Error
from gigatrain.images import preview, writers
from gigatrain.images.image import Image, Region, View, pieces
from gigatrain.images.masks.components import cleaned
from gigatrain.images.masks.labels import IGNORED, Relabelled
from gigatrain.images.masks.layers import Layers, class_counts
from gigatrain.images.planes import planes_page
from gigatrain.images.storage.arrays import OnDisk
from gigatrain.images.views.masked import masked_like
from gigatrain.tasks.dense.averaging import MappedOutput, output_of
from gigatrain.tasks.dense.outputs import (
    geometry,
    voxel_millilitres,
    write_volume,
)
from gigatrain.tasks.finding_files import write_findings
from gigatrain.tasks.prediction import Inference, Prediction, Result, save_preview
from gigatrain.tasks.segmentation.channels import Channels, Exclusive
from gigatrain.tasks.segmentation.findings import findings_of, labels_and_scores, split_scores
from gigatrain.tasks.segmentation.ranking import Rounded

if TYPE_CHECKING:
    from gigatrain.tasks.segmentation.task import Segmentation

log = logging.getLogger("gigatrain")

_PROBABILITIES = {2: "probabilities.ome.tif", 3: "probabilities.nii.gz"}
_DICOM = "mask.dcm"


class _AsValues(View):
    """Class numbers as the values that the user's masks have for them."""

    def __init__(self, mask: Image, values: Sequence[int]) -> None:
        super().__init__(mask, dtype=np.result_type(*map(np.min_scalar_type, values)))
        self._values = np.array(values, self.dtype)

    def _read(self, region: Region) -> np.ndarray:
        return self._values[self._source._read(region)]


class MaskPredictor:
    has_values: ClassVar[bool] = True

    def __init__(self, task: "Segmentation", network: nn.Module) -> None:
        self.task, self._probabilities, channels = task, task.to_average(network), task.channels
        self._classes = MappedOutput(network, channels.count, partial(_class_numbers, channels))
        self._scored = MappedOutput(network, channels.count, labels_and_scores)

    def predict(
        self,
        images: Sequence[PreparedImage],
        covariates: Sequence[str],
        session: Session,
        options: Inference,
        files: bool,
    ) -> Result:
        (opened,) = images
        _smallest(opened, options.min_size)  # or it raises, before any work
        mask, probabilities = self._run(opened, session, options, files)
        return self._result(opened, mask, probabilities, options, files)

    def from_probabilities(
        self, opened: PreparedImage, probabilities: Image, options: Inference
    ) -> Result:
        """The result, with its files, for probabilities that another call has computed."""
        mask = _likeliest(probabilities, self.task.channels)
        return self._result(opened, mask, probabilities, options, files=True)

    def _result(
        self,
        opened: PreparedImage,
        mask: Image,
        probabilities: Image | None,
        options: Inference,
        files: bool,
    ) -> Result:
        view, classes = opened.scaled.image, self.task.classes
        mask, smallest = masked_like(view, mask, 0), _smallest(opened, options.min_size)
        if smallest or options.largest:
            mask = self._cleaned(mask, smallest, options.largest)
        counts = class_counts(mask)
        pixels = {name: float(counts.get(k, 0)) for k, name in enumerate(classes)}
        present = ";".join(name for name in classes[1:] if pixels[name])
        result = Prediction(
            present, values=pixels, image=mask, millilitres=self._volumes(mask, opened)
        )
        kept = (
            masked_like(view, probabilities, 0) if probabilities and options.probabilities else None
        )
        write = self._write_planar if opened.preprocessing.rank == 2 else self._write_volume

        def write_all(folder: Path) -> None:
            assert probabilities is not None
            write(mask, kept, opened, folder)
            findings = findings_of(self.task, opened, mask, probabilities)
            write_findings(folder, findings, opened.pyramid, _origin(opened))

        return Result(result, writers=[write_all] if files else (), probabilities=kept)

    def _run(
        self, opened: PreparedImage, session: Session, options: Inference, files: bool
    ) -> tuple[Image, Image | None]:
        """The mask, and as much of the probabilities as is needed: all, the highest or none."""
        image, channels = opened.normalized, self.task.channels
        needs_all = options.mirror or options.windows or options.probabilities
        if not needs_all and not files:
            return output_of(self._classes, image, session, options, True), None
        if not needs_all and isinstance(channels, Exclusive):
            return split_scores(output_of(self._scored, image, session, options, True))
        probabilities = output_of(self._probabilities, image, session, options, True)
        return _likeliest(probabilities, channels), probabilities

    def _cleaned(self, mask: Image, smallest: float, largest: bool) -> Image:
        """The mask without its small components, or with only the largest of each class."""
        clean = partial(cleaned, min_pixels=smallest, largest=largest, folder=scratch_folder(None))
        if self.task.independent:
            layers = [clean(layer, layer) for layer in self.task.channels.layers(mask)]
            return Layers(mask._name, layers, mask.spacing)
        # The classes of regions lie inside each other, and are one lesion.
        whole = Relabelled(mask, {n: min(n, 1) for n in range(IGNORED)})
        return clean(mask, whole if self.task.regions else mask)

    def _volumes(self, mask: Image, opened: PreparedImage) -> dict[str, float]:
        """The millilitres of each class and region."""
        if not mask.spacing or len(mask.spacing) != 3:
            return {}
        voxel = math.prod(mask.spacing) / 1000
        if self.task.own_grid:
            mask, voxel = opened.restored(mask, True), voxel_millilitres(opened.pyramid)
        members = {name: [n] for n, name in enumerate(self.task.classes) if n} | self.task.regions
        counts = class_counts(mask)
        return {name: voxel * sum(counts.get(n, 0) for n in own) for name, own in members.items()}

    def _as_values(self, mask: Image) -> Image:
        return _AsValues(mask, self.task.values) if self.task.values else mask

    def _write_planar(
        self, mask: Image, probabilities: Image | None, opened: PreparedImage, folder: Path
    ) -> None:
        pyramid, scaled, classes = opened.pyramid, opened.scaled, self.task.classes

        def write(name: str, image: Image, labels: bool, channels: Sequence[str] = ()) -> None:
            if self.task.writes_stored_size(opened, labels):
                image = opened.restored(image, labels)
            image = image if labels else Rounded(image)
            writers.write_ome_tiff(folder / name, image, labels, opened.name, channels)

        write(
            "mask.ome.tif",
            self._as_values(mask),
            True,
            classes[1:] if self.task.independent else (),
        )
        if probabilities:
            write(_PROBABILITIES[2], probabilities, False, self.task.channel_names)
        scale, path = pyramid.grid(opened.preprocessing.spacing)[1], folder / "annotations.geojson"
        if (side := writers.write_geojson(path, mask, classes, scale, _origin(opened))) > 1:
            log.warning(
                "%s: the mask is so intricate that its outlines are %d times coarser", path, side
            )
        backdrop = preview.Backdrop(pyramid, scaled.image, scaled.tones)
        right = backdrop.with_labels(mask)
        save_preview(folder, preview.page(opened.name, backdrop.plain, right, classes=classes))

    def _write_volume(
        self, mask: Image, probabilities: Image | None, opened: PreparedImage, folder: Path
    ) -> None:
        pyramid, scaled, classes = opened.pyramid, opened.scaled, self.task.classes
        restored, (affine, reverse) = opened.restored(mask, labels=True), geometry(pyramid)
        write_volume(folder / "mask.nii.gz", self._as_values(restored), pyramid)
        writers.write_seg_nrrd(
            folder / "mask.seg.nrrd", restored, affine, classes, reverse, self.task.values
        )
        if pyramid.dicom_frames and pyramid.affine is not None:
            writers.write_dicom_seg(folder / _DICOM, restored, pyramid, classes)
        if probabilities:
            probabilities = Rounded(opened.restored(probabilities, labels=False))
            write_volume(folder / _PROBABILITIES[3], probabilities, pyramid)
        page = planes_page(opened.name, pyramid, scaled.image, scaled.tones, mask, classes)
        save_preview(folder, page)


def _class_numbers(channels: Channels, logits: Tensor) -> Tensor:
    return channels.labels(logits).to(torch.uint8)


def _origin(opened: PreparedImage) -> Sequence[int]:
    """The stored pixel that the coordinates of GeoJSON count from."""
    return (0, 0) if opened.preprocessing.masks.origin == "image" else opened.pyramid.bounds


def _smallest(opened: PreparedImage, size: float) -> float:
    """The pixels in a component of `size` mL, or in 2D of `size` mm²."""
    spacing = opened.scaled.image.spacing
    if size and not spacing:
        raise Error("It has no spacing, which --min-size needs. State it with source_spacing.")
    return size and size * (1000 if len(spacing or ()) == 3 else 1) / math.prod(spacing or ())


def _likeliest(probabilities: Image, channels: Channels) -> Image:
    shape = channels.label_channels, *probabilities.shape[1:]
    mask = OnDisk(shape, np.uint8, probabilities.spacing, scratch_folder(None))
    for region, values in pieces(probabilities):
        mask.write(
            region, channels.labels(channels.logits(torch.from_numpy(values)[None]))[0].numpy()
        )
    return mask
