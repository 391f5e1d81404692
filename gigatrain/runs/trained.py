"""`load`: a trained model, ready to predict."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gigatrain.config.schema import Memory
from gigatrain.engine.devices import default_device
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.opening import open_pyramid
from gigatrain.images.pyramid import Pyramid
from gigatrain.runs import folder
from gigatrain.runs.setup import blamed_on, streamed
from gigatrain.tasks.classification import Classification, Heatmap


@dataclass(frozen=True)
class Prediction:
    prediction: str  # the likeliest class
    probabilities: dict[str, float]


class Trained:
    """What `load` returns.

    Attributes:
        module: the plain trained network, in eval mode. It takes normalised images.
        classes: the names of its outputs, in order.
    """

    def __init__(
        self, card: folder.Card, module: nn.Module, memory: Memory, fingerprint: str
    ) -> None:
        self.module, self.classes = module, card.classes
        self._card, self._task, self._memory = card, Classification(card.classes), memory
        self._fingerprint = fingerprint
        self._on_tile: Callable[[int, int, float], None] | None = None

    def predict(
        self,
        path: str | os.PathLike,
        *,
        source_mpp: float | None = None,
        foreground: str | os.PathLike | None = None,
    ) -> Prediction:
        """Classify an image, read as in training.

        `source_mpp` overrides the file's resolution. `foreground` is the image's mask, for a
        model that was trained with masks.
        """
        with torch.no_grad(), blamed_on(path):
            image = self._view(open_pyramid(Path(path), source_mpp), foreground)
            return self._prediction(self._task.logits(self._stream(self.module)(image)))

    def _explain(self, pyramid: Pyramid, foreground: Path | None) -> tuple[Prediction, Heatmap]:
        with torch.no_grad(), blamed_on(pyramid.levels[0]._name):
            image = self._view(pyramid, foreground)
            logits, heatmap = self._task.explain(self.module, self._stream, image)
            return self._prediction(logits), heatmap

    def _view(self, pyramid: Pyramid, foreground: str | os.PathLike | None) -> Image:
        image = self._card.preprocessing.masked(pyramid, Path(foreground) if foreground else None)
        self._card.preprocessing.warn_of_scale(image)
        return image

    def _stream(self, module: nn.Module) -> Callable[[Image], Any]:
        net, how = streamed(module, self._memory), self._card.preprocessing
        net._on_tile = self._on_tile
        return lambda image: net(image.normalized(how.mean, how.std))

    def _prediction(self, logits: Tensor) -> Prediction:
        if not torch.isfinite(logits).all():
            raise Error("The model's output is not finite. Look for NaN values in the image.")
        shares = logits[0].double().softmax(0).tolist()
        return Prediction(
            self.classes[int(logits.argmax())], dict(zip(self.classes, shares, strict=True))
        )


def load(
    run_folder: str | os.PathLike, *, memory: int | str | None = None, trust_code: bool = False
) -> Trained:
    """Load the best epoch of a run, on the GPU if there is one.

        model = gigatrain.load("runs/slides")
        model.predict("slide.svs").probabilities

    Args:
        memory: the budget of `predict` on the device; by default a share of what is free.
        trust_code: allow a `file.py:factory` that you have not trained with on this machine.
    """
    run = Path(run_folder)
    card, module = folder.read_network(run, trust_code)
    folder.load_state(run, module)
    budget = Memory.model_construct(device=memory)  # type: ignore[arg-type]
    return Trained(card, module.to(default_device()).eval(), budget, folder.fingerprint(run))
