"""Whether PyTorch can use the GPU, at the start and after an error, and what to do if not."""

import logging
import os
import re
import subprocess
from functools import cache

import torch

from gigatrain.errors import Error, causes

log = logging.getLogger("gigatrain")

_OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_NO_KERNEL = "no kernel image"
_OCCUPIED = "out of memory", "busy or unavailable"
# After one of these, every CUDA call of the process fails.
_STICKY = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "device-side assert",
    "unspecified launch failure",
    "launch timed out",
    "uncorrectable",
)


class GpuFailure(Error):
    """An error after which the process cannot use its GPU for any image."""


def problem(index: int | None = None) -> str | None:
    """The reason why the GPU cannot be used, or None if it works, is hidden or is absent.

    With an `index`, that GPU becomes the current one.
    """
    if not torch.cuda.is_available():
        return None if _hidden() else _why_unavailable()
    try:
        if index is not None:
            torch.cuda.set_device(index)
        # is_available() only asks the driver. It takes a kernel to show that this build runs.
        torch.ones(1, device=torch.device("cuda", torch.cuda.current_device()))
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        if any(sign in str(error) for sign in _OCCUPIED):
            raise Error(
                f"The GPU is full or in use ({_first_line(error)}). Stop what else uses it, or "
                "name another in CUDA_VISIBLE_DEVICES; if that is empty, the CPU is used."
            ) from error
        return _no_kernels() if _NO_KERNEL in str(error) else _does_not_start(error)
    return None


@cache  # so that the warning appears once
def warn_of_cpu(reason: str) -> None:
    log.warning(
        "The GPU cannot be used, so this runs on the CPU, which is many times slower. %s "
        "To use the CPU without this warning, set CUDA_VISIBLE_DEVICES to an empty value.",
        reason,
    )


def _hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides all GPUs, as "", "-1" and "NoDevFiles" do."""
    return not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


@cache
def _ask_driver() -> str:
    """The name and driver of each GPU, from nvidia-smi, which works without a CUDA build."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _why_unavailable() -> str | None:
    answer, build = _ask_driver(), f"PyTorch {torch.__version__}"
    if "version mismatch" in answer:
        return "NVIDIA's kernel module and libraries differ in version, as after an update. Reboot."
    if not (match := re.search(r"^(.+), (\d+)\.[\d.]+\s*$", answer, re.MULTILINE)):
        return None
    name, driver = match[1], int(match[2])
    usable = max((cuda for cuda, oldest in _OLDEST_DRIVER.items() if oldest <= driver), default=0)
    if torch.version.cuda is None:
        install = f"a build of torch and torchvision for CUDA {usable or min(_OLDEST_DRIVER)}"
        update = "" if usable else f", and NVIDIA's driver {min(_OLDEST_DRIVER.values())} or newer"
        return f"{build} is built without CUDA. For the {name}, install {install}{update}."
    needed = _OLDEST_DRIVER.get(int(torch.version.cuda.split(".")[0]), 0)
    if driver < needed:
        other = f", or install a build of torch and torchvision for CUDA {usable}" if usable else ""
        return (
            f"{build} needs NVIDIA's driver {needed} or newer, and the {name} has {driver}. "
            f"Update the driver{other}."
        )
    try:
        torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return _does_not_start(error)
    return None


def _no_kernels() -> str:
    major, minor = torch.cuda.get_device_capability()
    built = torch.cuda.get_arch_list()
    oldest = min(map(int, re.findall(r"\d+", " ".join(built))), default=0)
    age = "an older" if 10 * major + minor < oldest else "a newer"
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}, which "
        f"is sm_{major}{minor}, only for {', '.join(built)}. Install a build of torch and "
        f"torchvision for {age} CUDA than {torch.version.cuda}."
    )


def _does_not_start(error: BaseException) -> str:
    return (
        f"CUDA does not start: {_first_line(error)}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
        f"and that the driver supports CUDA {torch.version.cuda}."
    )


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def failure_behind(error: BaseException) -> GpuFailure | None:
    """The `GpuFailure` to raise in place of `error`, or None if the GPU is still usable."""
    for cause in causes(error):
        if isinstance(cause, GpuFailure):
            return cause
        text = str(cause)
        if not isinstance(cause, RuntimeError) or not re.search("cuda|cudnn|cublas", text, re.I):
            continue
        if _NO_KERNEL in text:
            return GpuFailure(
                f"The GPU failed: {_first_line(cause)}. Install builds of torch, and of any "
                "package with its own CUDA operators, that support this GPU."
            )
        if sticky := cause if any(sign in text for sign in _STICKY) else _pending_error():
            return GpuFailure(
                f"The GPU failed, and this process cannot use it again: {_first_line(sticky)}. "
                "Run the command again to go on. If it recurs, check the card with nvidia-smi, "
                "or find the operator with CUDA_LAUNCH_BLOCKING=1 GIGATRAIN_TRACEBACK=1."
            )
    return None


def _pending_error() -> RuntimeError | None:
    """The sticky error that a synchronisation raises. cuDNN and cuBLAS report it differently."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return None if any(sign in str(error) for sign in _OCCUPIED) else error
    return None
