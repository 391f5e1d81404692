"""Normalisation by statistics of the whole image: its precision, and its passes over memory."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gigatrain
from gigatrain.engine.backend import internals, trees
from gigatrain.engine.capture.capture import capture
from gigatrain.engine.capture.ops.statistics import ChannelMoments, Standardize
from gigatrain.engine.ir.graph import Reduction, Source
from gigatrain.engine.ir.inputs import find_arguments
from gigatrain.engine.stream import runner_of
from tests.support.exact import Fn, assert_exact, liven, picture

NORMS = {
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "batch": lambda: nn.BatchNorm2d(4),
}
FORMATS = torch.contiguous_format, torch.channels_last


def graph_of(module, x):
    return capture(module, find_arguments(module, [x], {})).graph


def ops_of(norm, x):
    """The operators that measure and that apply the statistics."""
    ops = [node.op for node in graph_of(norm, x).nodes]
    return [next(op for op in ops if type(op) is kind) for kind in (ChannelMoments, Standardize)]


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_and_an_activation_in_place_are_exact(name, samples):
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, 1, 1, bias=False), NORMS[name](), nn.LeakyReLU(0.1, True)
    )
    model, x = Fn(lambda m, x: m.net(x).square().mean(), net=net), picture(samples, 3, 19, 23)
    assert_exact(liven(model, x.detach()), x, tile=12)


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sums_over_a_large_flat_tile_keep_their_precision(dtype, memory_format):
    """BatchNorm's own kernels are off by over 1e-3 here with channels last."""
    x = torch.full((1, 4, 512, 512), 0.1).to(dtype, memory_format=memory_format)
    x[..., :2, :] = 0.3
    moments, standardize = ops_of(NORMS["instance"](), x.requires_grad_())
    exact = x.detach().double()
    variance, mean = torch.var_mean(exact, (2, 3), correction=0, keepdim=True)
    count, found_mean, squares = moments.partial([x], None)
    assert found_mean.dtype == squares.dtype == torch.float32
    assert_close(
        [found_mean.double(), squares.double() / count], [mean, variance], rtol=3e-5, atol=0
    )

    centre, scale, shift = torch.zeros(1, 4), *(torch.ones(1, 4, requires_grad=True) for _ in "ab")
    y = standardize.run([x], [centre, scale, shift], None, None)
    assert y.dtype == dtype and y.stride() == x.stride()
    sums = [part.double() for part in torch.autograd.grad(y, [scale, shift], x.detach())]
    assert_close(sums, [exact.square().sum((2, 3)), exact.sum((2, 3))], rtol=3e-5, atol=0)


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("name", NORMS)
def test_bfloat16_is_rounded_only_once(name, samples):
    x, norm = (picture(samples, 4, 20, 24, grad=False) + 30).bfloat16(), NORMS[name]()
    with torch.no_grad():
        found, exact = gigatrain.stream(norm, tile=12)(x), norm.double()(x.double())
    assert found.dtype == x.dtype
    assert_close(found.double(), exact, rtol=2**-8, atol=2e-5)


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("name", NORMS)
def test_a_batch_of_tiles_is_normalised_as_each_tile_is(name, samples):
    tiles = picture(3, samples, 4, 6, 10)
    moments, standardize = ops_of(NORMS[name]().double(), tiles[0])
    smalls = list(picture(3, moments.samples, 4, seed=1))
    together = standardize.run([tiles.flatten(0, 1)], smalls, None, None)
    apart = torch.cat([standardize.run([tile], smalls, None, None) for tile in tiles])
    weights = picture(*together.shape, seed=2, grad=False)
    found, wanted = (
        torch.autograd.grad(y, [tiles, *smalls[1:]], weights) for y in (together, apart)
    )
    assert_close([together, *found], [apart, *wanted])


class Traffic(internals.DispatchMode):
    """Counts the operators that are no views, and the bytes that they read and write."""

    kernels = bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func.__name__:
            self.kernels += 1
            for tensor in trees.tensors((args, result)):
                self.bytes += min(tensor.nbytes, tensor.untyped_storage().nbytes())
        return result


