"""The devices of this machine, and their failures in the user's terms."""

from typing import Any

import torch

from gigatrain.engine.backend import cards, devices


def select_gpu(index: int | None) -> str | None:
    """Make that GPU the current one. If it cannot be used, warn and return the reason."""
    if problem := cards.problem(index):
        cards.warn_of_cpu(problem)
    return problem


def describe_machine() -> dict[str, Any]:
    """The free and total bytes of each device, and the folder for scratch files."""
    import psutil  # the engine itself needs only torch and NumPy

    # torch also counts GPUs that it cannot use, and asking those anything raises.
    count = torch.cuda.device_count() if devices.default_device().type == "cuda" else 0
    gpus = [
        {"name": f"cuda:{i} ({torch.cuda.get_device_name(i)})"}
        | dict(zip(("free_bytes", "total_bytes"), torch.cuda.mem_get_info(i), strict=True))
        for i in range(count)
    ]
    host = {"free_bytes": devices.free_host_bytes(), "total_bytes": psutil.virtual_memory().total}
    return {
        "devices": [*gpus, {"name": "cpu"} | host],
        "scratch_folder": str(devices.scratch_folder(None)),
    }


def device_failure(error: Exception) -> str | None:
    """The cause and the fix, if the device lacked the memory or the kernel for an operator."""
    if devices.found_no_engine(error):
        return f"{devices.NO_ENGINE} A lower budget may also help."
    if devices.is_out_of_memory(error):
        return "out of memory. Stop what else runs, or lower the budgets."
    return None
