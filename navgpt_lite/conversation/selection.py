"""The roads of a view: their nodes, their fields, and those that a query means."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, compress, pairwise
from operator import itemgetter

import networkx as nx
import numpy as np
import shapely
from more_itertools import map_reduce
from numpy.typing import NDArray

from navgpt_lite.conversation.query import COMPARISONS, Filter, Query, Rank
from navgpt_lite.conversation.view import METRES, Part, Place, View
from navgpt_lite.conversation.vocabulary import Legend, spoken
from navgpt_lite.errors import UserError
from navgpt_lite.mapping.mapper import Mapper, is_tile
from navgpt_lite.mapping.seams import REACH_SHARE
from navgpt_lite.roads.conflation import as_one_network
from navgpt_lite.roads.geometry import clip, ends, from_shapely, length, to_shapely, vertices
from navgpt_lite.roads.topology import (
    TOUCH_PX,
    as_parts_of,
    as_shapes,
    components,
    connect,
    insert_junctions,
    split_at,
)
from navgpt_lite.roads.types import Point, Road, Roads, Value, lines_of
from navgpt_lite.vectors.schemas import direction, speed_kph

HEADINGS = ("north-south", "northeast-southwest", "east-west", "northwest-southeast")
MODE_KPH = {"by car": 30, "by bicycle": 15, "on foot": 5}  # a car's is for roads that state none
# Attributes that no file has: whether a known road was seen, and the line to the query's place.
STATUS, LINK = "\0status", "\0link"


class RoadTable:
    """The drawn and the known roads of a view as one network, in the scene's pixels."""

    def __init__(self, view: View, mapper: Mapper, legend: Legend) -> None:
        self.view, self.legend, scene = view, legend, view.scene
        self.drawn = mapper.roads(None if is_tile(scene) else view.box)
        self.roads, self.has_known = self.drawn.part.roads, mapper.known is not None
        self._named = cache(lambda name: self.passing(self.roads, [Filter("name", name)]))
        self._trace = cache(Mapper(mapper.model, scene).trace)
        if mapper.known is not None:
            uses = Counter(point for road in mapper.known for point in vertices(road.line))
            nodes, unseen = {point for point in uses if uses[point] > 1}, set(mapper.unseen)
            known = [
                Road(line, 1, {**road.attributes, STATUS: "unseen" if road in unseen else "known"})
                for road in mapper.known
                for part in clip([road.line], view.box)
                for line in split_at(part, nodes)
            ]
            new, known = as_one_network(self.roads, known)
            self.roads = new + known
        # A model that draws single tiles gives loose lines, which meet where they nearly do.
        is_loose = mapper.model.windows.max_strides == 1 and is_tile(scene) and not self.has_known
        self._snap_px = REACH_SHARE * scene.tile.size_px * is_loose

    def joined(self, roads: Roads) -> Roads:
        """Return roads that share a node wherever they meet."""
        if self._snap_px and roads:
            return as_parts_of(connect(lines_of(roads), self._snap_px), roads)
        return roads

    @cached_property
    def nodes(self) -> dict[str, Roads]:
        """The junctions and the dead ends from the top down, each as a road of no length."""
        pairs = ((end, road) for road in self.joined(self.roads) for end in ends(road.line))
        meeting = map_reduce(pairs, itemgetter(0), lambda pair: pair[1].attributes.get("name"))
        found: dict[str, Roads] = {"junction": [], "dead end": []}
        for node, own in sorted(meeting.items(), key=lambda item: item[0][::-1]):
            names = " and ".join(dict.fromkeys(str(name) for name in own if name))
            point = Road(np.array([node, node]), 1, {"degree": len(own), "name": names})
            if len(own) > 2 or (len(own) == 1 and not self.view.is_at_edge(node)):
                found["junction" if len(own) > 2 else "dead end"].append(point)
        return found

    def on(self, some: Roads, roads: Roads) -> Roads:
        """Return those of `some` that have an end on `roads`."""
        tips = as_shapes([end for road in some for end in ends(road.line)])
        hits = shapely.STRtree(_shapes(roads)).query(tips, "dwithin", self._snap_px + TOUCH_PX)
        return [some[number] for number in np.unique(hits[0] // 2)]

    def value(self, road: Road, field: str, unit: str | None = None) -> Value | None:
        """Return a road's value of a field, or None if that is not known."""
        attributes, is_known = road.attributes, STATUS in road.attributes
        name = attributes.get("name", attributes.get("ref"))
        match field:
            case "length":
                return self.view.lengths([road.line], unit)[0]
            case "distance" if LINK in attributes:
                return self.view.lengths([shapely.get_coordinates(attributes[LINK])], unit)[0]
            case "degree":
                return attributes.get(field)
            case "confidence":
                return None if is_known else road.confidence
            case "heading":
                bearing = self.view.bearing(road.line)
                return "in a ring" if bearing is None else HEADINGS[round(bearing / 45) % 4]
            case "end":
                return "dead" if self.on(self.nodes["dead end"], [road]) else "through"
            case "status":
                return str(attributes.get(STATUS, "missing"))
            case "name":
                return "unnamed" if name is None else str(name)
            case "naming":
                return "unnamed" if name is None else "named"
            case "direction" if is_known:
                return "one-way" if direction(attributes) else "two-way"
            case "level" if is_known:
                return next((key for key in ("bridge", "tunnel") if key in attributes), "ground")
            case "speed limit":
                kph = speed_kph(attributes)
                return kph and round(kph / (METRES["mi"] / 1000 if unit == "mph" else 1))
        word = self.legend.word(attributes, field)
        return int(word) if field == "lanes" and word and word.isdecimal() else word

    def fits(self, road: Road, one: Filter) -> bool | None:
        """Whether a road passes a filter, or None if it states no such value."""
        if one.field == "meeting":
            named = self._named(str(one.value))
            meets = self.on([road], named) and not self.fits(road, Filter("name", one.value))
            return bool(meets) == (one.comparison == "=")
        value = self.value(road, one.field, one.unit)
        if value is None or isinstance(value, str) != isinstance(one.value, str):
            return None
        if isinstance(one.value, str):
            has_ref = one.field == "name" and one.value == road.attributes.get("ref")
            covers = has_ref or self.legend.covers(spoken(one.value), spoken(value))
            return covers == (one.comparison == "=")
        return COMPARISONS[one.comparison][0](value, *one.value)

    def passing(self, roads: Roads, filters: Iterable[Filter]) -> Roads:
        """Return the roads that pass all filters, of which a field's wanted values are one."""
        groups = map_reduce(filters, lambda one: one.field if one.comparison == "=" else one)
        return [r for r in roads if all(any(self.fits(r, x) for x in g) for g in groups.values())]

    def select(self, query: Query) -> Roads:
        """Return the roads that a query is about, or its nodes as roads of no length."""
        if query.noun == "road":
            return self._narrowed(self._way(query) if query.is_route else self.roads, query)
        of_nodes, of_roads = query.split()
        nodes = self.on(self.nodes[query.noun], self.select(of_roads))
        for name in query.names:  # where they meet, and not where either has a junction
            nodes = self.on(nodes, self._named(name))
        return self._narrowed(nodes, of_nodes)

    def _narrowed(self, roads: Roads, query: Query) -> Roads:
        """In a part, a road is only its stretch there, but one that reaches an edge is whole."""
        if len(query.places) == 1:
            (place,), here = query.places, shapely.Point(self.stop(query.places[0]))
            roads = self._trace(here.coords[0]) if query.traced else roads
            if isinstance(place, str):
                here = shapely.multilinestrings(_shapes(self._named(place)))
                roads = [road for road in roads if road not in self._named(place)]
            links = shapely.shortest_line(_shapes(roads), here)
            roads = [
                replace(road, attributes={**road.attributes, LINK: link})  # type: ignore[dict-item]
                for road, link in zip(roads, links, strict=True)
            ]
        if part := query.part:
            region, shapes = self.view.region(part), _shapes(roads)
            if "edge" in part.words or query.noun != "road":
                roads = list(compress(roads, shapely.intersects(shapes, region) != part.outside))
            else:
                cut = shapes - region if part.outside else shapely.intersection(shapes, region)
                pieces = zip(roads, map(from_shapely, cut), strict=True)
                roads = [
                    road.along(line) for road, own in pieces for line in own if length(line) > 0.1
                ]
        roads = self.passing(roads, query.filters)
        if rank := query.rank or (Rank("distance", False) if query.is_single else None):
            values = {road: self.value(road, rank.field) for road in roads}
            numbers = {road: v for road, v in values.items() if isinstance(v, int | float)}
            roads = sorted(numbers, key=numbers.__getitem__, reverse=rank.descending)
            return roads[rank.start : rank.stop]
        return roads

    def kph(self, road: Road, query: Query) -> float:
        stated = speed_kph(road.attributes) if query.mode == "by car" else None
        return query.kph or stated or MODE_KPH[query.mode]

    def stop(self, place: Place | Part | str) -> Point:
        """Return where a route's stop is: for a name, the middle of that road."""
        if not isinstance(place, str):
            return self.view.locate(place) if isinstance(place, Place) else self.view.anchor(place)
        shape = shapely.multilinestrings(_shapes(self._named(place)))
        return shapely.shortest_line(shape, shape.centroid).coords[0]

    def _way(self, query: Query) -> Roads:
        """Return a route's legs in order. A stop moves to the nearest road that may be used."""
        limits = [one for one in query.allowed if one.comparison != "="]  # unstated values pass
        roads = self.passing(self.roads, set(query.allowed) - set(limits))
        roads = self.joined([r for r in roads if False not in (self.fits(r, x) for x in limits)])
        if regions := [self.view.region(one) for one in query.places if isinstance(one, Part)]:
            # Any road in a part will do, so keep the networks that reach every part.
            groups = (list(map(Road, lines)) for lines in components(lines_of(roads)))
            serving = (g for g in groups if shapely.union_all(_shapes(g)).intersects(regions).all())
            roads = self.on(roads, list(chain(*serving)))
        if not roads:
            return []
        stops, graph = list(map(self.stop, query.places)), nx.MultiDiGraph()
        roads, node_of = insert_junctions(roads, stops, math.inf)
        for road in roads:
            cost = length(road.line) / (self.kph(road, query) if query.fastest else 1)
            ahead = 0 if query.mode == "on foot" else direction(road.attributes)
            for line in (road.line[::step] for step in ([ahead] if ahead else [1, -1])):
                graph.add_edge(*ends(line), weight=cost, road=road.along(line))
        if len(set(nodes := [node_of[stop] for stop in stops])) == 1:
            raise UserError("both places are nearest to one point of a road. Pick two apart.")
        if not all(nx.has_path(graph, *pair) for pair in pairwise(nodes)):
            return []
        paths = (nx.shortest_path(graph, *pair, "weight") for pair in pairwise(nodes))
        edges = (graph[a][b].values() for path in paths for a, b in pairwise(path))
        return [min(own, key=itemgetter("weight"))["road"] for own in edges]


def bare(road: Road) -> Road:
    """Return a road without the attributes that the table gave it."""
    own = {name: value for name, value in road.attributes.items() if name not in (STATUS, LINK)}
    return replace(road, attributes=own)


def _shapes(roads: Roads) -> NDArray[np.object_]:
    return to_shapely(lines_of(roads))
