"""Runs the calls of one module, each untiled or by a plan, as the planner decides."""

import logging
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from gigatrain.engine.backend import devices, internals, rank_checks, trees
from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.capture import module_state, ops
from gigatrain.engine.execute.decoded import DecodeCache
from gigatrain.engine.execute.progress import OnTile
from gigatrain.engine.execute.start import prepare_call, run_whole
from gigatrain.engine.execute.sweep import SamplingError
from gigatrain.engine.execute.tile_size import TileSizeLimit
from gigatrain.engine.execute.watch import OverBudget
from gigatrain.engine.ir.inputs import Arguments, find_arguments
from gigatrain.engine.ledger import Lease, Ledger, Limits
from gigatrain.engine.plan.advice import advice
from gigatrain.engine.plan.plan import Plan
from gigatrain.engine.plan.planner import Planner, Tiled
from gigatrain.engine.plan.whole import Whole
from gigatrain.errors import UnsupportedModel
from gigatrain.units import format_shape

log = logging.getLogger("gigatrain")

_WASTEFUL = 4  # times the work of plain PyTorch


def warn_if_wasteful(
    plan: Plan, extent: tuple[int, ...], budget: Budget, find_advice: Callable[[], list[str]]
) -> bool:
    """Warn if the plan repeats too much work, unless tiles are forced. Return whether it did."""
    wasteful = plan.work_ratio > _WASTEFUL and budget.tile is None
    if wasteful:
        size, ratio = format_shape(extent), plan.work_ratio
        fact = f"A {size} image takes {ratio:.1f} times the work of plain PyTorch."
        log.warning("%s", " ".join([fact, *find_advice()]))
    return wasteful


