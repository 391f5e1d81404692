"""Whether the GPU gives the results of plain PyTorch."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision import models

import gigatrain
from benchmarks.gpu_check.inputs import Mean, noise, toy_network, viewed
from benchmarks.gpu_check.report import Report
from gigatrain.engine import oracle
from gigatrain.engine.backend import internals
from gigatrain.engine.stream import runner_of
from gigatrain.images.intensity import Normalized, Tones
from gigatrain.images.storage.arrays import InMemory, OnDisk
from gigatrain.images.views.spatial import Warped
from gigatrain.models.unet import unet

stream = partial(gigatrain.stream, memory="8GB", host_memory="16GB", scratch=False)


def pooling_and_resampling() -> nn.Module:
    """Each of these has kernels of its own for channels last."""
    layers = [nn.AvgPool2d(3, 1, 1), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.PixelShuffle(2)]
    layers += [nn.Upsample(scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
    convolved = (nn.Sequential(nn.LazyConv2d(8, 3, padding=1), layer) for layer in layers)
    net = Mean(*convolved, nn.ReflectionPad2d(1), nn.ConvTranspose2d(8, 8, 3, groups=8))
    net(torch.zeros(1, 3, 16, 16))
    return net


def patch_encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(64, 2, 128, dropout=0, batch_first=True)
    tokens = nn.Conv2d(3, 16, 4, 4), nn.Flatten(2)  # 16 of 64 values each
    return Mean(gigatrain.Patchwise(nn.Sequential(*tokens, layer, nn.Flatten()), 32))


# ConvNeXt is in eval mode, since its stochastic depth would make the comparison one of noise.
NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "pooling and resampling": pooling_and_resampling,
    "ResNet-18": lambda: models.resnet18().eval(),
    "a patch encoder": patch_encoder,
    "ConvNeXt-T": lambda: models.convnext_tiny(layer_scale=0.1).eval(),
    "3D U-Net": lambda: Mean(unet(1, 2, "instance", (1, 1, 1))),
    "ResNet-18, train-mode": models.resnet18,
    "DenseNet-121": lambda: models.densenet121().eval(),
}
TOYS = {"pooling and resampling": pooling_and_resampling, "a patch encoder": patch_encoder}


def largest_error(found: oracle.Step, expected: oracle.Step) -> float:
    return max(difference.error for difference in oracle.differences(found, expected))


def float64(report: Report) -> None:
    """The input and all stores are on the host, so that every tile travels both ways."""
    error = error_on_disk(64 if report.toy else 1100)
    report.check("a result that goes to disk", error <= oracle.TOLERANCE, error=error)
    for name, build in (TOYS if report.toy else NETWORKS).items():
        shape = (1, 45, 53, 61) if "3D" in name else (3, 70, 75) if report.toy else (3, 151, 203)
        x = torch.randn(2, *shape, dtype=torch.float64, requires_grad=True)
        twin = oracle.clone(model := build().to("cuda", torch.float64))
        net = stream(twin, tile=shape[-1] // 2 + 1)
        planner = runner_of(net).planner
        planner._plan = lambda *given, plan=planner._plan: replace(
            plan(*given), device_store_bytes=0
        )
        expected = oracle.reference_step(model, (x.cuda(),))
        error = largest_error(oracle.step(net, twin, (x,)), expected)
        report.check(name, error <= oracle.TOLERANCE, error=error)


def batches(report: Report) -> None:
    """Small tiles run in batches, between stores on the GPU."""
    shapes = {"ResNet-18": (3, 900, 1100), "ResNet-18, train-mode": (3, 500, 600)}
    shapes |= {"3D U-Net": (1, 90, 100, 110)}
    for name, shape in ({"pooling and resampling": (3, 99, 99)} if report.toy else shapes).items():
        x = torch.randn(1, *shape, dtype=torch.float64, device="cuda", requires_grad=True)
        twin = oracle.clone(model := NETWORKS[name]().to(x))
        net = stream(twin, tile=64 if "ResNet" in name else 16)
        error = largest_error(oracle.step(net, twin, (x,)), oracle.reference_step(model, (x,)))
        largest = max(sweep.batch for sweep in runner_of(net).last_plan.sweeps)
        report.check(name, largest > 1 and error <= oracle.TOLERANCE, error=error, batch=largest)


@torch.no_grad()
def error_on_disk(side: int) -> float:
    """At full size, each tile's share is large enough to travel in parts."""
    model = nn.Conv2d(3, 24, 3, padding=1).to("cuda", torch.float64)
    x = torch.randn(1, 3, side, side + 100, dtype=torch.float64)
    found = runner_of(stream(model, tile=side // 2 + 50)).run([x], sink=OnDisk)
    return float((torch.from_numpy(found[:]) - model(x.cuda())[0].cpu()).abs().max())


def views(report: Report) -> None:
    """Resampling, masks, turns and warps must give the same pixels on the GPU as on the host."""
    values = np.random.default_rng(0).integers(4096, size=(1, 70, 80, 90))
    images = {"slide": noise(3, *[300 if report.toy else 3000] * 2)}
    images |= {f"{t.__name__} volume": InMemory(values.astype(t)) for t in (np.uint16, np.float32)}
    for name, image in images.items():
        rank = len(image.shape) - 1
        matrix = np.eye(rank) + np.random.default_rng(1).uniform(-0.1, 0.1, (rank, rank))
        view = Warped(viewed(image, 1.14), matrix, nearest=False, fill=0)
        copy = nn.Identity()
        copy.register_buffer("place", torch.zeros((), device="cuda"))
        net = stream(copy, tile=view.shape[1] // 2 + 1)
        found = net(Normalized(view, 0, 1, Tones((0,), (1,), clip=False)))[0].cpu().numpy()
        differing = float(np.mean(found != view[:]))
        report.check(name, differing == 0, share_of_differing_pixels=differing)


def recovery(report: Report) -> None:
    """The budget promises far more than the allocator gives, so tiles must be split."""
    side = 2048 if report.toy else 4096
    model = Mean(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 1)).to("cuda", torch.float64)
    x = torch.randn(1, 3, side // 2, side, dtype=torch.float64)
    net = stream(model, memory="1TB", tile=side // 2)
    expected = oracle.step(net, model, (x,))
    runner = runner_of(net)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + runner.last_plan.tile_bytes // 3
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    error = largest_error(oracle.step(net, model, (x,)), expected)
    split = bool(runner.size_limit.bytes < runner.last_plan.tile_bytes)
    report.check("out of memory", split and error <= oracle.TOLERANCE, split=split, error=error)


class Layouts(internals.DispatchMode):
    """Notes whether each convolution's result has its channels last."""

    def __init__(self) -> None:
        super().__init__()
        self.last: list[bool] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.convolution.default:
            self.last.append(result.stride(1) == 1)
        return result


def halves(report: Report) -> None:
    """The error of all gradients together, against float64, may be twice plain PyTorch's."""
    names = "pooling and resampling", "ResNet-18", "ConvNeXt-T"
    networks = {"toy": toy_network} if report.toy else {name: NETWORKS[name] for name in names}
    image = noise(3, *[100 if report.toy else 700] * 2).normalized(0.5, 0.25)
    x = torch.from_numpy(image[:])[None].cuda()
    for name, build in networks.items():
        model = build().cuda()
        exact = gradients(oracle.clone(model).double(), x.double(), None)
        for dtype in (torch.bfloat16, torch.float16):
            plain = float((gradients(model, x, dtype) - exact).norm() / exact.norm())
            for way, tile in {"tiled": x.shape[-1] // 2, "whole": None}.items():
                with Layouts() as layouts:
                    found = gradients(stream(model, tile=tile), image, dtype)
                error, last = float((found - exact).norm() / exact.norm()), np.mean(layouts.last)
                # A whole call keeps channels first if it has padded average pooling or a norm.
                laid_out = last == 1 or (way == "whole" and name in ("toy", names[0]))
                report.check(
                    f"{name}, {str(dtype).removeprefix('torch.')}, {way}",
                    error <= 2 * plain and laid_out,
                    error=error,
                    plain_error=plain,
                    channels_last=float(last),
                )


def gradients(net: nn.Module, x: object, dtype: torch.dtype | None) -> torch.Tensor:
    with torch.autocast("cuda", dtype) if dtype else nullcontext():
        loss = 1024 * net(x).double().square().mean()  # scaled, as float16 needs
    parts = torch.autograd.grad(loss, list(net.parameters()))
    return torch.cat([part.double().flatten() for part in parts])
