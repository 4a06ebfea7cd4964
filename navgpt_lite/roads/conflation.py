"""Drawn roads against a known map: drop what it has, and end the rest exactly on its lines.

Known roads never move. A new road gives way to meet them, by a few metres at most.
It meets only roads on the ground: a bridge, a tunnel or a motorway only where that just stops.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from navgpt_lite.roads import geometry, topology
from navgpt_lite.roads.geometry import Points, degrees, ends, length, to_shapely, vertices
from navgpt_lite.roads.topology import TOUCH_PX, as_shapes, insert_junctions, merge_at, move_nodes
from navgpt_lite.roads.types import Lines, Point, Road, Roads, lines_of

REACH_M = 8.0  # how far from a known road a model may draw it: its offset, and half its width
# These distances are multiples of `KnownLines.reach_px`.
ASIDE, AHEAD = 1.25, 2  # how far a dead end goes to meet a known road
MERGING = 6  # ahead, for an end that runs beside the road already, as a slip road does
PIECE = 0.25  # drawn roads are compared with known ones in pieces this long
SAME_NODE = 0.5  # nodes that are nearer become one, so no new road is shorter
STUB = 2  # a dead end must lead this far away from the known roads
SHOULDER = 1.5  # and a road between two of their points this far, unless it closes a gap
AHEAD_COSINE = 0.7
JOINABLE = "ground", "mixed"
SURFACE = *JOINABLE, "motorway"  # the levels that are neither raised nor sunk
NOWHERE = (1e12, 1e12)  # keeps a tree of points from being empty


class Junction(NamedTuple):
    road: Road  # a known one
    position: float  # on its line: 2 is its third vertex, and 2.5 is half way to the next


Junctions = Mapping[Point, list[Junction]]  # by the end of a new road


class Conflation(NamedTuple):
    roads: Roads  # the most confident first
    junctions: Junctions


class KnownLines:
    """`reach_px` is how far a known road may lie from where a model draws it.

    `others` are ways, such as paths and railways, that are neither proposed again nor joined.
    """

    def __init__(self, roads: Roads, reach_px: float, others: Iterable[Road] = ()) -> None:
        self.roads, self.reach_px = [road for road in roads if not is_tunnel(road)], reach_px
        self.lines, self._all = lines_of(self.roads), roads
        self.mapped = self.lines + lines_of(way for way in others if not is_tunnel(way))
        shapes, levels = to_shapely(self.lines), np.array(list(map(level_of, self.roads)), str)
        self._tree = shapely.STRtree(shapes)
        self._level = shapely.STRtree(shapes[levels == "ground"])
        self._is_joinable = np.isin(levels, JOINABLE)
        self.apart = shapely.STRtree(shapes[~self._is_joinable])
        self.is_motorway = levels[~self._is_joinable] == "motorway"

    @cached_property
    def nodes(self) -> KDTree:
        """The ends and junctions of the roads, where all of those are on the ground."""
        tips = list(degrees(self.lines + geometry.split_at_junctions(self.lines)))
        shared = self.apart.query(as_shapes(tips), "dwithin", TOUCH_PX)[0]
        return KDTree([*np.delete(np.reshape(tips, (-1, 2)), shared, axis=0), NOWHERE])

    @cached_property
    def dead_ends(self) -> dict[Point, tuple[Road, Points]]:
        """The road of each dead end, and its heading."""
        lines = lines_of(self._all)
        owners, tips, headings = topology.dead_ends(lines, self.reach_px)
        tree = shapely.STRtree(to_shapely(lines))
        own, other = tree.query(shapely.points(tips), "dwithin", TOUCH_PX)
        alone = np.setdiff1d(own, own[other != owners[own]])
        return {vertices(tips[[n]])[0]: (self._all[owners[n]], headings[n]) for n in alone}

    def level_in(self, box: shapely.Polygon) -> Lines:
        """Return the lines to show a model. It is to draw on across the others."""
        return geometry.from_shapely(self._level.geometries[np.sort(self._level.query(box))])

    def level_crossings(self, lines: Lines) -> Points:
        own, other = self._level.query(shapes := to_shapely(lines), "intersects")
        return shapely.get_coordinates(shapes[own] & self._level.geometries[other])

    def touching(self, points: Iterable[Point]) -> set[Point]:
        """Return those of `points` at which a new road would meet a known one."""
        near, owners = self._tree.query(as_shapes(points := list(points)), "dwithin", TOUCH_PX)
        on_lines = {points[n] for n in near[self._is_joinable[owners]]}
        return on_lines | (self.dead_ends.keys() & points)

    def junctions(self, roads: Roads) -> Junctions:
        """Return where the ends of new roads meet the known ones."""
        points = list(degrees(lines_of(roads)))
        found: dict[Point, list[Junction]] = {}
        pairs = self._tree.query(as_shapes(points), "dwithin", TOUCH_PX)
        for point, owner in pairs[:, self._is_joinable[pairs[1]]].T:
            along = geometry.distances(self.lines[owner])
            at = self._tree.geometries[owner].project(shapely.Point(points[point]))
            position = float(np.interp(at, along, np.arange(len(along))))
            position = round(position) if abs(along[round(position)] - at) <= TOUCH_PX else position
            found.setdefault(points[point], []).append(Junction(self.roads[owner], position))
        for point in (self.dead_ends.keys() & points) - found.keys():
            road = self.dead_ends[point][0]
            found[point] = [Junction(road, ends(road.line).index(point) * (len(road.line) - 1))]
        return found

    def lead_away(self, lines: Lines, needed_px: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Say of each line whether some point of it is its `needed_px` from all that is mapped."""
        pieces, owners = geometry.to_pieces(lines, self.reach_px / 2)
        probes, owners = shapely.points(pieces.reshape(-1, 2)), owners.repeat(2)
        just_under_px = np.nextafter(needed_px[owners], 0)
        near = shapely.STRtree(to_shapely(self.mapped)).query(probes, "dwithin", just_under_px)[0]
        return np.isin(np.arange(len(lines)), np.delete(owners, near)) | (needed_px == 0)

    def landings(self, lines: Lines) -> dict[Point, Point]:
        """Return where each dead end of `lines` meets a known road, if it is near enough to."""
        ahead_px, joined = AHEAD * self.reach_px, self.touching(degrees(lines))
        gaps = topology.find_gaps(lines, ahead_px, ahead_px, joined, self.lines)
        gaps = gaps.shortest(gaps.targets >= len(lines))
        tips, is_near = gaps.links[:, 0], geometry.sizes(gaps.links) <= ASIDE * self.reach_px
        places = np.where(is_near[:, None], gaps.links[:, 1], NOWHERE)
        # An end that does not face the nearest point goes straight on, if that meets a road.
        cosines = (topology.unit(gaps.links[:, 1] - tips) * gaps.headings).sum(axis=1)
        ray = np.where(is_near, np.where(cosines > AHEAD_COSINE, 0, MERGING), AHEAD)[:, None]
        rays = shapely.linestrings(np.stack([tips, tips + gaps.headings * ray * self.reach_px], 1))
        tip, line = self._tree.query(rays, "intersects")
        hits = rays[tip] & self._tree.geometries[line]
        hits = shapely.get_coordinates(shapely.shortest_line(hits, shapely.points(tips[tip])))[::2]
        first = topology.first_of_each(tip, np.hypot(*(hits - tips[tip]).T))
        places[tip[first]] = hits[first]
        places[self.apart.query(shapely.points(places), "dwithin", TOUCH_PX)[0]] = NOWHERE
        landed = (places != NOWHERE).all(axis=1)
        found = dict(zip(vertices(tips[landed]), vertices(places[landed]), strict=True))
        # A known road that stops just ahead is this road's continuation.
        owners, tips, headings = topology.dead_ends(lines, ahead_px, joined)
        stops = [*self.dead_ends, NOWHERE]
        gaps_px, nearest = KDTree(stops).query(tips + headings * self.reach_px / 2)
        for n in np.flatnonzero(gaps_px < ASIDE * self.reach_px):
            road, heading = self.dead_ends[stops[nearest[n]]]
            faces = heading @ headings[n] < -AHEAD_COSINE
            if level_of(road) in JOINABLE or (faces and length(lines[owners[n]]) > ahead_px):
                found[vertices(tips[[n]])[0]] = stops[nearest[n]]
        return found

    def mostly_among(self, stretches: Lines) -> Roads:
        """Return the roads of which `stretches` make up more than half."""
        owners = topology.nearest_line(stretches, self.lines)
        lengths = np.bincount(owners, list(map(length, stretches)))
        return [self.roads[n] for n in np.unique(owners) if lengths[n] > length(self.lines[n]) / 2]


