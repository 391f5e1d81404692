"""Notices a module that seeds or rewinds one of PyTorch's generators during forward.

Random operators draw when the graph runs, after all Python code. So a generator that the code sets
between two draws, or after one, would be set at the wrong time.
"""

import torch
from torch import Tensor


class Generators:
    """A check that advances generators at each draw, and notices if the module sets one."""

    def __init__(self, watch_default: bool) -> None:
        """The default generator cannot be watched while other threads may be using it."""
        self._seed = torch.initial_seed()
        self._first: dict[torch.Generator, Tensor] = {}
        self._expected: dict[torch.Generator, Tensor] = {}
        if watch_default:
            self.draw([torch.default_generator])

    def draw(self, generators: list[torch.Generator]) -> bool:
        """Advance the known generators and `generators`. Returns False if any had been set."""
        untouched = self.untouched()
        for generator in dict.fromkeys([*self._first, *generators]):
            self._first.setdefault(generator, generator.get_state())
            torch.rand((), generator=generator, device=generator.device)
            self._expected[generator] = generator.get_state()
        return untouched

    def untouched(self) -> bool:
        states = (torch.equal(g.get_state(), state) for g, state in self._expected.items())
        return torch.initial_seed() == self._seed and all(states)

    def rewind(self) -> None:
        for generator, state in self._first.items():
            generator.set_state(state)
