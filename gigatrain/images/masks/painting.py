"""The rule for shapes that overlap: a smaller shape is painted over a larger."""

from collections.abc import Iterable, Sequence

from gigatrain.images.masks.options import MaskOptions


def lines_of(keys: Iterable[str], labels: Iterable[str]) -> list[int]:
    """The line of each key in data.labels, counted from 1. A key that is not listed gets 0."""
    lines = {key: line for line, key in enumerate(labels, start=1)}
    return [lines.get(key, 0) for key in keys]


def painting_order(sizes: Sequence[float], lines: Sequence[int], options: MaskOptions) -> list[int]:
    """The indices of the non-empty shapes in painting order, from bottom to top.

    Shapes that data.labels does not list lie below the others. Of two of one size, the later
    line lies on top.
    """

    def height(k: int) -> tuple[float, ...]:
        if options.version == 1:
            return 0 if options.segment_names else lines[k], -sizes[k]
        return lines[k] > 0, -sizes[k], lines[k]

    return sorted((k for k, size in enumerate(sizes) if size), key=height)
