"""A case: the images, labels, patient and split of one row of a table, or of a bag of rows."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple
from unicodedata import normalize

from gigatrain.config.schema import Data
from gigatrain.images.levels.pyramid import Orientation
from gigatrain.images.masks.boxes import Boxes
from gigatrain.text import as_number, natural

IGNORE = "ignore"  # the label of what is left out of the loss and the metrics
_WHOLE = re.compile(r"([-+]?\d+)[.,]0+")


@dataclass(frozen=True)
class ImageFiles:
    """The files of one image, and of the masks and the target that go with it."""

    paths: tuple[Path, ...]  # its channels; none in a row that only has an unpaired target
    mask: Path | None = None
    target: Path | None = None
    foreground: Path | None = None
    source_spacing: float | tuple[float, ...] | None = None
    orientation: Orientation | None = None
    alpha: str = "opacity"  # as in data.alpha
    source: str = "pixels"  # what `paths` hold; a key of `data.inputs.SOURCES`
    slide: Path | None = None  # that the features are from, for a heatmap
    line: int = field(default=0, compare=False)  # of its row
    name: str = field(default="", compare=False)  # of its case, if the file's name is not that
    class_masks: tuple[tuple[str, Path], ...] = ()  # in place of `mask`: each class that has a file
    boxes: Boxes | None = None  # in place of masks. If they are empty, it has no finding

    @property
    def is_annotated(self) -> bool:
        """Whether the place of any of its findings is known, or that it has none."""
        if self.boxes:
            return bool(self.boxes.boxes or not self.boxes.unplaced)
        return bool(self.mask or self.class_masks)

    def without_annotations(self) -> "ImageFiles":
        return replace(self, mask=None, class_masks=(), boxes=None)

    def masks_of(self, classes: Iterable[str]) -> list[Path | None]:
        """The file of each class, or None where the class is absent."""
        return list(map(dict(self.class_masks).get, classes))

    @property
    def path(self) -> Path | None:
        """The first file, which gives the image its name and its grid."""
        return self.paths[0] if self.paths else None

    def by_role(self) -> list[tuple[str, Path]]:
        """Every file, as an image, a mask, a target or a foreground mask."""
        others = {"mask": self.mask, "target": self.target, "foreground": self.foreground}
        images = [("image", path) for path in self.paths]
        images += [("mask", path) for _, path in self.class_masks]
        return images + [(role, path) for role, path in others.items() if path]


class Identifier(NamedTuple):
    """A key, such as a patient id, that keeps the cases sharing it on one side of a split."""

    kind: Literal["patient", "group", "image"]
    source: str  # where it was found, such as "the column 'patient id'"
    key: str  # equal for all spellings of an id, and for all copies of an image
    shown: str  # for messages; never a DICOM tag
    binding: bool = True  # False if all cases have it, as after anonymisation


@dataclass(frozen=True)
class Case:
    """The unit that gets one loss and one prediction: an image, or a bag of images."""

    line: int
    images: tuple[ImageFiles, ...]
    labels: tuple[str, ...] = ()
    patient: str = ""
    split: str = "train"  # or val or test
    group: tuple[str, ...] = ()  # cases of one group are scored as one
    bag: tuple[str, ...] = ()  # its cells in the columns of data.bag
    covariates: tuple[str, ...] = ()  # as written, also where one marks a missing value
    # `data.clusters` fills in these two. A cluster is the cases that share identifiers.
    identifiers: tuple[Identifier, ...] = field(default=(), compare=False)
    cluster: str = field(default="", compare=False)

    @property
    def parts(self) -> list["Case"]:
        """Each of its images as a case of its own, for code that takes one at a time."""
        if len(self.images) == 1:
            return [self]
        return [replace(self, line=image.line, images=(image,)) for image in self.images]

    @property
    def only_image(self) -> ImageFiles:
        """The files of the case's single image. Raises if there are several."""
        (image,) = self.images
        return image

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files of all its images, without masks and targets."""
        return tuple(path for image in self.images for path in image.paths)

    @property
    def name(self) -> str:
        """The case's paths as text, for messages."""
        return ", ".join(map(str, self.paths))


def parts_of(cases: Iterable[Case]) -> list[Case]:
    return [part for case in cases for part in case.parts]


def canonical_label(label: str) -> str:
    """The label in its standard spelling, so that `1.0` and `1` are one label."""
    whole = _WHOLE.fullmatch(label)
    return whole[1] if whole else label


def as_word(label: str) -> str:
    """A key that is equal for labels that are probably one word, typed in two ways."""
    return " ".join(normalize("NFKC", label).casefold().split()).rstrip(".")


def class_order(data: Data, label: str) -> tuple:
    """A sort key: numbers by size, and names as `data.labels` lists them, or else naturally."""
    listed = [canonical_label(name) for name in (data.labels or {}).values()]
    place = listed.index(label) if label in listed and as_number(label) is None else -1
    return label != IGNORE, place, natural(label)
