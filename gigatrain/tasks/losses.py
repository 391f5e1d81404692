"""`train.loss`: a built-in loss by its name, or the user's own.

A task lists its built-in losses as factories, whose arguments are the keys of `train.loss_args`.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gigatrain.config.model_names import parse_code
from gigatrain.config.schema import Train
from gigatrain.errors import Error
from gigatrain.models.factories import call_code, describe_failure

Loss = Callable[..., Tensor]
Losses = Mapping[str, Callable[..., Any]]  # the first is the default
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Weight = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


def chosen_loss(settings: Train, built_in: Losses, **offered: Any) -> Any:
    """The loss that `train.loss` names. None if the config leaves the task's own loss as it is.

    The user's factory gets those of `offered` that it names.
    """
    if not settings.loss and not settings.loss_args:
        return None
    name = settings.loss or next(iter(built_in), "")
    if parse_code(name):
        return _own_loss(name, settings.loss_args, offered)
    if name not in built_in:
        raise Error(
            f"train.loss: '{name}' is not a loss of this task. Write {', '.join(built_in)}, or "
            "file.py:factory for your own."
        )
    try:
        return pydantic.validate_call(built_in[name])(**settings.loss_args)
    except pydantic.ValidationError as error:
        first, takes = error.errors()[0], ", ".join(inspect.signature(built_in[name]).parameters)
        problem = f"train.loss_args.{first['loc'][0]}: {first['msg']}."
        raise Error(f"{problem} The loss {name} takes {takes or 'no argument'}.") from None


def _own_loss(name: str, args: dict[str, Any], offered: dict[str, Any]) -> Loss:
    loss = call_code(name, args, "train.loss_args", **offered)
    if not callable(loss):
        raise Error(f"{name} must return a loss: a function or an nn.Module.")
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        raise Error(f"{name} has weights, and a loss is not trained. Freeze them.")
    return loss


def loss_of_case(loss: Loss, like: Tensor, *arguments: Any) -> Tensor:
    """Call a loss on small tensors, which have the device and dtype of `like`."""
    if isinstance(loss, nn.Module):
        loss.to(like)
    try:
        result = loss(*arguments)
    except Exception as error:
        raise Error(f"train.loss failed with {describe_failure(error)}. Correct it.") from None
    if not isinstance(result, Tensor) or result.requires_grad != like.requires_grad:
        raise Error("train.loss must return a tensor that has a gradient. Do not detach it.")
    return result


def loss_of_known(loss: Loss, logits: Tensor, wanted: np.ndarray, divisor: int) -> Tensor:
    """One case's loss over the outputs whose target is not NaN: their sum over `divisor`."""
    if not (known := np.flatnonzero(np.isfinite(wanted)).tolist()):
        return 0 * logits.sum()
    each = loss_of_case(loss, logits, logits[known][None], logits.new_tensor(wanted[known])[None])
    return each.sum() / divisor if each.ndim else each


def focused(log_likelihood: Tensor, gamma: float) -> Tensor:
    """The focal loss of Lin et al. (2017): what is already likely counts for less."""
    # The power of exactly 0 would have no finite gradient for a gamma under 1.
    return -log_likelihood * (-log_likelihood.expm1()).clamp(min=1e-12) ** gamma


def _cross_entropy(logits: Tensor, target: Tensor, smoothing: float = 0) -> Tensor:
    """The cross-entropy: softmax for class numbers, or a sigmoid per output for float targets."""
    if not target.is_floating_point():
        return F.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing)
    target = torch.lerp(target, torch.full_like(target, 0.5), smoothing)
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def cross_entropy(label_smoothing: Share = 0) -> Loss:
    return partial(_cross_entropy, smoothing=label_smoothing)


def focal(gamma: Weight = 2) -> Loss:
    return lambda logits, target: focused(-_cross_entropy(logits, target), gamma)


def smooth_l1(beta: Positive = 1) -> Loss:
    return nn.SmoothL1Loss(reduction="none", beta=beta)


def l1() -> Loss:
    return nn.L1Loss(reduction="none")


def mse() -> Loss:
    return nn.MSELoss(reduction="none")
