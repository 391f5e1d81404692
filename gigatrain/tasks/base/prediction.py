"""How a trained task predicts an image, and writes the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import PIL.Image
from torch import Tensor, nn

from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.samples import ScaledImage
from gigatrain.errors import Error
from gigatrain.features.places import Places
from gigatrain.images.image import Image
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.text import replacing

Stream = Callable[[nn.Module], Callable[..., Any]]  # wraps a module, which then takes images
Writer = Callable[[Path], None]  # writes the results and a preview into a folder
T = TypeVar("T")

PREVIEW = "preview.png"


@dataclass(frozen=True)
class Prediction:
    """The result for one image. Each task fills in its own part."""

    prediction: str = ""  # the class; the findings, joined by ";"; or the grade
    probabilities: dict[str, float] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)  # by column; or pixels by class
    image: Image | None = None  # class numbers, or the translation, at the model's resolution
    millilitres: dict[str, float] = field(default_factory=dict)  # of a volume's classes and regions
    # What an ensemble or a group averages, where a result is a few numbers.
    _record: np.ndarray | None = field(default=None, repr=False, compare=False)


def table_cells(result: Prediction, exact: bool = False) -> dict[str, Any]:
    """A prediction as cells of predictions.csv. Rounding makes ties, so `exact` keeps numbers."""
    cells = {f"prob_{k}": v if exact else f"{v:.8g}" for k, v in result.probabilities.items()}
    kind = "value" if result.image is None else "pixels"
    cells |= {f"{kind}_{k}": v if exact else f"{v:.12g}" for k, v in result.values.items()}
    cells |= {f"ml_{k}": v if exact else f"{v:.8g}" for k, v in result.millilitres.items()}
    return {"prediction": result.prediction} | cells


@dataclass(frozen=True)
class Inference:
    """How a mask is predicted and scored. The commands have a flag for each."""

    probabilities: bool = False  # whether they are written too
    mirror: tuple[int, ...] = ()  # the axes, all of whose mirror images are averaged
    windows: tuple[int, ...] = ()  # the size of sliding windows, in place of the whole image
    min_size: float = 0  # of a component: in mL, or in mm² for 2D images
    largest: bool = False  # whether only the largest component of each class is kept
    tolerance: float = 1  # of the surface Dice, in mm


@dataclass
class OpenedImage:
    """An image to predict, read as the model's training images were."""

    name: str
    pyramid: Pyramid
    scaled: ScaledImage
    preprocessing: Preprocessing
    slide: "tuple[OpenedImage, Places] | None" = None  # of a feature file, with its patches' places

    @property
    def normalized(self) -> Image:
        """The network's input."""
        return self.scaled.normalized(self.preprocessing.mean, self.preprocessing.std)

    def restored(self, image: Image, labels: bool) -> Image:
        """A result of the network on the file's own grid, with the file's order of axes."""
        return self.pyramid.restore(image, self.preprocessing.spacing, labels)


class Predictor(Generic[T]):
    """Each task names a subclass of this."""

    has_values: ClassVar[bool] = True  # whether predictions.csv is of use without the files
    takes_options: ClassVar[bool] = False
    has_pictures: ClassVar[bool] = False  # for the report
    optional_files: ClassVar[frozenset[str]] = frozenset()  # a complete result may lack these

    def __init__(self, task: T) -> None:
        self.task, self.options = task, Inference()

    def file_names(self, rank: int) -> list[str]:
        """The files that the writer makes for an image with `rank` axes, besides the preview."""
        raise NotImplementedError

    def predict(
        self, module: nn.Module, stream: Stream, opened: OpenedImage, files: bool
    ) -> tuple[Prediction, Writer]:
        """The writer may be called only if `files` is set, which can take more work."""
        raise NotImplementedError

    def predict_case(
        self,
        module: nn.Module,
        stream: Stream,
        images: Sequence[OpenedImage],
        covariates: Mapping[str, str],
        files: bool,
    ) -> tuple[Prediction, Sequence[Writer]]:
        """With a writer for each image. A task with bags has this in place of `predict`."""
        (opened,) = images
        result, write = self.predict(module, stream, opened, files)
        return result, [write]

    def pictures(
        self,
        module: nn.Module,
        stream: Stream,
        images: Sequence[OpenedImage],
        covariates: Mapping[str, str],
        side: int,
    ) -> list[tuple[str, PIL.Image.Image]]:
        """For the report: what the model makes of a case, with captions."""
        raise NotImplementedError


def check_finite(output: Tensor) -> None:
    if not output.isfinite().all():
        raise Error("The model's output is not finite. Look for NaN values in the image.")


def save_preview(folder: Path, picture: PIL.Image.Image) -> None:
    with replacing(folder / PREVIEW) as partial:
        picture.save(partial)
