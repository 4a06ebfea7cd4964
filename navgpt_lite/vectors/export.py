"""From a scene's pixels to what a road file holds: new roads, joined to the user's own."""

import math
import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import shapely
from more_itertools import chunked, ilen, map_reduce
from rasterio.crs import CRS

from navgpt_lite.imagery.crs import LONLAT, WGS84, ground_length_m, reproject, unwrap
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.roads.conflation import Junctions, level_of
from navgpt_lite.roads.geometry import (
    Points,
    distances,
    ends,
    from_shapely,
    length,
    transformed,
    vertices,
)
from navgpt_lite.roads.types import Line, Lines, Road, Roads, lines_of
from navgpt_lite.vectors.layers import (
    Feature,
    FeatureRoad,
    RoadFile,
    VectorLayer,
    flat_parts,
    node,
    to_roads,
)
from navgpt_lite.vectors.signature import AREA_MARK, UNSEALED

T = TypeVar("T")

DEGREE_DECIMALS, PIXEL_DECIMALS = 8, 3  # of degrees, about a millimetre
BATCH_FEATURES = 2000
OUR_COLUMNS = ("length_m", "length_px", "confidence", "status")
NOT_ROADS = "feature(s) that are not roads"
AS_TEXT = "value(s) in their own type, so they are text"
UNREAD = "other way(s), relation(s) and tagged node(s) of OpenStreetMap, which .osm would keep"


@dataclass(frozen=True, eq=False)
class SceneRoads:
    """Some or all of the new roads of a scene, in its pixels, and the known roads on it."""

    scene: Scene
    roads: Roads
    known: Roads | None = None  # as `KnownMap` placed them
    junctions: Junctions = field(default_factory=dict)
    unseen: Collection[Road] = ()  # the known roads that the model did not detect

    @property
    def lengths(self) -> list[float]:
        """In metres if the scene is georeferenced, and otherwise in its file's pixels."""
        lines = transformed(lines_of(self.roads), partial(from_scene, self.scene))
        return [round((ground_length_m if self.scene.crs else length)(line), 2) for line in lines]


