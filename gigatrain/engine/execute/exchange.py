"""What ranks send each other at the two ends of a sweep."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.backend import trees
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.execute.stores import Store
from gigatrain.engine.execute.sweep import SweepRun
from gigatrain.engine.ir.layout import Region
from gigatrain.engine.plan.plan import Sweep


def send_halos(ranks: Ranks, sweep: Sweep, stores: dict[int, Store]) -> None:
    """Give each rank the parts of the others' blocks that its tiles read."""

    def prepare() -> None:
        for field in sorted({halo.field for halo in sweep.halos}):
            stores[field].borrow(sweep.borrowed(field, ranks.rank))

    if sweep.halos:
        ranks.each(prepare)
    for field, owner, reader, block, region in sweep.halos:
        if ranks.rank == owner:
            ranks.send(stores[field].view(block, region), reader)
        elif ranks.rank == reader:
            view = stores[field].view(block, region)
            view.copy_(ranks.receive(view, owner))


def return_halo_gradients(
    ranks: Ranks, sweep: Sweep, gradients: dict[int, Store], fields: Collection[int]
) -> None:
    """Add the gradients of what was borrowed to its owner's."""
    for field, owner, reader, block, region in sweep.halos:
        if field in fields and ranks.rank == reader:
            ranks.send(gradients[field].view(block, region), owner)
        elif field in fields and ranks.rank == owner:
            view = gradients[field].view(block, region)
            view.add_(ranks.receive(view, reader).to(view.device))


def drop_halos(sweep: Sweep, *tables: dict[int, Store]) -> None:
    for stores in tables:
        for field in stores.keys() & {halo.field for halo in sweep.halos}:
            stores[field].borrow({})


class Peers:
    """The other ranks, as one reduction sees them. It implements `graph.Peers`."""

    def __init__(self, run: SweepRun, reduction: int) -> None:
        self._run, self._ranks = run, run.shared.ranks
        self._field = run.nodes[run.nodes[reduction].fields[0]]

    def totals(self, local_total: Any) -> list[Any]:
        present = [
            total for total in self._ranks.together(lambda: local_total) if total is not None
        ]
        return trees.replace(present, Tensor, lambda part: part.to(self._run.device))

    def add_up(self, tensor: Tensor) -> None:
        self._ranks.add_up(tensor)

    def tiles(self, read: Callable[[Region], Tensor]) -> Iterator[tuple[Region, Tensor]]:
        run, ranks, field = self._run, self._ranks, self._field
        for box, owner in zip(run.sweep.boxes, run.sweep.sharing.owners.tolist(), strict=True):
            region = run.program.owned(box, field.index)
            if owner == ranks.rank:
                ranks.broadcast(read(region), owner)
            else:
                shape = field.field.split_shape(region)
                like = torch.empty(shape, dtype=field.dtype, device=run.device)
                yield region, ranks.broadcast(like, owner).to(run.device)
