"""Run a command on the mock GPU.

python -m tests.mock_cuda gigatrain fit config.yaml
python -m tests.mock_cuda --if-needed pytest tests/cuda

With --if-needed, the command runs as it is if there is a real GPU, or if the mock cannot be built.
The mock has $MOCK_GPU_MIB of memory, by default 4096.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("purelib"))
# The wheels that PyTorch depends on bring CUDA's headers.
HEADERS = PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"


def missing_part():
    """What this machine lacks for the mock, or None."""
    if not shutil.which("gcc"):
        return "gcc"
    if not all(folder.is_dir() for folder in HEADERS):
        return "a build of PyTorch for CUDA 13"
    return None


def has_real_gpu():
    import torch

    return torch.cuda.is_available()


def build(folder):
    """Compile the mock into `folder`, and return the environment in which a process uses it."""
    runtime = folder / "runtime.so"
    compiler = ["gcc", "-shared", "-fPIC", *(f"-isystem{headers}" for headers in HEADERS)]
    subprocess.run([*compiler, HERE / "runtime.c", "-o", runtime], check=True)
    # PyTorch opens the driver by this name, and finds its functions in the same file.
    (folder / "libcuda.so.1").symlink_to(runtime)
    paths = {
        "LD_PRELOAD": [runtime],
        "LD_LIBRARY_PATH": [folder],
        "PYTHONPATH": [HERE / "startup", HERE.parents[1]],
    }
    environment = dict(os.environ)
    for name, first in paths.items():
        environment[name] = ":".join(map(str, [*first, *filter(None, [os.environ.get(name)])]))
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    # Expandable segments need the driver's virtual memory, which the mock lacks.
    return environment | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}


def main(command):
    if command[:1] == ["--if-needed"]:
        command = command[1:]
        if missing_part() or has_real_gpu():
            return subprocess.call(command)
    if not command:
        return __doc__
    if missing := missing_part():
        return f"The mock GPU needs {missing}."
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.call(command, env=build(Path(folder)))


sys.exit(main(sys.argv[1:]))
