"""How a trained network predicts a case, and what comes of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import PIL.Image
from torch import Tensor

from gigatrain.data.inputs import PreparedImage
from gigatrain.engine import Session
from gigatrain.errors import Error
from gigatrain.images.image import Image
from gigatrain.tasks.records import Record
from gigatrain.text import replacing

Writer = Callable[[Path], None]  # writes one image's files into a folder
Pictures = list[tuple[str, PIL.Image.Image]]  # with their captions


@dataclass(frozen=True)
class Prediction:
    """The result for one case. Each task fills in its own attributes.

    Attributes:
        prediction: the class, the grade, or the labels that are present, joined by ";".
        probabilities: the probability of each class.
        values: the predicted numbers by column, or in segmentation the pixels of each class.
        image: a lazy `Image` at the model's resolution. It holds class numbers, a layer for each
            class, or the translation.
        millilitres: the size of each class and region in a volume.
        dense: if a pooled model has a dense head, its prediction for each image.
    """

    prediction: str = ""
    probabilities: dict[str, float] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    image: Image | None = None
    millilitres: dict[str, float] = field(default_factory=dict)
    dense: Sequence["Prediction"] = ()


def table_cells(result: Prediction, exact: bool = False) -> dict[str, Any]:
    """A prediction as cells of predictions.csv. Rounding makes ties, so `exact` keeps numbers."""
    cells = {f"prob_{k}": v if exact else f"{v:.8g}" for k, v in result.probabilities.items()}
    kind = "value" if result.image is None else "pixels"
    cells |= {f"{kind}_{k}": v if exact else f"{v:.12g}" for k, v in result.values.items()}
    cells |= {f"ml_{k}": v if exact else f"{v:.8g}" for k, v in result.millilitres.items()}
    return {"prediction": result.prediction} | cells


@dataclass(frozen=True)
class Inference:
    """The options for predicting and scoring a mask. The commands have a flag for each."""

    probabilities: bool = False  # whether they are kept, and written with the other files
    mirror: tuple[int, ...] = ()  # the axes, all of whose mirror images are averaged
    windows: tuple[int, ...] = ()  # the size of sliding windows, in place of the whole image
    min_size: float = 0  # of a component: in mL, or in mm² for 2D images
    largest: bool = False  # whether only the largest component of each class is kept
    tolerance: float = 1  # of the surface Dice, in mm


@dataclass(frozen=True)
class Result:
    prediction: Prediction
    record: Record | None = None  # what groups and ensembles average, if it is a few numbers
    writers: Sequence[Writer | None] = ()  # for each image; none unless files were asked for
    pictures: Callable[[int], Pictures] | None = None  # for a report, with sides of that length
    probabilities: Image | None = None  # of a segmentation, on the model's grid, if asked for


class Predictor(Protocol):
    """The interface for predicting cases. Each task makes one for a trained network."""

    has_values: ClassVar[bool]  # whether predictions.csv is of use without the files

    def predict(
        self,
        images: Sequence[PreparedImage],
        covariates: Sequence[str],
        session: Session,
        options: Inference,
        files: bool,
    ) -> Result:
        """Predict one case. With `files`, the result has writers, which can take more work."""


def check_finite(output: Tensor) -> None:
    if not output.isfinite().all():
        raise Error("The model's output is not finite. Look for NaN values in the image.")


def save_preview(folder: Path, picture: PIL.Image.Image) -> None:
    with replacing(folder / "preview.png") as partial:
        picture.save(partial)
