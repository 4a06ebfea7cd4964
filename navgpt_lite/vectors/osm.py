"""OpenStreetMap: reading its extracts, and writing XML for review in JOSM. Nothing is uploaded."""

import bz2
import gzip
import io
import math
import re
import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, groupby, pairwise, takewhile, zip_longest
from pathlib import Path
from typing import Any, cast
from xml.etree.ElementTree import Element, iterparse, tostring

import osmium
import shapely
from more_itertools import ilen, split_at

from navgpt_lite.imagery.crs import LONLAT
from navgpt_lite.roads.geometry import Box, vertices
from navgpt_lite.roads.types import Point, Road
from navgpt_lite.terminal import log
from navgpt_lite.vectors.export import Export
from navgpt_lite.vectors.layers import Feature, FeatureRoad, VectorLayer
from navgpt_lite.vectors.schemas import HIGHWAYS, SURFACES, UNCLASSIFIED, WAYS

OPENERS: Mapping[str, Any] = {".osm": open, ".bz2": bz2.open, ".gz": gzip.open}  # of XML
KINDS = ("bounds", "node", "way", "relation")
SIDES = ("minlon", "minlat", "maxlon", "maxlat")
OVERPASS_FAULT, REMARK_BYTES = re.compile(rb'remark(?:>|":\s*")\s*(runtime error[\w: ]*)'), 1000
EDIT = re.compile(rb"<(node|way|relation)(?=[^>]*\sid=.(-?\d+))(?:(?=[^>]*\saction=.(\w+)))?")
SURFACE_NAMES = {"paved": "surface", "paved_confidence": "surface_confidence"}
MAPPED_TAGS = ("highway", "surface", "lanes", "tracktype", "service", "width", "maxspeed")
UNREAD = "other way(s), relation(s) and tagged node(s) of OpenStreetMap, which .osm would keep"
FOREIGN = "known feature(s) that are not from OpenStreetMap, which an upload would duplicate"
UNJOINED = "junction(s) with roads that are not from OpenStreetMap, so join those in JOSM"
NO_TAGS = "value(s) of attributes that are not OpenStreetMap's tags"
MAX_WAY_NODES = 2000  # the server refuses more
WKB_HEADER = 18  # hex digits of byte order, type and count
FILTER_ID_BITS = 31  # osmium's id filter is a bitmap: one over this many bits takes 256 MiB

Gains = dict[tuple[int, ...], list[int]]  # new nodes, by their way and the two nodes around them


@dataclass(frozen=True, eq=False, kw_only=True)
class Way(Feature):
    """Its key is its id. Where its file lacks nodes, it has a part for each stretch between."""

    version: int
    node_ids: list[int]
    part_ids: list[list[int]]  # of the nodes of each part


