"""The benchmarks behind the figures in the docs. Each is a module with `main(arguments)`."""

from importlib import import_module
from types import ModuleType

BENCHMARKS = {
    "step": "a step's time, FLOPs and memory, beside plain PyTorch and the peers",
    "exactness": "the error of tiled networks against plain PyTorch, in float64",
    "memory": "measured memory, beside the budget and the estimate",
    "work": "the FLOPs of large steps, sampled steps, and steps that need scratch",
    "counts": "the FLOPs, bytes and kernels of real-size steps on a mock GPU, beside plain PyTorch",
    "reading": "the speed and memory of reading slides and volumes",
    "feeding": "the host's work in feeding a GPU",
    "ranks": "two ranks on one image, beside one rank",
    "findings": "the time and memory of writing many findings",
    "evidence": "the AUC with and without boxes on a fifth of a small synthetic cohort",
    "heimed": "writes the table and the config of the HEI-MED study",
    "idrid": "the AUPR of IDRiD's lesions at several sizes, by the default recipe",
    "nnunet": "imported nnU-Net models, beside nnunetv2 itself",
    "gpu-check": "exactness, speed and memory on a real GPU",
}


def load(name: str) -> ModuleType:
    """Import a benchmark. Until then PyTorch is not loaded, which some of them depend on."""
    return import_module(f"benchmarks.{name.replace('-', '_')}")
