"""Tries a patch encoder on a few real patches, for what fake tensors cannot show."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from gigatrain.engine.capture import module_state
from gigatrain.engine.capture.patches.encoder import Encoder
from gigatrain.engine.capture.patches.independence import MIXES, NotPatchwise, PixelFlow
from gigatrain.engine.capture.patches.leftovers import is_more_than_a_cache
from gigatrain.engine.ir.graph import Mode

_ROUNDING = {torch.float64: 1e-7, torch.float32: 5e-3}  # between batch sizes; TF32 has 10 bits
_ROUNDING_IN_HALVES = 0.1


def probe(encoder: Encoder, patch: Tensor, takes_nan: bool) -> bool:
    """Raise if a patch's features depend on its batch. Returns whether it leaves values behind.

    A patch of noise must give the same features alone as between patches of NaN, which gets
    through any mixing of the batch, also one whose weight is still zero. It is the second of four,
    so that a flip moves it. Unless the encoder `takes_nan`, the others are noise too.
    """
    device, generator = patch.device, torch.Generator().manual_seed(0)
    batch = torch.rand(4, *patch.shape, generator=generator, device="cpu")
    if takes_nan:
        batch[[0, 2, 3]] = math.nan
    batch = batch.to(device, patch.dtype)
    keys = torch.arange(len(batch), dtype=torch.int32, device=device)

    def run_batch(unknown: Collection[int] = ()) -> tuple[Tensor, PixelFlow]:
        with PixelFlow(patches := batch.clone(), unknown) as flow:
            flow.follow(seed := keys[1].clone())
            return encoder.run_batch(patches, keys, seed), flow

    with module_state.dry_run(encoder.module) as run, torch.no_grad():
        state = torch.get_rng_state()
        between, flow = run_batch()
        if run.may_seed and not torch.equal(state, torch.get_rng_state()):  # our draws take none
            raise NotPatchwise("seeds PyTorch's generator. Seed it before the call")
        flow.check(between)
        leaves_values = is_more_than_a_cache(encoder, flow, run_batch)
    if run.changes.drew or run.iterated:
        raise NotPatchwise(
            "draws from Python's or NumPy's generator, or from an iterator. Use torch.rand"
        )
    constants = [tensor.detach() for tensor in encoder.tensors]
    [alone] = encoder.run([(batch[1:2], keys[1:2])], constants, keys[1])
    if alone.requires_grad:
        raise NotPatchwise(
            "holds a trainable tensor where gigatrain cannot replace it, such as in a default "
            "argument or a partial. Make it an attribute"
        )
    in_halves = Mode.current(device).autocast is not None
    rounding = _ROUNDING_IN_HALVES if in_halves else _ROUNDING.get(alone.dtype, _ROUNDING_IN_HALVES)
    expected, actual = alone[0].double(), between[1].double()
    if expected.isfinite().all() and not (actual - expected).norm() <= rounding * expected.norm():
        raise NotPatchwise(MIXES)
    return leaves_values
