"""The pointer's projection: an encoder's patches become a finer grid of cells to point at.

A point is (x, y) in cells from the image's top-left corner, so a cell's centre ends in .5.
"""

import math
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.model.head import FeatureShape

FEWEST_CELLS = 48  # along a tile's side
WIDTH = 192
KEY_WIDTH = 32
BLOCKS = 3
ROAD_PRIOR_LOGIT = -2.5  # about the share of cells that are road


@dataclass(frozen=True)
class Cells:
    patches: Tensor  # (images, rows of patches, columns, WIDTH)
    keys: Tensor  # (images, height, width, KEY_WIDTH)
    road: Tensor  # (images, height, width), the logit that a road runs through the cell
    outside: Tensor  # (images, height, width), 1 where there is no ground to draw on
    tile_side: int  # the cells along one tile, however large these images are


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.around = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:  # (images, rows, columns, WIDTH)
        around = self.around(self.norm(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x + self.mix(functional.gelu(around))


class CellProjection(nn.Module):
    def __init__(self, shape: FeatureShape) -> None:
        super().__init__()
        self.split = max(3, math.ceil(FEWEST_CELLS / shape.grid))  # cells along a patch
        self.side = self.split * shape.grid
        self.patches = nn.Sequential(
            nn.Linear(shape.width, WIDTH), *(Block() for _ in range(BLOCKS)), nn.LayerNorm(WIDTH)
        )
        self.keys = nn.Linear(WIDTH, self.split**2 * KEY_WIDTH)
        self.road = nn.Linear(KEY_WIDTH, 1)
        nn.init.constant_(self.road.bias, ROAD_PRIOR_LOGIT)

    def forward(self, features: Tensor) -> Cells:
        patches = self.patches(features)
        keys = self.to_cells(functional.gelu(self.keys(patches)))
        road = self.road(keys)[..., 0].float()
        return Cells(patches, keys, road, road.new_zeros(road.shape), self.side)

    def to_cells(self, values: Tensor) -> Tensor:
        """Share out (images, rows, columns, split * split * n) as (images, height, width, n)."""
        cells = values.unflatten(-1, (self.split, self.split, -1)).transpose(2, 3)
        return cells.flatten(3, 4).flatten(1, 2)
