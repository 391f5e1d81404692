"""What classification, regression and survival share: a few numbers for each case."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.config.schema import Config
from gigatrain.data.cases import IGNORE, Case
from gigatrain.data.covariates import Covariate, check_covariates, fit_covariates
from gigatrain.data.dataset import Dataset
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.problems import Problems
from gigatrain.engine.backend import trees
from gigatrain.engine.ir.graph import wide
from gigatrain.errors import Error
from gigatrain.models.bags import BagMember
from gigatrain.models.classifier import Classifier
from gigatrain.tasks.base.heatmaps import PooledPredictor
from gigatrain.tasks.base.prediction import table_cells
from gigatrain.tasks.base.task import NetworkMaker, Records, Task

CHOOSE_SPLIT = "Add patients, or choose the sides in a column 'split'."


class Pooled(Task):
    predictor: ClassVar[type[PooledPredictor]]

    bags: bool = False
    covariates: list[Covariate] = []

    def for_training(self, config: Config, dataset: Dataset) -> Self:
        self.bags = bool(config.data.bag)
        self.covariates = fit_covariates(config.data.covariates or (), dataset.all_cases)
        return super().for_training(config, dataset)

    def for_table(self, config: Config) -> Self:
        if config.data.bag and not self.bags:
            raise Error("The model was trained without bags. Use data.score_by, not data.bag.")
        return self

    @property
    def pools_bags(self) -> bool:
        return self.bags

    @property
    def used_covariates(self) -> Sequence[Covariate]:
        return self.covariates

    def check(self, cases: Sequence[Case], problems: Problems) -> None:
        check_covariates(self.covariates, cases, problems)

    def objective(
        self, module: nn.Module, make: NetworkMaker, config: Config, preprocessing: Preprocessing
    ) -> nn.Module:
        if not (self.bags or self.covariates):
            return module
        assert isinstance(module, Classifier)
        return BagMember(module)

    def truth(self, case: Case) -> np.ndarray:
        """What the scores should be; NaN where that is unknown."""
        raise NotImplementedError

    def scores(self, logits: Tensor) -> Tensor:
        """Probabilities or values, from logits whose first dimension is the outputs."""
        raise NotImplementedError

    def case_losses(self, logits: Tensor, truth: np.ndarray) -> Tensor:
        """A loss for each case. Both arguments are (cases, outputs)."""
        raise NotImplementedError

    def chosen_loss(self, logits: Tensor, truth: np.ndarray) -> Tensor:
        """One case's loss by `train.loss`. Both arguments are (outputs,)."""
        raise Error("This task has only its own loss. Leave out train.loss.")

    def logit_counts(self) -> list[int]:
        """How many logits the model may return for a case."""
        return [self.outputs]

    def label_warnings(self, cases: Sequence[Case]) -> Iterator[str]:
        """This default suits tasks with a column for each output."""
        for side in ("val", "test"):
            columns = zip(*(case.labels for case in cases if case.split == side), strict=True)
            pairs = zip(self.classes, columns, strict=False)
            if constant := [name for name, column in pairs if len(set(column) - {IGNORE}) < 2]:
                names = "', '".join(constant)
                yield f"'{names}' never varies in {side}, so its score says little. {CHOOSE_SPLIT}"

    def check_output(self, shapes: Sequence[tuple[int, ...]], batch: int = 1) -> None:
        if not shapes or shapes[0] not in [(batch, count) for count in self.logit_counts()]:
            found = f"the shape {shapes[0]}" if shapes else "no tensor"
            images = "one image" if batch == 1 else f"{batch} images"
            raise Error(
                f"The model returns {found} for {images}. It must return logits of shape "
                f"({batch}, {self.outputs}); name num_classes among the factory's arguments to be "
                "given that number."
            )

    def logits(self, output: Any, batch: int = 1) -> Tensor:
        """(batch, outputs), from the model's first tensor. A single logit is the second class's."""
        found = trees.tensors(output)
        self.check_output([tuple(tensor.shape) for tensor in found], batch)
        logits = found[0].to(wide(found[0].dtype))
        return nn.functional.pad(logits, (self.outputs - logits.shape[1], 0))

    def loss(self, output: Any, cases: Sequence[Case]) -> tuple[Tensor, Tensor]:
        logits = self.logits(output, len(cases))
        truth = np.stack([self.truth(case) for case in cases])
        if self._loss is None:
            losses = self.case_losses(logits, truth)
        else:
            losses = torch.stack(list(map(self.chosen_loss, logits, truth)))
        return losses, torch.stack([self.scores(row) for row in logits.double()])

    @property
    def widths(self) -> tuple[int, int]:
        """The lengths of a case's `truth` and of its `scores`."""
        return self.outputs, self.outputs

    def grouped(self, cases: Sequence[Case], records: Records) -> tuple[np.ndarray, np.ndarray]:
        """The truth and the mean scores, a row for each group that is scored as one."""
        groups = defaultdict(list)
        for number, case in enumerate(cases):
            groups[case.group or number].append(number)
        truth = [np.fmax.reduce([self.truth(cases[i]) for i in g]) for g in groups.values()]
        scores = [np.mean([records[i] for i in group], 0) for group in groups.values()]
        return np.reshape(truth, (-1, self.widths[0])), np.reshape(scores, (-1, self.widths[1]))

    def describe(self, case: Case, record: np.ndarray) -> dict[str, Any]:
        prediction = self.predictor(self).from_scores(record)
        return {"label": ";".join(case.labels)} | table_cells(prediction, exact=True)
