"""Two single-threaded ranks on one image beside one, as Markdown tables. Needs two idle cores.

python scripts/ranks.py

It exits with the number of targets missed.
"""

import gc
import json
import os
import subprocess
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # later, its default arguments would hold the group
from measuring import table_head, table_row
from torch import nn
from torchvision import models

import gigatrain
from gigatrain.engine.execute.stores import Space
from gigatrain.engine.stream import runner_of
from gigatrain.units import format_bytes, parse_bytes
from tests.support.exact import Fn
from tests.support.zoo import UNet3d, dice_and_cross_entropy

_ROUNDS = 3
CASES = {
    "ResNet-18, 3072²": {"memory": "512MiB", "host_memory": "2GiB"},
    "3D U-Net, InstanceNorm, 192×96×96": {"memory": "192MiB", "host_memory": "96MiB"},
}


def step(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    if name.startswith("ResNet"):
        model, inputs = models.resnet18().eval(), [torch.randn(1, 3, 3072, 3072)]
    else:
        model = Fn(dice_and_cross_entropy, net=UNet3d((8, 16, 32, 64), nn.InstanceNorm3d))
        inputs = [torch.randn(1, 1, 192, 96, 96), torch.randint(2, (1, 192, 96, 96))]
    net = gigatrain.stream(model, scratch=False, group=dist.group.WORLD, **CASES[name])
    take, least_free = Space.take, {}

    def watched(space: Space, *arguments: Any) -> Any:
        start, least = least_free.get(id(space), (sum(space.free.values()),) * 2)
        memory = take(space, *arguments)
        least_free[id(space)] = start, min(least, sum(space.free.values()))
        return memory

    Space.take = watched
    runner_of(net).decide(
        *inputs
    )  # the first capture loads parts of PyTorch, which later steps need not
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
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([*command, __file__, name], env=env, text=True)
    return json.loads(printed.splitlines()[-1])


def main() -> int:
    table_head("case", "`memory`", "`host_memory`", "ranks", "time", "stores of each rank")
    slide, volume = CASES
    # In turn, and the fastest of each, since other work on the machine only ever slows a run.
    rounds = [(on_ranks(1, slide), on_ranks(2, slide)) for _ in range(_ROUNDS)]
    one, two = (min(runs, key=lambda run: run["seconds"]) for runs in zip(*rounds, strict=True))
    large = on_ranks(2, volume)
    for name, count, result in ((slide, 1, one), (slide, 2, two), (volume, 2, large)):
        stores = ", ".join(map(format_bytes, result["stores"]))
        table_row(name, *CASES[name].values(), count, f"{result['seconds']:.1f} s", stores)
    print("\nEach round:", *(f"{a['seconds'] / b['seconds']:.2f}×" for a, b in rounds))
    speed, share = one["seconds"] / two["seconds"], max(two["stores"]) / one["stores"][0]
    print(f"\nTwo ranks are {speed:.2f}× as fast as one, and each holds {share:.0%} of the stores.")
    beyond_one = sum(large["stores"]) > sum(map(parse_bytes, CASES[volume].values()))
    met = speed >= 1.7, share <= 0.6, abs(two["norm"] / one["norm"] - 1) < 1e-4, beyond_one
    return sum(not target for target in met)


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(main())
    dist.init_process_group("gloo")
    outcome = step(sys.argv[1])
    if dist.get_rank() == 0:
        print(json.dumps(outcome))
    gc.collect()  # a group that outlives Python aborts the process now and then
    dist.destroy_process_group()
