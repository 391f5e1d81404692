"""Chooses the one resolution at which a study reads its images, and checks images for it."""

import logging
import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from gigatrain.config.schema import Data
from gigatrain.errors import Error
from gigatrain.images.levels.pyramid import Approximate, Pyramid, Scale

log = logging.getLogger("gigatrain.images")

Spacing = tuple[float, ...]  # in mm, for each axis

_OTHER_SCALE = 1.25  # resolutions further apart than this are not the same magnification
_ENLARGED = 1.9  # from here on an image lacks detail, as a 20× slide does for a 40× model
_MOST_ENLARGED = 16  # for an X-ray or a volume, to reach the spacing of a config
_THICK = 3  # times the spacing within a slice
_FINEST, _COARSEST = 32, 3  # the factors by which an image may differ from the median


def wanted_spacing(data: Data, rank: int) -> Spacing | None:
    """The spacing or the scale that the config gives, if any."""
    if data.scale:
        return Scale.of(data.scale, rank)
    spacing = data.mpp / 1000 if data.mpp else data.spacing
    if isinstance(spacing, tuple) and len(spacing) != rank:
        raise Error(f"data.spacing: give one number, or one for each of the {rank} axes.")
    if isinstance(spacing, float):
        return (spacing,) * rank
    return spacing if isinstance(spacing, tuple) else None


def median_spacing(pyramids: Sequence[Pyramid]) -> Spacing | None:
    """The median along each axis. Of two middle values it takes the coarser, which both have.

    It takes the finer if the voxels would otherwise be larger than any image's. That happens with
    as many axial as sagittal scans, which would get thick slices along two axes.
    """
    if not (stated := _stated(pyramids)):
        return None
    axes = list(zip(*stated, strict=True))
    coarser = tuple(map(statistics.median_high, axes))
    if math.prod(coarser) > max(map(math.prod, stated)):
        return tuple(map(statistics.median_low, axes))
    return coarser


def are_unscaled_xrays(pyramids: Sequence[Pyramid]) -> bool:
    """Whether these are X-rays of which half or more state no spacing. All are read as stored.

    Detectors differ in pitch, so spacings that disagree are no sign of another magnification.
    """
    is_xray = statistics.mode(pyramid.kind for pyramid in pyramids) == "xray"
    return is_xray and 2 * len(_stated(pyramids)) <= len(pyramids)


def settled_spacing(pyramids: Sequence[Pyramid], thin_slices: bool = False) -> Approximate | None:
    """The median spacing, or None if resolution does not matter for these images.

    It does not matter if most of them state none, and the others agree with each other. With
    `thin_slices`, the spacing between thick slices is that of the thinner ones.
    """
    stated, median = _stated(pyramids), median_spacing(pyramids)
    if median is None:
        return None
    if 2 * len(stated) < len(pyramids) and all(is_near(own, median) for own in stated):
        return None
    if thin_slices and len(median) == 3:
        median = _with_thin_slices(median, stated)
    return Approximate(float(f"{length:.6g}") for length in median)


def _with_thin_slices(median: Spacing, stated: Sequence[Spacing]) -> Spacing:
    """`median`, with the 10th percentile along an axis of thick slices, as in nnU-Net.

    Otherwise the thinner scans, which show small structures best, would lose most of their slices.
    """
    axis = median.index(max(median))
    in_plane = sorted(median)[1]
    if median[axis] <= _THICK * in_plane:
        return median
    thin = float(np.percentile([spacing[axis] for spacing in stated], 10, method="nearest"))
    return (*median[:axis], max(thin, in_plane), *median[axis + 1 :])


def check_scalable(pyramids: Sequence[Pyramid], scale: float) -> None:
    """Raise if the images have a resolution, since `data.scale` would not bring them to one."""
    if spacing := settled_spacing(pyramids):
        first = next(pyramid for pyramid in pyramids if pyramid.spacing)
        lengths = [float(f"{length / scale:.4g}") for length in spacing]
        value = f"{lengths[-1] * 1000:.4g}" if _key(first) == "mpp" else lengths
        raise Error(
            f"data.scale is for images that state no resolution, and {first.levels[0]._name} has "
            f"{_shown(first, _stated([first])[0])} per pixel. Replace it with data.{_key(first)}: "
            f"{value}. To shrink every image alike, whatever its resolution, add data.spacing: "
            "stored."
        )


