"""Each scene's proposals, their flags, the edits to them, and the store that saves those.

All is in the scene's pixels. An edit returns a `Change`, which is saved before it is shown.
"""

import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import shapely
from more_itertools import flatten, map_reduce
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from navgpt_lite.errors import UserError
from navgpt_lite.mapping.mapper import Mapper
from navgpt_lite.roads import geometry, topology
from navgpt_lite.roads.conflation import as_one_network, conflate
from navgpt_lite.roads.geometry import degrees, ends, to_pieces, to_shapely, vertices
from navgpt_lite.roads.topology import TOUCH_PX, as_shapes
from navgpt_lite.roads.types import Line, Lines, Point, Road, Roads, Value, lines_of
from navgpt_lite.vectors.export import SceneRoads

Verdict = Literal["open", "accepted", "rejected"]

# These two are multiples of the known map's tolerance, which is usually 8 m.
SNAP = 0.5  # an end that is dropped this near a road joins it
MAX_GAP = 3
MIN_DETOUR = 4  # a gap to a road that its own road meets must be this many times the shorter way
# One script for each format, which upgrades the one before. A row that a change replaces is kept,
# so that the change can be undone.
MIGRATIONS = (
    """CREATE TABLE IF NOT EXISTS districts (key TEXT PRIMARY KEY, drawn_with TEXT);
    CREATE TABLE IF NOT EXISTS proposals (id INTEGER PRIMARY KEY, district TEXT, record TEXT)""",
    """ALTER TABLE proposals ADD added_by INTEGER;
    ALTER TABLE proposals ADD removed_by INTEGER;
    CREATE TABLE changes (id INTEGER PRIMARY KEY, district TEXT, tab TEXT);
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT);
    INSERT INTO settings SELECT 'from format 1', 1 FROM districts LIMIT 1""",
)


@dataclass(frozen=True, eq=False)
class Proposal(Road):
    """It never changes: an edit replaces it, so a page can tell that its copy is out of date."""

    verdict: Verdict = "open"
    edited: bool = False  # by hand, so new proposals do not replace it
    detached: Sequence[Sequence[float]] = ()  # its junctions that were dragged off a known road
    dismissed: Sequence[str] = ()  # the names of its flags that are false alarms


class Change(NamedTuple):
    district: str  # its key
    removed: list[Proposal]
    subject: list[Proposal]  # the roads that were edited, as they are now
    cut: Sequence[Proposal] = ()  # the parts of other roads, which only gained a junction


class Store:
    """`rows` has each district's proposals with their ids, in dicts that any thread may read."""

    def __init__(self, path: Path) -> None:
        self.path, self.version = path, 0
        with self._transaction() as database:
            if (done := database.execute("PRAGMA user_version").fetchone()[0]) > len(MIGRATIONS):
                raise UserError(f"{path} is from a newer navgpt_lite. Upgrade to carry on with it.")
            for number, script in enumerate(MIGRATIONS[done:], done + 1):
                database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")
            # A digest of the model and the map with which each district was first drawn.
            self.drawn_with = dict(database.execute("SELECT key, drawn_with FROM districts"))
            self.rows = {key: _select(database, key, None) for key in self.drawn_with}

    def get(self, name: str, default: Any = None) -> Any:
        with self._transaction() as database:
            found = database.execute("SELECT value FROM settings WHERE name = ?", [name]).fetchone()
        return json.loads(found[0]) if found else default

    def put(self, name: str, value: object) -> None:
        with self._transaction() as database:
            database.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def apply(self, change: Change, tab: str | None = "", drawn_with: str = "") -> None:
        """Save a change that `tab` may undo or, with None, a model's proposals."""
        key, added = change.district, {}
        if not all(one in self.rows[key] for one in change.removed):
            raise UserError(
                "That road has been changed by Learn or in another tab, so it is left as it is. "
                "Click it to select it as it is now, or press N."
            )
        ids = {self.rows[key][one] for one in change.removed}
        with self._transaction() as database:
            execute = database.execute
            execute("INSERT OR IGNORE INTO districts VALUES (?, ?)", (key, drawn_with))
            number = execute("INSERT INTO changes VALUES (NULL, ?, ?)", (key, tab)).lastrowid
            for row_id in ids:
                execute("UPDATE proposals SET removed_by = ? WHERE id = ?", (number, row_id))
            for one in *change.subject, *change.cut:
                row = key, json.dumps(vars(one) | {"line": one.line.tolist()}), number
                cursor = execute("INSERT INTO proposals VALUES (NULL, ?, ?, ?, NULL)", row)
                added[one] = cursor.lastrowid or 0
        self._update(key, ids, added)

    def undo(self, other_tabs: Iterable[str | None] = ()) -> list[Proposal]:
        """Undo the last change that is none of `other_tabs`'. Return the roads as they were."""
        with self._transaction() as database:
            execute, skipped = database.execute, {None, *other_tabs}
            if not (own := [c for c in execute("SELECT * FROM changes") if c[2] not in skipped]):
                raise UserError("There is nothing to undo in this tab.")
            number, key, _ = max(own)
            ids = set(flatten(execute("SELECT id FROM proposals WHERE added_by = ?", [number])))
            if not ids.issubset(self.rows[key].values()):
                raise UserError("Another tab has changed that road since. Undo there first.")
            restored = _select(database, key, number)
            execute("DELETE FROM proposals WHERE added_by = ?", [number])
            execute("UPDATE proposals SET removed_by = NULL WHERE removed_by = ?", [number])
            execute("DELETE FROM changes WHERE id = ?", [number])
        self._update(key, ids, restored)
        return list(restored)

    def _update(self, key: str, gone: set[int], added: dict[Proposal, int]) -> None:
        self.rows[key] = {o: n for o, n in self.rows.get(key, {}).items() if n not in gone} | added
        self.version += 1

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise UserError(
                f"{self.path} cannot be used ({error}). If the disk is full, free some space. "
                "Otherwise restore the file, or choose another --out."
            ) from None


