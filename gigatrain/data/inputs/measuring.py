"""Measures the training images, to choose how all images are read."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gigatrain.config.conditions import DataSummary
from gigatrain.config.schema import Data, Standardised
from gigatrain.data import resolution
from gigatrain.data.expected import Channel, Expected, is_coloured, mostly_coloured
from gigatrain.data.inputs.contents import are_stained, labelled_window
from gigatrain.data.preprocessing import Preprocessing
from gigatrain.data.resolution import Spacing, wanted_spacing
from gigatrain.data.unlabelled import stated_resolution
from gigatrain.errors import Error
from gigatrain.images.intensity import Intensity, default_intensity
from gigatrain.images.levels.pyramid import Pyramid
from gigatrain.images.masks.background import choose_detector
from gigatrain.images.masks.options import MaskOptions


def _rank(pyramid: Pyramid) -> int:
    return len(pyramid.levels[0].shape) - 1


def _usual(pyramids: Sequence[Pyramid]) -> tuple[list[Pyramid], list[Pyramid]]:
    """The images of the commonest kind and number of axes, and all those with so many axes."""
    kind, rank = statistics.mode((p.kind, _rank(p)) for p in pyramids)
    of_rank = [p for p in pyramids if _rank(p) == rank]
    return [p for p in of_rank if p.kind == kind], of_rank


def _channels(pyramids: Sequence[Pyramid]) -> int:
    counts = [p.levels[0].shape[0] for p in pyramids]
    return statistics.mode([count for count in counts if count > 1] or counts)


def _hounsfield(pyramids: Sequence[Pyramid], channels: int) -> list[tuple[bool | None, ...]]:
    """For each channel, whether each of the images has Hounsfield units in it."""
    complete = [p for p in pyramids if p.levels[0].shape[0] == channels]
    bar = tqdm(complete, "Reading values", leave=False, disable=None, delay=2)
    return list(zip(*(p.hounsfield for p in bar), strict=True))


def summarize(
    data: Data, pyramids: Sequence[Pyramid], masks: Mapping[Pyramid, Sequence[Path]]
) -> DataSummary:
    alike, of_rank = _usual(pyramids)
    kind = alike[0].kind
    if kind == "volume" and all(map(statistics.mode, _hounsfield(of_rank, _channels(alike)))):
        kind = "ct"
    spacing, sizes = _spacing(data, of_rank, bool(masks))[0], []
    for pyramid in of_rank:
        with suppress(Error):  # it is reported with its row, when the image is opened
            sizes.append(pyramid.grid(spacing)[0])
    return DataSummary(
        kind,
        _rank(alike[0]),
        size=tuple(map(statistics.median_high, zip(*sizes, strict=True))) or None,
        spacing=(None if data.scale else spacing) or resolution.median_spacing(of_rank),
        is_stained=kind == "picture" and bool(data.augment) and are_stained(alike),
    )


def _spacing(
    data: Data, pyramids: Sequence[Pyramid], has_masks: bool
) -> tuple[Spacing | None, bool]:
    """The spacing or the scale to read at, and whether the config leaves that to the images."""
    approximate = not (data.mpp or data.spacing or resolution.are_unscaled_xrays(pyramids))
    if approximate and not data.scale:
        return resolution.settled_spacing(pyramids, thin_slices=has_masks), True
    return wanted_spacing(data, _rank(pyramids[0])), approximate


def measure(
    data: Data,
    pyramids: Sequence[Pyramid],
    masks: Mapping[Pyramid, Sequence[Path]],
    summary: DataSummary,
    by_names: bool,
) -> Preprocessing:
    """The preprocessing that suits most of the images. `by_names` is as in `MaskOptions`."""
    rank, (alike, of_rank) = summary.rank, _usual(pyramids)
    spacing, approximate = _spacing(data, of_rank, bool(masks))
    if data.scale:
        if approximate:
            resolution.check_scalable(of_rank, data.scale)
        spacing = None
    channels = _channels(alike)
    options = MaskOptions.new(data.mask_axes, data.annotation_origin, by_names)
    # All folds share one window, and each mask is held out by some fold, so none may choose it.
    choosing = masks if rank == 3 and not data.folds else {}
    intensity = _intensity(data, of_rank, channels, choosing, options)
    usual_channels = statistics.mode(p.levels[0].shape[0] for p in alike)
    usual = [p for p in alike if p.levels[0].shape[0] == usual_channels]
    coloured = mostly_coloured(usual)
    others = (p for p in of_rank if p.levels[0].shape[0] != usual_channels)
    mixed = data.intensity != "auto" and any(is_coloured(p) != coloured for p in others)
    expected = Expected(
        _expected_channels(data, of_rank, intensity, channels),
        None if mixed else coloured,
        resolution.overridden_claims(of_rank),
    )
    return Preprocessing(
        kind=summary.kind,
        rank=rank,
        channels=channels,
        usual_channels=usual_channels,
        approximate=approximate,
        scale=data.scale,
        spacing=spacing,
        usual_spacing=spacing or resolution.median_spacing(of_rank),
        stated_spacing=stated_resolution(data),
        orientation=data.orientation or "auto",
        alpha=data.alpha,
        dtype=statistics.mode(p.levels[0].dtype.name for p in alike),
        intensity=intensity,
        ct_channels=tuple(
            c for c, found in enumerate(_hounsfield(of_rank, channels)) if any(found)
        ),
        channel_files=data.image if isinstance(data.image, tuple) and data.image[1:] else (),
        background=choose_detector(data.background, alike),
        own_masks=bool(data.foreground),
        masks=options,
        side=data.side,
        without_markers=data.markers == "remove",
        markers_version=2 if data.markers == "remove" else 1,
        expected=expected,
    )


def _given_rules(data: Data, channels: int) -> list[Any]:
    """The rule in `data.intensity` for each channel."""
    rules: Any = data.intensity
    if not isinstance(rules, tuple) or isinstance(rules[0], float):
        rules = [rules]
    if len(rules) not in (1, channels):
        raise Error(
            f"data.intensity has {len(rules)} rules, and the images have {channels} channels. "
            "Give one rule, or one for each channel."
        )
    return list(itertools.islice(itertools.cycle(rules), channels))


def _intensity(
    data: Data,
    pyramids: Sequence[Pyramid],
    channels: int,
    masks: Mapping[Pyramid, Sequence[Path]],
    options: MaskOptions,
) -> Intensity | tuple[Intensity, ...]:
    def rule_of(channel: int, given: Any) -> Intensity:
        if isinstance(given, Standardised):
            return Intensity("window", given.window, (given.mean, given.std))
        if isinstance(given, tuple):
            return Intensity("window", given)
        if given not in ("auto", "ct"):
            return Intensity(given)
        usual = statistics.mode(default_intensity(p, channel % len(p.files)) for p in pyramids)
        if usual.kind != "window" and given == "auto":
            return usual
        scans = [
            (p, mask) for p in pyramids for mask in masks.get(p, ()) if len(p.files) == channels
        ]
        if given == "auto":
            scans = [(p, mask) for p, mask in scans if p.hounsfield[channel] is not False]
        return labelled_window(scans, channel, data.labels or {}, options) or usual

    rules = tuple(itertools.starmap(rule_of, enumerate(_given_rules(data, channels))))
    return rules[0] if len(set(rules)) == 1 and not pyramids[0].parts else rules


def _expected_channels(
    data: Data,
    pyramids: Sequence[Pyramid],
    intensity: Intensity | tuple[Intensity, ...],
    channels: int,
) -> tuple[Channel, ...]:
    rules = intensity if isinstance(intensity, tuple) else (intensity,) * channels
    return tuple(
        Channel.of([p for p in pyramids if c < len(p.files)], c, rules[c], given != "auto")
        for c, given in enumerate(_given_rules(data, channels))
    )
