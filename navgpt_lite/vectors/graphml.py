"""Road graphs with osmnx's conventions: `x` and `y`, `length`, `highway` and a WKT `geometry`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import quoteattr

import networkx as nx
import numpy as np
import shapely
from more_itertools import chunked
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT
from navgpt_lite.roads.conflation import level_of
from navgpt_lite.roads.geometry import ends, to_segments
from navgpt_lite.roads.topology import split_at
from navgpt_lite.roads.types import Line, Point
from navgpt_lite.vectors.export import BATCH_FEATURES, Export, SceneRoads, Spool
from navgpt_lite.vectors.layers import Feature, FeatureRoad, VectorLayer, node_files, to_roads
from navgpt_lite.vectors.schemas import UNCLASSIFIED, direction

SHARED_NAMES = ("length", "travel_time")  # between the parts of an edge that is split
# osmnx fails on a column with one of these names, unless it holds numbers.
NUMBER_NAMES = (*SHARED_NAMES, "osmid", "speed_kph", "grade", "grade_abs", "bearing")
NUMBER = re.compile(r"-?\d+(\.\d*)?(e-?\d+)?")
NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
NOT_ROADS = "feature(s) that are not roads"
BOTH = [False, True]  # the two ways along a road, by whether they are reversed

Values = dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Edge(Feature):
    """A road of a graph. If it is two-way, this stands for the edge in each direction."""

    nodes: list[tuple[str, Values]]  # the id and the values of each end
    opposite: Values  # the values of the edge back, if there is one


def open_graph(path: Path) -> list[VectorLayer]:
    edges, unpaired = list[Edge](), dict[bytes, Edge]()
    try:
        graph = nx.read_graphml(path, force_multigraph=True)
        crs = CRS.from_user_input(graph.graph["crs"]) if "crs" in graph.graph else None
        for key, (*names, values) in enumerate(graph.edges(data=True)):
            nodes = [(name, graph.nodes[name]) for name in names]
            tips = np.array([(float(at["x"]), float(at["y"])) for _, at in nodes])
            shape = shapely.from_wkt(values.pop("geometry", None))
            line = shapely.get_coordinates(shape) if shape else tips
            if abs(line[[0, -1]] - tips).sum() > abs(line[[-1, 0]] - tips).sum():
                line = line[::-1]
            line = np.vstack([tips[0], line[1:-1], tips[1]])
            values.pop("id", None)  # networkx numbers parallel edges itself
            if there := unpaired.pop(line[::-1].tobytes(), None):
                there.opposite.update(values)
            else:
                edges.append(Edge(shapely.LineString(line), values, key, nodes=nodes, opposite={}))
                unpaired[line.tobytes()] = edges[-1]
    except (KeyError, ValueError, shapely.errors.ShapelyError) as error:
        raise UserError(
            f"{path} is not a road graph ({error!r}). Give each node an x and a y, as osmnx does."
        ) from None
    generator = graph.graph.get("created_with", "")
    return [VectorLayer(path, crs=crs, held=edges, generator=generator, is_noded=True)]


class _Road(NamedTuple):
    line: Line
    sides: dict[bool, Values]  # the values of each way that it is driven
    length: float = 0  # of a known road's whole feature, which is what those values are for
    level: str = "ground"
    is_edge: bool = False  # its values have osmnx's meanings already


class _Graph:
    """An export's roads, split at their junctions. A road that is listed twice is there once."""

    def __init__(self, export: Export) -> None:
        self.about = {"simplified": True} | ({"crs": "epsg:4326"} if export.crs else {})
        self._export, self._named = export, dict[Point, tuple[str, Values]]()
        new = (_Road(one.line, dict.fromkeys(BOTH, export.new_values(one))) for one in export.new)
        self._roads = Spool(chain(new, map(self._known, _known_roads(export))))
        self._degrees = Counter[Point]()
        # Nodes keep a known graph's ids, unless two graphs share one, and others are numbered on.
        taken = {name: point for point, (name, _) in self._named.items()}
        numbers = count(max((int(name) + 1 for name in taken if name.isdecimal()), default=0))
        self._ids = defaultdict[Point, Any](numbers.__next__, {v: k for k, v in taken.items()})

    def edges(self) -> Iterator[tuple[Any, ...]]:
        junctions = _junctions(self._roads) if self._export.merged else ()
        seen, numbers = set[int](), count(-1, -1)
        for road in self._roads:
            is_step = np.diff(road.line, axis=0, prepend=np.nan).any(axis=1)
            for line in split_at(road.line[is_step], junctions):
                keys = [hash((road.level, way.tobytes())) for way in (line, line[::-1])]
                if seen.isdisjoint(keys):
                    self._degrees.update(ends(line))
                sides = [back for back in road.sides if keys[back] not in seen]
                self._export.lost["road(s) that repeat another"] += not sides
                size, number = self._export.length(shapely.LineString(line)), next(numbers)
                for back in sides:
                    seen.add(keys[back])
                    way = line[::-1] if back else line
                    values = _edge_values(road, back, size, number)
                    values["geometry"] = shapely.LineString(way).wkt
                    yield *(self._ids[end] for end in ends(way)), values

    def nodes(self) -> Iterator[tuple[str | int, Values]]:
        """Yield the nodes of the edges that have been yielded."""
        for (x, y), degree in self._degrees.items():
            own = self._named.get((x, y), ("", {}))[1]
            stated = str(own.get("street_count")).removesuffix(".0")  # some may be beyond the graph
            streets = max(degree, int(stated) if stated.isdecimal() else 0)
            yield self._ids[x, y], own | {"x": x, "y": y, "street_count": streets}

    def _known(self, road: FeatureRoad) -> _Road:
        feature, way, export = road.feature, direction(road.attributes), self._export
        values = {**road.attributes, **feature.plain_values()}
        values = {k: v for k, v in values.items() if k != "maxspeed" or k in road.attributes}
        sides = dict.fromkeys([way < 0] if way else BOTH, values)
        if is_edge := isinstance(feature, Edge):
            self._named.update(zip(ends(road.line), feature.nodes, strict=True))
            if feature.opposite:
                sides = {False: values, True: values | feature.opposite}
        sides = {back: export.known_values(road.layer, feature, own) for back, own in sides.items()}
        return _Road(road.line, sides, export.length(feature.geometry), level_of(road), is_edge)


