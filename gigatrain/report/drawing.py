"""Draws a chart with matplotlib, as SVG to be placed in a page."""

import io
import warnings
from typing import Any, NamedTuple

from gigatrain.images.writers import valid_xml
from gigatrain.tasks.charts import Chart

_COLOURS = "#1f66b3", "#d9640f", "#2b8c4a", "#b3306e", "#6f54b5", "#8a6d1f", "#148c94"
_INCHES = 3.8, 2.5
_AXES = 0.15, 0.18, 0.8, 0.77  # left, bottom, width and height, as shares of the figure
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a class may be named "$5 to $10"
    "svg.fonttype": "none",  # text stays text, in the browser's fonts
    "svg.hashsalt": "gigatrain",  # the same chart gives the same bytes
    "font.size": 9,
    "lines.markersize": 4,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e2e2e2",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


class Drawing(NamedTuple):
    title: str
    svg: str
    key: list[tuple[str, str]]  # each line's name and colour; the page sets them, so they can wrap


def draw(chart: Chart) -> Drawing | None:
    """Draw the chart as SVG. Returns None if it has nothing to show."""
    # Imported here, so that only commands that draw wait for matplotlib.
    from matplotlib import style
    from matplotlib.colors import to_hex
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the glyphs
        figure = Figure(_INCHES)
        axes = figure.add_axes(_AXES)
        axes.set_prop_cycle(color=_COLOURS)
        chart.draw(axes)
        if not axes.has_data():
            return None
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file := io.StringIO(), format="svg", metadata=metadata)
    text = valid_xml(file.getvalue())
    names = ((str(line.get_label()), to_hex(line.get_color())) for line in axes.get_lines())
    key = [(name, colour) for name, colour in names if not name.startswith("_child")]
    return Drawing(chart.title, text[text.index("<svg") :], key)
