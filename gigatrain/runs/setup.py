"""From a config to cases, images and a network, with every mistake found before any work."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

from gigatrain.config.schema import Config, Memory
from gigatrain.data import reading
from gigatrain.data.cases import Case, read_cases
from gigatrain.engine.devices import is_out_of_memory
from gigatrain.engine.stream import Forecast, Streamed
from gigatrain.errors import Error
from gigatrain.images.background import choose_detector
from gigatrain.images.image import Image
from gigatrain.images.pyramid import Pyramid
from gigatrain.models.build import build
from gigatrain.models.factories import describe_failure
from gigatrain.tasks.classification import Classification


@dataclass
class Setup:
    config: Config
    cases: list[Case]
    pyramids: dict[Case, Pyramid]  # of the cases for training and validation
    task: Classification
    preprocessing: reading.Preprocessing
    module: nn.Module
    library: str | None
    _images: dict[Case, Image] = field(default_factory=dict)

    def of_split(self, split: str) -> list[Case]:
        return [case for case in self.cases if case.split == split]

    def pixels(self, case: Case) -> int:
        return math.prod(self.preprocessing.view(self.pyramids[case]).shape[1:])

    def work(self, case: Case) -> float:
        """The pixels that are computed."""
        return self.pixels(case) * self.image(case)._foreground_share

    def by_size(self, split: str) -> list[Case]:
        return sorted(self.of_split(split), key=self.pixels)

    def image(self, case: Case) -> Image:
        """As the model sees it, but not yet normalised. Its background is found only once."""
        if case not in self._images:
            self._images[case] = self.preprocessing.masked(self.pyramids[case], case.foreground)
        return self._images[case]

    def normalized(self, image: Image) -> Image:
        return image.normalized(self.preprocessing.mean, self.preprocessing.std)


def set_up(config: Config, quick: bool = False) -> Setup:
    """If `quick`, the images are not tested and no weights are fetched."""
    data = config.data
    cases = read_cases(data, config.train.seed)
    task = Classification.of(cases, data.table)
    used = [case for case in cases if case.split != "test"]
    opened = reading.open_cases(data, used, decode=not quick)
    pyramids, spacing = list(opened.values()), reading.wanted_spacing(data)
    channels = reading.channel_count(pyramids)
    detector = choose_detector("skip" if data.foreground else data.background, pyramids)
    torch.manual_seed(config.train.seed)
    built = build(
        config.model, channels, len(task.classes), detector and detector.constant, not quick
    )
    preprocessing = reading.Preprocessing(
        channels=channels,
        spacing=spacing,
        usual_spacing=None if spacing else reading.usual_spacing(pyramids),
        mean=built.mean,
        std=built.std,
        background=detector,
        own_masks=bool(data.foreground),
    )
    setup = Setup(config, cases, opened, task, preprocessing, built.module, built.library)
    reading.for_each(data.table, used, "Finding tissue", setup.pixels if quick else setup.image)
    return setup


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
        if is_out_of_memory(error):
            raise Error(
                f"{name}: out of memory. Stop what else runs, or lower the budgets."
            ) from error
        raise Error(
            f"{name}: the model failed with {describe_failure(error).rstrip('.')}. "
            "Check that it takes images of this size and with these channels."
        ) from error


def foresee(setup: Setup, net: Streamed, case: Case) -> Forecast:
    with blamed_on(case.image):
        forecast = net._foresee(setup.normalized(setup.image(case)))
    if forecast.untiled.complete:
        setup.task.check_output(forecast.untiled.output_shapes)
    return forecast
