"""A tile's roads as the pen moves that the pointer head is taught. Lengths are in cells.

The pen goes down anywhere on an undrawn road and follows it straight through junctions. The order
is random on every pass, so there is no order to get wrong: whatever has been drawn so far, any
road still missing is a right next answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from navgpt_lite.model.pointer import features
from navgpt_lite.model.pointer.features import STEP_CELLS, PenState
from navgpt_lite.roads import geometry
from navgpt_lite.roads.types import LabelSpec, Line, Lines, Roads, lines_of

XY = NDArray[np.float64]  # one point

SAMPLES_PER_CELL = 4
STEP_SAMPLES = int(STEP_CELLS * SAMPLES_PER_CELL)
LAST_STEP_SHARE = 1.4  # what is left of a stroke is one step if it is shorter than this many
CORNER_CELLS = 0.5  # a step that would cut a corner by more than this ends on the corner
STRAIGHT_ON = np.cos(np.radians(50))  # a sharper turn at a junction ends the stroke
NOWHERE = np.array(features.NOWHERE)

# The pen is shown its own kinds of mistake, so that it recovers from them. Targets stay true.
JITTER_CELLS = 0.4
BREAK_PROB = 0.1
OVERSHOOT_PROB = 0.2


class Move(NamedTuple):
    """One token."""

    state: PenState
    came_from: XY
    at: XY
    target: XY = NOWHERE  # the next vertex; NOWHERE: stop
    undrawn: Line | None = None  # with the pen up, the points where it may go down


def plan_moves(lines: Lines, rng: np.random.Generator) -> list[Move]:
    """Return one random way to draw `lines`, which are split at their junctions."""
    undrawn = [_sample_evenly(line) for line in lines]
    moves, at = [], NOWHERE
    while True:
        moves.append(Move(PenState.UP, at, at, undrawn=np.vstack([np.empty((0, 2)), *undrawn])))
        if not undrawn:
            return moves
        moves += _stroke(undrawn, rng)
        at = moves[-1].at


def _stroke(undrawn: Lines, rng: np.random.Generator) -> list[Move]:
    """Draw both ways from a random point, taking the lines that are drawn out of `undrawn`."""
    lengths = np.array([len(line) for line in undrawn])
    line = undrawn.pop(rng.choice(len(undrawn), p=lengths / lengths.sum()))
    line = line[:: rng.choice([1, -1])]
    middle = rng.integers(len(line))
    start = line[middle] + rng.normal(0, JITTER_CELLS, 2)
    out = _half(Move(PenState.DOWN, start, start), _follow(line, undrawn)[middle:], undrawn, rng)
    returned = Move(PenState.RETURNED, out[:2][-1].at, start)
    return out + _half(
        returned, _follow(line[::-1], undrawn)[len(line) - 1 - middle :], undrawn, rng
    )


def _half(move: Move, path: Line, undrawn: Lines, rng: np.random.Generator) -> list[Move]:
    """Return the moves along `path`, of which the first is `move` with its target."""
    moves = []
    for target in list(_vertices(path, undrawn, rng)):
        moves.append(move._replace(target=target))
        move = Move(PenState.MOVED, move.at, target + rng.normal(0, JITTER_CELLS, 2))
    last = moves[-1]
    if len(moves) > 1 and last.target is NOWHERE and rng.random() < OVERSHOOT_PROB:
        moves.append(Move(PenState.MOVED, last.at, 2 * last.at - last.came_from))
    return moves


def _sample_evenly(line: Line) -> Line:
    along = geometry.distances(line)
    samples = np.linspace(0, along[-1], 2 + int(along[-1] * SAMPLES_PER_CELL))
    return np.stack([np.interp(samples, along, axis) for axis in line.T], axis=1)


def _leaving(line: Line) -> XY:
    """Return the direction in which `line` leaves its first point."""
    way = line[min(len(line) - 1, STEP_SAMPLES)] - line[0]
    return way / (np.hypot(*way) + 1e-9)


def _follow(path: Line, undrawn: Lines) -> Line:
    """Extend `path` straight on through junctions, taking the lines it uses out of `undrawn`."""
    while True:
        heading, end = -_leaving(path[::-1]), path[-1].tolist()
        onward = [
            (heading @ _leaving(line[::way]), index, way)
            for index, line in enumerate(undrawn)
            for way, first in ((1, 0), (-1, -1))
            if line[first].tolist() == end
        ]
        straightness, index, way = max(onward, default=(-1, 0, 0))
        if straightness < STRAIGHT_ON:
            return path
        path = np.concatenate([path, undrawn.pop(index)[::way][1:]])


def _vertices(path: Line, undrawn: Lines, rng: np.random.Generator) -> Iterator[XY]:
    """Yield the vertices along `path`, then NOWHERE; or break off and leave the rest undrawn."""
    break_at = rng.integers(len(path)) if rng.random() < BREAK_PROB else 0
    while len(path) > SAMPLES_PER_CELL:
        piece = path if len(path) < LAST_STEP_SHARE * STEP_SAMPLES else path[: STEP_SAMPLES + 1]
        (dx, dy), (x, y) = piece[-1] - piece[0], (piece - piece[0]).T
        bulge = np.abs(x * dy - y * dx) / (np.hypot(dx, dy) + 1e-9)
        end = bulge.argmax() if bulge.max() > CORNER_CELLS else len(piece) - 1
        yield path[end]
        if len(path) < break_at:
            undrawn.append(path)
            return
        path = path[end:]
    yield NOWHERE


NO_VALUE = -1
# Some tiles come with part of their roads drawn already, as loosely as a real map draws them.
KNOWN_PROB = 0.3
KNOWN_SHARES = (0.3, 1.0)
KNOWN_SHIFT_CELLS = 0.5
KNOWN_TOLERANCE_CELLS = 0.6
CROSSING_CELLS = 1.5  # this far around a crossing, cells are taught whether its roads meet


@dataclass(frozen=True)
class PointerExample:
    lines: Lines  # all the roads, known or not
    known: Lines
    moves: NDArray[np.float32]  # (tokens, 7): the pen's state, came_from, at and target
    starts: NDArray[np.float32]  # (times that the pen is up, cells + 1): probs of each, or the end
    values: NDArray[np.int64]  # (tokens, attributes): of the road that each step follows
    overpass: NDArray[np.float32]  # (side, side): 1 at an overpass, 0 at a junction, or NO_VALUE
    seed: int  # for dropout

    @property
    def tokens(self) -> int:
        return len(self.moves)

    @classmethod
    def of(cls, roads: Roads, side: int, labels: LabelSpec, rng: np.random.Generator) -> Self:
        lines = lines_of(roads)
        known, missing = _sample_known(lines, rng)
        moves = plan_moves(missing, rng)
        return cls(
            lines,
            known,
            np.array([(m.state, *m.came_from, *m.at, *m.target) for m in moves], np.float32),
            np.stack([_spread(m.undrawn, side) for m in moves if m.undrawn is not None]),
            _values(moves, roads, labels),
            _overpass(lines if labels.overpasses else [], side),
            int(rng.integers(2**63)),
        )


def _sample_known(lines: Lines, rng: np.random.Generator) -> tuple[Lines, Lines]:
    """Return the lines that are known, and those that are left to draw."""
    share = rng.uniform(*KNOWN_SHARES) if rng.random() < KNOWN_PROB else 0
    is_known, shift = rng.random(len(lines)) < share, rng.normal(0, KNOWN_SHIFT_CELLS, 2)
    known = [lines[i] + shift for i in np.flatnonzero(is_known)]
    missing = [lines[i] for i in np.flatnonzero(~is_known)]
    return geometry.simplify(known, KNOWN_TOLERANCE_CELLS), missing


def _spread(points: NDArray[np.float64], side: int) -> NDArray[np.float32]:
    """Return an even chance for each of `points`, by cell; the end if there are none."""
    x, y = points.astype(int).clip(0, side - 1).T
    counts = np.bincount(y * side + x if len(points) else [side**2], minlength=side**2 + 1)
    return (counts / counts.sum()).astype(np.float32)


def _values(moves: list[Move], roads: Roads, labels: LabelSpec) -> NDArray[np.int64]:
    values = np.full((len(moves), len(labels.attributes)), NO_VALUE)
    pieces, owners = geometry.to_pieces(lines_of(roads) if labels.attributes else [], 1.0)
    if len(pieces):
        middles = np.array([(move.at + move.target) / 2 for move in moves])
        steps = np.flatnonzero([move.target[0] > -1 for move in moves])
        nearest = owners[KDTree(pieces.mean(axis=1)).query(middles[steps])[1]]
        for column, (name, known) in enumerate(labels.attributes.items()):
            codes = {value: code for code, value in enumerate(known)}
            own = [codes.get(road.attributes.get(name, np.nan), NO_VALUE) for road in roads]
            values[steps, column] = np.array(own)[nearest]
    return values


def _overpass(lines: Lines, side: int) -> NDArray[np.float32]:
    target = np.full((side, side), NO_VALUE, np.float32)
    if lines:
        y, x = np.mgrid[:side, :side] + 0.5
        junctions = [(node, 0) for node, degree in geometry.degrees(lines).items() if degree > 2]
        bridges = [(point, 1) for point in geometry.crossings(geometry.to_segments(lines)[0])[1]]
        for point, value in junctions + bridges:
            target[np.hypot(x - point[0], y - point[1]) < CROSSING_CELLS] = value
    return target
