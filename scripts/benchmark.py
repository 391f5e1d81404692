"""A step's time, FLOPs and memory beside plain PyTorch and the peers, as a Markdown table.

pip install -e '.[benchmark]'
python scripts/benchmark.py SLIDE [WORD]   the cases with WORD in their name; all take half an hour

SLIDE is any real slide, whose tissue fills the JPEG file that `fit` reads. Each row runs in a
fresh process on all cores, in float32, without scratch. It exits with the number of targets missed.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import peers
import torch
from measuring import counted, in_new_process, run_as_child, table_head, table_row, timed
from torch import nn
from torchvision import models

import gigatrain
from gigatrain.engine.backend import allocator
from gigatrain.engine.stream import runner_of
from gigatrain.models.unet import unet
from gigatrain.units import format_bytes
from tests.support.exact import Fn

PLAIN, OURS, HUGE = "plain PyTorch", "gigatrain", ", huge pages"
LAST = f"{PLAIN}{HUGE}, channels last"
HALF, FITS = "gigatrain, half of plain's memory", "gigatrain, all fits"
FIT, TENSOR = "`fit` from a JPEG slide", "the same step from a tensor"

Method = Callable[[nn.Module], Callable]


def streaming(memory: str, host: str) -> Method:
    return partial(gigatrain.stream, memory=memory, host_memory=host, scratch=False)


def lightstream(*tiles: int) -> dict[str, Method]:
    return {f"lightstream, tile {n}": partial(peers.Lightstream, tile=n) for n in tiles}


@dataclass
class Case:
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    budgets: tuple[str, str]
    others: dict[str, Method] = field(default_factory=dict)
    training: bool = True
    rounds: int = 1  # of the rows that targets compare, in turn; the fastest counts

    @property
    def methods(self) -> dict[str, Method]:
        found = {PLAIN: lambda model: model, OURS: streaming(*self.budgets)}
        found |= {name + HUGE: method for name, method in found.items()}
        return found | ({"checkpoint": peers.checkpointed} if self.training else {}) | self.others


def _frozen(name: str) -> Callable[[], nn.Module]:
    return lambda: models.get_model(name).eval()


def _unet(rank: int, loss: bool) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        net = unet(3 if rank == 2 else 1, 2, "none", [1] * rank)
        return Fn(lambda m, x: m.net(x).square().mean(), net=net) if loss else net

    return build


def _window(side: int) -> dict[str, Method]:
    return {f"MONAI, window {side}": partial(peers.sliding_window, side=side)}


_SMALL, _LARGE = ("512MiB", "256MiB"), ("1GiB", "512MiB")
_MORE = {LAST: lambda model: model.to(memory_format=torch.channels_last)}
_MORE |= {HALF: streaming("2GiB", "1.4GiB"), FITS: streaming("16GiB", "0")}
_REPEATED = [PLAIN + HUGE, LAST, OURS + HUGE, *lightstream(2560)]
_HOPELESS = 3  # times the first row's time: noise does not explain that, so it is not repeated
HEADLINE = "ResNet-18, 4096²"
CASES = {
    HEADLINE: Case(
        _frozen("resnet18"), (3, 4096, 4096), _LARGE, _MORE | lightstream(2560), rounds=3
    ),
    "ResNet-50, 1792²": Case(_frozen("resnet50"), (3, 1792, 1792), _LARGE, lightstream(1408)),
    "DenseNet-121, 1536²": Case(_frozen("densenet121"), (3, 1536, 1536), _LARGE),
    "ConvNeXt-T, 1536²": Case(_frozen("convnext_tiny"), (3, 1536, 1536), _LARGE),
    "ResNet-18, train-mode BatchNorm, 2048²": Case(
        models.resnet18, (3, 2048, 2048), ("384MiB", "1GiB")
    ),
    "2D U-Net, 1536²": Case(_unet(2, True), (3, 1536, 1536), _SMALL),
    "3D U-Net, 128³": Case(_unet(3, True), (1, 128, 128, 128), _SMALL),
    "2D U-Net, predicting 2560²": Case(
        _unet(2, False), (3, 2560, 2560), _SMALL, _window(1024), False
    ),
    "3D U-Net, predicting 192³": Case(
        _unet(3, False), (1, 192, 192, 192), _SMALL, _window(96), False
    ),
}


def step(net: Callable, x: torch.Tensor, training: bool) -> None:
    with torch.set_grad_enabled(training):
        output = net(x)
    if training:
        output.sum().backward()


def measure(name: str, method: str) -> dict[str, Any]:
    if name not in CASES:
        return measure_fit(Path(name), method)
    case = CASES[name]
    torch.manual_seed(0)
    model, x = case.model(), torch.randn(1, *case.shape)
    net = case.methods[method](model)
    # The first call of a process loads parts of PyTorch.
    small = gigatrain.stream(nn.Conv2d(1, 1, 1), tile=2) if OURS in method else nn.Conv2d(1, 1, 1)
    found = timed(
        partial(step, net, x, case.training), partial(step, small, torch.ones(1, 1, 4, 4), True)
    )
    weights = list((net if isinstance(net, nn.Module) else model).parameters())
    assert not case.training or all(p.grad is not None and p.grad.isfinite().all() for p in weights)
    if method == FITS:  # noise between processes would hide so small a difference
        found["deciding"] = timed(lambda: runner_of(case.methods[method](model)).decide(x))[
            "seconds"
        ]
    # Counting would slow the step down, so it is done again on meta tensors, with the same plan.
    (net if isinstance(net, nn.Module) else model).to("meta")
    with mock.patch.object(allocator, "faults_pages", lambda _: HUGE not in method):
        return found | {"flops": counted(partial(step, net, x.to("meta"), case.training))}


def measure_fit(folder: Path, method: str) -> dict[str, Any]:
    """With the default model and augmentation, and no pretrained weights."""
    from gigatrain.config.files import load_config
    from gigatrain.distributed.job import Job
    from gigatrain.train.sampler import Draw
    from gigatrain.train.trainer import Trainer

    trainer, draws = Trainer(load_config(folder / "run.yaml"), Job()), (Draw(0, 0),)
    if method == TENSOR:
        image = trainer.study.arguments(trainer.sampler.batch(1, draws))[0]
        x = torch.from_numpy(image[:])[None]
        trainer.runner.decide(x)
        found = timed(partial(step, trainer.runner, x, True))
    else:
        found = timed(partial(trainer.accumulate, 1, draws, 1))
    return found | {"flops": trainer.runner.last_plan.flops}


def compare(title: str, name: str, order: list[str], huge: bool = False) -> dict[str, dict]:
    """Prints a row for each method, over the first, and returns the figures."""
    found: dict[str, dict] = {}
    for method in order:
        if method in found and found[method]["seconds"] > _HOPELESS * found[order[0]]["seconds"]:
            continue
        pages = str(int(huge or HUGE in method))
        run = in_new_process(__file__, name, method, THP_MEM_ALLOC_ENABLE=pages)
        print(f"{title}, {method}: {run['seconds']:.1f} s", file=sys.stderr)
        found[method] = min(run, found.get(method, run), key=lambda r: r["seconds"])
    first = dict(found[order[0]])
    for method, run in found.items():
        run |= {f"{key} ratio": run[key] / first[key] for key in ("seconds", "flops", "added")}
        table_row(
            title if method == order[0] else "",
            method,
            f"{run['seconds']:.0f} s" if method == order[0] else f"{run['seconds ratio']:.2f}×",
            f"{run['flops ratio']:.2f}×",
            f"{format_bytes(run['added'])}, {run['added ratio']:.2f}×",
        )
    return found


def from_slide(title: str, source: Path) -> dict[str, bool]:
    import slides

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        slides.build(source, folder / "large.tiff", 3072, 1)
        slides.build(source, folder / "speck.tiff", 256, 1)
        (folder / "slides.csv").write_text("image,label\nlarge.tiff,a\nspeck.tiff,b\n")
        (folder / "run.yaml").write_text(
            "task: classification\ndata: {table: slides.csv, background: keep}\n"
            "model: {pretrained: false, batchnorm: frozen}\n"
            "memory: {device: 1GiB, host: 512MiB, scratch: false}\n"
        )
        found = compare(title, name, [TENSOR, FIT] * 3, huge=True)
    return {"fit within 10% of a tensor": found[FIT]["seconds ratio"] <= 1.1}


def headline_targets(found: dict[str, dict]) -> dict[str, bool]:
    ours, fits, huge = found[OURS], found[FITS], found[OURS + HUGE]["seconds"]
    plain = min(found[PLAIN + HUGE]["seconds"], found[LAST]["seconds"])
    rival = min(
        r["seconds"] for m, r in found.items() if "lightstream" in m and r["added"] <= 4.5e9
    )
    share = fits["deciding"] / fits["seconds"]
    return {
        "at most 1.5× the FLOPs": ours["flops ratio"] <= 1.5,
        "at most the time of plain PyTorch": ours["seconds ratio"] <= 1,
        "at most 1.5 GiB added": ours["added"] <= 1.5 * 2**30,
        f"with huge pages, at most 1.2× plain PyTorch ({huge / plain:.2f}×)": huge <= 1.2 * plain,
        f"and at most half of lightstream ({huge / rival:.2f}×)": huge <= rival / 2,
        "under 1.3× the FLOPs in half the memory": found[HALF]["flops ratio"] < 1.3,
        f"deciding that all fits adds at most 3% ({share:.1%})": share <= 0.03,
    }


def main(source: str, word: str = "") -> int:
    table_head("case", "method", "time", "FLOPs", "resident memory added")
    met: dict[str, bool] = {}
    for name, case in CASES.items():
        if word in name:
            found = compare(name, name, [*case.methods, *_REPEATED * (case.rounds - 1)])
            met |= headline_targets(found) if name == HEADLINE else {}
    if word in (title := "ResNet-18, attention, 3072² slide"):
        met |= from_slide(title, Path(source))
    print("", *(f"{'met' if ok else 'MISSED'}: {name}" for name, ok in met.items()), sep="\n")
    return sum(not ok for ok in met.values())


if __name__ == "__main__":
    run_as_child(measure)
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
