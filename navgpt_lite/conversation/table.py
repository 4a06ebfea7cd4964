"""The drawn and the known roads of a view as one network, and what can be measured on it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import itemgetter

import networkx as nx
import numpy as np
import shapely
from more_itertools import map_reduce

from navgpt_lite.conversation.legend import Legend
from navgpt_lite.conversation.view import METRES, View
from navgpt_lite.errors import UserError
from navgpt_lite.mapping.mapper import Mapper, is_tile
from navgpt_lite.mapping.seams import REACH_SHARE
from navgpt_lite.roads.conflation import as_one_network
from navgpt_lite.roads.geometry import clip, ends, from_shapely, vertices
from navgpt_lite.roads.topology import TOUCH_PX, as_parts_of, connect, insert_junctions, split_at
from navgpt_lite.roads.types import Lines, Point, Road, Roads, lines_of
from navgpt_lite.vectors.schemas import direction, speed_kph

HEADINGS = ("north-south", "northeast-southwest", "east-west", "northwest-southeast")
STATUS = "\0status"  # of a known road: whether it was seen. No file has such a column
MILE_KM = METRES["mi"] / 1000


@dataclass(frozen=True, eq=False)
class Item:
    """One thing that a query selects, such as a street, a junction or a block, and its segments."""

    roads: Roads
    own_shape: shapely.Geometry | None = None  # if it is not that of its roads

    @cached_property
    def shape(self) -> shapely.Geometry:
        return self.own_shape or shapely.line_merge(shapely.MultiLineString(lines_of(self.roads)))

    @property
    def outline(self) -> Lines:
        """Its shape as lines. A node is a line of no length."""
        if self.shape.geom_type == "Point":
            return [np.array([self.shape.coords[0]] * 2)]
        return from_shapely(self.shape.boundary if self.shape.area else self.shape)

    @staticmethod
    def roads_of(items: Iterable["Item"]) -> Roads:
        return list(dict.fromkeys(road for item in items for road in item.roads))


class RoadTable:
    """Its `roads` are segments from junction to junction, in the scene's pixels."""

    def __init__(self, view: View, mapper: Mapper, legend: Legend) -> None:
        self.view, self.legend, scene = view, legend, view.scene
        self.drawn = mapper.roads(None if is_tile(scene) else view.box)
        self.roads, self.has_known = self.drawn.part.roads, mapper.known is not None
        if mapper.known is not None:
            uses = Counter(point for road in mapper.known for point in vertices(road.line))
            nodes, unseen = {point for point in uses if uses[point] > 1}, set(mapper.unseen)
            known = []
            for road in mapper.known:
                marked = {**road.attributes, STATUS: "undetected" if road in unseen else "known"}
                for part in clip([road.line], view.box):
                    known += [Road(line, 1, marked) for line in split_at(part, nodes)]
            new, known = as_one_network(self.roads, known)
            self.roads = new + known
        # A model that draws single tiles gives loose lines, which meet where they nearly do.
        is_loose = mapper.model.windows.max_strides == 1 and is_tile(scene) and not self.has_known
        self._snap_px = REACH_SHARE * scene.tile.size_px if is_loose else 0
        self.touch_px = self._snap_px + TOUCH_PX

    def joined(self, roads: Roads) -> Roads:
        """Return roads that share a node wherever they meet."""
        if self._snap_px and roads:
            return as_parts_of(connect(lines_of(roads), self._snap_px), roads)
        return roads

    @cached_property
    def nodes(self) -> dict[Point, Roads]:
        """The segments that end at each node, from the top down."""
        pairs = ((end, road) for road in self.joined(self.roads) for end in ends(road.line))
        return map_reduce(sorted(pairs, key=lambda x: x[0][::-1]), itemgetter(0), itemgetter(1))

    @cached_property
    def junctions(self) -> list[Item]:
        return [Item(own, shapely.Point(node)) for node, own in self.nodes.items() if len(own) > 2]

    @cached_property
    def dead_ends(self) -> list[Item]:
        free = (node for node, own in self.nodes.items() if len(own) == 1)
        return [Item(self.nodes[n], shapely.Point(n)) for n in free if not self.view.is_at_edge(n)]

    def on(self, nodes: list[Item], shape: shapely.Geometry) -> list[Item]:
        is_on = shapely.dwithin([node.shape for node in nodes], shape, self.touch_px)
        return [nodes[number] for number in np.flatnonzero(is_on)]

    def meets(self, item: Item, shape: shapely.Geometry) -> bool:
        """Whether they share a node, which a bridge and the road below it do not."""
        tips = shapely.MultiPoint([end for road in item.roads for end in ends(road.line)])
        return (item.own_shape or tips).dwithin(shape, self.touch_px)

    def networks(self, roads: Roads) -> list[Item]:
        """Return the separate networks that some roads form, the longest first."""
        roads = self.joined(roads)
        groups = nx.connected_components(nx.Graph([ends(road.line) for road in roads]))
        number = {node: number for number, nodes in enumerate(groups) for node in nodes}
        found = map(Item, map_reduce(roads, lambda road: number[ends(road.line)[0]]).values())
        return sorted(found, key=lambda item: -item.shape.length)

    @cached_property
    def main_network(self) -> shapely.Geometry:
        return self.networks(self.roads)[0].shape

    def word(self, road: Road, field: str) -> str | None:
        """Return a segment's value of a field, or None if that is not stated."""
        attributes, is_known = road.attributes, STATUS in road.attributes
        match field:
            case "status":
                return str(attributes.get(STATUS, "missing"))
            case "name":
                return str(attributes.get("name", attributes.get("ref", "")))
            case "heading":
                bearing = self.view.bearing(road.line)
                return "in a ring" if bearing is None else HEADINGS[round(bearing / 45) % 4]
            case "direction" if is_known:
                return "one-way" if direction(attributes) else "two-way"
            case "level" if is_known:
                levels = (key for key in ("bridge", "tunnel") if attributes.get(key, "no") != "no")
                return next(levels, "ground")
        return self.legend.word(attributes, field)

    def number(self, item: Item, field: str, unit: str | None = None) -> float | None:
        """Return an item's value of a field, or None if that is not stated."""
        view, shape = self.view, item.shape
        match field:
            case "length":
                return view.length(lines_of(item.roads), unit)
            case "confidence":
                return _mean(r.confidence for r in item.roads if STATUS not in r.attributes)
            case "lanes":
                words = (self.word(road, field) or "" for road in item.roads)
                return _mean(int(word) for word in words if word.isdecimal())
            case "speed":
                kph = _mean(filter(None, (speed_kph(road.attributes) for road in item.roads)))
                return kph and round(kph / (MILE_KM if unit == "mph" else 1))
            case "arms":
                return len(item.roads) if shape.geom_type == "Point" else None
            case "crossings":
                return len(self.on(self.junctions, shape))
            case "spacing":
                others = [one.shape for one in self.junctions if one is not item]
                return self.distance(shape, shapely.MultiPoint(others), unit) if others else None
            case "curve":
                chords = (math.dist(*ends(line)) for line in item.outline)
                return shape.length / max(1, sum(chords))
            case "vertices":
                return shapely.count_coordinates(shape)
            case "area":
                return 100 * view.km2(shape) or None  # hectares
        return float(np.dot(shape.centroid.coords[0], view.steps(field)))  # how far north, say

    def distance(self, a: shapely.Geometry, b: shapely.Geometry, unit: str | None) -> float:
        return self.view.length([shapely.get_coordinates(shapely.shortest_line(a, b))], unit)

    def way(
        self, roads: Roads, stops: list[Point], cost: Callable[[Road], float], on_foot: bool
    ) -> Roads:
        """Return the legs of the cheapest way through `stops`, which move to the nearest road."""
        roads, node_of = insert_junctions(self.joined(roads), stops, math.inf)
        graph = nx.MultiDiGraph()
        for road in roads:
            ahead = 0 if on_foot else direction(road.attributes)
            for line in (road.line[::step] for step in ([ahead] if ahead else [1, -1])):
                graph.add_edge(*ends(line), weight=cost(road), road=road.along(line))
        if len(set(nodes := [node_of[stop] for stop in stops])) == 1:
            raise UserError("both places are nearest to one point of a road. Pick two apart.")
        if not all(nx.has_path(graph, *pair) for pair in pairwise(nodes)):
            return []
        paths = (nx.shortest_path(graph, *pair, "weight") for pair in pairwise(nodes))
        edges = (graph[a][b].values() for path in paths for a, b in pairwise(path))
        return [min(own, key=itemgetter("weight"))["road"] for own in edges]


def _mean(values: Iterable[float]) -> float | None:
    return float(np.mean(own)) if (own := list(values)) else None
