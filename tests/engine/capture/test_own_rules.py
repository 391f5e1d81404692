"""Where the engine's result is not PyTorch's, it still does not depend on the plan."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gigatrain
from gigatrain.engine import oracle
from gigatrain.engine.capture.ops.resample import Taps
from tests.support.exact import Fn, assert_exact, picture


@pytest.mark.parametrize("noise", [nn.Dropout(0.3), Fn(lambda m, x: x * torch.randn_like(x))])
def test_tiles_and_budgets_see_the_same_noise(noise):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), noise, nn.Conv2d(3, 2, 5)).double()
    x = picture(2, 2, 31, 37)
    assert_exact(model, x, tile=7, own_rules=True)
    roomy, tiled = (oracle.step(gigatrain.stream(model, tile=t), model, (x,)) for t in (None, 7))
    assert max(d.error for d in oracle.differences(roomy, tiled)) <= oracle.TOLERANCE


def test_dropout_is_fair_and_uncorrelated():
    net = gigatrain.stream(Fn(lambda m, x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), tile=100)
    x = torch.ones(2, 4, 250, 250)
    (a, b), (later, _) = net(x), net(x)
    assert a.unique().tolist() == pytest.approx([0, 4 / 3])
    assert a.mean().item() == pytest.approx(1, abs=0.005)
    shifted = [a.roll(step, dim) for dim in range(4) for step in (1, 3)]
    for other in (b, later, a.mT, *shifted):
        assert torch.corrcoef(torch.stack([a.flatten(), other.flatten()]))[0, 1].abs() < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_is_pytorchs_unless_marked_ambiguous(mode, dtype):
    marked = total = 0
    for size in range(2, 70, 3):
        x = torch.arange(size, dtype=dtype).expand(1, 2, 3, size).contiguous()
        for length in (*range(2, 60, 2), *range(130, 260, 7)):
            taps = Taps(size, length, mode, size / length)
            picked = F.interpolate(x, (3, length), mode=mode)[0, 0, 0].long().tolist()
            assert taps.is_ambiguous or picked == taps.table[0][:, 0].tolist(), (size, length)
            marked, total = marked + taps.is_ambiguous, total + 1
    assert 0 < marked < 0.05 * total
