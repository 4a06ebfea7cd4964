"""A tile's roads as the pen moves that the pointer head is taught. Lengths are in cells.

The pen goes down anywhere on an undrawn road, follows it straight through junctions to its end,
returns, and follows it the other way. The order is random on every pass, so there is no order to
get wrong: whatever has been drawn so far, any road still missing is a right next answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from navgpt_lite.roads.road import Line, Lines

STEP_CELLS = 3.0
SAMPLES_PER_CELL = 4
CORNER_CELLS = 0.5  # a step that would cut a corner by more than this ends on the corner
STRAIGHT_ON = np.cos(np.radians(50))  # a sharper turn at a junction ends the stroke
OFF_TILE = np.full(2, -100.0)

# The pen is shown its own kinds of mistake, so that it recovers from them. Targets stay true.
JITTER_CELLS = 0.4
BREAK_CHANCE = 0.1
OVERSHOOT_CHANCE = 0.2


class Pen(IntEnum):
    UP = 0  # next: a point on an undrawn road, or the end of the answer
    DOWN = 1  # on the stroke's first point; next, as for the two below: a vertex, or stop
    MOVED = 2
    RETURNED = 3  # on the first point again, for the stroke's other half


@dataclass(frozen=True)
class Moves:
    """One row for each token."""

    pen: NDArray[np.int64]
    came_from: NDArray[np.float32]  # (tokens, 2)
    at: NDArray[np.float32]  # (tokens, 2)
    target: NDArray[np.float32]  # (tokens, 2), OFF_TILE for "stop"; unused while the pen is up
    undrawn: list[Line]  # for each time the pen is up, the points where it may go down
    roads: Lines
    seed: int  # for dropout

    @property
    def tokens(self) -> int:
        return len(self.pen)


def plan_moves(roads: Lines, rng: np.random.Generator) -> Moves:
    """Return one random way to draw `roads`, which are split at their junctions."""
    undrawn = [_sample_evenly(road) for road in roads]
    rows = [(Pen.UP, OFF_TILE, OFF_TILE, OFF_TILE)]
    starts = []
    while undrawn:
        starts.append(np.concatenate(undrawn))
        lengths = np.array([len(road) for road in undrawn])
        road = undrawn.pop(rng.choice(len(undrawn), p=lengths / lengths.sum()))
        road = road[:: rng.choice([1, -1])]
        middle = rng.integers(len(road))
        start = behind = road[middle] + rng.normal(0, JITTER_CELLS, 2)
        for pen, way, skip in (Pen.DOWN, road, middle), (Pen.RETURNED, road[::-1], -1 - middle):
            half = list(_trace(_follow(way, undrawn)[skip % len(road) :], undrawn, rng))
            came_from, at = behind, start
            for index, target in enumerate(half):
                if index:
                    came_from, at = at, half[index - 1] + rng.normal(0, JITTER_CELLS, 2)
                behind = at if index == 1 else behind
                rows.append((Pen.MOVED if index else pen, came_from, at, target))
            if len(half) > 1 and half[-1] is OFF_TILE and rng.random() < OVERSHOOT_CHANCE:
                rows.append((Pen.MOVED, at, 2 * at - came_from, OFF_TILE))
        rows.append((Pen.UP, at, at, OFF_TILE))
    pens, *points = zip(*rows, strict=True)
    came_from, at, target = np.array(points, np.float32)
    starts.append(np.empty((0, 2)))
    return Moves(np.array(pens), came_from, at, target, starts, roads, int(rng.integers(2**63)))


def _sample_evenly(road: Line) -> Line:
    along = np.r_[0, np.hypot(*np.diff(road, axis=0).T).cumsum()]
    samples = np.linspace(0, along[-1], 2 + int(along[-1] * SAMPLES_PER_CELL))
    return np.stack([np.interp(samples, along, axis) for axis in road.T], axis=1)


def _leaving(road: Line) -> NDArray[np.float64]:
    """Return the direction in which `road` leaves its first point."""
    way = road[min(len(road) - 1, int(STEP_CELLS * SAMPLES_PER_CELL))] - road[0]
    return way / (np.hypot(*way) + 1e-9)


def _follow(path: Line, undrawn: Lines) -> Line:
    """Extend `path` straight on through junctions, taking the roads it uses out of `undrawn`."""
    while True:
        heading, end = -_leaving(path[::-1]), path[-1].tolist()
        onward = [
            (heading @ _leaving(road[::way]), index, way)
            for index, road in enumerate(undrawn)
            for way, first in ((1, 0), (-1, -1))
            if road[first].tolist() == end
        ]
        straightness, index, way = max(onward, default=(-1, 0, 0))
        if straightness < STRAIGHT_ON:
            return path
        path = np.concatenate([path, undrawn.pop(index)[::way][1:]])


def _trace(path: Line, undrawn: Lines, rng: np.random.Generator) -> Iterator[NDArray[np.float64]]:
    """Yield the vertices along `path`, then OFF_TILE; or break off and leave the rest undrawn."""
    step = int(STEP_CELLS * SAMPLES_PER_CELL)
    break_at = rng.integers(len(path)) if rng.random() < BREAK_CHANCE else 0
    while len(path) > SAMPLES_PER_CELL:
        piece = path if len(path) < 1.4 * step else path[: step + 1]
        (dx, dy), (x, y) = piece[-1] - piece[0], (piece - piece[0]).T
        bulge = np.abs(x * dy - y * dx) / (np.hypot(dx, dy) + 1e-9)
        reach = bulge.argmax() if bulge.max() > CORNER_CELLS else len(piece) - 1
        yield path[reach]
        if len(path) < break_at:
            undrawn.append(path)
            return
        path = path[reach:]
    yield OFF_TILE
