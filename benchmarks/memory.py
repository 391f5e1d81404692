"""Measured memory, beside the budget and the estimate."""

import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import tifffile
import torch
from torch import nn
from torchvision import models

import gigatrain
from benchmarks import measuring, slides
from benchmarks.measuring import GiB, Options, Targets, Usage, run_gigatrain, table_head, table_row
from gigatrain.engine.stream import runner_of
from gigatrain.models.classifier import Classifier
from gigatrain.models.tiny import tiny
from gigatrain.units import format_bytes, format_shape, parse_bytes
from tests.support.exact import Fn
from tests.support.memory import measured
from tests.support.zoo import ZOO, UNet3d, cycle_gan, dice_and_cross_entropy


class Case(NamedTuple):
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    memory: str
    host: str
    second_input: str = ""  # "labels" or "image"


def _tiny() -> nn.Module:
    return Classifier(tiny(), 64, 2, "attention")


def _frozen(name: str) -> Callable[[], nn.Module]:
    return lambda: (ZOO[name].build(False) if name in ZOO else models.get_model(name)).eval()


def _unet2d() -> nn.Module:
    return Fn(dice_and_cross_entropy, net=_frozen("smp Unet")()).eval()


def _unet3d(*widths: int, norm: Any = nn.Identity) -> Callable[[], nn.Module]:
    return lambda: Fn(dice_and_cross_entropy, net=UNet3d(widths, norm))


CASES = {
    "tiny, attention": Case(_tiny, (3, 4096, 4096), "256MiB", "0"),
    "ResNet-18": Case(_frozen("resnet18"), (3, 4096, 4096), "1GiB", "512MiB"),
    "ResNet-18, train-mode": Case(models.resnet18, (3, 3000, 4000), "1GiB", "6GiB"),
    "ResNet-50": Case(_frozen("resnet50"), (3, 10000, 8000), "8GiB", "4GiB"),
    "DenseNet-121": Case(_frozen("densenet121"), (3, 4096, 4096), "4GiB", "2GiB"),
    "ConvNeXt-T": Case(models.convnext_tiny, (3, 4096, 3072), "2GiB", "2GiB"),
    "EfficientNet-B0": Case(_frozen("efficientnet_b0"), (3, 2048, 2048), "512MiB", "4GiB"),
    "2D U-Net": Case(_unet2d, (3, 4096, 4096), "2GiB", "1GiB", "labels"),
    "3D U-Net": Case(_unet3d(32, 64, 128, 256, 512), (1, 256, 256, 256), "3GiB", "6GiB", "labels"),
    "3D U-Net, InstanceNorm": Case(
        _unet3d(16, 32, 64, norm=nn.InstanceNorm3d), (1, 128, 160, 192), "512MiB", "4GiB", "labels"
    ),
    "3D DenseNet-121": Case(_frozen("MONAI DenseNet121"), (1, 320, 320, 320), "4GiB", "2GiB"),
    "CycleGAN step": Case(partial(cycle_gan, 64, 9), (3, 1024, 1024), "3GiB", "8GiB", "image"),
}


def tensors(options: Options) -> Targets:
    """The peak of all tensors in a step, for twelve networks on meta tensors."""
    budgets = "`memory`", "`host_memory`"
    table_head("network", "input", *budgets, "measured", "estimate over measured")
    for name, case in options.cases(CASES, {"toy": CASES["tiny, attention"]}).items():
        model, x = case.model().to("meta"), torch.empty(1, *case.shape, device="meta")
        others = {"": [], "image": [x.clone()], "labels": [x[:, 0].long()]}[case.second_input]
        net = gigatrain.stream(model, memory=case.memory, host_memory=case.host, scratch=False)
        peak = measured(net, [x, *others])
        ratio, extent = runner_of(net).last_plan.tensor_bytes / peak, format_shape(case.shape[1:])
        table_row(name, extent, case.memory, case.host, format_bytes(peak), f"{ratio:.2f}")
        yield f"{name}: within the budget", peak <= sum(map(parse_bytes, (case.memory, case.host)))
        yield f"{name}: estimated within 10%", abs(ratio - 1) <= 0.1


def _fit_table(options: Options, *cases: tuple) -> tuple[list[Usage], bool]:
    """Train an epoch for each case. Returns their usage, and whether every estimate was close."""
    given = "model", "slide", "tissue", "`memory.device`", "`memory.host`"
    table_head(*given, "peak resident", "`process_bytes` over it", "time")
    usages, errors = [], []
    for number, (model, side, tissue, memory, host) in enumerate(cases):
        (folder := options.folder / str(number)).mkdir()
        slides.write_table(options.slide, folder, side, tissue)
        (folder / "run.yaml").write_text("task: classification\ndata: slides.csv\n")
        settings = (
            f"run.yaml model.name={model} train.epochs=1 memory.device={memory} memory.host={host} "
            "memory.scratch=false data.augment.stain=0 data.augment.colour=0"
        )
        command = [*measuring.GIGATRAIN, "estimate-memory", *settings.split(), "--json"]
        estimate = json.loads(subprocess.check_output(command, cwd=folder))["process_bytes"]
        usages.append(usage := run_gigatrain(folder, f"fit {settings}"))
        errors.append(abs((ratio := estimate / usage.resident) - 1))
        cells = format_bytes(usage.resident), f"{ratio:.2f}", f"{usage.seconds:.0f} s"
        table_row(model, f"{side}²", f"{tissue:.0%}", memory, host, *cells)
        (folder / "large.tiff").unlink()
    return usages, max(errors) <= 0.15


