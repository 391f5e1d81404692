"""An objective turns a batch into losses. `fit` runs its calls, and estimates plan them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gigatrain.data.samples import Batch
from gigatrain.distributed.job import Job
from gigatrain.engine import Session
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.tasks.records import Record


class Call(NamedTuple):
    """One call of the engine."""

    function: Callable[..., Any]  # a module, or a method of one
    images: Sequence[Any]
    gradients: bool
    backward_samples: int | None = None
    sink: Callable[..., Any] | None = None
    cached: bool = False  # whether its result is kept, so that only the first epoch makes it
    spare: int = 0  # the bytes that it leaves free for a call that runs before its backward pass

    @property
    def name(self) -> str:
        """The first image's name, for messages."""
        return getattr(self.images[0], "_name", "The batch")

    @property
    def batch(self) -> int:
        first = self.images[0]
        return len(first) if isinstance(first, Tensor) else first.batch

    @property
    def extent(self) -> tuple[int, ...]:
        first = self.images[0]
        return tuple(first.shape[2 if isinstance(first, Tensor) else 1 :])

    @property
    def foreground_share(self) -> float:
        return getattr(self.images[0], "_foreground_share", 1)


class Objective(ABC):
    module: nn.Module  # all that is trained: the network, and any critics
    reserved = 0  # bytes on the device that it needs between its calls
    caches_features = False

    @abstractmethod
    def calls(self, batch: Batch, training: bool, session: Session) -> list[Call]:
        """The calls that `losses` or `validate` makes for the batch. Nothing is computed."""

    @abstractmethod
    def losses(self, batch: Batch, session: Session, following: Batch | None) -> Tensor:
        """The training loss of each case. The `following` batch is read meanwhile."""

    @abstractmethod
    def validate(
        self, batch: Batch, session: Session, following: Batch | None
    ) -> list[tuple[float, Record]]:
        """The loss and the record of each case. Only cases of feature vectors come in batches."""

    @abstractmethod
    def as_module(self, batch: Batch) -> tuple[nn.Module, list[Image]]:
        """For `verify`: a module that returns an output and a case's loss, and its images."""

    def check_output(self, shapes: Sequence[tuple[int, ...]], batch: int) -> None:  # noqa: B027
        """Raise if a call's outputs have the wrong shapes."""

    def calibrate(self, batches: Sequence[Batch], session: Session, job: Job) -> None:  # noqa: B027
        """Measure what the network needs to know of the training images."""


def require_finite(*values: Tensor) -> None:
    if not all(value.isfinite().all() for value in values):
        raise Error(
            "the model's output is not finite. Lower train.lr, or set train.precision to fp32. "
            "The best epoch so far is kept."
        )
