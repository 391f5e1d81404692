"""Assembles the chosen sweeps into a plan: the order of steps, and the bytes in each place."""

import math
from dataclasses import replace

import numpy as np

from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.ir.graph import Broadcast, Constant, Graph
from gigatrain.engine.plan.lifetimes import freed_after, lifetimes, stored_bytes
from gigatrain.engine.plan.placement import link_seconds, place
from gigatrain.engine.plan.plan import Plan, Resident, Sample, Sweep, reads
from gigatrain.engine.plan.schedule import Schedule
from gigatrain.engine.plan.shards import borrowed_bytes, halos
from gigatrain.engine.plan.time import backward_flops

_WITH_OVERLAP = 1.25  # pixels in all tiles over those of the image, for most plans on a GPU


def with_halos(graph: Graph, sweeps: list[Sweep]) -> tuple[list[Sweep], np.ndarray]:
    """The sweeps with what their ranks borrow, and the bytes in stores at each moment."""
    stored = stored_bytes(lifetimes(graph, sweeps), np.array([sweep.share for sweep in sweeps]))
    if all(sweep.owners is None for sweep in sweeps):
        return sweeps, stored
    makers = {s.subgraph.store: s.sharing for s in sweeps if s.subgraph.store is not None}
    sweeps = [replace(s, halos=halos(graph, s.subgraph, s.sharing, makers)) for s in sweeps]
    for moment, sweep in enumerate(sweeps):
        stored[moment] += borrowed_bytes(graph, sweep.halos, gradients=False)
        if sweep.backward:
            stored[-1 - moment] += borrowed_bytes(graph, sweep.halos, gradients=True)
    return sweeps, stored


def plan(
    schedule: Schedule,
    budget: Budget,
    resident: Resident,
    samples: dict[int, Sample],
    sweeps: list[Sweep],
    stored: np.ndarray,
    squeezed: bool,
) -> Plan | None:
    """The plan with these sweeps, or None if its stores do not fit."""
    graph = schedule.graph
    tile = max([0, *(s.tile_bytes for s in sweeps), *(s.tile_bytes for s in samples.values())])
    samples = {end: replace(s, batch=tile // s.tile_bytes) for end, s in samples.items()}
    room = budget.device - resident.total - tile
    block = max((sweep.block_bytes for sweep in sweeps), default=0)
    placed = place(stored.max(initial=0), block, room, budget)
    if placed.seconds == math.inf:
        return None
    on_device, on_host, on_disk = map(int, placed[:3])

    stores, moments, stored = lifetimes(graph, sweeps), sweeps + sweeps[::-1], stored.copy()
    shares, blocks = np.array([(s.share, s.block_bytes) for s in sweeps]).reshape(-1, 2).T
    spills = float(placed.seconds + link_seconds(stores, shares, blocks, stored, room, budget.kind))
    for store in stores:
        if store.is_gradient and moments[store.first].tiles == 1:  # it is made after that tile
            stored[store.first] -= math.ceil(store.nbytes * sweeps[store.maker].share)
    tiles = [sweep.tile_bytes for sweep in moments]
    workspaces = [sweep.workspace_bytes for sweep in moments]
    for moment, sweep in enumerate(sweeps):
        if sweep.subgraph.store in samples:
            sample = samples[sweep.subgraph.store]
            tiles[-1 - moment] = sample.tile_bytes
            workspaces[-1 - moment] = sample.batch * sample.cells.workspace_bytes
    peaks = np.minimum(stored, on_device + on_host) + tiles
    tensors = peaks - workspaces

    def level(step: int | Sweep) -> tuple[int, bool]:
        if isinstance(step, int):
            return schedule.levels[step], False
        return max(schedule.levels[index] for index in step.subgraph.targets), True

    steps: list[int | Sweep] = [*schedule.smalls, *sweeps]
    viewed, decoded = _image_bytes(graph, sweeps)
    return Plan(
        steps=tuple(sorted(steps, key=level)),
        frees=freed_after(stores, len(moments)),
        samples=samples,
        resident=resident,
        device_store_bytes=on_device,
        # These two take what is left over, and never change the tiles or the stores.
        pixel_bytes=min(viewed, room - on_device) if budget.kind == "cuda" else 0,
        decoded_bytes=min(2 * decoded, budget.host - on_host),
        host_bytes=on_host,
        scratch_bytes=on_disk,
        spill_seconds=spills,
        tensor_bytes=resident.total + int(tensors.max(initial=0)),
        peak_bytes=resident.total + int(peaks.max(initial=0)),
        seconds=sum(sweep.seconds for sweep in sweeps) + spills,
        plain_flops=_plain_flops(schedule),
        own_rules=graph.own_rules,
        gathered=tuple(
            f"{n.layer}: {why}" for n in schedule.reductions if (why := graph.gathers.get(n.index))
        ),
        squeezed=squeezed,
    )


def _plain_flops(schedule: Schedule) -> float:
    graph, total = schedule.graph, 0.0
    for node in schedule.fields + schedule.reductions:
        pixels = math.prod((node if node.layout else graph.nodes[node.fields[0]]).field.extent)
        total += pixels * (node.op.cost.flops + graph.training * backward_flops(graph, node))
    return total


def _image_bytes(graph: Graph, sweeps: list[Sweep]) -> tuple[int, int]:
    """The bytes of the images that are read more than once: after their views, and as decoded."""
    viewed = decoded = 0.0
    for index, image in graph.images.items():
        if reads(sweeps, index) > 1:
            share = max(sweep.share for sweep in sweeps if index in sweep.subgraph.sources)
            pixels = share * math.prod(image.layout.extent)
            viewed += _WITH_OVERLAP * pixels * image.view_bytes
            decoded += pixels * image.decoded_bytes
    return math.ceil(viewed), math.ceil(decoded)


def resident(schedule: Schedule, budget: Budget) -> Resident:
    graph = schedule.graph
    smalls = [graph.nodes[index] for index in schedule.smalls]
    constants = [node for node in smalls if isinstance(node.op, Constant)]
    computed = [node for node in smalls if not isinstance(node.op, Constant)]
    held = sum(node.held_bytes for node in computed + schedule.reductions)
    gradients = 0
    if graph.training:
        gradients = 2 * sum(node.nbytes for node in constants if node.requires_grad)
        lifted = [graph.nodes[n.smalls[0]] for n in schedule.fields if isinstance(n.op, Broadcast)]
        whole = [n for n in schedule.reductions + lifted if n.requires_grad]
        held += sum(math.prod(node.shape) * node.gradient_dtype.itemsize for node in whole)
        held += 2 * max((node.held_bytes for node in computed if node.requires_grad), default=0)
    tables = sum(image.table_bytes(budget) for image in graph.images.values())
    weights = graph.other_bytes + sum(node.held_bytes for node in constants)
    return Resident(weights, gradients, held, tables)
