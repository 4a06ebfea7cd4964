"""Where roads meet: inserting junctions, extending dead ends, and cutting and merging roads.

Roads meet only where they share a vertex exactly. Places within `TOUCH_PX` are the same place.
"""

import math
from collections.abc import Container, Iterable, Mapping
from functools import partial
from itertools import compress, pairwise
from typing import NamedTuple

import networkx as nx
import numpy as np
import shapely
from more_itertools import flatten, map_reduce
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from navgpt_lite.roads import geometry
from navgpt_lite.roads.geometry import Indices, Points, Segments, degrees, ends, length, to_shapely
from navgpt_lite.roads.types import Line, Lines, Point, Road, Roads, lines_of

TOUCH_PX = 0.01
PIECE_PX = 2.0  # attributes are carried over in pieces this long
PARALLEL_COSINE = 0.85  # two lines within about 30 degrees may be one road
DOUBLE_SHARE = 0.6  # of the snapping distance: parallel lines nearer than this are one road
OVERHANG_SHARE = 0.3  # of the distance to a copy: how far past its ends a segment counts at a bend


def insert_vertices(
    lines: Lines, points: Points, tolerance: float = TOUCH_PX
) -> tuple[Lines, Points]:
    """Make each point a vertex of every line that it touches. No existing vertex moves.

    A point that touches a vertex is moved onto it, so the points are returned too.
    """
    if not lines or not len(points):
        return lines, points
    old, stops = np.concatenate(lines), np.cumsum([len(line) for line in lines])
    distances, nearest = KDTree(old).query(points)
    points = np.where(distances[:, None] <= tolerance, old[nearest], points)
    starts = np.setdiff1d(np.flatnonzero(np.diff(old, axis=0).any(axis=1)), stops - 1)
    segments, new = old[np.add.outer(starts, (0, 1))], np.unique(points, axis=0)
    tree = shapely.STRtree(shapely.linestrings(segments))
    point, segment = tree.query(shapely.points(new), "dwithin", tolerance)
    new, segments, starts = new[point], segments[segment], starts[segment]
    from_ends = np.linalg.norm(segments - new[:, None], axis=2)
    order = np.lexsort([from_ends[:, 0], starts])
    order = order[from_ends[order].min(axis=1) > tolerance]
    stops += np.searchsorted(starts[order], stops)
    return np.split(np.insert(old, starts[order] + 1, new[order], axis=0), stops[:-1]), points


def split_at(line: Line, nodes: Container[Point]) -> Lines:
    """Cut a line at those of its vertices that are among `nodes`."""
    inner = [n for n, point in enumerate(geometry.vertices(line)[1:-1], 1) if point in nodes]
    return [line[start : stop + 1] for start, stop in pairwise([0, *inner, len(line) - 1])]


def split_roads(roads: Roads, points: Points) -> tuple[dict[Road, Roads], Points]:
    """Return the parts of each road that runs through any of `points`, and the points as moved."""
    lines, points = insert_vertices(lines_of(roads), points)
    nodes = set(geometry.vertices(points))
    parts = {road: split_at(line, nodes) for road, line in zip(roads, lines, strict=True)}
    return {road: list(map(road.along, own)) for road, own in parts.items() if own[1:]}, points


def insert_junctions(
    roads: Roads, points: Iterable[Point], max_px: float = TOUCH_PX, merge_px: float = TOUCH_PX
) -> tuple[Roads, dict[Point, Point]]:
    """Split the road nearest to each point, if within `max_px`, and return each point's node.

    A node that is already within `merge_px` of the place is used instead of a new one.
    """
    probes, shapes = as_shapes(points := list(points)), to_shapely(lines_of(roads))
    near, owners = shapely.STRtree(shapes).query_nearest(probes, max_px, all_matches=False)
    feet = shapely.get_coordinates(shapely.shortest_line(shapes[owners], probes[near]))[::2]
    nodes = {owner: list(ends(roads[owner].line)) for owner in owners}
    for owner, foot in zip(owners, feet, strict=True):
        nearest = min(nodes[owner], key=partial(math.dist, foot))
        if math.dist(nearest, foot) < merge_px:
            foot[:] = nearest
        nodes[owner].append(tuple(foot))
    parts, feet = split_roads([roads[owner] for owner in nodes], feet)
    node_of = dict(zip((points[number] for number in near), geometry.vertices(feet), strict=True))
    return [part for road in roads for part in parts.get(road, [road])], node_of


