"""A session: the device, precision, ranks and budget that all calls of a command share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gigatrain.engine.backend.cuda_autocast import cuda_autocast
from gigatrain.engine.backend.devices import Budget, default_device
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.capture import ops
from gigatrain.engine.capture.module_state import buffers_restored, large_buffers
from gigatrain.engine.capture.untiled import Untiled
from gigatrain.engine.execute.decoded import DecodeCache
from gigatrain.engine.execute.progress import OnTile
from gigatrain.engine.execute.sweep import SamplingError
from gigatrain.engine.forecast import Forecast, forecast, plain_need
from gigatrain.engine.ledger import Lease, Ledger, Limits
from gigatrain.engine.plan.planner import Tiled
from gigatrain.engine.precision import autocast
from gigatrain.engine.runner import Runner

Function = Callable[..., Any]  # a module, or a method of one
T = TypeVar("T")


class WholeModel(nn.Module):
    """A method of a module, as a module with the same layers under the same names.

    Plans and errors name this class for operators that belong to none of those layers.
    """

    def __init__(self, method: Any) -> None:
        super().__init__()
        owner = method.__self__
        vars(self).update(
            {key: vars(owner)[key] for key in ("_parameters", "_buffers", "_modules")}
        )
        self.method = method

    def forward(self, *args: Any) -> Any:
        return self.method(*args)


def _state(module: nn.Module) -> set[Tensor]:
    return {*module.parameters(), *module.buffers()}


class Session:
    """Runs and plans modules, and methods of modules, within one budget.

        session = Session(Limits.parse("4GiB"))
        session.load(network)
        forecast = session.plan(network, [image])
        features = session.run(network.encode, [image])

    Each module or method keeps its plans for as long as the network stays loaded. A module with
    the attribute `never_tiled` always runs whole. That is the advice to give if it does not fit.
    """

    def __init__(
        self,
        limits: Limits,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        """`dtype` is that of autocast, and `ranks` share the tiles of each call."""
        self.limits, self.device, self.dtype = limits, device or default_device(), dtype
        self.ranks = ranks or Ranks()
        self.on_tile: OnTile | None = None  # told of each finished tile
        self.upcoming: Iterable[Any] = ()  # the images to decode after a call that names none
        self.load(nn.Module())

    def load(self, network: nn.Module, reserved: int = 0, retries: bool = False) -> None:
        """Move a network to the device. Its weights count in every call, even those left unused.

        `reserved` bytes of the budget are left to the caller, as for an optimizer's state. With
        `retries`, there is also room for the copy of the buffers that `retrying` takes.
        """
        self.network = network.to(self.device)
        self._copied = large_buffers(network, list(network.buffers())) if retries else []
        self._reserved = reserved + sum(buffer.nbytes for buffer in self._copied)
        self._ledger, self._decoded = Ledger(self.limits, self.ranks), DecodeCache()
        self._runners: dict[Function, Runner] = {}

    @property
    def budget(self) -> Budget:
        """The whole budget, settled at first use. To plan for an absent GPU, assign its budget."""
        return self._ledger.budget(self.network, self.device)

    @budget.setter
    def budget(self, budget: Budget) -> None:
        self._ledger.budgets[self.device] = budget

    def autocast(self) -> AbstractContextManager:
        if self.budget.kind != self.device.type and self.dtype:
            return cuda_autocast(self.dtype)
        return autocast(self.device, self.dtype)

    def _runner(self, function: Function, backward_samples: int | None) -> Runner:
        if function not in self._runners:
            module = function if isinstance(function, nn.Module) else WholeModel(function)
            idle = sum(tensor.nbytes for tensor in _state(self.network) - _state(module))
            runner = self._runners[function] = Runner(module, self.limits, self.ranks)
            runner.ledger, runner.decoded = self._ledger, self._decoded
            runner.reserved = self._reserved + idle
        self._runners[function].planner.backward_samples = backward_samples
        return self._runners[function]

    def run(
        self,
        function: Function,
        args: Sequence[Any],
        *,
        backward_samples: int | None = None,
        sink: ops.Opener | None = None,
        upcoming: Iterable[Any] = (),
        part: tuple[int, int] = (0, 1),
        always_tile: bool = False,
    ) -> Any:
        """Return what `function(*args)` does, with images in place of tensors among the `args`.

        Args:
            backward_samples: as in `stream`.
            sink: makes the arrays that returned feature maps are written to.
            upcoming: the images of the next call, which are decoded meanwhile.
            part: for progress, the number of this call from 0, and how many the image takes.
            always_tile: tile even an image that fits whole, so that its background is skipped.
        """
        (number, parts), report = part, self.on_tile

        def on_tile(done: int, tiles: int, share: float) -> None:
            if report:
                report(number * tiles + done, parts * tiles, (number + share) / parts)

        runner = self._runner(function, backward_samples)
        if always_tile:
            runner.always_tile()
        with self.autocast():
            result = runner.run(
                args, on_tile=on_tile, sink=sink, upcoming=upcoming or self.upcoming
            )
        if parts > 1 and runner.last_whole:
            on_tile(1, 1, 1)
        return result

    def plan(
        self,
        function: Function,
        args: Sequence[Any],
        *,
        backward_samples: int | None = None,
        sink: ops.Opener | None = None,
    ) -> Forecast:
        """Forecast what `run` would take now, and raise what it would. Nothing is computed."""
        runner = self._runner(function, backward_samples)
        with self.autocast():
            result = forecast(
                runner.module, args, runner.free_budget(self.device), backward_samples, sink
            )
        return replace(result, idle_bytes=runner.reserved - self._reserved)

    def plan_untiled(self, function: Function, args: Sequence[Any]) -> tuple[Untiled, Budget]:
        """What plain PyTorch would take for a call, and the budget that is free for it."""
        runner = self._runner(function, None)
        with self.autocast():
            return plain_need(runner.module, args, self.budget.kind), runner.free_budget(
                self.device
            )

    def whole_bytes(self, module: nn.Module, args: Sequence[Any]) -> int:
        """The bytes that a `never_tiled` module would take beside the weights, or an error."""
        with self.autocast():
            choice = self._runner(module, None).decide(*args)
        assert not isinstance(choice, Tiled)
        return choice.need.peak

    @contextmanager
    def leaving(self, spare: int) -> Iterator[None]:
        """Plan the calls in this block so that they leave `spare` bytes on the device free."""
        self._ledger.leases.add(lease := Lease(spare))
        try:
            yield
        finally:
            self._ledger.leases.discard(lease)

    def rehearse(
        self,
        function: Function,
        args: Sequence[Any],
        *,
        backward_samples: int | None = None,
        sink: ops.Opener | None = None,
    ) -> bool:
        """Plan a call as the model for calls of a similar size. Returns whether it is tiled."""
        with self.autocast():
            choice = self._runner(function, backward_samples).decide(*args, sink=sink)
        return isinstance(choice, Tiled)

    def fix_plans(self) -> None:
        """Take no more plans as models, so that rounding does not depend on the order of calls."""
        for runner in self._runners.values():
            runner.planner.learning = False

    def try_out(self, function: Function, args: Sequence[Any], sink: ops.Opener | None) -> None:
        """Run a call only to see whether it raises. The buffers stay as they were."""
        with buffers_restored(self.network, always=True):
            self.run(function, args, sink=sink)

    def retrying(self, step: Callable[[], T]) -> T:
        """Run a forward and backward pass. If a whole call runs out of memory, tile and retry."""
        while True:
            try:
                with buffers_restored(self.network, self._copied):
                    return step()
            except RuntimeError as error:
                if not any(runner.learn_from(error) for runner in self._runners.values()):
                    raise

    def take_sampling_error(self) -> SamplingError:
        """The sums over all sampled backward passes since this was last called."""
        sums = [runner.take_sampling_error() for runner in self._runners.values()]
        return SamplingError(sum(pair[0] for pair in sums), sum(pair[1] for pair in sums))
