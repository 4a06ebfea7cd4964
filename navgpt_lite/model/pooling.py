"""A grid of patches as a few image tokens."""

import torch
from torch import Tensor


def pool_grid(patches: Tensor, side: int) -> Tensor:
    """Average (tiles, rows, columns, width) into (tiles, side * side, width), in reading order.

    This is `adaptive_avg_pool2d`, which Apple's GPUs have only for sizes that divide.
    """
    down, across = (_shares(count, side, patches.device) for count in patches.shape[1:3])
    with torch.autocast(patches.device.type, enabled=False):
        return (torch.kron(down, across) @ patches.flatten(1, 2).float()).to(patches.dtype)


def _shares(count: int, side: int, device: torch.device) -> Tensor:
    """Return (side, count): each bin's even shares of the patches that it overlaps."""
    patch, bins = torch.arange(count, device=device), torch.arange(side, device=device)[:, None]
    overlaps = ((patch + 1) * side > bins * count) & (patch * side < (bins + 1) * count)
    return overlaps / overlaps.sum(1, keepdim=True)
