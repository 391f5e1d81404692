"""Which weights of a backbone are trained, and starting from those of another network."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gigatrain.config.schema import Model
from gigatrain.errors import Error
from gigatrain.models.batchnorm import freeze_statistics
from gigatrain.models.weights import last_layer

_BACKBONES = "backbone", "encoder", "features"  # what networks call that part
_CONTAINERS = nn.Sequential, nn.ModuleList
_LORA_SCALE = 2  # alpha over the rank. Stored adapters depend on it
_LORA_A, _LORA_B = ".lora_A.default.weight", ".lora_B.default.weight"


def _named_backbone(module: nn.Module) -> nn.Module | None:
    parts = (getattr(module, name, None) for name in _BACKBONES)
    return next((part for part in parts if isinstance(part, nn.Module)), None)


def backbone_of(module: nn.Module, model: Model, key: str) -> nn.Module:
    """`key` is the setting that needs one."""
    if (backbone := _named_backbone(module)) is None:
        raise Error(
            f"{key}: {model.name} has no part named {' or '.join(_BACKBONES)}. "
            "Name one so, or leave the key out."
        )
    return backbone


def backbones_in(module: nn.Module) -> list[nn.Module]:
    """Of a network, or of the networks in a training objective."""
    if (backbone := _named_backbone(module)) is not None:
        return [backbone]
    return [backbone for child in module.children() for backbone in backbones_in(child)]


def set_training(module: nn.Module, model: Model) -> None:
    """Train mode, except for frozen BatchNorm layers and a frozen backbone."""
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
        found = blocks(backbone)
        if model.tune > len(found):
            raise Error(
                f"model.tune: {model.name} has only {len(found)} blocks. Lower it, or set all."
            )
        first = next(found[-model.tune].parameters())
        for parameter in backbone.parameters():
            if parameter is first:
                break
            parameter.requires_grad_(False)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _units(container: nn.Module) -> list[nn.Module]:
    """The entries of a Sequential or ModuleList that are more than one layer, and no list."""
    entries = container.children() if isinstance(container, _CONTAINERS) else ()
    return [
        entry
        for entry in entries
        if not isinstance(entry, _CONTAINERS) and any(map(_has_weights, entry.children()))
    ]


def blocks(backbone: nn.Module) -> list[nn.Module]:
    """Its repeated units in order, such as transformer or residual blocks; else its layers.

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
    """To the linear layers of its blocks; in a network without any, to their convolutions."""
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
    left: list[str] = field(default_factory=list)  # parameters that keep their first values
    changed: set[Tensor] = field(default_factory=set)
    needed: list[str] = field(default_factory=list)  # those of `left` that no new task explains


def _plain_key(key: str) -> str:
    """Without the wrappers that patches and adapters put around the same layers."""
    return re.sub(r"^backbone\.(encoder\.)?(net\.)?", "backbone.", key).replace(".base_layer.", ".")


@torch.no_grad()
def transfer(state: dict[str, Tensor], module: nn.Module) -> Transfer:
    """Copy all of `state` whose names and shapes agree. Other adapters are merged into layers."""
    given = {_plain_key(key): value for key, value in state.items()}
    own = {_plain_key(key): value for key, value in module.state_dict(keep_vars=True).items()}
    for layer in [key.removesuffix(_LORA_A) for key in given if key.endswith(_LORA_A)]:
        a, b, weight = layer + _LORA_A, layer + _LORA_B, f"{layer}.weight"
        if a not in own or own[a].shape != given[a].shape:
            update = _LORA_SCALE * given.pop(b).flatten(1) @ given.pop(a).flatten(1)
            given[weight] = given[weight] + update.view_as(given[weight])
    result = Transfer()
    for key, tensor in own.items():
        if key in given and given[key].shape == tensor.shape:
            result.taken.append(key)
            if not tensor.equal(given[key]):
                result.changed.add(tensor.copy_(given[key]))
        elif isinstance(tensor, nn.Parameter) and not key.endswith((_LORA_A, _LORA_B)):
            result.left.append(key)
    backbone, last = _named_backbone(module), last_layer(own)
    if backbone is not None and _has_weights(backbone):
        inside = set(backbone.parameters())
        result.needed = [key for key in result.left if own[key] in inside]
    else:
        result.needed = [key for key in result.left if key.rpartition(".")[0] != last]
    return result
