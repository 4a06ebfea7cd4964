"""The roads of overlapping views become one network.

There is no seam to cut along. The views vote on every short piece of road, the most central copy
of each piece is kept, and the pieces are joined up. Then roads that too few views were sure
of are pruned. Views that agree exactly give their roads back unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from navgpt_lite.mapping.voting import PIECE_PX, SAME_ROAD_PX, Floats, View, hold_vote
from navgpt_lite.roads.geometry import (
    Point,
    Segments,
    degrees,
    ends,
    from_segments,
    length,
    simplify,
    sizes,
    split_at_junctions,
    to_pieces,
    to_segments,
    to_shapely,
)
from navgpt_lite.roads.repair import cut_segments, drop_stubs, join_loose_ends, merge_junctions
from navgpt_lite.roads.road import Lines

SNAP_PX = 7.0
STUB_PX = 10.0
JUNCTION_PX = 3.0  # junctions nearer than this are one
SMOOTH_PX = 0.3
# The confidence that a road needs. A gap costs routes more than a wrong link, so links need least.
LINK_CONFIDENCE = 0.2
DEAD_END_CONFIDENCE = 0.35
SHORTCUT_CONFIDENCE = 0.5
SHORTCUT_PX = 40.0  # a link is a shortcut if there is another way round that is shorter than this
PRUNING_ROUNDS = 3  # dropping one dead end can leave another


@dataclass(frozen=True)
class _Support:
    """The result of the vote, by place."""

    places: KDTree
    confidence: Floats

    def at(self, pieces: Segments) -> Floats:
        return self.confidence[self.places.query(pieces.mean(axis=1))[1]]

    def along(self, roads: Lines) -> Floats:
        """Return the mean confidence of each road."""
        pieces, owners = to_pieces(roads, PIECE_PX)
        size = sizes(pieces)
        return np.bincount(owners, self.at(pieces) * size) / np.bincount(owners, size)


def stitch(views: Sequence[View]) -> tuple[Lines, list[float]]:
    """Return the network, split at its junctions, and the confidence of each road."""
    boxes = shapely.box(*np.array([view.box for view in views]).reshape(-1, 4).T)
    index = shapely.STRtree(boxes)
    parts: Lines = []
    samples = [np.empty((0, 3))]
    settled: set[Point] = set()
    for number, view in enumerate(views):
        if any(map(length, view.roads)):
            near = sorted(index.query(boxes[number]))
            ballot = hold_vote([views[other] for other in near], near.index(number))
            parts += simplify(from_segments(ballot.pieces), SMOOTH_PX)
            samples.append(np.column_stack([ballot.pieces.mean(axis=1), ballot.confidence]))
            settled |= ballot.settled
    table = np.concatenate(samples)
    support = _Support(KDTree(table[:, :2]), table[:, 2])

    roads = join_loose_ends(split_at_junctions(parts), SNAP_PX, settled)
    roads = _tidy(_join_crossings(roads, views), settled)
    for _ in range(PRUNING_ROUNDS):
        roads = _tidy(_trim_dead_ends(_drop_weak_links(roads, support), support), settled)
    return roads, support.along(roads).clip(0, 1).tolist()


def _crossings(segments: Segments) -> tuple[NDArray[np.intp], Floats]:
    """Return the (2, n) pairs of segments that touch without a shared vertex, and where."""
    lines = shapely.linestrings(segments)
    pairs = shapely.STRtree(lines).query(lines, "intersects")
    shared = (segments[pairs[0], :, None] == segments[pairs[1], None]).all(axis=3).any(axis=(1, 2))
    pairs = pairs[:, ~shared & (pairs[0] < pairs[1])]
    return pairs, shapely.get_coordinates(shapely.centroid(shapely.intersection(*lines[pairs])))


def _join_crossings(roads: Lines, views: Sequence[View]) -> Lines:
    """Make each crossing a junction, unless a view drew it as a bridge, with no shared vertex."""
    bridges = [np.empty((0, 2)), *(_crossings(to_segments(view.roads)[0])[1] for view in views)]
    segments, _ = to_segments(roads)
    pairs, points = _crossings(segments)
    level = KDTree(np.concatenate(bridges)).query(points)[0] > JUNCTION_PX
    cuts = pairs[:, level].ravel(), np.tile(points[level], (2, 1))
    return from_segments(cut_segments(segments, *cuts))


def _tidy(roads: Lines, settled: set[Point]) -> Lines:
    roads = merge_junctions(drop_stubs(roads, STUB_PX, settled), JUNCTION_PX)
    return simplify(drop_stubs(_drop_slivers(roads), STUB_PX, settled), SMOOTH_PX)


def _drop_slivers(roads: Lines) -> Lines:
    """Of roads that run side by side between the same two nodes, keep the shortest."""
    between: dict[frozenset[Point], Lines] = {}
    for road in sorted(roads, key=length):
        nodes = frozenset(ends(road))
        twins = between.setdefault(nodes, [])
        is_knot = len(nodes) == 1 and np.ptp(road, axis=0).max() < SAME_ROAD_PX
        gaps = (shapely.hausdorff_distance(*to_shapely([road, twin]), 0.25) for twin in twins)
        if not is_knot and all(gap > SAME_ROAD_PX for gap in gaps):
            twins.append(road)
    return split_at_junctions([road for twins in between.values() for road in twins])


def _drop_weak_links(roads: Lines, support: _Support) -> Lines:
    """Drop the least sure links and, weakest first, doubtful ones that only cut a corner."""
    confidence, degree = support.along(roads), degrees(roads)
    graph = nx.MultiGraph()
    for number, road in enumerate(roads):
        if confidence[number] >= LINK_CONFIDENCE or min(degree[end] for end in ends(road)) == 1:
            graph.add_edge(*ends(road), key=number, weight=length(road))
    for number in np.argsort(confidence)[: np.sum(confidence < SHORTCUT_CONFIDENCE)].tolist():
        (first, last), own_px = ends(roads[number]), length(roads[number])
        if own_px < SHORTCUT_PX and graph.has_edge(first, last, number):
            graph.remove_edge(first, last, number)
            if last not in nx.single_source_dijkstra_path_length(graph, first, SHORTCUT_PX):
                graph.add_edge(first, last, key=number, weight=own_px)
    return split_at_junctions([roads[number] for *_, number in graph.edges(keys=True)])


def _trim_dead_ends(roads: Lines, support: _Support) -> Lines:
    """Cut each road back from its dead ends, to the stretch with the most confidence to spare."""
    degree = degrees(roads)
    kept = []
    for road in roads:
        free_start, free_stop = (degree[end] == 1 for end in ends(road))
        if free_start or free_stop:
            pieces, _ = to_pieces([road], PIECE_PX)
            spare = (support.at(pieces) - DEAD_END_CONFIDENCE) * sizes(pieces)
            gain = np.append(0, spare.cumsum())
            lowest = np.minimum.accumulate(gain) if free_start else 0
            stop = (gain - lowest).argmax() if free_stop else len(pieces)
            start = gain[: stop + 1].argmin() if free_start else 0
            road = np.vstack([pieces[:, 0], road[-1]])[start : stop + 1]
        kept.append(road)
    return split_at_junctions(kept)
