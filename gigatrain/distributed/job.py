"""A process's place among those of a command, and the one way in which they share out work."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from gigatrain.config.schema import Memory
from gigatrain.distributed.progress import Progress
from gigatrain.distributed.watchdog import Watchdog, connect
from gigatrain.engine import Limits, Ranks, Session, default_device

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Job:
    """The processes of a command, in teams. The ranks of a team share the tiles of each image."""

    world: Ranks = field(default_factory=Ranks)
    team: Ranks = field(default_factory=Ranks)
    device: torch.device = field(default_factory=default_device)
    watch: Watchdog | None = None

    @property
    def teams(self) -> int:
        return self.world.size // self.team.size

    @property
    def leads(self) -> bool:
        return self.world.rank == 0

    def by_rank(self) -> "Job":
        """The same processes, each a team of its own, for work that has no tiles."""
        return replace(self, team=Ranks())

    def session(self, memory: Memory, dtype: torch.dtype | None) -> Session:
        """A session for this process's team and device."""
        limits = Limits.parse(memory.device, memory.host, memory.scratch, memory.tile)
        return Session(limits, self.device, dtype, self.team)

    def share(self, costs: Sequence[float]) -> list[int]:
        """The numbers of the items that `map` gives this team, in order."""
        loads, mine = [0.0] * self.teams, []
        for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
            team = loads.index(min(loads))
            loads[team] += costs[number]
            if team == self.world.rank // self.team.size:
                mine.append(number)
        return sorted(mine)

    def map(
        self,
        work: Callable[[Item], Result],
        items: Sequence[Item],
        costs: Sequence[float] | None = None,
        on_start: Callable[[int, float], None] = lambda done, work: None,
    ) -> list[Result]:
        """Do `work` on each item, in teams with even sums of `costs`. Every rank gets all results.

        `on_start` gets estimates for all teams: the items done, and the cost of the current ones.
        """
        costs = costs or [1] * len(items)
        mine, outputs = self.share(costs), {}
        scale = sum(costs) / (sum(costs[number] for number in mine) or 1)
        for done, number in enumerate(mine):
            on_start(done * self.teams, costs[number] * scale)
            outputs[number] = work(items[number])
        results = {number: r for part in self.world.gather(outputs) for number, r in part.items()}
        return [results[number] for number in range(len(items))]

    def map_with_progress(
        self, label: str, work: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """`map` for items of equal cost, with a progress bar if it takes long."""
        with Progress(len(items), self.leads, delay=2) as progress:
            return self.map(work, items, None, progress.counting(label, len(items)))

    @contextmanager
    def finishing(self, save: Callable[[], None]) -> Iterator[None]:
        """Call `save` however the block ends: from another thread, if another rank ends the job."""
        if self.watch:
            self.watch.before_exit = save
        try:
            yield
        finally:
            save()
            if self.watch:
                self.watch.before_exit = None


class Mailbox:
    """A queue that takes each team's results to rank 0 during `map`, so that it can save."""

    def __init__(self, job: Job) -> None:
        self._store = connect() if job.teams > 1 else None
        self._speaks, self._read, self._letters = job.team.rank == 0, 0, list[Any]()

    def post(self, value: Any) -> None:
        """Send a value, which must be plain JSON, to the first rank."""
        if self._store is None:
            self._letters.append(value)
        elif self._speaks:
            self._store.set(f"letter{self._store.add('letters', 1)}", json.dumps(value))

    def collect(self) -> list[Any]:
        """The values that have been posted since the last call."""
        letters, self._letters = self._letters, []
        while self._store and self._store.check([key := f"letter{self._read + 1}"]):
            letters.append(json.loads(self._store.get(key)))
            self._read += 1
        return letters
