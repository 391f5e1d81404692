"""`load`: a trained model, ready to predict."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from gigatrain.config.schema import Memory
from gigatrain.data.cases import Case, ImageFiles
from gigatrain.data.covariates import covariate_text
from gigatrain.distributed.job import Job
from gigatrain.errors import Error
from gigatrain.images.opening import Spacing
from gigatrain.infer.ensemble import load_model
from gigatrain.infer.finding import Stated
from gigatrain.infer.model import Model, prediction_memory
from gigatrain.store.run import Run, members_of
from gigatrain.tasks.prediction import Prediction


class Trained:
    """A trained model, as `load` returns it.

    Attributes:
        module: the plain trained network, in eval mode. It takes normalised images. Of an
            ensemble, it is an `nn.ModuleList` of the networks.
        classes: the names of its outputs, in order.
    """

    def __init__(self, model: Model, memory: Memory) -> None:
        self._model, self._memory, self._session = model, memory, model.session(Job(), memory)
        self.module, self.classes = model.network.module, model.task.classes

    def predict(
        self,
        path: str | os.PathLike | Sequence[str | os.PathLike],
        *,
        source_mpp: float | None = None,
        source_spacing: Spacing | None = None,
        foreground: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
        covariates: Mapping[str, object] | None = None,
    ) -> Prediction:
        """Predict an image, read as in training, and on a GPU in the run's precision.

        The result has `prediction` and, by task, `probabilities`, `values` or a lazy `image`.
        If a pooled model has a dense head, `dense` has that result for each image.
        `source_mpp` or `source_spacing` overrides the file's resolution. `foreground` is the
        image's mask, for a model that was trained with masks. For a model of bags, `path` and
        `foreground` may be lists, and so may `path` for an image with a file for each
        channel, in the order of `data.image`. `covariates` go by column, and None is a missing
        value.
        """
        given, stated = _paths(path), Stated(source_mpp, source_spacing)
        count = min(len(self._model.preprocessing.channel_files), len(given)) or 1
        paths = [tuple(given[first : first + count]) for first in range(0, len(given), count)]
        masks: Sequence[Path | None] = _paths(foreground) if foreground else [None] * len(paths)
        if not paths or len(masks) != len(paths):
            raise Error("Give at least one image, and with `foreground` a mask for each.")
        pairs = zip(paths, masks, strict=True)
        images = tuple(stated.applied(ImageFiles(one, foreground=mask)) for one, mask in pairs)
        model, cells = self._current_model(), dict(covariates or {})
        model.check_covariates(cells)
        case = Case(0, images, covariates=tuple(covariate_text(cells[k]) for k in model.covariates))
        model.check(case)
        has_head = bool(model.task.mask_classes) and not model.task.outputs.dense
        return model.predict(model.open(case), self._session, files=has_head).prediction

    def _current_model(self) -> Model:
        """The model, rebuilt if the caller has replaced `module` or moved it to another device."""
        model = self._model.with_module(self.module)
        device = next(self.module.parameters(), torch.empty(0)).device
        if model is not self._model or device != self._session.device:
            self._model, self._session = model, model.session(Job(device=device), self._memory)
        return model


def _paths(given: str | os.PathLike | Sequence[str | os.PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def load(
    run_folder: str | os.PathLike | Sequence[str | os.PathLike],
    *,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    trust_code: bool = False,
) -> Trained:
    """Load the best epoch of a run, on the GPU if there is one.

        model = gigatrain.load("runs/slides")
        model.predict("slide.svs").probabilities

    Args:
        run_folder: a run, or a results folder of nnU-Net. A list of runs, or a run of several
            folds, is an ensemble.
        memory: the budget of `predict` on the device; by default a share of what is free.
        host_memory: the same for feature maps in RAM. On a CPU, `memory` alone is all there is.
        trust_code: allow a `file.py:factory` that you have not trained with on this machine.
    """
    given = [run_folder] if isinstance(run_folder, str | os.PathLike) else run_folder
    runs = members_of([Run.open(Path(path)) for path in given])
    return Trained(load_model(runs, trust_code), prediction_memory(memory, host_memory))
