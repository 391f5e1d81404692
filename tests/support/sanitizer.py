"""PyTorch's stream sanitizer, extended to views, pinned memory and memory that is reused.

It finds a missing wait from the order of launches, events and waits, so it needs no race to
happen. It works alike on a real GPU and on the mock.
"""

import itertools
import traceback
import weakref
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import torch
from torch.cuda import _gpu_trace, _sanitizer

from gigatrain.engine.backend import internals, trees

HOST = -1  # the host, as a stream that every other stream waits for at once
# These touch no memory, though they are not views.
NO_ACCESS = frozenset(("record_stream", "is_pinned", "device", "_unsafe_view", "set_"))


def _caller(frame):
    """The innermost frame of gigatrain. A whole stack for each launch would double the time."""
    frames = traceback.walk_stack(frame)
    ours = (at for at in frames if at[0].f_globals.get("__name__", "").startswith("gigatrain"))
    return itertools.islice(ours, 1)


@cache
def event_handler():
    """PyTorch's record of streams and events. Its callbacks last as long as the process."""
    handler = _sanitizer.EventHandler()
    _sanitizer.traceback = SimpleNamespace(StackSummary=traceback.StackSummary, walk_stack=_caller)
    torch._C._activate_gpu_trace()
    for name in """event_creation event_deletion event_record event_wait event_synchronization
            stream_creation stream_synchronization device_synchronization""".split():
        getattr(_gpu_trace, f"register_callback_for_{name}")(getattr(handler, f"_handle_{name}"))
    return handler


class Sanitizer(internals.UncompiledMode):
    def __init__(self):
        super().__init__()
        self.races, self.streams = [], set()
        self._handler = event_handler()
        self._met = weakref.WeakSet()  # storages
        self._guarded = set()  # addresses that are not reused until every stream is done with them
        self._pinned = set()  # addresses

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name == "record_stream":
            self._guarded.update(self._addresses(args))
        if name in NO_ACCESS or func.is_view:
            return result
        written = self._addresses((result, internals.written_arguments(func, args, kwargs or {})))
        if "empty" in name or not (read := self._addresses((args, kwargs))) | written:
            return result
        if any(tensor.is_cuda for tensor in trees.tensors((args, kwargs, result))):
            self._launch(torch.cuda.current_stream().cuda_stream, read, written, func)
        else:
            self._launch(HOST, read, written, func)
            self._handler.syncs.all_streams_wait_for_stream(HOST)
        return result

    def _addresses(self, tree):
        """The storages of the real tensors that are on the GPU or pinned."""
        found = set()
        for tensor in trees.tensors(tree):
            if internals.is_fake(tensor) or tensor.layout != torch.strided or not tensor.numel():
                continue
            storage = tensor.untyped_storage()
            if storage not in self._met:
                self._meet(storage, tensor.is_cpu and tensor.is_pinned())
            if tensor.is_cuda or storage.data_ptr() in self._pinned:
                found.add(storage.data_ptr())
        return found

    def _meet(self, storage, pinned):
        """A new tensor inherits the accesses to its memory, unless its allocator has waited."""
        self._met.add(storage)
        address = storage.data_ptr()
        if address in self._guarded or address in self._pinned:
            self._handler.tensors_accessed.accesses.pop(address, None)
        self._guarded.discard(address)
        (self._pinned.add if pinned else self._pinned.discard)(address)

    def _launch(self, stream, read, written, func):
        self.streams.add(stream)
        names = {address: [] for address in read | written}
        self.races += self._handler._handle_kernel_launch(
            stream, read - written, written, set(), func._schema, names
        )


@contextmanager
def sanitized():
    """Yields a `Sanitizer`, whose `races` are those of this thread and of autograd's."""
    sanitizer = Sanitizer()
    torch.cuda.synchronize()
    event_handler().tensors_accessed.accesses.clear()
    with sanitizer:
        yield sanitizer
