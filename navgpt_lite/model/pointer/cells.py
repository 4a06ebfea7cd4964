"""The pointer's projection: an encoder's patches become a finer grid of cells to point at.

A point is (x, y) in cells from the tile's top-left corner, so a cell's centre ends in .5.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.model.head import FeatureShape
from navgpt_lite.roads.geometry import to_pieces
from navgpt_lite.roads.road import Lines

FEWEST_CELLS = 48  # along a side
WIDTH = 192
KEY_WIDTH = 32
BLOCKS = 3
FEATURE_DROPOUT = 0.1
ROAD_HALF_WIDTH_CELLS = 0.85


@dataclass(frozen=True)
class Cells:
    patches: Tensor  # (tiles, grid, grid, WIDTH)
    keys: Tensor  # (tiles, side, side, KEY_WIDTH)
    road: Tensor  # (tiles, side, side), the logit that a road runs through the cell


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.around = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:  # (tiles, grid, grid, WIDTH)
        around = self.around(self.norm(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x + self.mix(functional.gelu(around))


class CellProjection(nn.Module):
    def __init__(self, shape: FeatureShape) -> None:
        super().__init__()
        self.split = max(3, math.ceil(FEWEST_CELLS / shape.grid))
        self.side = self.split * shape.grid
        self.patches = nn.Sequential(
            nn.Linear(shape.width, WIDTH), *(Block() for _ in range(BLOCKS)), nn.LayerNorm(WIDTH)
        )
        self.keys = nn.Linear(WIDTH, self.split**2 * KEY_WIDTH)
        self.road = nn.Linear(KEY_WIDTH, 1)
        nn.init.constant_(self.road.bias, -2.5)  # about the share of cells that are road

    def forward(self, features: Tensor, seeds: Sequence[int] = ()) -> Cells:
        """Dropout follows the tiles' own `seeds`, so it does not depend on how they are batched."""
        if self.training:
            draws = np.stack([np.random.default_rng(s).random(features.shape[-1]) for s in seeds])
            kept = (draws > FEATURE_DROPOUT) / (1 - FEATURE_DROPOUT)
            features = features * features.new_tensor(kept)[:, None, None]
        patches = self.patches(features)
        keys = functional.gelu(self.keys(patches)).unflatten(-1, (self.split, self.split, -1))
        keys = keys.transpose(2, 3).reshape(-1, self.side, self.side, KEY_WIDTH)
        return Cells(patches, keys, self.road(keys)[..., 0].float())


def road_loss(cells: Cells, roads: Sequence[Lines]) -> Tensor:
    """Return the loss of `cells.road` against each tile's polylines, summed over all cells."""
    distance = torch.full_like(cells.road, math.inf)
    for tile, lines in enumerate(roads):
        if lines:
            ends = np.concatenate([np.stack([line[:-1], line[1:]]) for line in lines], axis=1)
            start, end = torch.from_numpy(ends).to(cells.road)
            distance[tile] = distances(start, end, cells.road.shape[-1]).amin(0)
    target = torch.exp(-0.5 * (distance / ROAD_HALF_WIDTH_CELLS).clamp(max=3) ** 4)
    return functional.binary_cross_entropy_with_logits(cells.road, target, reduction="sum")


def confidence(roads: Lines, chances: NDArray[np.float32], size_px: int) -> NDArray[np.float64]:
    """Return the mean, along each road in pixels, of one tile's chances that a cell is road."""
    pieces, owners = to_pieces([road * (len(chances) / size_px) for road in roads], 1.0)
    x, y = pieces.mean(axis=1).T - 0.5
    along = map_coordinates(chances, [y, x], order=1, mode="nearest")
    counts = np.bincount(owners, minlength=len(roads))
    return np.bincount(owners, along, len(roads)) / counts.clip(min=1)


def distances(start: Tensor, end: Tensor, side: int) -> Tensor:
    """Return every cell's distance from each segment, as (segments, side, side)."""
    centres = torch.arange(side, device=start.device) + 0.5
    x, y = centres - start[:, 0, None, None], centres[:, None] - start[:, 1, None, None]
    dx, dy = (end - start).T[..., None, None]
    squared = dx**2 + dy**2 + 1e-9
    along = (x * (dx / squared) + y * (dy / squared)).clamp_(0, 1)
    return (
        torch.addcmul(x, along, -dx).square_().add_(torch.addcmul(y, along, -dy).square_()).sqrt_()
    )
