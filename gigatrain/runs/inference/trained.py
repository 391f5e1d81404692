"""`load`: a trained model, ready to predict."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from gigatrain.data.covariates import covariate_text
from gigatrain.errors import Error
from gigatrain.images.opening import Spacing
from gigatrain.runs.inference.ensemble import load_models
from gigatrain.runs.inference.model import LoadedModel
from gigatrain.tasks.base.prediction import Prediction


class Trained:
    """What `load` returns.

    Attributes:
        module: the plain trained network, in eval mode. It takes normalised images. Of an
            ensemble, it is an `nn.ModuleList` of the networks.
        classes: the names of its outputs, in order.
    """

    def __init__(self, model: LoadedModel) -> None:
        self.module, self.classes = model.module, model.card.classes
        self._model = model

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
        `source_mpp` or `source_spacing` overrides the file's resolution. `foreground` is the
        image's mask, for a model that was trained with masks. For a model of bags, `path` and
        `foreground` may be lists, and so may `path` for an image with a file for each
        channel, in the order of `data.image`. `covariates` go by column, and None is a missing
        value.
        """
        model, given = self._model, _paths(path)
        count = min(len(model.card.preprocessing.channel_files), len(given)) or 1
        paths = [given[first : first + count] for first in range(0, len(given), count)]
        masks: Sequence[Path | None] = _paths(foreground) if foreground else [None] * len(paths)
        if not paths or len(masks) != len(paths):
            raise Error("Give at least one image, and with `foreground` a mask for each.")
        cells = {name: covariate_text(value) for name, value in dict(covariates or {}).items()}
        model.check_case(len(paths), cells)
        model.module = self.module  # the caller may have replaced it
        pairs = zip(paths, masks, strict=True)
        images = [model.open(one, source_mpp, source_spacing, mask) for one, mask in pairs]
        return model.predict(images, cells, False)[0]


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
        run_folder: a run. A list of runs, or a run of several folds, is an ensemble.
        memory: the budget of `predict` on the device; by default a share of what is free.
        host_memory: the same for feature maps in RAM. On a CPU, `memory` alone is all there is.
        trust_code: allow a `file.py:factory` that you have not trained with on this machine.
    """
    given = [run_folder] if isinstance(run_folder, str | os.PathLike) else run_folder
    return Trained(load_models(list(map(Path, given)), memory, host_memory, trust_code))
