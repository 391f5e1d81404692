"""A forecast of a step as plain figures, for `estimate-memory` and for the report."""

from typing import Any

import psutil
from torch import nn

from gigatrain.engine.execute.feed import PINNED_BYTES
from gigatrain.engine.forecast import Forecast, statistics
from gigatrain.images.image import Image

Report = dict[str, Any]

# What a process grows by once it computes, besides tensors: kernels, threads, decoders, the heap.
_RUNNING_BYTES = 250 * 2**20
_CUDA_BYTES = 2**30  # an allowance in RAM for CUDA's libraries, and for cuDNN's cache of plans


def figures(net: nn.Module, image: Image, forecast: Forecast, batch: int = 1) -> Report:
    need, plan, budget = forecast.untiled, forecast.plan, forecast.budget
    optimizer = budget.taken
    weights = sum(t.nbytes for t in (*net.parameters(), *net.buffers()))
    parts = {"weights": weights, "gradients": need.weights - weights, "optimizer": optimizer}
    sweeps, host, scratch = [], 0, 0
    if plan is None or forecast.graph is None:
        parts |= {"activations": need.tensors, "workspace": need.peak - need.tensors, "stores": 0}
        tensors, peak = need.weights + need.tensors, need.total
    else:
        largest = max(plan.sweeps, key=lambda sweep: sweep.tile_bytes)
        parts |= {
            "weights": plan.resident.weights,
            "gradients": plan.resident.gradients,
            "activations": plan.resident.smalls
            + plan.resident.tables
            + largest.tile_bytes
            - largest.workspace_bytes,
            "workspace": largest.workspace_bytes,
            "stores": plan.device_store_bytes + plan.pixel_bytes,
        }
        tensors, peak, host, scratch = (
            plan.tensor_bytes,
            plan.peak_bytes,
            plan.host_bytes,
            plan.scratch_bytes,
        )
        for sweep in plan.sweeps:
            subgraph, nodes = sweep.subgraph, forecast.graph.nodes
            axes = zip(sweep.lengths, image.shape[1:], subgraph.extent, strict=True)
            kept = (
                0 if subgraph.store is None else round(nodes[subgraph.store].nbytes * sweep.share)
            )
            sweeps.append(
                {
                    "up_to": nodes[subgraph.targets[-1]].layer,
                    "tile": [length * size // whole for length, size, whole in axes],
                    "grid": sweep.grid,
                    "tiles": sweep.tiles,
                    "tile_bytes": sweep.tile_bytes,
                    "stored_bytes": kept,
                }
            )
    # The weights are in this process already, as they would be in `fit`.
    beside_gpu = host + _CUDA_BYTES + PINNED_BYTES
    growth = peak + optimizer - weights if budget.kind == "cpu" else beside_gpu
    growth += plan.decoded_bytes if plan else 0
    room = max(budget.device - need.weights, 0)
    whole_flops = need.flops if need.complete else None
    return {
        "image": image._name,
        "size": image.shape[1:],
        "foreground_share": image._foreground_share,
        "untiled_bytes": need.total + optimizer,
        "untiled_batch": batch * room // max(need.peak, 1),
        "device_bytes": sum(parts.values()),
        "host_bytes": host,
        "scratch_bytes": scratch,
        "tensor_bytes": tensors + optimizer,
        "process_bytes": psutil.Process().memory_info().rss + growth + _RUNNING_BYTES,
        "step_flops": round(plan.flops) if plan else whole_flops,
        "work_ratio": plan.work_ratio if plan else 1.0,
        "breakdown": parts,
        "sweeps": sweeps,
        "gathered": plan.gathered if plan else (),
        "statistics": statistics(forecast.graph) if forecast.graph else [],
        "sampled": [
            {"cells": sample.cells.tiles, "drawn": round(sample.drawn)}
            for sample in (plan.samples.values() if plan else ())
        ],
    }
