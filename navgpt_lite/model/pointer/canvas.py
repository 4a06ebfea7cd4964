"""What the pointer's pen can see at each token: the cells, and the ink that it has left so far."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from navgpt_lite.model.pointer.cells import KEY_WIDTH, Cells, distances

REACH_CELLS = 5  # the next vertex lies in a window this far around the pen
WINDOW = (2 * REACH_CELLS + 1) ** 2
INK_CELLS = 3.0  # ink fades from 1 on a line to 0 at this distance
TARGET_CELLS = 0.5  # the spread of a target, which lets decoding place a vertex within its cell

_steps = torch.arange(-REACH_CELLS, REACH_CELLS + 1)
OFFSETS = torch.cartesian_prod(_steps, _steps).flip(1)  # (WINDOW, 2), row by row


def _blob(points: Tensor, centres: Tensor) -> Tensor:
    """Spread each of `points` (..., 2) over `centres` (..., cells, 2), in weights of sum 1."""
    return ((centres - points[..., None, :]).square().sum(-1) / (-2 * TARGET_CELLS**2)).softmax(-1)


# Row i averages the window along the straight way from its middle to cell i.
ON_THE_WAY = _blob(torch.linspace(0.3, 1, 6)[:, None, None] * OFFSETS, OFFSETS).mean(0)


def ink_of(came_from: Tensor, at: Tensor, side: int) -> Tensor:
    """Return the ink that each move leaves, as (moves, side, side)."""
    return distances(came_from, at, side).div_(-INK_CELLS).add_(1).clamp_(min=0)


@dataclass(frozen=True)
class Canvas:
    """The state of some tokens, a row each. Training and decoding see it the same way."""

    cells: Cells
    tile: Tensor  # (tokens,), into `cells`
    pen: Tensor  # (tokens,)
    came_from: Tensor  # (tokens, 2)
    at: Tensor  # (tokens, 2)
    ink: Tensor  # (tokens, side, side), with this token's own move

    SIGHT_WIDTH = KEY_WIDTH + 3 * WINDOW + 8
    STEP_WIDTH = 12
    START_WIDTH = 5

    @property
    def side(self) -> int:
        return self.ink.shape[-1]

    @cached_property
    def centres(self) -> Tensor:
        """The window's cells, as (tokens, WINDOW, 2). Some may lie outside the tile."""
        return self.at.floor()[:, None] + OFFSETS.to(self.at) + 0.5

    @cached_property
    def keys(self) -> Tensor:
        """The window's keys, as (tokens, WINDOW, KEY_WIDTH)."""
        return self._window(self.cells.keys, self.tile)

    def target(self, points: Tensor) -> Tensor:
        """Return one point for each token as a distribution over its window."""
        return _blob(points, self.centres)

    def sight(self) -> Tensor:
        """Return what the language model is told of the pen's place, as (tokens, SIGHT_WIDTH)."""
        road, ink, outside = self._layers
        undrawn = self.cells.road.detach().sigmoid()[self.tile].mul_(self.ink < 0.3).flatten(1)
        left = [4 * undrawn.amax(1), undrawn.square_().sum(1).log1p()]
        place = [3 * self._heading, 3 * (self.at % 1 - 0.5), (self.at / self.side).clamp(0, 1)]
        here = self.keys[:, WINDOW // 2]
        return torch.cat([here, road.sigmoid(), ink, outside / 2, *place, torch.stack(left, 1)], 1)

    def steps(self) -> Tensor:
        """Describe the step to each cell of the window, as (tokens, STEP_WIDTH, WINDOW)."""
        road, ink, outside = self._layers
        on_road = functional.logsigmoid(road)
        x, y = (self.centres - self.at[:, None]).unbind(-1)
        far = torch.hypot(x, y) + 1e-3
        ahead = (x * self._heading[:, :1] + y * self._heading[:, 1:]) / far
        way = ON_THE_WAY.to(road).T
        seen = [on_road, on_road @ way, 3 * ink, 3 * ink**2, 3 * ink @ way, 3 * outside]
        return torch.stack([*seen, x, y, far, (far - 3) ** 2, 3 * ahead, 3 * ahead**2], dim=1)

    def starts(self, rows: Tensor) -> Tensor:
        """Describe every cell as a place to begin, as (rows, START_WIDTH, side * side)."""
        road, ink = self.cells.road[self.tile[rows]].flatten(1), self.ink[rows].flatten(1)
        seen = [functional.logsigmoid(road), road.sigmoid(), -5 * ink, -5 * ink**2]
        return torch.stack([*seen, (1.01 - ink).log()], dim=1)

    @cached_property
    def _heading(self) -> Tensor:
        return functional.normalize(self.at - self.came_from, dim=1)

    @cached_property
    def _layers(self) -> tuple[Tensor, Tensor, Tensor]:
        rows = torch.arange(len(self.ink), device=self.ink.device)
        outside = ((self.centres < 0) | (self.centres > self.side)).any(-1).float()
        return self._window(self.cells.road, self.tile), self._window(self.ink, rows), outside

    @cached_property
    def _index(self) -> Tensor:
        x, y = self.centres.long().clamp(0, self.side - 1).unbind(-1)
        return y * self.side + x

    def _window(self, grids: Tensor, which: Tensor) -> Tensor:
        index = which[:, None] * self.side**2 + self._index
        return grids.flatten(0, 2).index_select(0, index.flatten()).unflatten(0, index.shape)
