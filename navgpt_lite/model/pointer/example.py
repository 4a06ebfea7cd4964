"""One tile's label as the pointer head is taught it. Lengths are in cells."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from navgpt_lite.model.pointer.moves import Move, plan_moves
from navgpt_lite.roads.geometry import crossings, degrees, simplify, to_pieces, to_segments
from navgpt_lite.roads.label_spec import LabelSpec
from navgpt_lite.roads.road import Lines, Roads, lines_of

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
    return simplify(known, KNOWN_TOLERANCE_CELLS), [lines[i] for i in np.flatnonzero(~is_known)]


def _spread(points: NDArray[np.float64], side: int) -> NDArray[np.float32]:
    """Return an even chance for each of `points`, by cell; the end if there are none."""
    x, y = points.astype(int).clip(0, side - 1).T
    counts = np.bincount(y * side + x if len(points) else [side**2], minlength=side**2 + 1)
    return (counts / counts.sum()).astype(np.float32)


def _values(moves: list[Move], roads: Roads, labels: LabelSpec) -> NDArray[np.int64]:
    values = np.full((len(moves), len(labels.attributes)), NO_VALUE)
    pieces, owners = to_pieces(lines_of(roads) if labels.attributes else [], 1.0)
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
        junctions = [(node, 0) for node, degree in degrees(lines).items() if degree > 2]
        bridges = [(point, 1) for point in crossings(to_segments(lines)[0])[1]]
        for point, value in junctions + bridges:
            target[np.hypot(x - point[0], y - point[1]) < CROSSING_CELLS] = value
    return target
