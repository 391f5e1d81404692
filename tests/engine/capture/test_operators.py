"""Each operator, between two convolutions, against plain PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm.layers import AttentionPoolLatent
from torch import nn
from torch.nn.utils import parametrizations

from gigatrain.engine.capture.ops import apart, ranking, table
from gigatrain.errors import Error, UnsupportedModel
from tests.support.batches import in_batches
from tests.support.exact import Fn, assert_exact, liven, picture
from tests.support.real_size import assert_streams

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*weight_norm.*deprecated", "ignore:Using padding='same'"
)

C = 4


def labels(x, ignored=False):
    classes = x.detach().argmin(1)
    return torch.where(x.detach()[:, 0] > 0.3, -100, classes) if ignored else classes


def weights(*shape):
    return torch.linspace(0.5, 2, torch.Size(shape).numel(), dtype=torch.float64).view(shape)


def shortcut_on_slices(m, x):
    """The tile of slices is deeper than the shortcut needs, since the other branch reads it too."""
    slices = x.transpose(1, 2).flatten(0, 1)

    def volume(y):
        return y.unflatten(0, (len(x), -1)).transpose(1, 2)

    return volume(m.a(slices)) + m.b(volume(slices))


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


def squeezed_in_place(x):
    return x * x.sum(1, True).squeeze_(1).transpose_(1, 2).sin().transpose_(2, 1).unsqueeze_(1)


def space_to_depth(x):
    n, c, h, w = (x := x[..., x.shape[2] % 2 :, x.shape[3] % 3 :]).shape
    blocks = x.reshape(n, c, h // 2, 2, w // 3, 3).permute(0, 1, 3, 5, 2, 4)
    return blocks.reshape(n, 6 * c, h // 2, w // 3)[:, 1::6]


def unfolded(x):
    columns = F.unfold(x, (3, 2), dilation=(1, 2), padding=(1, 0), stride=(1, 3))
    return columns[:, 1::6].unflatten(2, (x.shape[2], -1))


def mirrored_often(x):
    for dim in (2, 3, 2, 3):
        x = x.tanh() + 0.5 * x.flip(dim)
    return x


def lines(x):
    return [torch.linspace(-1, 1, size, dtype=x.dtype) for size in x.shape[2:]]


def with_grid(x, indexing="ij"):
    axes = lines(x)[:: 1 if indexing == "ij" else -1]
    return x * torch.stack(torch.meshgrid(*axes, indexing=indexing), -1).cumsum(-1)[..., -1]


def with_distances(x):
    rows, columns = lines(x)
    distance = (rows[:, None] ** 2 + columns**2).sqrt()
    both = torch.stack(torch.broadcast_tensors(rows[:, None], columns))
    return x * distance + both.repeat(2, 1, 1) + torch.outer(rows, columns)


def as_tokens(x):
    return x.flatten(2).mT


def few_queries(masked=None, **options):
    def run(x):
        keys = as_tokens(x).unflatten(2, (2, 2)).transpose(1, 2)
        heads = 4 if options.get("enable_gqa") else 2
        queries = weights(heads, 3, 2).sin().expand(len(x), -1, -1, -1)
        mask = masked and masked(x.detach().flatten(2)[:, None, :3])
        return F.scaled_dot_product_attention(queries, keys, keys.cos(), mask, **options)

    return run


def multi_head(masked=False, call=None, training=True, **options):
    def run(m, x):
        keys, queries = as_tokens(x), m.queries.expand(len(x), -1, -1)
        hidden = {"key_padding_mask": keys[..., 0] > 0.2} if masked else {}
        if masked:
            hidden["attn_mask"] = keys[..., 1:].mT.repeat_interleave(2, 0) > 0.4
        values = keys[..., : m.attention.vdim]
        if not m.attention.batch_first:
            queries, keys, values = (t.transpose(0, 1) for t in (queries, keys, values))
        return m.attention(queries, keys, values, **hidden, **call or {})

    attention = nn.MultiheadAttention(C, 2, **options).double()
    return Fn(run, attention=attention, queries=weights(3, C).sin()).train(training)


def hardest(x, **options):
    losses = F.cross_entropy(x, labels(x), reduction="none").view(-1)
    return losses.topk(len(losses) // 4, sorted=False, **options)[0].mean()


def best_instances(x):
    tokens = as_tokens(x)
    best = tokens[..., 0].topk(5).indices
    return (
        tokens.gather(1, best[..., None].expand(-1, -1, C)),
        torch.index_select(tokens[0], dim=0, index=best[0].repeat(2)),
        tokens[:, best[0] - tokens.shape[1], None, 1:],
        tokens[torch.arange(len(x))[:, None], best],
        tokens[0, best[0], 1] + tokens[:, -1].sum() + tokens[:, [3, 1]].sum(),
        tokens.take_along_dim(best[..., None], 1),
        (x > 0).flatten().index_select(0, best.flatten() * 3),
        tokens.index_select(1, torch.arange(300).flip(0) // 2 * 7 % tokens.shape[1]),
    )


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
    "shortcut": lambda: Fn(
        lambda m, x: m.a(x) + m.b(x),
        a=nn.Conv2d(C, C, 5, (2, 3), 2, padding_mode="circular"),
        b=nn.Conv2d(C, C, 1, (2, 3), groups=2),
    ),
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
    "pixel unshuffle": lambda: (
        lambda x: F.pixel_unshuffle(F.pad(x, (x.shape[3] % 2, 0) * 2), 2)[:, ::4]
    ),
    "transposed image": lambda: lambda x: F.max_pool2d(x.mT, (3, 2), 1).mT,
    "lp pool": lambda: nn.LPPool2d(2, (3, 2), 2, ceil_mode=True),
    "unfold": lambda: unfolded,
    "windows as a view": lambda: lambda x: x.unfold(2, 3, 2).unfold(1, 1, 1).sin().sum((-1, -2)),
    "space to depth": lambda: space_to_depth,
    "conv on tokens": lambda: Fn(lambda m, x: m.c(x.flatten(2)).view_as(x), c=nn.Conv1d(C, C, 1)),
    # Resampling
    **{
        f"{mode} antialiased {name}": lambda mode=mode, how=how: (
            lambda x: F.interpolate(x, mode=mode, antialias=True, **how)
        )
        for mode in ("bilinear", "bicubic")
        for name, how in {
            "x0.5": {"scale_factor": 0.5},
            "x(2, 0.15)": {"scale_factor": (2, 0.15)},
            "to a size": {"size": (31, 15), "align_corners": True},
        }.items()
    },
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
    "narrow and split": lambda: lambda x: x.narrow(2, -25, 20).split(x.shape[3] - 7, 3)[0],
    "halves": lambda: lambda x: x[..., : x.shape[3] // 2] * x[..., -(x.shape[3] // 2) :],
    "differences": lambda: (
        lambda x: x.diff(2, 2).diff(append=x[:, :, 2:, :1]).diff(1, 1, x[:, :1, 2:])
    ),
    "pixel and row": lambda: lambda x: x * x[:, :, 9, -9, None, None] + x.select(2, -1)[:, :, None],
    # Moves
    "flip": lambda: lambda x: x + x.flip(3),
    "flip all": lambda: lambda x: x * torch.flip(x, dims=[1, -2, 3]) + x.fliplr().flipud(),
    "flip tokens": lambda: lambda x: x * x.flatten(2).flip(2).view_as(x),
    "flip often": lambda: mirrored_often,
    "flip round a layer": lambda: Fn(
        lambda m, x: m.c(x) + m.c(x.flip(2, 3)).flip((2, 3)), c=nn.Conv2d(C, C, 3, padding=1)
    ),
    "turns": lambda: Fn(
        lambda m, x: sum(m.c(x.rot90(k, (2, 3))).rot90(-k, (2, 3)) for k in range(4)),
        c=nn.Conv2d(C, C, (3, 5), padding=(1, 2)),
    ),
    "roll": lambda: lambda x: x * x.roll(1, 3),
    "roll far": lambda: lambda x: x * torch.roll(x, (x.shape[2] // 3, 1, -2), (2, 1, -1)),
    "running extremes": lambda: lambda x: x.cummax(1).values + torch.cummin(x, dim=1)[0],
    "roll channels": lambda: lambda x: x.roll(1, 1),
    "cat along a side": lambda: lambda x: torch.cat([x, x[..., 0, None], x.sin()], 3),
    # Channels and shapes
    "reshaped in place": lambda: squeezed_in_place,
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
    "meshgrid": lambda: with_grid,
    "meshgrid xy": lambda: lambda x: with_grid(x, "xy"),
    "broadcast grids": lambda: with_distances,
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
    "attention to a few": lambda: (
        lambda x: F.scaled_dot_product_attention(
            as_tokens(x), *[weights(len(x), 3, C).sin()] * 2
        ).mT.reshape(x.shape)
    ),
    "small changed later": lambda: with_small_changed_later,
    # Randomness that is not on the field, and weights that are computed
    "channel dropout": lambda: nn.Dropout2d(0.3),
    "stochastic depth": lambda: (
        lambda x: x + x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.5).div_(0.5)
    ),
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv2d(C, C, 3)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Conv2d(C, C, 3)),
    "weight norm hook": lambda: nn.utils.weight_norm(nn.Conv2d(C, C, 3)),
    "spectral norm hook": lambda: nn.utils.spectral_norm(nn.Conv2d(C, C, 3)),
}

VOLUMETRIC = {
    "conv": lambda: nn.Conv3d(C, C, (1, 3, 4), (1, 2, 1), (0, 1, 2), padding_mode="replicate"),
    "shortcut": lambda: Fn(
        lambda m, x: m.a(x) + m.b(x),
        a=nn.Conv3d(C, C, 3, (1, 2, 2), 1),
        b=nn.Conv3d(C, C, 1, (1, 2, 2)),
    ),
    "shortcut on slices": lambda: Fn(
        shortcut_on_slices, a=nn.Conv2d(C, C, 1, 2), b=nn.Conv3d(C, C, 3, (1, 2, 2), 1)
    ),
    "transposed": lambda: nn.ConvTranspose3d(C, C, (2, 3, 1), (2, 2, 1), (0, 1, 0)),
    "max pool": lambda: nn.MaxPool3d(3, 2, 1, ceil_mode=True),
    "avg pool": lambda: nn.AvgPool3d(3, (1, 2, 2), 1, count_include_pad=False),
    "trilinear": lambda: nn.Upsample(scale_factor=2, mode="trilinear"),
    "trilinear to a size": lambda: nn.Upsample((20, 9, 31), mode="trilinear", align_corners=True),
    "nearest": lambda: nn.Upsample(scale_factor=(1, 2, 3)),
    "instance norm": lambda: nn.Sequential(nn.Tanh(), nn.InstanceNorm3d(C, affine=True)),
    "channel dropout": lambda: nn.Dropout3d(0.3),
    "flip, turn and roll": lambda: lambda x: x.rot90(2, (2, 4)) * x.roll(2, 3) + x.flip(3),
    "meshgrid": lambda: with_grid,
    "lp pool and differences": lambda: lambda x: F.lp_pool3d(x.tanh().diff(dim=2), 2, 2),
    "plane and voxel": lambda: lambda x: x * x[:, :, None, 4] + x[..., 1, 2, 3].sum(),
    "pyramid": lambda: (
        lambda x: (
            x * F.adaptive_max_pool3d(x, (1, 2, 3)).sum()
            + F.adaptive_avg_pool3d(x, (2, 1, 2)).std()
        )
    ),
    "ranks": lambda: lambda x: x * x.flatten(2).topk(3).values.mean() + x.median(),
    "attention pooling": lambda: lambda x: x * few_queries()(x).sum(),
    "slice by slice": lambda: (
        lambda x: (
            F.avg_pool2d(x.transpose(1, 2).flatten(0, 1), 3, 1, 1)
            .unflatten(0, (len(x), -1))
            .transpose(1, 2)
        )
    ),
}

ENDS = {
    "mean": lambda x: x.mean(-1).mean(-1),
    "global pools": lambda x: F.avg_pool2d(x, x.shape[2:]) + F.max_pool2d(x, x.shape[2:]),
    "adaptive avg": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "pyramid": lambda x: [
        pool(x, bins)
        for pool in (F.adaptive_max_pool2d, F.adaptive_avg_pool2d)
        for bins in (1, 2, (3, 7), (40, 2), (None, 3))
    ],
    "bins with ties": lambda x: F.adaptive_max_pool2d(x + (x.round() - x).detach(), (3, 2)),
    "corner beside the mean": lambda x: x[:, :, :2, :2].mean() + x.mean() + x[..., -3:, 5:8].amax(),
    "top k": lambda x: (x.flatten(2).topk(5), torch.topk(as_tokens(x), 90, 1, largest=False)),
    "top k of rows": lambda x: (x.topk(3, 2), x.topk(2), x.flatten().topk(k=7), x.topk(2, 1)),
    "best instances": best_instances,
    "GeM pooling": lambda x: (F.lp_pool2d(x.abs(), 3, x.shape[2:]), F.lp_pool2d(x, 2, x.shape[2:])),
    "hardest quarter": lambda x: (hardest(x), hardest(x, largest=False)),
    "sum of the top tenth": lambda x: x.flatten(2).topk(x[0, 0].numel() // 10).values.sum(-1),
    "median": lambda x: (x.median(), x.flatten(2).median(2), x.median(1)),
    "kth value": lambda x: as_tokens(x).kthvalue(100, 1, keepdim=True),
    "any and all": lambda x: (
        x.mean(),
        (x > 1).any(),
        (x > -1).all(3),
        x.relu().count_nonzero((2, 3)),
    ),
    "few queries": few_queries(scale=3),
    "few queries, masked": few_queries(lambda x: x > torch.tensor([[0], [-1], [99]])),
    "few queries, biased": few_queries(lambda x: x * 3, enable_gqa=True),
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

# Whole layers that end in small values.
HEADS = {
    "multi-head": lambda: multi_head(call={"average_attn_weights": False}, vdim=3),
    "multi-head, masked": lambda: multi_head(True, batch_first=True, dropout=0.5, training=False),
    "multi-head, no weights": lambda: multi_head(True, {"need_weights": False}, bias=False),
    "latent attention": lambda: Fn(
        lambda m, x: m.pool(as_tokens(x)), pool=AttentionPoolLatent(C, num_heads=2, latent_len=2)
    ),
}


def unallocated(*shape):
    return nn.Parameter(torch.zeros((), dtype=torch.float64).expand(shape))


# The rows with a weight for every pixel, which is held whole, as they are at real size.
PER_PIXEL = {
    "cat with a small": lambda: lambda x: torch.cat([x[:, 1:], weights(1, 1, *x.shape[2:])], 1),
    "weight per pixel": lambda: Fn(lambda m, x: x * m.gain, gain=unallocated(60000, 60000)),
    "layer norm over all": lambda: Fn(
        lambda m, x: F.layer_norm(x, m.gain.shape, m.gain), gain=unallocated(C, 60000, 60000)
    ),
}

NOT_LOCAL = {
    "view of a permuted map": lambda x: x.permute(0, 2, 3, 1).cumsum(1).permute(0, 3, 1, 2),
    "norm of a matrix": lambda x: x / torch.linalg.norm(x, 1, (2, 3), True),
    "cumsum": lambda x: x.cumsum(2),
    "roll of the flattened": lambda x: x.roll(3),
    "sort": lambda x: x.flatten(2).sort().values.view_as(x),
    "median of each row": lambda x: x * x.median(3, True).values,
    "unpooled": lambda x: F.max_unpool2d(*F.max_pool2d(x[..., 1:], 2, return_indices=True), 2),
    "grid sample": lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False),
    "with its own quarter turn": lambda x: (y := x[..., : x.shape[2]]) * y.rot90(1, (2, 3)),
    "fold": lambda x: F.fold(F.unfold(x, 3), x.shape[2:], 3),
    "class token": lambda x: x * torch.cat([weights(len(x), 1, C), as_tokens(x)], 1).std(),
    "fft": lambda x: torch.fft.fft2(x).abs(),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.flatten(2).mT] * 3).mT.reshape(
        x.shape
    ),
    "outer product": lambda x: (x.flatten(2).mT @ x.flatten(2)).mean(1).view_as(x[:, :1]) * x,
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


@pytest.fixture
def as_if_large(monkeypatch):
    """A small image takes the paths of a large one."""
    monkeypatch.setattr(apart, "NEAR", {2: 6, 3: 6})
    monkeypatch.setattr(ranking, "FEW", 100)
    monkeypatch.setattr(table, "LARGE", 1000)


@pytest.mark.parametrize("name", PLANAR)
def test_planar(name, request):
    x = picture(2, 2, 31, 37)
    model = prepared(sandwich(PLANAR[name]()), x)
    with in_batches():
        assert_exact(model, x, tile=5)
    request.getfixturevalue("as_if_large")
    assert_exact(model, x, tile=14)


@pytest.mark.parametrize("name", VOLUMETRIC)
def test_volumetric(name, as_if_large):
    x = picture(2, 2, 11, 13, 15)
    assert_exact(prepared(sandwich(VOLUMETRIC[name](), nn.Conv3d), x), x, tile=5)


@pytest.mark.parametrize("name", ENDS)
def test_reductions_and_losses(name, as_if_large):
    x = picture(2, 2, 31, 37)
    model = prepared(sandwich(ENDS[name], end=False), x)
    assert_exact(model, x, tile=14)
    with in_batches():
        assert_exact(model, x, tile=9)


@pytest.mark.parametrize("name", HEADS)
def test_heads(name):
    x = picture(2, 2, 31, 37)
    assert_exact(prepared(sandwich(HEADS[name](), end=False), x), x, tile=9)


AT_REAL_SIZE = {
    **{f"2D {n}": lambda n=n: sandwich(PLANAR[n]()) for n in PLANAR if n not in PER_PIXEL},
    **{f"3D {n}": lambda n=n: sandwich(VOLUMETRIC[n](), nn.Conv3d) for n in VOLUMETRIC},
    **{f"2D end {n}": lambda n=n: sandwich(ENDS[n], end=False) for n in ENDS},
    **{f"2D head {n}": lambda n=n: sandwich(HEADS[n](), end=False) for n in HEADS},
}


@pytest.mark.parametrize("name", AT_REAL_SIZE)
def test_at_real_size(name):
    extent = (60000, 60000) if name.startswith("2D") else (1500, 1536, 1600)
    # The median's row has three results, and each computes the first layer for itself.
    assert_streams(AT_REAL_SIZE[name]().double(), 2, *extent, work=5 if "median" in name else 4)


@pytest.mark.parametrize("name", PER_PIXEL)
def test_a_weight_for_every_pixel_counts_against_the_budget(name):
    with pytest.raises(Error, match="at least"):
        assert_streams(sandwich(PER_PIXEL[name]()).double(), 2, 60000, 60000)


@pytest.mark.parametrize("name", NOT_LOCAL)
def test_what_is_not_local_is_refused_at_real_size(name, caplog):
    with pytest.raises(UnsupportedModel, match=r"layer inner .*(input whole|pixel is paired)"):
        assert_streams(sandwich(NOT_LOCAL[name]).double(), 2, 60000, 60000)
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("name", NOT_LOCAL)
def test_what_is_not_local_is_gathered(name):
    x = picture(2, 2, 31, 37)
    assert_exact(prepared(sandwich(NOT_LOCAL[name]), x), x, tile=9, gathers=True)


def test_one_axis():
    x = picture(2, 2, 101)
    model = nn.Sequential(nn.Conv1d(2, 3, 5, 2), nn.MaxPool1d(3, 2), nn.ConvTranspose1d(3, 2, 4, 2))
    assert assert_exact(model.double(), x, tile=16).sweeps[-1].grid == (7,)
    assert_streams(model, 2, 60000**2)
