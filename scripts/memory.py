"""Measured memory beside the budget and the estimate, as Markdown tables.

python scripts/memory.py tensors            twelve networks and budgets, through `stream`
python scripts/memory.py fit SOURCE.svs     `gigatrain fit` on slides built from a real one
python scripts/memory.py huge SOURCE.svs    the same at 1 and 10 gigapixels; takes an hour
python scripts/memory.py predict SOURCE.svs `gigatrain predict` on a gigapixel and on 100 classes
python scripts/memory.py ensemble           five such models of 100 classes, with mirroring

It exits with the number of targets missed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import slides
import torch
from measuring import table_head, table_row
from torch import nn
from torchvision import models

import gigatrain
from gigatrain.engine.stream import runner_of
from gigatrain.models.classifier import Classifier
from gigatrain.models.tiny import tiny
from gigatrain.units import format_bytes, format_shape, parse_bytes
from tests.engine.test_memory import measured
from tests.support.exact import Fn
from tests.support.zoo import ZOO, UNet3d, cycle_gan, dice_and_cross_entropy

GiB = 2**30
_COMMAND = [sys.executable, "-m", "gigatrain"]


def _zoo(name: str, segments: bool = False) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        net = ZOO[name].build(False)
        return Fn(dice_and_cross_entropy, net=net) if segments else net

    return build


def _unet(*widths: int, norm: Any = nn.Identity) -> Callable[[], nn.Module]:
    return lambda: Fn(dice_and_cross_entropy, net=UNet3d(widths, norm))


# The network, the input's shape, whether labels or a second image go with it, and the budgets.
CASES = {
    "tiny, attention": (
        lambda: Classifier(tiny(), 64, 2, "attention"),
        (3, 4096, 4096),
        "",
        "256MiB",
        "0",
    ),
    "ResNet-18": (lambda: models.resnet18().eval(), (3, 4096, 4096), "", "1GiB", "512MiB"),
    "ResNet-18, train-mode": (models.resnet18, (3, 3000, 4000), "", "1GiB", "6GiB"),
    "ResNet-50": (lambda: models.resnet50().eval(), (3, 10000, 8000), "", "8GiB", "4GiB"),
    "DenseNet-121": (lambda: models.densenet121().eval(), (3, 4096, 4096), "", "4GiB", "2GiB"),
    "ConvNeXt-T": (models.convnext_tiny, (3, 4096, 3072), "", "2GiB", "2GiB"),
    "EfficientNet-B0": (
        lambda: models.efficientnet_b0().eval(),
        (3, 2048, 2048),
        "",
        "512MiB",
        "4GiB",
    ),
    "2D U-Net": (
        lambda: _zoo("smp Unet", True)().eval(),
        (3, 4096, 4096),
        "labels",
        "2GiB",
        "1GiB",
    ),
    "3D U-Net": (_unet(32, 64, 128, 256, 512), (1, 256, 256, 256), "labels", "3GiB", "6GiB"),
    "3D U-Net, InstanceNorm": (
        _unet(16, 32, 64, norm=nn.InstanceNorm3d),
        (1, 128, 160, 192),
        "labels",
        "512MiB",
        "4GiB",
    ),
    "3D DenseNet-121": (
        lambda: _zoo("MONAI DenseNet121")().eval(),
        (1, 320, 320, 320),
        "",
        "4GiB",
        "2GiB",
    ),
    "CycleGAN step": (lambda: cycle_gan(64, 9), (3, 1024, 1024), "image", "3GiB", "8GiB"),
}


def tensors() -> list[bool]:
    """On meta tensors, which have the sizes and lifetimes of real ones and need no arithmetic."""
    table_head(
        "network", "input", "`memory`", "`host_memory`", "measured", "estimate over measured"
    )
    met = []
    for name, (build, shape, second, memory, host) in CASES.items():
        model, x = build().to("meta"), torch.empty(1, *shape, device="meta")
        more = {"": [], "image": [x.clone()], "labels": [x[:, 0].long()]}[second]
        net = gigatrain.stream(model, memory=memory, host_memory=host, scratch=False)
        peak, estimate = measured(net, [x, *more]), runner_of(net).last_plan.tensor_bytes
        table_row(
            name,
            format_shape(shape[1:]),
            memory,
            host,
            format_bytes(peak),
            f"{estimate / peak:.2f}",
        )
        met += [peak <= parse_bytes(memory) + parse_bytes(host), abs(estimate / peak - 1) <= 0.1]
    return met


def _watched(folder: Path, *arguments: str) -> dict[str, float]:
    start = time.perf_counter()
    child = subprocess.Popen([*_COMMAND, *arguments], cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return {"resident": usage.ru_maxrss * 1024, "seconds": time.perf_counter() - start}


def _fit(
    source: Path, model: str, side: int, share: float, memory: str, host: str
) -> dict[str, float]:
    """One epoch on a slide of this size, and on a speck that supplies the second class."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        slides.build(source, folder / "large.tiff", side, share)
        slides.build(source, folder / "speck.tiff", 256, 1)
        (folder / "slides.csv").write_text("image,label\nlarge.tiff,a\nspeck.tiff,b\n")
        (folder / "run.yaml").write_text("task: classification\ndata: slides.csv\n")
        settings = (
            f"run.yaml model.name={model} train.epochs=1 memory.device={memory} memory.host={host}"
        )
        arguments = [*settings.split(), "memory.scratch=false"]
        arguments += ["data.augment.stain=0", "data.augment.colour=0"]
        estimate = subprocess.check_output(
            [*_COMMAND, "estimate-memory", *arguments, "--json"], cwd=folder
        )
        found = json.loads(estimate) | _watched(folder, "fit", *arguments)
    table_row(
        *(model, f"{side}²", f"{share:.0%}", memory, host, format_bytes(found["resident"])),
        *(f"{found['process_bytes'] / found['resident']:.2f}", f"{found['seconds']:.0f} s"),
    )
    return found


