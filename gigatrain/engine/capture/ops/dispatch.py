"""Finds the rule for a call. Pointwise and in-place calls need no entry in the table."""

from typing import Any

import numpy as np
from torch import Tensor

from gigatrain.engine.backend import trees
from gigatrain.engine.capture.ops.coordinates import broadcast, grows_by_broadcast
from gigatrain.engine.capture.ops.pointwise import pointwise
from gigatrain.engine.capture.ops.table import RULES, NotLocal, Site
from gigatrain.engine.capture.ops.writes import in_place

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # which PyTorch takes too


def lower(site: Site) -> Any:
    """Add a call to the graph and return its results as fake tensors, or raise `NotLocal`."""
    rule = RULES.get(site.func)
    if not any(map(site.layout, site.operands)) and not (rule and rule.grows):
        if grows_by_broadcast(site):
            return broadcast(site)
        raise NotLocal("takes only small values")
    if "out" in site.kwargs and site.kwargs["out"] is not None:
        raise NotLocal("writes to `out`")
    if site.in_place and not (rule and rule.writes):
        return in_place(site)
    if rule:
        args, kwargs = trees.replace((site.args, site.kwargs), np.integer, int)
        kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
        try:
            rule.signature.bind(site, *args, **kwargs)
        except TypeError:
            raise NotLocal("has no rule for tiles with these arguments") from None
        return rule.lower(site, *args, **kwargs)
    if site.seen.pointwise and not site.seen.random and isinstance(site.out, Tensor):
        return pointwise(site)
    raise NotLocal("has no rule for tiles")
