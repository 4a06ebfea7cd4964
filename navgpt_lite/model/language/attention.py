"""The language model's attention: over packed samples in training, and a cache in decoding."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PACKED = "packed"  # an `attn_implementation`
SPARE_TOKENS = 32


def attention_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    # On a CPU, attention's backward pass and its decoding steps are several times slower in bf16.
    return torch.float32 if device.type == "cpu" else dtype


class PreallocatedKVLayer(DynamicLayer):
    """A layer's keys and values, with room to spare so that most steps copy only their own."""

    buffer: Tensor  # (2, rows, heads, tokens or more, head width)

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        new, held = torch.stack([key_states, value_states]), self.get_seq_length()
        if not self.is_initialized:
            self.buffer = new[..., :0, :].to(self.dtype)
            self.is_initialized = True
        tokens = held + new.shape[3]
        if tokens > self.buffer.shape[3]:
            spare = self.buffer.new_empty(
                *new.shape[:3], tokens - held + SPARE_TOKENS, new.shape[4]
            )
            self.buffer = torch.cat([self.buffer[..., :held, :], spare], 3)
        self.buffer[..., held:tokens, :] = new
        self.keys, self.values = keys, values = self.buffer[..., :tokens, :]
        return keys, values

    def batch_select_indices(self, indices: Tensor) -> None:
        self.buffer = self.buffer.index_select(1, indices)
        self.keys, self.values = self.buffer[..., : self.get_seq_length(), :]


def _attend(
    module: Any,
    query: Tensor,  # (rows, heads, tokens, head width), as are key and value
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    lengths: list[int] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend within each packed sample. One masked product would cost the square of them all."""
    dtype = attention_dtype(value.device, module.config.dtype)
    parts = [part.to(dtype) for part in (query, key, value)]
    samples: Any = [(*parts, mask)]
    if lengths is not None:
        spans = pairwise(accumulate(lengths, initial=0))
        masks = [None if mask is None else mask[..., a:b, a:b] for a, b in spans]
        samples = zip(*(part.split(lengths, 2) for part in parts), masks, strict=True)
    with torch.autocast(value.device.type, enabled=False):
        outputs = [sdpa_attention_forward(module, *sample, **options)[0] for sample in samples]
    return torch.cat(outputs, 1).to(query.dtype), None


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, sdpa_mask)
