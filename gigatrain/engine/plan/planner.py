"""Decides how a call is run: untiled, or by a plan. It computes no tensors."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from gigatrain.engine.backend import internals, rank_checks, trees
from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.capture import ops
from gigatrain.engine.capture.capture import Captured, capture
from gigatrain.engine.ir.graph import Graph, Mode
from gigatrain.engine.ir.inputs import Arguments
from gigatrain.engine.plan.blanks import Blanks
from gigatrain.engine.plan.plan import Plan
from gigatrain.engine.plan.sampling import find_backbones
from gigatrain.engine.plan.schedule import Schedule
from gigatrain.engine.plan.search import adapt_plan, make_plan
from gigatrain.engine.plan.untiled_check import UntiledCheck
from gigatrain.engine.plan.whole import PLANNING_SECONDS, Sizes, Whole
from gigatrain.errors import Error, UnsupportedModel

_CACHED = 512  # plans, and kinds of call whose needs are known
SIMILAR = 1.4  # images whose pixels differ by at most this factor get the same stores
_SLOWER = 1.25  # an adapted plan that is this much slower for its size is searched again
_SETTINGS = int, float, str  # attributes that may change what a module does


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause garbage collection, which would make deciding a third slower."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Tiled(NamedTuple):
    captured: Captured
    plan: Plan


class _Plans:
    """The cached plans for one network and one budget."""

    def __init__(self) -> None:
        self.by_sizes: dict[tuple, Plan] = {}
        self.searched: dict[float, Plan] = {}  # by the pixels that are computed

    def adapted(self, graph: Graph, budget: Budget, pixels: float) -> Plan | None:
        """A plan with the stores of the cached plan nearest in size, or None if none suits.

        A plan that was short of memory must be nearer, since its best stores change sooner.
        """
        ratios = {n: max(n / pixels, pixels / n) for n in self.searched}
        near = [
            n for n, p in self.searched.items() if ratios[n] <= SIMILAR ** (1 if p.squeezed else 3)
        ]
        if not near:
            return None
        model = self.searched[nearest := min(near, key=ratios.__getitem__)]
        plan = adapt_plan(model, graph, budget)
        slower = plan and plan.seconds > _SLOWER * model.seconds * max(pixels / nearest, 1)
        return None if slower else plan


class Planner:
    """The planner of one module's calls, with its caches.

    A plan reuses the stores of an earlier call of a similar size. So tiles, and with them rounding,
    can depend on the calls that came before, until `learning` is switched off.
    """

    def __init__(
        self, module: nn.Module, backward_samples: int | None = None, learning: bool = True
    ) -> None:
        self.module, self.backward_samples, self.learning = module, backward_samples, learning
        self._plans: dict[tuple, _Plans] = {}
        self._sizes: dict[tuple, Sizes] = {}

    @_without_collection()
    def decide(
        self,
        arguments: Arguments,
        budget: Budget,
        ranks: Ranks,
        sink: ops.Opener | None = None,
        most_whole: float = math.inf,
    ) -> Whole | Tiled:
        """Decide how to run a call, or raise. `most_whole` limits an untiled call's peak."""
        key, one_size = _signature(self.module, arguments, budget)
        sizes = self._sizes.get(key) or _remember(self._sizes, key, Sizes())
        check = UntiledCheck(self.module, arguments, budget, sizes, most_whole)
        if advice := getattr(self.module, "never_tiled", None):
            return check.required(advice)
        # Whether to sample is told from the graph, and must not depend on what fits.
        sampling = self.backward_samples if torch.is_grad_enabled() else None
        if not sampling and (verdict := check.from_cache()):
            return verdict
        try:
            captured = ranks.each(partial(capture, self.module, arguments, sink))
        except UnsupportedModel as refusal:
            if not sampling and (verdict := check.if_untileable(refusal)):
                return verdict
            raise
        graph, verdict = captured.graph, None
        if sampling and sum(b.cells for b in find_backbones(Schedule(graph))) >= sampling:
            graph.backward_samples = sampling
        else:
            verdict = check.measure(graph, try_others=self.learning and not one_size)
        if verdict and not check.may_be_shared(verdict):
            return verdict
        outline = [(n.shape, n.fields, n.smalls, n.requires_grad) for n in graph.nodes]
        rank_checks.check_alike(ranks, "networks", outline)
        if verdict is None:
            return Tiled(captured, ranks.from_first(partial(self._plan, graph, budget)))
        seconds = verdict.seconds(budget.kind)
        if plan := ranks.from_first(partial(self._faster_plan, graph, budget, seconds)):
            return Tiled(captured, plan)
        if self.learning:
            sizes.unshared_seconds = SIMILAR * seconds
        return verdict

    def _faster_plan(self, graph: Graph, budget: Budget, seconds: float) -> Plan | None:
        """The plan for a call that fits whole, if that beats its `seconds` untiled."""
        try:
            plan = self._plan(graph, budget)
        except Error:  # no plan fits
            return None
        return plan if plan.seconds + PLANNING_SECONDS < seconds else None

    def _plan(self, graph: Graph, budget: Budget) -> Plan:
        tables = sum(image.table_bytes(budget) for image in graph.images.values())
        kind, blanks = (budget, tables, graph.structure()), Blanks(graph)
        known = self._plans.get(kind) or _remember(self._plans, kind, _Plans())
        # A plan that leaves out blank tiles is for one image only.
        key = None if blanks.exist else graph.sizes()
        if key and (plan := known.by_sizes.get(key)):
            return plan
        pixels = blanks.busy_pixels()
        if not (plan := known.adapted(graph, budget, pixels)):
            plan = make_plan(graph, budget)
            if self.learning:
                _remember(known.searched, pixels, plan)
        if key:
            _remember(known.by_sizes, key, plan)
        return plan


def _signature(module: nn.Module, arguments: Arguments, budget: Budget) -> tuple[tuple, bool]:
    """A key for what an untiled call's memory depends on, found without running it.

    Also returns whether the key includes the extents, as it does when the inputs differ in size.
    """
    inputs, parts = arguments.inputs, list(module.modules())
    extents = tuple(argument.layout.extent for argument in inputs)
    one_size = len(set(extents)) > 1
    return (
        arguments.device,
        (budget.kind, budget.ranks),
        (Mode.current(arguments.device), internals.transforms_active()),
        tuple((i.layout.depth, i.layout.shape[0], i.layout.dims, i.dtype) for i in inputs),
        tuple((i.requires_grad, type(i.value)) for i in inputs),
        repr(trees.replace(arguments.map(lambda _: None), torch.Tensor, lambda t: t.shape)),
        tuple(p.requires_grad for p in module.parameters()),
        tuple(map(id, parts)),
        tuple(v for part in parts for v in vars(part).values() if isinstance(v, _SETTINGS)),
        extents if one_size else None,
    ), one_size


def _remember(cache: dict, key: Any, value: Any) -> Any:
    if len(cache) >= _CACHED:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