def counted_and_declared(module):
    """The `Work` of the module's operators on one tile, with bytes as passes over its input."""
    x = torch.randn(1, 4, 256, 256, requires_grad=True)
    graph, (counted, declared) = graph_of(module, x), torch.zeros(2, 4)
    for node in graph.nodes:
        if not node.fields or isinstance(node.op, Source) or node.index in graph.gathers:
            continue
        inputs = [graph.nodes[index] for index in node.fields + node.smalls]
        values = [
            torch.rand(n.shape, dtype=n.dtype).requires_grad_(n.requires_grad) for n in inputs
        ]
        tiles, smalls = values[: len(node.fields)], values[len(node.fields) :]
        whole, gradient = inputs[0].field.whole, torch.rand(node.shape)
        with Traffic() as forward:
            if isinstance(node.op, Reduction):
                total = node.op.merge(None, node.op.partial([tiles[0].detach()], whole), whole)
            else:
                out = node.op.run(tiles, smalls, whole, node.field.whole)
        with Traffic() as backward:
            if isinstance(node.op, Reduction):
                out, gradient = node.op.seed(tiles, whole, total, gradient)
            torch.autograd.grad(out, [v for v in values if v.requires_grad], gradient)
        share = math.prod((node if node.layout else inputs[0]).field.extent) / x.nbytes
        passes = forward.bytes / x.nbytes, backward.bytes / x.nbytes
        counted += torch.tensor([*passes, forward.kernels, backward.kernels])
        declared += torch.tensor(graph.work(node)) * torch.tensor([share, share, 1, 1])
    return counted, declared


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_makes_three_passes_forward_and_six_backward(name):
    counted, _ = counted_and_declared(NORMS[name]())
    assert_close(counted[:2], torch.tensor([3.0, 6.0]), rtol=0.05, atol=0)


LAYERS = NORMS | {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "formulas": lambda: Fn(lambda m, x: x.abs().sqrt().rsqrt().reciprocal().sin().cos().square()),
    "max pooling": lambda: nn.MaxPool2d(2),
    "upsampling": lambda: nn.Upsample(scale_factor=2),
    "concatenation": lambda: Fn(lambda m, x: torch.cat([x, x.tanh()], 1)),
    "softmax of channels": lambda: nn.Softmax(1),
    "variance": lambda: Fn(lambda m, x: x.var((2, 3))),
    "mean": lambda: Fn(lambda m, x: x.mean((2, 3))),
    "logsumexp": lambda: Fn(lambda m, x: x.logsumexp((2, 3))),
    "maximum": lambda: Fn(lambda m, x: x.amax((2, 3))),
    "resampling": lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_operators_declare_the_work_that_they_do(name):
    counted, declared = counted_and_declared(LAYERS[name]())
    assert_close(declared[:2], counted[:2], rtol=0.25, atol=0.1)
    assert_close(declared[2:], counted[2:], rtol=0.25, atol=1)


def test_the_gradient_of_a_stored_map_is_as_precise_as_in_plain_bfloat16():
    """The gradient that comes through the mean is far below the last bit of the map's own."""
    torch.manual_seed(0)
    first = nn.Conv2d(3, 8, 15, padding=7, bias=False)  # costly, so that its output is stored
    net = nn.Sequential(first, nn.InstanceNorm2d(8), nn.Softplus(), nn.Conv2d(8, 2, 1))
    model = Fn(lambda m, x, weights: (m.net(x) * weights).mean(), net=net)
    inputs = (torch.randn(1, 3, 200, 200) / 2 + 1).bfloat16().float(), torch.randn(1, 2, 200, 200)

    def gradient(call, autocast=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = call(*inputs)
        return torch.autograd.grad(loss, first.weight)[0]

    exact, tiled = gradient(model, autocast=False), gigatrain.stream(model, tile=100)
    plain_error, error = ((gradient(call) - exact).norm() for call in (model, tiled))
    assert runner_of(tiled).last_plan.sweeps[0].subgraph.store is not None
    assert error < 1.5 * plain_error
