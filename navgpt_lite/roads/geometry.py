"""Exact operations on roads. Roads meet where they share a vertex, and nowhere else."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import shapely
from numpy.typing import NDArray

from navgpt_lite.roads.types import Line, Lines, Point

Box = tuple[float, float, float, float]  # x0, y0, x1, y1
Points = NDArray[np.float64]  # (points, 2)
Segments = NDArray[np.float64]  # (segments, 2 ends, 2)
Indices = NDArray[np.intp]

CAPTION_TOLERANCE_PX = 1.5  # above the staircase of a line traced from pixels
END_SHARE = 5e-7  # a point this near a segment's end is that end, bit for bit


def length(road: Line) -> float:
    return float(np.hypot(*(road[1:] - road[:-1]).T).sum())


def distances(line: Line) -> NDArray[np.float64]:
    """Return how far along a line each of its vertices is."""
    return np.append(0, np.hypot(*np.diff(line, axis=0).T).cumsum())


def sizes(segments: Segments) -> NDArray[np.float64]:
    return np.hypot(*(segments[:, 1] - segments[:, 0]).T)


def ends(road: Line) -> tuple[Point, Point]:
    return (road.item(0, 0), road.item(0, 1)), (road.item(-1, 0), road.item(-1, 1))


def vertices(road: Line) -> list[Point]:
    return [(x, y) for x, y in road.tolist()]


def degrees(roads: Lines) -> Counter[Point]:
    """Count the road ends at each node of roads that are split at junctions."""
    return Counter(end for road in roads for end in ends(road))


def to_shapely(roads: Lines) -> NDArray[np.object_]:
    """Return one shapely LineString for each road."""
    if not roads:
        return np.empty(0, object)
    owners = np.repeat(np.arange(len(roads)), [len(road) for road in roads])
    return shapely.linestrings(np.concatenate(roads), indices=owners)


def from_shapely(
    lines: shapely.Geometry | Sequence[shapely.Geometry] | NDArray[np.object_],
) -> Lines:
    """Return one road for each part of shapely lines."""
    points, owners = shapely.get_coordinates(shapely.get_parts(lines), return_index=True)
    return [points[run] for run in runs(owners)]


def runs(labels: Indices) -> list[slice]:
    """Return each run of equal labels, which are 0 or more."""
    bounds = np.flatnonzero(np.diff(labels, prepend=-1, append=-1)).tolist()
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def transformed(roads: Lines, convert: Callable[[Points], Points]) -> Lines:
    """Move the vertices of all roads with one call of `convert`."""
    stops = np.cumsum([len(road) for road in roads], dtype=int)
    return np.split(convert(np.concatenate(roads)), stops[:-1]) if roads else []


def to_segments(roads: Lines) -> tuple[Segments, Indices]:
    """Return the segments of non-zero length, in order, and the index of the road of each."""
    points = np.concatenate([np.empty((0, 2)), *roads])
    owners = np.repeat(np.arange(len(roads)), [len(road) for road in roads])
    real = (owners[1:] == owners[:-1]) & (points[1:] != points[:-1]).any(axis=1)
    return np.stack([points[:-1], points[1:]], axis=1)[real], owners[1:][real]


def to_pieces(roads: Lines, max_px: float) -> tuple[Segments, Indices]:
    """Like `to_segments`, with each segment cut into equal pieces no longer than given."""
    segments, owners = to_segments(roads)
    counts = np.ceil(sizes(segments) / max_px).astype(np.intp)
    parent = np.repeat(np.arange(len(segments)), counts)
    number = np.arange(len(parent)) - (counts.cumsum() - counts)[parent]
    shares = np.column_stack([number, number + 1]) / counts[parent, None]
    return between(segments[parent], shares), owners[parent]


def between(segments: Segments, shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the points at (segments, n) `shares` of the way along each segment.

    Shares of 0 and 1 give the ends bit for bit, so junctions stay shared.
    """
    return segments[:, :1] * (1 - shares[..., None]) + segments[:, 1:] * shares[..., None]


def project(points: Points, segments: Segments) -> tuple[Points, NDArray[np.float64]]:
    """Return the nearest point of each segment to its point, and its share of the way along."""
    start, step = segments[:, 0], segments[:, 1] - segments[:, 0]
    shares = ((points - start) * step).sum(axis=1) / (step**2).sum(axis=1)
    shares[shares < END_SHARE], shares[shares > 1 - END_SHARE] = 0, 1
    return between(segments, shares[:, None])[:, 0], shares


def crossings(segments: Segments) -> tuple[Indices, Points]:
    """Return the (2, n) pairs of segments that touch without a shared vertex, and where."""
    lines = shapely.linestrings(segments)
    pairs = shapely.STRtree(lines).query(lines)
    shared = (segments[pairs[0], :, None] == segments[pairs[1], None]).all(axis=3).any(axis=(1, 2))
    pairs = pairs[:, ~shared & (pairs[0] < pairs[1])]
    pairs = pairs[:, shapely.intersects(*lines[pairs])]
    return pairs, shapely.get_coordinates(shapely.centroid(shapely.intersection(*lines[pairs])))


