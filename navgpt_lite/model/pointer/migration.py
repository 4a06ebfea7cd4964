"""The pointer's weights as format 1 holds them, brought up to date."""

import torch
from torch import Tensor


def from_format_1(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename what has been renamed, and start what is new at zero. Other weights pass unchanged."""
    if "head.sight.weight" not in weights:
        return weights
    renamed = {name.replace("head.sight.", "head.token."): w for name, w in weights.items()}
    return renamed | {"head.label_rate": torch.zeros(1)}
