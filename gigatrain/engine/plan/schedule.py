"""The order of work that no plan can change: what must wait for which reduction."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from gigatrain.engine.ir.graph import Graph, Node, Reduction, SmallOp, Source


class Schedule:
    """The order of a graph's nodes. A node's *level* counts the chained reductions before it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        nodes = graph.nodes
        self.smalls = [n.index for n in nodes if not n.layout and not _reduces(n)]
        live = {*graph.outputs, *self.smalls}
        self.users: dict[int, list[Node]] = defaultdict(list)
        for node in reversed(nodes):
            if node.index in live:
                live.update(node.fields, node.smalls)
                for index in {*node.fields, *node.smalls}:
                    self.users[index].append(node)
        self.fields = [n for n in nodes if n.index in live and n.layout]
        self.reductions = [n for n in nodes if n.index in live and _reduces(n)]

        self.levels: list[int] = []
        latest = 0  # of the operators that must keep their order
        for node in nodes:
            inputs = node.fields + node.smalls
            level = max((self.levels[i] + _reduces(nodes[i]) for i in inputs), default=0)
            if isinstance(node.op, SmallOp) and node.op.ordered:
                level = latest = max(level, latest)
            self.levels.append(level)
        self.feeds_field: set[int] = set()
        for node in reversed(nodes):
            if any(u.layout or u.index in self.feeds_field for u in self.users[node.index]):
                self.feeds_field.add(node.index)
        self.groups = self._group_reductions()

    def _group_reductions(self) -> list[tuple[int, ...]]:
        """Group the reductions into sweeps: those of one field, and final ones that share work."""
        groups: list[tuple[set, list[int]]] = []
        for node in self.reductions:
            level = self.levels[node.index]
            marks: set = {frozenset(node.fields)}
            if node.index not in self.feeds_field:
                marks |= {(level, index) for index in self._computed_before(node)}
            members = [node.index]
            for group in [group for group in groups if group[0] & marks]:
                groups.remove(group)
                marks, members = marks | group[0], members + group[1]
            groups.append((marks, members))
        return [tuple(sorted(members)) for _, members in groups]

    def _computed_before(self, node: Node) -> set[int]:
        computed: set[int] = set()
        pending = list(node.fields)
        while pending:
            before = self.graph.nodes[pending.pop()]
            if before.index not in computed and not isinstance(before.op, Source):
                computed.add(before.index)
                if not any(reach and reach.wraps for reach in before.op.reach):  # else stored
                    pending += before.fields
        return computed

    @cached_property
    def read(self) -> dict[int, np.ndarray]:
        """The box of each field on which some reduction depends, as (axes, 2).

        It is all of the field, unless the module crops what it makes of it.
        """
        boxes: dict[int, np.ndarray] = {}
        for node in sorted(self.fields + self.reductions, key=lambda node: -node.index):
            for index in node.fields:
                box = np.array(self.graph.nodes[index].field.whole)
                reaches = node.op.reach or [None] * len(box)
                for axis, reach in enumerate(reaches if node.layout else ()):
                    if not (reach and reach.wraps):
                        span = boxes[node.index][axis]
                        box[axis] = reach.need(*span) if reach else span
                boxes[index] = around(box, boxes.get(index))
        return boxes

    def required_stores(self) -> set[int]:
        """The fields that must be stored, since they are read with wrap-around."""
        return {
            index
            for node in self.fields
            if any(reach and reach.wraps for reach in node.op.reach)
            for index in node.fields
            if not isinstance(self.graph.nodes[index].op, Source)
        }

    def possible_stores(self) -> set[int]:
        """The fields worth storing.

        One whose only use is a cheap, no larger field is left out. So is a cheap function of the
        inputs, such as a cast: its sweep would leave a GPU idle while the image is decoded.
        """
        candidates, like_inputs = set(), set[int]()
        for node in self.fields:
            if _is_cheap(node) and like_inputs.issuperset(node.fields):
                like_inputs.add(node.index)
                continue
            user, *others = self.users[node.index]
            if others or not (user.layout and _is_cheap(user) and user.nbytes <= node.nbytes):
                candidates.add(node.index)
        return candidates | self.required_stores()


def around(box: np.ndarray, other: np.ndarray | None) -> np.ndarray:
    """The smallest box that holds both, each as (axes, 2)."""
    both = box if other is None else np.hstack([box, other])
    return np.column_stack([both.min(1), both.max(1)])


def _is_cheap(node: Node) -> bool:
    return not node.op.reach and not node.op.cost.flops


def _reduces(node: Node) -> bool:
    return isinstance(node.op, Reduction)