class OsmLayer(VectorLayer):
    """The highways, railways and runways of an extract, and ways with a tag that a filter names."""

    def __init__(self, path: Path, xml: bytes | None = None) -> None:
        super().__init__(path, crs=LONLAT, is_noded=True)
        self._xml, self._suffix = xml, path.suffix.lower()
        self.superseded: set[int] = set()  # ways of which another file has a later copy
        header = osmium.FileProcessor(self._file()).header
        box, self.generator = header.box(), header.get("generator")
        low, high = box.bottom_left, box.top_right
        boxes = [[low.lon, low.lat, high.lon, high.lat]] if box.valid() else []
        if boxes and self._suffix in OPENERS:  # JOSM lists each download; osmium tells the first
            head = takewhile(lambda one: one.tag not in KINDS[1:], self.elements(Path(), None))
            boxes = [[float(one.attrib[n]) for n in SIDES] for one in head if one.tag == "bounds"]
        self.area = shapely.union_all([shapely.box(*box) for box in boxes])
        with path.open("rb") as file:  # Overpass sends what it has, and then says what stopped it
            file.seek(max(0, path.stat().st_size - REMARK_BYTES))
            if fault := OVERPASS_FAULT.search(file.read()):
                raise EOFError(f"Overpass reports a {fault[1].decode()}")

    def open(self) -> None:
        words = re.findall(r"\w+(?::\w+)*", re.sub(r"'[^']*'", "", self.where or ""))
        self.columns = dict.fromkeys(["highway", *WAYS, *words])

    @cached_property
    def edits(self) -> dict[tuple[str, int], str]:
        """The `action` of each object that is new or changed in JOSM. osmium does not tell."""
        with self._open_xml() or io.BytesIO() as file:
            lines = (line for line in file if b"action" in line or b'="-' in line or b"='-" in line)
            found = (one for line in lines for one in EDIT.findall(line))
            return {(k.decode(), int(n)): a.decode() for k, n, a in found if a or int(n) < 0}

    def features(self, near: Box | None = None) -> Iterator[Way]:
        ways: Any = osmium.FileProcessor(self._file(), osmium.osm.WAY)
        ways.with_filter(osmium.filter.KeyFilter(*self.columns))
        store = osmium.index.create_map("sparse_file_array")  # on disk: 16 bytes for each node
        locate = osmium.NodeLocationsForWays(store)
        locate.ignore_errors()
        with osmium.io.Reader(self._file(), osmium.osm.NODE) as reader:
            osmium.apply(reader, locate)
        if store.used_memory():  # or else the ways hold their own locations
            ways.with_filter(locate)
        wkb = osmium.geom.WKBFactory()
        for way in ways:
            is_deleted = way.deleted or self.edits.get(("way", way.id)) == "delete"
            if not (is_deleted or way.id in self.superseded or (near and _is_far(way, near, wkb))):
                yield self._way(way)

    def unread(self) -> dict[str, int]:
        tagged: Any = osmium.FileProcessor(self._file()).with_filter(osmium.filter.EmptyTagFilter())
        is_read = (one.is_way() and any(map(one.tags.get, self.columns)) for one in tagged)
        return {UNREAD: sum(not read for read in is_read)}

    def elements(self, scratch: Path, ids: Collection[int] | None) -> Iterator[Element]:
        """Yield the file's XML: all of it, or at least the nodes and ways that have these ids."""
        if not (file := self._open_xml()):
            copy = osmium.io.File(scratch, "osm,locations_on_ways=true")
            with osmium.SimpleWriter(copy, overwrite=True) as writer:
                for block, some in groupby(sorted(ids or [-1]), lambda n: n >> FILTER_ID_BITS):
                    filters = [osmium.filter.IdFilter(some)] if block >= 0 else []
                    osmium.apply(self._file(), *filters, writer)
            file = scratch.open("rb")
        with file:
            _, root = next(events := iterparse(file, ("start", "end")))
            for event, element in events:
                if event == "end" and len(root) and root[0] is element:
                    del root[0]
                    yield element

    def _file(self) -> Any:
        if self._xml:
            return osmium.io.FileBuffer(self._xml, "osm")
        return osmium.io.File(self.path.absolute(), f"osm{self._suffix.removeprefix('.osm')}")

    def _open_xml(self) -> Any:
        if self._xml:
            return io.BytesIO(self._xml)
        return OPENERS[self._suffix](self.path, "rb") if self._suffix in OPENERS else None

    def _way(self, way: osmium.osm.Way) -> Way:
        ids = [node.ref for node in way.nodes]
        places = {node.ref: (node.lon, node.lat) for node in way.nodes if node.location.valid()}
        places |= {n: self._new_nodes[n] for n in ids if n < 0 and n in self._new_nodes}
        parts = [part for part in split_at(ids, lambda n: n not in places) if len(part) > 1]
        lines = [shapely.linestrings([places[n] for n in part]) for part in parts] or [None]
        shape = lines[0] if len(lines) == 1 else shapely.MultiLineString(lines)
        values = {"osm_id": way.id, **dict(way.tags)}
        return Way(shape, values, way.id, version=way.version, node_ids=ids, part_ids=parts)

    @cached_property
    def _new_nodes(self) -> dict[int, Point]:
        """The places of the nodes with negative ids, which osmium's index does not hold."""
        nodes: Iterable[Any] = osmium.FileProcessor(self._file(), osmium.osm.NODE)
        return {n.id: (n.lon, n.lat) for n in nodes if n.id < 0 and n.location.valid()}


def _is_far(way: osmium.osm.Way, near: Box, wkb: osmium.geom.WKBFactory) -> bool:
    """Say whether a way's bounds miss the box. This runs for every highway, so it is lean."""
    try:
        numbers = array("d", bytes.fromhex(wkb.create_linestring(way)[WKB_HEADER:]))
    except (RuntimeError, osmium.InvalidLocationError):
        return False  # some of its nodes are new, or are not in the file
    (west, south, east, north), lons, lats = near, numbers[::2], numbers[1::2]
    return min(lons) > east or max(lons) < west or min(lats) > north or max(lats) < south


