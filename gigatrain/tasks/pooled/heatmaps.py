"""Heatmaps of a pooled network: from its own maps, or else from windows that are scored alone."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gigatrain.data.inputs import PreparedImage
from gigatrain.images.image import Cropped, Image
from gigatrain.images.preview import Scale
from gigatrain.models.aggregator import Aggregated
from gigatrain.models.classifier import Classifier, Maps
from gigatrain.tasks.pooled.heatmap_files import Heatmap, Layer
from gigatrain.tasks.pooled.records import PooledRecord

if TYPE_CHECKING:
    from gigatrain.tasks.pooled.task import Pooled

# Each by the number of axes.
_CELLS = {2: 1024, 3: 96}  # along a heatmap
_WINDOWS = {2: 24, 3: 6}  # along the longest axis, where windows are scored one by one
_SMALLEST_WINDOW = {2: 256, 3: 64}  # pixels a side
_MOST_VALUES = 2**23  # in an image's maps; with many heads and classes, the cells get larger
_ORDINARY = 1.5  # times the average size of a contribution; smaller ones are left clear


def cells_of(network: Classifier, image: PreparedImage) -> int:
    """The most cells along a side of an image's maps. Each feature vector keeps a cell."""
    if not image.input.has_pixels:
        return sys.maxsize
    rank = image.preprocessing.rank
    return min(_CELLS[rank], int((_MOST_VALUES / network.map_channels) ** (1 / rank) + 1e-6))


def from_maps(
    task: "Pooled",
    network: Classifier,
    images: Sequence[PreparedImage],
    maps: Sequence[Maps],
    record: PooledRecord,
) -> list[Heatmap | None]:
    """A heatmap for each image. Those of a bag share averages and scales, to be comparable."""
    totals = torch.cat([one.summary[:, network.width :] for one in maps])
    average = totals.sum(0) / sum(one.foreground for one in maps)
    each = [network.relative(one, average) for one in maps]
    attention, logits = ([pair[k][0].float() for pair in each] for k in (0, 1))
    shown = task.shown(record)
    if network.has_attention:
        arrays = [values[0].numpy() for values in attention]
        meaning = "Attention, not probability; 1 is the average weight"
        scale = Scale(meaning, (0, max(_highest(arrays), 2)), clear=1)
        mains = [Layer("attention", values, scale) for values in arrays]
    else:
        arrays = [task.scores(values)[shown.position].numpy() for values in logits]
        how = ", by the gradient" if isinstance(network, Aggregated) else ""
        mains = _alone(arrays, f"{shown.name} from each place alone{how}", shown.limits)
    # A maximum is no sum over places, so there they have no contributions.
    contrasts = task.contrasts() if network.pooling != "max" else {}
    layers = [
        _contributions(name, [np.tensordot(row, values.numpy(), 1) for values in logits])
        for name, row in contrasts.items()
    ]
    has_weights = contrasts and (network.has_attention or not isinstance(network, Aggregated))
    heatmaps = []
    for number, image in enumerate(images):
        title = f"{image.name}: {shown.name} is {record.scores[shown.position]:.3g}"
        if len(images) > 1:
            share = (totals[number] / totals.sum(0)).mean().nan_to_num()
            title += f", for {len(images)} images together"
            title += f". This one has {share:.0%} of the weight" if has_weights else ""
        contributions = [layer[number] for layer in layers]
        heatmap = Heatmap(image, title, maps[number].spans, mains[number], contributions)
        heatmaps.append(_on_canvas(heatmap))
    return heatmaps


def from_windows(
    task: "Pooled", logits: Callable[[Image], Tensor], image: PreparedImage, record: PooledRecord
) -> Heatmap:
    """Score windows one by one, for a network that offers no feature map."""
    shown, pixels = task.shown(record), image.normalized
    extent = pixels.shape[1:]
    side = max(max(extent) / _WINDOWS[len(extent)], _SMALLEST_WINDOW[len(extent)])
    counts = [max(int(length / side), 1) for length in extent]
    values = np.empty(counts, np.float32)
    for cell in itertools.product(*map(range, counts)):
        axes = zip(cell, extent, counts, strict=True)
        region = tuple((i * n // c, i * n // c + n // c) for i, n, c in axes)
        values[cell] = task.scores(logits(Cropped(pixels, region)))[shown.position].item()
    (layer,) = _alone([values], f"{shown.name} from each window alone", shown.limits)
    title = f"{image.name}: {shown.name} is {record.scores[shown.position]:.3g}"
    return Heatmap(image, title, counts, layer)


def _on_canvas(heatmap: Heatmap) -> Heatmap | None:
    """The heatmap on what its input is drawn on, such as the slide of a feature file."""
    if (canvas := heatmap.opened.canvas) is None or canvas.places is None:
        return heatmap if canvas else None
    layers = []
    for layer in (heatmap.main, *heatmap.contributions):
        values, covered = canvas.places.painted(layer.values.ravel(), _CELLS[2])
        layers.append(replace(layer, values=values))
    return Heatmap(canvas.image, heatmap.title, covered, layers[0], layers[1:])


def _highest(maps: Sequence[np.ndarray]) -> float:
    return max(float(np.fmax.reduce(values, None, initial=-np.inf)) for values in maps)


def _alone(
    maps: Sequence[np.ndarray], meaning: str, limits: tuple[float, float] | None
) -> list[Layer]:
    """Layers with the scores of single places. The lower half of their range is transparent."""
    ends = np.array([-_highest([-values for values in maps]), _highest(maps)])
    low, high = limits or np.nan_to_num(ends, posinf=0, neginf=0)
    scale = Scale(meaning, (float(low), float(high)), clear=float(low + high) / 2)
    return [Layer("score", values, scale) for values in maps]


def _contributions(name: str, maps: Sequence[np.ndarray]) -> list[Layer]:
    sizes = np.concatenate([abs(values[np.isfinite(values)]) for values in maps])
    clear = _ORDINARY * float(sizes.mean()) if len(sizes) else 0
    limit = max(float(sizes.max(initial=0)), 2 * clear) or 1
    scale = Scale(
        f"Contribution to '{name}': red is for, blue against", (-limit, limit), clear, True
    )
    return [Layer(name, values.astype(np.float32), scale) for values in maps]
