"""LoRA folded into a small model's layers while it decodes, when calls cost more than products."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_FOLDED_BYTES = 2**28  # folding copies the weights
USUAL_ROWS = 16


class FoldedLinear(nn.Module):
    """A LoRA layer as one product, with the weight that `merge` would write."""

    def __init__(self, adapted: Any) -> None:
        super().__init__()
        base = adapted.base_layer
        with torch.autocast(base.weight.device.type, enabled=False):
            weight = adapted.get_delta_weight("default").add_(base.weight).to(base.weight.dtype)
        if weight.is_cpu and weight.dtype == torch.bfloat16:
            # oneDNN would otherwise lay the weight out again for every product.
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
        self.weight, self.bias = weight, base.bias

    def forward(self, x: Tensor) -> Tensor:
        if not self.weight.is_mkldnn:
            return functional.linear(x, self.weight, self.bias)
        x = x.to(self.weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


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
            model.set_submodule(name, FoldedLinear(layer))
        yield
    finally:
        for name, layer in adapted.items():
            model.set_submodule(name, layer)
