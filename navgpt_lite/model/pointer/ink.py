"""Ink on a grid of cells: 1 on a line, fading to 0 at `INK_CELLS` from it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from navgpt_lite.model.device import upload
from navgpt_lite.roads.geometry import to_pieces
from navgpt_lite.roads.road import Lines

INK_CELLS = 3.0
LONGEST_MOVE_CELLS = 6
RADIUS_CELLS = int(LONGEST_MOVE_CELLS / 2 + INK_CELLS)  # around a move's middle


def add_ink(ink: Tensor, grid: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Draw each move, from `start` to `end` (moves, 2), on its `grid` of `ink`, in place."""
    height, width = ink.shape[1:]
    around = torch.arange(-RADIUS_CELLS, RADIUS_CELLS + 1, device=ink.device)
    middle = ((start + end) / 2).floor().long()
    columns = (middle[:, :1] + around).clamp_(0, width - 1)[:, None]  # (moves, 1, n)
    rows = (middle[:, 1:] + around).clamp_(0, height - 1)[..., None]  # (moves, n, 1)
    x, y = columns + 0.5 - start[:, 0, None, None], rows + 0.5 - start[:, 1, None, None]
    dx, dy = (end - start).T[..., None, None]
    along = ((x * dx + y * dy) / (dx**2 + dy**2 + 1e-9)).clamp_(0, 1)
    fresh = 1 - torch.hypot(x - along * dx, y - along * dy) / INK_CELLS
    index = (grid[:, None, None] * height + rows) * width + columns
    ink.view(-1).scatter_reduce_(0, index.flatten(), fresh.flatten(), "amax")
    return ink


def ink_of(lines: Sequence[Lines], like: Tensor) -> Tensor:
    """Return grids shaped as `like` (images, height, width), each with its image's lines."""
    pieces, owners = to_pieces([line for own in lines for line in own], LONGEST_MOVE_CELLS)
    image = np.repeat(np.arange(len(lines)), [len(own) for own in lines])[owners]
    rows = upload(np.column_stack([image, pieces.reshape(-1, 4)]).astype(np.float32), like.device)
    return add_ink(like.new_zeros(like.shape), rows[:, 0].long(), rows[:, 1:3], rows[:, 3:])