def without_copies(roads: list[FeatureRoad]) -> list[FeatureRoad]:
    """Keep the latest copy of each way that several files have, as our output and its map do."""
    ways = [(road.feature, road.layer) for road in roads if isinstance(road.feature, Way)]
    ways.sort(key=lambda pair: (pair[0].version, len(pair[0].node_ids)))
    latest = {way.key: layer for way, layer in ways}
    for way, layer in ways:
        if way.key > 0 and latest[way.key] is not layer:
            cast(OsmLayer, layer).superseded.add(way.key)
    return [one for one in roads if one.feature.key not in getattr(one.layer, "superseded", ())]


def overpass_xml(objects: list[dict[str, Any]]) -> bytes:
    """Return the XML that Overpass would have sent in place of its JSON."""
    root = Element("osm", version="0.6")
    for one in (one for one in objects if one.get("type") in KINDS):
        if "geometry" in one and "nodes" not in one:
            raise ValueError("its ways have no node ids, which `out geom` would give")
        places = zip_longest(one.get("nodes", ()), one.get("geometry", ()))
        children = [_element("nd", {"ref": n, **(place or {})}) for n, place in places]
        children += [_element("member", member) for member in one.get("members", ())]
        root.append(_element(one.pop("type"), one, children))
    return tostring(root)


def _element(kind: str, fields: Mapping[str, Any], children: Iterable[Element] = ()) -> Element:
    """Return the XML of an object as Overpass's JSON has it, with any `tags` after `children`."""
    plain = {name: str(one) for name, one in fields.items() if not isinstance(one, list | dict)}
    element = Element(kind, plain)
    tags = [Element("tag", k=key, v=str(value)) for key, value in fields.get("tags", {}).items()]
    element.extend([*children, *tags])
    return element


def write_osm(path: Path, export: Export) -> None:
    """Write each object once, in osmium's order, though it may have been in several files."""
    order, unversioned = "kind, id > 0, abs(id)", 0
    latest = f"SELECT kind, id, max(version), xml FROM objects GROUP BY {order} ORDER BY {order}"
    objects = map(_row, _objects(export, path.with_suffix(".xml")))
    store = sqlite3.connect(path.with_suffix(".sqlite"))
    with closing(store), path.open("w", encoding="utf-8") as file:
        store.execute("CREATE TABLE objects (kind, id, version, xml)")
        store.executemany("INSERT INTO objects VALUES (?, ?, ?, ?)", objects)
        file.write('<?xml version="1.0" encoding="UTF-8"?>\n')
        file.write(f'<osm version="0.6" upload="false" generator="{export.generator}">\n')
        for kind, number, version, xml in store.execute(latest):
            unversioned += KINDS[kind] != "bounds" and number > 0 and version < 1
            file.write(f"{xml}\n")
        file.write("</osm>\n")
    if unversioned:
        log.warning(
            f"{unversioned:,} known object(s) have no version, so JOSM will refuse them. Download "
            "the map with versions: from Overpass, with `out meta`."
        )


def _row(element: Element) -> tuple[int, int, float, str]:
    """Return an element's kind, id, version and text.

    Of two with one version, that with an unsent edit is the later, and then that with more in it.
    """
    xml = tostring(element, "unicode").strip()
    version = int(element.get("version", 0)) + ("action" in element.attrib) / 2 + len(element) / 1e6
    return KINDS.index(element.tag), int(element.get("id", abs(hash(xml)))), version, xml


