"""Drawn roads against a known map: drop what it has, and end the rest exactly on its lines.

Known roads never move. A new road gives way to meet them, by a few metres at most.
"""

import numpy as np
from scipy.spatial import KDTree

from navgpt_lite.mapping.known_lines import KnownLines
from navgpt_lite.mapping.splicing import (
    find_copies,
    keep_pieces,
    merge_at,
    move_nodes,
    split_near,
)
from navgpt_lite.roads.geometry import (
    Point,
    degrees,
    ends,
    length,
    to_pieces,
    to_segments,
    vertices,
)
from navgpt_lite.roads.road import Roads, lines_of

TOUCH_PX = 0.01
# These distances are in the known roads' reach.
PIECE = 0.25
SAME_NODE = 0.5
STUB = 2  # a dead end must lead this far away from the known roads
SHOULDER = 1.5  # and a road between two of their points this far, unless it closes a gap


def conflate(drawn: Roads, known: KnownLines, overpasses: bool) -> Roads:
    """Return the roads that a map lacks, joined to it, most confident first.

    With `overpasses`, the model has put a node wherever a road crosses a known one on the level.
    """
    roads = drawn
    if drawn and known.lines:
        roads = _subtracted(drawn, known)
        crossings = known.level_crossings(lines_of(roads))
        if overpasses:
            nodes = KDTree(list(degrees(lines_of(drawn))))
            crossings = crossings[nodes.query(crossings)[0] < known.reach_px]
        roads = _without_overshoots(_through(roads, vertices(crossings), known), known)
        roads = _attached(roads, _landings(roads, known), known)
        roads = _pruned(_through(roads, _unmet_nodes(roads, known, overpasses), known), known)
    return sorted(roads, key=lambda road: -road.confidence)


def attach(roads: Roads, known: KnownLines) -> Roads:
    """Join roads to a map where they cross it or end near it, and drop none of them."""
    if not known.lines:
        return roads
    roads = _through(roads, vertices(known.level_crossings(lines_of(roads))), known)
    return _attached(roads, _landings(roads, known), known)


def as_one_network(new: Roads, known: Roads) -> tuple[Roads, Roads]:
    """Split the known roads where new ones end on them, so that both share those nodes exactly."""
    known, nodes = split_near(known, degrees(lines_of(new)), TOUCH_PX, TOUCH_PX)
    return move_nodes(new, nodes, 0), known


def _subtracted(drawn: Roads, known: KnownLines) -> Roads:
    pieces, owners = to_pieces(lines_of(drawn), PIECE * known.reach_px)
    is_new = np.ones(len(pieces), bool)
    is_new[find_copies(pieces, to_segments(known.lines)[0], known.reach_px)[0]] = False
    return merge_at(*keep_pieces(drawn, pieces, owners, is_new))


def _through(roads: Roads, points: list[Point], known: KnownLines) -> Roads:
    """Give each road that passes one of these points of the known map a node there."""
    joined = _classify_nodes(roads, known)[0]
    roads, nodes = split_near(roads, points, known.reach_px, SAME_NODE * known.reach_px)
    return _attached(roads, {n: point for point, n in nodes.items() if n not in joined}, known)


def _without_overshoots(roads: Roads, known: KnownLines) -> Roads:
    joined, free = _classify_nodes(roads, known)
    return [
        road
        for road in roads
        if length(road.line) >= STUB * known.reach_px
        or joined.isdisjoint(ends(road.line))
        or free.isdisjoint(ends(road.line))
    ]


def _landings(roads: Roads, known: KnownLines) -> dict[Point, Point]:
    free = _classify_nodes(roads, known)[1]
    ways = (way for line in lines_of(roads) for way in (line, line[::-1]))
    return known.landings([way for way in ways if ends(way)[0] in free])


def _unmet_nodes(roads: Roads, known: KnownLines, only_dead_ends: bool) -> list[Point]:
    """Return the known roads' ends and junctions that have no new road's end nearby."""
    joined = KDTree(np.reshape(list(_classify_nodes(roads, known)[0]), (-1, 2)))
    unmet = known.nodes.data[joined.query(known.nodes.data)[0] > SHOULDER * known.reach_px]
    return [node for node in vertices(unmet) if node in known.dead_ends or not only_dead_ends]


def _attached(roads: Roads, targets: dict[Point, Point], known: KnownLines) -> Roads:
    """Bring nodes to points of the known map, or to its own node if it has one there."""
    places = np.reshape(list(targets.values()), (-1, 2))
    gaps_px, nearest = known.nodes.query(places)
    at_node = gaps_px < SAME_NODE * known.reach_px
    places[at_node] = known.nodes.data[nearest[at_node]]
    arms = {end: road for road in roads for end in ends(road.line)}
    moves, links = {}, []
    for node, place in zip(targets, vertices(places), strict=True):
        if length(link := np.array([node, place])) < known.reach_px:
            moves[node] = place
        else:
            links.append(arms[node].along(link))
    joints = [ends(link.line)[0] for link in links]
    return merge_at(move_nodes(roads + links, moves, STUB * known.reach_px), joints)


def _pruned(roads: Roads, known: KnownLines) -> Roads:
    """Drop what never gets clear of the known roads: their far lanes, and driveways."""
    joined, free = _classify_nodes(roads, known)
    kept: Roads = []
    dropped: Roads = []
    for road, clearance_px in zip(roads, known.clearances(lines_of(roads)), strict=True):
        tips = ends(road.line)
        is_detour = joined.issuperset(tips) and known.dead_ends.isdisjoint(tips)
        least = SHOULDER if is_detour else 0 if free.isdisjoint(tips) else STUB
        (kept if clearance_px >= least * known.reach_px else dropped).append(road)
    return merge_at(kept, (end for end in degrees(lines_of(dropped)) if end not in joined))


def _classify_nodes(roads: Roads, known: KnownLines) -> tuple[set[Point], set[Point]]:
    """Return the nodes that lie on known roads, and the dead ends."""
    degree = degrees(lines_of(roads))
    joined = known.touching(degree)
    return joined, {node for node in degree if degree[node] == 1} - joined
