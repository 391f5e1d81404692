"""The operator tables: one file per family, one rule per torch function."""

from gigatrain.engine.ops import (  # noqa: F401  (importing a family enters its rules)
    channels,
    contract,
    losses,
    normalize,
    pad,
    random,
    reduce,
    resample,
    shapes,
    window,
)
from gigatrain.engine.ops.outputs import Gather, Opener, Sink
from gigatrain.engine.ops.pointwise import lower
from gigatrain.engine.ops.table import NotLocal, Site, name_of, replay

__all__ = ["Gather", "NotLocal", "Opener", "Sink", "Site", "lower", "name_of", "replay"]
