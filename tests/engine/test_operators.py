"""Each operator, between two convolutions, against plain PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from tests.engine.exact import Fn, assert_exact, liven, picture

C = 4


def labels(x, ignored=False):
    classes = x.detach().argmin(1)
    return torch.where(x.detach()[:, 0] > 0.3, -100, classes) if ignored else classes


def weights(*shape):
    return torch.linspace(0.5, 2, torch.Size(shape).numel(), dtype=torch.float64).view(shape)


def in_place(x):
    y = x * 2
    y += x.sin()
    y.mul_(x).clamp_(max=0.5).sub_(0.1).relu_()
    return F.silu(F.leaky_relu_(y - 0.2) * x, inplace=True)


def scattered_one_hot(x):
    zeros = torch.zeros(x.shape, dtype=x.dtype)
    return zeros.scatter_(1, labels(x)[:, None], 1) * x


def accumulated(x):
    total = x.new_zeros(x.shape)
    total += x
    total += x.tanh()
    return total


def dice(x):
    p, t = x.softmax(1).view(-1), F.one_hot(labels(x), C).movedim(-1, 1).reshape(-1).to(x)
    return 1 - 2 * (p * t).sum() / (p.square().sum() + t.sum())


def attention_pooling(x):
    flat = x.flatten(2)
    return torch.bmm(flat[:, :2].softmax(-1), flat.transpose(1, 2))


def grn(x):
    norms = x.permute(0, 2, 3, 1).norm(p=2, dim=(1, 2), keepdim=True)
    return (x.permute(0, 2, 3, 1) * norms / norms.mean(-1, keepdim=True)).permute(0, 3, 1, 2)


def shuffled(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w)


def tokens(x):
    flat = F.layer_norm(x.flatten(2).transpose(1, 2), (C,)) @ weights(C, C).sin()
    return flat.transpose(1, 2).reshape(x.shape)


def with_small_changed_later(x):
    gain = x.mean((2, 3), keepdim=True) + 1
    y = x + gain
    gain.view(-1).add_(3)
    return y * gain


def written(write):
    def run(m, x):
        x = x * 1
        write(x)
        return x

    return lambda: Fn(run)


def looked_up(look):
    return lambda: Fn(
        lambda m, x: x + look(m.table, (x[:, 0] > 0).long()).movedim(-1, 1), table=torch.randn(2, C)
    )


PLANAR = {
    # Other ways to write a call
    "NumPy's names": lambda: Fn(lambda m, x: x - x.amax(axis=1, keepdims=True) + x.softmax(axis=1)),
    "NumPy's integers": lambda: Fn(lambda m, x: F.max_pool2d(x, np.int64(3), np.int64(2))),
    "split by name": lambda: Fn(lambda m, x: torch.cat(x.tensor_split(sections=2, dim=1)[::-1], 1)),
    "norm of channels": lambda: Fn(lambda m, x: x / torch.linalg.norm(x, dim=1, keepdim=True)),
    "set by mask": written(lambda x: x.__setitem__(x < 0, 0.5)),
    "set a channel": written(lambda x: x.__setitem__((slice(None), 1), x[:, 0] * 2)),
    "set channels": written(lambda x: x.__setitem__((slice(None), slice(1, 3)), 2)),
    "zero and fill": lambda: Fn(lambda m, x: x + (x * 1).zero_() + (x * 1).fill_(value=2)),
    "changed mean": lambda: Fn(lambda m, x: x * torch.var_mean(x, (2, 3), keepdim=True)[1].add_(1)),
    "table": looked_up(lambda table, index: table[index]),
    "embedding": looked_up(lambda table, index: F.embedding(index, table)),
    # Windows
    "conv 3x5": lambda: nn.Conv2d(C, C, (3, 5), padding=(1, 2)),
    "conv even, strided": lambda: nn.Conv2d(C, C, (4, 2), (2, 1), (1, 0)),
    "conv stride over kernel": lambda: nn.Conv2d(C, C, 1, 3),
    "conv dilated, grouped": lambda: nn.Conv2d(C, C, 3, 2, 3, dilation=(3, 2), groups=2),
    "conv same, even": lambda: nn.Conv2d(C, C, (4, 2), padding="same", dilation=(1, 3)),
    "conv valid": lambda: nn.Conv2d(C, C, 5, padding="valid"),
    "conv mostly padding": lambda: nn.Conv2d(C, C, 2, 2, 15),
    "conv reflect": lambda: nn.Conv2d(C, C, 5, 2, 3, padding_mode="reflect"),
    "conv replicate": lambda: nn.Conv2d(C, C, 5, padding=2, padding_mode="replicate"),
    "conv circular": lambda: nn.Conv2d(C, C, 5, padding=(2, 3), padding_mode="circular"),
    "transposed": lambda: nn.ConvTranspose2d(C, C, 3, 2, 1, output_padding=1),
    "transposed gaps": lambda: nn.ConvTranspose2d(C, C, (1, 2), 3, output_padding=(2, 1)),
    "transposed dilated": lambda: nn.ConvTranspose2d(C, C, 3, 1, 2, 2, groups=2, dilation=3),
    "max pool": lambda: nn.MaxPool2d(3, 2, 1),
    "max pool ceil": lambda: nn.MaxPool2d((3, 2), (2, 3), (1, 0), dilation=2, ceil_mode=True),
    "avg pool": lambda: nn.AvgPool2d(3, 2, 1),
    "avg pool ceil": lambda: nn.AvgPool2d((4, 3), 3, 1, ceil_mode=True, count_include_pad=False),
    "avg pool ceil, counted": lambda: nn.AvgPool2d(4, 3, 2, ceil_mode=True),
    "adaptive avg, fine": lambda: nn.AdaptiveAvgPool2d((17, None)),
    "adaptive max, fine": lambda: nn.AdaptiveMaxPool2d((9, 13)),
    "pixel shuffle": lambda: nn.Sequential(nn.Conv2d(C, 9 * C, 1), nn.PixelShuffle(3)),
    "pixel unshuffle": lambda: lambda x: F.pixel_unshuffle(x[..., 1:, 1:], 2)[:, ::4],
    "transposed image": lambda: lambda x: F.max_pool2d(x.mT, (3, 2), 1).mT,
    # Resampling
    **{
        f"{mode} {name}": lambda mode=mode, how=how: nn.Upsample(mode=mode, **how)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        for name, how in {
            "x2": {"scale_factor": 2},
            "x(4, 1)": {"scale_factor": (4, 1)},
            "x3": {"scale_factor": 3},
            "x1.7": {"scale_factor": 1.7},
            "x0.6 recomputed": {"scale_factor": 0.6, "recompute_scale_factor": True},
            "to a size": {"size": (53, 20)},
        }.items()
    },
    "bilinear corners": lambda: nn.UpsamplingBilinear2d(scale_factor=2),
    "bicubic corners": lambda: nn.Upsample((50, 17), mode="bicubic", align_corners=True),
    "area": lambda: nn.Upsample((11, 19), mode="area"),
    # Pad and crop
    "pad constant": lambda: lambda x: F.pad(x, (14, -3, -2, 5), value=0.7),
    "pad channels": lambda: lambda x: F.pad(x[:, 1:], (0, 1, 0, 0, 1, 0)),
    "pad reflect": lambda: nn.ReflectionPad2d((20, 1, 0, 17)),
    "pad replicate": lambda: nn.ReplicationPad2d((20, 1, 0, 17)),
    "crop": lambda: lambda x: x[:, :, 3:-2, 1::2],
    "shifted product": lambda: lambda x: x[..., 2:, :-1] * x[..., :-2, 1:],
    "narrow and split": lambda: lambda x: x.narrow(2, -25, 20).split(30, 3)[0],
    # Channels and shapes
    "cat": lambda: lambda x: torch.cat([x[:, 2:].sin(), x[:, :2]], 1),
    "cat with a small": lambda: lambda x: torch.cat([x[:, 1:], weights(2, 1, *x.shape[2:])], 1),
    "chunk": lambda: lambda x: torch.cat(x.chunk(2, 1)[::-1], dim=1),
    "stack": lambda: lambda x: torch.stack([x, x.cos()]).sum(0),
    "unbind": lambda: lambda x: torch.stack(x.unbind(1)[::-1], 1),
    "index list": lambda: lambda x: x[:, [2, 0, 1, 1]],
    "index with None": lambda: lambda x: x * x[:, 0, None],
    "channel shuffle": lambda: nn.ChannelShuffle(2),
    "shuffle by views": lambda: shuffled,
    "tokens": lambda: tokens,
    "linear": lambda: Fn(lambda m, x: m.fc(x.movedim(1, -1)).movedim(-1, 1), fc=nn.Linear(C, C)),
    "einsum per pixel": lambda: lambda x: torch.einsum("nc...,dc->nd...", x, weights(C, C).cos()),
    "softmax": lambda: nn.Softmax(1),
    "channel statistics": lambda: lambda x: x * x.max(1, True)[0] + x.std(1, keepdim=True),
    "normalize": lambda: F.normalize,
    "prelu": lambda: nn.PReLU(C),
    "local response": lambda: nn.LocalResponseNorm(3, 0.5),
    "repeat channels": lambda: lambda x: x[:, :2].repeat(1, 2, 1, 1) + x[:, :1].expand_as(x),
    "flip channels": lambda: lambda x: x.flip(1).cumsum(1),
    # Pointwise
    "activations": lambda: lambda x: F.gelu(x) + F.hardswish(x) + F.mish(x) + F.logsigmoid(x),
    "arithmetic": lambda: lambda x: (1 - x) ** 2 / (2 + x.abs()) + 3 / (x.exp() + 1) - x % 0.3,
    "masks": lambda: lambda x: torch.where(x > 0, x, 0.1 * x).masked_fill(x < -1, 2) * (x < 1),
    "in place": lambda: in_place,
    "detach": lambda: lambda x: x * x.detach() + x.data,
    "constants": lambda: lambda x: x * torch.ones_like(x) + torch.full_like(x, 2).type_as(x),
    "accumulated": lambda: accumulated,
    "one-hot by scatter": lambda: scattered_one_hot,
    "weight per row": lambda: lambda x: x * weights(x.shape[2], 1),
    "weight per pixel": lambda: Fn(lambda m, x: x * m.gain, gain=weights(31, 37)),
    # Whole-image statistics
    "batch norm, frozen": lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm2d(C)).eval(),
    "batch norm, folded": lambda: nn.BatchNorm2d(C).eval(),
    "batch norm": lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm2d(C)),
    "batch norm, cumulative": lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm2d(C, momentum=None)),
    "batch norm, twice": lambda: Fn(lambda m, x: m.bn(m.bn(x.tanh()).exp()), bn=nn.BatchNorm2d(C)),
    "instance norm": lambda: nn.Sequential(nn.Tanh(), nn.InstanceNorm2d(C, 1e-5, 0.2, True, True)),
    "group norm": lambda: nn.GroupNorm(2, C),
    "layer norm over all": lambda: nn.LayerNorm((C, 31, 37)),
    "squeeze and excite": lambda: lambda x: x * x.mean((2, 3), True).sigmoid().expand_as(x),
    "pooled and enlarged": lambda: (
        lambda x: x + F.interpolate(F.adaptive_avg_pool2d(x, (2, 3)), x.shape[2:], mode="bilinear")
    ),
    "strip pooling": lambda: lambda x: x * x.mean(2, True) + x.amax(3, True),
    "grn": lambda: grn,
    "softmax over space": lambda: lambda x: x.flatten(2).softmax(2).view_as(x) * x * 100,
    "small changed later": lambda: with_small_changed_later,
    # Randomness that is not on the field, and weights that are computed
    "channel dropout": lambda: nn.Dropout2d(0.3),
    "stochastic depth": lambda: lambda x: x + x * x.new_empty(2, 1, 1, 1).bernoulli_(0.5).div_(0.5),
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv2d(C, C, 3)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Conv2d(C, C, 3)),
    "weight norm hook": lambda: nn.utils.weight_norm(nn.Conv2d(C, C, 3)),
    "spectral norm hook": lambda: nn.utils.spectral_norm(nn.Conv2d(C, C, 3)),
}

VOLUMETRIC = {
    "conv": lambda: nn.Conv3d(C, C, (1, 3, 4), (1, 2, 1), (0, 1, 2), padding_mode="replicate"),
    "transposed": lambda: nn.ConvTranspose3d(C, C, (2, 3, 1), (2, 2, 1), (0, 1, 0)),
    "max pool": lambda: nn.MaxPool3d(3, 2, 1, ceil_mode=True),
    "avg pool": lambda: nn.AvgPool3d(3, (1, 2, 2), 1, count_include_pad=False),
    "trilinear": lambda: nn.Upsample(scale_factor=2, mode="trilinear"),
    "trilinear to a size": lambda: nn.Upsample((20, 9, 31), mode="trilinear", align_corners=True),
    "nearest": lambda: nn.Upsample(scale_factor=(1, 2, 3)),
    "instance norm": lambda: nn.Sequential(nn.Tanh(), nn.InstanceNorm3d(C, affine=True)),
    "channel dropout": lambda: nn.Dropout3d(0.3),
    "slice by slice": lambda: (
        lambda x: (
            F.avg_pool2d(x.transpose(1, 2).flatten(0, 1), 3, 1, 1)
            .unflatten(0, (2, -1))
            .transpose(1, 2)
        )
    ),
}

ENDS = {
    "mean": lambda x: x.mean(-1).mean(-1),
    "global pools": lambda x: F.avg_pool2d(x, x.shape[2:]) + F.max_pool2d(x, x.shape[2:]),
    "adaptive avg": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "max with ties": lambda x: F.adaptive_max_pool2d(x + (x.round() - x).detach(), 1),
    "amax with ties": lambda x: (x + (x.round() - x).detach()).amax((2, 3)),
    "max of all": lambda x: (x.max(), x.min(), x.argmax(), x.flatten(1).min(1)),
    "moments": lambda x: (x.var(), x.std((0, 2, 3)), torch.var_mean(x, (2, 3), correction=0)),
    "norms": lambda x: (x.norm(), x.norm(1, (2, 3)), torch.linalg.vector_norm(x, 3, (1, 2, 3))),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "counts": lambda x: x.sum((2, 3)) / (x > 0).sum((2, 3)),
    "attention pooling": attention_pooling,
    "gram matrix": lambda x: torch.einsum("nchw,ndhw->ncd", x, x),
    "dice": dice,
    "cross entropy": lambda x: F.cross_entropy(x, labels(x, ignored=True)),
    "cross entropy, weighted": lambda x: F.cross_entropy(
        x, labels(x, ignored=True), weights(C), label_smoothing=0.1
    ),
    "cross entropy, soft": lambda x: F.cross_entropy(x, x.flip(1).softmax(1), weights(C)),
    "cross entropy, flat": lambda x: F.cross_entropy(
        x.movedim(1, -1).reshape(-1, C), labels(x).view(-1), reduction="sum"
    ),
    "nll": lambda x: F.nll_loss(x.log_softmax(1), labels(x), weights(C)),
    "l1, mse, huber": lambda x: [f(x, x.cos()) for f in (F.l1_loss, F.mse_loss, F.huber_loss)],
    "bce": lambda x: F.binary_cross_entropy_with_logits(
        x, (x > 0.2).to(x), pos_weight=weights(C, 1, 1)
    ),
    "kl": lambda x: F.kl_div(x.log_softmax(1), x.flip(1).softmax(1), reduction="batchmean"),
    "dict of maps": lambda x: {"fine": x, "coarse": F.avg_pool2d(x, 4), "note": "text"},
}

NOT_LOCAL = {
    "view of a permuted map": lambda x: x.permute(0, 2, 3, 1).cumsum(1).permute(0, 3, 1, 2),
    "norm of a matrix": lambda x: x / torch.linalg.norm(x, 1, (2, 3), True),
    "cumsum": lambda x: x.cumsum(2),
    "flip": lambda x: x + x.flip(3),
    "roll": lambda x: x.roll(3, 2),
    "fft": lambda x: torch.fft.fft2(x).abs(),
    "cat along a side": lambda x: torch.cat([x, x.sin()], 3),
    "antialias": lambda x: F.interpolate(x, (12, 15), mode="bilinear", antialias=True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.flatten(2).mT] * 3).mT.reshape(
        x.shape
    ),
    "outer product": lambda x: (x.flatten(2).mT @ x.flatten(2)).mean(1).view(2, 1, 31, 37) * x,
}


def sandwich(middle, conv=nn.Conv2d, end=True):
    def run(m, x):
        x = m.middle(m.first(x))
        return m.last(x) if end else x

    parts = {"last": conv(C, 3, 3, padding=1)} if end else {}
    return Fn(run, first=conv(2, C, 3, padding=1), middle=middle, **parts)


def prepared(model, x):
    modes = [(part, part.training) for part in model.modules()]
    liven(model, x.detach())
    for part, training in modes:
        part.training = training
    return model


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", PLANAR)
def test_planar(name):
    x = picture(2, 2, 31, 37)
    model = prepared(sandwich(PLANAR[name]()), x)
    for tile in (5, 14):
        assert_exact(model, x, tile=tile)


@pytest.mark.parametrize("name", VOLUMETRIC)
def test_volumetric(name):
    x = picture(2, 2, 11, 13, 15)
    assert_exact(prepared(sandwich(VOLUMETRIC[name](), nn.Conv3d), x), x, tile=5)


@pytest.mark.parametrize("name", ENDS)
def test_reductions_and_losses(name):
    x = picture(2, 2, 31, 37)
    assert_exact(prepared(sandwich(ENDS[name], end=False), x), x, tile=9)


@pytest.mark.parametrize("name", NOT_LOCAL)
def test_what_is_not_local_is_gathered(name):
    x = picture(2, 2, 31, 37)
    assert_exact(prepared(sandwich(NOT_LOCAL[name]), x), x, tile=9, gathers=True)


def test_one_axis():
    x = picture(2, 2, 101)
    model = nn.Sequential(nn.Conv1d(2, 3, 5, 2), nn.MaxPool1d(3, 2), nn.ConvTranspose1d(3, 2, 4, 2))
    assert assert_exact(model.double(), x, tile=16).sweeps[-1].grid == (7,)
