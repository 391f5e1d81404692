"""Measures the peak memory of a step, and injects out-of-memory errors."""

import torch

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.backend.tracker import Tracker

MiB = 2**20


def measured(net, inputs, calls=1):
    """Peak tensor bytes of a step, with gradients left over from the step before."""
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with Tracker() as tracker:
        outputs = [out for _ in range(calls) for out in trees.tensors(net(*inputs))]
        if torch.is_grad_enabled():
            sum(out.sum() for out in outputs).backward()
    return tracker.peak + (1 + torch.is_grad_enabled()) * sum(p.nbytes for p in net.parameters())


class Failing(internals.DispatchMode):
    """Runs out of memory at the operators with these numbers, among those that make a tile."""

    def __init__(self, moments=(), least=0):
        super().__init__()
        self.moments, self.least, self.count, self.failures = set(moments), least, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view or func._schema.is_mutable:
            return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if any(t.ndim > 3 and t.shape[2:].numel() > self.least for t in trees.tensors(result)):
            self.count += 1
            if self.count in self.moments:
                self.failures += 1
                raise torch.OutOfMemoryError("CUDA out of memory.")
        return result
