"""Counts the bytes of live tensors, real or fake."""

import weakref
from typing import Any

from torch import Tensor

from gigatrain.engine.backend import internals, trees


class Tracker(internals.DispatchMode):
    """A mode that counts the tensors that operators return, but not a kernel's own workspace."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._known: set[int] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = self.run(func, args, kwargs or {})
        if made := trees.tensors(result):
            input_storages = set(map(internals.storage_id, trees.tensors((args, kwargs))))
            for tensor in made:
                if internals.storage_id(tensor) not in input_storages:
                    self._add(tensor)
        return result

    def run(self, func: Any, args: tuple, kwargs: dict) -> Any:
        return func(*args, **kwargs)

    def _add(self, tensor: Tensor) -> None:
        key = internals.storage_id(tensor)
        if key not in self._known and key != id(tensor):  # or it has no storage to watch
            with internals.without_function_modes():
                storage = tensor.untyped_storage()
            self._known.add(key)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._remove, key, storage.nbytes())

    def _remove(self, key: int, size: int) -> None:
        self._known.remove(key)
        self.live -= size
