"""What it costs to decide how a call is run, as ratios within one run.

python scripts/deciding.py [whole] [tiled]

whole   DenseNet-121 on images of 50 sizes that fit whole, beside plain PyTorch
tiled   the time outside the tiles at new sizes, beside that of the first release; needs git.
        Each is the fastest of three processes, which take turns

All times are CPU seconds of a training step on one thread. It exits with the number of targets
missed.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the commands do
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's idle threads spin, which counts as CPU time

import numpy as np
import torch
import torchvision
from measuring import in_new_process, run_as_child, table_head, table_row
from stub import Launches

import gigatrain

RELEASE = "d67b333"
# The device that is planned for, its two budgets, and the least side of the images.
SETTINGS = {
    "CPU, 1GiB, about 1500²": ("cpu", 2**30, 2**31, 1400),
    "GPU, 24GB, about 30000²": ("cuda", 24 * 10**9, 64 * 10**9, 28000),
}


def seconds(net: torch.nn.Module, x: torch.Tensor) -> float:
    start = time.process_time()
    net(x).sum().backward()
    return time.process_time() - start


def whole() -> list[bool]:
    from gigatrain.engine.stream import runner_of

    model, generator = torchvision.models.densenet121().eval(), np.random.default_rng(0)
    net, totals = gigatrain.stream(model, memory="4GiB"), np.zeros(2)
    sizes = generator.choice(np.arange(200, 420), (51, 2), replace=False).tolist()
    for number, size in enumerate(sizes):
        x = torch.randn(1, 3, *size)
        # In turns, since whichever comes first sets up the kernels for this size.
        order = slice(None, None, 1 if number % 2 else -1)
        found = [seconds(module, x) for module in (model, net)[order]][order]
        assert runner_of(net).last_plan is None
        totals += np.array(found) * (number > 0)
    ratio = totals[1] / totals[0]
    table_head("50 sizes after the first", "plain PyTorch", "gigatrain", "ratio")
    table_row("DenseNet-121, 200 to 420 a side", *(f"{t:.1f} s" for t in totals), f"{ratio:.2f}×")
    return [ratio <= 1.1]


def engine_internals(net: Any, version: str) -> tuple[Any, Any, dict]:
    """The classes of the tile loop and of a budget, and the budgets of `net` by device."""
    if version == RELEASE:
        from gigatrain.engine.devices import Budget
        from gigatrain.engine.recovery import TileLoop

        return TileLoop, Budget, net._budgets
    from gigatrain.engine.backend.devices import Budget
    from gigatrain.engine.execute.tile_loop import TileLoop
    from gigatrain.engine.stream import runner_of

    return TileLoop, Budget, runner_of(net).ledger.budgets


def outside_tiles(name: str, setting: str, version: str) -> dict[str, Any]:
    """Of steps at four new sizes, after one at another. Each sweep runs only one small tile."""
    kind, memory, host, least = SETTINGS[setting]
    device = torch.device("meta" if kind == "cuda" else kind)  # the GPU's work is stubbed out
    net = gigatrain.stream(getattr(torchvision.models, name)().eval().to(device))
    tile_loop, budget, budgets = engine_internals(net, version)
    budgets[device] = budget(memory, host, 0, kind)
    loop, inside = tile_loop.run, [0.0]

    def first_tile_only(self: Any, order: list, on_tile: Any) -> None:
        start = time.process_time()
        loop(self, [[tuple((lo, lo + 1) for lo, _ in order[0][0])]], on_tile)
        inside[0] += time.process_time() - start

    tile_loop.run = first_tile_only
    found, stub = [], Launches()
    for size in (np.random.default_rng(0).uniform(1, 1.2, (5, 2)) * least).astype(int).tolist():
        inside[0] = 0
        with stub if kind == "cuda" else nullcontext():
            found.append(
                seconds(net, torch.zeros((), device=device).expand(1, 3, *size)) - inside[0]
            )
        assert inside[0], "ran whole"
    return {"seconds": statistics.fmean(found[1:]), "package": gigatrain.__file__}


def tiled() -> list[bool]:
    table_head("network", "planned for", RELEASE, "now", "ratio")
    met = []
    with tempfile.TemporaryDirectory() as folder:
        here = Path(__file__).resolve().parents[1]
        files = subprocess.check_output(["git", "archive", RELEASE, "gigatrain"], cwd=here)
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        shutil.copytree(here / "scripts", Path(folder, "scripts"))
        copy = Path(folder, "scripts", Path(__file__).name)
        for name in ("resnet50", "densenet121"):
            for setting in SETTINGS:
                runs: dict[str, list[float]] = {RELEASE: [], "now": []}
                for script, version in [(copy, RELEASE), (Path(__file__), "now")] * 3:
                    run = in_new_process(script, name, setting, version)
                    assert run["package"].startswith(str(script.resolve().parents[1]))
                    runs[version].append(run["seconds"])
                old, new = map(min, runs.values())  # other work on the machine only adds time
                table_row(name, setting, f"{old:.2f} s", f"{new:.2f} s", f"{new / old:.3f}")
                met.append(new / old <= 0.2)
    return met


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_as_child(outside_tiles)
    parts = {"whole": whole, "tiled": tiled}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    missed = 0
    for part in sys.argv[1:] or parts:
        missed += parts[part]().count(False)
        print()
    sys.exit(missed)