class Gaps(NamedTuple):
    """The ways to extend dead ends to the lines around them, one in each row."""

    links: Segments  # from a dead end to the nearest point of some segment
    headings: Points  # of the dead end
    sources: Indices  # the dead end's line
    targets: Indices  # the segment's line

    def shortest(self, usable: NDArray[np.bool_]) -> "Gaps":
        """Return the shortest usable link of each dead end."""
        links = self.links[usable]
        tips = np.unique(links[:, 0], axis=0, return_inverse=True)[1].ravel()
        best = np.flatnonzero(usable)[first_of_each(tips, geometry.sizes(links))]
        return Gaps._make(column[best] for column in self)


def find_gaps(
    lines: Lines,
    max_px: float,
    back_px: float,
    settled: Container[Point] = (),
    others: Iterable[Line] = (),
) -> Gaps:
    """Link each of the `dead_ends` to every segment of `lines` and `others` within `max_px`."""
    sources, tips, ahead = dead_ends(lines, back_px, settled)
    segments, owners = geometry.to_segments([*lines, *others])
    tree = shapely.STRtree(shapely.linestrings(segments))
    tip, segment = tree.query(shapely.points(tips), "dwithin", max_px)
    links = np.stack([tips[tip], geometry.project(tips[tip], segments[segment])[0]], axis=1)
    return Gaps(links, ahead[tip], sources[tip], owners[segment])