def _fits(source: Path, cases: list[tuple]) -> list[dict[str, float]]:
    table_head(
        "model",
        "slide",
        "tissue",
        "`memory.device`",
        "`memory.host`",
        "peak resident",
        "`process_bytes` over it",
        "time",
    )
    return [_fit(source, *case) for case in cases]


def _foreseen(found: list[dict[str, float]]) -> list[bool]:
    return [abs(case["process_bytes"] / case["resident"] - 1) <= 0.15 for case in found]


def fit(source: Path) -> list[bool]:
    cases = [
        ("tiny", 4096, 1, "256MiB", "0"),
        ("tiny", 4096, 1, "4GiB", "0"),
        ("resnet18", 2560, 1, "1GiB", "512MiB"),
    ]
    return _foreseen(_fits(source, cases))


def huge(source: Path) -> list[bool]:
    light = "512MiB", "256MiB"
    cases = [
        ("tiny", 32768, 1, *light),
        ("tiny", 100000, 0.2, *light),
        ("resnet18", 32768, 0.2, "1GiB", "512MiB"),
    ]
    one, ten, resnet = found = _fits(source, cases)
    tissue = 0.2 * 100000**2 / 32768**2
    return [
        one["resident"] <= 2 * GiB,
        ten["resident"] <= 1.15 * one["resident"],
        ten["seconds"] <= 1.3 * tissue * one["seconds"],
        resnet["resident"] <= 3 * GiB,
        *_foreseen(found),
    ]


def _write_volumes(folder: Path) -> None:
    """`small.nii` with a mask of 100 classes, and `large.nii`."""
    large, small, mask = (
        np.random.default_rng(side).integers(100, size=[side] * 3, dtype=np.int16)
        for side in (256, 32, 32)
    )
    nibabel.save(nibabel.Nifti1Image(large, np.eye(4)), folder / "large.nii")
    nibabel.save(nibabel.Nifti1Image(small, np.eye(4)), folder / "small.nii")
    np.save(folder / "small.nii.npy", mask)


def _train(folder: Path, kind: str, settings: str) -> None:
    """One small step, so that the model's masks are noisy, which is the hard case."""
    (folder / "run.csv").write_text(f"image,mask\nsmall.{kind},small.{kind}.npy\n")
    (folder / "run.yaml").write_text("task: segmentation\ndata: run.csv\n")
    _watched(folder, "fit", "run.yaml", "train.epochs=1", *settings.split())


def _predicted(folder: Path, model: str, size: str, arguments: str) -> bool:
    found = _watched(folder, "predict", *arguments.split(), "--memory", "512MiB")
    table_row(model, size, "512MiB", format_bytes(found["resident"]), f"{found['seconds']:.0f} s")
    return found["resident"] <= 2 * GiB


def predict(source: Path) -> list[bool]:
    table_head("model", "image", "`--memory`", "peak resident", "time")
    met, generator = [], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        slides.build(source, folder / "large.tiff", 32768, 1)
        slides.build(source, folder / "small.tiff", 256, 1)
        np.save(folder / "small.tiff.npy", generator.integers(2, size=(256, 256), dtype=np.uint8))
        _write_volumes(folder)
        cases = {
            "tiff": ("2 classes", "[4,8,16]", "32768²"),
            "nii": ("100 classes", "[16,32,64]", "256³"),
        }
        for kind, (classes, widths, size) in cases.items():
            _train(folder, kind, f"model.args.widths={widths} output={kind}")
            arguments = f"large.{kind} --model {kind} --output {kind}-out"
            met.append(_predicted(folder, f"U-Net {widths}, {classes}", size, arguments))
    return met


def ensemble() -> list[bool]:
    """That is 40 passes over the volume, so the networks are narrow."""
    table_head("model", "image", "`--memory`", "peak resident", "time")
    with tempfile.TemporaryDirectory() as name:
        _write_volumes(folder := Path(name))
        settings = "model.args.widths=[4,8] model.norm=none data.augment.flip=true"
        for seed in range(5):
            _train(folder, "nii", f"{settings} train.seed={seed} output=run{seed}")
        members = " ".join(f"--model run{seed}" for seed in range(5))
        model = "five of U-Net [4,8], 100 classes, `--mirror` on three axes"
        return [_predicted(folder, model, "256³", f"large.nii {members} --mirror")]


if __name__ == "__main__":
    parts: dict[tuple[str, int], Callable] = {
        ("tensors", 2): tensors,
        ("fit", 3): fit,
        ("huge", 3): huge,
        ("predict", 3): predict,
        ("ensemble", 2): ensemble,
    }
    part = parts.get(("".join(sys.argv[1:2]), len(sys.argv))) or sys.exit(__doc__)
    sys.exit(sum(not met for met in part(*map(Path, sys.argv[2:]))))
