"""Runs a PyTorch module tile by tile. The rest of gigatrain imports only the names below."""

from gigatrain.engine.backend.cards import failure_behind as gpu_failure
from gigatrain.engine.backend.devices import GPU_SHARE, Budget, default_device, scratch_folder
from gigatrain.engine.backend.internals import sizes_unlike_one
from gigatrain.engine.backend.ranks import Ranks
from gigatrain.engine.backend.trees import tensors as tensors_in
from gigatrain.engine.execute.progress import OnTile
from gigatrain.engine.execute.sweep import SamplingError
from gigatrain.engine.forecast import Forecast, is_local
from gigatrain.engine.hardware import describe_machine, device_failure, select_gpu
from gigatrain.engine.ledger import Limits
from gigatrain.engine.oracle import TOLERANCE, Comparison, compare
from gigatrain.engine.plan.planner import SIMILAR as SIMILAR_SIZE
from gigatrain.engine.precision import autocast_dtype, inference_dtype, without_tf32
from gigatrain.engine.session import Session

__all__ = [
    "GPU_SHARE",
    "SIMILAR_SIZE",
    "TOLERANCE",
    "Budget",
    "Comparison",
    "Forecast",
    "Limits",
    "OnTile",
    "Ranks",
    "SamplingError",
    "Session",
    "autocast_dtype",
    "compare",
    "default_device",
    "describe_machine",
    "device_failure",
    "gpu_failure",
    "inference_dtype",
    "is_local",
    "scratch_folder",
    "select_gpu",
    "sizes_unlike_one",
    "tensors_in",
    "without_tf32",
]
