"""What the benchmarks share: their arguments, their measurements and their Markdown tables."""

import argparse
import inspect
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

MiB, GiB = 2**20, 2**30
GIGATRAIN = [sys.executable, "-m", "gigatrain"]

Targets = Iterator[tuple[str, bool]]  # the description of each target, and whether it is met


@dataclass
class Options:
    folder: Path  # temporary, and empty at the start of each part
    slide: Path | None  # a real slide, whose tissue fills those that are generated
    toy: bool
    only: str

    def cases(self, full: dict[str, Any], toy: dict[str, Any]) -> dict[str, Any]:
        """The cases of a table that are to be run, by their names."""
        cases = toy if self.toy else full
        return {name: case for name, case in cases.items() if self.only in name}


def parser_for(description: str) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=layout)


def run_parts(arguments: list[str], summary: str, *functions: Callable[[Options], Targets]) -> int:
    """Run the parts that `arguments` name, or else all. Returns the number of missed targets."""
    parts = {function.__name__: function for function in functions}
    lines = (f"  {name:<11}{inspect.getdoc(part)}" for name, part in parts.items())
    parser = parser_for("\n".join([summary, "", *lines]))
    parser.epilog = "The exit status is the number of missed targets."
    parser.add_argument("parts", nargs="*", default=list(parts), help="by default, all")
    parser.add_argument("--slide", type=Path, help="a small real slide, for its tissue")
    parser.add_argument("--only", default="", help="skip the named cases that lack this text")
    parser.add_argument("--toy", action="store_true", help="use tiny sizes, and judge no target")
    given, targets = parser.parse_args(arguments), []
    if unknown := [name for name in given.parts if name not in parts]:
        parser.error(f"There is no part '{unknown[0]}'. Choose from {', '.join(parts)}.")
    if given.slide and not given.slide.is_file():
        parser.error(f"--slide: {given.slide} is not a file. Check the path.")
    for name in given.parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GIGATRAIN_CACHE"] = str(Path(folder, "cache"))
            targets += parts[name](Options(Path(folder), given.slide, given.toy, given.only))
        print()
    if given.toy:
        return 0
    for description, met in targets:
        print(f"{'met' if met else 'MISSED'}: {description}")
    return sum(not met for _, met in targets)


def resident(kind: str = "VmRSS") -> int:
    """The resident bytes of this process: now, or with "VmHWM" at their peak."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split(f"{kind}:")[1].split()[0])


def timed(step: Callable[[], Any], warm_up: Callable[[], Any] = lambda: None) -> dict[str, float]:
    """The seconds of `step`, and the most resident memory that it and `warm_up` add."""
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = resident()
    warm_up()
    start = time.perf_counter()
    step()
    return {"seconds": time.perf_counter() - start, "added": resident("VmHWM") - before}


def count_flops(step: Callable[[], Any]) -> int:
    """The FLOPs of `step`."""
    import torch  # not above, since it would add to the memory that `reading` measures
    from torch.utils.flop_counter import FlopCounterMode

    def convolution_backward(gradient: Any, x: Any, weight: Any, *others: Any, **_: Any) -> int:
        """PyTorch's own formula takes a grouped convolution for a dense one."""
        transposed, wanted = others[4], others[7]
        places = math.prod((x if transposed else gradient)[2:])
        return 2 * x[0] * places * math.prod(weight) * sum(wanted[:2])

    formulas = {torch.ops.aten.convolution_backward: convolution_backward}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    return counter.get_total_flops()


def in_new_process(function: Callable[..., Any], *arguments: Any, **variables: str) -> Any:
    """Call a module's function in a fresh process. Its arguments and its result travel as JSON."""
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as function; "
        "print(json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    return last_json([sys.executable, "-c", code, json.dumps(arguments)], **variables)


def last_json(command: list[str], **variables: str) -> Any:
    """Run a command with these environment variables, and parse the last line that it prints."""
    printed = subprocess.check_output(command, text=True, env=os.environ | variables)
    return json.loads(printed.splitlines()[-1])


class Usage(NamedTuple):
    resident: int  # bytes, at the peak
    seconds: float
    cpu_seconds: float


def run_gigatrain(folder: Path, arguments: str) -> Usage:
    """Run a command of gigatrain in `folder`. What it prints goes to stderr."""
    start = time.perf_counter()
    child = subprocess.Popen([*GIGATRAIN, *arguments.split()], cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"gigatrain {arguments} failed. See above.")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Usage(usage.ru_maxrss * 1024, time.perf_counter() - start, cpu_seconds)


def table_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table_head(*titles: str) -> None:
    table_row(*titles)
    print("|" + "---|" * len(titles), flush=True)