class Spool(Generic[T]):
    """Items that wait in a temporary file, to be read several times."""

    def __init__(self, items: Iterable[T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # with no flush, which a full disk would fail
        self._count = ilen(self._file.write(pickle.dumps(item)) for item in items)
        self._file.flush()

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


class Export:
    """The contents of one file, in its `crs` or else in its images' pixels.

    If `merged`, it has the known roads too: all that is in `files`, or else those on the scenes.
    """

    def __init__(
        self,
        parts: Iterable[SceneRoads],
        crs: CRS | None,
        merged: bool = False,
        files: Sequence[RoadFile] = (),
        reviewed: bool = False,
        is_ranked: bool = False,
    ) -> None:
        self.crs, self.merged, self.reviewed = crs, merged, reviewed
        self.length_name = "length_m" if crs else "length_px"
        self.layers = [layer for file in files if merged for layer in file.layers]
        self.lost: Counter[str] = Counter()  # what the format cannot hold
        self.counts: Counter[Scene] = Counter()  # of new roads
        # The known roads that are held in memory, each with its `status`.
        self.known: dict[Any, str] = {r: "known" for file in files if merged for r in file.roads}
        self.met: dict[FeatureRoad, dict[float, Points]] = {}  # junctions, by position on the line
        self._in_degrees = bool(crs and crs.is_geographic)
        roads = chain.from_iterable(map(self._add, parts))
        self.new = Spool(sorted(roads, key=lambda road: -road.confidence) if is_ranked else roads)

    @property
    def generator(self) -> str:
        """The seal to be, and the area that was mapped, for `score` to compare within."""
        if self.merged or not self.crs:
            return UNSEALED
        area = shapely.union_all([scene.outline(LONLAT) for scene in self.counts]).simplify(1e-6)
        return UNSEALED + AREA_MARK + shapely.to_wkt(area, 7)

    def joined(self, road: FeatureRoad) -> Line:
        """Return a known road's line with its new junctions among its vertices."""
        line, met = self._convert(road.line, road.crs), self.met.get(road, {})
        gained = sorted(position for position in met if position % 1)
        points = np.reshape([met[position] for position in gained], (-1, 2))
        return np.insert(line, list(map(math.ceil, gained)), points, axis=0)

    def new_values(self, road: Road) -> dict[str, Any]:
        rated = {f"{name}_confidence": sure for name, sure in road.attribute_confidence.items()}
        rated = {k: round(float(v), 3) for k, v in {"confidence": road.confidence, **rated}.items()}
        return ({"status": "new"} if self.merged else {}) | _renamed(road.attributes) | rated

    def known_values(self, values: Mapping[str, Any], roads: Sequence[Road]) -> dict[str, Any]:
        is_unseen = {self.known.get(road) for road in roads} == {"unseen"}
        return {"status": "unseen" if is_unseen else "known"} | _renamed(values)

    def rows(self) -> Iterator[tuple[Feature, Mapping[str, pa.DataType]]]:
        """Yield the user's features as they came, then the new roads, with any declared types."""
        for layer, features in self._sources():
            types = _renamed(layer.types)
            for feature, roads in features:
                shape, members = self._redrawn(layer, feature, roads), dict(feature.members)
                if shape is not feature.geometry:
                    members = {k: v for k, v in members.items() if k not in ("geometry", "bbox")}
                length = {self.length_name: self.length(shape)} if shape else {}
                values = length | self.known_values(feature.values, roads)
                yield Feature(shape, values, members=members), types
        is_multi = any(layer.kind.startswith("Multi") for layer in self.layers)  # as the others are
        for road in self.new:
            for line in self._cut(road.line):
                shape = shapely.MultiLineString([line]) if is_multi else shapely.LineString(line)
                values = {self.length_name: self.length(shape), **self.new_values(road)}
                yield Feature(shape, values), {}

    def known_roads(self) -> Iterator[tuple[FeatureRoad, Line]]:
        """Yield the known roads of a graph, each with its line."""
        held = ((road, self.joined(road)) for road in self.known)
        if all(layer.is_noded for layer in self.layers):
            return chain(held, self._far_roads())
        if not (far := list(self._far_roads())):
            return held
        roads, lines = zip(*held, *far, strict=True)
        lines = node(list(lines), self.crs is not None, list(map(level_of, roads)))[0]
        return zip(roads, lines, strict=True)

    def length(self, shape: shapely.Geometry) -> float:
        """Return metres on the ground, or pixels."""
        if self.crs not in (None, LONLAT):
            shape = shapely.transform(shape, partial(reproject, source=self.crs, target=LONLAT))
        return round(WGS84.geometry_length(shape) if self.crs else shape.length, 2)

    def _sources(self) -> Iterator[tuple[VectorLayer, Iterable[tuple[Feature, list[FeatureRoad]]]]]:
        """Yield each layer with its features, and the roads of each that are held."""
        held = map_reduce(self.known, lambda road: (road.layer, road.feature.key))
        for layer in self.layers:  # read again as a stream, so that memory does not grow with it
            yield layer, ((one, held.get((layer, one.key), [])) for one in layer.features())
            self.lost[f"other layer(s) of {layer.path.name}"] += layer.other_layers
            self.lost[UNREAD] += layer.count_others()
        for layer, own in map_reduce(held.values(), lambda roads: roads[0].layer).items():
            if layer not in self.layers:
                yield layer, [(roads[0].feature, roads) for roads in own]

    def _far_roads(self) -> Iterator[tuple[FeatureRoad, Line]]:
        for layer, features in self._sources():
            passing = layer.passing(layer.features()) if layer.where else None
            for some in chunked((one for one, roads in features if not roads), BATCH_FEATURES):
                chosen = [one for one in some if passing is None or one.key in passing]
                roads = [road for road in to_roads(layer, chosen, True) if road.kind == "road"]
                self.lost[NOT_ROADS] += len(some) - len({road.feature for road in roads})
                yield from ((road, self._convert(road.line, layer.crs)) for road in roads)

    def _redrawn(
        self, layer: VectorLayer, feature: Feature, roads: list[FeatureRoad]
    ) -> shapely.Geometry | None:
        """Return a feature's geometry in the file's CRS, with the junctions that it has gained."""
        changed = [r for r in roads if r in self.met or not np.array_equal(r.line, r.whole[r.span])]
        shape, is_moved = feature.geometry, self.crs and layer.crs != self.crs
        if shape and shape.has_m:
            self.lost["feature(s)' measures (M values)"] += 1
            shape = shapely.transform(shape, np.copy, include_z=None)
        if not (shape and (changed or is_moved)):
            return shape
        convert = partial(self._convert, crs=layer.crs)
        parts, _ = flat_parts([shapely.transform(shape, convert, include_z=None)])
        for part, own in map_reduce(changed, lambda road: road.part).items():
            points = list(convert(own[0].whole))
            for road in sorted(own, key=lambda road: -road.span.start):
                points[road.span] = self.joined(road)
            parts[part] = _along(parts[part], np.array(points))
        if self.crs == LONLAT and np.ptp(shapely.get_coordinates(parts)[:, 0]) > 180:
            cut = [piece for line in from_shapely(parts) for piece in self._cut(line)]
            return shapely.MultiLineString(cut)
        return type(shape)(list(parts)) if hasattr(shape, "geoms") else parts[0]

    def _add(self, part: Any) -> Iterator[Road]:
        if self.merged:
            self.known |= {road.original: "known" for road in part.known or ()}
            self.known |= {road.original: "unseen" for road in part.unseen}
        self.counts.setdefault(part.scene, 0)
        junctions = part.junctions if self.crs or not part.scene.crs else {}  # none in a CSV
        lines = transformed(lines_of(part.roads), partial(from_scene, part.scene, crs=self.crs))
        for road, line in zip(part.roads, map(self._rounded, lines), strict=True):
            for side, end in zip((0, -1), ends(road.line), strict=True):
                if end in junctions:
                    line[side] = self._meet([(on.original, at) for on, at in junctions[end]])
            if (line != line[0]).any():
                self.counts[part.scene] += 1
                yield Road(line, road.confidence, road.attributes, road.attribute_confidence)

    def _meet(self, junctions: list[tuple[FeatureRoad, float]]) -> Points:
        """Note a junction on each of its known roads. Return its place, exactly on their lines."""
        road, position = min(junctions, key=lambda one: one[1] % 1)  # a vertex, if any is
        place = [np.interp(position, np.arange(len(road.line)), axis) for axis in road.line.T]
        point = self._convert(np.array([place]), road.crs)
        point = (self._rounded(point) if position % 1 else point)[0]
        for road, position in junctions:
            self.met.setdefault(road, {})[position] = point
        return point

    def _convert(self, points: Points, crs: CRS | None) -> Points:
        """Convert from `crs`, leaving any heights as they are."""
        flat = points[:, :2]
        if self.crs and crs != self.crs:
            flat = self._rounded(reproject(flat, crs, self.crs))
        return np.hstack([_wrapped(flat) if self._in_degrees else flat, points[:, 2:]])

    def _rounded(self, points: Points) -> Points:
        return points.round(DEGREE_DECIMALS if self._in_degrees else PIXEL_DECIMALS)

    def _cut(self, line: Line) -> Lines:
        return _cut(line) if self._in_degrees else [line]


def _along(shape: shapely.Geometry, line: Line) -> shapely.Geometry:
    """Return a line or a loop on other vertices. New ones get their heights from the old."""
    old = shapely.get_coordinates(getattr(shape, "exterior", shape), include_z=shape.has_z)
    if shape.has_z:
        known = {(x, y): z for x, y, z in old.tolist()}
        heights = zip(
            vertices(line),
            np.interp(distances(line), distances(old[:, :2]), old[:, 2]),
            strict=True,
        )
        line = np.column_stack([line, [known.get(point, z) for point, z in heights]])
    is_loop = isinstance(shape, shapely.Polygon)
    return shapely.Polygon(line, shape.interiors) if is_loop else shapely.LineString(line)


def _renamed(columns: Mapping[str, T]) -> dict[str, T]:
    """Give an underscore to each column of the user's that has the name of one of ours."""
    return {k + "_" * (k.lower().rstrip("_") in OUR_COLUMNS): v for k, v in columns.items()}


def from_scene(scene: Scene, points: Points, crs: CRS | None = LONLAT) -> Points:
    """Convert to `crs` or, if that or the scene's is None, to the pixels of the image's file."""
    if not (crs and scene.crs):
        return scene.to_source([points])[0]
    return _wrapped(scene.to_map(points, crs)) if crs.is_geographic else scene.to_map(points, crs)


def _wrapped(points: Points) -> Points:
    """Return points with longitudes from -180 to 180. Those that are so keep every bit."""
    return np.where(abs(points) > 180, unwrap(points, LONLAT, 0).round(DEGREE_DECIMALS), points)


def _cut(line: Line) -> Lines:
    """Return the parts of a wrapped line on either side of 180°."""
    if np.ptp(line[:, 0]) <= 180:
        return [line]
    parts = [[line[0].tolist()]]
    for (x0, y0), (x1, y1) in pairwise(line.tolist()):
        if abs(x1 - x0) > 180:
            edge = math.copysign(180, x0)
            share = (edge - x0) / (x1 + 2 * edge - x0 or 1)
            y = round(y0 + share * (y1 - y0), DEGREE_DECIMALS)
            parts[-1] += [[edge, y]] if x0 != edge else []
            parts.append([[-edge, y]] if x1 != -edge else [])
        parts[-1].append([x1, y1])
    return [np.array(part) for part in parts if len(part) > 1]
