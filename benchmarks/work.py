"""What large steps cost in FLOPs, in time and in scratch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
from torch import nn
from torchvision import models

import gigatrain
from benchmarks import measuring
from benchmarks.measuring import GiB, Options, Targets, table_head, table_row, timed
from benchmarks.slides import islands
from gigatrain.engine import tensors_in
from gigatrain.engine.stream import runner_of
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.masked import Masked
from gigatrain.models.classifier import Classifier
from gigatrain.units import format_bytes
from tests.support.exact import Fn
from tests.support.zoo import UNet3d, cycle_gan, dice_and_cross_entropy

_PATCH = 224


@dataclass
class Case:
    model: Callable[[], nn.Module]
    inputs: Callable[[], list[Any]]
    memory: str
    host: str
    most_flops: float = 0  # the target, relative to plain training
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


def _vit(depth: int = 24) -> nn.Module:
    encoder = timm.create_model("vit_large_patch16_224", num_classes=0, depth=depth)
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
TOYS = {"toy": Case(lambda: _vit(1), _mostly_glass(2240), "1GiB", "1GiB", kind="cuda")}
TOY_SCRATCH = {"toy": Case(lambda: cycle_gan(4, 1), _picture(192, 2), "8MiB", "0")}


def step_of(net: nn.Module, inputs: list[Any]) -> Callable[[], None]:
    return lambda: sum(output.sum() for output in tensors_in(net(*inputs))).backward()


def measure_scratch(name: str) -> dict[str, float]:
    case = (SCRATCH | TOY_SCRATCH)[name]
    torch.manual_seed(0)
    net = gigatrain.stream(case.model(), memory=case.memory, host_memory=case.host)
    result = timed(step_of(net, case.inputs()))
    assert all(p.grad is not None and p.grad.isfinite().all() for p in net.parameters())
    return result | {"scratch": runner_of(net).last_plan.scratch_bytes}


def flops_over_plain(case: Case) -> tuple[float, float]:
    """The FLOPs of a step relative to plain training: as planned, and as counted."""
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
    ours, plain = map(measuring.count_flops, (step_of(net, inputs), step_of(model, whole)))
    if isinstance(model, Classifier) and not isinstance(image := inputs[0], torch.Tensor):
        # A loop over patches would leave out those without tissue too.
        starts = [np.arange(0, n, _PATCH) for n in image.shape[1:]]
        spans = zip(starts, image.shape[1:], strict=True)
        plain *= 1 - image._blank([(at, (at + _PATCH).clip(max=n)) for at, n in spans]).mean()
    return runner_of(net).last_plan.flops / plain, ours / plain


def flops(options: Options) -> Targets:
    """FLOPs as planned and as counted on meta tensors. The ViT takes half an hour."""
    table_head("case", "for", "`memory`", "`host_memory`", "planned", "counted")
    for name, case in options.cases(CASES, TOYS).items():
        planned, counted = flops_over_plain(case)
        table_row(name, case.kind, case.memory, case.host, f"{planned:.2f}×", f"{counted:.2f}×")
        yield f"{name}: at most {case.most_flops}×", counted <= case.most_flops
        # The plan leaves out the rim that a convolution computes and crops off at the image's edge.
        yield f"{name}: planned within 3%", abs(planned / counted - 1) <= 0.03


def planning(options: Options) -> Targets:
    """The time to capture and plan a call at a new size."""
    table_head("ResNet-50 near 50000², three new sizes", "slowest capture and plan")
    # Train-mode statistics need terabytes of stores at this size.
    modes = {"frozen BatchNorm": (False, "64GB"), "train-mode BatchNorm": (True, "4TB")}
    for name, (training, host) in options.cases(modes, {"toy": (False, "64GB")}).items():
        model = models.resnet50().train(training)
        runner = runner_of(gigatrain.stream(model, memory="24GB", host_memory=host, scratch=False))
        images = (torch.zeros(()).expand(1, 3, side, side) for side in (50000, 50001, 50123))
        slowest = max(timed(partial(runner.decide, x))["seconds"] for x in images)
        table_row(name, f"{slowest:.1f} s")
        yield f"{name}: planned within 3 s", slowest < 3


def sampled(options: Options) -> Targets:
    """The time of a step with a sampled backward pass, and of an exact one."""
    torch.manual_seed(0)
    side, tile, count = (256, 128, 1) if options.toy else (8192, None, 16)
    model, inputs, times = _frozen(), _picture(side)(), {}
    table_head(f"ResNet-18, {side}², 1GiB", "time", "FLOPs over plain")
    for samples in (None, count):
        budgets = {"memory": "1GiB", "host_memory": "512MiB"}
        net = gigatrain.stream(model, tile=tile, backward_samples=samples, **budgets)
        times[samples] = timed(step_of(net, inputs))["seconds"]
        shown = f"{times[samples] / times[None]:.2f}×" if samples else f"{times[None]:.0f} s"
        work = f"{runner_of(net).last_plan.work_ratio:.2f}×"
        table_row(f"{samples} samples" if samples else "exact", shown, work)
    yield "a sampled step takes at most 0.45× the time", times[count] <= 0.45 * times[None]


def scratch(options: Options) -> Targets:
    """Real steps whose stores outgrow the RAM that they are given."""
    table_head("case", "`memory`", "`host_memory`", "scratch", "resident memory added", "time")
    for name, case in options.cases(SCRATCH, TOY_SCRATCH).items():
        result = measuring.in_new_process(measure_scratch, name)
        sizes = map(format_bytes, (result["scratch"], result["added"]))
        table_row(name, case.memory, case.host, *sizes, f"{result['seconds']:.0f} s")
        yield f"{name}: at most 5 GiB added", result["added"] <= 5 * GiB


def main(arguments: list[str]) -> int:
    return measuring.run_parts(arguments, __doc__, flops, planning, sampled, scratch)
