"""The FLOPs, bytes and kernels of training steps of real size, counted on the dry mock GPU.

Each step runs in bfloat16, beside plain PyTorch on as many pixels as its tissue has. The seconds
are computed for an H100, by the roofline in roofline.py. They are not GPU results.
"""

import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from typing import Any
from unittest import mock

import torch

from benchmarks import measuring
from benchmarks.measuring import table_head, table_row
from benchmarks.real_steps import STEPS, TOY, RealStep, train
from benchmarks.roofline import Tally, Total
from gigatrain.commands.estimate import timing
from gigatrain.commands.estimate.gpu_specs import find_gpu
from gigatrain.engine.backend.checksums import Checksums
from gigatrain.engine.backend.devices import CHANNELS_LAST
from gigatrain.engine.forecast import Forecast, plain_need
from gigatrain.engine.stream import runner_of
from gigatrain.images.reading.reader import Reader
from gigatrain.units import format_bytes, format_shape

_H100_MIB = 81559


@dataclass
class Count:
    """The totals of one step."""

    kernels: dict[str, Total]
    ram_bytes: int  # that the host copies, as between stores and pinned memory
    seconds: float  # with the time in which the GPU waits for the host

    def total(self, field: str) -> float:
        return sum(asdict(kernel)[field] for kernel in self.kernels.values())


def _count(tally: Tally, network: torch.nn.Module, x: Any) -> Count:
    network.zero_grad()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    tally.reset()
    train(network, x)
    return Count(tally.kernels, sum(total.bytes for total in tally.in_ram.values()), tally.seconds)


def _count_plain(tally: Tally, step: RealStep) -> Count:
    """Plain PyTorch's count, in the better of its two memory formats."""
    counts, network = [], step.network().cuda()
    for layout in (torch.contiguous_format, CHANNELS_LAST[len(step.plain_shape)]):
        x = torch.empty(step.plain_shape, device="cuda", memory_format=layout)
        counts.append(_count(tally, network.to(memory_format=layout), x))
    return min(counts, key=lambda count: count.total("seconds"))


def _print_step(name: str, step: RealStep, tally: Tally, listed: int, sweeps: bool) -> None:
    plain, scale = _count_plain(tally, step), step.plain_steps
    network, image = step.network().cuda(), step.image()
    runner = runner_of(net := step.streamed(network))
    ours, peak, plan = (
        _count(tally, net, image),
        torch.cuda.max_memory_allocated(),
        runner.last_plan,
    )
    assert plan, "every step is too large to run whole"
    with torch.autocast("cuda", torch.bfloat16):
        need = plain_need(network, [image], "cuda")
    gpu, budget = find_gpu("h100"), runner.budget(next(network.parameters()).device)
    estimate = Forecast(budget, need, 0, plan=plan).roofline(*timing.rates(gpu, torch.bfloat16))
    assert estimate

    def row(title: str, counted: float, base: float, planned: float | None, unit: float) -> None:
        figures = (f"{n / unit:,.2f}" for n in (counted, scale * base))
        shown = f"{planned / unit:,.2f}" if planned else ""
        table_row(title, *figures, f"{counted / (scale * base):.2f}×", shown)

    print()
    table_head(
        f"{name}, {format_shape(step.shape[1:])}", "counted", "plain", "over plain", "planned"
    )
    row("TFLOP", ours.total("flops"), plain.total("flops"), plan.flops, 1e12)
    row("TB moved", ours.total("bytes"), plain.total("bytes"), plan.traffic, 1e12)
    table_row("kernels", f"{ours.total('calls'):,}", "", "", f"{plan.launches:,.0f}")
    # Plain PyTorch could take larger inputs, so its launches are left out.
    row("seconds of kernels", ours.total("seconds"), plain.total("seconds"), None, 1)
    row("seconds with launches", ours.seconds, plain.total("seconds"), estimate[0], 1)
    print(
        f"\nSweeps: {len(plan.sweeps)}. Tiles: {sum(sweep.tiles for sweep in plan.sweeps)}. "
        f"Peak on the GPU: {format_bytes(peak)}, planned as {format_bytes(plan.device_bytes)}. "
        f"Stores in RAM: {format_bytes(plan.host_bytes)}. Copied within RAM: "
        f"{format_bytes(ours.ram_bytes)}. The search takes the step for {plan.seconds:.2f} s."
    )
    if sweeps:
        print()
        table_head("sweep", "extent", "tile", "tiles", "memory", "TFLOP", "seconds in the search")
        for number, sweep in enumerate(plan.sweeps):
            shapes = map(format_shape, (sweep.subgraph.extent, sweep.lengths))
            work = f"{sweep.flops / 1e12:.1f}", f"{sweep.seconds:.2f}"
            table_row(number, *shapes, sweep.tiles, format_bytes(sweep.tile_bytes), *work)
    if listed:
        _print_kernels(ours, plain, scale, listed)


def _print_kernels(ours: Count, plain: Count, scale: float, listed: int) -> None:
    print()
    table_head("kernel", "launches", "GB moved", "seconds", "plain PyTorch's seconds")
    for name, total in sorted(ours.kernels.items(), key=lambda item: -item[1].seconds)[:listed]:
        seconds = total.seconds, scale * plain.kernels[name].seconds
        table_row(name, total.calls, f"{total.bytes / 1e9:,.0f}", *(f"{s:.3f}" for s in seconds))


def count(names: list[str], listed: int, sweeps: bool) -> None:
    """Print the counts of these steps. The process must be on the mock, which stays dry."""
    from tests.mock_cuda import dry

    dry.install((tally := Tally()).observe)
    # No pixel is needed, and without values the weights would seem to change.
    with (
        mock.patch.object(Reader, "decode", lambda *_: None),
        mock.patch.object(Checksums, "changed", lambda _: []),
    ):
        for name in names:
            _print_step(name, (STEPS | {"toy": TOY})[name], tally, listed, sweeps)


def main(arguments: list[str]) -> int:
    parser = measuring.parser_for(__doc__)
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; by default, all")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N costliest")
    parser.add_argument("--sweeps", action="store_true", help="list the plan's sweeps")
    parser.add_argument("--toy", action="store_true", help="count one tiny step")
    given = parser.parse_args(arguments)
    if unknown := [name for name in given.steps if name not in STEPS]:
        parser.error(f"There is no step '{unknown[0]}'. Choose from {', '.join(STEPS)}.")
    names = ["toy"] if given.toy else given.steps or list(STEPS)
    code = f"from benchmarks.counts import count; count({names}, {given.kernels}, {given.sweeps})"
    on_mock = [sys.executable, "-m", "tests.mock_cuda", sys.executable, "-c", code]
    return subprocess.call(on_mock, env=os.environ | {"MOCK_GPU_MIB": str(_H100_MIB)})
