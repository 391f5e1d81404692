"""Images reach the network alike by way of a device, and are decoded only once."""

import threading
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_array_equal
from torch import nn
from torch.testing import assert_close

import gigatrain
from gigatrain.engine.backend import transfer
from gigatrain.engine.backend.tracker import Tracker
from gigatrain.engine.execute import decoded, feed
from gigatrain.engine.stream import runner_of
from gigatrain.images.image import Turned
from gigatrain.images.intensity import Jitter, Normalized, Tones
from gigatrain.images.storage.arrays import InMemory
from gigatrain.images.storage.blocks import BlockImage
from gigatrain.images.views.masked import Masked
from gigatrain.images.views.spatial import Resampled, Warped
from tests.support.exact import Fn
from tests.support.gpu_plans import planned_for_a_gpu
from tests.support.slides import noise, write_slide
from tests.support.views import JITTER, VIEWS, matrix, resampled

AS_IT_IS = Tones((0,), (1,), clip=False)


@pytest.fixture
def apart(monkeypatch):
    """The CPU is treated as a GPU is: views are computed by torch, piece by piece."""
    monkeypatch.setattr(transfer.Transfer, "is_apart", True)


def wide(dtype, rank):
    values = (noise(2, *(37, 41, 43)[:rank]).astype(int) * 250).astype(dtype)
    masked = Masked(resampled(InMemory(values)), np.indices((3,) * rank).sum(0) % 2 == 0, 1)
    return Warped(masked, matrix(rank), False, 7)


CHAINS = {name: view for name, view in VIEWS.items() if name != "jittered"} | {
    kind: lambda rank, kind=kind: wide(kind, rank) for kind in ("uint16", "int32", "float64")
}


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("name", CHAINS)
def test_the_device_computes_the_bits_that_the_host_does(name, rank, apart, monkeypatch):
    monkeypatch.setattr(feed, "_PIECE", 6000 * rank)
    view, copy = CHAINS[name](rank), nn.Identity()
    copy.register_buffer("dtype", torch.zeros(()).double())
    image = Normalized(view, 0, 1, AS_IT_IS)
    for tile in (None, 30):
        found = gigatrain.stream(copy, tile=tile)(image)[0]
        assert_array_equal(found, np.nan_to_num(view[:]))


def test_an_image_is_read_round_its_edges(apart):
    image = Turned(InMemory(noise(3, 40, 50)), (1, 0), (True, False)).normalized(0, 1)
    model = Fn(lambda m, x: F.pad(x, (3, 4, 5, 6), "circular"))
    assert_close(gigatrain.stream(model, tile=16)(image), model(torch.from_numpy(image[:])[None]))


def test_the_host_resamples_what_would_flood_the_device(apart, monkeypatch):
    monkeypatch.setattr(feed.Feed, "_decode", lambda *_: pytest.fail("stored pixels travel"))
    image = Resampled(InMemory(noise(3, 400, 400)), (50, 50), (8, 8)).normalized(0, 1)
    assert_close(gigatrain.stream(nn.Identity(), tile=20)(image)[0], torch.from_numpy(image[:]))


@pytest.mark.parametrize("step", [1, 2.26])
def test_views_stay_within_the_plan_of_a_gpu(step, apart):
    source = InMemory(noise(3, int(400 * step), int(500 * step)))
    view = Warped(Resampled(source, (400, 500), (step, step)), matrix(2), False, 0)
    model = Fn(lambda m, x: m.conv(x).mean(), conv=nn.Conv2d(3, 2, 1))
    net = planned_for_a_gpu(model, 6 * 2**20)
    with Tracker() as tracker:
        net(Normalized(view, 0.5, 0.25, jitter=JITTER)).backward()
    assert tracker.peak <= runner_of(net).last_plan.device_bytes <= 6 * 2**20


def test_a_table_of_colours_gives_what_jitter_does(apart, monkeypatch):
    jitter = Jitter.draw(np.random.default_rng(0), 3, 0, 0.2, 0)
    image = Normalized(InMemory(noise(3, 60, 70)), 0.5, 0.25, jitter=jitter)
    assert not image.worth_a_table
    assert Normalized(resampled_to(image.stored, 5000), 0, 1, jitter=jitter).worth_a_table
    monkeypatch.setattr(Normalized, "worth_a_table", True)
    small, large = (planned_for_a_gpu(nn.Identity(), size, tile=40) for size in (2**30, 2**32))
    assert runner_of(small).decide(image).plan.resident.tables == 0
    assert_close(large(image)[0], torch.from_numpy(image[:]))
    assert runner_of(large).last_plan.resident.tables == 12 * 256**3


