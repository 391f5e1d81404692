"""Flips, turns, crops and the foreground of an `Image`, against NumPy and through `stream`."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import gigatrain
from gigatrain.engine.stream import runner_of
from gigatrain.images.formats._tiff_tiles import TiffLevel
from tests.support.slides import noise, write_slide

BOX = np.s_[..., 9:109, 30:171]
# Each as a change of an image, and of an array whose last axes are spatial.
MOVES = {
    "flip": (lambda i: i.flip(-1), lambda a: np.flip(a, -1)),
    "flip both": (lambda i: i.flip((1, 2)), lambda a: np.flip(a, (-2, -1))),
    "turn": (lambda i: i.rot90(), lambda a: np.rot90(a, 1, (-2, -1))),
    "turn back": (lambda i: i.rot90(-1), lambda a: np.rot90(a, -1, (-2, -1))),
    "crop": (lambda i: i.crop((9, 30), (100, 141)), lambda a: a[BOX]),
    "all": (
        lambda i: i.crop((9, 30), (100, 141)).rot90().flip(2),
        lambda a: np.flip(np.rot90(a[BOX], 1, (-2, -1)), -1),
    ),
}
each_move = pytest.mark.parametrize(("move", "expected"), MOVES.values(), ids=MOVES)
MASK = np.zeros((10, 12), bool)
MASK[1:4, 2:5] = MASK[8, 10] = True


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("slide") / "slide.tif", noise(160, 192, 3))


@pytest.fixture
def slide(path):
    return gigatrain.open(path, foreground=MASK)


@each_move
def test_values_before_and_after_normalizing(slide, move, expected):
    statistics = (0.4, 0.5, 0.6), 0.2
    assert np.array_equal(pickle.loads(pickle.dumps(move(slide)))[:], expected(slide[:]))
    wanted = expected(slide.normalized(*statistics)[:])
    for image in move(slide).normalized(*statistics), move(slide.normalized(*statistics)):
        assert np.array_equal(image[:], wanted)
        assert np.array_equal(image[:, 70:5:-3, 11::7], wanted[:, 70:5:-3, 11::7])
        assert image.stored.dtype == np.uint8
        assert isinstance(image.reader().base, TiffLevel)


@each_move
def test_the_foreground_moves_along_and_decodes_nothing(slide, move, expected, monkeypatch):
    monkeypatch.setattr(TiffLevel, "_decode", lambda *_: pytest.fail("pixels were decoded"))
    wanted = expected(np.kron(MASK, np.ones((1, 16, 16), bool)))
    for mask in move(slide.normalized(0, 1)).foreground, move(slide.foreground):
        assert mask.dtype == bool and np.array_equal(mask[:], wanted)
        assert np.array_equal(mask[0, ::-8, 3::16], wanted[0, ::-8, 3::16])
        assert np.array_equal(mask.normalized(0, 1)[:], wanted)


def test_without_skipping_all_is_foreground(path):
    assert np.array_equal(gigatrain.open(path).foreground[0, ::16, ::16], np.ones((10, 12)))


@pytest.mark.parametrize("axes", [(1, 2), (3, 1), (-2, -1)])
@pytest.mark.parametrize("k", range(-1, 5))
def test_a_volume_and_its_spacing(k, axes, tmp_path):
    values = np.arange(5 * 6 * 7, dtype=np.int16).reshape(1, 5, 6, 7)
    np.save(tmp_path / "volume.npy", values)
    volume = gigatrain.open(tmp_path / "volume.npy", source_spacing=(0.5, 0.6, 0.7))
    turned = volume.rot90(k, axes).flip(axes[0])
    assert np.array_equal(turned[:], np.flip(np.rot90(values, k, axes), axes[0]))
    assert turned.spacing == tuple(size / 10 for size in turned.shape[1:])
    assert turned.crop((1, 2, 3), (2, 2, 2)).spacing == turned.spacing


def test_ranks_can_tell_moves_apart(slide):
    identities = [move(slide.normalized(0, 1)).identity for move, _ in MOVES.values()]
    assert identities == [move(slide).normalized(0, 1).identity for move, _ in MOVES.values()]
    elsewhere = slide.crop((8, 30), (100, 141)).normalized(0, 1).identity
    assert len({*identities, elsewhere, slide.normalized(0, 1).identity}) == len(MOVES) + 2
    drawn = slide.crop(np.array([9, 30]), np.array([100, 141])).normalized(0, 1)
    assert repr(drawn.identity) in map(repr, identities)


@each_move
def test_through_stream(slide, move, expected):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 2, 3, 2), nn.AdaptiveAvgPool2d(2)
    ).double()
    net, image = gigatrain.stream(model, tile=32), move(slide.normalized(0.5, 0.25))
    pixels = torch.from_numpy(expected(slide[:]).copy())[None].double()
    results = []
    for output in net(image), model((pixels / 255 - 0.5) / 0.25):
        results.append((output, *torch.autograd.grad(output.square().sum(), model.parameters())))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-12)
    assert min(runner_of(net).last_plan.sweeps[0].grid) > 1
    corner = [(np.array([0]), np.array([1]))] * 2
    assert image.blank(corner).item() != image.foreground[0, 0, 0]


@pytest.mark.parametrize(
    ("move", "cause"),
    [
        (lambda i: i.flip(0), "axis 0 is the channels"),
        (lambda i: i.flip(3), "spatial axes 1 to 2"),
        (lambda i: i.rot90(1, (1, -2)), "at most once"),
        (lambda i: i.rot90(1, (1,)), "Give two"),
        (lambda i: i.crop((0, 0), 5), "one number for each"),
        (lambda i: i.crop((-1, 0), (5, 5)), "reaches outside"),
        (lambda i: i.crop((0, 100), (5, 93)), "reaches outside"),
        (lambda i: i.crop((0, 0), (5, 0)), "empty"),
    ],
)
def test_refusals(slide, move, cause):
    with pytest.raises(gigatrain.Error, match=cause):
        move(slide)
