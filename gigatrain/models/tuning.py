"""Fine-tuning: freezing a backbone, adding LoRA adapters, and copying another run's weights."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gigatrain.config.schema import Model
from gigatrain.errors import Error
from gigatrain.models.batchnorm import freeze_statistics
from gigatrain.models.weights import last_layer

_BACKBONES = "backbone", "encoder", "features"  # the usual attribute names of a backbone
_CONTAINERS = nn.Sequential, nn.ModuleList
_LORA_SCALE = 2  # alpha / rank; stored adapters depend on this value
_LORA_A, _LORA_B = ".lora_A.default.weight", ".lora_B.default.weight"


def _named_backbone(module: nn.Module) -> nn.Module | None:
    parts = (getattr(module, name, None) for name in _BACKBONES)
    return next((part for part in parts if isinstance(part, nn.Module)), None)


def backbone_of(module: nn.Module, model: Model, key: str) -> nn.Module:
    """The network's backbone. Without one, the error names `key`, the config key that needs it."""
    if (backbone := _named_backbone(module)) is None:
        raise Error(
            f"{key}: {model.name} has no part named {' or '.join(_BACKBONES)}. "
            "Rename a part, or leave the key out."
        )
    return backbone


def backbones_in(module: nn.Module) -> list[nn.Module]:
    """The backbones of a network, or of all the networks in a training objective."""
    if (backbone := _named_backbone(module)) is not None:
        return [backbone]
    return [backbone for child in module.children() for backbone in backbones_in(child)]


def set_training(module: nn.Module, model: Model) -> None:
    """Switch to train mode, except for frozen BatchNorm layers and a frozen backbone."""
    module.train()
    if model.tune == "none":
        for backbone in backbones_in(module):
            backbone.eval()
    freeze_statistics(module, model)


def tune(backbone: nn.Module, model: Model) -> None:
    """Freeze what `model.tune` leaves out, and add any adapters."""
    if model.tune == "none":
        backbone.requires_grad_(False)
    elif model.tune == "lora":
        _add_lora(backbone, model)
    elif isinstance(model.tune, int):
        all_blocks = blocks(backbone)
        if model.tune > len(all_blocks):
            raise Error(
                f"model.tune: {model.name} has only {len(all_blocks)} blocks. Lower it, or set all."
            )
        first = next(all_blocks[-model.tune].parameters())
        for parameter in backbone.parameters():
            if parameter is first:
                break
            parameter.requires_grad_(False)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _units(container: nn.Module) -> list[nn.Module]:
    """The entries of a Sequential or ModuleList that hold layers and are not such containers."""
    entries = container.children() if isinstance(container, _CONTAINERS) else ()
    return [
        entry
        for entry in entries
        if not isinstance(entry, _CONTAINERS) and any(map(_has_weights, entry.children()))
    ]


def blocks(backbone: nn.Module) -> list[nn.Module]:
    """The backbone's transformer or residual blocks in order, or its layers if it has none.

    A stage, which is a unit that holds a list of several units of one class, is not a block.
    """

    def repeats(container: nn.Module) -> bool:
        kinds = [type(unit) for unit in _units(container)]
        return len(set(kinds)) < len(kinds)

    units = {unit for part in backbone.modules() for unit in _units(part)}
    stages = {type(unit) for unit in units if any(map(repeats, unit.modules()))}

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if child in units and type(child) not in stages:
                yield child
            else:
                yield from outermost(child)

    layers = (m for m in backbone.modules() if any(p.ndim > 1 for p in m.parameters(False)))
    return list(outermost(backbone)) or list(layers)


def _add_lora(backbone: nn.Module, model: Model) -> None:
    """Add adapters to the blocks' linear layers, or to their convolutions if there are none."""
    try:
        import peft
    except ImportError:
        raise Error("model.tune: lora needs peft. Run: pip install 'gigatrain[lora]'") from None
    inside = {part for block in blocks(backbone) for part in block.modules()}
    layers = {name: part for name, part in backbone.named_modules() if part in inside}
    # Subclasses may pad or scale in ways that an adapter would not follow.
    names = [name for name, part in layers.items() if type(part) is nn.Linear] or [
        name
        for name, part in layers.items()
        if type(part) in (nn.Conv2d, nn.Conv3d) and part.groups == 1
    ]
    if not any(names):
        raise Error(f"model.tune: {model.name} has no layer for LoRA. Give a number of blocks.")
    config = peft.LoraConfig(
        r=model.lora_rank,
        lora_alpha=_LORA_SCALE * model.lora_rank,
        target_modules="|".join(map(re.escape, names)),
    )
    peft.inject_adapter_in_model(config, backbone)


@dataclass
class Transfer:
    taken: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # parameters that keep their initial values
    changed: set[Tensor] = field(default_factory=set)
    needed: list[str] = field(default_factory=list)  # those in `left` that are not a new head


def _plain_key(key: str) -> str:
    """A state dict key without the parts that patch encoders and LoRA adapters add to it."""
    return re.sub(r"^backbone\.(encoder\.)?(net\.)?", "backbone.", key).replace(".base_layer.", ".")


@torch.no_grad()
def transfer(state: dict[str, Tensor], module: nn.Module) -> Transfer:
    """Copy the tensors whose names and shapes match. Unmatched LoRA adapters are merged first."""
    source = {_plain_key(key): value for key, value in state.items()}
    target = {_plain_key(key): value for key, value in module.state_dict(keep_vars=True).items()}
    for layer in [key.removesuffix(_LORA_A) for key in source if key.endswith(_LORA_A)]:
        a, b, weight = layer + _LORA_A, layer + _LORA_B, f"{layer}.weight"
        if a not in target or target[a].shape != source[a].shape:
            update = _LORA_SCALE * source.pop(b).flatten(1) @ source.pop(a).flatten(1)
            source[weight] = source[weight] + update.view_as(source[weight])
    result = Transfer()
    for key, tensor in target.items():
        if key in source and source[key].shape == tensor.shape:
            result.taken.append(key)
            if not tensor.equal(source[key]):
                result.changed.add(tensor.copy_(source[key]))
        elif isinstance(tensor, nn.Parameter) and not key.endswith((_LORA_A, _LORA_B)):
            result.left.append(key)
    backbone, last = _named_backbone(module), last_layer(target)
    if backbone is not None and _has_weights(backbone):
        inside = set(backbone.parameters())
        result.needed = [key for key in result.left if target[key] in inside]
    else:
        result.needed = [key for key in result.left if key.rpartition(".")[0] != last]
    return result