def resampled_to(image, side):
    return Resampled(image, (side, side), [n / side for n in image.shape[1:]])


@pytest.fixture
def decodes(monkeypatch):
    """How often each block of each file is decoded."""
    counts, decode = Counter(), BlockImage._block

    def counted(self, number):
        counts[self._name, number] += 1
        return decode(self, number)

    monkeypatch.setattr(BlockImage, "_block", counted)
    monkeypatch.setattr(decoded, "SLAB", 2**18)
    return counts


def slide(folder, name="a"):
    path = write_slide(folder / f"{name}.tiff", noise(500, 600, 3, seed=ord(name)))
    return gigatrain.open(path, mpp=0.55).normalized(0.5, 0.25)


def small_cnn():
    return Fn(lambda m, x: m.conv(x).square().mean(), conv=nn.Conv2d(3, 2, 5)).double()


def gradients(net, image, upcoming=()):
    output = runner_of(net).run([image], upcoming=upcoming) if upcoming else net(image)
    return torch.autograd.grad(output, list(net.parameters()))


def finish_reading_ahead():
    for thread in threading.enumerate():
        if thread.name == "gigatrain-ahead":
            thread.join()


@pytest.mark.parametrize("host", [0, 2**19, 2**24])
def test_blocks_are_decoded_once_where_ram_allows(host, decodes, tmp_path):
    model, image = small_cnn(), slide(tmp_path)
    expected = gradients(model, torch.from_numpy(image[:])[None].double())
    decodes.clear()
    net = gigatrain.stream(model, tile=200, host_memory=host)
    assert_close(gradients(net, image), expected, rtol=1e-6, atol=0)
    assert (set(decodes.values()) == {1}) == (host == 2**24)
    assert (1 in decodes.values()) == (host > 0)
    assert runner_of(net).decoded.nbytes <= host
    assert runner_of(net).last_plan.decoded_bytes <= host


@pytest.mark.parametrize("tile", [200, None])
def test_the_next_image_is_decoded_ahead_into_memory_that_is_reused(tile, decodes, tmp_path):
    net = gigatrain.stream(small_cnn(), tile=tile, host_memory="16MiB")
    images, sizes = [slide(tmp_path, name) for name in "abcde"], []
    for image, upcoming in zip(images, [*images[1:], None], strict=True):
        before = decodes.copy()
        found = gradients(net, image, [upcoming] if upcoming else [])
        finish_reading_ahead()
        sizes.append(runner_of(net).decoded.nbytes)
        fresh = {name for name, _ in decodes - before}
        assert fresh == {i._name for i in (upcoming, image is images[0] and image) if i}
        assert_close(found, gradients(gigatrain.stream(net.module, host_memory=0), image))
    assert sizes[-1] == sizes[1] > 0


def test_stores_come_before_decoded_blocks(decodes, tmp_path):
    net = gigatrain.stream(small_cnn(), tile=200, host_memory="16MiB")
    gradients(net, slide(tmp_path), [image := slide(tmp_path, "b")])
    finish_reading_ahead()
    assert runner_of(net).decoded.nbytes > 2**19
    runner_of(net).decoded.limit(2**19)
    assert runner_of(net).decoded.nbytes <= 2**19
    assert_close(gradients(net, image), gradients(gigatrain.stream(net.module), image))


def test_a_damaged_next_image_fails_its_own_call_only(tmp_path):
    net, damaged = gigatrain.stream(small_cnn(), tile=200), slide(tmp_path, "b")
    damaged[:, :1, :1]
    (tmp_path / "b.tiff").write_bytes(b"")
    gradients(net, slide(tmp_path), [damaged])
    with pytest.raises(gigatrain.Error, match=r"b\.tiff"):
        net(damaged)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_gpu_with_room_holds_the_pixels_for_backward(calls, apart, decodes, tmp_path):
    model, image = small_cnn(), slide(tmp_path)
    expected = gradients(gigatrain.stream(model), image)
    net = planned_for_a_gpu(model, tile=200)
    loss = sum(net(image) for _ in range(calls)) / calls
    decodes.clear()
    assert_close(torch.autograd.grad(loss, list(net.parameters())), expected)
    assert bool(decodes) == (calls > 1)  # a later call may need the room


def test_background_is_not_decoded(decodes, tmp_path):
    path = write_slide(tmp_path / "a.tiff", np.zeros((3000, 3000), np.uint8))
    image = gigatrain.open(path, mpp=0.57, foreground=np.eye(30, dtype=np.uint8))
    everything = len(decodes)  # for the thumbnail
    decodes.clear()
    image[:]
    assert 0 < len(decodes) < 0.4 * everything
