"""`stream`, which wraps a module so that a `Runner` makes its calls."""

from pathlib import Path
from typing import Any

from torch import nn

from gigatrain.engine.backend import internals, trees
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.ledger import Limits
from gigatrain.engine.runner import Runner
from gigatrain.errors import Error


def stream(
    module: nn.Module,
    *,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    scratch: str | Path | bool | None = None,
    tile: int | None = None,
    group: Any = None,
    backward_samples: int | None = None,
) -> nn.Module:
    """Wrap `module` so that it runs tile by tile, with the results it has on the whole image.

    The wrapper shares the module's parameters and buffers, and takes and returns what it does.
    The first argument is an `Image` or a tensor (N, C, *spatial).

        net = gigatrain.stream(model, memory="4GiB")
        criterion(net(slide.normalized(mean, std)), label).backward()

    Args:
        memory: bytes, or text such as "4GiB", for all tensors on the module's device.
        host_memory: the same for feature maps and decoded pixels in RAM. On a CPU the two add up.
            Both default to a safe share of what is free.
        scratch: the folder for feature maps that fit in neither. False forbids it.
        tile: forces tiles of about this many input pixels a side, for tests and benchmarks.
        group: a `torch.distributed` process group, whose ranks share each call's tiles. All pass
            the same inputs, and all get the full result and gradients. The budgets are per rank.
        backward_samples: run the backbone's backward on about this many cells of the image, drawn
            by importance, without bias. The outputs and the head's gradient stay exact.
    """
    if not isinstance(module, nn.Module):
        raise Error(f"stream() takes an nn.Module, not a {type(module).__name__}.")
    if backward_samples is not None and (type(backward_samples) is not int or backward_samples < 1):
        raise Error(
            f"backward_samples={backward_samples!r} is not a number of cells. Give a whole number "
            "such as 256, or None for an exact backward pass."
        )
    limits = Limits.parse(memory, host_memory, scratch, tile)
    return Streamed(Runner(module, limits, Ranks(group), backward_samples=backward_samples))


class Streamed(nn.Module):
    """The wrapper that `stream` returns. Attributes that it lacks are those of its `module`."""

    module: nn.Module

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.module, self.training = runner.module, runner.module.training
        self._runner = runner

    @internals.never_compiled  # tracing the engine would take minutes, and gain nothing
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(internals.is_fake, trees.tensors((args, kwargs)))):
            return self.module(*args, **kwargs)  # within another streamed module
        return runner_of(self).run(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name) if self._passes_on(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._passes_on(name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def _passes_on(self, name: str) -> bool:
        on_wrapper = (
            name in vars(self) or name in ("module", "_runner") or hasattr(type(self), name)
        )
        private = name.startswith(("__", "_torchdynamo", "_compiled"))
        return (
            not (on_wrapper or private) and "_runner" in vars(self) and hasattr(self.module, name)
        )

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        """Load a state dict, accepting the keys of the unwrapped module too."""
        plain = {prefix + key for key in self.module.state_dict()}
        wrapped = {f"{prefix}module.{key.removeprefix(prefix)}" for key in plain}
        if len(plain & state.keys()) > len(wrapped & state.keys()):
            entries = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
            state.update(
                {f"{prefix}module.{k.removeprefix(prefix)}": v for k, v in entries.items()}
            )
        super()._load_from_state_dict(state, prefix, *args)


def runner_of(net: nn.Module) -> Runner:
    """The `Runner` of a module that `stream` returned."""
    assert isinstance(net, Streamed)
    if (old := net._runner).module is not net.module:  # the caller has replaced the module
        net._runner = Runner(
            net.module, old.ledger.limits, old.ranks, 0, old.planner.backward_samples
        )
        net._runner.ledger = old.ledger
    return net._runner
