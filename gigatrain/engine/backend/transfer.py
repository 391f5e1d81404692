"""Moves tiles between the host and a GPU, through pinned memory and on a stream of its own.

The host stays one tile ahead. While the GPU computes a tile, the host takes in the results of the
one before, and sends the inputs of the next. It waits only for the one before.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gigatrain.engine.backend.devices import retry_on_oom

_PIECE = 2**25  # bytes; PyTorch keeps pinned buffers for good, so they must not grow with tiles
_ON_HOST = torch.empty((), device="cpu")

_Parcel = tuple[Callable[[Tensor], Any], Tensor]  # a callback on the host, and its piece
_Box = tuple[tuple[int, int], ...]


def _apart(tensor: Tensor, device: torch.device) -> bool:
    return tensor.is_cpu and device.type == "cuda"


def _pinned(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)


@cache
def _lane(device: torch.device) -> Any:
    """The device's copy stream. All calls share it, since the allocator has a pool per stream."""
    return torch.get_device_module(device).Stream(device)


def _pieces(into: Tensor, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    count, dim = 1 + values.nbytes // _PIECE, values.shape.index(max(values.shape))
    return zip(into.chunk(count, dim), values.chunk(count, dim), strict=True)


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._api: Any = torch.cuda if device.type == "cuda" else torch.cpu
        self._parcels: list[_Parcel] = []
        self._earlier: tuple[Any, list[_Parcel]] | None = None  # a tile's end, and its results

    @property
    def is_apart(self) -> bool:
        """Whether the device is separate from the host. Meta tensors stand in for a GPU's."""
        return self.device.type == "meta" or _apart(_ON_HOST, self.device)

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host memory for `upload`. Any thread may make and fill it."""
        if _apart(_ON_HOST, self.device):
            return _pinned(_ON_HOST.to(dtype).expand(shape))
        return torch.empty(shape, dtype=dtype, device="cpu")

    def upload(self, buffer: Tensor) -> Tensor:
        if not _apart(buffer, self.device):
            return buffer.to(self.device)
        lane, compute = _lane(self.device), self._api.current_stream(self.device)
        with self._api.stream(lane):
            arrived = buffer.to(self.device, non_blocking=True)
        compute.wait_stream(lane)
        arrived.record_stream(compute)
        return arrived

    def fetch(self, into: Tensor, values: Tensor) -> None:
        """Copy `values` into a tensor on the device."""
        if not _apart(values, self.device):
            into.copy_(values)
            return
        for place, piece in _pieces(into, values):
            # Not straight into `place`, whose memory the tile before may still be using.
            place.copy_(self.upload(_pinned(piece).copy_(piece)))

    def fetched(self, values: Tensor) -> Tensor:
        if not _apart(values, self.device):
            return values.to(self.device)
        if values.nbytes < _PIECE:
            return self.upload(_pinned(values).copy_(values))
        tile = torch.empty(values.shape, dtype=values.dtype, device=self.device)
        self.fetch(tile, values)
        return tile

    def send(self, apply: Callable[[Tensor, Tensor], Any], into: Tensor, values: Tensor) -> None:
        """Call `apply(into, values)`. If `into` is on the host, that happens a tile later."""
        if _apart(into, self.device):
            self._parcels += [(partial(apply, to), piece) for to, piece in _pieces(into, values)]
        else:
            apply(into, retry_on_oom(partial(values.to, into.device)))

    def deliver(self, take: Callable[[_Box, Tensor], Any], box: _Box, values: Tensor) -> None:
        """Call `take(box, values)` on the host. From a GPU, that is a tile later, and in parts.

        `box` is the place of the first dimensions of `values`.
        """
        if not _apart(_ON_HOST, self.device):
            take(box, values.cpu())
            return
        long = [axis for axis, (lo, hi) in enumerate(box) if hi - lo > 1]
        if values.nbytes < _PIECE or not long:
            self._parcels.append((partial(take, box), values))
            return
        axis = long[0]  # so that rows stay whole
        start = box[axis][0]
        for half in values.chunk(2, axis):
            span = start, (start := start + half.shape[axis])
            self.deliver(take, (*box[:axis], span, *box[axis + 1 :]), half)

    def current_stream(self) -> Any:
        return self._api.current_stream(self.device)

    @contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        """Launch kernels on `stream`. The caller's stream waits for them afterwards."""
        outer = self.current_stream()
        with self._api.stream(stream):
            yield
        if outer != stream:
            outer.wait_stream(stream)

    def end_tile(self) -> None:
        """Mark a tile as fully launched, and complete the tile before it."""
        end = self._api.Event()
        end.record(self._api.current_stream(self.device))
        self.complete()
        self._earlier, self._parcels = (end, self._parcels), []

    def end_sweep(self) -> None:
        """Deliver the last tile's results, if it has any, since the next sweep reads them."""
        if self._earlier and self._earlier[1]:
            self.complete()

    def complete(self) -> None:
        """Wait for the last tile that was ended, and deliver its results."""
        if self._earlier is None:
            return
        (end, parcels), self._earlier = self._earlier, None
        end.synchronize()
        downloads = (
            (take, *retry_on_oom(partial(self._download, piece))) for take, piece in parcels
        )
        # Each piece is on its way while the host takes in the one before.
        for current, _ in itertools.pairwise(itertools.chain(downloads, [None])):
            assert current is not None
            take, buffer, arrival = current
            arrival.synchronize()
            take(buffer)

    def _download(self, values: Tensor) -> tuple[Tensor, Any]:
        """Start a copy to the host. Returns the buffer, and the event that marks its arrival."""
        lane, arrival = _lane(self.device), self._api.Event()
        with self._api.stream(lane):
            buffer = _pinned(values).copy_(values, non_blocking=True)
        arrival.record(lane)
        return buffer, arrival
