"""The values of the operators that only CUDA has, by their formulas. Each takes its operator's arguments."""

import math

import torch


def for_each_query_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


def attention_weights(query, key, mask, is_causal, scale):
    scores = query.float() @ for_each_query_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        scores += torch.full(scores.shape[-2:], -math.inf).triu(1)
    return (scores if mask is None else scores + mask).softmax(-1)


def attention(query, key, value, attn_bias=None, is_causal=False, scale=None, **_):
    return [attention_weights(query, key, attn_bias, is_causal, scale) @ for_each_query_head(value, query)]


def attention_backward(query, key, value, out, attn_bias=None, is_causal=False, scale=None, **others):
    """Like the real kernels it uses the saved output, so a wrong one gives wrong gradients."""
    grad = next(tensor for name, tensor in others.items() if name.startswith("grad_out")).float()
    weights = attention_weights(query, key, attn_bias, is_causal, scale)
    scores = weights * (grad @ value.float().mT - (grad * out).sum(-1, keepdim=True))
    scores *= scale or query.shape[-1] ** -0.5
    return [scores @ key.float(), scores.mT @ query.float(), weights.mT @ grad]


def rms_norm(input, weight=None, eps=None, **_):
    scale = (input.float().square().mean(-1, keepdim=True) + (eps or torch.finfo(torch.float32).eps)).rsqrt()
    return [input * scale * (1 if weight is None else weight), scale]


def rms_norm_backward(grad_out, input, rstd, weight, **_):
    unit, grad = input * rstd, grad_out.float() * (1 if weight is None else weight)
    return [(grad - unit * (grad * unit).mean(-1, keepdim=True)) * rstd, (grad_out * unit).flatten(0, -2).sum(0)]


KERNELS = {
    "_scaled_dot_product_flash_attention": attention,
    "_scaled_dot_product_efficient_attention": attention,
    "_scaled_dot_product_flash_attention_backward": attention_backward,
    "_scaled_dot_product_efficient_attention_backward": attention_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
}
