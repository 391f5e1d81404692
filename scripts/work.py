"""What large steps cost, as Markdown tables.

python scripts/work.py flops     FLOPs, planned and counted on meta tensors, and the time to plan
python scripts/work.py sampled   the time of a sampled step, and of an exact one
python scripts/work.py scratch   real steps whose stores outgrow the RAM that they are given

It exits with the number of targets missed.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import timm
import torch
from measuring import counted, in_new_process, run_as_child, table_head, table_row, timed
from slides import islands
from torch import nn
from torchvision import models

import gigatrain
from gigatrain.engine.backend.trees import tensors
from gigatrain.engine.stream import runner_of
from gigatrain.images.views.masked import Masked
from gigatrain.models.classifier import Classifier
from gigatrain.units import format_bytes
from tests.support.exact import Fn
from tests.support.slides import InMemory
from tests.support.zoo import UNet3d, cycle_gan, dice_and_cross_entropy

GiB, _PATCH = 2**30, 224


@dataclass
class Case:
    model: Callable[[], nn.Module]
    inputs: Callable[[], list[Any]]
    memory: str
    host: str
    flops: float = 0  # the target, over plain
    kind: str = "cpu"  # the device that it is planned for
    samples: int | None = None


def _picture(side: int, count: int = 1) -> Callable[[], list[Any]]:
    return lambda: [torch.randn(1, 3, side, side) for _ in range(count)]


def _mostly_glass(side: int) -> Callable[[], list[Any]]:
    values = np.broadcast_to(np.uint8(0), (3, side, side))
    return lambda: [Masked(InMemory(values), islands(512, 0.2), white=1).normalized(0.5, 0.25)]


def _unet() -> nn.Module:
    return Fn(dice_and_cross_entropy, net=UNet3d((32, 64, 128, 256, 512)))


def _volume() -> list[Any]:
    return [torch.randn(1, 1, 256, 256, 256), torch.randint(2, (1, 256, 256, 256))]


def _frozen() -> nn.Module:
    return models.resnet18().eval()


def _resnet50() -> nn.Module:
    return models.resnet50().eval()


def _vit() -> nn.Module:
    encoder = timm.create_model("vit_large_patch16_224", num_classes=0)
    return Classifier(gigatrain.Patchwise(encoder, _PATCH), 1024, 2, "attention")


CASES = {
    "ResNet-18, train-mode BatchNorm, 4096²": Case(
        models.resnet18, _picture(4096), "1GiB", "6GiB", 1.6
    ),
    "3D U-Net, 256³": Case(_unet, _volume, "3GiB", "6GiB", 1.6),
    "ResNet-18, 16384², a fifth tissue": Case(_frozen, _mostly_glass(16384), "1GiB", "2GiB", 0.6),
    "ResNet-18, 65536²": Case(_frozen, _picture(65536), "24GB", "64GB", 1.45, "cuda"),
    "ResNet-50, 65536²": Case(_resnet50, _picture(65536), "24GB", "64GB", 1.52, "cuda"),
    "ViT-L/16, 100000², a fifth tissue": Case(
        _vit, _mostly_glass(100000), "24GB", "64GB", 1.36, "cuda"
    ),
    "ResNet-50, 65536², 256 samples": Case(
        _resnet50, _picture(65536), "24GB", "64GB", 0.45, "cuda", 256
    ),
    "ViT-L/16, 65536², 256 samples": Case(_vit, _picture(65536), "24GB", "64GB", 0.37, "cuda", 256),
}
SCRATCH = {
    "3D U-Net, 256³": Case(_unet, _volume, "3GiB", "2GiB"),
    "CycleGAN step, 1024²": Case(lambda: cycle_gan(64, 9), _picture(1024, 2), "3GiB", "2GiB"),
}


def step_of(net: nn.Module, inputs: list[Any]) -> Callable[[], None]:
    return lambda: sum(output.sum() for output in tensors(net(*inputs))).backward()


def measure(name: str) -> dict[str, Any]:
    case = SCRATCH[name]
    torch.manual_seed(0)
    net = gigatrain.stream(case.model(), memory=case.memory, host_memory=case.host)
    result = timed(step_of(net, case.inputs()))
    assert all(p.grad is not None and p.grad.isfinite().all() for p in net.parameters())
    return result | {"scratch": runner_of(net).last_plan.scratch_bytes}


def flops_over_plain(case: Case) -> tuple[float, float]:
    """As planned, and as counted."""
    with torch.device("meta"):
        model, inputs = case.model(), case.inputs()
    whole = [
        x if isinstance(x, torch.Tensor) else torch.empty(1, *x.shape, device="meta")
        for x in inputs
    ]
    budgets = {"memory": case.memory, "host_memory": case.host, "scratch": False}
    net = gigatrain.stream(model, backward_samples=case.samples, **budgets)
    meta = torch.device("meta")
    runner_of(net).ledger.budgets[meta] = replace(runner_of(net).budget(meta), kind=case.kind)
    ours, plain = counted(step_of(net, inputs)), counted(step_of(model, whole))
    if case.model is _vit and not isinstance(image := inputs[0], torch.Tensor):
        # A loop over patches would leave out those without tissue too.
        starts = [np.arange(0, n, _PATCH) for n in image.shape[1:]]
        spans = zip(starts, image.shape[1:], strict=True)
        plain *= 1 - image._blank([(at, (at + _PATCH).clip(max=n)) for at, n in spans]).mean()
    return runner_of(net).last_plan.flops / plain, ours / plain


def flops() -> list[bool]:
    table_head("case", "for", "`memory`", "`host_memory`", "planned", "counted")
    met = []
    for name, case in CASES.items():
        planned, ratio = flops_over_plain(case)
        ratios = (f"{value:.2f}×" for value in (planned, ratio))
        table_row(name, case.kind, case.memory, case.host, *ratios)
        # The plan leaves out the rim that a convolution computes and crops off at the image's edge.
        met += [ratio <= case.flops, abs(planned / ratio - 1) <= 0.03]
    print()
    table_head("ResNet-50 near 50000², three new sizes", "slowest capture and plan")
    for training in (False, True):
        # Train-mode statistics need terabytes of stores at this size.
        budget = {"memory": "24GB", "host_memory": "4TB" if training else "64GB", "scratch": False}
        net, times = gigatrain.stream(models.resnet50().train(training), **budget), []
        for side in (50000, 50001, 50123):
            start = time.perf_counter()
            runner_of(net).decide(torch.zeros(()).expand(1, 3, side, side))
            times.append(time.perf_counter() - start)
        table_row("train-mode BatchNorm" if training else "frozen BatchNorm", f"{max(times):.1f} s")
        met.append(max(times) < 3)
    return met


def sampled() -> list[bool]:
    torch.manual_seed(0)
    model, inputs, times = _frozen(), _picture(8192)(), {}
    table_head("ResNet-18, 8192², 1GiB", "time", "FLOPs over plain")
    for samples in (None, 16):
        net = gigatrain.stream(model, memory="1GiB", host_memory="512MiB", backward_samples=samples)
        times[samples] = timed(step_of(net, inputs))["seconds"]
        shown = f"{times[samples] / times[None]:.2f}×" if samples else f"{times[None]:.0f} s"
        work = f"{runner_of(net).last_plan.work_ratio:.2f}×"
        table_row(f"{samples} samples" if samples else "exact", shown, work)
    return [times[16] <= 0.45 * times[None]]


def scratch() -> list[bool]:
    table_head("case", "`memory`", "`host_memory`", "scratch", "resident memory added", "time")
    met = []
    for name, case in SCRATCH.items():
        found = in_new_process(__file__, name)
        sizes = map(format_bytes, (found["scratch"], found["added"]))
        table_row(name, case.memory, case.host, *sizes, f"{found['seconds']:.0f} s")
        met.append(found["added"] <= 5 * GiB)
    return met


if __name__ == "__main__":
    run_as_child(measure)
    parts = {part.__name__: part for part in (flops, sampled, scratch)}
    part = parts.get(" ".join(sys.argv[1:])) or sys.exit(__doc__)
    sys.exit(sum(not met for met in part()))
