"""From a config to cases, images and a network, with every mistake found before any work."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from gigatrain.config.schema import Config, Memory
from gigatrain.data import reading
from gigatrain.data.cases import Case, read_cases, report
from gigatrain.engine.stream import Forecast, Streamed
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.models.build import build
from gigatrain.models.factories import describe_failure
from gigatrain.tasks.classification import Classification


@dataclass
class Setup:
    config: Config
    cases: list[Case]
    images: dict[Path, Image]  # of the cases for training and validation, not yet normalised
    task: Classification
    preprocessing: reading.Preprocessing
    module: nn.Module
    library: str | None

    def of_split(self, split: str) -> list[Case]:
        return [case for case in self.cases if case.split == split]

    def pixels(self, case: Case) -> int:
        return math.prod(self.images[case.image].shape[1:])

    def by_size(self, split: str) -> list[Case]:
        return sorted(self.of_split(split), key=self.pixels)

    def normalized(self, image: Image) -> Image:
        return image.normalized(self.preprocessing.mean, self.preprocessing.std)


def set_up(config: Config, shapes_only: bool = False) -> Setup:
    """With `shapes_only`, no pixel is decoded and no weight fetched."""
    cases = read_cases(config.data, config.train.seed)
    task = Classification.of(cases, config.data.table)
    used = [case for case in cases if case.split != "test"]
    pyramids = reading.open_cases(config.data, used, decode=not shapes_only)
    channels = reading.channel_count(list(pyramids.values()))
    torch.manual_seed(config.train.seed)
    built = build(config.model, channels, len(task.classes), weights=not shapes_only)
    spacing = reading.wanted_spacing(config.data)
    preprocessing = reading.Preprocessing(
        channels=channels,
        spacing=spacing,
        usual_spacing=None if spacing else reading.usual_spacing(list(pyramids.values())),
        mean=built.mean,
        std=built.std,
    )
    images, problems = {}, []
    for case in used:
        try:
            images[case.image] = preprocessing.view(pyramids[case.image])
        except Error as error:
            problems.append((case.line, str(error)))
    report(config.data.table, problems)
    return Setup(config, cases, images, task, preprocessing, built.module, built.library)


def optimizer_bytes(module: nn.Module) -> int:
    """AdamW's two averages."""
    return 2 * sum(p.nbytes for p in module.parameters() if p.requires_grad)


def streamed(module: nn.Module, memory: Memory, training: bool = False) -> Streamed:
    net = Streamed(module, memory.device, memory.host, memory.scratch, memory.tile)
    net._reserved = optimizer_bytes(module) if training else 0
    return net


def autocast_dtype(precision: str, kind: str) -> torch.dtype | None:
    if precision == "auto":
        native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False)
        precision = "bf16" if kind == "cuda" and native else "fp32"
    return {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager:
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


@contextmanager
def blamed_on(name: object) -> Iterator[None]:
    """Name the image in what the model or the engine raises for it."""
    try:
        yield
    except Error as error:
        if str(name) in str(error):
            raise
        raise type(error)(f"{name}: {error}") from error
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, NameError) as error:
        raise Error(
            f"{name}: the model failed with {describe_failure(error).rstrip('.')}. "
            "Check that it takes images of this size and with these channels."
        ) from error


def foresee(setup: Setup, net: Streamed, case: Case) -> Forecast:
    with blamed_on(case.image):
        forecast = net._foresee(setup.normalized(setup.images[case.image]))
    if forecast.untiled.complete:
        setup.task.check_output(forecast.untiled.output_shapes)
    return forecast
