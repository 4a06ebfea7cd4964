"""A made-up road network: three classes of road, with junctions, level crossings and overpasses."""

from itertools import combinations

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from navgpt_lite.roads.road import Line, Lines, Road, Roads

HIGHWAYS = ("primary", "residential", "track")
THROUGH_SHARES, BRANCH_SHARES = (0.7, 0.2, 0.1), (0.1, 0.5, 0.4)  # of each class
TWO_WAY_CHANCE = 0.7  # that a branch leaves its road on both sides
OVERPASS_CHANCE = 0.55
STEP_PX = 5.0
CLEARANCE_PX = 30.0  # between roads that do not meet, and between junctions
SHORTEST_ROAD_STEPS = 10
RAMP_STEPS = 6  # of each road, on both sides of an overpass


def grow_network(rng: Generator, size_px: int) -> tuple[Roads, list[tuple[int, Line]]]:
    """Return the roads and, for each overpass, the number of the upper road and its deck.

    Roads that meet share a vertex. At an overpass, neither road has a vertex near the other.
    """
    lines: Lines = []
    for _ in range(max(2, round(size_px / 330))):
        lines += _join(rng, through_line(rng, size_px), lines, stop_chance=0.1)
    through = len(lines)
    for _ in range(round(rng.uniform(22, 34) * (size_px / 1000) ** 2)):
        lines += _branch(rng, lines)
    lines, decks = _raise_overpasses(rng, lines)
    shares = [THROUGH_SHARES] * through + [BRANCH_SHARES] * (len(lines) - through)
    classes = [{"highway": str(rng.choice(HIGHWAYS, p=p))} for p in shares]
    return [Road(line, attributes=one) for line, one in zip(lines, classes, strict=True)], decks


def _branch(rng: Generator, lines: Lines) -> Lines:
    """Return a road that leaves or crosses one of `lines`, if there is room for it."""
    parent = lines[rng.integers(len(lines))]
    at = int(rng.integers(1, len(parent) - 1))
    if _is_crowded(parent[at], lines):
        return []
    outward = heading_at(parent, at) + rng.choice([-1, 1]) * np.pi / 2 + rng.normal(0, 0.2)
    arms: Lines = []
    for turn in (0, np.pi) if rng.random() < TWO_WAY_CHANCE else (0,):
        arm = _wander(rng, parent[at], outward + turn, rng.uniform(60, 230))
        arms += _join(rng, arm, lines, stop_chance=0.45)
    return [np.vstack([arms[0][::-1], arms[1][1:]])] if len(arms) == 2 else arms


def _raise_overpasses(rng: Generator, lines: Lines) -> tuple[Lines, list[tuple[int, Line]]]:
    """Take the shared vertex, and its neighbours, out of both roads at some of the crossings."""
    kept, decks = [np.ones(len(line), bool) for line in lines], []
    inner = [
        {(x, y): at for at, (x, y) in enumerate(line[RAMP_STEPS:-RAMP_STEPS].tolist(), RAMP_STEPS)}
        for line in lines
    ]
    for one, other in combinations(range(len(lines)), 2):
        for point in sorted(inner[one].keys() & inner[other].keys()):
            if rng.random() < OVERPASS_CHANCE:
                for road in rng.permutation([one, other]).tolist():  # the last is the upper
                    at = inner[road][point]
                    kept[road][at - 1 : at + 2] = False
                decks.append((road, lines[road][at + np.array([-3, -2, 2, 3])]))
    return [line[keep] for line, keep in zip(lines, kept, strict=True)], decks


def through_line(rng: Generator, size_px: int) -> Line:
    """Return a line through a random point that runs out of the scene both ways."""
    line = _wander(rng, np.zeros(2), rng.uniform(0, 2 * np.pi), 3.2 * size_px)
    line += rng.uniform(0.1, 0.9, 2) * size_px - line[len(line) // 2]
    inside = np.flatnonzero((np.abs(line - size_px / 2) < size_px / 2 + CLEARANCE_PX).all(axis=1))
    return line[inside[0] : inside[-1] + 1]


def _wander(rng: Generator, start: NDArray, heading: float, length_px: float) -> Line:
    """Return a line that is straight, or sways about its heading."""
    along = np.arange(0, length_px, STEP_PX)[:, None]
    waves = np.sin(along / rng.uniform(45, 220, 3) + rng.uniform(0, 2 * np.pi, 3)).sum(axis=1)
    headings = heading + rng.choice([0, 0.15, 0.3]) * (waves - waves[0])
    return np.cumsum(np.vstack([start, STEP_PX * unit(headings)]), axis=0)


def _join(rng: Generator, line: Line, roads: Lines, stop_chance: float) -> Lines:
    """Fit `line` in: it ends on or crosses a road that it meets squarely, and else stops short."""
    if not roads:
        return [line]
    vertices = np.concatenate(roads)
    distance, nearest = KDTree(vertices).query(line)
    line, end = line.copy(), len(line)
    near = np.diff(distance < CLEARANCE_PX, prepend=False, append=False)
    for first, stop in np.flatnonzero(near).reshape(-1, 2):
        at = first + distance[first:stop].argmin()
        is_square = stop - first < (2.6 if at else 1.5) * CLEARANCE_PX / STEP_PX
        junction = vertices[nearest[at]]
        if not is_square or distance[at] > STEP_PX or _is_crowded(junction, roads):
            end = first
            break
        line[at] = junction
        if at and rng.random() < stop_chance:
            end = at + 1
            break
    return [line[:end]] if end > SHORTEST_ROAD_STEPS else []


def _is_crowded(point: NDArray, roads: Lines) -> bool:
    """Say whether a junction here would be close to another, or to the end of its road."""
    near = [np.hypot(*(road - point).T) < CLEARANCE_PX for road in roads]
    return sum(int(on.any()) + int(on[0] or on[-1]) for on in near) > 1


def heading_at(line: Line, at: int) -> float:
    dx, dy = line[at + 1] - line[at - 1]
    return float(np.arctan2(dy, dx))


def unit(heading: ArrayLike) -> NDArray:
    return np.stack([np.cos(heading), np.sin(heading)], axis=-1)
