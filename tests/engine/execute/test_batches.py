"""Small tiles run in batches, which changes their cost and never the result."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import gigatrain
from gigatrain.engine.backend.devices import SPEEDS, Budget
from gigatrain.engine.backend.tracker import Tracker
from gigatrain.engine.backend.transfer import Transfer
from gigatrain.engine.execute import feed, stores
from gigatrain.engine.execute.rows import pixel_rows
from gigatrain.engine.execute.tiles import TileProgram
from gigatrain.engine.forecast import forecast
from gigatrain.engine.plan.schedule import Schedule
from gigatrain.engine.plan.tile_sizes import tile_lengths
from gigatrain.engine.stream import runner_of
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.views.masked import Masked
from gigatrain.models.classifier import Classifier, Foreground
from gigatrain.models.tiny import tiny
from tests.support.batches import batched, in_batches
from tests.support.blanks import compare, computed, with_islands
from tests.support.exact import Fn, assert_exact, liven, normalised_chain, picture
from tests.support.zoo import UNet3d


@pytest.fixture
def by_rows(monkeypatch):
    """For each batch that met a store, whether it was moved by rows."""
    outcomes = []

    def noted(*arguments):
        outcomes.append((rows := pixel_rows(*arguments)) is not None)
        return rows

    monkeypatch.setattr(stores, "pixel_rows", noted)
    with in_batches():
        yield outcomes


def test_the_worked_example_of_rows():
    first_rows, transfer = np.array([[0, 6], [10, 16]]), Transfer(torch.device("cpu"))
    regions = [((2, 4), (3, 5)), ((1, 3), (2, 4))]
    rows = pixel_rows(regions, first_rows, (2, 3), (4, 5), transfer)
    assert rows.tolist() == [16, 17, 18, 19, 5, 8, 12, 16]
    first_rows[0, 1] = -1
    assert pixel_rows(regions, first_rows, (2, 3), (4, 5), transfer) is None
    assert pixel_rows([regions[0]] * 2, first_rows, (2, 3), (4, 5), transfer) is not None


@pytest.mark.parametrize("images", [1, 2])
def test_statistics_and_stores(images, by_rows):
    x = picture(images, 3, 53, 47)
    assert batched(assert_exact(liven(normalised_chain(3), x), x, tile=8, idle=0.3)) > 40
    assert by_rows and all(by_rows)


@pytest.mark.slow
def test_a_volume(by_rows):
    x = picture(1, 1, 28, 32, 28)
    model = liven(UNet3d((2, 3), nn.InstanceNorm3d))
    assert batched(assert_exact(model, x, tile=6, idle=0.5, own_rules=None)) > 40
    assert any(by_rows)


def test_stores_on_disk_go_block_by_block(by_rows, tmp_path):
    wraps = [nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular") for _ in range(3)]
    model = Fn(lambda m, x: m.net(x).square().mean(), net=nn.Sequential(*wraps)).double()
    budgets = {"memory": 1_000_000, "host_memory": 0, "scratch": tmp_path}
    plan = assert_exact(model, picture(1, 4, 80, 80), tile=10, **budgets)
    assert plan.scratch_bytes and batched(plan) and set(by_rows) == {False, True}


@pytest.mark.parametrize("pooling", ["attention", "max"])
def test_tissue_among_glass(pooling, by_rows):
    image, x = with_islands(600, 500)
    model = liven(Classifier(tiny(), 64, 2, pooling, Foreground([2, 2, 2], 8)), x[..., :64, :64])
    plan = compare(model, image, x, tile=24)
    assert computed(plan) < 0.5 and batched(plan) > 10


def test_many_twins_count_as_many(by_rows):
    def totals(m, x):
        y = m.conv(x)
        return y.sum((2, 3)), y.var((2, 3)), y.flatten(2).logsumexp(2)

    plan = compare(Fn(totals, conv=nn.Conv2d(3, 2, 3)).double(), *with_islands(200, 170), tile=8)
    assert max(np.bincount(sweep.twins).max() for sweep in plan.sweeps) > 300


@pytest.mark.parametrize(("rows", "columns"), [np.s_[5:18, 9:24], np.s_[-1:, -2:]])
def test_tiles_whose_results_nothing_reads_are_not_computed(rows, columns, by_rows, monkeypatch):
    monkeypatch.setattr(Schedule, "required_stores", lambda self: self.possible_stores())
    monkeypatch.setattr(
        Schedule, "possible_stores", lambda self: {n.index for n in self.fields[1:]}
    )
    layers = nn.Sequential(nn.Conv2d(3, 2, 5), nn.Tanh(), nn.Conv2d(2, 2, 3, 2))
    model = Fn(lambda m, x: m.layers(x)[..., rows, columns].sum(), layers=layers).double()
    plan = assert_exact(model, picture(1, 3, 120, 100), tile=8)
    assert len(plan.sweeps) > 3 and plan.sweeps[0].tiles < 0.25 * np.prod(plan.sweeps[0].grid)
    compare(model, *with_islands(120, 100), tile=8)


def test_operands_of_other_ranks_and_for_each_image(by_rows):
    def mixed(m, x):
        y = m.conv(x)
        z = y * m.each
        z += y[0, 0]
        return z.softmax(0) + torch.cat([y[1:], y[:1]]) + y.contiguous(memory_format=last)

    last = torch.channels_last
    model = Fn(mixed, conv=nn.Conv2d(3, 2, 3), each=torch.randn(2, 2, 1, 1)).double()
    assert batched(assert_exact(model, picture(2, 3, 31, 37), tile=6))


def test_a_convolution_of_one_picture_under_autocast(by_rows):
    model, x = Fn(lambda m, x: m.conv(x[0]), conv=nn.Conv2d(3, 2, 3)), torch.randn(1, 3, 26, 26)
    net = gigatrain.stream(model, tile=6)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(net(x), model(x))
    assert batched(runner_of(net).last_plan)


@pytest.mark.parametrize(
    "function", [lambda x: x.view(torch.int32), lambda x: F.rms_norm(x.movedim(1, -1), [3])]
)
def test_operators_that_vmap_mishandles_do_without_it(function, by_rows, monkeypatch):
    """In PyTorch 2.11 it has no rule for the first. It hides the second from a GPU's autocast."""
    monkeypatch.delattr(torch, "vmap")
    net, x = gigatrain.stream(Fn(lambda _, x: function(x)), tile=6), torch.randn(2, 3, 26, 26)
    torch.testing.assert_close(net(x), function(x))
    assert batched(runner_of(net).last_plan)