def fit(options: Options) -> Targets:
    """The peak resident memory of `gigatrain fit`, on small slides."""
    cases = [("tiny", 512 if options.toy else 4096, 1, "256MiB", "0")]
    if not options.toy:
        cases += [("tiny", 4096, 1, "4GiB", "0"), ("resnet18", 2560, 1, "1GiB", "512MiB")]
    yield "fit: estimated within 15%", _fit_table(options, *cases)[1]


def huge(options: Options) -> Targets:
    """The same at 1 and 10 gigapixels, which takes over an hour. It has no toy size."""
    if options.toy:
        return
    (one, ten, resnet), close = _fit_table(
        options,
        ("tiny", 32768, 1, "512MiB", "256MiB"),
        ("tiny", 100000, 0.2, "512MiB", "256MiB"),
        ("resnet18", 32768, 0.2, "1GiB", "512MiB"),
    )
    tissue_ratio = 0.2 * 100000**2 / 32768**2
    yield "a gigapixel in 2 GiB", one.resident <= 2 * GiB
    yield "ten gigapixels in 1.15× that", ten.resident <= 1.15 * one.resident
    yield "time follows the tissue", ten.seconds <= 1.3 * tissue_ratio * one.seconds
    yield "ResNet-18 in 3 GiB", resnet.resident <= 3 * GiB
    yield "huge: estimated within 15%", close


def _write_images(source: Path | None, folder: Path, slide_side: int, volume_side: int) -> None:
    """Write `large`, `small` and its `mask` of random classes, each as .tiff and as .nii."""
    generator = np.random.default_rng(0)
    for name, slide, volume in (("large", slide_side, volume_side), ("small", 256, 32)):
        slides.build(source, folder / f"{name}.tiff", slide, 1)
        values = np.random.default_rng(volume).integers(100, size=[volume] * 3, dtype=np.int16)
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / f"{name}.nii")
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / "mask.nii")
    tifffile.imwrite(folder / "mask.tiff", generator.integers(2, size=(256, 256), dtype=np.uint8))


def predict(options: Options) -> Targets:
    """The peak resident memory of `gigatrain predict`, on a gigapixel and on 100 classes."""
    folder, (slide, volume) = options.folder, (256, 16) if options.toy else (32768, 256)
    _write_images(options.slide, folder, slide, volume)
    # Five members with mirroring make 40 passes over the volume, so they are narrow.
    narrow = "[4,8] model.norm=none data.augment.flip=true"
    cases = {  # the images' format, the widths and further settings, and the number of members
        "U-Net [4,8,16], 2 classes": ("tiff", "[4,8,16]", 1),
        "U-Net [16,32,64], 100 classes": ("nii", "[16,32,64]", 1),
        "five of U-Net [4,8], 100 classes, `--mirror` on three axes": ("nii", narrow, 5),
    }
    toys = {"toy slide": ("tiff", "[4,8]", 1), "toy ensemble": ("nii", narrow, 2)}
    table_head("model", "image", "`--memory`", "peak resident", "time")
    for number, (name, (kind, widths, members)) in enumerate(options.cases(cases, toys).items()):
        (folder / "run.csv").write_text(f"image,mask\nsmall.{kind},mask.{kind}\n")
        (folder / "run.yaml").write_text("task: segmentation\ndata: run.csv\n")
        flags = f"--memory 512MiB --output predicted{number}" + " --mirror" * (members > 1)
        for seed in range(members):  # one step leaves the masks noisy, which is the hard case
            settings = f"model.args.widths={widths} train.seed={seed} output=run{number}-{seed}"
            run_gigatrain(folder, f"fit run.yaml train.epochs=1 {settings}")
            flags += f" --model run{number}-{seed}"
        usage = run_gigatrain(folder, f"predict large.{kind} {flags}")
        size = f"{slide}²" if kind == "tiff" else f"{volume}³"
        table_row(name, size, "512MiB", format_bytes(usage.resident), f"{usage.seconds:.0f} s")
        yield f"{name}: within 2 GiB", usage.resident <= 2 * GiB


def main(arguments: list[str]) -> int:
    return measuring.run_parts(arguments, __doc__, tensors, fit, huge, predict)
