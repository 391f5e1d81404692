"""Operators that read a feature map from far away, or rank its values."""

import torch
import torch.nn.functional as F

RESIZES = {
    "wide bins": lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
    "narrow bins": lambda x: F.adaptive_avg_pool2d(x, (9, 13)),
    "maximum of bins": lambda x: F.adaptive_max_pool2d(x, (2, 3)),
    "one axis": lambda x: F.interpolate(x, (31, 50), mode="bilinear"),
    "bilinear": lambda x: F.interpolate(x, (70, 50), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (31, 50), mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, (13, 5), mode="bilinear", antialias=True),
    "roll": lambda x: x.roll((1, -3), (2, 3)),
    "top k": lambda x: x.flatten(2).topk(3),
    "bottom k": lambda x: x.flatten(2).topk(3, largest=False),
    "bottom share": lambda x: x.flatten(2).topk(200, largest=False).values.mean(2),
    "picked": lambda x: x.flatten(2)[..., torch.tensor([0, 38, -1])],
    "median": lambda x: x.flatten(2).median(2),
    "kth value": lambda x: (x.flatten(2).kthvalue(1), x.flatten(2).kthvalue(31 * 37)),
}
FAR_READS = {
    "flip": lambda x: x + x.flip(2, 3),
    "roll": lambda x: x + x.roll((1, -1), (2, 3)),
    "corner": lambda x: x[..., :2, :2].mean() + x.mean() + x[..., 9, 9],
    "few of the largest": lambda x: x.flatten(2).topk(100).values,
    "pyramid": lambda x: torch.cat([F.adaptive_max_pool2d(x, k).flatten(1) for k in (1, 2, 6)], 1),
}


def picked(x):
    tokens = x.flatten(2)
    return tokens.gather(2, tokens[:, :1].topk(5).indices.expand(-1, x.shape[1], -1))


def attended(x):
    keys = x.flatten(2).mT
    return F.scaled_dot_product_attention(keys[..., :1].new_ones(len(x), 2, 3), keys, keys)


# One of each mechanism that reaches across tiles.
ACROSS = FAR_READS | {
    "picked": picked,
    "attention": attended,
    "wide bins": RESIZES["wide bins"],
    "antialiased": RESIZES["antialiased"],
    "thin part": lambda x: torch.cat([x[..., -1:], x], 3),
    "top share": lambda x: x.flatten().topk(x.numel() // 4).values.mean(),
    "median": lambda x: x.flatten(2).median(2).values,
}
