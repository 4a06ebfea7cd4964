"""Liger's fused norms and SwiGLU, in one model. Its own patching would change the whole process."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from navgpt_lite.model.device import is_ampere_or_later

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")  # all with Llama's norm and MLP


def use_liger(model: Any, device: torch.device) -> bool:
    """Fuse a transformers model's layers if Liger is installed and fits. Return whether it did."""
    fits = model.config.model_type in FAMILIES and model.config.hidden_act == "silu"
    if not (fits and is_ampere_or_later(device) and find_spec("liger_kernel")):
        return False
    from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu

    def normed(norm: Any, hidden: Tensor) -> Tensor:
        return liger_rms_norm(hidden, norm.weight, norm.variance_epsilon, in_place=False)

    def gated(mlp: Any, hidden: Tensor) -> Tensor:
        return mlp.down_proj(liger_swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))

    for layer in model.base_model.layers:
        layer.mlp.forward = partial(gated, layer.mlp)
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.forward = partial(normed, norm)
    return True