def _select(database: sqlite3.Connection, key: str, removed_by: int | None) -> dict[Proposal, int]:
    query = "SELECT id, record FROM proposals WHERE district = ? AND removed_by IS ?"
    records = ((n, json.loads(text)) for n, text in database.execute(query, (key, removed_by)))
    return {Proposal(**one | {"line": np.array(one["line"])}): n for n, one in records}


@dataclass(frozen=True)
class Flag:
    """What would spoil a route: roads that lead nowhere, or an end that stops short of a road."""

    kind: Literal["island", "gap"]
    lines: Lines  # the island's, or one across the gap
    roads: list[Proposal]

    @cached_property
    def name(self) -> str:
        return "{} at {:.1f}, {:.1f}".format(self.kind, *min(ends(x)[0] for x in self.lines))


class District:
    def __init__(self, mapper: Mapper, store: Store, key: str) -> None:
        self.mapper, self.scene, self.key, self._store = mapper, mapper.scene, key, store
        self.known = mapper.known_lines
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
        return sorted(found, key=lambda one: -one.confidence)

    def standing(self) -> list[Proposal]:
        return [one for one in self.row_ids if one.verdict != "rejected"]

    def accepted(self) -> SceneRoads:
        roads: Roads = [*self.having("accepted")]
        saved = set(self._store.get(f"unseen on {self.key}", ()))
        unseen = [road for road in self.known.roads if saved and _shape(road) in saved]
        return SceneRoads(self.scene, roads, self.mapper.known, self.known.junctions(roads), unseen)

    def labels(self) -> Roads:
        """Return the accepted and the visible known roads as one network, to learn from."""
        return list(flatten(as_one_network([*self.having("accepted")], self.known.roads)))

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
        flags = (replace(f, roads=[by_line[id(r.line)] for r in f.roads]) for f in self._flags)
        return [flag for flag in flags if not all(flag.name in r.dismissed for r in flag.roads)]

    def _find_flags(self, roads: list[Proposal]) -> list[Flag]:
        """Nothing is flagged where the imagery ends, because a road may go on from there."""
        if not (count := len(lines := lines_of(roads))):
            return []
        reach_px = self.known.reach_px
        shapes, nodes = to_shapely([*lines, *self.known.lines]), list(degrees(lines))
        node, line = shapely.STRtree(shapes).query(as_shapes(nodes), "dwithin", TOUCH_PX)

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
        nodes = degrees(lines_of(roads)) if verdict == "accepted" else ()
        return self._change(roads, [replace(one, verdict=verdict) for one in roads], nodes)

    def label(self, roads: list[Proposal], name: str, value: Value | None) -> Change:
        """Set an attribute, or with None clear it."""
        labelled = []
        for one in roads:
            values = {k: v for k, v in {**one.attributes, name: value}.items() if v is not None}
            rated = {**one.attribute_confidence, name: 1.0}
            labelled.append(replace(one, attributes=values, attribute_confidence=rated))
        return self._change(roads, labelled)

    def dismiss(self, flag: Flag) -> Change:
        marked = [replace(one, dismissed=[*one.dismissed, flag.name]) for one in flag.roads]
        return self._change(flag.roads, marked)

    def move_vertex(self, road: Proposal, vertex: int, place: Point) -> Change:
        """A junction takes its other roads along, and joins a road that it is dropped on."""
        if vertex not in (0, len(line := road.line.copy()) - 1):
            line[vertex] = place
            return self._change([road], [road.along(line)])
        node = ends(line)[vertex > 0]
        arms = [road, *(o for o in self.row_ids if o is not road and node in ends(o.line))]
        others = [one.line for one in self.standing() if one not in arms]
        place = self._snapped(place, [*others, *self.known.lines], self._snap_px)
        was_joined = arms[1:] and (self.known.touching([node]) or list(node) in road.detached)
        marks = [list(place)] if was_joined and not self.known.touching([place]) else []
        marked: Roads = [replace(one, detached=[*one.detached, *marks]) for one in arms]
        return self._change(arms, topology.move_nodes(marked, {node: place}, 0), [place])

    def add(self, roads: Roads, crossings: Iterable[Point] = ()) -> Change:
        """Accept roads that already end on the others."""
        added = [Proposal(**vars(road), verdict="accepted") for road in roads]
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

    def propose(self, roads: Roads, stale: Iterable[Proposal] = (), drawn_with: str = "") -> None:
        """Save the roads that the mapper has just drawn, and which known ones it did not see."""
        self._store.put(f"unseen on {self.key}", list(map(_shape, self.mapper.unseen)))
        proposals = [Proposal(**vars(road)) for road in roads]
        self._store.apply(Change(self.key, list(stale), proposals), None, drawn_with)

    def propose_again(self, drawn: Roads) -> None:
        """Replace the proposals that nobody has touched. A rejected road is not offered again."""
        stale = {one for one in self.having("open") if not one.edited}
        kept = self.mapper.lines_with([one.line for one in self.standing() if one not in stale])
        roads = conflate(drawn, kept, self.mapper.model.labels.overpasses).roads
        pieces, owners = to_pieces(lines_of(roads), self._snap_px)
        rejected = geometry.to_segments(lines_of(self.having("rejected")))[0]
        copied = owners[topology.find_copies(pieces, rejected, kept.reach_px)[0]]
        shares = np.bincount(copied, minlength=len(roads)) / np.bincount(owners)
        self.propose([r for r, share in zip(roads, shares, strict=True) if share < 0.5], stale)

    def _snapped(self, place: Point, lines: Lines, max_px: float) -> Point:
        """Return the nearest point of `lines`, if it is in range and on no bridge or motorway."""
        nodes = topology.insert_junctions(list(map(Road, lines)), [place], max_px, max_px)[1]
        near = nodes.get(place, place)
        is_apart = len(self.known.apart.query(shapely.Point(near), "dwithin", TOUCH_PX))
        return place if is_apart and not self.known.touching([near]) else near

    def _change(self, old: list[Proposal], new: list[Any], nodes: Iterable[Point] = ()) -> Change:
        """Replace `old` by `new`, and split every road that runs through one of `nodes`."""
        new, points = [r for r in new if geometry.length(r.line)], np.reshape([*nodes], (-1, 2))
        rest = list(self.row_ids.keys() - old) if nodes else []
        tree = shapely.STRtree(to_shapely(lines_of(rest)))
        near = [rest[n] for n in set(tree.query(shapely.points(points), "dwithin", TOUCH_PX)[1])]
        parts: dict[Any, list[Any]] = topology.split_roads(new + near, points)[0]
        cut = [road for road in near if road in parts]

        def edited(roads: Sequence[Proposal]) -> list[Proposal]:
            return [replace(part, edited=True) for r in roads for part in parts.get(r, [r])]

        return Change(self.key, old + cut, edited(new), edited(cut))


def _shape(road: Road) -> str:
    """Name a known road by its line, so that it is found again in a map that has been edited."""
    return str(road.line.round(1).tolist())