def _objects(export: Export, scratch: Path) -> Iterator[Element]:
    """Yield the known ways that new roads meet or are merged in, and then those roads."""
    shifts, lowest = {}, 0  # each file's own negative ids are moved below those before it
    for layer in export.held:
        if isinstance(layer, OsmLayer):
            shifts[layer] = lowest
            lowest += min([0, *(number for _, number in layer.edits)])
        else:
            export.lost[FOREIGN] += ilen(export.features_of(layer))
    unjoined = [junctions for road, junctions in export.met.items() if road.layer not in shifts]
    export.lost[UNJOINED] += sum(map(len, unjoined))
    ids: dict[Point, int] = defaultdict(count(lowest - 1, -1).__next__)
    for layer, shift in shifts.items():
        yield from _copied(layer, export, ids, shift, scratch)
    way_ids = count(lowest - 1, -1)
    for road in export.new:
        refs = [ref for ref, _ in groupby(ids[point] for point in vertices(road.line))]
        for start in range(0, len(refs) - 1, MAX_WAY_NODES - 1):
            nodes = [Element("nd", ref=str(ref)) for ref in refs[start : start + MAX_WAY_NODES]]
            yield _element("way", {"id": next(way_ids), "tags": _tags(road, export)}, nodes)
    for (x, y), number in ids.items():
        if number < lowest:
            yield Element("node", id=str(number), lat=f"{y:.7f}", lon=f"{x:.7f}")


def _copied(
    layer: OsmLayer, export: Export, ids: dict[Point, int], shift: int, scratch: Path
) -> Iterator[Element]:
    """Yield a file's objects as they are there. A way that is met gains nodes and nothing else."""
    met = (_gains(road, export, ids, shift) for road in export.met if road.layer is layer)
    gains = {place: nodes for one in met for place, nodes in one.items()}
    ways = [cast(Way, roads[0].feature) for roads in export.held[layer].values()]
    wanted = {("way", way.key) for way in ways} | {("node", n) for w in ways for n in w.node_ids}
    # Half of an unsent edit, such as of a way that was split, must not be uploaded alone.
    is_whole = layer in export.layers or any(layer.edits.values())
    for element in layer.elements(scratch, None if is_whole else {n for _, n in wanted}):
        number = int(element.get("id", 0))
        if element.tag not in KINDS or not (is_whole or (element.tag, number) in wanted):
            continue
        nodes = element.findall("nd")
        if number < 0:  # what is new and has no action is then what this run drew
            element.set("action", element.get("action", "modify"))
        for one, name in (element, "id"), *((child, "ref") for child in element):
            if one.get(name, "").startswith("-"):
                one.set(name, str(int(one.attrib[name]) + shift))
        for at in (node.attrib for node in nodes if "lat" in node.attrib):  # held inside its way
            yield Element("node", id=at["ref"], lat=at["lat"], lon=at["lon"])
        for pair in pairwise(nodes):
            for ref in gains.get((number, *(int(node.attrib["ref"]) for node in pair)), ()):
                element.insert(list(element).index(pair[1]), Element("nd", ref=str(ref)))
                element.set("action", "modify")
        yield element


def _gains(road: FeatureRoad, export: Export, ids: dict[Point, int], shift: int) -> Gains:
    """Note the ids of a way's nodes, and return the new nodes that it gains."""
    way = cast(Way, road.feature)
    old = [n + shift * (n < 0) for n in way.part_ids[road.part]]
    line, junctions = vertices(export.joined(road)), set(map(tuple, export.met[road].values()))
    points = [line[0], *vertices(road.whole)[1:-1], line[-1]]  # noding may have moved an end
    ids.update(zip(points, old, strict=True))
    gains, passed = Gains(), 0
    for point in line:
        if point == points[passed]:
            passed += 1
        elif point in junctions and len(way.node_ids) + len(junctions) > MAX_WAY_NODES:
            ids[point] = ids[min(points[passed - 1 : passed + 1], key=partial(math.dist, point))]
        elif point in junctions:
            gains.setdefault((way.key, old[passed - 1], old[passed]), []).append(ids[point])
    return gains


def _tags(road: Road, export: Export) -> dict[str, Any]:
    """Return a new road's tags. A reviewed one has only those that belong in OpenStreetMap."""
    values = {name: value for name, value in export.new_values(road).items() if name != "status"}
    names = SURFACE_NAMES if values.get("paved") in SURFACES else {}
    tags = {"highway": UNCLASSIFIED} | {names.get(name, name): v for name, v in values.items()}
    if not export.reviewed:
        return tags
    tags["highway"] = tags["highway"] if tags["highway"] in HIGHWAYS else UNCLASSIFIED
    export.lost[NO_TAGS] += sum(name not in (*MAPPED_TAGS, *names) for name in road.attributes)
    return {name: value for name, value in tags.items() if name in MAPPED_TAGS}
