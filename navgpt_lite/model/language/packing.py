"""Samples laid end to end, each attending only to itself, in a few operations however many."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from navgpt_lite.model.device import is_ampere_or_later, upload
from navgpt_lite.model.language.attention import Context, causal_attention, repeat_heads

FLASH_DTYPES = (torch.bfloat16, torch.float16)


def pack(lengths: Sequence[int], device: torch.device, dtype: torch.dtype) -> Context:
    has_flash = is_ampere_or_later(device) and dtype in FLASH_DTYPES
    return (FlashPacking if has_flash else PaddedPacking)(lengths, device)


class FlashPacking:
    """One call of variable-length FlashAttention."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.bounds = upload(np.cumsum([0, *lengths], dtype=np.int32), device)
        self.longest = max(lengths)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        groups = query.shape[1] // key.shape[1]
        states = query, repeat_heads(key, groups), repeat_heads(value, groups)
        query, key, value = (state.squeeze(0).transpose(0, 1).contiguous() for state in states)
        sizes = self.bounds, self.bounds, self.longest, self.longest
        reach = window - 1 if window and window < self.longest else -1, 0  # before, and after
        outputs = varlen_attn(query, key, value, *sizes, scale=scale, window_size=reach)
        assert isinstance(outputs, Tensor)
        return outputs[None]


class PaddedPacking:
    """A batch for each power of two in length. Padding comes last, so it needs no mask."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes = np.array(lengths)
        starts, powers = sizes.cumsum() - sizes, np.ceil(np.log2(sizes))
        self.shapes, tokens = [], []
        for power in np.unique(powers):
            start, size = starts[powers == power, None], sizes[powers == power, None]
            tokens.append((start + np.minimum(np.arange(size.max()), size - 1)).ravel())
            self.shapes.append((len(size), int(size.max())))
        padded = np.concatenate(tokens)  # a sample's last token is repeated as its padding
        self.padded = upload(padded, device)
        self.packed = upload(np.unique(padded, return_index=True)[1], device)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        outputs = [
            causal_attention(*batch, scale, window).flatten(0, 1)
            for batch in zip(self._pad(query), self._pad(key), self._pad(value), strict=True)
        ]
        return torch.cat(outputs).index_select(0, self.packed)[None]

    def _pad(self, states: Tensor) -> list[Tensor]:
        padded = states.squeeze(0).transpose(0, 1).index_select(0, self.padded)
        parts = padded.split([rows * tokens for rows, tokens in self.shapes])
        return [
            part.unflatten(0, shape).transpose(1, 2)
            for part, shape in zip(parts, self.shapes, strict=True)
        ]
