"""Recording the calls of `load_state_dict`."""

import pytest
from torch import nn

from gigatrain.models.weights import recorded_loads


def test_nested_recordings_both_see_a_load():
    layer = nn.Linear(2, 2)
    with recorded_loads() as outer, recorded_loads() as inner:
        layer.load_state_dict({"weight": layer.weight}, strict=False)
    for loads in outer, inner:
        assert (list(loads.loaded), list(loads.missing)) == ([id(layer.weight)], [id(layer.bias)])


def test_pytorchs_method_is_restored_after_an_error():
    original = nn.Module.load_state_dict
    with pytest.raises(RuntimeError, match="Missing key"), recorded_loads():
        nn.Linear(2, 2).load_state_dict({})
    assert nn.Module.load_state_dict is original
