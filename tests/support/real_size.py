"""Plans a module for an image that is never read. A small map may be gathered, a real one not."""

import numpy as np
import torch

from gigatrain.engine.backend import trees
from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.ir.inputs import find_arguments
from gigatrain.engine.plan.planner import Planner
from tests.support.exact import Fn

BUDGET = Budget(device=2**31, host=2**31, scratch=2**42)


class Unread:
    dtype = np.dtype("float32")

    def __init__(self, *shape):
        self.shape = shape

    def __getitem__(self, index):
        raise AssertionError("Planning reads no pixels.")


def assert_streams(module, *shape, budget=BUDGET, work=4):
    """Assert that a training step on the sum of the module's outputs gathers nothing.

    It takes less than `work` times the FLOPs of a plain step.
    """

    def total(m, x):
        return sum(out.sum(dtype=torch.float64) for out in trees.tensors(m.inner(x)))

    model = Fn(total, inner=module)
    plan = Planner(model).decide(find_arguments(model, [Unread(*shape)], {}), budget, Ranks()).plan
    assert not plan.gathered, plan.gathered
    assert plan.work_ratio < work, plan.work_ratio
    return plan
