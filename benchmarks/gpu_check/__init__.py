"""Check gigatrain on this machine's GPU, within nine minutes and without a network.

It runs from a checkout that need not be installed. Each part has its own process and time limit,
and prints as it goes. All figures go into one JSON file, which is rewritten after each part. The
exit status is the number of parts that did not pass.
"""

# Only the standard library is imported here, since --wheels may bring all the rest.
import argparse
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import traceback
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.report import Report

CHECKOUT = Path(__file__).resolve().parents[2]
TOTAL_SECONDS = 520
# Each part's module in this package and its seconds, the most important first. They add up to 480.
# A part is a function of that name, which takes a `Report`.
PARTS = {
    "float64": ("exactness", 45),
    "batches": ("exactness", 20),
    "views": ("exactness", 10),
    "recovery": ("exactness", 10),
    "halves": ("exactness", 30),
    "fit": ("commands", 100),
    "cores": ("speed", 25),
    "fragments": ("speed", 30),
    "gigapixel": ("speed", 30),
    "unet": ("speed", 30),
    "vit": ("speed", 30),
    "threaded_predict": ("commands", 45),
    "held_pixels": ("speed", 25),
    "colour_table": ("speed", 25),
    "autotuning": ("speed", 25),
}


def make_importable(wheels: Path | None, site: Path) -> None:
    """Put the checkout and the wheels on the path. Nothing is installed outside `site`."""
    site.mkdir()
    if wheels:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        files = sorted(wheels.glob("*.whl"))
        subprocess.run([*pip, "--no-compile", "--target", site, *files], check=True, timeout=60)
    if not any(distributions(name="gigatrain")):  # a run records the version that wrote it
        version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
        (record := site / f"gigatrain-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: gigatrain\nVersion: {version}\n")
    sys.path[:0] = str(CHECKOUT), str(site)


def run_here(name: str, report: Report) -> None:
    """Run one part, in a process of its own."""
    os.setsid()  # so that what it starts can be ended with it
    try:
        import torch

        if not torch.cuda.is_available():
            command = "python -m tests.mock_cuda python scripts/gpu-check --toy"
            raise RuntimeError(f"There is no GPU. Try: {command}")
        report.machine(gpu=torch.cuda.get_device_name(), torch=torch.__version__)
        torch.manual_seed(0)
        getattr(importlib.import_module(f"{__name__}.{PARTS[name][0]}"), name)(report)
    except BaseException:
        report.error(traceback.format_exc())


def run_part(name: str, report: Report, limit: float) -> dict[str, Any]:
    start = time.monotonic()
    process = multiprocessing.get_context("fork").Process(target=run_here, args=(name, report))
    process.start()
    try:
        process.join(limit)
        ending = process.exitcode
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join(2)
    result = report.read()
    if ending is None:
        status = "out of time"
    elif ending or "error" in result:
        status = "crashed"
    else:
        status = "failed" if any(row["met"] is False for row in result["rows"]) else "passed"
    return {"status": status, "seconds": round(time.monotonic() - start, 1), **result}


def run_parts(options: argparse.Namespace, folder: Path, start: float) -> dict[str, Any]:
    # Imported once, before the processes are forked. A part that lacks a package says so itself.
    for module in dict.fromkeys(PARTS[name][0] for name in options.parts):
        with suppress(ImportError):
            importlib.import_module(f"{__name__}.{module}")
    results: dict[str, Any] = {"toy": options.toy, "cores": os.cpu_count(), "parts": {}}
    unused = 0.0  # seconds that earlier parts left over
    for name in options.parts:
        share = (PARTS[name][1] + unused / 2) * options.patience
        limit = max(min(share, start + TOTAL_SECONDS * options.patience - time.monotonic()), 0)
        print(f"\n{name}, for at most {limit:.0f} s", flush=True)
        result = run_part(name, Report(folder, name, options.toy, options.slide), limit)
        unused = max(unused + PARTS[name][1] - result["seconds"] / options.patience, 0)
        print(f"{name}: {result['status']} after {result['seconds']} s", flush=True)
        results |= result.pop("machine", {})
        results["parts"][name] = result
        options.output.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main(arguments: list[str]) -> int:
    start, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--wheels", type=Path, help="a folder with the packages that Python lacks")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--slide", type=Path, help="a small real slide, for its tissue")
    parser.add_argument("--toy", action="store_true", help="use sizes that say nothing of speed")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"There is no part '{unknown[0]}'. Choose from {', '.join(PARTS)}.")
    if options.slide and not options.slide.is_file():
        parser.error(f"--slide: {options.slide} is not a file. Check the path.")
    options.slide = options.slide and options.slide.resolve()
    # As the commands do. PyTorch reads these when it is loaded.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with tempfile.TemporaryDirectory() as folder:
        make_importable(options.wheels, Path(folder, "site"))
        parts = run_parts(options, Path(folder), start)["parts"]
    failed = [name for name, part in parts.items() if part["status"] != "passed"]
    print(f"\nThese did not pass: {', '.join(failed)}." if failed else "\nAll parts passed.")
    print(f"That took {time.monotonic() - start:.0f} s. The figures are in {options.output}.")
    return len(failed)
