"""model/baseline.safetensors: the linear baseline of a run on frozen features."""

from pathlib import Path

import torch

from gigatrain.store import checkpoint
from gigatrain.tasks.pooled.baseline import Baseline

BASELINE = Path("model", "baseline.safetensors")


def save_baseline(run: Path, baseline: Baseline | None) -> None:
    """Save the baseline. With None, remove any that an earlier fit left in the folder."""
    if baseline is None:
        return (run / BASELINE).unlink(missing_ok=True)
    tensors = {name: torch.from_numpy(values) for name, values in vars(baseline).items()}
    checkpoint.write_tensors(run / BASELINE, tensors, None)


def read_baseline(run: Path) -> Baseline | None:
    if not (run / BASELINE).exists():
        return None
    tensors = checkpoint.read_tensors(run / BASELINE)[0]
    return Baseline(**{name: values.numpy() for name, values in tensors.items()})
