"""What decoding keeps from one step to the next."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from navgpt_lite.model.language.attention import Context, causal_attention

SPARE_TOKENS = 32
IDLE_SHARE = 1 / 8  # of the cache's rows


class PreallocatedKVLayer:
    """A layer's keys and values, with room to spare so that most steps copy only their own."""

    buffer: Tensor  # (2, rows, heads, tokens or more, head width)

    def extend(self, key: Tensor, value: Tensor, held: int) -> Tensor:
        """Put new tokens after the first `held`, and return the keys and values of them all."""
        rows, heads, new, width = key.shape
        if not held or held + new > self.buffer.shape[3]:
            larger = key.new_empty(2, rows, heads, held + new + SPARE_TOKENS, width)
            if held:
                larger[..., :held, :] = self.buffer[..., :held, :]
            self.buffer = larger
        self.buffer[..., held : held + new, :] = torch.stack([key, value])
        return self.buffer[..., : held + new, :]


class DecodeState:
    """Rows that advance in step, so that none is ever padded. Nothing here waits for the device."""

    def __init__(self, run: Callable[[Tensor, Tensor, Context], Tensor]) -> None:
        self._run = run
        self._layers: dict[int, PreallocatedKVLayer] = defaultdict(PreallocatedKVLayer)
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
        hidden = self._run(embeds, positions, self)[:, -1]
        self._tokens += new
        return hidden if slots is None else hidden.index_select(0, slots)

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows. Others idle until enough have left to be worth a copy."""
        self._slots = rows if self._slots is None else self._slots.index_select(0, rows)
        if len(rows) <= (1 - IDLE_SHARE) * self._rows:
            for layer in self._layers.values():
                layer.buffer = layer.buffer.index_select(1, self._slots)
            self._rows, self._slots = len(rows), None

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        keys, values = self._layers[layer].extend(key, value, self._tokens)
        return causal_attention(query, keys, values, scale, window)
