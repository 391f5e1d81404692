"""From the memory settings of a config to the engine's budgets."""

from torch import nn

from gigatrain.config.schema import Memory
from gigatrain.engine.ledger import Limits


def optimizer_bytes(module: nn.Module, optimizer: str) -> int:
    """SGD keeps one moving average of each gradient, and the others up to two."""
    averages = 1 if optimizer == "sgd" else 2
    return averages * sum(p.nbytes for p in module.parameters() if p.requires_grad)


def limits_of(memory: Memory) -> Limits:
    return Limits.parse(memory.device, memory.host, memory.scratch, memory.tile)
