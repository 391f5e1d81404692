"""Checks whether a call fits untiled, from cached measurements or a trial on fake tensors."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gigatrain.engine.backend.devices import MOST_ELEMENTS_ON_CUDA, Budget
from gigatrain.engine.capture import untiled
from gigatrain.engine.ir.graph import Graph, Mode, Node
from gigatrain.engine.ir.inputs import Arguments
from gigatrain.engine.plan.whole import Extent, Sizes, Whole, scaled, shrunk
from gigatrain.errors import Error, UnsupportedModel
from gigatrain.units import format_bytes

_FILLED = 0.95  # of the budget, by a trial image


def _exceeds_a_batch(node: Node) -> bool:
    """Whether the node is a patch encoder that would get too many patches at once untiled."""
    largest = node.op.cost.largest_batch
    return largest > 0 and node.shape[0] * math.prod(node.field.extent) > largest


@dataclass
class UntiledCheck:
    """The check for one call. Each method returns a `Whole` if it is to run untiled, else None."""

    module: nn.Module
    arguments: Arguments
    budget: Budget
    sizes: Sizes
    most_bytes: float  # for the peak, after an out-of-memory error

    def __post_init__(self) -> None:
        self._extent, tile = self.arguments.inputs[0].layout.extent, self.budget.tile
        self._allowed = tile is None or tile >= max(self._extent)
        self._most_elements = MOST_ELEMENTS_ON_CUDA if self.budget.kind == "cuda" else math.inf
        self._measured = self.sizes.measured.get(self._extent)
        self._bound = self._measured or self.sizes.at_most(self._extent)

    def from_cache(self) -> Whole | None:
        """Decide from earlier measurements, without running the module."""
        verdict = self._if_fits(self._bound)
        plain = not self.sizes.without_own_rules.isdisjoint((self._extent, None))
        if verdict and (verdict.refusal or (plain and not self.may_be_shared(verdict))):
            return verdict
        return None

    def may_be_shared(self, verdict: Whole) -> bool:
        """Whether ranks that share the tiles might be faster than each that runs the call whole."""
        budget = self.budget
        return budget.ranks > 1 and verdict.seconds(budget.kind) > self.sizes.unshared_seconds

    def if_untileable(self, refusal: UnsupportedModel) -> Whole | None:
        """Decide for a call that cannot be tiled."""
        if not self._allowed:
            return None
        need = self._measured.need if self._measured else self._need(self.arguments)
        self.sizes.add(self._extent, verdict := Whole(need, str(refusal)))
        return self._if_fits(verdict)

    def required(self, advice: str) -> Whole:
        """Decide for a module that is never tiled, or raise with its `advice`."""
        if not (verdict := self._measured):
            need = self._need(self.arguments)
            given = sum(
                i.value.nbytes for i in self.arguments.inputs if isinstance(i.value, Tensor)
            )
            need = replace(need, peak=need.peak + given, tensors=need.tensors + given)
            verdict = Whole(need, f"It does not fit in the budget. {advice}")
            self.sizes.add(self._extent, verdict)
        need = verdict.need
        if need.total > self.budget.device or need.peak > self.most_bytes:
            needed, have = (n + self.budget.taken for n in (need.total, self.budget.device))
            lack = f"the budget is {format_bytes(have)}"
            raise Error(
                f"{math.prod(self._extent):,} vectors take {format_bytes(needed)} here, and "
                f"{lack if needed > have else 'the device has run out of memory'}. {advice}"
            )
        return verdict

    def measure(self, graph: Graph, try_others: bool) -> Whole | None:
        """Decide for a call that can be tiled. `try_others` also measures other sizes."""
        sizes, budget, extent = self.sizes, self.budget, self._extent
        largest = max(node.nbytes for node in graph.nodes if node.layout)
        if not self._allowed or graph.own_rules or largest > budget.device:
            return None
        if budget.kind == "cuda" and any(map(_exceeds_a_batch, graph.nodes)):
            return None
        linear = not any(graph.gathers.values())
        hopeless = linear and sizes.at_least(extent, len(graph.nodes)) > budget.device
        if not (verdict := self._if_fits(self._bound)) and not (self._measured or hopeless):
            sizes.add(extent, replace(self._trial(self.arguments, graph), nodes=len(graph.nodes)))
            if (verdict := self._if_fits(sizes.measured[extent])) and try_others:
                self._try_others(verdict.need, graph)
        if verdict:
            sizes.without_own_rules.add(extent if graph.rules_depend_on_size else None)
        return verdict

    def _if_fits(self, verdict: Whole | None) -> Whole | None:
        if verdict is None or not self._allowed:
            return None
        need = verdict.need
        # A call that cannot be tiled is tried even if its tensors may be too large to index.
        indexable = verdict.refusal or need.largest <= self._most_elements
        fits = need.total <= self.budget.device and need.peak <= self.most_bytes and indexable
        return verdict if fits else None

    def _need(self, arguments: Arguments) -> untiled.Untiled:
        return untiled.measure(self.module, arguments, self.budget.kind)

    def _trial(self, arguments: Arguments, graph: Graph) -> Whole:
        """Measure the call, with channels last where that is faster and the module allows it."""
        halves = self.budget.kind == "cuda" and Mode.current(graph.device).autocast
        images = any(not isinstance(argument.value, torch.Tensor) for argument in arguments.inputs)
        # A returned feature map is copied back to channels first. If another output is computed
        # from it, the copy would lack that part of the gradient.
        wanted = [index for index in graph.outputs if graph.nodes[index].requires_grad]
        feeding = len(wanted) > 1 and any(len(graph.nodes[index].shape) > 2 for index in wanted)
        if halves and images and not feeding and not graph.needs_channels_first:
            need = self._need(arguments.in_channels_last())
            if need.complete:  # the trial fails if the module takes a `view` of a feature map
                return Whole(need, channels_last=True)
        return Whole(self._need(arguments))

    def _try_others(self, need: untiled.Untiled, graph: Graph) -> None:
        """Measure a small image and one that nearly fills the budget, to bound those between."""
        sizes, extent = self.sizes, self._extent

        def need_at(extent: Extent) -> untiled.Untiled:
            if extent not in sizes.measured:
                sizes.add(extent, self._trial(self.arguments.resized(extent), graph))
            return sizes.measured[extent].need

        if not need.complete or sizes.has_trials:
            return
        sizes.has_trials = True
        need_at(shrunk(extent))
        for _ in range(2):  # a small image's peak is mostly weights, and says little of a large one
            room = (self.budget.device - need.weights) / max(need.peak, 1)
            times = _FILLED * min(room, self._most_elements / max(need.largest, 1))
            if times < 1.3 or not need.complete:
                return
            need = need_at(extent := scaled(extent, times))
