"""Chooses the fields to store: start with all of them, and drop those not worth their bytes.

A dropped field is computed again by each sweep that reads it. The *delay* is the time that this
adds, and it is negative where storing costs more than computing. Nothing here knows the budget.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from gigatrain.engine.ir.graph import Source
from gigatrain.engine.plan.grids import Grids, GridsCache
from gigatrain.engine.plan.lifetimes import lifetimes, stored_bytes
from gigatrain.engine.plan.placement import disk_price
from gigatrain.engine.plan.subgraph import find_subgraph

# Of a byte, over what it costs on disk. A GPU recomputes so fast that lower prices matter too.
_PRICES = {"cpu": 3.0 ** np.arange(-6, 13), "cuda": 3.0 ** np.arange(-11, 13)}
_SMALLER = 0.99  # times the bytes of the choice before, for a new one to be offered


class Job(NamedTuple):
    """The results of a sweep: a field to store and some reductions."""

    store: int | None
    reductions: tuple[int, ...]


class Priced(NamedTuple):
    """A job's sweep, with its fastest grid within the search's limit."""

    grids: Grids
    seconds: float
    share: float  # of its extent, that the busiest rank computes


class StoreSearch:
    """A search for stores with tiles of at most `tile_limit` bytes, from `stored` or from all."""

    def __init__(
        self, cache: GridsCache, tile_limit: float, stored: Collection[int] | None = None
    ) -> None:
        self.schedule, self.graph = schedule, graph = cache.schedule, cache.schedule.graph
        self._cache, self._tile_limit = cache, tile_limit
        self.stored = set(schedule.possible_stores() if stored is None else stored)
        self.stored.update(cache.samples)  # the maps from which a sampled backward pass draws
        self._optional = sorted(
            self.stored - schedule.required_stores() - set(cache.samples),
            key=lambda index: (-graph.nodes[index].nbytes, -index),
        )
        # The reductions of a stored field are computed in the sweep that writes it.
        self._reductions: dict[int, tuple[int, ...]] = {}
        self._jobs: dict[Job, Priced] = {}
        self._readers: dict[int, set[Job]] = defaultdict(set)
        self._without: dict[int, tuple[float, dict[Job, Priced]]] = {}  # the delay, the new jobs
        jobs = []
        for group in schedule.groups:
            field, *others = {f for index in group for f in graph.nodes[index].fields}
            if others or field not in self.stored or field in cache.samples:
                jobs.append(Job(None, group))
            else:
                self._reductions[field] = group
        self._enter({job: self._price(job) for job in (*jobs, *map(self._job, self.stored))})

    @property
    def seconds(self) -> float:
        """The total time, which is infinite if some sweep has no tile within the limit."""
        return sum(job.seconds for job in self._jobs.values())

    def sweeps(self) -> list[Grids]:
        """The current sweeps, in the order in which they run."""
        return [job.grids for job in self._ordered()]

    def ever_fewer(self, least_share: float = 0) -> Iterator[list[Grids]]:
        """The sweeps of the fastest stores, then of slower ones that take ever less memory.

        A store is priced as if it took at least `least_share` of the bytes of all.
        """
        self._drop_useless()
        peak, at_peak = self._peak()
        offered = peak
        yield self.sweeps()
        kind = self._cache.budget.kind
        for price in disk_price(kind) * _PRICES[kind]:
            while any(
                self._drop(index, price * max(self.graph.nodes[index].nbytes, least_share * peak))
                for index in self._optional
                if index in at_peak
            ):
                self._drop_useless()
                peak, at_peak = self._peak()
                if peak < _SMALLER * offered:
                    offered = peak
                    yield self.sweeps()

    def _ordered(self) -> list[Priced]:
        def order(job: Job) -> tuple[int, bool, int]:
            index = job.reductions[0] if job.store is None else job.store
            return self.schedule.levels[index], job.store is None, index

        return [self._jobs[job] for job in sorted(self._jobs, key=order)]

    def _peak(self) -> tuple[float, set[int]]:
        """The most bytes in stores at any moment, and the fields that are stored then."""
        jobs = self._ordered()
        if not (stores := lifetimes(self.graph, [job.grids for job in jobs])):
            return 0, set()
        sizes = stored_bytes(stores, np.array([job.share for job in jobs]))
        moment = sizes.argmax()
        return sizes[moment], {s.field for s in stores if s.first <= moment <= s.last}

    def _drop_useless(self) -> None:
        while sum(self._drop(index, 0) for index in self._optional if index in self.stored):
            pass

    def _drop(self, index: int, allowed: float) -> bool:
        """Drop a store if its delay is at most `allowed` seconds."""
        writer, readers = self._job(index), self._readers[index]
        if index not in self._without:
            before = [self._jobs[job] for job in (writer, *readers)]
            # Most can be ruled out unpriced: each further reader would repeat the arithmetic,
            # and no more than the overheads of these sweeps can be saved.
            repeats = len(readers) + bool(writer.reductions) - 1
            overheads = sum(job.seconds - job.grids.least_seconds for job in before)
            if repeats * before[0].grids.least_seconds - overheads > allowed:
                return False
            self.stored.remove(index)
            jobs = [*readers, Job(None, writer.reductions)] if writer.reductions else readers
            after = {job: self._price(job) for job in jobs}
            self.stored.add(index)
            delay = sum(job.seconds for job in after.values()) - sum(j.seconds for j in before)
            self._without[index] = delay, after
        delay, after = self._without[index]
        if delay > allowed or delay == math.inf:
            return False
        self.stored.remove(index)
        for source in self._jobs.pop(writer).grids.subgraph.sources:
            self._readers[source].discard(writer)
        self._enter(after)
        return True

    def _job(self, index: int) -> Job:
        return Job(index, self._reductions.get(index, ()))

    def _price(self, job: Job) -> Priced:
        grids = self._cache[find_subgraph(self.graph, job.store, job.reductions, self.stored)]
        _, seconds, _, share, _ = grids.fastest(self._tile_limit).tolist()
        return Priced(grids, seconds, share)

    def _enter(self, jobs: dict[Job, Priced]) -> None:
        self._jobs.update(jobs)
        for job, priced in jobs.items():
            self._without.pop(job.store, None)  # type: ignore[arg-type]
            for source in priced.grids.subgraph.sources:
                self._without.pop(source, None)
                if not isinstance(self.graph.nodes[source].op, Source):
                    self._readers[source].add(job)
