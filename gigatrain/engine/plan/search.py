"""Finds the fastest plan within a budget.

A candidate is a set of stores and a limit on the bytes of a tile. The candidates are the same for
every budget: limits lie on a fixed ladder, and `StoreSearch` proposes stores at each power of two.
A budget only says which of them fit, and how much goes to disk. So with more memory the same
plans are there to choose from, and more. They are tried best first, so few are ever worked out.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.ir.graph import Graph
from gigatrain.engine.plan import assemble
from gigatrain.engine.plan.explain import explain
from gigatrain.engine.plan.grids import Boxes, Grids, GridsCache
from gigatrain.engine.plan.lifetimes import lifetimes, stored_bytes
from gigatrain.engine.plan.placement import link_seconds, place
from gigatrain.engine.plan.plan import Plan, Sweep
from gigatrain.engine.plan.schedule import Schedule, around
from gigatrain.engine.plan.store_search import StoreSearch

_STEPS = 64  # limits on the ladder for each doubling
# Fewer stores, or smaller tiles, can by luck be faster than those before, but not by this much.
_LUCK = 0.97
_LEAST_SHARE = 0.1  # see `_small_first`

# A lower bound on the seconds, and either a plan or a function that gives more branches.
Branch = tuple[float, "Plan | Callable[[], Iterable[Branch]]"]


def make_plan(graph: Graph, budget: Budget) -> Plan:
    """The fastest plan found within `budget`. Raises an `Error` that says why if there is none."""
    search = _Search(graph, budget)
    return _best_first(search.start()) or explain(search.cache, search.resident)


def adapt_plan(model: Plan, graph: Graph, budget: Budget) -> Plan | None:
    """A plan with the stores of `model`, which is for the same graph at a similar size.

    This takes no search. Returns None if those stores do not fit as well as they did in `model`.
    """
    search = _Search(graph, budget)
    if search.free <= 0:
        return None
    stored = {sweep.subgraph.store for sweep in model.sweeps if sweep.subgraph.store is not None}
    sweeps = StoreSearch(search.cache, math.inf, stored).sweeps()
    limits = _ladder(max(min(model.tile_bytes, search.free), 1) / 4, search.free)
    plan = _best_first(_Tilings(search, sweeps, limits, model.squeezed).best())
    return None if plan is None or (plan.scratch_bytes and not model.scratch_bytes) else plan


def _best_first(branches: Iterable[Branch]) -> Plan | None:
    heap: list = []
    age = itertools.count()
    while True:
        for seconds, item in branches:
            if seconds < math.inf:
                heapq.heappush(heap, (seconds, not isinstance(item, Plan), next(age), item))
        if not heap:
            return None
        if isinstance(item := heapq.heappop(heap)[-1], Plan):
            return item
        branches = item()


def _ladder(least: float, most: float) -> np.ndarray:
    steps = np.arange(math.floor(_STEPS * math.log2(least)), _STEPS * math.log2(most) + 1)
    return 2 ** (steps / _STEPS)


def _counted(all_grids: list[Grids], columns: np.ndarray) -> list[Sweep]:
    """The sweeps with these grids. Each computes only the tiles that later ones read."""
    sweeps, read = [], Boxes()
    for grids, column in zip(all_grids[::-1], columns[::-1], strict=True):
        sweep, reads = grids.sweep(int(column), read)
        sweeps.append(sweep)
        read |= {index: around(box, read.get(index)) for index, box in reads.items()}
    return sweeps[::-1]


class _Search:
    def __init__(self, graph: Graph, budget: Budget) -> None:
        self.graph, self.budget, self.schedule = graph, budget, Schedule(graph)
        self.cache = GridsCache(self.schedule, budget)
        self.resident = assemble.resident(self.schedule, budget)
        self.free = budget.device - self.resident.total  # for a tile and for stores
        # A sampled backward pass needs room for one cell, whatever the tiles are.
        self.cell_bytes = max((s.tile_bytes for s in self.cache.samples.values()), default=0)
        self._searched: set[float] = set()

    def start(self) -> Iterator[Branch]:
        if self.free <= self.cell_bytes:
            return
        # No tile takes more than all fields do, each as one tile.
        whole = sum(grids.peaks.max() for grids in StoreSearch(self.cache, math.inf).sweeps())
        useful = min(self.free, max(whole, 1))
        yield from self._at_size(2.0 ** math.ceil(math.log2(useful)))

    def _at_size(self, size: float) -> Iterator[Branch]:
        """Branches with the stores chosen for `size`-byte tiles, at half to twice that size."""
        if size in self._searched:
            return
        self._searched.add(size)
        stores = StoreSearch(self.cache, size)
        if stores.seconds < math.inf:
            # With all stores, tiles can be smallest.
            yield from _Tilings(self, stores.sweeps(), _ladder(size / 2, 2 * size), False).best()
            yield from self._with_fewer(stores.ever_fewer(), size, squeezed=False)
            # `stores` now has the fastest, and so bounds all others.
            yield stores.seconds, partial(self._small_first, size)

    def _small_first(self, size: float) -> Iterator[Branch]:
        """Branches that give up small stores sooner.

        A small store can split a sweep in two, and so keep alive a large one that both halves read.
        """
        choices = StoreSearch(self.cache, size).ever_fewer(_LEAST_SHARE)
        return self._with_fewer(itertools.islice(choices, 1, None), size, squeezed=True)

    def _with_fewer(
        self, choices: Iterator[list[Grids]], size: float, squeezed: bool
    ) -> Iterator[Branch]:
        if (sweeps := next(choices, None)) is None:
            return
        limits = _ladder(size / 2, 2 * size)
        tilings = _Tilings(self, sweeps, limits, squeezed)
        yield from tilings.best()
        # With a forced tile, smaller sizes would only repeat this one, unless memory is short.
        luck = 1 if self.budget.tile else _LUCK
        yield luck * tilings.seconds.min(), partial(self._with_fewer, choices, size, True)
        yield luck * tilings.if_tiles_took_no_room(size), partial(self._at_size, size / 2)


class _Tilings:
    """One choice of stores, priced at each of `limits`. Its arrays have an entry for each limit.

    `squeezed` says that faster stores were given up for want of memory. `_columns` has, for each
    sweep, the number of its fastest grid.
    """

    def __init__(
        self, search: _Search, sweeps: list[Grids], limits: np.ndarray, squeezed: bool
    ) -> None:
        self._search, self._sweeps, self._limits, self._squeezed = search, sweeps, limits, squeezed
        table = np.array([grids.fastest(limits) for grids in sweeps]).reshape(-1, 5, len(limits))
        self._columns, seconds, tiles, self._shares, self._blocks = table.swapaxes(0, 1)
        self.seconds, self._lifetimes = seconds.sum(0), lifetimes(search.graph, sweeps)
        self._room = search.free - tiles.max(0, initial=search.cell_bytes)
        self._stored = stored_bytes(self._lifetimes, self._shares)  # at each moment
        self._untried = np.ones(len(limits), bool)

    def _with_spills(self, room: Any, block: Any) -> np.ndarray:
        """The seconds, with those for the stores that do not fit into `room`."""
        budget, stores = self._search.budget, (self._lifetimes, self._shares, self._blocks)
        disk = place(self._stored.max(0, initial=0), block, room, budget).seconds
        return self.seconds + disk + link_seconds(*stores, self._stored, room, budget.kind)

    def if_tiles_took_no_room(self, size: float) -> float:
        """The least seconds that tiles of at most `size` bytes could lead to."""
        return self._with_spills(self._search.free, 0)[self._limits <= size].min()

    def best(self) -> Iterator[Branch]:
        seconds = self._with_spills(self._room, self._blocks.max(0, initial=0))
        seconds = np.where(self._untried, seconds, np.inf)
        limit = int(seconds.argmin())
        yield seconds[limit], partial(self._work_out, limit)

    def _work_out(self, limit: int) -> Iterator[Branch]:
        """Build the plan for one limit, counting every tile instead of a sample."""
        search, columns = self._search, self._columns[:, limit]
        self._untried &= (self._columns != columns[:, None]).any(0)
        sweeps = _counted(self._sweeps, columns)
        if max((sweep.tile_bytes for sweep in sweeps), default=0) <= search.free:
            sweeps, stored = assemble.with_halos(search.graph, sweeps)
            common = search.schedule, search.budget, search.resident, search.cache.samples
            if plan := assemble.plan(*common, sweeps, stored, self._squeezed):
                yield plan.seconds, plan
            # The sample was about as far off for the other limits.
            sampled = self._stored[:, limit].max(initial=0)
            self._stored *= max(stored.max(initial=0), 1) / max(sampled, 1)
        if self._untried.any():
            yield from self.best()
