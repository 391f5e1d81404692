"""Runs an aggregator within the budget: the engine gathers a case's vectors, and it pools them.

The aggregator is any module, so it is never tiled. Its need is found before the images are encoded,
and their calls leave that much free.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gigatrain.data.samples import BatchOfImages, ScaledImage
from gigatrain.engine import Ranks, Session
from gigatrain.features.vectors import Vectors
from gigatrain.images.image import Image
from gigatrain.images.views.mosaic import Mosaic
from gigatrain.models.aggregator import Aggregated
from gigatrain.tasks.objective import Call
from gigatrain.tasks.pooled.replay import summaries

_BLOCK = 2**20  # values that are read at a time
_SHARES = 32  # the room for the aggregator is whole such shares of the budget, so few plans differ


class Member(NamedTuple):
    """One image of a case."""

    given: Image  # what the network takes: its pixels, or its vectors
    source: ScaledImage


class _WholeCall(nn.Module):
    """The aggregator as the engine calls it, on rows that are laid out as `Vectors` are."""

    never_tiled = (
        "model.pooling takes all of a case's vectors at once. Raise the budget, lower the "
        "resolution, or train on fewer with data.patches. Predictions take less with --table-only."
    )

    def __init__(self, network: Aggregated) -> None:
        super().__init__()
        self.network = network.without_backbone()

    def forward(self, x: Tensor, has_coords: bool) -> tuple[Tensor, Tensor | None]:
        network = self.network
        vectors, coords = x[0].flatten(1).T.split([network.width, network.rank], 1)
        return network.aggregate(vectors, coords if has_coords else None)


class Aggregation:
    """The calls that lead from the images of some cases to a pooled vector for each case."""

    def __init__(self, network: Aggregated) -> None:
        self.network, self._whole = network, _WholeCall(network)

    def calls(
        self, cases: Sequence[Sequence[Member]], session: Session, samples: int | None = None
    ) -> list[Call]:
        """The calls that `pooled` makes, in the present grad mode. Nothing is computed."""
        calls: list[Call] = []
        for group in self._groups(cases):
            pooling, gathering = self._calls(group, session, samples)
            again = gathering if len(gathering) > 1 else []
            again = again + (pooling + gathering if len(group) < len(cases) else [])
            calls += [call._replace(gradients=False) for call in again if call.gradients]
            calls += pooling + gathering
        return calls

    def pooled(
        self,
        cases: Sequence[Sequence[Member]],
        session: Session,
        samples: int | None = None,
        upcoming: Sequence[Image] = (),
    ) -> Tensor:
        """The pooled vectors (cases, K). Only one case's activations are in memory at a time.

        The `upcoming` images are decoded meanwhile.
        """
        groups = self._groups(cases)

        def of_group(number: int) -> Tensor:
            each = self._gather(groups[number], session, samples)
            return torch.cat([self.pool(rows, session, upcoming)[0] for rows in each])

        return summaries(self.network, of_group, len(groups))

    def rows(self, member: Member, session: Session) -> Tensor:
        """The foreground rows (n, D + rank) of one image, on the host."""
        return self._gather([[member]], session, None)[0].cpu()

    def pool(
        self, rows: Tensor, session: Session, upcoming: Sequence[Image] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """The pooled vector (1, K) of a case's foreground rows, and any attention."""
        network = self.network
        rows = rows.to(network.head.weight)
        if not len(rows):
            return rows.new_zeros(1, network.aggregator.width), None

        def run(rows: Tensor) -> tuple[Tensor, Tensor | None]:
            arguments = self._as_field(rows), network.has_coords(rows)
            return session.run(self._whole, arguments, upcoming=upcoming)

        if session.ranks.size == 1:
            return run(rows)
        trained = [p for p in network.aggregator.parameters() if p.requires_grad]
        return _Agreed.apply(session.ranks, run, torch.is_grad_enabled(), rows, *trained)

    def _as_field(self, rows: Tensor) -> Tensor:
        return rows.T[(None, ..., *[None] * (self.network.rank - 1))]

    @staticmethod
    def _groups(cases: Sequence[Sequence[Member]]) -> list[Sequence[Sequence[Member]]]:
        """The cases that run together. Single images of one size share a call, for BatchNorm."""
        images = [member.given for case in cases for member in case]
        are_pixels = not any(isinstance(image, Vectors) for image in images)
        is_batch = len(images) == len(cases) and len({image.shape for image in images}) == 1
        return [cases] if are_pixels and is_batch else [[case] for case in cases]

    def _cells(self, image: Image) -> Tensor | None:
        """The cells (n, rank) that are not skipped as background, or None if none is skipped."""
        stride, extent = self.network.stride, image.shape[1:]
        starts = [np.arange(0, size, stride) for size in extent]
        spans = [(at, (at + stride).clip(max=n)) for at, n in zip(starts, extent, strict=True)]
        if not self.network.foreground or (blank := image._blank(spans)) is None:
            return None
        cells = np.argwhere(~blank)  # or else one blank cell, which its mask then leaves out
        return torch.tensor(cells if len(cells) else np.zeros((1, len(extent)), int))

    def _calls(
        self, cases: Sequence[Sequence[Member]], session: Session, samples: int | None
    ) -> tuple[list[Call], list[Call]]:
        """The aggregator's calls on made-up rows, and the calls that gather the rows of pixels."""
        network, gradients = self.network, torch.is_grad_enabled()
        images = [member.given for case in cases for member in case]
        arguments: list[list[Any]] = []
        count = sum(image.count for image in images if isinstance(image, Vectors))
        for image in [BatchOfImages(images)] if len(cases) > 1 else images:
            if not isinstance(image, Vectors):
                cells = self._cells(image) if len(cases) == 1 else None
                every = math.prod(-(-size // network.stride) for size in image.shape[1:])
                count += every if cells is None else len(cells)
                arguments.append([image] if cells is None else [image, cells])
        rows = torch.linspace(0, 1, max(count, 1))[:, None].to(network.head.weight)
        is_tuned = arguments and any(p.requires_grad for p in network.backbone.parameters())
        field = self._as_field(rows.expand(-1, network.width + network.rank))
        field.requires_grad_(bool(is_tuned and gradients))
        pooling = [Call(self._whole, [field, True], gradients)] * len(cases)
        # A bag's rows are also there as they were gathered, with their gradient.
        need = len(cases) * session.whole_bytes(self._whole, pooling[0].images) + field.nbytes
        share = max(session.budget.device // _SHARES, 1)
        spare = -(-need // share) * share
        return pooling, [
            Call(network.summarize, one, gradients, samples, spare=spare) for one in arguments
        ]

    def _gather(
        self, cases: Sequence[Sequence[Member]], session: Session, samples: int | None
    ) -> list[Tensor]:
        """The foreground rows of each case, for cases that run together."""
        network, calls = self.network, iter(self._calls(cases, session, samples)[1])

        def run(call: Call, part: tuple[int, int] = (0, 1)) -> Tensor:
            with session.leaving(call.spare):
                return session.run(call.function, call.images, backward_samples=samples, part=part)

        if len(cases) > 1:
            pairs = zip(run(next(calls)), cases, strict=True)
            return [self._placed(network.foreground_of(rows), case[0]) for rows, case in pairs]
        (members,) = cases
        own = [None if isinstance(member.given, Vectors) else next(calls) for member in members]

        def of_image(number: int) -> Tensor:
            member, call = members[number], own[number]
            if call is None:
                assert isinstance(member.given, Vectors)
                return _rows_of(member.given, network.rank).to(network.head.weight)
            rows = run(call, (number, len(members)))[0]
            return self._placed(network.foreground_of(rows), member)

        return [summaries(network.backbone, of_image, len(members))]

    def _placed(self, rows: Tensor, member: Member) -> Tensor:
        """The rows, with the patches of `data.patches` at the places that they were cut from."""
        if not isinstance(mosaic := member.source.image, Mosaic):
            return rows
        corners, stride = torch.tensor(mosaic.corners).flip(1).to(rows), self.network.stride
        if member.source.mirrored:
            corners[:, 0] = mosaic._source.shape[-1] - stride - corners[:, 0]
        return torch.cat([rows[:, :-2], corners[rows[:, -1].long() // stride]], 1)


def _rows_of(vectors: Vectors, rank: int) -> Tensor:
    rows = np.empty((vectors.count, vectors.width + rank), np.float32)
    for first in range(0, vectors.count, step := max(_BLOCK // vectors.width, 1)):
        span = first, min(first + step, vectors.count)
        block = vectors._read((span, *[(0, 1)] * (rank - 1)))
        rows[slice(*span), :-rank] = block.reshape(vectors.width, -1).T
    rows[:, -rank:] = np.nan if (coords := vectors.coords()) is None else coords
    return torch.from_numpy(rows)


class _Agreed(torch.autograd.Function):
    """Gives all ranks of a team the first one's result and gradients.

    Each runs the aggregator itself, and a GPU's attention kernels may round differently each time.
    The result is on the CPU, so backward runs on the calling thread.
    """

    @staticmethod
    def forward(
        ctx: Any, ranks: Ranks, run: Callable, gradients: bool, rows: Tensor, *trained: Tensor
    ) -> Any:
        rows = rows.detach().requires_grad_(rows.requires_grad)
        with torch.set_grad_enabled(gradients):
            pooled, attention = run(rows)
        ctx.ranks, ctx.pooled, ctx.inputs = ranks, pooled, (rows, *trained)
        if attention is not None:
            ctx.mark_non_differentiable(attention := attention.detach())
        return ranks.broadcast(pooled.detach().clone(), 0).cpu(), attention

    @staticmethod
    def backward(ctx: Any, seed: Tensor, _: Any) -> Any:
        wanted = [tensor for tensor in ctx.inputs if tensor.requires_grad]
        gradients = torch.autograd.grad(ctx.pooled, wanted, seed.to(ctx.pooled), allow_unused=True)
        agreed = {
            tensor: ctx.ranks.broadcast(gradient.contiguous(), 0).to(tensor.device)
            for tensor, gradient in zip(wanted, gradients, strict=True)
            if gradient is not None
        }
        return None, None, None, *map(agreed.get, ctx.inputs)
