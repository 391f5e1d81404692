"""Two single-threaded ranks on one image, beside one rank. It needs two idle cores."""

import gc
import json
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # later, its default arguments would hold the group
from torch import nn
from torchvision import models

import gigatrain
from benchmarks.measuring import Options, Targets, last_json, run_parts, table_head, table_row
from gigatrain.engine.execute.space import Space
from gigatrain.engine.stream import runner_of
from gigatrain.units import format_bytes, parse_bytes
from tests.support.exact import Fn
from tests.support.zoo import UNet3d, dice_and_cross_entropy

CASES = {
    "ResNet-18, 3072²": {"memory": "512MiB", "host_memory": "2GiB"},
    "3D U-Net, InstanceNorm, 192×96×96": {"memory": "192MiB", "host_memory": "96MiB"},
}
TOY = {"memory": "64MiB", "host_memory": "64MiB", "tile": 16}


def step(name: str) -> dict[str, Any]:
    """Take one step on this rank. Returns its time, each rank's stores and the gradient's norm."""
    torch.manual_seed(0)
    if name.startswith("ResNet"):
        model, inputs = models.resnet18().eval(), [torch.randn(1, 3, 3072, 3072)]
    else:
        widths, extent = (8, 16, 32, 64), (32, 16, 16) if name == "toy" else (192, 96, 96)
        model = Fn(dice_and_cross_entropy, net=UNet3d(widths, nn.InstanceNorm3d))
        inputs = [torch.randn(1, 1, *extent), torch.randint(2, (1, *extent))]
    net = gigatrain.stream(model, scratch=False, group=dist.group.WORLD, **CASES.get(name, TOY))
    take, least_free = Space.take, {}

    def watched(space: Space, *arguments: Any) -> Any:
        start, least = least_free.get(id(space), (sum(space.free.values()),) * 2)
        memory = take(space, *arguments)
        least_free[id(space)] = start, min(least, sum(space.free.values()))
        return memory

    Space.take = watched
    runner_of(net).decide(*inputs)  # the first capture loads parts of PyTorch
    dist.barrier()
    start = time.perf_counter()
    net(*inputs).sum().backward()
    seconds, stores = time.perf_counter() - start, [None] * dist.get_world_size()
    dist.all_gather_object(stores, sum(a - b for a, b in least_free.values()))
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    return {"seconds": seconds, "stores": stores, "norm": float(norm)}


def on_ranks(count: int, name: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return last_json([*command, "-m", __name__, name], OMP_NUM_THREADS="1")


def _row(name: str, result: dict[str, Any]) -> None:
    budgets, stores = CASES.get(name, TOY), result["stores"]
    cells = len(stores), f"{result['seconds']:.1f} s", ", ".join(map(format_bytes, stores))
    table_row(name, budgets["memory"], budgets["host_memory"], *cells)


def sharing(options: Options) -> Targets:
    """The time and the stores of one training step."""
    table_head("case", "`memory`", "`host_memory`", "ranks", "time", "stores of each rank")
    if options.toy:
        return _row("toy", on_ranks(2, "toy"))
    slide, volume = CASES
    # In turn, and the fastest of each, since other work on the machine only ever slows a run.
    rounds = [(on_ranks(1, slide), on_ranks(2, slide)) for _ in range(3)]
    one, two = (min(runs, key=lambda run: run["seconds"]) for runs in zip(*rounds, strict=True))
    large = on_ranks(2, volume)
    for name, result in ((slide, one), (slide, two), (volume, large)):
        _row(name, result)
    speed, share = one["seconds"] / two["seconds"], max(two["stores"]) / one["stores"][0]
    yield f"two ranks are at least 1.7× as fast as one ({speed:.2f}×)", speed >= 1.7
    yield f"each holds at most 60% of the stores ({share:.0%})", share <= 0.6
    yield "they give the gradient of one", abs(two["norm"] / one["norm"] - 1) < 1e-4
    budget = sum(map(parse_bytes, CASES[volume].values()))
    yield "the volume's stores exceed one rank's budgets", sum(large["stores"]) > budget


def main(arguments: list[str]) -> int:
    return run_parts(arguments, __doc__, sharing)


if __name__ == "__main__":  # a rank that `on_ranks` has started
    dist.init_process_group("gloo")
    outcome = step(sys.argv[1])
    if dist.get_rank() == 0:
        print(json.dumps(outcome))
    gc.collect()  # a group that outlives Python aborts the process now and then
    dist.destroy_process_group()
