"""One scene's proposals, their flags, and the edits to them. All is in the scene's pixels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Literal, NamedTuple, cast

import numpy as np
import shapely
from more_itertools import map_reduce
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from navgpt_lite.errors import UserError
from navgpt_lite.mapping.check import SceneLabels
from navgpt_lite.mapping.mapper import Mapper
from navgpt_lite.review.store import Change, Proposal, Store, Verdict
from navgpt_lite.roads import geometry, topology
from navgpt_lite.roads.conflation import conflate
from navgpt_lite.roads.geometry import degrees, ends, to_pieces, to_shapely, vertices
from navgpt_lite.roads.topology import TOUCH_PX
from navgpt_lite.roads.types import Line, Lines, Point, Road, Roads, Value, lines_of
from navgpt_lite.vectors.export import SceneRoads

# These two are multiples of the known map's tolerance, which is usually 8 m.
SNAP = 0.5  # an end that is dropped this near a road joins it
MAX_GAP = 3
MIN_DETOUR = 4  # a gap to a road that its own road meets must be this many times the shorter way


class Flag(NamedTuple):
    """What would spoil a route: roads that lead nowhere, or an end that stops short of a road."""

    kind: Literal["island", "gap"]
    lines: Lines  # the island's, or one across the gap
    roads: list[Proposal]

    @property
    def place(self) -> Point:
        return min(ends(line)[0] for line in self.lines)

    @property
    def name(self) -> str:
        return self.kind if self.kind == "island" else "gap at {:.1f}, {:.1f}".format(*self.place)


class District:
    """The methods that edit return a `Change`, for the store to apply."""

    def __init__(self, mapper: Mapper, store: Store, key: str) -> None:
        self.mapper, self.scene, self.key, self._store = mapper, mapper.scene, key, store
        self.known, self._known_roads = mapper.lines_with([]), mapper.known
        self._snap_px = SNAP * self.known.reach_px
        self._at_edge = cache(partial(self.scene.ends_near, reach_px=self.known.reach_px))
        self._by_line: dict[int, Proposal] = {}  # the roads that `_flags` were found among
        self._flags: list[Flag] = []

    @property
    def row_ids(self) -> dict[Proposal, int]:
        return self._store.rows.get(self.key, {})

    def having(self, *verdicts: Verdict) -> list[Proposal]:
        """Return proposals, the most confident first."""
        found = [one for one in self.row_ids if one.verdict in verdicts]
        return sorted(found, key=attrgetter("confidence"), reverse=True)

    def standing(self) -> list[Proposal]:
        return [one for one in self.row_ids if one.verdict != "rejected"]

    def accepted(self) -> SceneRoads:
        roads: Roads = [*self.having("accepted")]
        return SceneRoads(self.scene, roads, self._known_roads, self.known.junctions(roads))

    def on_imagery(self) -> SceneRoads:
        """Return the accepted and the visible known roads, without the map's offset."""
        roads: Roads = [*self.having("accepted")]
        nodes = np.reshape(list(degrees(lines_of(roads))), (-1, 2))
        lines = topology.insert_vertices(lines_of(self.known.roads), nodes)[0]
        known = [Road(x, 1, one.attributes) for x, one in zip(lines, self.known.roads, strict=True)]
        return SceneRoads(self.scene.shifted((0, 0)), known + roads)

    def labels(self) -> SceneLabels:
        """Return what to learn from. With no known map, only finished ground tells of its roads."""
        accepted, rejected = lines_of(self.having("accepted")), lines_of(self.having("rejected"))
        nodes = np.reshape(list(degrees(accepted)), (-1, 2))
        known = topology.insert_vertices(self.mapper.surface_lines, nodes)[0]
        area = None if known else self.finished_area()
        return SceneLabels(self.scene, known + accepted, rejected, area)

    def within(self, shape: shapely.Geometry, max_px: float = 0) -> list[Proposal]:
        """Return the proposals that come within `max_px` of a shape, the nearest first."""
        proposals = list(self.row_ids)
        distances = shapely.distance(to_shapely(lines_of(proposals)), shape)
        return [proposals[n] for n in distances.argsort()[: (distances <= max_px).sum()]]

    def finished_area(self) -> shapely.Geometry:
        """Return the tiles in which some road is decided and none is left open."""
        size = self.scene.tile.size_px

        def corners(*verdicts: Verdict) -> set[complex]:  # far quicker to compare than pairs
            pieces = to_pieces(lines_of(self.having(*verdicts)), size / 8)[0]
            return set((pieces.mean(axis=1) // size * size @ (1, 1j)).tolist())

        done = corners("accepted", "rejected") - corners("open")
        squares = [shapely.box(at.real, at.imag, at.real + size, at.imag + size) for at in done]
        return shapely.union_all([shapely.Polygon(), *squares]).intersection(self.scene.footprint)

    def flags(self, accepted_only: bool = False) -> list[Flag]:
        """Return the flags that are not dismissed. They are found again only if a line changed."""
        roads = self.having("accepted") if accepted_only else self.standing()
        if (by_line := {id(one.line): one for one in roads}).keys() != self._by_line.keys():
            self._flags = self._find_flags(roads)
        self._by_line = by_line
        flags = (f._replace(roads=[by_line[id(r.line)] for r in f.roads]) for f in self._flags)
        return [flag for flag in flags if not all(flag.name in r.dismissed for r in flag.roads)]

    def _find_flags(self, roads: list[Proposal]) -> list[Flag]:
        """Nothing is flagged where the imagery ends, because a road may go on from there."""
        if not (count := len(lines := lines_of(roads))):
            return []
        reach_px = self.known.reach_px
        shapes, nodes = to_shapely([*lines, *self.known.lines]), list(degrees(lines))
        node, line = shapely.STRtree(shapes).query(topology.as_shapes(nodes), "dwithin", TOUCH_PX)

        # The known lines are all one, which is numbered `count`. Without any, the largest network.
        touches = coo_array((node + 1, (node, line.clip(max=count))), (len(nodes), count + 1))
        network = connected_components(touches.T @ touches, directed=False)[1]
        islands = map_reduce(range(count), network.item, roads.__getitem__)
        largest = np.bincount(network[:count], shapely.length(shapes[:count])).argmax()
        islands.pop(network[count] if self.known.lines else largest, None)
        degree = degrees(lines_of(self.row_ids))  # rejecting a road makes no new way out
        flags = [
            Flag("island", lines_of(own), own)
            for own in islands.values()
            if not any(self._at_edge(end) for end in degrees(lines_of(own)) if degree[end] == 1)
        ]

        joined = {nodes[n] for n in np.flatnonzero(np.bincount(node) > 1)}
        gaps = topology.find_gaps(lines, MAX_GAP * reach_px, reach_px, joined, self.known.lines)
        own, other = shapes[gaps.sources], shapes[gaps.targets]
        is_detour = shapely.length(own) > MIN_DETOUR * geometry.sizes(gaps.links)
        meets = shapely.dwithin(own, other, reach_px / 10)
        links, _, owners, _ = gaps.shortest((gaps.sources != gaps.targets) & (is_detour | ~meets))
        found = {ends(x)[0]: (x, roads[n]) for x, n in zip(links, owners, strict=True)}
        found = {tip: gap for tip, gap in found.items() if not self._at_edge(tip)}
        for road in roads:
            for x, y in road.detached:
                if (x, y) in ends(road.line) and self.known.lines:
                    known = shapely.multilinestrings(shapes[count:])
                    link = shapely.shortest_line(shapely.Point(x, y), known)
                    found[x, y] = shapely.get_coordinates(link), road
        return flags + [Flag("gap", [link], [road]) for link, road in found.values()]

    def decide(self, roads: list[Proposal], verdict: Verdict) -> Change:
        decided = [replace(one, verdict=verdict) for one in roads]
        nodes = list(degrees(lines_of(roads))) if verdict == "accepted" else []
        return self._change(roads, decided, nodes)

    def label(self, roads: list[Proposal], name: str, value: Value | None) -> Change:
        """Set an attribute, or with None clear it."""
        labelled = []
        for one in roads:
            values = {k: v for k, v in {**one.attributes, name: value}.items() if v is not None}
            rated = {**one.attribute_confidence, name: 1.0}
            labelled += [replace(one, attributes=values, attribute_confidence=rated, edited=True)]
        return self._change(roads, labelled, [])

    def dismiss(self, flag: Flag) -> Change:
        marked = [replace(one, dismissed=[*one.dismissed, flag.name]) for one in flag.roads]
        return self._change(flag.roads, marked, [])

    def move_vertex(self, road: Proposal, vertex: int, place: Point) -> Change:
        """A junction takes its other roads along, and joins a road that it is dropped on."""
        if vertex not in (0, len(line := road.line.copy()) - 1):
            line[vertex] = place
            return self._change([road], [replace(road, line=line, edited=True)], [])
        node = ends(line)[vertex > 0]
        arms = [road, *(o for o in self.row_ids if o is not road and node in ends(o.line))]
        others = [one.line for one in self.standing() if one not in arms]
        place = self._snapped(place, [*others, *self.known.lines], self._snap_px)
        was_joined = arms[1:] and (self.known.touching([node]) or list(node) in road.detached)
        marks = [list(place)] if was_joined and not self.known.touching([place]) else []
        edited: Roads = [replace(o, edited=True, detached=[*o.detached, *marks]) for o in arms]
        return self._change(arms, topology.move_nodes(edited, {node: place}, 0), [place])

    def add(self, roads: Roads, crossings: Iterable[Point] = ()) -> Change:
        """Accept roads that already end on the others."""
        added = [Proposal(**vars(road), verdict="accepted", edited=True) for road in roads]
        return self._change([], added, [*degrees(lines_of(roads)), *crossings])

    def draw(self, line: Line) -> Change:
        """Accept a line as it was drawn, with a junction wherever it crosses a road or itself."""
        if len(line := line[np.diff(line, axis=0, prepend=np.nan).any(axis=1)]) < 2:
            raise UserError("A road needs two points that lie apart.")
        others = self.mapper.lines_with(lines_of(self.standing()))
        for way in line[::-1], line:
            # An end moves by a third of its segment at most, which then cannot vanish or turn back.
            max_px = min(self._snap_px, math.dist(way[0], way[1]) / 3)
            loop = [way[2:]] if len(way) > 3 else []
            way[0] = self._snapped(vertices(way)[0], others.lines + loop, max_px)
        own = geometry.crossings(geometry.to_segments([line])[0])[1]
        return self.add([Road(line)], vertices(np.vstack([others.level_crossings([line]), own])))

    def propose_again(self, drawn: Roads) -> Change:
        """Replace the proposals that nobody has touched. A rejected road is not offered again."""
        stale = {one for one in self.having("open") if not one.edited}
        kept = self.mapper.lines_with([one.line for one in self.standing() if one not in stale])
        roads = conflate(drawn, kept, self.mapper.model.labels.overpasses).roads
        pieces, owners = to_pieces(lines_of(roads), self._snap_px)
        rejected = geometry.to_segments(lines_of(self.having("rejected")))[0]
        copied = owners[topology.find_copies(pieces, rejected, kept.reach_px)[0]]
        shares = np.bincount(copied, minlength=len(roads)) / np.bincount(owners)
        new = [Proposal(**vars(r)) for r, share in zip(roads, shares, strict=True) if share < 0.5]
        return Change(self.key, list(stale), new)

    def _snapped(self, place: Point, lines: Lines, max_px: float) -> Point:
        """Return the nearest point of `lines`, if it is in range and on no bridge or motorway."""
        nodes = topology.insert_junctions(list(map(Road, lines)), [place], max_px, max_px)[1]
        near = nodes.get(place, place)
        is_apart = len(self.known.apart.query(shapely.Point(near), "dwithin", TOUCH_PX))
        return place if is_apart and not self.known.touching([near]) else near

    def _change(self, old: list[Proposal], new: Sequence[Road], nodes: list[Point]) -> Change:
        """Replace `old` by `new`, and split every road that runs through one of `nodes`."""
        new, points = [r for r in new if geometry.length(r.line)], np.reshape(nodes, (-1, 2))
        rest = list(self.row_ids.keys() - old) if nodes else []
        tree = shapely.STRtree(to_shapely(lines_of(rest)))
        near = [rest[n] for n in set(tree.query(shapely.points(points), "dwithin", TOUCH_PX)[1])]
        roads = cast(list[Proposal], new + near)
        lines, points = topology.insert_vertices(lines_of(roads), points)
        cuts, parts = set(vertices(points)), {}
        for road, line in zip(roads, lines, strict=True):
            if len(own := topology.split_at(line, cuts)) > 1:
                parts[road] = list(map(road.along, own))
        cut = [road for road in near if road in parts]
        subject = [part for road in roads[: len(new)] for part in parts.get(road, [road])]
        return Change(self.key, old + cut, subject + [p for r in cut for p in parts[r]], subject)
