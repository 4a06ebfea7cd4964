"""From a scene's pixels to what a road file holds: new roads, joined to the user's own."""

import math
import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
import shapely
from more_itertools import ilen, map_reduce
from rasterio.crs import CRS

from navgpt_lite.imagery.crs import LONLAT, WGS84, reproject, unwrap
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.roads import geometry
from navgpt_lite.roads.conflation import Junctions
from navgpt_lite.roads.geometry import Points, distances, ends, length, transformed
from navgpt_lite.roads.types import Line, Lines, Road, Roads, lines_of
from navgpt_lite.vectors.layers import Feature, FeatureRoad, RoadFile, VectorLayer, flat_parts
from navgpt_lite.vectors.signature import AREA_MARK, UNSEALED

T = TypeVar("T")

DEGREE_DECIMALS, PIXEL_DECIMALS = 8, 3  # of degrees, about a millimetre
BATCH_FEATURES = 2000
OUR_COLUMNS = ("length_m", "length_px", "confidence", "status")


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
        lines = transformed(lines_of(self.roads), self.scene.to_map)
        sizes = [WGS84.line_length(*line.T) if self.scene.crs else length(line) for line in lines]
        return [round(size, 2) for size in sizes]


class Spool(Generic[T]):
    """Items that wait in a temporary file, to be read several times."""

    def __init__(self, items: Iterable[T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # with no flush, which a full disk would fail
        self.count = ilen(self._file.write(pickle.dumps(item)) for item in items)

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.count))


