"""Training steps in bfloat16: beside tuned plain PyTorch, and with each speed-up on and off."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision import models

import gigatrain
from benchmarks.gpu_check.inputs import Mean, noise, slide_files, toy_network, viewed
from benchmarks.gpu_check.report import Report
from benchmarks.real_steps import STEPS
from gigatrain.engine import oracle
from gigatrain.engine.backend.devices import CHANNELS_LAST
from gigatrain.engine.forecast import plain_need
from gigatrain.engine.stream import runner_of
from gigatrain.images.intensity import Jitter, Normalized

GB = 1e9
_TOY_PICTURES = (3, 96, 96), (1, 3, 64, 64)


def step(net: Callable[[Any], torch.Tensor], x: Any) -> float:
    """The seconds of one forward and backward pass."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16):
        loss = net(x).float().sum()
    loss.backward()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def fastest(net: Callable[[Any], torch.Tensor], x: Any, steps: int) -> float:
    """The seconds of the fastest step, after one that warms up."""
    step(net, x)
    return min(step(net, x) for _ in range(steps))


def streamed(report: Report, model: nn.Module, image: Any) -> nn.Module:
    """With the default budgets. A toy would fit whole, and is forced into tiles."""
    tile = max(image.shape[1:]) // 2 + 1 if report.toy else None
    return gigatrain.stream(model, scratch=False, tile=tile)


def plain_seconds(report: Report, model: nn.Module, shape: tuple[int, ...]) -> float:
    """For each pixel: with cuDNN's autotuning, in the faster of the two layouts."""
    seconds = {}
    for name, layout in {
        "first": torch.contiguous_format,
        "last": CHANNELS_LAST[len(shape)],
    }.items():
        twin = oracle.clone(model).to(memory_format=layout)
        x = torch.randn(shape, device="cuda").contiguous(memory_format=layout)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            seconds[f"seconds_with_channels_{name}"] = fastest(twin, x, 1 if report.toy else 3)
    with torch.autocast("cuda", torch.bfloat16):
        need = plain_need(twin, [x], "cuda")
    # `estimate-memory --card` is calibrated by these counts and times.
    counts = {"teraflop": need.flops / 1e12, "gigabytes_moved": need.traffic / GB}
    report.check("plain PyTorch", None, shape=shape, **seconds, **counts, kernels=need.operators)
    return min(seconds.values()) / (shape[0] * math.prod(shape[2:]))


def beside_plain(report: Report, model: nn.Module, plain: float, image: Any) -> None:
    """Time a step on `image`, for whose tissue plain PyTorch would take `plain` seconds."""
    torch.cuda.empty_cache()
    runner = runner_of(net := streamed(report, model, image))
    first = step(net, image)
    torch.cuda.reset_peak_memory_stats()
    seconds, plan = step(net, image), runner.last_plan
    report.check(
        "gigatrain",
        None,
        shape=image.shape,
        first_seconds=first,
        seconds=seconds,
        times_plain=seconds / plain,
        planned_seconds=plan.seconds,
        planned_work=plan.work_ratio,
        tiles=sum(sweep.tiles for sweep in plan.sweeps),
    )
    budget = runner.budget(torch.device("cuda", torch.cuda.current_device())).device
    used, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    report.target("budget", reserved <= budget, reserved_gb=reserved / GB, budget_gb=budget / GB)
    close = abs(plan.device_bytes / used - 1) <= 0.25
    report.target("estimate", close, used_gb=used / GB, estimated_gb=plan.device_bytes / GB)


def real_step(report: Report, name: str) -> None:
    """One of the steps that `python -m benchmarks counts` counts."""
    real, is_volume = STEPS[name], len(STEPS[name].shape) == 4
    # Plain PyTorch gets an input that fits 16 GB.
    small = (1, 1, 128, 128, 128) if is_volume else (1, 3, 3072, 3072)
    if report.toy:
        shape, small = ((1, 16, 24, 24), (1, 1, 16, 16, 16)) if is_volume else _TOY_PICTURES
        real = replace(real, network=partial(toy_network, len(shape) - 1), shape=shape)
    model = real.network().cuda()
    plain = plain_seconds(report, model, small) * real.tissue_pixels
    beside_plain(report, model, plain, real.image())


