"""The operator: a window whose kernel equals its stride, with any network inside."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.engine.backend import internals
from gigatrain.engine.capture.builder import Builder
from gigatrain.engine.capture.ops.window import Aligned
from gigatrain.engine.capture.patches.encoder import Encoder
from gigatrain.engine.capture.patches.independence import NotPatchwise
from gigatrain.engine.capture.patches.leftovers import leave_values
from gigatrain.engine.capture.patches.trial import Trial, try_encoder
from gigatrain.engine.ir.batches import batch_sizes
from gigatrain.engine.ir.geometry import Enlarge, Reach, Window
from gigatrain.engine.ir.graph import Cost, FieldOp, Graph, ImageSource, Node
from gigatrain.engine.ir.layout import Layout, Region
from gigatrain.patchwise import cut, side_by_side

_CACHED_PIXELS = 2**19  # in a batch whose maps stay in a CPU's cache, which is a fifth faster


@dataclass(eq=False)
class Patches(FieldOp):
    """The operator that runs an encoder in batches. Its small inputs are a seed and weights."""

    encoder: Encoder
    size: int
    keys: np.ndarray  # for each patch, its number; blank patches of one shape have the same
    reach: tuple[Reach | None, ...]
    cost: Cost

    def run(
        self, tiles: Sequence[Tensor], smalls: Sequence[Tensor], need: Region, region: Region
    ) -> Tensor:
        return self.run_stacked([tiles[0][None]], smalls, [need], [region])[0]

    def run_stacked(
        self,
        stacks: Sequence[Tensor],
        smalls: Sequence[Tensor],
        needs: Sequence[Region],
        regions: Sequence[Region],
    ) -> Tensor:
        patches, device = cut(stacks[0].flatten(0, 1), self.size), stacks[0].device
        patches = patches.unflatten(0, (len(regions), -1))  # (tiles, images, rows, columns, ...)
        images = np.arange(patches.shape[1])[:, None, None]
        here = np.stack([self.keys[tuple(slice(*span) for span in region)] for region in regions])
        here = here[:, None] + self.keys.size * images
        distinct, firsts, inverse = np.unique(here, return_index=True, return_inverse=True)
        keys, places, *index = (
            torch.from_numpy(np.ascontiguousarray(part)).to(device, non_blocking=True)
            for part in (
                distinct.astype(np.int32),
                inverse.ravel(),
                *np.unravel_index(firsts, here.shape),
            )
        )
        batch: int | list[int] = len(keys)
        if device.type == "cuda":
            batch = batch_sizes(len(keys), self.cost.largest_batch)
        elif device.type == "cpu" and not torch.is_grad_enabled():
            batch = max(_CACHED_PIXELS // self.size**2, 1)
        batches = (
            (patches[tuple(at)].contiguous(), batch_keys)
            for batch_keys, *at in zip(*(part.split(batch) for part in (keys, *index)), strict=True)
        )
        parts = self.encoder.run(batches, smalls[1:], smalls[0])
        features = torch.cat(parts) if len(parts) > 1 else parts[0]
        return features.flatten(1)[places].unflatten(0, here.shape).movedim(-1, 2).contiguous()


def prepare(
    builder: Builder, x: Tensor, module: nn.Module, size: int
) -> tuple[Encoder, Trial] | None:
    """The encoder and its trial, or None if `x` is no 2D feature map. Pause the recorder first."""
    layout = builder.layout(x)
    if layout is None or layout != Layout.trailing(layout.shape, 2) or len(layout.extent) != 2:
        return None
    with internals.without_dispatch_modes():
        patch = torch.zeros((), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)
        try:
            encoder, trial = try_encoder(module, patch.expand(x.shape[1], size, size))
        except NotPatchwise as reason:
            what, _, remedy = str(reason).rpartition(". ")
            builder.refuse(f"its encoder {what}", remedy)
        if trial.side_effects.leaves_values:
            leave_values(encoder, x, size)
    return encoder, trial


def lower(builder: Builder, x: Tensor, size: int, encoder: Encoder, trial: Trial) -> Tensor:
    graph, source, images = builder.graph, builder.node(x), len(x)
    extent = tuple(-(-length // size) for length in x.shape[2:])
    keys, blank = np.arange(np.prod(extent)).reshape(extent), _blank_patches(graph, source, size)
    shared = []
    if blank is not None:
        # The last row and column differ if they are padded.
        rows, columns = (size * np.arange(1, -(-n // size) + 1) > n for n in x.shape[2:])
        shapes = 2 * rows[:, None] + columns
        shared = [same for shape in range(4) if (same := blank & (shapes == shape)).any()]
    for same in shared:
        keys[same] = keys[same][0]
    work = trial.cost.work
    assert work
    cost = trial.cost._replace(
        work=work._replace(bytes=images * work.bytes, backward_bytes=images * work.backward_bytes),
        **{
            name: images * getattr(trial.cost, name)
            for name in ("flops", "backward_flops", "saved_bytes", "temporary_bytes")
        },
    )
    reach = tuple(Window(length, size, size, 0) for length in x.shape[2:])
    op = Patches(encoder, size, keys, reach, cost)
    op.shared = shared
    graph.rules_depend_on_size |= x.is_cuda  # there, only one batch of patches may run whole
    if trial.side_effects.draws:
        graph.own_rules, op.positional = True, blank is None
        seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device="cpu").to(x.device)
    else:
        seed = torch.zeros((), dtype=torch.int32, device=x.device)
    shape = images, math.prod(trial.shape), *extent
    out = builder.stand_ins.new(shape, trial.dtype, graph.device, trial.requires_grad)
    with internals.without_function_modes():
        smalls = [builder.snapshot(tensor) for tensor in (seed, *encoder.tensors)]
    node = builder.add(op, out, [source], smalls, Layout.trailing(shape, 2))
    return _laid_out(builder, node, trial) if trial.shape[1:] else builder.bind(out, node)


def _laid_out(builder: Builder, vectors: Node, trial: Trial) -> Tensor:
    """The patches' maps side by side. It is an operator of its own, so tiles hold whole patches."""
    (images, _, *extent), (width, *grid) = vectors.shape, trial.shape
    reach = tuple(map(Enlarge, extent, grid))
    op = Aligned(lambda tiles: side_by_side(tiles[0], grid), (0, 1), reach, Cost())
    shape = images, width, *map(operator.mul, extent, grid)
    out = builder.stand_ins.new(shape, trial.dtype, builder.graph.device, trial.requires_grad)
    return builder.bind(out, builder.add(op, out, [vectors], [], Layout.trailing(shape, 2)))


def _blank_patches(graph: Graph, node: Node, size: int) -> np.ndarray | None:
    """A mask of the blank patches, or None unless the field is a pointwise map of one image."""
    while not isinstance(node.op, ImageSource):
        before = [graph.nodes[index] for index in set(node.fields)]
        if len(before) != 1 or any(node.op.reach) or node.op.positional:
            return None
        if before[0].field.dims[-2:] != node.field.dims[-2:]:
            return None
        node = before[0]
    starts = [np.arange(0, length, size) for length in node.field.extent]
    spans = [(at, (at + size).clip(max=n)) for at, n in zip(starts, node.field.extent, strict=True)]
    return node.op.image.blank(spans)