def test_a_batchs_gradient_overflows_float16_no_sooner_than_a_tiles():
    model = Fn(lambda m, x: m.conv(x).float().mean(), conv=nn.Conv2d(3, 2, 1))
    net = gigatrain.stream(model, tile=8)
    with in_batches(16), torch.autocast("cpu", torch.float16):
        loss = 2**14 * net(torch.rand(1, 3, 64, 64))
    loss.backward()
    assert batched(runner_of(net).last_plan) and model.conv.bias.grad.tolist() == [2**13] * 2


@pytest.mark.parametrize("loss", [F.cross_entropy, F.mse_loss, F.binary_cross_entropy_with_logits])
def test_autocast_computes_a_batch_as_it_does_a_tile(loss):
    model = Fn(lambda m, x, target: loss(x.bfloat16(), target.bfloat16(), reduction="none"))
    x, target = torch.randn(2, 3, 30, 30), torch.rand(2, 3, 30, 30)
    with in_batches(), torch.autocast("cpu", torch.bfloat16):
        net = gigatrain.stream(model, tile=6)
        torch.testing.assert_close(net(x, target), model(x, target))
    assert batched(runner_of(net).last_plan)


def test_a_batch_that_runs_out_of_memory_is_halved(by_rows, monkeypatch):
    compute, sizes = TileProgram.compute, set()

    def failing(self, batch, *arguments, **options):
        sizes.add(len(batch.tiles))
        if len(batch.tiles) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return compute(self, batch, *arguments, **options)

    monkeypatch.setattr(TileProgram, "compute", failing)
    x = picture(1, 3, 50, 50)
    assert_exact(liven(normalised_chain(2), x), x, tile=8, idle=0.3)
    assert sizes == {1, 2, 4}


def test_a_batch_stays_within_its_planned_memory():
    x, model = torch.randn(1, 3, 400, 400), normalised_chain(2).float()
    with in_batches(16):
        net = gigatrain.stream(model, tile=32)
        with Tracker() as tracker:
            net(x).sum().backward()
    plan = runner_of(net).last_plan
    assert batched(plan) and 0.6 * plan.tensor_bytes < tracker.peak <= plan.tensor_bytes


@torch.no_grad()
def test_a_linear_layer_on_rows_of_pixels_stays_within_its_planned_memory():
    model = Fn(lambda m, x: m.linear(x[0].flatten(1).T).amax(1), linear=nn.Linear(3, 128))
    net, x = gigatrain.stream(model, tile=16), torch.randn(1, 3, 64, 64)
    with in_batches(16), torch.autocast("cpu", torch.bfloat16):
        with Tracker() as tracker:
            result = net(x)
        torch.testing.assert_close(result, model(x))
    plan = runner_of(net).last_plan
    assert batched(plan) and tracker.peak <= plan.tensor_bytes


def test_neighbours_are_read_as_one_strip():
    regions = [((0, 9), (at, at + 9)) for at in (0, 6, 12, 20, 40)] + [((6, 15), (46, 55))]
    assert list(map(len, feed._in_strips(regions))) == [3, 1, 1, 1]


def test_slides_of_other_sizes_get_the_same_small_tiles():
    def small(extent, kind):
        return {side for side in tile_lengths(extent, 0, 1, kind).ravel() if side < 200}

    assert small((1280, 1600), "cuda") == small((1111, 1789), "cuda")
    assert len(small((1280, 1600), "cuda")) <= 15 < len(small((1280, 1600), "cpu"))


def test_batches_let_the_plan_for_a_gpu_follow_thin_tissue(monkeypatch):
    y, x = np.indices((160, 200))
    tissue = abs(y - 0.18 * x - 60) < 3.5
    pixels = np.broadcast_to(np.uint8(0), (3, 160 * 256, 200 * 256))
    image = Masked(InMemory(pixels), tissue, white=1).normalized(0.5, 0.25)
    layers = nn.Sequential(*list(torchvision.models.resnet18().eval().children())[:-2])
    model = Fn(lambda m, x: F.relu(m.layers(x)).mean(), layers=layers)
    plan = forecast(model, [image], budget := Budget(64 * 10**9, 0, 0, "cuda")).plan
    monkeypatch.setitem(SPEEDS, "cuda", replace(SPEEDS["cuda"], largest_batch=1))
    alone = forecast(model, [image], budget).plan
    assert plan.flops < 0.8 * alone.flops and plan.launches < alone.launches
    assert batched(plan) > 0.8 * sum(sweep.tiles for sweep in plan.sweeps)
