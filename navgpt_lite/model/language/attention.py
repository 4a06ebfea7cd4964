"""The language model's attention: over packed samples in training, and a cache in decoding.

transformers makes no mask and keeps no cache for it. Each pass gives its own `context` instead.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

ATTENTION = "navgpt_lite"  # an `attn_implementation`
# Not cuDNN, which plans again for each new shape, and every step has one.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Context(Protocol):
    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """From (rows, heads, tokens, head width), return (rows, tokens, heads, head width)."""


def attention_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    # On a CPU, attention's backward pass and its decoding steps are several times slower in bf16.
    return torch.float32 if device.type == "cpu" else dtype


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:
    """Attend from the last tokens to at most `window` keys each. Shapes are `Context.attend`'s."""
    (rows, heads, new, _), (_, key_heads, held, _) = query.shape, key.shape
    groups, reach = heads // key_heads, min(window or held, held)
    if new == held == reach:
        key, value = repeat_heads(key, groups), repeat_heads(value, groups)
        outputs = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
        return outputs.transpose(1, 2)
    mask = None
    if new > 1 or reach < held:
        mask = query.new_ones(new, held, dtype=torch.bool).tril(held - new)
        mask = mask.triu(held - new - reach + 1).repeat(groups, 1)
    # Heads that share their keys go as more tokens of one head, so the cache is never copied.
    grouped = query.reshape(rows, key_heads, groups * new, -1)
    outputs = scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return outputs.reshape(rows, heads, new, -1).transpose(1, 2)


def repeat_heads(states: Tensor, groups: int) -> Tensor:
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    context: Context,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    dtype = attention_dtype(value.device, module.config.dtype)
    states = query.to(dtype), key.to(dtype), value.to(dtype)
    with torch.autocast(value.device.type, enabled=False), sdpa_kernel(BACKENDS):
        outputs = context.attend(module.layer_idx, *states, scaling, sliding_window)
    return outputs.to(query.dtype), None


AttentionInterface.register(ATTENTION, _attend)