def overridden_claims(pyramids: Sequence[Pyramid]) -> tuple[Spacing, ...]:
    """The spacings that files claim and that the user corrected, unless others were believed."""
    wrong, believed = set[Spacing](), set[Spacing]()
    for pyramid in pyramids:
        if claim := pyramid.claimed:
            is_right = is_near(claim, pyramid.override or claim)
            (believed if is_right else wrong).add(tuple(float(f"{n:.3g}") for n in claim))
    return tuple(sorted(own for own in wrong if not any(is_near(own, b) for b in believed)))


def doubts(pyramid: Pyramid, overridden: Sequence[Spacing]) -> Iterator[str]:
    """Sentences on why the spacing that a file states cannot be used."""
    name, key = pyramid.levels[0]._name, _key(pyramid)
    advice = f"State it with --source-{key}, or in a config with data.source_{key}."
    if not pyramid.spacing:
        yield (
            f"{name} states no plausible resolution, and all images are read at one. {advice} To "
            "train on every image as it is stored, set data.spacing: stored."
        )
    elif any(is_near(pyramid.spacing, claim) for claim in overridden):
        yield (
            f"{name} claims {_shown(pyramid, pyramid.spacing)} per pixel, which was wrong in the "
            f"training files, so its true resolution is unknown. {advice}"
        )


def other_scale(pyramid: Pyramid, usual: Spacing) -> Iterator[str]:
    """A sentence if an image that is read as stored is far from the `usual` spacing."""
    own = pyramid.view(None).spacing
    if own and max(own[-1] / usual[-1], usual[-1] / own[-1]) > _OTHER_SCALE:
        yield (
            f"{pyramid.levels[0]._name} has {_shown(pyramid, own)} per pixel, and most training "
            f"images have {_shown(pyramid, usual)}. Train with data.{_key(pyramid)} to read every "
            "image at one scale, or with data.spacing: stored to read each as it is."
        )


def check_factor(pyramid: Pyramid, spacing: Spacing) -> None:
    """Raise if an image is so far from `spacing` that its kind or its claim must be wrong."""
    key, steps = _key(pyramid), pyramid.grid(spacing)[1]
    if isinstance(spacing, Approximate):
        too_far = min(steps) > _FINEST or _enlargement(pyramid, spacing) > _COARSEST
    else:
        too_far = key != "mpp" and _enlargement(pyramid, spacing) > _MOST_ENLARGED
    if too_far:
        raise Error(
            f"{_resampling(pyramid, spacing)}, which is too far from that. Leave it out, correct "
            f"its resolution with source_{key}, or train at another with data.{key}. To train on "
            "every image as it is stored, set data.spacing: stored."
        )


def warn_if_enlarged(pyramid: Pyramid, spacing: Spacing) -> None:
    if (times := _enlargement(pyramid, spacing)) > _ENLARGED:
        fact = _resampling(pyramid, spacing)
        log.warning("%s. It is enlarged %.3g times, so it lacks the finest detail.", fact, times)


def _enlargement(pyramid: Pyramid, spacing: Spacing) -> float:
    """The factor of the axis that is enlarged least, since thick slices are common."""
    return 1 / max(pyramid.grid(spacing)[1])


def _resampling(pyramid: Pyramid, spacing: Spacing) -> str:
    (own,) = _stated([pyramid])
    name = pyramid.levels[0]._name
    return f"{name} has {_shown(pyramid, own)} per pixel, and is read at {_shown(pyramid, spacing)}"


def is_near(first: Spacing, second: Spacing) -> bool:
    return len(first) == len(second) and np.allclose(first, second, Approximate.TOLERANCE, 0)


def _key(pyramid: Pyramid) -> str:
    """The name under which users give the resolution of such an image."""
    return "mpp" if pyramid.kind in ("slide", "picture") else "spacing"


def _shown(pyramid: Pyramid, spacing: Spacing) -> str:
    unit = "µm" if _key(pyramid) == "mpp" else "mm"
    lengths = format_spacing(spacing, unit).split("×")
    return f"{'×'.join(lengths) if len(set(lengths)) > 1 else lengths[0]} {unit}"


def _stated(pyramids: Sequence[Pyramid]) -> list[Spacing]:
    """The spacings of those that have one, with the axes as a network sees them."""
    return [spacing for pyramid in pyramids if (spacing := pyramid.view(None).spacing)]


def format_spacing(spacing: Spacing, unit: str) -> str:
    """A spacing in mm, as text in the `unit` "mm" or "µm"."""
    return "×".join(f"{size * (1000 if unit == 'µm' else 1):.3g}" for size in spacing)