def level_of(road: Road) -> str:
    """Name a known road's level. Some unknown part of a "mixed" one is a bridge or a tunnel."""
    bridge, tunnel, layer = (road.attributes.get(name) for name in ("bridge", "tunnel", "layer"))
    if "yes" in (bridge, tunnel) or layer:
        return f"{'tunnel' if tunnel == 'yes' else 'layer'} {layer or 1}"
    if road.attributes.get("highway") == "motorway":
        return "motorway"
    return "mixed" if "partly" in (bridge, tunnel) else "ground"


def is_tunnel(road: Road) -> bool:
    return road.attributes.get("tunnel") == "yes"


def conflate(drawn: Roads, known: KnownLines, overpasses: bool) -> Conflation:
    """Return the roads that a map lacks, joined to it, and their junctions with it.

    With `overpasses`, the model has put a node wherever a road crosses a known one on the level.
    """
    roads = drawn
    if drawn and known.mapped:
        roads = _linked_across(_subtracted(drawn, known), known)
        crossings = known.level_crossings(lines_of(roads))
        if overpasses:
            nodes = KDTree(list(degrees(lines_of(drawn))))
            crossings = crossings[nodes.query(crossings)[0] < known.reach_px]
        roads = _without_overshoots(_through(roads, vertices(crossings), known), known)
        roads = _attached(roads, known.landings(lines_of(roads)), known)
        roads = _pruned(_through(roads, _unmet_nodes(roads, known, overpasses), known), known)
    roads = _without_slivers(roads, known)
    return Conflation(sorted(roads, key=lambda road: -road.confidence), known.junctions(roads))


