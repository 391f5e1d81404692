"""The planner alone: lifetimes, placement and the search. Nothing is computed."""

from functools import cache

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import gigatrain
from gigatrain.engine.backend.devices import Budget
from gigatrain.engine.capture.capture import capture
from gigatrain.engine.capture.ops.table import rule
from gigatrain.engine.forecast import forecast
from gigatrain.engine.ir.inputs import find_arguments
from gigatrain.engine.plan import search
from gigatrain.engine.plan.grids import GridsCache
from gigatrain.engine.plan.lifetimes import freed_after, lifetimes, stored_bytes
from gigatrain.engine.plan.placement import place
from gigatrain.engine.plan.schedule import Schedule
from gigatrain.engine.plan.store_search import StoreSearch
from tests.support.exact import Fn, normalised_chain

MiB, GiB = 2**20, 2**30


def graph_of(module, *shape):
    arguments = find_arguments(module, [torch.zeros(()).expand(shape)], {})
    return capture(module, arguments).graph


def test_lifetimes_of_a_chain():
    layers = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 4, 1), nn.Conv2d(4, 8, 1))
    graph = graph_of(Fn(lambda m, x: m.layers(x).sum(), layers=layers), 1, 1, 10, 10)
    a, b = (node.index for node in graph.nodes if node.layout and node.shape[1] in (2, 4))
    grids = GridsCache(Schedule(graph), Budget(GiB, 0, 0))
    stores = lifetimes(graph, StoreSearch(grids, GiB, {a, b}).sweeps())
    spans = {(s.field, s.is_gradient): (s.first, s.last) for s in stores}
    assert spans == {(a, False): (0, 4), (b, False): (1, 3), (b, True): (3, 4), (a, True): (4, 5)}
    assert stored_bytes(stores, np.ones(3)).tolist() == [800, 2400, 2400, 4000, 3200, 800]
    assert stored_bytes(stores, np.array([0.5, 0.25, 1])).max() == 400 + 2 * 400
    assert freed_after(stores, 6) == ((), (), (), (b,), (a,), ())


@pytest.mark.parametrize(
    ("kind", "stores", "expected"),
    [
        ("cuda", 100, (100, 0, 0)),
        ("cuda", 120, (100, 30, 0)),  # a block of 10 may not fit the rest of the card
        ("cuda", 160, (100, 50, 20)),
        ("cuda", 200, None),
        ("cpu", 40, (0, 40, 0)),
        ("cpu", 120, (70, 50, 0)),
        ("cpu", 180, (100, 50, 30)),
        ("cpu", 181, None),
    ],
)
def test_placement(kind, stores, expected):
    placed = place(stores, 10, 100, Budget(1000, 50, 30, kind))
    assert (placed[:3] if placed.seconds < np.inf else None) == expected
    assert (placed.seconds > 0) == (placed.disk > 0)


NETWORKS = {
    "frozen": lambda: (torchvision.models.resnet18().eval(), 4096, GiB // 4),
    "statistics": lambda: (normalised_chain(4).float(), 2000, 4 * MiB),
}


@pytest.mark.parametrize(("kind", "scratch"), [("cpu", 0), ("cpu", 2**50), ("cuda", 0)])
@pytest.mark.parametrize("name", NETWORKS)
def test_more_memory_is_never_slower(name, kind, scratch, monkeypatch):
    module, side, least = NETWORKS[name]()
    graph = graph_of(module, 1, 3, side, side)
    # Prices do not depend on the budget, so one table serves all.
    prices = cache(lambda: GridsCache(Schedule(graph), Budget(0, 0, 0, kind)))
    monkeypatch.setattr(search, "GridsCache", lambda *_: prices())

    def seconds(device, host):
        return search.make_plan(graph, Budget(int(device), int(host), scratch, kind)).seconds

    least, sizes = 1.5 * least, 1.5 * least * np.geomspace(1, 64, 12)
    more_device = [seconds(size, 0) for size in sizes]
    more_host = [seconds(least, size) for size in sizes[::2]]
    moved = [seconds(least + size, sizes[8] - size) for size in sizes[:9]]
    for found in (more_device, more_host, moved):
        assert (np.diff(found) <= 1e-6 * found[0]).all(), found
    assert more_device[-1] < 0.95 * more_device[0]


def test_a_budget_on_the_device_alone_does_no_more_work_than_in_halves(monkeypatch):
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "1")
    graph = graph_of(torchvision.models.resnet18().eval(), 1, 3, 4096, 4096)
    half = int(1.7 * GiB)
    alone, halves = (search.make_plan(graph, Budget(*b, 0)) for b in ((2 * half, 0), (half, half)))
    assert alone.work_ratio <= halves.work_ratio < 1.12


def test_each_choice_of_stores_is_smaller_than_the_one_before():
    graph = graph_of(normalised_chain(5).float(), 1, 3, 2000, 2000)
    stores = StoreSearch(GridsCache(Schedule(graph), Budget(0, 0, 0)), 64 * MiB)
    found = [
        (stored_bytes(lifetimes(graph, sweeps), np.ones(len(sweeps))).max(), stores.seconds)
        for sweeps in stores.ever_fewer()
    ]
    sizes, seconds = zip(*found, strict=True)
    assert len(found) > 3 and sizes[-1] == 0
    assert (np.diff(sizes) < 0).all() and (np.diff(seconds) > 0).all()


def test_a_forecast_needs_no_wrapper_and_no_device():
    x = torch.zeros(()).expand(1, 3, 30000, 30000)
    step = forecast(normalised_chain(2).float(), [x], Budget(24 * 10**9, 0, 0, "cuda"))
    assert step.plan.device_bytes <= 24 * 10**9 < step.untiled.total


def test_too_small_a_budget_names_the_layer_and_a_budget_that_works():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 256, 9), nn.AdaptiveAvgPool2d(1))
    graph = graph_of(model, 1, 3, 100, 100)
    with pytest.raises(gigatrain.Error, match=r"tile of layer 1 \(Conv2d\)") as caught:
        search.make_plan(graph, Budget(MiB, 0, 0))
    need = float(str(caught.value).split("at least ")[1].split(" MiB")[0])
    assert search.make_plan(graph, Budget(int((need + 0.05) * MiB), GiB, 0))


def test_a_second_rule_for_one_function_is_an_error():
    with pytest.raises(ValueError, match="argmax has a rule already"):
        rule(torch.argmax)(lambda site: None)


@pytest.mark.parametrize(("host", "stored", "work"), [(GiB, GiB, 1.37), (GiB // 2, 0, 1.76)])
def test_the_worked_example_of_the_design_page(host, stored, work):
    a, b = nn.Conv2d(3, 32, 7, padding=3), nn.Conv2d(32, 32, 3, padding=1)
    model = nn.Sequential(a, nn.BatchNorm2d(32), nn.ReLU(), b, nn.AdaptiveAvgPool2d(1))
    plan = search.make_plan(graph_of(model, 1, 3, 2048, 2048), Budget(64 * MiB, host, 0))
    assert (len(plan.sweeps), plan.host_bytes, round(plan.work_ratio, 2)) == (2, stored, work)
