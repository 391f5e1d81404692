"""What a call will take in memory, work and time. Nothing here computes a pixel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from gigatrain.engine.backend.devices import SPEEDS, Budget
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.capture import untiled
from gigatrain.engine.capture.capture import capture
from gigatrain.engine.capture.ops import Opener
from gigatrain.engine.capture.untiled import Untiled
from gigatrain.engine.execute.feed import PINNED_BYTES
from gigatrain.engine.ir.graph import Graph
from gigatrain.engine.ir.inputs import find_arguments
from gigatrain.engine.plan.advice import advice
from gigatrain.engine.plan.plan import Plan
from gigatrain.engine.plan.planner import Planner, Tiled
from gigatrain.engine.plan.schedule import Schedule
from gigatrain.engine.runner import warn_if_wasteful
from gigatrain.errors import UnsupportedModel


@dataclass
class Forecast:
    """The plan of one call, beside what plain PyTorch would take for it."""

    budget: Budget
    untiled: Untiled
    weight_bytes: int  # of the module's parameters and buffers
    graph: Graph | None = None
    plan: Plan | None = None  # None if the call fits whole
    idle_bytes: int = 0  # the part of `budget.taken` that is the weights of other modules

    @property
    def tiles(self) -> int:
        """The number of tiles that are computed."""
        return sum(sweep.tiles for sweep in self.plan.sweeps) if self.plan else 1

    @property
    def flops(self) -> float | None:
        """None if the module needs real pixels to run."""
        if self.plan:
            return self.plan.flops
        return self.untiled.flops if self.untiled.complete else None

    @property
    def work_ratio(self) -> float:
        """The FLOPs over those of plain PyTorch."""
        return self.plan.work_ratio if self.plan else 1.0

    @property
    def tensor_bytes(self) -> int:
        """The peak of all tensors within the budget, without the kernels' workspace."""
        own = self.plan.tensor_bytes if self.plan else self.untiled.weights + self.untiled.tensors
        return own + self.budget.taken

    @property
    def device_bytes(self) -> int:
        return sum(self.breakdown().values())

    @property
    def resident_growth(self) -> int:
        """The RAM that the call adds to a process which already has the weights."""
        plan, decoded = self.plan, self.plan.decoded_bytes if self.plan else 0
        if self.budget.kind != "cpu":
            return (plan.host_bytes if plan else 0) + PINNED_BYTES + decoded
        peak = plan.peak_bytes if plan else self.untiled.total
        return peak + self.budget.taken - self.idle_bytes - self.weight_bytes + decoded

    def breakdown(self) -> dict[str, int]:
        """The bytes on the device, by what they hold."""
        need, plan = self.untiled, self.plan
        weights, gradients = self.weight_bytes, need.weights - self.weight_bytes
        activations, workspace, stores = need.tensors, need.peak - need.tensors, 0
        if plan:
            largest, resident = max(plan.sweeps, key=lambda sweep: sweep.tile_bytes), plan.resident
            weights, gradients = resident.weights, resident.gradients
            workspace, stores = largest.workspace_bytes, plan.device_store_bytes + plan.pixel_bytes
            activations = resident.smalls + resident.tables + largest.tile_bytes - workspace
        return {
            "weights": weights + self.idle_bytes,
            "gradients": gradients,
            "optimizer": self.budget.taken - self.idle_bytes,
            "activations": activations,
            "workspace": workspace,
            "stores": stores,
        }

    def sweeps(self, extent: Sequence[int]) -> list[dict[str, Any]]:
        """A row for each sweep, with its tile in the pixels of an input of this `extent`."""
        if not (self.plan and self.graph):
            return []
        rows, nodes = [], self.graph.nodes
        for sweep in self.plan.sweeps:
            subgraph = sweep.subgraph
            axes = zip(sweep.lengths, extent, subgraph.extent, strict=True)
            stored = 0 if subgraph.store is None else nodes[subgraph.store].nbytes * sweep.share
            rows.append(
                {
                    "up_to": nodes[subgraph.targets[-1]].layer,
                    "tile": [length * size // whole for length, size, whole in axes],
                    "grid": sweep.grid,
                    "tiles": sweep.tiles,
                    "tile_bytes": sweep.tile_bytes,
                    "stored_bytes": round(stored),
                }
            )
        return rows

    def warn_if_wasteful(self, extent: tuple[int, ...], sentences: list[str]) -> None:
        """Warn as a run would. The `sentences` are those of `advice`."""
        if self.plan:
            warn_if_wasteful(self.plan, extent, self.budget, lambda: sentences)

    def advice(self, rates: tuple[float, float] | None = None) -> list[str]:
        """A sentence for each budget of which more would help. `rates` are those of `roofline`."""
        if not (self.plan and self.graph):
            return []

        def seconds(plan: Plan) -> float:
            on_gpu = rates and replace(self, plan=plan).roofline(*rates)
            return max(on_gpu) if on_gpu else plan.seconds

        return advice(self.graph, self.budget, self.plan, seconds)

    def statistics(self) -> list[str]:
        """The layers that take a statistic of a whole feature map."""
        return statistics(self.graph) if self.graph else []

    def roofline(self, flops: float, bandwidth: float) -> tuple[float, float] | None:
        """The seconds of computing and of launching, on a GPU with these rates a second.

        Arithmetic and memory traffic add up, since most operators are bound by only one of them.
        A step of 10 TFLOP and 100 GB, at 500 TFLOP/s and 2000 GB/s, takes 0.02 + 0.05 s.
        """
        need, plan, speeds, ranks = self.untiled, self.plan, SPEEDS["cuda"], self.budget.ranks
        if not need.complete:
            return None
        if plan is None:
            return need.flops / flops + need.traffic / bandwidth, need.operators / speeds.operators
        share = plan.work_ratio / ranks  # of plain PyTorch's work, that one rank does
        # The plan's own count leaves out what runs inside an operator, such as a patch encoder.
        traffic = max(plan.traffic, share * need.traffic)
        computing = share * need.flops / flops + traffic / bandwidth
        return max(computing, plan.launches / speeds.operators) + plan.spill_seconds, 0


def forecast(
    module: nn.Module,
    args: Sequence[Any],
    budget: Budget,
    backward_samples: int | None = None,
    sink: Opener | None = None,
) -> Forecast:
    """Plan a call, and raise what it would. The budget may be that of an absent device."""
    arguments = find_arguments(module, args, {})
    weights = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    planner = Planner(module, backward_samples, learning=False)
    choice = planner.decide(arguments, budget, Ranks(), sink)
    if isinstance(choice, Tiled):
        need = untiled.measure(module, arguments, budget.kind)
        return Forecast(budget, need, weights, choice.captured.graph, choice.plan)
    return Forecast(budget, choice.need, weights)


def statistics(graph: Graph) -> list[str]:
    """The layers that take a statistic of a whole map, for which later layers must wait."""
    schedule = Schedule(graph)
    waited_for = (node for node in schedule.reductions if node.index in schedule.feeds_field)
    return list(dict.fromkeys(node.layer for node in waited_for))


@torch.no_grad()
def is_local(module: nn.Module, image: Any) -> bool:
    """Whether the module is known to take no statistic of its whole input."""
    try:
        return not statistics(capture(module, find_arguments(module, [image], {})).graph)
    except UnsupportedModel:
        return False


def plain_need(module: nn.Module, args: Sequence[Any], kind: str) -> Untiled:
    """What plain PyTorch would take on that kind of device."""
    return untiled.measure(module, find_arguments(module, args, {}), kind)
