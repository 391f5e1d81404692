"""A hash of what a backbone computes, which detects changes that file checksums miss.

A factory may import from anywhere, read settings from a file, or keep tensors outside its state
dict. If that affects the features, it shows in the PyTorch functions that the backbone calls, or
in their arguments. Results are left out, since their rounding differs between machines.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils.weak import WeakIdKeyDictionary

from gigatrain.patchwise import Patchwise


def tensor_bytes(value: Tensor) -> memoryview | bytes:
    if not value.numel():
        return b""
    flat = value.detach().cpu().contiguous().as_strided([value.numel()], [1])
    return flat.view(torch.uint8).numpy().data


class _Trace(TorchFunctionMode):
    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.digest, self._calls = hashlib.sha256(), 0
        self._origins = WeakIdKeyDictionary({image: "image"})

    def _described(self, value: Any) -> Any:
        """The JSON form of an argument. A tensor is named by the call that made it, or hashed."""
        if isinstance(value, Tensor):
            if value not in self._origins:
                content = hashlib.sha256(tensor_bytes(value)).hexdigest()
                return [content, value.shape, str(value.dtype)]
            return self._origins[value]
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, slice):
            return value.start, value.stop, value.step
        return str(value) if isinstance(value, torch.dtype | complex) else type(value).__name__

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = resolve_name(function) or function.__name__
        self.digest.update(json.dumps([name, args, kwargs], default=self._described).encode())
        result = function(*args, **(kwargs or {}))
        self._calls += 1
        for place, part in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(part, Tensor):
                self._origins[part] = f"{self._calls}.{place}"
        return result


@torch.no_grad()
def computation_digest(backbone: nn.Module, channels: int, rank: int) -> str:
    """A hash of the PyTorch calls that the backbone makes in eval mode, on a small blank image."""
    net, size = backbone, [128 if rank == 2 else 32] * (rank - 1) + [128]
    if isinstance(backbone, Patchwise):
        net, size = backbone.encoder, [backbone.size] * 2
    device = next(iter([*net.parameters(), *net.buffers()]), torch.empty(0)).device
    image = torch.zeros(1, channels, *size, device=device)
    net.eval()
    with torch.random.fork_rng([device] if device.type == "cuda" else []), _Trace(image) as trace:
        net(image)
    return trace.digest.hexdigest()
