"""The floating-point types that the commands compute in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch


def autocast_dtype(precision: str, kind: str) -> torch.dtype | None:
    """The dtype for `train.precision` on a kind of device. None means float32."""
    if precision == "fastest" and kind == "cpu":
        precision = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    if precision in ("auto", "fastest"):
        native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False)
        precision = "bf16" if kind == "cuda" and native else "fp32"
    return {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def inference_dtype(precision: str, kind: str) -> torch.dtype | None:
    """As in validation, but float32 on a CPU or an old card, where emulation would be slow."""
    if kind != "cuda":
        return None
    return autocast_dtype("auto" if precision == "bf16" else precision, kind)


@contextmanager
def autocast(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    with without_tf32(), torch.autocast(device.type, dtype) if dtype else nullcontext():
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default, cuDNN rounds the inputs of float32 convolutions to 10 bits of mantissa."""
    backends: Any = torch.backends
    operators = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    with ExitStack() as undo:
        for operator in operators:
            undo.callback(_set_precision, operator, operator.fp32_precision)
        # The older flag must agree with the newer ones, or reading it raises. It raises here
        # if the caller has set only the newer ones.
        with suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                backends.cudnn.allow_tf32 = False
                undo.callback(setattr, backends.cudnn, "allow_tf32", True)
        for operator in operators:
            if operator.fp32_precision == "tf32":
                operator.fp32_precision = "ieee"
        yield


def _set_precision(operator: Any, precision: str) -> None:
    """Prefer "none", which inherits `torch.backends.fp32_precision`, if the effect is the same."""
    if operator.fp32_precision != precision:
        operator.fp32_precision = "none"
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision
