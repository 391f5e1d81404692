"""Wrappers that turn each library's network output into one feature vector per patch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PatchEncoder(nn.Module):
    """An encoder from patches (n, C, s, s) to vectors (n, D). A feature map is averaged.

    Args:
        size: the side that patches are resized to, for a network of fixed input size.
        crop: the side of the centre crop that follows resizing.
        with_mean: whether the mean patch token is appended to the class token.
    """

    def __init__(
        self, net: Any, size: int | None = None, crop: int | None = None, with_mean: bool = False
    ) -> None:
        super().__init__()
        self.net, self.size, self.crop, self.with_mean = net, size, crop, with_mean

    def extra_repr(self) -> str:
        return f"size={self.size}, crop={self.crop}, with_mean={self.with_mean}"

    def forward(self, x: Tensor) -> Tensor:
        if self.size and x.shape[-1] != self.size:
            x = F.interpolate(x, (self.size, self.size), mode="bilinear", antialias=True)
        if self.crop:
            start = (x.shape[-1] - self.crop) // 2
            x = x[..., start : start + self.crop, start : start + self.crop]
        features = self.encode(x)
        is_map = isinstance(features, Tensor) and features.ndim == 4
        return features.mean((2, 3)) if is_map else features

    def encode(self, x: Tensor) -> Tensor:
        return self.net(x)


class TimmEncoder(PatchEncoder):
    """An encoder that returns the features that a timm network passes to its classifier."""

    def encode(self, x: Tensor) -> Tensor:
        features = self.net.forward_features(x) if self.with_mean else self.net(x)
        if features.ndim != 3:
            return features
        prefix = getattr(self.net, "num_prefix_tokens", 0)  # the class token and any registers
        if self.with_mean:
            return torch.cat([features[:, 0], features[:, prefix:].mean(1)], 1)
        return features[:, 0] if prefix else features.mean(1)


class TransformersEncoder(PatchEncoder):
    """An encoder that returns the pooled output, or else the class token or the mean token."""

    def encode(self, x: Tensor) -> Tensor:
        output = self.net(pixel_values=x, return_dict=True)
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        features = output.last_hidden_state
        if features.ndim != 3:
            return features
        has_class_token = hasattr(getattr(self.net, "embeddings", None), "cls_token")
        return features[:, 0] if has_class_token else features.mean(1)
