"""What a patch encoder leaves in Python's state: counters, caches and values for its caller."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.capture.fake_tensors import StandIns
from gigatrain.engine.capture.module_state import Changes, Snapshot
from gigatrain.engine.capture.patches.encoder import Encoder
from gigatrain.engine.capture.patches.independence import NotPatchwise, PixelFlow
from gigatrain.engine.capture.untiled import StandInMode
from gigatrain.patchwise import cut, encoded


def is_more_than_a_cache(
    encoder: Encoder, flow: PixelFlow, run_again: Callable[[set[int]], Any]
) -> bool:
    """Whether the real run that `flow` followed has left something that others may read.

    A cache holds tensors that depend on no patch, and is filled only once. `run_again` takes the
    ids of tensors that the encoder must not read.
    """
    changes = encoder.snapshot.changes()
    if not changes.places:
        return False
    items = [item for added in changes.new_items() for item in added]
    varying = {id(tensor) for tensor in trees.tensors(items) if flow.varies(tensor)}
    if not varying.isdisjoint(map(id, encoder.module.buffers())):
        raise NotPatchwise("assigns values of its patches to a buffer. Do that behind Patchwise")
    filled = Snapshot(encoder.module, generators=False)
    run_again(varying)
    settled = filled.fingerprint() == Snapshot(encoder.module, generators=False).fingerprint()
    notes = any(isinstance(item, int | float | str) or item is None for item in items)
    return bool(varying) or notes or not items or not settled


def leave_values(encoder: Encoder, x: Tensor, size: int) -> None:
    """Change Python's state as one plain call on `x` does, however many batches will run.

    The call is made on fake tensors. Of the tensors that it leaves, those that depend on the pixels
    or on random draws raise when they are used. The others come from a real run on one patch.
    """
    snapshot, module = encoder.snapshot, encoder.module
    zero = torch.zeros(1, dtype=torch.int32, device=x.device)
    patch = torch.zeros(1, x.shape[1], size, size, dtype=x.dtype, device=x.device)
    encoder.run_batch(patch, zero, zero[0])
    (real := snapshot.changes()).undo()

    mode = StandInMode(stand_ins := StandIns())
    images = stand_ins.new(tuple(x.shape), x.dtype, x.device, x.requires_grad)
    with stand_ins.mode, mode, internals.custom_functions_through(mode.call):
        patches = cut(images, size).flatten(0, 2)
        with PixelFlow(patches) as flow:
            encoded(module, patches)
    stand_ins.mode.spent = True
    # `self.mean = self.mean.to(x.device)` leaves the stand-in of a real tensor.
    _replace(snapshot.changes(), lambda tensor: stand_ins.reals.get(id(tensor), tensor))
    changes = snapshot.changes()
    fakes, reals = (trees.tensors(of_run.new_items()) for of_run in (changes, real))
    if len(fakes) == len(reals):
        pairs = zip(fakes, reals, strict=True)
        known = {id(a): b for a, b in pairs if a.shape == b.shape and not flow.varies(a)}
        _replace(changes, lambda tensor: known.get(id(tensor), tensor))


def _replace(changes: Changes, substitute: Callable[[Tensor], Tensor]) -> None:
    """Substitute the tensors among the new items. An item without any stays the same object."""

    def replaced(item: Any) -> Any:
        return trees.replace(item, Tensor, substitute) if trees.tensors(item) else item

    changes.redo([list(map(replaced, items)) for items in changes.new_items()])
