"""Synthetic slides whose label shows only at full resolution.

Every slide has the same kind of tissue and nuclei. In a 'textured' slide, the nuclei of one patch
have a fine pattern of two-pixel checks, which leaves their mean colour as it was. For the
other tasks, the grade is how crowded the nuclei are, the mask has tissue and nuclei, and the
target is the slide in other colours.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import tifffile

from gigatrain.text import replacing, write_csv

MPP = 0.5
_GLASS, _TISSUE, _NUCLEUS = np.array([(243, 243, 243), (228, 168, 200), (112, 76, 156)], np.float32)
_CONTRAST = 45  # of the checks, in grey levels
_NUCLEI = 1 / 900  # per pixel of tissue
_SIDES = 640, 900  # the least and the greatest side of a slide, in pixels
_SMALL_SIDES = 400, 480  # for classification, which is the demo that most people wait for


def _smooth(generator: np.random.Generator, shape: tuple[int, int], cells: int) -> np.ndarray:
    coarse = PIL.Image.fromarray(generator.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize(shape[::-1], PIL.Image.Resampling.BICUBIC))


def draw_slide(
    generator: np.random.Generator,
    textured: bool,
    crowding: float = 1,
    sides: tuple[int, int] = _SIDES,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a picture and its mask. Its height and width are drawn from the range `sides`."""
    height, width = map(int, generator.integers(*sides, 2))
    y, x = np.mgrid[:height, :width]
    radius = np.hypot(y / height - 0.5, x / width - 0.5)
    tissue = radius + 0.04 * _smooth(generator, (height, width), 6) < 0.42
    stain = (
        _TISSUE + generator.normal(0, 4, 3) + 7 * _smooth(generator, (height, width), 40)[..., None]
    )
    picture = np.where(tissue[..., None], stain, _GLASS)

    centres = np.argwhere(tissue)[
        generator.integers(tissue.sum(), size=int(tissue.sum() * _NUCLEI * crowding))
    ]
    nuclei, patch = np.zeros((2, height, width), bool)
    focus = centres[np.argmin(radius[tuple(centres[:5].T)])]
    for centre in centres:
        box = tuple(slice(max(at - 12, 0), at + 13) for at in centre)
        a, b = generator.uniform(6, 11, 2)
        inside = ((y[box] - centre[0]) / a) ** 2 + ((x[box] - centre[1]) / b) ** 2 < 1
        nuclei[box] |= inside
        patch[box] |= inside & (np.hypot(*(centre - focus)) < 150)
    picture[nuclei] = _NUCLEUS
    if textured:
        # Only whole 4×4 periods, so that every coarser level is as it would be without them.
        h, w = height // 4, width // 4
        whole = patch[: 4 * h, : 4 * w].reshape(h, 4, w, 4).all((1, 3)).repeat(4, 0).repeat(4, 1)
        checks = _CONTRAST * ((y // 2 + x // 2) % 2 * 2 - 1)[: 4 * h, : 4 * w]
        picture[: 4 * h, : 4 * w] += (whole * checks)[..., None]
    picture = (picture + generator.normal(0, 2, (height, width, 1))).round().clip(0, 255)
    return picture.astype(np.uint8), np.where(nuclei, 2, tissue).astype(np.uint8)


def recoloured(picture: np.ndarray) -> np.ndarray:
    """The picture in browns, not pink and purple, by mixing optical densities. White is kept."""
    mixing = np.array([(0.5, 0.1, 0.0), (0.3, 0.5, 0.1), (0.1, 0.9, 0.3)])
    return (
        (256 * np.exp(np.log((picture + 1.0) / 256) @ mixing.T) - 1)
        .round()
        .clip(0)
        .astype(np.uint8)
    )


def write_pyramid(path: Path, picture: np.ndarray) -> None:
    with replacing(path) as partial, tifffile.TiffWriter(partial) as writer:
        for factor in (1, 2, 4, 8):
            h, w = picture.shape[0] // factor, picture.shape[1] // factor
            level = PIL.Image.fromarray(picture[: h * factor, : w * factor]).reduce(factor)
            writer.write(
                np.asarray(level),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 90},
                resolution=(1e4 / MPP / factor,) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(factor > 1),
                metadata=None,
            )


def slide_name(task: str, number: int) -> str:
    return f"{task}/synthetic_{number:03}.tiff"


class Slide(NamedTuple):
    """One synthetic slide. `kind` decides its label."""

    folder: Path
    name: str
    seed: int
    kind: int

    def write(
        self, textured: bool = False, crowding: float = 1, sides: tuple[int, int] = _SIDES
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw the slide, and write it unless it exists. Returns its picture and its mask."""
        picture, mask = draw_slide(np.random.default_rng(self.seed), textured, crowding, sides)
        if not (self.folder / self.name).exists():
            write_pyramid(self.folder / self.name, picture)
        return picture, mask


Cells = dict[str, object]


def with_class(slide: Slide) -> Cells:
    textured = slide.kind % 2 == 1
    slide.write(textured, sides=_SMALL_SIDES)
    return {"label": "textured" if textured else "plain"}


def with_grade(slide: Slide) -> Cells:
    grade = slide.kind % 4
    slide.write(crowding=0.5 + grade)
    return {"grade": grade}


def with_mask(slide: Slide) -> Cells:
    mask, name = slide.write()[1], slide.name.replace(".tiff", "_mask.png")
    if not (slide.folder / name).exists():
        with replacing(slide.folder / name) as partial:
            PIL.Image.fromarray(mask).save(partial)
    return {"mask": name}


def with_target(slide: Slide) -> Cells:
    picture, name = slide.write()[0], slide.name.replace(".tiff", "_target.tiff")
    if not (slide.folder / name).exists():
        write_pyramid(slide.folder / name, recoloured(picture))
    return {"target": name}


def write_slides(
    folder: Path, name: str, count: int, write: Callable[[Slide], Cells] = with_class
) -> None:
    """Write `count` slides, two for each patient, two more for testing, and the table `name`.csv.

    `write` makes a slide's files and returns its cells. Files that exist already are kept.
    """
    rows = []
    for number in range(count + 2):
        training = number < count
        slide = Slide(folder, slide_name(name, number), number, number // 2 if training else number)
        rest = {"patient": f"P{number // 2:03}", "split": "train" if training else "test"}
        rows.append({"image": slide.name, **write(slide), **rest})
    write_csv(folder / f"{name}.csv", rows)
