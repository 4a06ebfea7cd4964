"""The language model's attention: over packed samples in training, and a KV cache in decoding.

transformers' own packing and cache are slower (see docs/speed.md), so it makes no mask and keeps
no cache here. Each forward pass is given an `attend` function instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from navgpt_lite.model.device import upload

ATTENTION = "navgpt_lite"  # an `attn_implementation`
# Not cuDNN, which plans again for each new shape, and every step has one.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SPARE_TOKENS = 32  # the cache grows by this many at a time
MAX_IDLE_SHARE = 1 / 8  # of the cache's rows


class AttentionLayer(NamedTuple):
    number: int
    scale: float
    window: int | None  # the number of keys that a token sees; None: all before it


# Query, key and value are (rows, heads, tokens, width). The result is (rows, tokens, heads, width).
Attend = Callable[[AttentionLayer, Tensor, Tensor, Tensor], Tensor]


def attention_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    # On a CPU, attention's backward pass and its decoding steps are several times slower in bf16.
    return torch.float32 if device.type == "cpu" else dtype


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    layer = AttentionLayer(module.layer_idx, options["scaling"], options.get("sliding_window"))
    dtype = attention_dtype(value.device, module.config.dtype)
    with torch.autocast(value.device.type, enabled=False), sdpa_kernel(BACKENDS):
        outputs = options["attend"](layer, query.to(dtype), key.to(dtype), value.to(dtype))
    return outputs.to(query.dtype), None


AttentionInterface.register(ATTENTION, _attention)


def causal_attention(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend from the last tokens of each row to those before them."""
    (rows, heads, new, _), (_, key_heads, total, _) = query.shape, key.shape
    groups, window = heads // key_heads, min(layer.window or total, total)
    if new == total == window:
        states = query, _repeat_heads(key, heads), _repeat_heads(value, heads)
        outputs = scaled_dot_product_attention(*states, is_causal=True, scale=layer.scale)
        return outputs.transpose(1, 2)
    mask = None
    if new > 1 or window < total:
        mask = query.new_ones(new, total, dtype=torch.bool).tril(total - new)
        mask = mask.triu(total - new - window + 1).repeat(groups, 1)
    # Heads that share their keys go as more tokens of one head, so the cache is never copied.
    grouped = query.reshape(rows, key_heads, groups * new, -1)
    outputs = scaled_dot_product_attention(grouped, key, value, mask, scale=layer.scale)
    return outputs.reshape(rows, heads, new, -1).transpose(1, 2)


def _repeat_heads(states: Tensor, heads: int) -> Tensor:
    groups = heads // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, dim=1)


def flash_packing(lengths: Sequence[int], device: torch.device) -> Attend:
    """Attend within each sample of one packed row, by variable-length FlashAttention."""
    bounds, longest = upload(np.cumsum([0, *lengths], dtype=np.int32), device), max(lengths)

    def attend(layer: AttentionLayer, *states: Tensor) -> Tensor:
        repeated = (_repeat_heads(state, states[0].shape[1]) for state in states)
        query, key, value = (state.squeeze(0).transpose(0, 1).contiguous() for state in repeated)
        sizes = bounds, bounds, longest, longest
        window = layer.window - 1 if layer.window and layer.window < longest else -1, 0
        outputs: Any = varlen_attn(query, key, value, *sizes, scale=layer.scale, window_size=window)
        return outputs[None]

    return attend


def plain_packing(lengths: Sequence[int]) -> Attend:
    """The same without FlashAttention: one sample after another."""

    def attend(layer: AttentionLayer, *states: Tensor) -> Tensor:
        samples = zip(*(state.split(list(lengths), dim=2) for state in states), strict=True)
        return torch.cat([causal_attention(layer, *sample) for sample in samples], dim=1)

    return attend


class DecodeState:
    """The KV cache of rows that advance in step, unpadded. Nothing here waits for the device."""

    def __init__(self, forward: Callable[[Tensor, Tensor, Attend], Tensor]) -> None:
        self._forward = forward
        self._cache: dict[int, Tensor] = {}  # by layer: (2, rows, heads, tokens or more, width)
        self._tokens = self._rows = 0  # in the cache, idle rows included
        self._slots: Tensor | None = None  # the cache's row for each of ours; None: the same

    def __call__(self, embeds: Tensor) -> Tensor:
        """Read (rows, tokens, width) more, and return each row's last hidden state."""
        slots, (rows, new, width) = self._slots, embeds.shape
        if slots is None:
            self._rows = rows
        else:
            embeds = embeds.new_zeros(self._rows, new, width).index_copy_(0, slots, embeds)
        positions = torch.arange(self._tokens, self._tokens + new, device=embeds.device)
        hidden = self._forward(embeds, positions, self._attend)[:, -1]
        self._tokens += new
        return hidden if slots is None else hidden.index_select(0, slots)

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows. Others idle until enough have left to be worth a copy."""
        self._slots = rows if self._slots is None else self._slots.index_select(0, rows)
        if len(rows) <= (1 - MAX_IDLE_SHARE) * self._rows:
            for number, cache in self._cache.items():
                self._cache[number] = cache.index_select(1, self._slots)
            self._rows, self._slots = len(rows), None

    def _attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        new, start, end = torch.stack([key, value]), self._tokens, self._tokens + key.shape[2]
        cache = self._cache.get(layer.number, new[..., :0, :])
        if end > cache.shape[3]:
            spare = new.new_empty(*new.shape[:3], end + SPARE_TOKENS - start, new.shape[4])
            cache = self._cache[layer.number] = torch.cat([cache[..., :start, :], spare], dim=3)
        cache[..., start:end, :] = new
        return causal_attention(layer, query, *cache[..., :end, :])
