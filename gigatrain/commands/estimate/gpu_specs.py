"""The GPUs that `estimate-memory --card` knows, from their data sheets."""

import re
from typing import NamedTuple

import torch

from gigatrain.errors import Error


class GpuSpec(NamedTuple):
    """A GPU's data sheet. Rates are peaks without sparsity; half precision sums in float32."""

    name: str
    gigabytes: int
    half_tflops: float  # fp16, and bf16 if it has that
    tf32_tflops: float | None  # None before Ampere, which also brought bf16
    fp32_tflops: float
    gigabytes_per_second: float

    @property
    def has_bf16(self) -> bool:
        return self.tf32_tflops is not None

    def flops_per_second(self, dtype: torch.dtype | None) -> float:
        """The peak FLOP/s under autocast to `dtype`. The commands do not use TF32 for float32."""
        if dtype == torch.float16 or (dtype == torch.bfloat16 and self.has_bf16):
            return 1e12 * self.half_tflops
        return 1e12 * self.fp32_tflops


# Data-centre cards are the SXM model where there is one, unless named otherwise.
GPUS = (
    GpuSpec("h200", 141, 989, 495, 67, 4800),
    GpuSpec("h100", 80, 989, 495, 67, 3350),
    GpuSpec("h100-pcie", 80, 756, 378, 51, 2000),
    GpuSpec("a100-80gb", 80, 312, 156, 19.5, 2039),
    GpuSpec("a100-40gb", 40, 312, 156, 19.5, 1555),
    GpuSpec("l40s", 48, 362, 183, 91.6, 864),
    GpuSpec("l4", 24, 121, 60, 30.3, 300),
    GpuSpec("a40", 48, 150, 74.8, 37.4, 696),
    GpuSpec("a10", 24, 125, 62.5, 31.2, 600),
    GpuSpec("a6000", 48, 155, 77.4, 38.7, 768),
    GpuSpec("rtx4090", 24, 165, 82.6, 82.6, 1008),
    GpuSpec("rtx3090", 24, 71, 35.6, 35.6, 936),
    GpuSpec("v100-32gb", 32, 125, None, 15.7, 900),
    GpuSpec("v100-16gb", 16, 125, None, 15.7, 900),
    GpuSpec("t4", 16, 65, None, 8.1, 300),
)
# Of two sizes the smaller, whose plan runs on both.
_SHORT_NAMES = {"a100": "a100-40gb", "v100": "v100-16gb", "rtxa6000": "a6000"}


def gpu_named(device_name: str) -> GpuSpec | None:
    """The known GPU that a driver calls so, as in "NVIDIA A100-SXM4-80GB"."""
    name = re.sub(r"rtx (?=\d)", "rtx", device_name.lower())
    words = set(re.split(r"[\s-]+", name))
    if words & {"laptop", "mig"}:  # these are slower than their names say
        return None
    known = [gpu for gpu in GPUS if set(gpu.name.split("-")) <= words]
    return max(known, key=lambda gpu: len(gpu.name), default=None)


def find_gpu(name: str) -> GpuSpec:
    """The GPU of that name, ignoring case, spaces and hyphens. Raises if it is unknown."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_-]", "", text.lower())

    wanted = plain(_SHORT_NAMES.get(plain(name), name))
    for gpu in GPUS:
        if plain(gpu.name) == wanted:
            return gpu
    raise Error(
        f"--card {name} is not a known card. Choose one of {', '.join(g.name for g in GPUS)}. "
        "For another, take one of similar speed and give the budget with --memory."
    )
