"""Optimizations change no result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import gigatrain
from gigatrain.engine.backend import allocator, devices, internals, transfer
from gigatrain.engine.capture.ops import window
from gigatrain.engine.stream import runner_of
from tests.support.blanks import with_islands
from tests.support.canvas import Canvas
from tests.support.exact import Fn, assert_exact, liven, normalised_chain, picture
from tests.support.zoo import UNet3d, dice_and_cross_entropy, resnet

aten = torch.ops.aten


class Calls(internals.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def convolutions(function):
    convs = {name: nn.Conv2d(3, 3, 3, padding=1) for name in "ab"}
    return Fn(lambda m, x: function(m, x).square().mean(), **convs).double()


def read_then_overwritten(m, x):
    y = m.a(x)
    return m.b(y.clone()) + y.relu_()


def padded_without_gradient(m, x):
    with torch.no_grad():
        y = F.pad(x, (1, 1, 1, 1))
    return m.b(y.add_(m.a(F.pad(x, (1, 1, 1, 1)))))


IN_PLACE = {
    "a view made without gradient": (padded_without_gradient, False),
    "a spare tile": (lambda m, x: m.b(m.a(x).add_(x).relu_()), True),
    "a tile that is read twice": (read_then_overwritten, False),
    "a broadcast": (lambda m, x: m.b(m.a(x)[:, :1].expand_as(x).contiguous().relu_()), True),
    "a view": (lambda m, x: m.b(m.a(x).transpose(2, 3).relu_().transpose(2, 3)), False),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_only_spare_tiles_are_overwritten(name):
    function, overwritten = IN_PLACE[name]
    model, x = convolutions(function), picture(1, 3, 50, 61)
    assert_exact(model, x, tile=16)
    with Calls() as calls:
        gigatrain.stream(model, tile=16)(x)
    assert (aten.relu_.default in calls.seen) == overwritten


def work(model, *inputs, **options):
    """The FLOPs of backward, over those of forward."""
    with FlopCounterMode(display=False) as forward:
        loss = gigatrain.stream(model, **options)(*inputs)
    with FlopCounterMode(display=False) as backward:
        loss.sum().backward()
    return backward.get_total_flops() / forward.get_total_flops()


@pytest.mark.parametrize("pool", [torch.amax, lambda y: F.adaptive_max_pool2d(y, 1)])
def test_tiles_that_lose_a_maximum_have_no_backward(pool):
    model, x = convolutions(lambda m, x: pool(m.b(m.a(x).tanh()))), picture(1, 3, 90, 101)
    assert_exact(model, x, tile=16)
    assert work(model, x, tile=16) < 0.5


def test_tiles_whose_stored_gradient_is_zero_have_no_backward():
    def loss(m, x, known):
        # A read round the edge forces a store.
        return (m.b(F.pad(m.a(x), (1,) * 4, "circular")) * known).sum()

    model = Fn(loss, a=nn.Conv2d(3, 8, 7, padding=3), b=nn.Conv2d(8, 1, 3)).double()
    x, known = picture(1, 3, 90, 101), torch.zeros(1, 1, 90, 101).double()
    known[..., 40:45, 70:72] = 1
    assert_exact(model, x, known, tile=16)
    assert work(model, x, known, tile=16) < 0.25 * work(model, x, known + 1, tile=16)
    model.zero_grad()
    work(model, x, 0 * known, tile=16)
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())


def test_ties_share_a_gradient_although_kernels_differ_without_autograd(monkeypatch):
    def off_by_a_bit(weight, tile):
        return weight if torch.is_grad_enabled() else weight * (1 + 1e-14)

    monkeypatch.setattr(window, "laid_out", off_by_a_bit)
    model = Fn(lambda m, x: m.net(x).amax((2, 3)), net=nn.Conv2d(1, 2, 1)).double()
    assert_exact(model, (picture(1, 1, 40, 50, grad=False) > 0).double().requires_grad_(), tile=16)


def volume():
    labels = torch.randint(2, (1, 21, 25, 30))
    return Fn(dice_and_cross_entropy, net=UNet3d((3, 4))), picture(1, 1, 21, 25, 30), labels


AS_ON_A_GPU = {
    "resnet": lambda: (resnet(torchvision.models.resnet.BasicBlock), picture(2, 3, 101, 139), 56),
    "volume": lambda: (*volume(), 14),
}


@pytest.mark.parametrize("name", AS_ON_A_GPU)
def test_channels_last_in_backward_too(name, monkeypatch):
    monkeypatch.setattr(window, "laid_out", lambda weight, _: devices.channels_last(weight))
    model, *inputs, tile = AS_ON_A_GPU[name]()
    assert_exact(liven(model, *(x.detach() for x in inputs)).eval(), *inputs, tile=tile)


@pytest.mark.parametrize("avx512", [False, True])
def test_the_order_of_channels_in_backward_follows_the_cpu(avx512, monkeypatch):
    class Watch(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is aten.convolution_backward.default:
                last.add(args[2].stride(1) == 1)
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(devices, "HAS_AVX512", avx512)
    model, last = convolutions(lambda m, x: m.a(x)).float(), set()
    with Watch():
        gigatrain.stream(model, tile=16)(torch.randn(1, 3, 40, 50)).backward()
    assert last == {avx512}


def test_padded_average_pooling_goes_backward_with_channels_first(monkeypatch):
    class Watch(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is aten.avg_pool2d_backward.default:
                strides.append(args[1].stride(-1))
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(window, "laid_out", lambda weight, _: devices.channels_last(weight))
    model, strides = convolutions(lambda m, x: F.avg_pool2d(m.a(x), 3, 1, 1)), []
    with Watch():
        gigatrain.stream(model, tile=16)(picture(1, 3, 40, 50)).backward()
    assert set(strides) == {1}


def test_tiles_for_a_large_gpu_can_be_indexed_with_32_bits():
    net = gigatrain.stream(torchvision.models.resnet18().eval())
    runner_of(net).ledger.budgets[torch.device("cpu")] = devices.Budget(140 * 10**9, 0, 0, "cuda")
    sweep = runner_of(net).decide(torch.zeros(()).expand(1, 3, 60000, 60000))[1].sweeps[0]
    after_conv1 = 64 * 30000**2 * np.prod(np.divide(sweep.lengths, sweep.subgraph.extent))
    assert 2**30 < sweep.batch * after_conv1 < 2**31


@pytest.fixture
def parcels(monkeypatch):
    """All traffic goes the way it does to a GPU: in pieces, and a tile late."""
    staged = []

    def pinned(like):
        staged.append(like.nbytes)
        return torch.full_like(like, 77, memory_format=torch.contiguous_format)

    monkeypatch.setattr(transfer, "_apart", lambda *_: True)
    monkeypatch.setattr(transfer, "_pinned", pinned)
    monkeypatch.setattr(transfer, "_PIECE", 2**13)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    return staged


def test_stores_and_inputs_by_courier(parcels):
    plan = assert_exact(normalised_chain(3), picture(2, 3, 61, 75), tile=24, idle=0.3)
    assert plan.host_bytes and 2**12 < max(parcels) < 2**14


def test_images_and_blank_tiles_by_courier(parcels):
    image = with_islands(161, 175)[0].normalized(0.5, 0.25)
    model = normalised_chain(2)
    plain, tiled = (gigatrain.stream(model, tile=tile)(image).sum() for tile in (None, 24))
    found, wanted = (torch.autograd.grad(loss, list(model.parameters())) for loss in (tiled, plain))
    assert_close(found, wanted, rtol=1e-9, atol=1e-11)
    assert parcels


@pytest.mark.parametrize("extent", [(61, 75), (3, 40, 50)])
def test_a_sink_gets_its_pixels_in_parts_while_the_next_tile_is_computed(extent, parcels):
    conv = (nn.Conv2d, nn.Conv3d)[len(extent) - 2](3, 9, 3, padding=1).double()
    net, x = gigatrain.stream(conv, tile=24), picture(1, 3, *extent)
    canvases, written = [], []

    def opener(*arguments):
        canvases.append(Canvas(*arguments))
        return canvases[-1]

    def on_tile(*_):
        written.append(canvases[-1].writes)

    with torch.no_grad():
        canvas = runner_of(net).run([x], sink=opener, on_tile=on_tile)
        assert_close(torch.from_numpy(canvas.values)[None], conv(x))
    assert written[0] == 0 < written[1] and written[-1] < canvas.writes
    assert canvas.writes > 2 * len(written) and max(parcels) < 2**14


def test_a_gpu_has_room_for_the_pixels_that_a_sink_has_yet_to_get():
    def tile_bytes(sink):
        net = gigatrain.stream(nn.Conv2d(3, 10, 1))
        budget = devices.Budget(10**12, 0, 0, "cuda", tile=100)
        runner_of(net).ledger.budgets[torch.device("cpu")] = budget
        with torch.no_grad():
            runner_of(net).run([torch.zeros(1, 3, 300, 300)], sink=sink)
        return runner_of(net).last_plan.sweeps[0].tile_bytes

    assert tile_bytes(Canvas) - tile_bytes(None) == pytest.approx(100 * 100 * 10 * 4, rel=0.2)


def test_tiles_are_smaller_where_new_pages_are_dear(monkeypatch):
    def first_tile(huge_pages):
        monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", huge_pages)
        net = gigatrain.stream(torchvision.models.resnet18().eval(), memory="1GiB", scratch=False)
        return (
            runner_of(net).decide(torch.zeros(()).expand(1, 3, 4096, 4096))[1].sweeps[0].tile_bytes
        )

    assert first_tile("0") < first_tile("1") / 2


@pytest.mark.skipif(allocator._trim is None, reason="needs glibc")
def test_freed_memory_is_kept_only_within_the_plan(monkeypatch):
    sizes = [900 * 2**20]  # resident; a trim brings it down to 100 MiB
    monkeypatch.setattr(allocator, "_resident", lambda: sizes[-1])
    monkeypatch.setattr(allocator, "_trim", lambda _: sizes.append(100 * 2**20))
    heap = allocator.Allocator(torch.device("cpu"), 500 * 2**20, 0, 0)
    for grown, left in ((300, 300), (500, 100)):
        sizes.append(grown * 2**20)
        heap.make_room(100 * 2**20)
        assert sizes[-1] == left * 2**20


FORKS = {
    "a residual": lambda m, x: m.b(x) + x,
    "a strided shortcut": lambda m, x: m.b(x)[..., ::2, ::2] + m.c(x),
    "the shortcut first": lambda m, x: m.c(x) + m.b(x)[..., ::2, ::2],
    "a gradient for the shortcut alone": lambda m, x: m.b(x).detach() + x,
    "a gradient for the convolution alone": lambda m, x: m.b(x) + x.detach(),
}


@pytest.mark.parametrize("name", FORKS)
def test_two_readers_of_a_tile_add_their_gradients(name):
    model = convolutions(lambda m, x: FORKS[name](m, m.a(x).tanh()))
    model.c = nn.Conv2d(3, 3, 1, 2).double()
    assert_exact(model, picture(1, 3, 37, 41), tile=16, idle=0.6)


def test_backward_fills_no_tile_to_undo_the_crop_of_a_residual():
    def fills(residual):
        model = convolutions(lambda m, x: m.b(y := m.a(x)) + (y if residual else 0))
        loss = gigatrain.stream(model, tile=16)(picture(1, 3, 37, 41, grad=False))
        with Calls() as calls:
            loss.backward()
        return sum("zeros" in func.__name__ for func in calls.seen)

    assert fills(residual=True) == fills(residual=False)