def as_one_network(new: Roads, known: Roads) -> tuple[Roads, Roads]:
    """Split the known roads where new ones end on them, so that both share those nodes exactly."""
    known, nodes = insert_junctions(known, degrees(lines_of(new)))
    return move_nodes(new, nodes, 0), known


def _subtracted(drawn: Roads, known: KnownLines) -> Roads:
    pieces, owners = geometry.to_pieces(lines_of(drawn), PIECE * known.reach_px)
    copied = topology.find_copies(pieces, geometry.to_segments(known.mapped)[0], known.reach_px)[0]
    is_new = ~np.isin(np.arange(len(pieces)), copied)
    return merge_at(*topology.keep_pieces(drawn, pieces, owners, is_new))


def _linked_across(roads: Roads, known: KnownLines) -> Roads:
    """Link the two halves of a road that a bridge hides, or that was cut at a motorway."""
    lines, reach_px = lines_of(roads), known.reach_px
    joined = known.touching(degrees(lines))
    owners, tips, ahead = topology.dead_ends(lines, AHEAD * reach_px, joined)
    pairs = KDTree(tips).query_pairs(MERGING * reach_px, output_type="ndarray")
    links, taken = Roads(), set[int]()
    for a, b in pairs[np.argsort(geometry.sizes(tips[pairs]))].tolist():
        link, step = shapely.LineString(tips[[a, b]]), tips[b] - tips[a]
        aside_px = math.dist(step, max(0, step @ ahead[a]) * ahead[a])
        faces = ahead[a] @ ahead[b] < -AHEAD_COSINE and aside_px < reach_px
        if not (faces and owners[a] != owners[b] and taken.isdisjoint((a, b))):
            continue
        # Streets that stop well short of a motorway on each side may really be severed by it.
        above = known.apart.query(link, "dwithin", SAME_NODE * reach_px)
        is_hidden = (~known.is_motorway[above] | (link.length < reach_px)).any()
        if is_hidden and not len(known.level_crossings([tips[[a, b]]])):
            taken |= {a, b}
            links.append(roads[owners[a]].along(tips[[a, b]]))
    return merge_at(roads + links, degrees(lines_of(links)))


