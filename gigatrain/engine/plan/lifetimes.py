"""The lifetime of each store, which the search, the plan and the executor all follow.

With n sweeps there are 2n *moments*: the sweeps in order, then their backward passes in reverse.
Say that sweep 0 stores A, sweep 1 reads A and stores B, and sweep 2 reads B:

    moment        0  1  2  3  4  5
    runs          f0 f1 f2 b2 b1 b0
    A             x  x  x  x  x       b1 recomputes from it
    B                x  x  x
    B's gradient           x  x       b2 makes it, and b1 uses it
    A's gradient              x  x
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gigatrain.engine.ir.graph import Graph
from gigatrain.engine.plan.subgraph import Subgraph


class Pass(Protocol):
    """A sweep, whether or not its tiles are chosen."""

    @property
    def subgraph(self) -> Subgraph: ...

    @property
    def backward(self) -> bool: ...


class Lifetime(NamedTuple):
    field: int
    is_gradient: bool
    maker: int  # the number of the sweep that stores the field
    nbytes: int  # of all of the field
    first: int
    last: int
    moves: int  # the times that all of it is written or read


def lifetimes(graph: Graph, sweeps: Sequence[Pass]) -> list[Lifetime]:
    end = 2 * len(sweeps) - 1
    last_read: dict[int, int] = {}
    first_gradient: dict[int, int] = {}
    readers, in_backward = Counter[int](), Counter[int]()
    for moment, sweep in enumerate(sweeps):
        for source in sweep.subgraph.sources:
            readers[source] += 1
            latest = end - moment if sweep.backward else moment
            last_read[source] = max(last_read.get(source, 0), latest)
            if sweep.backward:
                first_gradient[source] = end - moment
                in_backward[source] += 1
    stores = []
    for moment, sweep in enumerate(sweeps):
        if (index := sweep.subgraph.store) is None:
            continue
        node = graph.nodes[index]
        last = last_read.get(index, moment)
        moves = 1 + readers[index] + in_backward[index]
        stores.append(Lifetime(index, False, moment, node.nbytes, moment, last, moves))
        if node.requires_grad and index in first_gradient:
            size = node.nbytes // node.dtype.itemsize * node.gradient_dtype.itemsize
            span = first_gradient[index], end - moment
            stores.append(Lifetime(index, True, moment, size, *span, 1 + in_backward[index]))
    return stores


def stored_bytes(stores: Sequence[Lifetime], shares: np.ndarray) -> np.ndarray:
    """The bytes in stores, with a row for each moment.

    `shares` has a row for each sweep: the part of its field that it stores, which is less than all
    with blank tiles or several ranks. Any columns are alternatives, and are kept.
    """
    change = np.zeros((2 * len(shares) + 1, *shares.shape[1:]))
    for store in stores:
        size = np.ceil(store.nbytes * shares[store.maker])
        change[store.first] += size
        change[store.last + 1] -= size
    return change.cumsum(0)[:-1]


def freed_after(stores: Sequence[Lifetime], moments: int) -> tuple[tuple[int, ...], ...]:
    """The fields whose stores end at each moment. A gradient ends when it is used."""
    freed: list[list[int]] = [[] for _ in range(moments)]
    for store in stores:
        if not store.is_gradient:
            freed[store.last].append(store.field)
    return tuple(map(tuple, freed))
