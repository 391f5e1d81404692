"""The pooling above a backbone: attention heads, and standardized features."""

import torch
from torch import nn
from torch.testing import assert_close

from gigatrain.engine import oracle
from gigatrain.models.classifier import Classifier
from gigatrain.models.tiny import tiny
from tests.support.classifiers import vit


def test_each_head_is_a_softmax_over_the_foreground_patches():
    net, x = vit(heads=4)[0].double(), torch.randn(1, 3, 70, 100).double()
    nn.init.normal_(net.attention.score.weight)
    x[..., 32:, :64] = net.foreground.level / 3
    features, mask = net.encode(x)
    assert mask[0, 0].tolist() == [[1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 1, 1]]
    keep = mask.flatten() > 0
    weights = net.attention(features).log().flatten(2)[0][:, keep].softmax(1)
    parts = features.flatten(2)[0][:, keep].chunk(4)
    pooled = torch.cat([part @ weight for part, weight in zip(parts, weights, strict=True)])
    maps = net.maps(x, 16)
    vector, totals = maps.summary.split([net.width, 4], 1)
    heat = net.relative(maps, totals / maps.foreground)[0]
    assert_close(vector[0], pooled)
    assert_close(net.pool(features, mask), maps.summary)
    assert_close(net(x)[0], net.head(pooled))
    assert_close(heat.flatten()[keep], weights.mean(0) * keep.sum())
    assert heat.flatten()[~keep].isnan().all() and maps.spans == [70 / 32, 100 / 32]


def test_several_heads_stream_exactly_in_one_pass():
    net = Classifier(tiny(), 64, 2, "attention", heads=4, standardize=True).double()
    x = torch.randn(1, 3, 101, 139).double()
    net.standardize.fit(net.moments(x).detach())
    comparison = oracle.compare(net, (x,), tile=40)
    assert comparison.error < 1e-9 and not comparison.plan.gathered
    assert [sweep.tiles > 1 for sweep in comparison.plan.sweeps] == [True]


def test_standardizing_uses_the_foreground_and_spares_dead_channels():
    features, mask = 100 + torch.randn(1, 3, 9, 9), (torch.rand(1, 1, 9, 9) > 0.5).float()
    features[:, 2] = 0
    net = Classifier(nn.Identity(), 3, 2, "mean", lambda *_: mask, standardize=True)
    layer = net.standardize
    layer.fit(net.moments(features))
    kept = layer(features).flatten(2)[0][:2, mask.flatten() > 0]
    assert_close(kept.mean(1), torch.zeros(2), atol=1e-4, rtol=0)
    assert_close(kept.std(1, correction=0), torch.ones(2))
    assert layer.std[2] > 0.01
