"""LoRA folded into a small model's layers while it decodes, when calls cost more than products."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

MAX_FOLDED_BYTES = 2**28  # folding copies the weights


def _folded(adapted: Any) -> nn.Module:
    """Return a LoRA layer as one plain layer, with the weight that `merge` would write."""
    layer = copy.deepcopy(adapted.base_layer)
    with torch.no_grad(), torch.autocast(layer.weight.device.type, enabled=False):
        layer.weight.add_(adapted.get_delta_weight("default"))
    return layer


@contextmanager
def folding_lora(model: nn.Module) -> Iterator[None]:
    """Put folded copies in place of the LoRA layers, unless those are large or quantized."""
    adapted: dict[str, Any] = {n: m for n, m in model.named_modules() if hasattr(m, "lora_A")}
    weights = [layer.base_layer.weight for layer in adapted.values()]
    is_plain = all(weight.is_floating_point() for weight in weights)
    if not is_plain or sum(weight.nbytes for weight in weights) > MAX_FOLDED_BYTES:
        adapted = {}
    try:
        for name, layer in adapted.items():
            model.set_submodule(name, _folded(layer))
        yield
    finally:
        for name, layer in adapted.items():
            model.set_submodule(name, layer)
