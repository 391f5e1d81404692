"""Attention between all pixels and a few other tokens, as matrix products and a softmax."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gigatrain.engine.capture.ops.random import inner_dropout
from gigatrain.engine.capture.ops.table import NotLocal, Site, rule
from gigatrain.engine.ir.graph import wide


def _check_few(site: Site, query: Tensor, key: Tensor, dim: int) -> None:
    """Raise if the pixels are both the queries and the keys, which lie along `dim`."""
    layouts = site.layout(query), site.layout(key)
    if all(layout and layout.dims[dim] for layout in layouts):
        raise NotLocal("pairs every pixel with other pixels")


def _attend(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the attention weights, in at least float32, since each weight is tiny."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query * scale) @ key.mT
    scores = scores if bias is None else scores + bias
    weights = inner_dropout(site, scores.softmax(-1, dtype=wide(scores.dtype)), dropout_p)
    return weights @ value.to(weights.dtype), weights


def _bias(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(hidden, -math.inf, 0).to(dtype)


@rule(F.scaled_dot_product_attention)
def scaled_dot_product_attention(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    _check_few(site, query, key, -2)
    if is_causal:
        raise NotLocal("has no rule for tiles with `is_causal`")
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    if attn_mask is None:
        return _attend(site, query, key, value, None, dropout_p, scale)[0]
    bias = attn_mask if attn_mask.is_floating_point() else _bias(~attn_mask, query.dtype)
    # A query for which every key is hidden gives zeros.
    sees = (bias != -math.inf).any(-1, keepdim=True)
    out = _attend(site, query, key, value, torch.where(sees, bias, 0), dropout_p, scale)[0]
    return torch.where(sees, out, 0)


@rule(F.multi_head_attention_forward)
def multi_head_attention(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    **more: Any,
) -> Any:
    _check_few(site, query, key, 0)
    extras = bias_k, bias_v, more.get("static_k"), more.get("static_v")
    if add_zero_attn or is_causal or any(extra is not None for extra in extras):
        raise NotLocal("has no rule for tiles with extra keys or `is_causal`")
    if use_separate_proj_weight:
        matrices = [more[f"{name}_proj_weight"] for name in "qkv"]
    else:
        matrices = in_proj_weight.chunk(3)
    offsets = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    # From (tokens, batch, channels) to (batch, heads, tokens, channels). The batch is optional.
    q, k, v = (
        F.linear(x, matrix, offset).unflatten(-1, (num_heads, -1)).movedim(0, -2)
        for x, matrix, offset in zip((query, key, value), matrices, offsets, strict=True)
    )
    masks = []
    if attn_mask is not None:
        masks.append(attn_mask.unflatten(0, q.shape[:-2]) if attn_mask.ndim == 3 else attn_mask)
    if key_padding_mask is not None:
        masks.append(key_padding_mask[..., None, None, :])
    biases = [mask if mask.is_floating_point() else _bias(mask, q.dtype) for mask in masks]
    bias = sum(biases[1:], biases[0]) if biases else None
    dropout_p, weights = dropout_p if training else 0, None
    if need_weights:
        out, weights = _attend(site, q, k, v, bias, dropout_p)
        weights = weights.mean(-3) if average_attn_weights else weights
    else:
        out = F.scaled_dot_product_attention(q, k, v, bias, dropout_p)
    out = out.to(q.dtype).movedim(-2, 0).flatten(-2)
    return F.linear(out, out_proj_weight, out_proj_bias), weights
