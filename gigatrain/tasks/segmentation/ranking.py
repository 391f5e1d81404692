"""The probabilities that are written, and the area under their curve of precision and recall.

They are rounded to multiples of 1 / `STEPS`. The number of pixels at each level is then all that
AUPR needs of a case, and it is exactly that of the written file.
"""

from collections.abc import Sequence

import numpy as np

from gigatrain.data.inputs import PreparedImage
from gigatrain.images.image import Image, Region, View, pieces
from gigatrain.tasks.segmentation.channels import Channels

STEPS = 4096  # a power of two, so that float32 holds each level exactly


class Rounded(View):
    """Probabilities, each rounded to the nearest level."""

    def __init__(self, probabilities: Image) -> None:
        super().__init__(probabilities, dtype=np.float32)

    def _read(self, region: Region) -> np.ndarray:
        values = np.multiply(self._source._read(region), STEPS, dtype=np.float32, order="C")
        return np.divide(np.rint(values, out=values), STEPS, out=values)


def at_stored_size(probabilities: Image, opened: PreparedImage, is_written_so: bool) -> Image:
    """The network's probabilities on the file's own grid, as their written file shows them.

    Unless it `is_written_so`, that file has the model's grid, and its pixels are repeated.
    """
    if is_written_so:
        return Rounded(opened.restored(probabilities, labels=False))
    return opened.restored(Rounded(probabilities), labels=True)


def histograms(probabilities: Image, truth: Image, channels: Channels) -> np.ndarray:
    """The number of pixels at each level, with the shape (scored channels, 2, `STEPS` + 1).

    A channel's first row has the pixels outside its class, and the second those inside. Ignored
    pixels are in neither. Both images have one grid, and are read piece by piece.
    """
    scored = channels.count - channels.first_scored
    counts = np.zeros((scored, 3, STEPS + 1), np.int64)  # the third row takes ignored pixels
    for region, values in pieces(probabilities):
        layers = channels.layer_values(truth._read(region))
        for count, plane, layer in zip(counts, values[-scored:], layers, strict=True):
            if np.ptp(plane) == np.ptp(layer) == 0:  # most of a slide, and much faster
                count[min(layer.item(0), 2), int(plane.item(0) * STEPS)] += plane.size
                continue
            bins = (plane * STEPS).astype(np.uint16) + np.minimum(layer, 2) * np.uint16(STEPS + 1)
            count += np.bincount(bins.ravel(), minlength=count.size).reshape(count.shape)
    return counts[:, :2].astype(np.uint32 if counts.max() < 2**32 else np.int64)


def precision_and_recall(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both for each channel of `histograms`, as the threshold falls from 1 to 0.

    Recall is NaN for a class that no pixel has.
    """
    false, true = np.moveaxis(counts[..., ::-1].cumsum(-1, dtype=float), -2, 0)
    total = true[..., -1:]
    return true / np.maximum(true + false, 1), true / np.where(total, total, np.nan)


def curves(names: Sequence[str], counts: np.ndarray) -> dict[str, tuple[list[float], list[float]]]:
    """The precision at each percent of recall, for a chart of the classes that have pixels."""
    shown = np.linspace(0.01, 1, 100)
    return {
        name: (shown.tolist(), precision[np.searchsorted(recall, shown)].tolist())
        for name, precision, recall in zip(names, *precision_and_recall(counts), strict=True)
        if not np.isnan(recall[0])
    }


def average_precision(counts: np.ndarray) -> np.ndarray:
    """Each channel's AUPR: the precision at each level, weighted by the recall that it adds."""
    precision, recall = precision_and_recall(counts)
    return (precision * np.diff(recall, prepend=0)).sum(-1)