def dead_ends(
    lines: Lines, back_px: float, settled: Container[Point] = ()
) -> tuple[Indices, Points, Points]:
    """Return each dead end that is not `settled`: its line, tip, and heading over `back_px`."""
    degree, tips = degrees(lines), [end for line in lines for end in ends(line)]
    found = np.flatnonzero([degree[tip] == 1 and tip not in settled for tip in tips])
    inwards = to_shapely([lines[end // 2][:: -1 if end % 2 else 1] for end in found])
    behind = shapely.get_coordinates(shapely.line_interpolate_point(inwards, back_px))
    places = np.reshape(tips, (-1, 2))[found]
    return found // 2, places, unit(places - behind)


def add_links(lines: Lines, links: Lines) -> Lines:
    """Return the network with `links`, whose ends lie on its lines, split at junctions."""
    lines, tips = insert_vertices(lines, np.reshape([link[[0, -1]] for link in links], (-1, 2)))
    joined = [np.vstack([tips[2 * n], x[1:-1], tips[2 * n + 1]]) for n, x in enumerate(links)]
    return geometry.split_at_junctions(lines + joined)


def join_dead_ends(lines: Lines, snap_px: float) -> Lines:
    """Extend each dead end to the nearest road, looking further ahead than to the side."""
    gaps = find_gaps(lines, 1.5 * snap_px, snap_px)
    ahead = gaps.links[:, 0] + gaps.headings * snap_px / 2
    is_near = np.hypot(*(gaps.links[:, 1] - ahead).T) <= snap_px
    # An end may close a loop on its own road, but not on the stretch that leads up to it.
    along = shapely.line_locate_point(to_shapely(lines)[gaps.sources], shapely.points(gaps.links).T)
    is_apart = (gaps.sources != gaps.targets) | (abs(along[1] - along[0]) > 4 * snap_px)
    links, _, sources, targets = gaps.shortest(is_near & is_apart)
    # Ends that are linked to each other's roads meet half way, which leaves no kink and no sliver.
    pairs = KDTree(links.mean(axis=1)).query_pairs(snap_px, output_type="ndarray")
    mutual = pairs[(targets[pairs] == sources[pairs][:, ::-1]).all(axis=1)]
    meets = np.isin(np.arange(len(links)), mutual)
    meetings = links[pairs[meets[pairs].all(axis=1)], 0]  # at a crossroads, two couples are one
    return _contract(add_links(lines, list(links[~meets])), list(meetings))


def connect(lines: Lines, snap_px: float) -> Lines:
    """Return freely drawn strokes as a network, split at its junctions.

    A stretch that repeats an earlier one is dropped, crossings become junctions, an end that
    overshoots a road by less than `snap_px` is trimmed, and one that stops short is extended.
    """
    lines = _join_crossings(_drop_doubles(lines, DOUBLE_SHARE * snap_px))
    lines = _join_crossings(join_dead_ends(_drop_spurs(lines, snap_px), snap_px))
    return drop_stubs(merge_junctions(lines, snap_px / 2), snap_px)


def drop_stubs(lines: Lines, min_px: float, settled: Container[Point] = ()) -> Lines:
    """Drop short dead ends, then short roads that meet no other. A `settled` end is not dead."""
    degree = degrees(lines := _drop_spurs(lines, min_px, settled))
    return [
        line
        for line in lines
        if length(line) >= min_px or any(degree[end] > 2 or end in settled for end in ends(line))
    ]


def merge_junctions(lines: Lines, within_px: float) -> Lines:
    """Make one junction, at their centre, of junctions that a short road links."""
    degree = degrees(lines)
    short = np.array([min(degree[e] for e in ends(x)) > 2 and length(x) < within_px for x in lines])
    return _contract(list(compress(lines, short == 0)), list(compress(lines, short)))


def meeting_points(
    pairs: list[tuple[Point, Point]], rank: Mapping[Point, int]
) -> dict[Point, Point]:
    """Move each group of points that `pairs` connect to the centre of those that rank highest."""
    moves: dict[Point, Point] = {}
    for group in nx.connected_components(nx.Graph(pairs)):
        top = max(rank.get(point, 0) for point in group)
        x, y = np.mean(sorted(p for p in group if rank.get(p, 0) == top), axis=0).tolist()
        moves |= dict.fromkeys(group, (x, y))
    return moves


def find_copies(pieces: Segments, others: Segments, max_px: float) -> tuple[Indices, Points]:
    """Return which short pieces run beside one of `others`, and the nearest point on it."""
    middles = pieces.mean(axis=1)
    tree = shapely.STRtree(shapely.linestrings(others))
    piece, other = tree.query(shapely.points(middles), "dwithin", max_px)
    feet = geometry.project(middles[piece], others[other])[0]
    heading, own = (unit(s[:, 1] - s[:, 0]) for s in (others[other], pieces[piece]))
    offset = feet - middles[piece]
    parallel = abs((heading * own).sum(axis=1)) > PARALLEL_COSINE
    abreast = abs((heading * offset).sum(axis=1)) < OVERHANG_SHARE * max_px
    piece, feet, offset = (array[parallel & abreast] for array in (piece, feet, offset))
    nearest = first_of_each(piece, np.hypot(*offset.T))
    return piece[nearest], feet[nearest]


def keep_pieces(
    roads: Roads, pieces: Segments, owners: Indices, keep: NDArray[np.bool_]
) -> tuple[Roads, list[Point]]:
    """Return the runs of kept pieces as roads, and the points at which something was cut off."""
    found = geometry.runs(2 * owners + keep)
    kept = [run for run in found if keep[run.start]]
    lines = geometry.simplify([_chained(pieces[run]) for run in kept], TOUCH_PX)
    lost = degrees([_chained(pieces[run]) for run in found if not keep[run.start]])
    parts = [roads[owners[run.start]].along(line) for run, line in zip(kept, lines, strict=True)]
    return parts, [end for end in degrees(lines) if end in lost]


def move_nodes(roads: Roads, moves: Mapping[Point, Point], knot_px: float) -> Roads:
    """Move the ends of roads. One under `knot_px` that this makes a loop or a double is dropped."""
    moved, links = [], set()
    for road in roads:
        first, last = ends(road.line)
        if first in moves or last in moves:
            first, last = moves.get(first, first), moves.get(last, last)
            road = road.along(np.vstack([first, road.line[1:-1], last]))
            if length(road.line) < knot_px:
                if first == last or frozenset((first, last)) in links:
                    continue
                links.add(frozenset((first, last)))
        moved.append(road)
    return moved


def merge_at(roads: Roads, joints: Iterable[Point], tolerance_px: float = TOUCH_PX) -> Roads:
    """Make one road of any two that are alone in meeting at one of `joints`.

    Its parts vote on each attribute, by length and confidence.
    """
    arms: dict[Point, list[int]] = {joint: [] for joint in joints}
    for number, road in enumerate(roads):
        for end in ends(road.line):
            arms.get(end, []).append(number)
    chains = {number: [road] for number, road in enumerate(roads)}
    lines, chain_of = dict(enumerate(lines_of(roads))), DisjointSet(chains)
    for joint, pair in arms.items():
        if len(pair) == 2 and not chain_of.connected(*pair):
            a, b = (chain_of[number] for number in pair)
            one, other = (x if ends(x)[0] == joint else x[::-1] for x in map(lines.pop, (a, b)))
            chain_of.merge(a, b)
            lines[chain_of[a]] = np.vstack([one[::-1], other[1:]])
            chains[chain_of[a]] = chains.pop(a) + chains.pop(b)
    for n, parts in chains.items():
        if len(parts) > 1:
            chains[n] = inherit(geometry.simplify([lines[n]], tolerance_px), parts, np.inf)
    return list(flatten(chains.values()))


def inherit(lines: Lines, sources: Roads, shortest_px: float = 3 * PIECE_PX) -> Roads:
    """Return `lines` as roads, with the confidence and attributes of the nearest `sources`.

    A line is split where an attribute changes, unless that would be right for less than
    `shortest_px` more of it. Lines of no length are left out.
    """
    pieces, owners = geometry.to_pieces(lines, PIECE_PX)
    source_pieces, source_of = geometry.to_pieces(lines_of(sources), PIECE_PX)
    if not (len(pieces) and len(source_pieces)):
        return [Road(lines[owner]) for owner in np.unique(owners)]
    nearest = source_of[KDTree(source_pieces.mean(axis=1)).query(pieces.mean(axis=1))[1]]
    confidence = np.array([road.confidence for road in sources])[nearest]
    lengths, piece_counts = geometry.sizes(pieces), np.bincount(owners)

    # Each piece votes for its source's value, and each line takes the values that suit its votes.
    columns, is_cut = {}, np.diff(owners) != 0
    for name in dict.fromkeys(name for road in sources for name in road.attributes):
        values = list(dict.fromkeys(road.attributes.get(name) for road in sources))
        own = [values.index(road.attributes.get(name)) for road in sources]
        votes = np.zeros((len(sources), len(values)))
        votes[range(len(own)), own] = [road.attribute_confidence.get(name, 1) for road in sources]
        votes = votes[nearest]
        weighted = (votes[run] * lengths[run, None] for run in geometry.runs(owners))
        codes = np.concatenate([_viterbi(rows, shortest_px) for rows in weighted])
        columns[name], is_cut = (values, codes, votes), is_cut | (np.diff(codes) != 0)

    roads = []
    for run in geometry.runs(np.append(0, is_cut.cumsum())):
        first, weights = run.start, lengths[run] / lengths[run].sum()
        attributes, certainty = {}, {}
        for name, (values, codes, votes) in columns.items():
            if (value := values[codes[first]]) is not None:
                attributes[name] = value
                if name in sources[nearest[first]].attribute_confidence:
                    certainty[name] = float(weights @ votes[run, codes[first]])
        line = lines[owners[first]]
        if len(weights) < piece_counts[owners[first]]:
            (line,) = geometry.simplify([_chained(pieces[run])], TOUCH_PX)
        roads.append(Road(line, min(1.0, float(weights @ confidence[run])), attributes, certainty))
    return roads


def _viterbi(votes: NDArray[np.float64], change_cost: float) -> Indices:
    """Return the value for each row that wins the most votes, less a cost for each change."""
    totals = votes.sum(axis=0)
    if totals.sum() - totals.max() <= change_cost:
        return np.full(len(votes), totals.argmax())
    best = votes.copy()
    for before, now in pairwise(best):
        now += np.maximum(before, before.max() - change_cost)
    path = [best[-1].argmax()]
    for row in best[-2::-1]:
        path.append(path[-1] if row[path[-1]] >= row.max() - change_cost else row.argmax())
    return np.array(path[::-1])


def components(lines: Lines) -> list[Lines]:
    """Return the separate networks of lines that are split at their junctions."""
    groups = nx.connected_components(nx.Graph(list(map(ends, lines))))
    network_of = {node: number for number, nodes in enumerate(groups) for node in nodes}
    return list(map_reduce(lines, lambda line: network_of[ends(line)[0]]).values())


def nearest_line(parts: Lines, lines: Lines) -> Indices:
    """Return, for each of `parts`, the index of the line that it was cut from."""
    middles = shapely.line_interpolate_point(to_shapely(parts), 0.5, normalized=True)
    return shapely.STRtree(to_shapely(lines)).query_nearest(middles, all_matches=False)[1]


def as_parts_of(parts: Lines, roads: Roads) -> Roads:
    """Return lines that were cut from `roads` as roads again."""
    owners = nearest_line(parts, lines_of(roads))
    return [roads[owner].along(part) for owner, part in zip(owners, parts, strict=True)]


def as_shapes(points: list[Point]) -> NDArray[np.object_]:
    return shapely.points(np.reshape(points, (-1, 2)))


def unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    return vectors / np.maximum(np.hypot(*vectors.T), 1e-9)[:, None]


def first_of_each(groups: Indices, cost: NDArray[np.float64]) -> Indices:
    """Return the index of the cheapest item of each group."""
    order = np.lexsort([cost, groups])
    return order[np.diff(groups[order], prepend=-1) != 0]


def _drop_spurs(lines: Lines, min_px: float, settled: Container[Point] = ()) -> Lines:
    """Drop the short dead ends that branch from a junction."""
    degree = degrees(lines)
    kept = [
        line
        for line in lines
        if sum(degree[end] == 1 for end in ends(line)) != 1
        or length(line) >= min_px
        or any(end in settled for end in ends(line))
    ]
    return geometry.merge_lines(kept) if len(kept) < len(lines) else lines


def _contract(lines: Lines, links: Lines) -> Lines:
    """Make one vertex, at their centre, of each group of vertices that `links` run between."""
    moves = meeting_points(list(map(ends, links)), {})
    moved = (np.array([moves.get(at, at) for at in geometry.vertices(line)]) for line in lines)
    return geometry.split_at_junctions(list(moved)) if links else lines


def _chained(pieces: Segments) -> Line:
    return np.vstack([pieces[:, 0], pieces[-1, 1]])


def _join_crossings(lines: Lines) -> Lines:
    return geometry.from_shapely(shapely.line_merge(shapely.union_all(to_shapely(lines))))


def _drop_doubles(lines: Lines, radius_px: float) -> Lines:
    """Drop each stretch that runs beside an earlier one."""
    pieces, owners = geometry.to_pieces(lines, radius_px)
    middles, heading = pieces.mean(axis=1), unit(pieces[:, 1] - pieces[:, 0])
    early, late = KDTree(middles).query_pairs(1.1 * radius_px, output_type="ndarray").T
    parallel = abs((heading[early] * heading[late]).sum(axis=1)) > PARALLEL_COSINE
    ahead_px = abs(((middles[late] - middles[early]) * heading[early]).sum(axis=1))
    beside = ahead_px < geometry.sizes(pieces[early]) / 2 + geometry.sizes(pieces[late]) / 4
    is_first = ~np.isin(np.arange(len(pieces)), late[parallel & beside])
    return lines_of(keep_pieces(list(map(Road, lines)), pieces, owners, is_first)[0])