cores, fragments, gigapixel, unet = (partial(real_step, name=name) for name in STEPS)


def vit(report: Report) -> None:
    """ViT-B/16, tuned whole. Plain PyTorch takes 128 patches at once."""
    size, layers, width, batch, rows = (32, 1, 64, 4, 3) if report.toy else (224, 12, 768, 128, 64)
    encoder = models.VisionTransformer(size, 16, layers, width // 64, width, 4 * width)
    encoder.heads = nn.Identity()
    plain = plain_seconds(report, encoder.cuda(), (batch, 3, size, size))
    image = noise(3, rows * size, rows * size).normalized(0.5, 0.25)
    beside_plain(
        report, Mean(gigatrain.Patchwise(encoder, size)), plain * (rows * size) ** 2, image
    )


def on_a_slide(report: Report) -> tuple[nn.Module, Normalized]:
    """A streamed ResNet-18, and a slide that is resampled, masked, turned and jittered."""
    [path] = slide_files(report, [512 if report.toy else 24576])
    jitter = Jitter.draw(np.random.default_rng(0), 3, 0.1, 0.1, 0)
    image = Normalized(viewed(gigatrain.open(path), 1.1), 0.5, 0.25, jitter=jitter)
    model = toy_network() if report.toy else models.resnet18().eval()
    return streamed(report, model.cuda(), image), image


def held_pixels(report: Report) -> None:
    """The GPU keeps the resampled pixels of forward for backward."""
    net, image = on_a_slide(report)
    on, runner = fastest(net, image, 1 if report.toy else 2), runner_of(net)
    held = runner.last_plan.pixel_bytes
    report.check("pixels are held", held > 0, held_gb=held / GB)
    plan = runner.planner._plan
    runner.planner._plan = lambda *given: replace(plan(*given), pixel_bytes=0)
    report.speed_up("held pixels", on, fastest(net, image, 1 if report.toy else 2))


def colour_table(report: Report) -> None:
    """Jitter is computed once for each colour, and looked up."""
    seconds = []
    for wanted in (True, False):
        Normalized.worth_a_table = wanted
        net, image = on_a_slide(report)
        # A table takes long on a mock, whatever the size of the image.
        seconds.append(step(net, image) if report.toy else fastest(net, image, 2))
        size = runner_of(net).last_plan.resident.tables
        report.check(f"table wanted: {wanted}", bool(size) == wanted, table_gb=size / GB)
    report.speed_up("colour table", *seconds)


def autotuning(report: Report) -> None:
    """cuDNN's trials stay within the budget. It remembers each shape, so each way has its own."""
    model = (toy_network() if report.toy else models.resnet18().eval()).cuda()
    side, budget, seconds = 64 if report.toy else 8192, int(4 * GB), []
    for tuned, extent in {True: (side, side * 5 // 4), False: (side * 5 // 4, side)}.items():
        image, tile = noise(3, *extent).normalized(0.5, 0.25), side // 2 if report.toy else None
        net = gigatrain.stream(model, memory=budget, host_memory=0, scratch=False, tile=tile)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with torch.backends.cudnn.flags(enabled=True, benchmark=tuned):
            first = step(net, image)
            seconds.append(min(step(net, image) for _ in range(2)))
        reserved = torch.cuda.max_memory_reserved()
        figures = {"first_seconds": first, "reserved_gb": reserved / GB, "budget_gb": budget / GB}
        report.target(f"autotuning: {tuned}", reserved <= budget, **figures)
    report.speed_up("autotuning", *seconds)
