"""Metrics for TensorBoard, which is an optional extra."""

import math
from importlib.util import find_spec
from pathlib import Path

from gigatrain.errors import Error


def check_installed() -> None:
    if find_spec("tensorboard") is None:
        raise Error("train.tensorboard needs it installed: pip install 'gigatrain[tensorboard]'.")


def log_epoch(run: Path, row: dict[str, float]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run / "tensorboard")) as writer:
        for name, value in row.items():
            if name != "epoch" and not math.isnan(value):
                writer.add_scalar(name.replace("_", "/", 1), value, int(row["epoch"]))