@dataclass(eq=False)
class Export:
    """The contents of one file. The new roads wait on disk, and the user's files are streamed."""

    parts: Iterable[SceneRoads]
    crs: CRS | None  # None: the pixels of its images
    merged: bool = False  # it has the known roads too: all of `files`, or else those on the scenes
    files: Sequence[RoadFile] = ()
    reviewed: bool = False
    is_ranked: bool = False  # the most confident new road comes first

    def __post_init__(self) -> None:
        files = self.files if self.merged else ()
        self.in_degrees = bool(self.crs and self.crs.is_geographic)
        self.length_name = "length_m" if self.crs else "length_px"
        self.layers = [layer for file in files for layer in file.layers]  # to be copied whole
        self.lost: Counter[str] = Counter()  # what the format cannot hold
        self.counts: Counter[Scene] = Counter()  # of new roads
        self.met: dict[FeatureRoad, dict[float, Points]] = {}  # junctions, by position on the line
        self._status: dict[Any, str] = {road: "known" for file in files for road in file.roads}
        new = chain.from_iterable(map(self._add, self.parts))
        self.new = Spool(sorted(new, key=lambda road: -road.confidence) if self.is_ranked else new)
        # The known roads that are in memory, by their layer and their feature's key.
        self.held: dict[VectorLayer, dict[int, list[FeatureRoad]]] = {x: {} for x in self.layers}
        for road in self._status if self.merged else self.met:
            self.held.setdefault(road.layer, {}).setdefault(road.feature.key, []).append(road)

    @property
    def generator(self) -> str:
        """The seal to be, and the area that was mapped, for `score` to compare within."""
        if self.merged or not self.crs:
            return UNSEALED
        area = shapely.union_all([scene.outline(LONLAT) for scene in self.counts]).simplify(1e-6)
        return UNSEALED + AREA_MARK + shapely.to_wkt(area, 7)

    def rows(self) -> Iterator[tuple[Feature, Mapping[str, Any]]]:
        """Yield the user's features as they came, then the new roads, with any declared types."""
        for layer in self.held:
            types = _renamed(layer.columns)
            for feature in self.features_of(layer):
                shape, values = feature.geometry, self.known_values(layer, feature, feature.values)
                if shape and (pieces := self._cut_at_180(shape)):
                    feature = _with_shape(feature, shapely.MultiLineString(pieces))
                size = {self.length_name: self.length(shape)} if shape else {}
                yield replace(feature, values=size | values), types
        is_multi = any(layer.kind.startswith("Multi") for layer in self.layers)  # as the others are
        for road in self.new:
            for line in self._cut_at_180(shapely.LineString(road.line)) or [road.line]:
                shape = shapely.MultiLineString([line]) if is_multi else shapely.LineString(line)
                values = {self.length_name: self.length(shape), **self.new_values(road)}
                yield Feature(shape, values), {}

    def features_of(self, layer: VectorLayer) -> Iterator[Feature]:
        """Yield the features to merge from a layer, in the file's CRS and with their junctions."""
        if layer in self.layers:  # it is read again, so that memory does not grow with it
            yield from (self._redrawn(layer, one) for one in layer.features())
            self.lost.update(layer.unread())
        elif self.merged:
            yield from (self._redrawn(layer, own[0].feature) for own in self.held[layer].values())

    def new_values(self, road: Road) -> dict[str, Any]:
        rated = {f"{name}_confidence": sure for name, sure in road.attribute_confidence.items()}
        rated = {k: round(float(v), 3) for k, v in {"confidence": road.confidence, **rated}.items()}
        return ({"status": "new"} if self.merged else {}) | _renamed(road.attributes) | rated

    def known_values(self, layer: VectorLayer, feature: Feature, values: Mapping) -> dict[str, Any]:
        is_unseen = {self._status[r] for r in self.held[layer].get(feature.key, ())} == {"unseen"}
        return {"status": "unseen" if is_unseen else "known"} | _renamed(values)

    def joined(self, road: FeatureRoad) -> Line:
        """Return a known road's line with its new junctions among its vertices."""
        line, met = self._convert(road.line, road.crs), self.met.get(road, {})
        gained = sorted(position for position in met if position % 1)
        points = np.reshape([met[position] for position in gained], (-1, 2))
        return np.insert(line, list(map(math.ceil, gained)), points, axis=0)

    def length(self, shape: shapely.Geometry) -> float:
        """Return metres on the ground, or pixels."""
        if self.crs not in (None, LONLAT):
            shape = shapely.transform(shape, partial(reproject, source=self.crs, target=LONLAT))
        return round(WGS84.geometry_length(shape) if self.crs else shape.length, 2)

    def _add(self, part: Any) -> Iterator[Road]:
        """Note a part's known roads and junctions, and yield its new roads in the file's CRS."""
        self._status |= {road.original: "known" for road in part.known or () if self.merged}
        self._status |= {road.original: "unseen" for road in part.unseen}
        self.counts.setdefault(part.scene, 0)
        junctions = part.junctions if self.crs or not part.scene.crs else {}  # none in a CSV
        lines = transformed(lines_of(part.roads), partial(part.scene.to_map, crs=self.crs))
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

    def _redrawn(self, layer: VectorLayer, feature: Feature) -> Feature:
        if not (shape := feature.geometry):
            return feature
        roads = self.held[layer].get(feature.key, ())
        changed = [r for r in roads if r in self.met or not np.array_equal(r.line, r.whole[r.span])]
        is_beyond_180 = self.in_degrees and shape.bounds[2] > 180
        self.lost["feature(s)' measures (M values)"] += shape.has_m
        if not (changed or is_beyond_180 or shape.has_m or (self.crs and layer.crs != self.crs)):
            return feature
        convert = partial(self._convert, crs=layer.crs)
        parts, _ = flat_parts([shapely.transform(shape, convert, include_z=None)])
        for part, own in map_reduce(changed, lambda road: road.part).items():
            points = list(convert(own[0].whole))
            for road in sorted(own, key=lambda road: -road.span.start):
                points[road.span] = self.joined(road)
            parts[part] = _along(parts[part], np.array(points))
        return _with_shape(feature, type(shape)([*parts]) if hasattr(shape, "geoms") else parts[0])

    def _convert(self, points: Points, crs: CRS | None) -> Points:
        """Convert from `crs`. Heights keep every bit, and so do points that need no change."""
        flat = points[:, :2]
        if self.crs and crs != self.crs:
            flat = self._rounded(reproject(flat, crs, self.crs))
            if not np.isfinite(flat).all():
                raise RuntimeError("some features lie beyond the reach of the first file's CRS")
        if self.in_degrees:
            flat = np.where(abs(flat) > 180, self._rounded(unwrap(flat, LONLAT, 0)), flat)
        return np.hstack([flat, points[:, 2:]])

    def _rounded(self, points: Points) -> Points:
        return points.round(DEGREE_DECIMALS if self.in_degrees else PIXEL_DECIMALS)

    def _cut_at_180(self, shape: shapely.Geometry) -> Lines:
        """Return the pieces of lines on either side of 180°, or none if they do not cross it."""
        is_wide = self.in_degrees and shape.bounds[2] - shape.bounds[0] > 180
        lines = geometry.from_shapely(shape) if is_wide and "LineString" in shape.geom_type else []
        if all(abs(np.diff(line[:, 0])).max() <= 180 for line in lines):
            return []
        sides = [unwrap(line, LONLAT, side) for line in lines for side in (180, -180)]
        pieces = [piece for line in sides for piece in geometry.clip([line], (-180, -90, 180, 90))]
        return [np.where(abs(line[:, :1]) == 180, self._rounded(line), line) for line in pieces]


def _with_shape(feature: Feature, shape: shapely.Geometry) -> Feature:
    members = {k: v for k, v in feature.members.items() if k not in ("geometry", "bbox")}
    return replace(feature, geometry=shape, members=members)


def _along(shape: shapely.Geometry, line: Line) -> shapely.Geometry:
    """Return a line or a loop on other vertices. New ones get their heights from the old."""
    if shape.has_z:
        old = shapely.get_coordinates(getattr(shape, "exterior", shape), include_z=True)
        kept = {(x, y): z for x, y, z in old.tolist()}
        between = np.interp(distances(line), distances(old[:, :2]), old[:, 2])
        line = np.column_stack([line, list(map(kept.get, map(tuple, line), between))])
    is_loop = isinstance(shape, shapely.Polygon)
    return shapely.Polygon(line, shape.interiors) if is_loop else shapely.LineString(line)


def _renamed(columns: Mapping[str, T]) -> dict[str, T]:
    """Give an underscore to each column of the user's that has the name of one of ours."""
    return {k + "_" * (k.lower().rstrip("_") in OUR_COLUMNS): v for k, v in columns.items()}
