"""A way to plan for a GPU on a machine without one."""

import torch

import gigatrain
from gigatrain.engine.backend import devices
from gigatrain.engine.stream import runner_of

CPU = torch.device("cpu")


def planned_for_a_gpu(module, memory=2**30, host=0, tile=None):
    net = gigatrain.stream(module)
    runner_of(net).ledger.budgets[CPU] = devices.Budget(memory, host, 0, "cuda", tile)
    return net
