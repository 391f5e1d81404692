"""Predicts a translation, and writes it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import nn

from gigatrain.data.inputs import PreparedImage
from gigatrain.engine import Session
from gigatrain.images import preview
from gigatrain.images.image import Image, Region, View
from gigatrain.images.writers import write_ome_tiff
from gigatrain.tasks.dense.averaging import MappedOutput, output_of
from gigatrain.tasks.dense.outputs import write_volume
from gigatrain.tasks.prediction import Inference, Prediction, Result, save_preview

if TYPE_CHECKING:
    from gigatrain.tasks.translation.task import Translation


class _AsTargetValues(View):
    """An averaged output in the range and dtype of the target files."""

    def __init__(self, output: Image, task: "Translation") -> None:
        super().__init__(output, dtype=task.dtype)
        self._task = task

    def _read(self, region: Region) -> np.ndarray:
        return self._task.target_values(torch.from_numpy(self._source._read(region))).numpy()


class TranslationPredictor:
    has_values: ClassVar[bool] = False

    def __init__(self, task: "Translation", network: nn.Module) -> None:
        self.task, self._raw = task, task.to_average(network)
        self._finished = MappedOutput(network, task.channels, task.target_values)

    def predict(
        self,
        images: Sequence[PreparedImage],
        covariates: Sequence[str],
        session: Session,
        options: Inference,
        files: bool,
    ) -> Result:
        (opened,), network = images, self._raw if options.windows else self._finished
        image = output_of(network, opened.normalized, session, options, False)
        image = _AsTargetValues(image, self.task) if options.windows else image
        writers = [partial(self._write, image, opened)] if files else []
        return Result(Prediction(image=image), writers=writers)

    def _write(self, image: Image, opened: PreparedImage, folder: Path) -> None:
        # Without a resolution, nothing would tell a viewer how a smaller image lies on the file.
        placed = opened.restored(image, labels=False) if opened.preprocessing.scale else image
        write_ome_tiff(folder / "translated.ome.tif", placed, False, opened.name)
        if opened.preprocessing.rank == 3:
            restored = opened.restored(image, labels=False)
            write_volume(folder / "translated.nii.gz", restored, opened.pyramid)
        backdrop = preview.Backdrop(opened.pyramid, opened.scaled.image, opened.scaled.tones)
        right = backdrop.picture(image, replace(self.task.tones, clip=True))
        save_preview(folder, preview.page(opened.name, backdrop.plain, right, "Translated"))
