"""What the benchmarks share: counting FLOPs and memory, and running a case in a fresh process."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the networks in tests/


def timed(step: Callable[[], Any]) -> dict[str, float]:
    """The seconds of `step`, and the most resident memory that it adds."""
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss
    earlier_record = peak_resident()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.perf_counter()
    try:
        step()
    finally:
        done.set()
    seconds, record = time.perf_counter() - start, peak_resident()
    # The kernel's record misses nothing, but only speaks of this step if the step broke it.
    return {"seconds": seconds, "added": (record if record > earlier_record else peak) - before}


def peak_resident() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def counted(step: Callable[[], Any]) -> int:
    """The FLOPs of `step`. None of our cases has the grouped convolutions that it overcounts."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def in_new_process(script: str, *arguments: Any) -> dict[str, Any]:
    """The JSON on the last line that `script --child arguments` prints."""
    command = [sys.executable, script, "--child", *map(str, arguments)]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ)
    return json.loads(done.stdout.splitlines()[-1])


def run_as_child(function: Callable[..., dict[str, Any]]) -> None:
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(function(*sys.argv[2:])))
        sys.exit()


def table_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table_head(*titles: str) -> None:
    table_row(*titles)
    print("|" + "---|" * len(titles), flush=True)