def _without_slivers(roads: Roads, known: KnownLines) -> Roads:
    """Shrink each very short road to a point: to its end on the known roads, if it has one."""
    while short := [road for road in roads if length(road.line) < SAME_NODE * known.reach_px]:
        joined = known.touching(tips := ends(short[0].line))
        loose, fixed = sorted(tips, key=joined.__contains__)
        roads = [road for road in roads if road is not short[0]]
        roads = move_nodes(roads, {} if loose in joined else {loose: fixed}, STUB * known.reach_px)
    return roads


def _through(roads: Roads, points: list[Point], known: KnownLines) -> Roads:
    """Give each road that passes one of these points of the known map a node there."""
    joined = _classify_nodes(roads, known)[0]
    roads, nodes = insert_junctions(roads, points, known.reach_px, SAME_NODE * known.reach_px)
    return _attached(roads, {n: point for point, n in nodes.items() if n not in joined}, known)


def _without_overshoots(roads: Roads, known: KnownLines) -> Roads:
    joined, free = _classify_nodes(roads, known)
    spurs = {r for r in roads if joined & set(ends(r.line)) and free & set(ends(r.line))}
    return [r for r in roads if r not in spurs or length(r.line) >= STUB * known.reach_px]


def _unmet_nodes(roads: Roads, known: KnownLines, only_dead_ends: bool) -> list[Point]:
    """Return the known roads' ends and junctions that have no new road's end nearby."""
    joined = KDTree(np.reshape(list(_classify_nodes(roads, known)[0]), (-1, 2)))
    unmet = known.nodes.data[joined.query(known.nodes.data)[0] > SHOULDER * known.reach_px]
    return [node for node in vertices(unmet) if node in known.dead_ends or not only_dead_ends]


def _attached(roads: Roads, targets: dict[Point, Point], known: KnownLines) -> Roads:
    """Bring nodes to points of the known map, or to its own node if it has one there."""
    places = np.reshape(list(targets.values()), (-1, 2))
    for first, second in sorted(KDTree(places).query_pairs(SAME_NODE * known.reach_px)):
        if vertices(places[[second]])[0] not in known.dead_ends:
            places[second] = places[first]  # arms from either side make one crossroads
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
    (joined, free), needed = _classify_nodes(roads, known), []
    for tips in map(ends, lines_of(roads)):
        is_detour = joined.issuperset(tips) and known.dead_ends.keys().isdisjoint(tips)
        needed.append(SHOULDER if is_detour else 0 if free.isdisjoint(tips) else STUB)
    is_clear = known.lead_away(lines_of(roads), np.multiply(needed, known.reach_px))
    kept, dropped = list(compress(roads, is_clear)), compress(roads, ~is_clear)
    return merge_at(kept, (end for end in degrees(lines_of(dropped)) if end not in joined))


def _classify_nodes(roads: Roads, known: KnownLines) -> tuple[set[Point], set[Point]]:
    """Return the nodes that lie on known roads, and the dead ends."""
    joined = known.touching(degree := degrees(lines_of(roads)))
    return joined, {node for node in degree if degree[node] == 1} - joined
