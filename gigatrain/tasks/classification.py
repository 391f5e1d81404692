"""One class for each image."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.data.cases import Case, class_names, report
from gigatrain.engine import trees
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.images.views import Cropped
from gigatrain.models.classifier import Classifier

_CELLS = 256  # along the longer side of a heatmap
_WINDOWS, _SMALLEST_WINDOW = 24, 256  # likewise, and in pixels, where windows are scored alone


@dataclass
class Heatmap:
    values: np.ndarray
    covered: tuple[float, float]  # the image's height and width, in cells
    limits: tuple[float, float]
    meaning: str


class _Explained(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Any:
        return self.classifier.explain(x, _CELLS)


@dataclass
class Classification:
    classes: list[str]

    @staticmethod
    def of(cases: Sequence[Case], table: Path) -> "Classification":
        trained = [case for case in cases if case.split == "train"]
        classes = class_names(trained)
        if len(classes) < 2:
            found = f"only the class '{classes[0]}'" if classes else "no rows"
            raise Error(f"{table} has {found} for training. Add images of at least two classes.")
        unseen = "no training image has the label '{}'. Correct it, or move one to train."
        report(table, [(c.line, unseen.format(c.label)) for c in cases if c.label not in classes])
        return Classification(classes)

    def check_output(self, shapes: Sequence[tuple[int, ...]]) -> None:
        count = len(self.classes)
        if not shapes or shapes[0] not in ((1, count), *[(1, 1)] * (count == 2)):
            raise Error(
                f"The model returns {f'the shape {shapes[0]}' if shapes else 'no tensor'} for one "
                f"image, and there are {count} classes. It must return logits of shape (1, {count}); "
                "name num_classes among the factory's arguments to be given that number."
            )

    def logits(self, output: Any) -> Tensor:
        """The first tensor that a model returns. One logit alone is that of the second class."""
        found = trees.tensors(output)
        self.check_output([tuple(tensor.shape) for tensor in found])
        return F.pad(found[0].float(), (len(self.classes) - found[0].shape[1], 0))

    def loss(self, logits: Tensor, case: Case) -> Tensor:
        target = torch.tensor([self.classes.index(case.label)], device=logits.device)
        return F.cross_entropy(logits, target)

    def metrics(self, cases: Sequence[Case], logits: Sequence[Tensor]) -> dict[str, float]:
        """AUC is the mean, over the classes present, of each against the rest."""
        from sklearn.metrics import accuracy_score, roc_auc_score

        truth = np.array([self.classes.index(case.label) for case in cases])
        # Logarithms keep the order of scores whose probabilities would both round to one.
        scores = torch.cat(list(logits)).double().log_softmax(1).cpu().numpy()
        present = np.unique(truth)
        areas = [roc_auc_score(truth == k, scores[:, k]) for k in present if len(present) > 1]
        return {
            "auc": float(np.mean(areas)) if areas else math.nan,
            "accuracy": float(accuracy_score(truth, scores.argmax(1))),
        }

    def explain(
        self, module: nn.Module, stream: Callable[[nn.Module], Callable], image: Image
    ) -> tuple[Tensor, Heatmap]:
        """The logits and a heatmap. `stream` wraps a module, which then takes images."""
        if not isinstance(module, Classifier):
            return self._by_windows(stream(module), image)
        logits, heat, covered = stream(_Explained(module))(image)
        if module.pooling == "attention":
            values = heat[0, 0].float().cpu().numpy()
            meaning = "Attention, not probability; 1 is the average weight"
            return logits.float(), Heatmap(
                values, covered, (0, np.fmax.reduce(values, None, initial=2)), meaning
            )
        best = int(logits.argmax())
        values = heat[0].float().softmax(0)[best].cpu().numpy()
        meaning = f"Probability of '{self.classes[best]}' from each place alone"
        return logits.float(), Heatmap(values, covered, (0, 1), meaning)

    def _by_windows(self, net: Callable, image: Image) -> tuple[Tensor, Heatmap]:
        """For a network whose insides we do not know."""
        logits = self.logits(net(image))
        best, extent = int(logits.argmax()), image.shape[1:]
        side = max(max(extent) / _WINDOWS, _SMALLEST_WINDOW)
        counts = [max(int(length / side), 1) for length in extent]
        values = np.empty(counts)
        for cell in itertools.product(*map(range, counts)):
            region = [
                (i * n // c, i * n // c + n // c)
                for i, n, c in zip(cell, extent, counts, strict=True)
            ]
            values[cell] = self.logits(net(Cropped(image, tuple(region)))).softmax(1)[0, best]
        meaning = f"Probability of '{self.classes[best]}' from each window alone"
        return logits, Heatmap(values, (counts[0], counts[1]), (0, 1), meaning)