class Runner:
    """The executor of one module's calls, used by `stream` and by a `Session`."""

    def __init__(
        self,
        module: nn.Module,
        limits: Limits,
        ranks: Ranks | None = None,
        reserved: int = 0,
        backward_samples: int | None = None,
    ) -> None:
        """`reserved` device bytes are left to the caller, as for an optimizer's state."""
        self.module, self.ranks, self.reserved = module, ranks or Ranks(), reserved
        self.ledger = Ledger(limits, self.ranks)
        self.planner, self.decoded = Planner(module, backward_samples), DecodeCache()
        self._sampling_error = SamplingError()
        self.size_limit = TileSizeLimit()
        self.last_plan: Plan | None = None
        self.last_whole: Whole | None = None
        self._weights_checked = self._warned = False
        self._too_large = math.inf  # pixels of an image that was tried whole, and went over budget

    def __reduce__(self) -> tuple:
        """A copy starts afresh, without budgets or plans."""
        ledger, samples = self.ledger, self.planner.backward_samples
        return Runner, (self.module, ledger.limits, self.ranks, self.reserved, samples)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs)

    def run(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        *,
        on_tile: OnTile | None = None,
        sink: ops.Opener | None = None,
        upcoming: Iterable[Any] = (),
    ) -> Any:
        """Call the module and return its result.

        `sink` makes the arrays that returned feature maps are written to. The `upcoming` images,
        those of the next call, are decoded meanwhile.
        """
        self.ledger.clear_caches()
        arguments = find_arguments(self.module, args, kwargs or {})
        facts = [(i.layout, i.dtype, i.identity) for i in arguments.inputs]
        rank_checks.check_alike(self.ranks, "inputs", facts, trees.tensors(arguments.original))
        rank_checks.copy_from_first(self.ranks, self.ledger.unshared)
        if not self._weights_checked:
            state = trees.tensors(list(self.module.state_dict().values()))
            rank_checks.check_alike(self.ranks, "weights", len(state), state)
            self._weights_checked = True
        with rank_checks.synced_rng(self.ranks, arguments.device):
            result = self._run(arguments, on_tile, sink)
        # A rank that shares a call reads only its part of an image, which is not planned yet.
        self.decoded.read_ahead(upcoming if self.ranks.size == 1 or self.last_whole else ())
        return result

    def always_tile(self) -> None:
        """Tile even an image that fits whole, so that its background is never computed."""
        self._too_large = 0

    def budget(self, device: torch.device) -> Budget:
        return self.ledger.budget(self.module, device)

    def free_budget(self, device: torch.device) -> Budget:
        return self.ledger.free(self.module, device, self.reserved)

    def decide(self, *args: Any, sink: ops.Opener | None = None) -> Whole | Tiled:
        """The decision on how a call would run now. The planner caches it."""
        arguments = find_arguments(self.module, args, {})
        return self._decide(arguments, self.free_budget(arguments.device), sink)

    def take_sampling_error(self) -> tuple[float, float]:
        """Return the two sums of `SamplingError` since the last such call, and reset them."""
        error = self._sampling_error
        sums = float(error.variance), float(error.squared_norm)
        error.variance = error.squared_norm = 0.0
        return sums

    def learn_from(self, error: Exception) -> bool:
        """Lower the size limit if an untiled call ran out of memory. Return whether it did."""
        if self.last_whole is None or self.ranks.size > 1 or not devices.is_out_of_memory(error):
            return False
        self.size_limit.lower(self.last_whole.need.peak, "An image that should have fitted whole")
        self.last_whole = None
        return True

    def _decide(
        self, arguments: Arguments, budget: Budget, sink: ops.Opener | None
    ) -> Whole | Tiled:
        # Ranks must decide alike, and each has its own size limit.
        most = self.size_limit.bytes if budget.ranks == 1 else math.inf
        if math.prod(arguments.inputs[0].layout.extent) >= self._too_large:
            most = -1
        choice = self.planner.decide(arguments, budget, self.ranks, sink, most)
        if isinstance(choice, Tiled) and not (self._warned or self.ranks.rank):
            graph, plan = choice.captured.graph, choice.plan
            find_advice = partial(advice, graph, budget, plan)
            self._warned = warn_if_wasteful(plan, graph.extent, budget, find_advice)
        return choice

    def _run(self, arguments: Arguments, on_tile: OnTile | None, sink: ops.Opener | None) -> Any:
        budget = self.free_budget(arguments.device)
        choice = self._decide(arguments, budget, sink)
        if isinstance(choice, Tiled):
            self.last_plan, self.last_whole = choice.plan, None
            return self._run_tiled(choice, budget, on_tile)
        self.last_plan, self.last_whole = None, choice
        try:
            with module_state.undone_on_failure(
                self.module, arguments.device, choice.need.large_buffers
            ):
                return self._run_whole(choice, arguments, budget)
        except OverBudget:
            if choice.refusal:
                raise UnsupportedModel(choice.refusal) from None
            self._too_large = min(self._too_large, math.prod(arguments.inputs[0].layout.extent))
        except Exception as error:
            if not self.learn_from(error):
                raise
        return self._run(arguments, on_tile, sink)

    def _run_tiled(self, choice: Tiled, budget: Budget, on_tile: OnTile | None) -> Any:
        (captured, plan), ledger = choice, self.ledger
        call = prepare_call(
            captured.graph,
            plan,
            budget,
            ledger.limits.scratch,
            self.ranks,
            self.decoded,
            self.size_limit,
            on_tile,
            self._sampling_error,
        )
        held = plan.resident.smalls + plan.resident.tables + plan.device_store_bytes
        lease = Lease(held, plan.host_bytes, [call.shared.kept, *call.shared.feeds.values()])
        ledger.leases.add(lease)
        weakref.finalize(call, ledger.leases.discard, lease)
        with captured.applied(self.module):
            return captured.deliver(call.run())

    def _run_whole(self, verdict: Whole, arguments: Arguments, budget: Budget) -> Any:
        work = partial(run_whole, self.module, arguments, verdict, budget, self.decoded)
        result = work() if self.ranks.size == 1 or verdict.refusal else self._on_every_rank(work)
        lease, leases = Lease(verdict.need.held), self.ledger.leases
        for output in trees.tensors(result):
            if output.grad_fn is not None:
                leases.add(lease)
                output.grad_fn.register_hook(partial(_release, leases, lease))
        return result

    def _on_every_rank(self, work: Callable[[], Any]) -> Any:
        """Run an untiled call on each rank. If one runs out of memory, all raise `OverBudget`."""
        results = []

        def fits() -> bool:
            try:
                results.append(work())
            except Exception as error:
                if not (isinstance(error, OverBudget) or devices.is_out_of_memory(error)):
                    raise
            return bool(results)

        if not all(self.ranks.together(fits)):
            results.clear()
            raise OverBudget
        if torch.is_grad_enabled():
            trained = (weight for weight in self.module.parameters() if weight.requires_grad)
            self.ledger.unshared |= dict.fromkeys(trained)
        return results[0]


def _release(leases: weakref.WeakSet[Lease], lease: Lease, *_: Any) -> None:
    if not internals.graph_is_retained():
        leases.discard(lease)
