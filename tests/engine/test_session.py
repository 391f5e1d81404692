"""A `Session` runs and plans modules and their methods within one budget."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from gigatrain.engine import Limits, Session
from gigatrain.engine.execute.decoded import DecodeCache
from gigatrain.engine.plan import planner
from tests.support.canvas import Canvas
from tests.support.exact import picture
from tests.support.memory import MiB

CPU = torch.device("cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 3)
        self.backbone, self.head = nn.Sequential(*layers), nn.Linear(8, 100)

    def encode(self, x):
        return self.backbone(x).mean((2, 3))

    def forward(self, x):
        return self.head(self.encode(x))


def loaded(net, memory="1GB", tile=None, dtype=None, **options):
    session = Session(Limits.parse(memory, "1GB", tile=tile), CPU, dtype)
    session.load(net, **options)
    return session


def size_of(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def progress_of(session):
    reports = []
    session.on_tile = lambda *report: reports.append(report)
    return reports


@pytest.mark.parametrize("tile", [None, 16])
def test_a_method_gives_the_values_gradients_and_buffers_of_plain_pytorch(tile):
    net, x = Net().double(), picture(1, 3, 37, 41, grad=False)
    plain, session = copy.deepcopy(net), loaded(net, tile=tile)
    assert (session.plan(net.encode, [x]).tiles > 1) == bool(tile)
    found, expected = session.run(net.encode, [x]), plain.encode(x)
    found.square().sum().backward(), expected.square().sum().backward()
    assert_close(found, expected)
    assert_close(*([p.grad for p in each.parameters()] for each in (net, plain)))
    assert_close(net.state_dict(), plain.state_dict())


def test_a_forecast_computes_nothing_and_has_the_work_of_the_call():
    net, x = Net(), torch.randn(1, 3, 90, 100)
    session, before = loaded(net, tile=48), copy.deepcopy(net.state_dict())
    forecast = session.plan(net, [x])
    assert_close(net.state_dict(), before)
    with FlopCounterMode(display=False) as counter:
        session.run(net, [x]).sum().backward()
    assert forecast.flops == pytest.approx(counter.get_total_flops(), rel=0.1)
    assert session.plan_untiled(net, [x])[0].flops < forecast.flops


def test_reserved_bytes_and_unused_weights_come_out_of_the_budget():
    net, x = Net(), torch.randn(1, 3, 40, 40)
    forecast = loaded(net, 64 * MiB, reserved=MiB).plan(net.backbone, [x])
    assert forecast.budget.device == 63 * MiB - size_of(net.head)
    parts = forecast.breakdown()
    assert (parts["weights"], parts["optimizer"]) == (size_of(net), MiB)


def test_a_call_that_waits_for_backward_leaves_less_to_other_functions():
    net, x = Net(), torch.randn(1, 3, 100, 100)
    session = loaded(net)
    free = session.plan(net, [x]).budget.device
    waiting = session.run(net.encode, [x])
    assert session.plan(net, [x]).budget.device < free - x.nbytes
    waiting.sum().backward()
    assert session.plan(net, [x]).budget.device == free


def test_an_assigned_budget_is_planned_with():
    net, x = Net().eval(), torch.empty(1, 3, 2000, 2000, device="meta")
    session = loaded(net, "8GB")
    assert session.plan(net, [x]).plan is None
    session.budget = replace(session.budget, device=60 * MiB)
    forecast = session.plan(net, [x])
    assert forecast.tiles > 1 and forecast.device_bytes <= 60 * MiB


def test_plans_are_kept_until_a_network_is_loaded(monkeypatch):
    searches, search = [], planner.make_plan
    monkeypatch.setattr(planner, "make_plan", lambda *args: searches.append(1) or search(*args))
    net, x = Net().eval(), torch.randn(1, 3, 40, 40)
    session = loaded(net, tile=24)
    session.rehearse(net.encode, [x])
    session.run(net.encode, [x])
    assert len(searches) == 1
    session.load(net)
    session.run(net.encode, [x])
    assert len(searches) == 2


@pytest.mark.parametrize(("fixed", "count"), [(False, 2), (True, 3)])
def test_once_plans_are_fixed_no_new_one_is_a_model_for_others(fixed, count, monkeypatch):
    searches, search = [], planner.make_plan
    monkeypatch.setattr(planner, "make_plan", lambda *args: searches.append(1) or search(*args))
    session = loaded(net := Net().eval(), tile=24)
    session.rehearse(net, [torch.randn(1, 3, 40, 40)])
    if fixed:
        session.fix_plans()
    for side in (120, 118):
        session.rehearse(net, [torch.randn(1, 3, side, side)])
    assert len(searches) == count


def test_calls_are_in_the_sessions_precision():
    net = Net()
    found = loaded(net, dtype=torch.bfloat16).run(net, [torch.randn(1, 3, 20, 20)])
    assert found.dtype == torch.bfloat16 and not torch.is_autocast_enabled("cpu")


@torch.no_grad()
def test_an_image_that_fits_whole_can_be_tiled_into_a_sink():
    net, x = nn.Conv2d(3, 2, 3), torch.randn(1, 3, 30, 30)
    canvas = loaded(net).run(net, [x], sink=Canvas, always_tile=True)
    assert_close(torch.from_numpy(canvas.values)[None], net(x))


@torch.no_grad()
@pytest.mark.parametrize("tile", [None, 16])
def test_the_progress_of_several_calls_adds_up_to_one_image(tile):
    session = loaded(net := Net().eval(), tile=tile)
    reports = progress_of(session)
    for number in range(2):
        session.run(net, [torch.randn(1, 3, 36, 36)], part=(number, 2))
    done, totals, shares = zip(*reports, strict=True)
    assert list(shares) == sorted(shares) and 0.5 in shares
    assert (done[-1], shares[-1]) == (totals[-1], 1)


def test_the_upcoming_images_of_a_call_replace_those_of_the_session(monkeypatch):
    ahead = []
    monkeypatch.setattr(DecodeCache, "read_ahead", lambda _, images: ahead.extend(images))
    session, x = loaded(net := Net()), torch.randn(1, 3, 20, 20)
    session.upcoming = ["next case"]
    session.run(net, [x], upcoming=["same case"])
    session.run(net, [x])
    assert ahead == ["same case", "next case"]


def test_trying_out_leaves_the_buffers_alone():
    net, x = Net(), torch.randn(1, 3, 20, 20)
    loaded(net).try_out(net, [x], None)
    assert net.backbone[1].num_batches_tracked == 0 and not net.backbone[1].running_mean.any()


def test_a_step_that_runs_out_of_memory_is_tiled_and_counts_once():
    net, x = Net(), torch.randn(1, 3, 300, 300)
    session, expected = loaded(net, retries=True), copy.deepcopy(net)(x)
    reports = progress_of(session)

    def step():
        output = session.run(net, [x])
        if not reports:  # it ran whole
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return output

    assert_close(session.retrying(step), expected)
    assert net.backbone[1].num_batches_tracked == 1


def test_another_error_is_not_retried():
    session, tries = loaded(net := Net(), retries=True), []

    def step():
        tries.append(session.run(net, [torch.randn(1, 3, 20, 20)]))
        raise RuntimeError("a mistake")

    with pytest.raises(RuntimeError, match="a mistake"):
        session.retrying(step)
    assert len(tries) == 1


def test_the_sampling_error_is_taken_once_and_only_a_sampled_call_has_one():
    net, x = Net().eval(), torch.randn(1, 3, 600, 600)
    session = loaded(net)
    session.run(net.encode, [x], backward_samples=2).square().sum().backward()
    assert session.take_sampling_error().squared_norm > 0
    session.run(net.encode, [x]).square().sum().backward()
    assert session.take_sampling_error().squared_norm == 0
