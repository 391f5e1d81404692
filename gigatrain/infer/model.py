"""A trained model. `Model.predict` serves `predict`, `evaluate`, `load`, reports and ensembles."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from gigatrain.config.schema import Memory
from gigatrain.data.cases import Case
from gigatrain.data.covariates import encode
from gigatrain.data.inputs import PreparedImage, open_case
from gigatrain.distributed.job import Job
from gigatrain.engine import Session, default_device, inference_dtype
from gigatrain.errors import Error
from gigatrain.failures import errors_naming
from gigatrain.images.image import Image
from gigatrain.store.run import Run
from gigatrain.tasks import Task
from gigatrain.tasks.dense.task import Dense
from gigatrain.tasks.network import Network
from gigatrain.tasks.pooled.frozen import is_frozen
from gigatrain.tasks.prediction import Inference, Result


class OpenCase(NamedTuple):
    case: Case
    images: Sequence[PreparedImage]


class Model:
    def __init__(
        self, task: Task, network: Network, runs: Sequence[Run] = (), caches_features: bool = False
    ) -> None:
        """Wrap a network stored in `runs`. `caches_features` is as in `Task.predictor`."""
        self.task, self.network, self.runs = task, network, runs
        self.preprocessing = network.preprocessing
        self.predictor = task.predictor(network, caches_features)
        self._caches_features = caches_features and is_frozen(network)
        self.options = task.inference if isinstance(task, Dense) else Inference()

    def with_module(self, module: nn.Module) -> "Model":
        """The model with another network in place of its own."""
        if module is self.network.module:
            return self
        return Model(self.task, replace(self.network, module=module), self.runs)

    def session(self, job: Job, memory: Memory) -> Session:
        """A session in the runs' precision, with the network loaded."""
        precisions = {run.precision for run in self.runs}
        precision = precisions.pop() if len(precisions) == 1 else "fp32"
        session = job.session(memory, inference_dtype(precision, job.device.type))
        session.load(self.network.module)
        return session

    @property
    def covariates(self) -> list[str]:
        """The names of a case's covariates, in order."""
        return [covariate.name for covariate in self.task.used_covariates]

    def check_covariates(self, names: Collection[str]) -> None:
        if set(names) == set(self.covariates):
            return
        if not self.covariates:
            raise Error("The model takes no covariates. Leave them out.")
        raise Error(
            f"The model takes the covariates {', '.join(self.covariates)}. Give a table with those "
            "columns, or in Python `covariates` with those keys. An empty cell, or None, is a "
            "missing value."
        )

    def check(self, case: Case) -> None:
        """Raise unless the model takes so many images together, and these covariates."""
        if len(case.images) > 1 and not self.task.pools_bags:
            raise Error("The model was trained without data.bag. Give it one image at a time.")
        self.check_covariates(self.covariates[: len(case.covariates)])
        encode(self.task.used_covariates, case.covariates)  # or it raises

    def open(self, case: Case) -> OpenCase:
        """Open the case's files as the training images were opened."""
        preprocessing = self.preprocessing
        read = (
            replace(f, source=preprocessing.source, alpha=preprocessing.alpha) for f in case.images
        )
        inputs = open_case(replace(case, images=tuple(read)), preprocessing.orientation)
        return OpenCase(case, [PreparedImage.of(opened, preprocessing) for opened in inputs])

    def first_input(self, opened: OpenCase) -> list[Image]:
        """The images to decode ahead for a case: none, if its features may be in the cache."""
        return [] if self._caches_features else [opened.images[0].normalized]

    @torch.no_grad()
    def predict(self, opened: OpenCase, session: Session, files: bool = False) -> Result:
        """Predict a case. With `files`, which can take more work, it can be written and drawn."""
        case, images = opened
        with errors_naming(", ".join(str(image.path) for image in case.images)):
            return self.predictor.predict(images, case.covariates, session, self.options, files)


def prediction_memory(memory: int | str | None, host_memory: int | str | None = None) -> Memory:
    """The budgets for the arguments of `load`. On a CPU, `memory` alone is all there is."""
    if host_memory is None and memory is not None and default_device().type == "cpu":
        host_memory = 0
    return Memory.model_construct(device=memory, host=host_memory)
