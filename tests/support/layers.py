"""Hypothesis strategies that draw layers."""

import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from tests.support.exact import Fn

C = 2


@st.composite
def layer(draw, rank, depth=0):
    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    def pick(*options):
        return draw(st.sampled_from(options))

    def part(name):
        return getattr(nn, f"{name}{rank}d")

    kinds = "conv conv transposed pool resample pad crop norm pointwise".split()
    kind = pick(*kinds, *["branch", "branch"] * (depth < 2))
    if kind == "conv":
        mode = pick("zeros", "zeros", "reflect", "replicate", "circular")
        return part("Conv")(
            C, C, each(1, 4), each(1, 3), each(0, 3), each(1, 2), pick(1, C), True, mode
        )
    if kind == "transposed":
        stride, dilation = each(1, 3), each(1, 2)
        extra = tuple(
            draw(st.integers(0, max(s, d) - 1)) for s, d in zip(stride, dilation, strict=True)
        )
        return part("ConvTranspose")(C, C, each(1, 4), stride, each(0, 2), extra, dilation=dilation)
    if kind == "pool":
        kernel = each(1, 4)
        window = kernel, each(1, 3), tuple(draw(st.integers(0, k // 2)) for k in kernel)
        if draw(st.booleans()):
            return part("MaxPool")(*window, ceil_mode=draw(st.booleans()))
        return part("AvgPool")(*window, draw(st.booleans()), draw(st.booleans()))
    if kind == "resample":
        mode = pick(
            "nearest", "nearest-exact", *{2: ("bilinear", "bicubic"), 3: ("trilinear",)}[rank]
        )
        corners = None if mode.startswith("nearest") else draw(st.booleans())
        if draw(st.booleans()):
            return nn.Upsample(each(3, 30), mode=mode, align_corners=corners)
        factors = tuple(pick(0.5, 0.7, 1.0, 1.5, 2.0) for _ in range(rank))
        return nn.Upsample(None, factors, mode, corners)
    if kind == "pad":
        amounts = each(-2, 6) + each(-2, 6)
        return Fn(lambda m, x: F.pad(x, amounts, value=0.3))
    if kind == "crop":
        index = (..., *map(slice, each(0, 3), [-i or None for i in each(0, 3)], each(1, 2)))
        return Fn(lambda m, x: x[index])
    if kind == "norm":
        return pick(part("BatchNorm"), part("InstanceNorm"), lambda c: nn.GroupNorm(1, c))(C)
    if kind == "pointwise":
        return pick(nn.Tanh, nn.SiLU, nn.PReLU, nn.Dropout)()

    def branch(m, x):
        mode = "bilinear" if rank == 2 else "trilinear"
        return x.tanh() + F.interpolate(m.side(x), x.shape[2:], mode=mode)

    side = draw(st.lists(layer(rank, depth + 1), min_size=1, max_size=2))
    return Fn(branch, side=nn.Sequential(*side))
