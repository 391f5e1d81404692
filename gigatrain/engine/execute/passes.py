"""Runs one sweep forward or backward on this rank's tiles, with the exchanges between ranks."""

from functools import partial

from torch import Tensor

from gigatrain.engine.backend.devices import retry_on_oom
from gigatrain.engine.execute import exchange
from gigatrain.engine.execute.backward import Backward
from gigatrain.engine.execute.forward import Forward
from gigatrain.engine.execute.sweep import SweepRun, Values
from gigatrain.engine.execute.tile_loop import TileLoop


def forward(run: SweepRun, smalls: Values, last: bool) -> list[Tensor]:
    """Write the store, and return the values of the reductions. Backward follows the `last`."""
    shared, sweep, ranks = run.shared, run.sweep, run.shared.ranks
    batches = sweep.batches(sweep.tiles_of(ranks.rank))[::-1]  # to end where backward starts
    keep = tuple(map(sweep.box, batches[-1])) if last and sweep.backward and batches else ()
    on_tiles = partial(shared.on_tiles, sweep, False)

    exchange.send_halos(ranks, sweep, shared.stores)
    ranks.each(lambda: TileLoop(run, Forward(run, smalls, keep)).run(batches, on_tiles))
    exchange.drop_halos(sweep, shared.stores)

    if ranks.size > 1:
        for index, op in run.reductions.items():
            run.totals[index] = op.across_ranks(run.totals.get(index), exchange.Peers(run, index))
    return [retry_on_oom(partial(op.finish, run.totals[i])) for i, op in run.reductions.items()]


def backward(run: SweepRun, smalls: Values, reduction_grads: Values) -> Values:
    """Add to the gradients of stored sources, and return those of the small inputs.

    `reduction_grads` has the gradients of the reductions; that of the store is in `run.shared`.
    """
    shared, sweep, ranks = run.shared, run.sweep, run.shared.ranks
    incoming = shared.gradients.pop(run.subgraph.store, None)  # type: ignore[arg-type]
    if incoming is None and not reduction_grads:
        shared.kept.clear()
        return {}
    worker = Backward(run, smalls, reduction_grads, incoming)
    on_tiles = partial(shared.on_tiles, sweep, True)

    def own_tiles() -> set[int]:
        batches = sweep.batches(sweep.tiles_of(ranks.rank))
        # The first always runs, so that gradients are zero and not None.
        others = sorted(number for batch in batches[1:] for number in batch)
        reached = retry_on_oom(partial(worker.reached, others))
        if skipped := len(others) - len(reached):
            on_tiles(skipped)
        TileLoop(run, worker).run(batches[:1] + sweep.batches(reached), on_tiles)
        return {*worker.sums, *worker.stores}

    exchange.send_halos(ranks, sweep, shared.stores)
    indices = sorted(set().union(*ranks.together(own_tiles)))
    fields = [index for index in indices if run.nodes[index].layout]
    sums = [index for index in indices if index not in fields]
    # An idle rank adds zeros.
    ranks.each(lambda: [*map(worker.gradient_store, fields), *map(worker.sum_for, sums)])
    exchange.return_halo_gradients(ranks, sweep, shared.gradients, fields)
    exchange.drop_halos(sweep, shared.stores, shared.gradients)
    for index in sums:
        ranks.add_up(worker.sums[index])
    return {i: retry_on_oom(partial(t.to, smalls[i].dtype)) for i, t in worker.sums.items()}
