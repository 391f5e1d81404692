"""CPU versions of the operators that only CUDA has, or that behave differently there."""

import torch
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def widened(value):
    """A GPU accumulates half precision in float32. On a CPU that is also much faster."""
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def check_dtypes(*values):
    dtypes = {value.dtype for value in values if isinstance(value, torch.Tensor)}
    if len(dtypes) > 1:
        raise RuntimeError(f"Expected all operands to have the same dtype, but got {dtypes}")


def in_float32(operator):
    def compute(*args, **kwargs):
        check_dtypes(*args)
        return operator(*map(widened, args), **kwargs).to(args[0].dtype)

    return compute


# Convolutions and BatchNorm, as cuDNN has them


def cudnn_layout(x, weight):
    """The result has channels last if either operand has, except in float64."""
    last = CHANNELS_LAST.get(x.ndim)
    if x.dtype != torch.float64 and last in map(suggest_memory_format, (x, weight)):
        return last
    return torch.contiguous_format


def convolution(x, weight, bias, *settings):
    check_dtypes(x, weight, bias)
    operands = (widened(tensor).contiguous() for tensor in (x, weight))
    y = aten.convolution(*operands, widened(bias), *settings)
    return y.to(x.dtype, memory_format=cudnn_layout(x, weight), copy=True)


def convolution_backward(gradient, x, weight, *settings):
    operands = (widened(tensor).contiguous() for tensor in (gradient, x, weight))
    layouts = *[cudnn_layout(x, weight)] * 2, torch.contiguous_format
    return tuple(
        None if result is None else result.to(x.dtype, memory_format=layout, copy=True)
        for result, layout in zip(
            aten.convolution_backward(*operands, *settings), layouts, strict=True
        )
    )


def batch_norm(*args):
    workspace = torch.empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(*args), workspace


def batch_norm_backward(x, gradient, *weight_and_statistics_and_eps):
    *weight_and_statistics, eps, _workspace = weight_and_statistics_and_eps
    wanted = [True] * 3
    return aten.native_batch_norm_backward(gradient, x, *weight_and_statistics, True, eps, wanted)


# Fused attention. The three kinds differ only in their arguments and in what else they return.


def scores(query, key, bias, dropout, causal, scale):
    if dropout or causal:
        raise NotImplementedError("The mock's fused attention has no dropout and no causal mask.")
    products = widened(query) @ widened(key).mT * (scale or query.shape[-1] ** -0.5)
    return products if bias is None else products + bias


def attention(query, key, value, *settings):
    """The result, with its heads innermost as the kernels lay it out, and the log-sum-exp."""
    logits = scores(query, key, *settings)
    result = (logits.softmax(-1) @ widened(value)).to(query.dtype)
    return result.transpose(1, 2).contiguous().transpose(1, 2), logits.logsumexp(-1)


def attention_backward(gradient, query, key, value, bias, scale):
    """The gradients of the query, the key, the value and the scores."""
    weights, gradient = scores(query, key, bias, 0, False, scale).softmax(-1), widened(gradient)
    of_weights = gradient @ widened(value).mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    scaled = of_scores * (scale or query.shape[-1] ** -0.5)
    results = scaled @ widened(key), scaled.mT @ widened(query), weights.mT @ gradient, of_scores
    return tuple(result.to(query.dtype) for result in results)


def random_state():
    return torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)


def cudnn_attention(q, k, v, bias, _sums, dropout=0.0, causal=False, _debug=False, scale=None):
    results = attention(q, k, v, bias, dropout, causal, scale)
    return *results, None, None, q.shape[2], k.shape[2], *random_state(), None


def cudnn_attention_backward(gradient, q, k, v, _out, _sums, _seed, _offset, bias, *_, scale=None):
    return attention_backward(gradient, q, k, v, bias, scale)[:3]


def flash_attention(q, k, v, dropout=0.0, causal=False, _debug=False, scale=None):
    results = attention(q, k, v, None, dropout, causal, scale)
    return *results, None, None, q.shape[2], k.shape[2], *random_state(), torch.empty(0)


def flash_attention_backward(gradient, q, k, v, *_, scale=None):
    return attention_backward(gradient, q, k, v, None, scale)[:3]


def efficient_attention(q, k, v, bias, _sums, dropout=0.0, causal=False, scale=None):
    return *attention(q, k, v, bias, dropout, causal, scale), *random_state()


def efficient_attention_backward(gradient, q, k, v, bias, *_, scale=None):
    *gradients, of_bias = attention_backward(gradient, q, k, v, bias, scale)
    return *gradients, None if bias is None else of_bias


# Softmax. Only CUDA goes from float16 to float32 within it.


def softmax(operator):
    return lambda x, dim, to_float32: operator(x.float() if to_float32 else x, dim, False)


def softmax_backward(operator):
    return lambda gradient, y, dim, dtype: operator(gradient, y, dim, gradient.dtype).to(dtype)


STAND_INS = {
    "convolution": convolution,
    "convolution_backward": convolution_backward,
    "cudnn_batch_norm": batch_norm,
    "cudnn_batch_norm_backward": batch_norm_backward,
    "_scaled_dot_product_cudnn_attention": cudnn_attention,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_attention_backward,
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_flash_attention_backward": flash_attention_backward,
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
    "_softmax": softmax(aten._softmax),
    "_log_softmax": softmax(aten._log_softmax),
    "_softmax_backward_data": softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": softmax_backward(aten._log_softmax_backward_data),
} | {
    name: in_float32(getattr(aten, name).default)
    for name in ("mm", "addmm", "bmm", "avg_pool3d", "avg_pool3d_backward")
}
