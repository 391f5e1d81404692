"""The costs of kernels and the clocks behind `python -m benchmarks counts`."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from benchmarks.roofline import BANDWIDTH, LAUNCH_SECONDS, QUEUE, Cost, Tally, costs


@pytest.fixture
def tensor():
    """Makes a tensor of two-byte values that claims to be on a GPU."""
    mode = FakeTensorMode()

    def made(*shape, strides=None):
        strides = strides or torch.empty(shape).stride()
        values = torch.empty_strided(shape, strides, dtype=torch.bfloat16, device="meta")
        return mode.fake_tensor_converter.from_meta_and_device(mode, values, torch.device("cuda:0"))

    return made


def test_the_kernels_of_a_convolution(tensor):
    x, weight, y = tensor(1, 4, 10, 10), tensor(6, 4, 3, 3), tensor(1, 6, 8, 8)
    settings, size = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1), 2 * (400 + 216 + 384)
    product, bias = costs("convolution", (x, weight, tensor(6), *settings), {}, y)
    assert (product.flops, product.bytes, bias.bytes) == (2 * 384 * 36, size, 4 * 384)
    crop = tensor(1, 4, 10, 10, strides=(576, 144, 12, 1))
    args = y, crop, weight, None, *settings, [True, True, False]
    backward = [(cost.flops, cost.bytes) for cost in costs("convolution_backward", args, {}, ())]
    assert backward == [(0, 4 * 400), *[(product.flops, size)] * 2]


def test_a_broadcast_counts_once_and_is_slow(tensor):
    x, row = tensor(8, 5), tensor(8, 5, strides=(0, 1))
    (dense,), (broadcast,) = (costs("add", (x, other), {}, tensor(8, 5)) for other in (x, row))
    assert (dense.bytes, broadcast.bytes) == (240, 170) and broadcast.bandwidth < dense.bandwidth
    (copy,) = costs("copy_", (x, tensor(8, 5)), {}, x)
    assert copy.bytes == 160


def test_launches_are_hidden_only_while_the_gpu_has_work():
    second, tiny = Cost("long", int(BANDWIDTH)), Cost("tiny", 1)

    def seconds(*launched, waits=False):
        tally = Tally()
        tally.add([second], waits)
        tally.add(list(launched))
        return tally.seconds - 1

    assert seconds(*[tiny] * 1000) == pytest.approx(1000 * tiny.seconds, 0.02)
    assert seconds(*[tiny] * 1000, waits=True) == pytest.approx(1000 * LAUNCH_SECONDS, 0.02)
    assert seconds(*[tiny] * 3 * QUEUE) == pytest.approx(2 * QUEUE * LAUNCH_SECONDS, 0.02)