def from_segments(segments: Segments) -> Lines:
    """Chain segments into roads that run from junction to junction, dropping repeats."""
    # As complex numbers, points sort and compare in one step. Adding zero turns -0.0 into 0.0.
    pairs = np.sort(segments[..., 0] + 1j * segments[..., 1] + 0.0, axis=1)
    pairs = pairs[np.lexsort(pairs.T)]
    keep = pairs[:, 0] != pairs[:, 1]
    keep[1:] &= (pairs[1:] != pairs[:-1]).any(axis=1)
    if not keep.any():
        return []
    lines = shapely.linestrings(pairs[keep].real, pairs[keep].imag)
    return from_shapely(shapely.line_merge(shapely.multilinestrings(lines)))


def merge_lines(roads: Lines) -> Lines:
    """Like `split_at_junctions`, but much quicker, for roads that meet only at their ends."""
    return from_shapely(shapely.line_merge(shapely.multilinestrings(to_shapely(roads))))


def split_at_junctions(roads: Lines) -> Lines:
    """Return the same network as roads that end at junctions and dead ends, and only there.

    Roads that cross without a shared vertex, as at a bridge, stay apart.
    """
    return from_segments(to_segments(roads)[0])


def clip(roads: Lines, box: Box) -> Lines:
    """Return the parts of `roads` inside `box`, border included, in unchanged coordinates.

    A road that leaves the box and comes back becomes two roads.
    """
    segments, owners = to_segments(roads)
    low, high = np.array(box[:2], float), np.array(box[2:], float)
    near = ((segments.max(axis=1) >= low) & (segments.min(axis=1) <= high)).all(axis=1)
    segments, owners = segments[near], owners[near]
    start, step = segments[:, 0], segments[:, 1] - segments[:, 0]
    with np.errstate(all="ignore"):
        sides = np.sort([(low - start) / step, (high - start) / step], axis=0)
    enter = np.where(step == 0, 0, sides[0]).max(axis=1, initial=0)
    leave = np.where(step == 0, 1, sides[1]).min(axis=1, initial=1)
    inside = enter < leave
    shares = np.stack([enter, leave], axis=1)[inside]
    segments, owners = segments[inside], owners[inside]
    cut = between(segments, shares).clip(low, high)
    breaks = (owners[1:] != owners[:-1]) | (cut[1:, 0] != cut[:-1, 1]).any(axis=1)
    chains = np.split(cut, np.flatnonzero(breaks) + 1) if len(cut) else []
    parts = [np.concatenate([chain[:1, 0], chain[:, 1]]) for chain in chains]
    return [part for part in parts if (part != part[0]).any()]


def simplify(roads: Lines, tolerance_px: float) -> Lines:
    """Drop vertices within the tolerance of a straight line. Each road keeps its two ends.

    Split at junctions first: a junction in the middle of a road is a vertex like any other.
    """
    halves = list(map(_halves, roads))
    lines = to_shapely([half for road in halves for half in road])
    simple = iter(from_shapely(shapely.simplify(lines, tolerance_px, preserve_topology=False)))
    return [
        np.concatenate([next(simple), next(simple)[1:]]) if len(road) == 2 else next(simple)
        for road in halves
    ]


def canonical(roads: Lines, size_px: int) -> Lines:
    """Return a tile's roads in the one form that captions hold.

    They are split at junctions, simplified, and rounded into 0..size_px-1. Each runs from its
    upper end, and they are sorted top to bottom, then left to right.
    """
    roads = _ordered(split_at_junctions(roads))
    while True:  # rounding can join roads or straighten them, so repeat until nothing changes
        simple = simplify(roads, CAPTION_TOLERANCE_PX)
        result = _ordered(split_at_junctions([r.round().clip(0, size_px - 1) for r in simple]))
        if len(result) == len(roads) and all(map(np.array_equal, result, roads)):
            return result
        roads = result


def _halves(road: Line) -> Lines:
    """Cut a loop in two, since GEOS may move the first vertex of a closed line."""
    if len(road) == 2 or len(set(ends(road))) == 2:
        return [road]
    farthest = 1 + np.hypot(*(road[1:-1] - road[0]).T).argmax()
    return [road[: farthest + 1], road[farthest:]]


def _ordered(roads: Lines) -> Lines:
    degree, turned = degrees(roads), []
    for road in roads:
        points = road[:, ::-1].tolist()  # with y first, they sort in reading order
        if points[0] == points[-1] and degree[ends(road)[0]] == 2:  # a lone ring starts at its top
            top = points.index(min(points))
            points = points[top:-1] + points[: top + 1]
        turned.append(min(points, points[::-1]))
    return [np.array(points)[:, ::-1].copy() for points in sorted(turned)]
