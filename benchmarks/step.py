"""A step's time, FLOPs and memory, beside plain PyTorch and the peers.

It needs `pip install -e '.[benchmark]'`, and takes half an hour. Each row runs in a fresh process
on all cores, in float32, without scratch.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torchvision import models

import gigatrain
from benchmarks import measuring, peers, slides
from benchmarks.measuring import GiB, Options, Targets, table_head, table_row, timed
from gigatrain.config.files import load_config
from gigatrain.distributed.job import Job
from gigatrain.engine import tensors_in
from gigatrain.engine.backend import allocator
from gigatrain.engine.stream import runner_of
from gigatrain.models.unet import unet
from gigatrain.train.opening import open_study
from gigatrain.train.sampler import Draw
from gigatrain.train.step import build_step
from gigatrain.train.trainer import Trainer
from gigatrain.units import format_bytes
from tests.support.exact import Fn

PLAIN, OURS, HUGE = "plain PyTorch", "gigatrain", ", huge pages"
LAST = f"{PLAIN}{HUGE}, channels last, at half the side"
HALF, FITS = "gigatrain, half of plain's memory", "gigatrain, all fits"
FIT, TENSOR = "`fit` from a JPEG slide", "the same step from a tensor"

Method = Callable[[nn.Module], Callable]  # turns a network into what runs in its place
Result = dict[str, float]


def streaming(memory: str, host: str) -> Method:
    return partial(gigatrain.stream, memory=memory, host_memory=host, scratch=False)


def lightstream(tile: int) -> dict[str, Method]:
    return {f"lightstream, tile {tile}": partial(peers.Lightstream, tile=tile)}


@dataclass
class Case:
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    budgets: tuple[str, str]
    others: dict[str, Method] = field(default_factory=dict)
    training: bool = True

    @property
    def methods(self) -> dict[str, Method]:
        methods = {PLAIN: lambda model: model, OURS: streaming(*self.budgets)}
        methods |= {name + HUGE: method for name, method in methods.items()}
        return methods | ({"checkpoint": peers.checkpointed} if self.training else {}) | self.others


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
_REPEATED = [PLAIN + HUGE, LAST, OURS + HUGE, *lightstream(2560)]  # three times, in turn
_TOO_SLOW = 3  # a row that takes this many times the first row's time is not repeated
HEADLINE = "ResNet-18, 4096²"
CASES = {
    HEADLINE: Case(_frozen("resnet18"), (3, 4096, 4096), _LARGE, _MORE | lightstream(2560)),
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
TOYS = {
    "toy": Case(_unet(2, True), (3, 64, 64), _SMALL, _MORE),
    "toy, predicting": Case(_unet(2, False), (3, 64, 64), _SMALL, _window(48), False),
}


def step(net: Callable, x: torch.Tensor, training: bool = True) -> None:
    with torch.set_grad_enabled(training):
        outputs = tensors_in(net(x))
    if training:
        sum(output.sum() for output in outputs).backward()


def measure_network(name: str, method: str) -> Result:
    case = (CASES | TOYS)[name]
    torch.manual_seed(0)
    # At 4096², oneDNN has only a scalar kernel for channels last. The figures are scaled up.
    shrink = 2 if method == LAST else 1
    model, x = case.model(), torch.randn(1, case.shape[0], *(n // shrink for n in case.shape[1:]))
    if method == LAST:
        x = x.contiguous(memory_format=torch.channels_last)
    net = case.methods[method](model)
    module = net if isinstance(net, nn.Module) else model
    # The first call of a process loads parts of PyTorch.
    small = gigatrain.stream(nn.Conv2d(1, 1, 1), tile=2) if OURS in method else nn.Conv2d(1, 1, 1)
    result = timed(lambda: step(net, x, case.training), lambda: step(small, torch.ones(1, 1, 4, 4)))
    assert not case.training or all(p.grad.isfinite().all() for p in module.parameters())
    if method == FITS:  # noise between processes would hide so small a difference
        runner = runner_of(case.methods[method](model))
        result["deciding"] = timed(lambda: runner.decide(x))["seconds"]
    # Counting would slow the step down, so it is done again on meta tensors, with the same plan.
    module.to("meta")
    with mock.patch.object(allocator, "faults_pages", lambda _: HUGE not in method):
        flops = measuring.count_flops(lambda: step(net, x.to("meta"), case.training))
    return {key: value * shrink**2 for key, value in (result | {"flops": flops}).items()}


def measure_fit(config: str, method: str) -> Result:
    """One step of `fit` on the config's first slide, or the same call on its pixels as a tensor."""
    job, draws = Job(), (Draw(0, 0),)
    study = open_study(load_config(Path(config)), job)
    session = job.session(study.spec.memory, None)
    trainer = Trainer(build_step(study, session), job)
    [call] = trainer.step.calls(trainer.sampler.batch(1, draws), training=True)
    work = partial(trainer.accumulate, 1, draws, 1)
    if method == TENSOR:
        call = call._replace(images=[x := torch.from_numpy(call.images[0][:])[None]])
        work = partial(step, lambda x: session.run(call.function, [x]), x)
    trainer.step.rehearse([call])
    return timed(work) | {"flops": trainer.step.plan_call(call).forecast.flops}


