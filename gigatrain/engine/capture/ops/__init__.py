"""The operator tables: one file per family, one rule per torch function."""

from gigatrain.engine.capture.ops import (  # noqa: F401  # importing them fills the table
    attention,
    bins,
    channels,
    contract,
    coordinates,
    losses,
    moves,
    normalize,
    pad,
    picks,
    random,
    ranking,
    reduce,
    resample,
    shapes,
    window,
)
from gigatrain.engine.capture.ops.dispatch import lower
from gigatrain.engine.capture.ops.outputs import Gather, Opener, Sink
from gigatrain.engine.capture.ops.table import Local, NotLocal, Site, dim_list, name_of, replay
from gigatrain.engine.capture.ops.writes import overwrite

__all__ = [
    "Gather",
    "Local",
    "NotLocal",
    "Opener",
    "Sink",
    "Site",
    "dim_list",
    "lower",
    "name_of",
    "overwrite",
    "replay",
]