def _known_roads(export: Export) -> Iterable[FeatureRoad]:
    """Return the roads among the merged features. Only those near the imagery are noded yet."""

    def of_layer(layer: VectorLayer) -> Iterator[FeatureRoad]:
        failing = layer.failing(layer.features()) if layer in export.layers else ()
        # A polygon is a loop or not by the lines around it, so most formats are taken whole.
        for some in chunked(export.features_of(layer), BATCH_FEATURES if layer.is_noded else None):
            own = [one for one in to_roads(layer, some, failing, quiet=True) if one.kind == "road"]
            export.lost[NOT_ROADS] += len(some) - len({road.feature for road in own})
            yield from own

    roads = chain.from_iterable(map(of_layer, export.held))
    if all(layer.is_noded for layer in export.layers):
        return roads
    whole = list(roads)
    is_near = all(road.feature.key in export.held[road.layer] for road in whole)
    return whole if is_near else node_files(whole, export.in_degrees)[0]


def _junctions(roads: Iterable[_Road]) -> set[Point]:
    """Return the roads' ends, and the vertices that more than two different segments share."""
    tips = {end for road in roads for end in ends(road.line)}
    segments = to_segments([road.line for road in roads])[0].view(complex)[..., 0]
    points, arms = np.unique(np.unique(np.sort(segments), axis=0), return_counts=True)
    return tips | {(point.real, point.imag) for point in points[arms > 2].tolist()}


def _edge_values(road: _Road, back: bool, size: float, number: int) -> Values:
    """Return osmnx's attributes and the road's own, for a part of it that is `size` long."""
    way_id = str(road.sides[back].get("osm_id"))
    values: Values = {"osmid": int(way_id) if way_id.isdecimal() else number, "reversed": back}
    for name, value in road.sides[back].items():
        is_number = NUMBER.fullmatch(str(value)) or (name == "osmid" and str(value)[0] == "[")
        if name in SHARED_NAMES and is_number and size < road.length:
            value = float(value) * size / road.length
        is_taken = name in ("id", "key", "length", "reversed") and not road.is_edge
        values[name + "_" * (is_taken or (name in NUMBER_NAMES and not is_number))] = value
    return {"length": size, "highway": UNCLASSIFIED} | values | {"oneway": len(road.sides) == 1}


def as_graph(part: SceneRoads) -> nx.MultiDiGraph:
    """Return each road as an edge in both directions, with osmnx's attributes."""
    roads = _Graph(Export([part], part.scene.crs and LONLAT))
    graph = nx.MultiDiGraph(**roads.about)
    graph.add_edges_from(roads.edges())
    graph.add_nodes_from(roads.nodes())
    return graph


def write_graphml(path: Path, export: Export) -> None:
    """Stream the graph, which networkx would hold in memory. osmnx needs every value as text."""
    graph, keys = _Graph(export), defaultdict[tuple[str, str], int](count().__next__)

    def data(kind: str, values: Values) -> str:
        texts = {keys[kind, name]: _quoted(value)[1:-1] for name, value in values.items()}
        return "".join(f'<data key="d{key}">{text}</data>' for key, text in texts.items())

    about = data("graph", graph.about | {"created_with": export.generator})
    edges = Spool((_quoted(a), _quoted(b), data("edge", own)) for a, b, own in graph.edges())
    nodes = Spool((_quoted(name), data("node", own)) for name, own in graph.nodes())
    with path.open("w", encoding="utf-8") as file:
        file.write('<?xml version="1.0" encoding="UTF-8"?>\n')
        file.write('<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n')
        for (kind, name), key in keys.items():
            named = f'for="{kind}" attr.name={_quoted(name)} attr.type="string"'
            file.write(f'<key id="d{key}" {named}/>\n')
        file.write(f'<graph edgedefault="directed">{about}\n')
        file.writelines(f"<node id={name}>{own}</node>\n" for name, own in nodes)
        file.writelines(f"<edge source={a} target={b}>{own}</edge>\n" for a, b, own in edges)
        file.write("</graph>\n</graphml>\n")


def _quoted(value: object) -> str:
    """Return a value as quoted XML text."""
    return quoteattr(NOT_XML.sub("\ufffd", str(value)))