def compare(
    title: str, measure: Callable[[str, str], Result], case: str, order: list[str], toy: bool
) -> dict[str, Result]:
    """Print a row for each method, relative to the first. Of repeats, the fastest counts."""
    best: dict[str, Result] = {}
    for method in order:
        if method in best and best[method]["seconds"] > _TOO_SLOW * best[order[0]]["seconds"]:
            continue
        pages = {"THP_MEM_ALLOC_ENABLE": str(int(HUGE in method or method in (FIT, TENSOR)))}
        run = measure if toy else partial(measuring.in_new_process, measure, **pages)
        result = run(case, method)
        print(f"{title}, {method}: {result['seconds']:.1f} s", file=sys.stderr)
        best[method] = min(result, best.get(method, result), key=lambda r: r["seconds"])
    first = best[order[0]]
    for method, result in best.items():
        time, flops, added = (result[k] / (first[k] or 1) for k in ("seconds", "flops", "added"))
        table_row(
            title if result is first else "",
            method,
            f"{result['seconds']:.0f} s" if result is first else f"{time:.2f}×",
            f"{flops:.2f}×",
            f"{format_bytes(result['added'])}, {added:.2f}×",
        )
    return best


def headline_targets(results: dict[str, Result]) -> Targets:
    plain, ours, fits = results[PLAIN], results[OURS], results[FITS]
    yield "at most 1.5× the FLOPs", ours["flops"] <= 1.5 * plain["flops"]
    yield "at most the time of plain PyTorch", ours["seconds"] <= plain["seconds"]
    yield "at most 1.5 GiB added", ours["added"] <= 1.5 * GiB
    yield "under 1.3× the FLOPs in half the memory", results[HALF]["flops"] < 1.3 * plain["flops"]
    huge = results[OURS + HUGE]["seconds"]
    ratio = huge / min(results[PLAIN + HUGE]["seconds"], results[LAST]["seconds"])
    yield f"with huge pages, at most 1.3× plain PyTorch at its best ({ratio:.2f}×)", ratio <= 1.3
    ratio = huge / results["lightstream, tile 2560"]["seconds"]
    yield f"with huge pages, at most half of lightstream ({ratio:.2f}×)", ratio <= 0.5
    share = fits["deciding"] / fits["seconds"]
    yield f"deciding that all fits adds at most 3% ({share:.1%})", share <= 0.03


def networks(options: Options) -> Targets:
    """Nine networks on random tensors."""
    table_head("case", "method", "time", "FLOPs", "resident memory added")
    for name, case in options.cases(CASES, TOYS).items():
        order = [*case.methods, *(_REPEATED * 2 if name == HEADLINE else [])]
        results = compare(name, measure_network, name, order, options.toy)
        if name == HEADLINE:
            yield from headline_targets(results)


def fit(options: Options) -> Targets:
    """A step of `fit` with the default model and augmentation, from a JPEG slide."""
    side, rounds = (256, 1) if options.toy else (3072, 3)
    slides.write_table(options.slide, options.folder, side, 1)
    (config := options.folder / "run.yaml").write_text(
        "task: classification\ndata: {table: slides.csv, background: keep}\n"
        "model: {pretrained: false, batchnorm: frozen}\n"
        "memory: {device: 1GiB, host: 512MiB, scratch: false}\n"
    )
    table_head("case", "method", "time", "FLOPs", "resident memory added")
    title = f"ResNet-18, attention, {side}² slide"
    results = compare(title, measure_fit, str(config), [TENSOR, FIT] * rounds, options.toy)
    yield "fit within 10% of a tensor", results[FIT]["seconds"] <= 1.1 * results[TENSOR]["seconds"]


def main(arguments: list[str]) -> int:
    return measuring.run_parts(arguments, __doc__, networks, fit)
