"""Loading weights from files, and detecting weights that match a network only in part."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gigatrain.config.schema import Model
from gigatrain.errors import Error

# Layers whose names start with one of these belong to the classifier, not the backbone.
HEADS = ("avgpool", "classifier", "fc", "dropout", "aux", "head", "flatten")


@dataclass
class Loads:
    """A record of `load_state_dict` calls. It holds the tensors, so their `id`s stay unique."""

    missing: dict[int, Tensor] = field(default_factory=dict)
    loaded: dict[int, Tensor] = field(default_factory=dict)
    unexpected: list[tuple[nn.Module, list[str]]] = field(default_factory=list)

    def add(self, module: nn.Module, missing: Sequence[str], unexpected: Sequence[str]) -> None:
        absent = set(missing)
        for name, parameter in module.named_parameters():
            (self.missing if name in absent else self.loaded)[id(parameter)] = parameter
        self.unexpected.append((module, list(unexpected)))

    def left_random(self, network: nn.Module) -> str | None:
        """A sentence on the parameters that were not loaded, unless they are the last layer."""
        parameters, missed = dict(network.named_parameters()), self.missing.keys() - self.loaded
        random = [name for name, parameter in parameters.items() if id(parameter) in missed]
        is_last = {name.rpartition(".")[0] for name in random} == {last_layer(parameters)}
        return None if is_last and self.loaded else stay_random(random, len(parameters))

    def left_over(self) -> str | None:
        """A sentence on unused weights that suggest a larger network. Heads are ignored."""
        for module, keys in self.unexpected:
            parts = {name.partition(".")[0] for name, _ in module.named_parameters()}
            unused = [
                key.removesuffix(".weight")
                for key in keys
                if key.endswith(".weight")
                and key.partition(".")[0] in parts
                and not any(word.startswith(HEADS) for word in key.split(".")[:2])
            ]
            if unused:
                return (
                    f"The network lacks {len(unused)} layers, such as '{unused[0]}', so "
                    "they are from a larger one."
                )
        return None


def last_layer(tensors: Mapping[str, Tensor]) -> str:
    """The name of the last layer with parameters, which is new for every task."""
    names = [name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)]
    return names[-1].rpartition(".")[0] if names else ""


def stay_random(names: Sequence[str], count: int) -> str | None:
    if not names:
        return None
    return f"{len(names)} of {count} tensors would stay random, such as '{names[0]}'."


def refuse_misfit(misfit: str | None, model: Model, source: object) -> None:
    """Raise if `misfit` reports mismatched weights, unless `model.partial_weights` is set."""
    if misfit and not model.partial_weights:
        raise Error(
            f"{source}: the weights do not fit the network. {misfit} Check model.name, model.args "
            "and the names in the weights. If you mean to use them in part, set "
            "model.partial_weights: true."
        )


@contextmanager
def recorded_loads() -> Iterator[Loads]:
    """Record every call of `load_state_dict`, since timm and factories use `strict=False`."""
    # PyTorch has no global hook for this, so the method is replaced for a while.
    loads, original = Loads(), nn.Module.load_state_dict

    def load_state_dict(module: nn.Module, *args: Any, **options: Any) -> Any:
        result = original(module, *args, **options)
        loads.add(module, result.missing_keys, result.unexpected_keys)
        return result

    nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign, assignment]
    try:
        yield loads
    finally:
        nn.Module.load_state_dict = original  # type: ignore[method-assign]


class _Unread:
    """Stands in for the NumPy numbers of a checkpoint's log. NumPy's constructors are not safe."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


NUMPY_NAMES = "numpy.dtype", "numpy.ndarray", *(
    f"numpy.{core}.multiarray.{name}"
    for core in ("core", "_core")
    for name in ("scalar", "_reconstruct")
)  # fmt: skip


def load_tensors(path: Path, mmap: bool = False) -> Any:
    """The content of a file of torch.save, without its NumPy values. None of its code runs."""
    with torch.serialization.safe_globals([(_Unread, name) for name in NUMPY_NAMES]):
        return torch.load(path, "cpu", weights_only=True, mmap=mmap)


def read_state(path: Path) -> dict[str, Tensor]:
    """The state dict in a safetensors file, or in a pickle that holds only tensors."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        state = safetensors.torch.load_file(path) if is_safetensors else load_tensors(path)
        return dict(state.get("state_dict", state.get("network_weights", state)))
    except Exception as error:  # the two readers raise different types
        cause = (
            error.strerror
            if isinstance(error, OSError)
            else "it is damaged, or holds more than tensors"
        )
        raise Error(
            f"{path} cannot be read: {cause}. Give a safetensors file or a saved state_dict."
        ) from None


def load_weights(module: nn.Module, path: Path) -> None:
    """Load all of a module's weights from a file. Extra ones, such as an old head, are ignored."""
    state = read_state(path)
    wanted = {k: v for k, v in module.state_dict().items() if not k.endswith("num_batches_tracked")}
    # Training wrappers put a prefix on every key, such as "module.".
    first = next(iter(wanted), "")
    prefixes = [key.removesuffix(first) for key in state if key.endswith(first)]
    prefix = max(
        prefixes, key=lambda p: (sum(p + key in state for key in wanted), -len(p)), default=""
    )
    for key, value in wanted.items():
        if getattr(state.get(prefix + key), "shape", None) != value.shape:
            raise Error(
                f"{path} has no '{key}' of shape {tuple(value.shape)}, so it is for another "
                "network. Check model.name and model.args."
            )
    state = {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
    module.load_state_dict(state, strict=False)  # `recorded_loads` notes the unused keys
