"""Tells whether tensors have changed, also by ways that autograd does not notice."""

import itertools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from gigatrain.engine.backend import internals

_PIECE = 2**16  # bytes that are copied at once, of a tensor with gaps in its memory


def as_bytes(tensor: Tensor) -> Tensor:
    # A single element counts as contiguous with any stride, which `view` then refuses.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def crc(tensor: Tensor, start: int = 0) -> int:
    """The CRC-32 of a tensor on the host. A broadcast value is read once."""
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor = tensor.detach()[once]
    tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.is_contiguous() or tensor.nbytes <= _PIECE:
        return zlib.crc32(as_bytes(tensor).numpy().data, start)
    tensor = tensor.squeeze()
    for piece in tensor.split(max(_PIECE * len(tensor) // tensor.nbytes, 1)):
        start = crc(piece, start)
    return start


class Checksums:
    """A record of some tensors' state. Only `shared` ones can be written via NumPy or `data`."""

    def __init__(self, tensors: Sequence[Tensor], shared: Sequence[bool]) -> None:
        # A computed tensor's graph leads back to the call that keeps these.
        self._tensors = [t if t.is_leaf else t.detach() for t in tensors]
        watched = [i for i, tensor in enumerate(tensors) if shared[i] and type(tensor) in _PLAIN]
        self._on_host = [i for i in watched if tensors[i].is_cpu]
        floats = (i for i in watched if tensors[i].is_cuda and tensors[i].is_floating_point())
        self._on_gpu = sorted(floats, key=lambda i: str(tensors[i].dtype))
        self._before = self._take()

    def _take(self) -> tuple[list[int], list[int], Tensor | None]:
        tensors, norms = self._tensors, None
        with internals.without_dispatch_modes(), torch.no_grad():
            sums = [crc(tensors[i]) for i in self._on_host]
            if self._on_gpu:
                norms = _norms([tensors[i] for i in self._on_gpu])
        return list(map(internals.version, tensors)), sums, norms

    def changed(self) -> list[int]:
        """The indices of the tensors that have changed."""
        (versions, sums, norms), now = self._before, self._take()
        indices = [i for i, (a, b) in enumerate(zip(versions, now[0], strict=True)) if a != b]
        indices += [i for i, a, b in zip(self._on_host, sums, now[1], strict=True) if a != b]
        if norms is not None and now[2] is not None:
            indices += [
                i for i, d in zip(self._on_gpu, (norms != now[2]).tolist(), strict=True) if d
            ]
        return indices


def _norms(tensors: list[Tensor]) -> Tensor:
    """The norm of each tensor, in one launch for each dtype and without a wait for the GPU.

    They are summed in at least float32, with or without autocast, so that two calls agree.
    """
    norms: list[Tensor] = []
    with torch.autocast("cuda", enabled=False):
        for dtype, alike in itertools.groupby(tensors, lambda tensor: tensor.dtype):
            norms += internals.norms(list(alike), 2, torch.promote_types(dtype, torch.float32))
        return torch.stack(norms).nan_to_num()


_PLAIN = Tensor, torch.nn.Parameter
