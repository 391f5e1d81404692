"""What an exported model takes and returns, for each kind of run."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.engine import tensors_in
from gigatrain.models.aggregator import Aggregated
from gigatrain.models.classifier import Classifier
from gigatrain.patchwise import Patchwise
from gigatrain.tasks.dense.outputs import dense_output
from gigatrain.tasks.network import Network, Outputs

_UNIT = {1: 16, 2: 64, 3: 20}  # pixels or vectors, by the number of axes; trials take a few of it
_PATCH = 256  # pixels between made-up coordinates


@dataclass(frozen=True)
class Interface:
    """The arguments of an exported model: an image or vectors, any coords, and any covariates."""

    network: Network
    outputs: Outputs
    has_coords: bool = False
    has_batches: bool = True  # whether it takes any number of images at once

    @property
    def has_pixels(self) -> bool:
        return self.network.preprocessing.source == "pixels"

    @property
    def rank(self) -> int:
        """The number of axes of any size: an image's, or the one that counts vectors."""
        return self.network.preprocessing.rank if self.has_pixels else 1

    @property
    def unit(self) -> int:
        patches = (m.size for m in self.network.module.modules() if isinstance(m, Patchwise))
        return next(patches, _UNIT[self.rank])

    def shapes(self) -> dict[str, list[int | str]]:
        """The shape of each argument in order, with a name for each length that is free."""
        channels = self.network.preprocessing.channels
        batch: int | str = "batch" if self.has_batches else 1
        shapes: dict[str, list[int | str]] = {"vectors": ["count", channels]}
        if self.has_pixels:
            shapes = {"image": [batch, channels, *["depth", "height", "width"][-self.rank :]]}
        if self.has_coords:
            shapes["coords"] = ["count", 2]
        if self.outputs.covariates:
            shapes["covariates"] = [batch, self.outputs.covariates]
        return shapes

    def lengths(self, batch: int, extent: tuple[int, ...]) -> dict[str, int]:
        names = ["depth", "height", "width"][-self.rank :] if self.has_pixels else ["count"]
        return {"batch": batch} | dict(zip(names, extent, strict=True))

    def example(self, batch: int, extent: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Random arguments. A part of an image is background, if the network knows any."""
        lengths, generator = self.lengths(batch, extent), torch.Generator().manual_seed(sum(extent))
        made = {
            name: torch.randn([lengths.get(n, n) for n in shape], generator=generator)  # type: ignore[arg-type]
            for name, shape in self.shapes().items()
        }
        if self.has_coords:
            made["coords"] = (4 * made["coords"].abs()).round() * _PATCH
        if isinstance(module := self.network.module, Classifier) and module.foreground:
            image = made["image"]
            image[..., : extent[-1] // 2] = module.foreground.level / image.shape[1]
        return tuple(made.values())


class Plain(nn.Module):
    """The run's network behind an `Interface`. It returns one tensor."""

    def __init__(self, module: nn.Module, interface: Interface) -> None:
        super().__init__()
        self.network, self._interface, self.training = module, interface, False
        self._names = list(interface.shapes())

    def forward(self, *arguments: Tensor) -> Tensor:
        given, network = dict(zip(self._names, arguments, strict=True)), self.network
        channels, covariates = self._interface.outputs.channels, given.get("covariates")
        if self._interface.outputs.dense:
            return dense_output(network(given["image"]), given["image"], channels)
        if isinstance(network, Aggregated) and "vectors" in given:
            pooled = network.aggregate(given["vectors"], given.get("coords"))[0]
            return network.logits(pooled, covariates)
        x = given["image"] if "image" in given else given["vectors"].T[None, :, :, None]
        if isinstance(network, Aggregated) and torch.compiler.is_exporting():
            # How many vectors are foreground is not known yet, so nothing may branch on it.
            rows = network.summarize(x)[0]
            vectors, coords = rows[rows[:, -1] > 0, :-1].split([network.width, network.rank], 1)
            return network.logits(network.aggregate(vectors, coords)[0], covariates)
        if isinstance(network, Classifier):
            return network(x, covariates)
        logits = tensors_in(network(x))[0]  # a single logit for two classes is the second one's
        return F.pad(logits, (channels - logits.shape[1], 0))


@torch.no_grad()
def with_lora_merged(module: nn.Module) -> nn.Module:
    """A copy whose LoRA adapters are added to their layers. It shares all other weights."""
    merged = copy.deepcopy(module, {id(p): p for p in module.parameters()})
    for parent in list(merged.modules()):
        adapter: Any
        for name, adapter in parent.named_children():
            if hasattr(adapter, "lora_A") and hasattr(adapter, "get_delta_weight"):
                layer, updates = adapter.get_base_layer(), adapter.active_adapters
                change = sum(adapter.get_delta_weight(key) for key in updates)
                layer.weight = nn.Parameter(layer.weight + change)
                setattr(parent, name, layer)
        vars(parent).pop("peft_config", None)
    return merged
