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

from gigatrain.data.inputs import PreparedImage
from gigatrain.data.samples import BatchOfImages, ScaledImage
from gigatrain.engine import Ranks, Session
from gigatrain.features.vectors import Vectors
from gigatrain.images.image import Image
from gigatrain.images.views.mosaic import Mosaic
from gigatrain.models.aggregator import Aggregated
from gigatrain.tasks.objective import Call
from gigatrain.tasks.pooled.joint import Joint, with_dense_losses
from gigatrain.tasks.pooled.replay import summaries

_BLOCK = 2**20  # values that are read at a time
_PLENTY = 0.25  # of the free budget: a smaller need does not have to be known exactly
_SHARES = 32  # of the budget; the aggregator's room is rounded up by less than one of them


class Member(NamedTuple):
    """One image of a case."""

    given: Image  # what the network takes: its pixels, or its vectors
    source: ScaledImage
    trains_head: bool = False  # whether the dense head, if there is one, gets a loss


class _Bound(NamedTuple):
    peak: int  # the most bytes that a call takes
    room: float  # the bytes that calls may take without being measured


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

    def __init__(self, network: Aggregated, joint: Joint | None = None) -> None:
        self.network, self._whole, self._joint = network, _WholeCall(network), joint
        self._bounds: dict[tuple, _Bound] = {}  # see `_small_need`

    def calls(
        self, cases: Sequence[Sequence[Member]], session: Session, samples: int | None = None
    ) -> list[Call]:
        """The calls that `pooled` makes, in the present grad mode. Nothing is computed."""
        groups, needs = self._groups(cases), self._needs_together(cases, session)
        calls, alike = list[Call](), dict[tuple, Call]()
        for group in groups:
            count, gathering = self._gathering(group, session, samples)
            arguments = self._made_up(count, self._is_tuned(gathering))
            spare = sum(needs) - max(needs, default=0)
            pooling = [Call(self._whole, arguments, torch.is_grad_enabled(), spare=spare)]
            again = gathering * (len(gathering) > 1)
            again += pooling + gathering if len(groups) > 1 and not needs else []
            first = [call._replace(gradients=False) for call in again if call.gradients]
            for call in first + pooling * len(group) + gathering:
                is_pooling = call.function is self._whole
                calls.append(
                    alike.setdefault((count, call.gradients), call) if is_pooling else call
                )
        return calls

    def pooled(
        self,
        cases: Sequence[Sequence[Member]],
        session: Session,
        samples: int | None = None,
        upcoming: Sequence[Image] = (),
    ) -> Tensor:
        """The pooled vectors (cases, K). Unless they are small, cases run one at a time.

        The `upcoming` images are decoded meanwhile. If the members train the dense head, a further
        column has the sum of each case's dense losses.
        """
        groups, ahead = self._groups(cases), [i for i in upcoming if not isinstance(i, Vectors)]

        def of_group(number: int) -> Tensor:
            each = self._gather(groups[number], session, samples)
            width = self.network.width + self.network.rank
            pooled = torch.cat([self.pool(rows[:, :width], session, ahead)[0] for rows in each])
            losses = torch.stack([rows[:, width:].sum(0) for rows in each])
            return torch.cat([pooled, losses.to(pooled.device)], 1) if losses.numel() else pooled

        if self._needs_together(cases, session):
            return torch.cat(list(map(of_group, range(len(groups)))))
        return summaries(self.network, of_group, len(groups))

    def rows(self, member: Member, session: Session) -> Tensor:
        """The foreground rows (n, D + rank) of one image, on the host."""
        return self._gather([[member]], session, None)[0].cpu()

    def rows_and_probabilities(
        self, image: PreparedImage, session: Session
    ) -> tuple[Tensor, Image]:
        """The same, with the probabilities that the dense head gives in that pass."""
        assert self._joint
        joint, member = self._joint, Member(image.normalized, image.scaled)
        (call,) = self._gathering([[member]], session, None)[1]
        with session.leaving(call.spare):
            rows, probabilities = joint.predict(
                joint.summary_and_cells, call.images, image, session
            )
        return self.network.foreground_of(rows[0]).cpu(), probabilities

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

        if session.ranks.size > 1:
            trained = [p for p in network.aggregator.parameters() if p.requires_grad]
            return _Agreed.apply(session.ranks, run, torch.is_grad_enabled(), rows, *trained)
        if upcoming or not self._small_need(len(rows), rows.requires_grad, session):
            return run(rows)
        with session.autocast():  # the session's own checks would take longer than the call
            return self._whole(self._as_field(rows), network.has_coords(rows))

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

    def _made_up(self, count: int, is_tuned: bool) -> list[Any]:
        """The aggregator's arguments for `count` rows, to plan with. They take no memory."""
        network = self.network
        rows = torch.linspace(0, 1, max(count, 1))[:, None].to(network.head.weight)
        field = self._as_field(rows.expand(-1, network.width + network.rank))
        return [field.requires_grad_(is_tuned), True]

    def _is_tuned(self, gathering: Sequence[Call]) -> bool:
        trained = (p.requires_grad for p in self.network.backbone.parameters())
        return bool(gathering) and torch.is_grad_enabled() and any(trained)

    def _small_need(self, count: int, is_tuned: bool, session: Session) -> _Bound | None:
        """A bound on the bytes that `count` rows need, if it leaves plenty of room; or None.

        A trial takes far longer than a small case does, so one at a power of two serves for all
        counts below it.
        """
        count, mode = 1 << (count - 1).bit_length(), self.network.aggregator.training
        key = count, is_tuned, mode, torch.is_grad_enabled(), session.budget, session.dtype
        if key not in self._bounds:
            arguments = self._made_up(count, is_tuned)
            need, free = session.plan_untiled(self._whole, arguments)
            room = _PLENTY * (free.device - need.weights) * (need.complete and not need.guessed)
            self._bounds[key] = _Bound(need.peak + arguments[0].nbytes, room)
        bound = self._bounds[key]
        return bound if bound.peak <= bound.room else None

    def _needs_together(self, cases: Sequence[Sequence[Member]], session: Session) -> list[int]:
        """The need of each case, if they are all vectors and so small that none needs a replay."""
        needs = []
        for case in cases:
            counts = [m.given.count for m in case if isinstance(m.given, Vectors)]
            if len(counts) < len(case):
                return []
            if (need := self._small_need(sum(counts), False, session)) is None:
                return []
            needs.append(need)
        peaks = [need.peak for need in needs]
        return peaks if sum(peaks) <= min(need.room for need in needs) else []

    def _gathering(
        self, cases: Sequence[Sequence[Member]], session: Session, samples: int | None
    ) -> tuple[int, list[Call]]:
        """The most rows that one of the cases has, and the calls that gather those of pixels.

        Raises if the aggregator cannot take so many.
        """
        network, calls = self.network, list[Call]()
        images = [member.given for case in cases for member in case]
        count = sum(image.count for image in images if isinstance(image, Vectors))
        for image in [BatchOfImages(images)] if len(cases) > 1 else images:
            if not isinstance(image, Vectors):
                cells = self._cells(image) if len(cases) == 1 else None
                every = math.prod(-(-size // network.stride) for size in image.shape[1:])
                count += every if cells is None else len(cells)
                arguments: list[Any] = [image] if cells is None else [image, cells]
                calls.append(Call(network.summarize, arguments, torch.is_grad_enabled(), samples))
        made_up = self._made_up(count, is_tuned := self._is_tuned(calls))
        bound = self._small_need(count, is_tuned, session)
        need = bound.peak if bound else session.whole_bytes(self._whole, made_up)
        need = (
            len(cases) * need + made_up[0].nbytes
        )  # the rows are also there as they were gathered
        # Each different room takes a search for plans, so a small one is a power of two.
        share = max(min(session.budget.device // _SHARES, 1 << need.bit_length()), 1)
        if self._joint and cases[0][0].trains_head:
            pixels = [m.source for case in cases for m in case if not isinstance(m.given, Vectors)]
            calls = self._joint.with_labels(calls, pixels)
        return count, [call._replace(spare=-(-need // share) * share) for call in calls]

    def _gather(
        self, cases: Sequence[Sequence[Member]], session: Session, samples: int | None
    ) -> list[Tensor]:
        """The foreground rows of each case, for cases that run together.

        If they train the dense head, each row ends with its share of its image's dense loss.
        """
        joint = self._joint if cases[0][0].trains_head else None
        network, calls = self.network, iter(self._gathering(cases, session, samples)[1])

        def with_loss(rows: Tensor, loss: Tensor) -> Tensor:
            shares = (loss / max(len(rows), 1)).to(rows).expand(len(rows), 1)
            return torch.cat([rows, shares], 1) if joint else rows

        def run(call: Call, members: Sequence[Member], part: tuple[int, int]) -> list[Tensor]:
            with session.leaving(call.spare):
                each = zip(*with_dense_losses(call, session, part=part), members, strict=True)
            return [with_loss(self._placed(network.foreground_of(r), m), n) for r, n, m in each]

        if len(cases) > 1:
            return run(next(calls), [case[0] for case in cases], (0, 1))
        (members,) = cases
        own = [None if isinstance(member.given, Vectors) else next(calls) for member in members]

        def of_image(number: int) -> Tensor:
            member, call = members[number], own[number]
            if call is None:
                assert isinstance(member.given, Vectors)
                rows = _rows_of(member.given, network.rank).to(network.head.weight)
                return with_loss(rows, torch.zeros(()))
            return run(call, [member], (number, len(members)))[0]

        return [summaries(network if joint else network.backbone, of_image, len(members))]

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
