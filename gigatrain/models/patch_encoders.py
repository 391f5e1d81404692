"""Wrappers that turn each library's network output into a vector, or a map, for each patch."""

import math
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

    def resized(self, x: Tensor) -> Tensor:
        if self.size and x.shape[-1] != self.size:
            return F.interpolate(x, (self.size, self.size), mode="bilinear", antialias=True)
        return x

    def forward(self, x: Tensor) -> Tensor:
        x = self.resized(x)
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


class TimmTokens(PatchEncoder):
    """An encoder from patches to a timm network's last feature map, or its tokens on their grid."""

    def forward(self, x: Tensor) -> Tensor:
        features = self.net.forward_features(self.resized(x))
        if features.ndim == 3:
            return _on_grid(features[:, getattr(self.net, "num_prefix_tokens", 0) :])
        is_last = getattr(self.net, "output_fmt", None) == "NHWC"
        return features.movedim(-1, 1) if is_last else features


class TransformersTokens(PatchEncoder):
    """The same for a network of transformers."""

    def forward(self, x: Tensor) -> Tensor:
        output = self.net(pixel_values=self.resized(x), return_dict=True)
        features = output.last_hidden_state
        if features.ndim == 4:
            return features
        # The class token and any registers come first.
        count = features.shape[1] - getattr(self.net.config, "num_register_tokens", 0)
        tokens = features[:, -(math.isqrt(count) ** 2) :]
        if (order := output.get("ids_restore")) is not None:  # a masked autoencoder shuffles them
            tokens = tokens.take_along_dim(order[..., None], 1)
        return _on_grid(tokens)


def _on_grid(tokens: Tensor) -> Tensor:
    """Tokens (n, side², D), which go row by row, as a map (n, D, side, side)."""
    side = math.isqrt(tokens.shape[1])
    return tokens.transpose(1, 2).unflatten(2, (side, side))
