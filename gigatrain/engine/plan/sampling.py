"""Finds the backbone of a sampled backward pass, and the cells of its last feature map.

The backbone is all that comes before the last trainable operator that looks at neighbouring pixels,
up to the first field through which all its gradient passes. The rest is the head, and stays exact.
"""

import math
from dataclasses import dataclass
from typing import NoReturn

from gigatrain.engine.capture.patches.op import Patches
from gigatrain.engine.ir.geometry import Window
from gigatrain.engine.ir.graph import Node, Reduction
from gigatrain.engine.plan.schedule import Schedule
from gigatrain.errors import UnsupportedModel

_CELL = {1: 4096, 2: 256, 3: 32}  # input pixels a side, by the number of axes


@dataclass(frozen=True)
class Backbone:
    end: int  # its last feature map
    fields: frozenset[int]  # those with a gradient, up to `end`
    cell: tuple[int, ...]  # in pixels of `end`
    cells: int


def find_backbones(schedule: Schedule) -> list[Backbone]:
    """The trained backbones, usually one for each image. The list may be empty."""
    graph, backbones = schedule.graph, []
    pending = [n.index for n in schedule.fields if n.requires_grad and _looks_around(n)]
    while pending and graph.training:
        end, fields = _end_of(schedule, graph.nodes[pending[-1]])
        _check(schedule, fields)
        backbones.append(_with_cells(schedule, end, fields))
        pending = [index for index in pending if index not in fields]
    return backbones


def _looks_around(node: Node) -> bool:
    def pixelwise(reach: object) -> bool:
        same = isinstance(reach, Window) and (reach.span, reach.stride, reach.before) == (1, 1, 0)
        return reach is None or same

    return isinstance(node.op, Patches) or not all(map(pixelwise, node.op.reach))


def _end_of(schedule: Schedule, last: Node) -> tuple[Node, frozenset[int]]:
    nodes = schedule.graph.nodes
    before: dict[int, frozenset[int]] = {}
    for node in schedule.fields:
        if node.requires_grad:
            inputs = (before[index] for index in node.fields if nodes[index].requires_grad)
            before[node.index] = fields = frozenset([node.index]).union(*inputs)
            if last.index not in fields:
                continue
            users = (user for index in fields - {node.index} for user in schedule.users[index])
            if all(user.index in fields or not user.requires_grad for user in users):
                return node, fields
    # Some map is pooled on the way. If that comes back into the backbone, say so.
    _check(schedule, before[last.index])
    _refuse(
        last,
        "its gradient and that of earlier layers pass through no single feature map",
        "Pool one map only",
    )


def _check(schedule: Schedule, fields: frozenset[int]) -> None:
    nodes, ancestors = schedule.graph.nodes, set(fields)
    for node in reversed(nodes):
        if node.index in ancestors:
            if isinstance(node.op, Reduction) and node.requires_grad:
                _refuse(
                    node,
                    "it takes a statistic of the whole image, which ties all cells together",
                    "Freeze BatchNorm, or use a backbone without such layers",
                )
            if node.index in schedule.required_stores():
                _refuse(node, "its output is read from far away", "Pad with zeros")
            # A statistic without a gradient is a constant, wherever it comes from.
            if node.layout or node.requires_grad:
                ancestors.update(node.fields, node.smalls)


def _refuse(node: Node, reason: str, remedy: str) -> NoReturn:
    raise UnsupportedModel(
        f"Cannot sample the backward pass of layer {node.layer}: {reason}. {remedy}, or leave "
        "out backward_samples."
    )


def _with_cells(schedule: Schedule, end: Node, fields: frozenset[int]) -> Backbone:
    graph, extent = schedule.graph, end.field.extent
    if patches := [index for index in fields if isinstance(graph.nodes[index].op, Patches)]:
        grid = graph.nodes[min(patches)].field.extent  # a cell is a patch, also under a decoder
        cell = tuple(-(-n // count) for n, count in zip(extent, grid, strict=True))
    else:
        # A call may have images of several sizes, so go by the stride of this one's.
        first = graph.nodes[min(fields)]
        while first.fields:
            first = graph.nodes[first.fields[0]]
        strides = (n / m for n, m in zip(first.field.extent, extent, strict=True))
        side = _CELL.get(len(extent), _CELL[3])
        cell = tuple(max(round(side / 2 ** round(math.log2(s))), 1) for s in strides)
    cells = math.prod(-(-n // side) for n, side in zip(extent, cell, strict=True))
    return Backbone(end.index, fields, cell, cells)
