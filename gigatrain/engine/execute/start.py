"""Starts a call as it was decided: whole in plain PyTorch, or by a plan."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gigatrain.engine.backend import trees
from gigatrain.engine.backend.allocator import Allocator
from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.execute.call import Call
from gigatrain.engine.execute.decoded import DecodeCache
from gigatrain.engine.execute.feed import Feed
from gigatrain.engine.execute.progress import OnTile, TileCount
from gigatrain.engine.execute.space import Space, check_scratch
from gigatrain.engine.execute.sweep import SamplingError, Shared
from gigatrain.engine.execute.tile_size import TileSizeLimit
from gigatrain.engine.execute.watch import Watch
from gigatrain.engine.ir.graph import Graph
from gigatrain.engine.ir.inputs import Arguments, Input
from gigatrain.engine.plan.plan import Plan
from gigatrain.engine.plan.whole import Whole


def prepare_call(
    graph: Graph,
    plan: Plan,
    budget: Budget,
    scratch: Path | None,
    ranks: Ranks,
    decoded: DecodeCache,
    size_limit: TileSizeLimit,
    on_tile: OnTile | None,
    sampling_error: SamplingError,
) -> Call:
    ranks.each(partial(check_scratch, scratch, plan.scratch_bytes))
    decoded.limit(budget.host - plan.host_bytes)
    device = graph.device
    space = Space(device, plan.device_store_bytes, budget.host, scratch, ranks.rank)
    reread = {i: image.view_bytes for i, image in graph.images.items() if plan.reads(i) > 1}
    feeds = {}
    for index, image in graph.images.items():
        room = plan.pixel_bytes * reread[index] // sum(reread.values()) if index in reread else 0
        kept = decoded.blocks_of(image.stored, growing=index in reread)
        feeds[index] = Feed(image, space.transfer, kept, image.table_bytes(budget) > 0, room)
    peak, room = (size - plan.resident.weights for size in (plan.peak_bytes, budget.device))
    allocator = Allocator(device, peak, room, space.free[device])
    progress = TileCount(plan, ranks.rank, on_tile)
    return Call(
        plan, Shared(graph, space, ranks, size_limit, allocator, progress, feeds, sampling_error)
    )


def run_whole(
    module: nn.Module, arguments: Arguments, verdict: Whole, budget: Budget, decoded: DecodeCache
) -> Any:
    device, need = arguments.device, verdict.need

    def read(argument: Input) -> torch.Tensor:
        if isinstance(argument.value, torch.Tensor):
            return argument.value.to(device)
        kept = decoded.blocks_of(argument.stored, growing=False)
        feed = Feed(argument, Transfer(device), kept, argument.table_bytes(budget) > 0)
        return feed.receive(feed.request(argument.layout.whole, need.peak / 4))

    decoded.limit(budget.host)
    args, kwargs = (arguments.in_channels_last() if verdict.channels_last else arguments).map(read)
    watch: AbstractContextManager = nullcontext()
    if need.guessed or not need.complete:
        # Backward may take as much again as forward.
        room = (budget.device - need.weights - need.inputs) / (1 + torch.is_grad_enabled())
        watch = Watch(max(room, need.forward), budget.kind, foreseen=need.complete)
    with watch:
        result = module(*args, **kwargs)
    if verdict.channels_last:  # the caller may take a `view` of a feature map
        result = trees.replace(result, torch.Tensor, torch.Tensor.contiguous)
    return result
