"""Overlapping views vote on each short piece of road: whether it is there, and where."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from navgpt_lite.roads import geometry
from navgpt_lite.roads.geometry import Box, Point, Segments, ends, into_pieces, reach, to_segments
from navgpt_lite.roads.repair import PARALLEL_COSINE, first_of_each, unit
from navgpt_lite.roads.road import Lines

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

PIECE_PX = 3.0
SAME_ROAD_PX = 6.0  # parallel pieces of two views that lie nearer than this are one road
OVERHANG_PX = 1.0  # a piece vouches this far beyond its ends, which covers the outside of a bend
AGREED_PX = 0.5
EDGE_PX = 32.0  # a view sees little context this near its edge, so its vote fades


@dataclass(frozen=True)
class View:
    """What a model drew in one window of a scene, in the scene's pixels."""

    box: Box
    roads: Lines
    confidence: Sequence[float]

    @cached_property
    def tips(self) -> Floats:
        return np.array([end for road in self.roads for end in ends(road)]).reshape(-1, 2)


@dataclass(frozen=True)
class Ballot:
    """The pieces of which one view has the best copy, moved to where the views put them."""

    pieces: Segments
    confidence: Floats  # the views' weighted mean; one that did not draw the piece counts as 0
    settled: set[Point]  # dead ends that every view drew in the same place


def hold_vote(views: Sequence[View], chosen: int) -> Ballot:
    """Vote on the roads of `views[chosen]`, given all the views that overlap it.

    Every call must list views in the same order, which breaks ties between copies.
    """
    boxes = np.array([view.box for view in views], float)
    pieces, confidence, view_of = _pieces_around(views, chosen)
    middles = pieces.mean(axis=1)
    own = np.flatnonzero(view_of == chosen)
    piece, copy, offset = _find_copies(pieces, own, view_of)

    weights = (_insets(middles[own, None], boxes) / EDGE_PX + 1e-3).clip(0, 1).prod(axis=2)
    weight = weights[piece, view_of[copy]] / weights.sum(axis=1)[piece]
    shift = _sums(piece, weight[:, None] * offset) / np.bincount(piece, weight)[:, None]

    # Copies are ranked in coarse steps of how central they are. With a smooth ranking, a road
    # that runs midway between two views would change hands at every piece.
    centrality = np.log2((_insets(middles, boxes[view_of]) + 1).prod(axis=1)).astype(int)
    rank = centrality * len(views) + view_of
    best = np.bincount(piece, rank[copy] > rank[own[piece]]) == 0

    corners, corner_of, degree = np.unique(
        pieces[own].reshape(-1, 2), axis=0, return_inverse=True, return_counts=True
    )
    moved = corners + _sums(corner_of, shift.repeat(2, axis=0)) / degree[:, None]
    # A junction keeps all its arms. If two views kept two each, neither would have an end to join.
    junctions = (degree > 2) & (np.bincount(corner_of, best.repeat(2)) > 1)
    best |= junctions[corner_of].reshape(-1, 2).any(axis=1)
    settled = moved[degree == 1][_all_end_at(views, corners[degree == 1])]
    return Ballot(
        pieces=moved[corner_of].reshape(-1, 2, 2)[best],
        confidence=np.bincount(piece, weight * confidence[copy])[best],
        settled={(x, y) for x, y in settled.tolist()},
    )


def _pieces_around(views: Sequence[View], chosen: int) -> tuple[Segments, Floats, Indices]:
    """Return the pieces in reach of the chosen view's roads, with their confidence and view."""
    segments, road_of = to_segments([road for view in views for road in view.roads])
    own = np.concatenate(views[chosen].roads)
    near = reach(segments, own.min(axis=0) - SAME_ROAD_PX, own.max(axis=0) + SAME_ROAD_PX)
    pieces, segment_of = into_pieces(segments[near], PIECE_PX)
    road_of = road_of[near][segment_of]
    view_of = np.repeat(np.arange(len(views)), [len(view.roads) for view in views])
    return pieces, np.concatenate([view.confidence for view in views])[road_of], view_of[road_of]


def _find_copies(
    pieces: Segments, own: Indices, view_of: Indices
) -> tuple[Indices, Indices, Floats]:
    """Match each of the `own` pieces with its nearest copy in each view, itself included.

    Return, for each match, a position in `own`, the copy's index, and the offset to the copy.
    """
    middles, heading = pieces.mean(axis=1), unit(pieces[:, 1] - pieces[:, 0])
    pairs = KDTree(middles[own]).sparse_distance_matrix(
        KDTree(middles, balanced_tree=False), SAME_ROAD_PX, output_type="ndarray"
    )
    piece, copy = pairs["i"], pairs["j"]
    offset = geometry.project(middles[own[piece]], pieces[copy])[0] - middles[own[piece]]
    parallel = abs((heading[copy] * heading[own[piece]]).sum(axis=1)) > PARALLEL_COSINE
    beside = abs((heading[copy] * offset).sum(axis=1)) < OVERHANG_PX
    alike = np.flatnonzero((parallel & beside) | (copy == own[piece]))
    contest = piece * (view_of[-1] + 1) + view_of[copy]
    nearest = alike[first_of_each(contest[alike], np.hypot(*offset[alike].T))]
    return piece[nearest], copy[nearest], offset[nearest]


def _all_end_at(views: Sequence[View], points: Floats) -> NDArray[np.bool_]:
    """Return whether every view that covers each point has a road end there."""
    tips = np.concatenate([view.tips for view in views])
    view_of = np.repeat(np.arange(len(views)), [len(view.tips) for view in views])
    point, tip = np.nonzero(cdist(points, tips, "chebyshev") <= AGREED_PX)
    objects = _insets(points[:, None], np.array([view.box for view in views])).min(axis=2) >= 0
    objects[point, view_of[tip]] = False
    return ~objects.any(axis=1)


def _insets(points: Floats, boxes: Floats) -> Floats:
    """Return how far inside its box each point lies, in x and in y."""
    return np.minimum(points - boxes[..., :2], boxes[..., 2:] - points)


def _sums(groups: Indices, vectors: Floats) -> Floats:
    return np.column_stack([np.bincount(groups, column) for column in vectors.T])
