"""A file's features as they are stored, and the noded roads that they make."""

import json
import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyogrio
import shapely
from more_itertools import map_reduce
from numpy.typing import NDArray
from rasterio.crs import CRS
from scipy.spatial import KDTree

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, on_earth, reproject
from navgpt_lite.roads import geometry
from navgpt_lite.roads.conflation import SURFACE, level_of
from navgpt_lite.roads.geometry import Box, Indices, Points
from navgpt_lite.roads.topology import insert_vertices
from navgpt_lite.roads.types import Line, Lines, Road, Roads, Value, lines_of
from navgpt_lite.terminal import log
from navgpt_lite.vectors.schemas import Kind, Stretch, describe
from navgpt_lite.vectors.signature import AREA_MARK

BROKEN, POINT, LINE, POLYGON = -1, 0, 1, 2  # shapely's dimensions
SKIPPED = {
    BROKEN: "with a null or broken geometry",
    POINT: "that are points",
    LINE: "of no length",
    POLYGON: "that are polygons",
}
SAME_VERTEX_SHARE = 0.002  # of a line: a stretch that ends this near a vertex ends there
# An end this near a road is on it. Both are about 20 cm, above the rounding of six decimals.
TOLERANCE_DEGREES, TOLERANCE_UNITS = 2e-6, 0.2
MAX_STEP_DEGREES = 0.1  # 11 km: far above a road's usual step in degrees, far below a pixel
LOOSE_RATIO = 4  # loose crossings for each joined one, beyond which they are not overpasses
MANY_CROSSINGS = 5  # fewer may all be one interchange
PARALLEL_SINE = 0.02

NumberedLine = tuple[int, int, Line]  # after the numbers of its feature and of its part


@dataclass(frozen=True, eq=False)
class Feature:
    geometry: shapely.Geometry | None
    values: Mapping[str, Any]
    key: int = 0  # tells it from the others of its layer, each time that is read
    members: Mapping[str, Any] = field(default_factory=dict)  # GeoJSON's others, such as `id`

    def plain_values(self) -> dict[str, Value]:
        """Return its values as numbers and text, without those that are null, NaN or blank."""
        stated = {k: v for k, v in self.values.items() if v is not None and v == v}
        plain = {k: v if isinstance(v, int | float) else as_text(v) for k, v in stated.items()}
        return {name: value for name, value in plain.items() if str(value).strip()}


def as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, default=as_text, ensure_ascii=False)
    if isinstance(value, bytes):
        return value.hex()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


@dataclass(eq=False)
class VectorLayer:
    """A layer of a file. A format that is read as a stream overrides `features`."""

    path: Path
    name: str = ""
    kind: str = "Unknown"  # of its geometries, as GDAL names them
    crs: CRS | None = None
    held: Sequence[Feature] = ()
    columns: Mapping[str, pa.DataType | None] = field(default_factory=dict)  # and declared types
    losses: dict[str, int] = field(default_factory=dict)  # what `features` leave out of its file
    area: shapely.Geometry | None = None  # that it was extracted for, if it says
    id_column: str | None = None  # a database's primary key
    generator: str = ""  # what wrote it, if it says
    where: str | None = None  # a filter in GDAL's SQL
    is_noded: bool = False  # its format states where roads meet
    plain_geojson: bool = False  # it names no CRS, and so is WGS 84 by default
    text_fault: str | None = None  # what is wrong with its encoding

    def open(self) -> None:
        """Finish opening a layer that was chosen."""
        self.columns = self.columns or {name: None for one in self.held for name in one.values}

    def features(self, near: Box | None = None) -> Iterable[Feature]:
        """Return at least the features in a box of longitude and latitude, or else all."""
        return self.held

    def unread(self) -> dict[str, int]:
        """Count what its file holds besides `features`."""
        return self.losses

    def settle_crs(self, lines: Lines, assumed: CRS | None) -> None:
        """Take the `assumed` CRS if it has none, or is GeoJSON whose numbers cannot be degrees."""
        limit = 360 if self.plain_geojson and steps_like_degrees(lines) else 180
        is_flat = self.plain_geojson and any((abs(line) > limit).any() for line in lines)
        self.crs = (None if is_flat else on_earth(self.crs)) or assumed

    def failing(self, features: Iterable[Feature]) -> set[int]:
        """Return the keys of the features that fail the filter."""
        if not self.where:
            return set()
        named = [name for name in self.columns if name.lower() in self.where.lower()]
        values = ((one.key, one.plain_values()) for one in features)
        rows = {key: {name: own.get(name) for name in named} for key, own in values}
        try:
            return rows.keys() - self._passing(rows) if rows else set()
        except (ValueError, OSError, pyogrio.errors.DataLayerError):
            raise UserError(
                f"{self.path} cannot be filtered by {self.where!r}. Write SQL such as "
                f"\"highway = 'primary'\" on its fields: {', '.join(self.columns) or 'none'}."
            ) from None

    def _passing(self, rows: Mapping[int, dict[str, Any]]) -> Collection[int]:
        """GDAL applies the filter, to a copy of the values as GeoJSON."""
        items = [{"type": "Feature", "properties": own | {"_key": k}} for k, own in rows.items()]
        table = json.dumps({"type": "FeatureCollection", "features": items}).encode()
        return pyogrio.raw.read(table, where=self.where, DATE_AS_STRING=True)[3][-1].tolist()


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureRoad(Road):
    """A line of a feature, or a stretch of one. It may be a path or a stream: see `kind`."""

    layer: VectorLayer
    feature: Feature
    part: int  # which of its feature's parts it is on
    whole: Line  # that part as it was read, with a vertex at each end of a stretch
    span: slice  # of `whole`
    kind: Kind
    schema: str | None
    crs: CRS | None = None  # of the map that it is in, which may not be its layer's
    original: Any = None  # if it is placed on a scene: the road that it is, vertex for vertex


@dataclass(frozen=True)
class RoadFile:
    """Roads that meet share a vertex. Those that straddle 180° have longitudes from 0 to 360."""

    path: Path  # the first, if it was read from several
    roads: Roads
    crs: CRS | None  # None: it declares none, or is GeoJSON whose numbers cannot be degrees
    coverage: shapely.Geometry  # the area that its author mapped, as far as the file shows
    maybe_pixels: bool  # plain GeoJSON reads as longitude and latitude whatever it holds
    overpasses: bool = False  # whether its crossings tell overpasses from junctions
    layers: Sequence[VectorLayer] = ()
    other_ways: Sequence[Road] = ()  # of a known map: paths, railways and runways

    @property
    def lines(self) -> Lines:
        return lines_of(self.roads)

    @property
    def mapped_area(self) -> shapely.Geometry | None:
        """Where the imagery lay, in longitude and latitude, if these are roads that we drew."""
        text = self.layers[0].generator.partition(AREA_MARK)[2] if self.layers else ""
        return shapely.from_wkt(text, on_invalid="ignore")

    def known_crs(self, assumed: CRS | None) -> CRS:
        if not (self.crs or assumed):
            raise no_crs(self.path)
        return self.crs or assumed

    def in_lonlat(self, assumed: CRS | None = None) -> Roads:
        """Return the roads in longitude and latitude, vertex for vertex."""
        convert = partial(reproject, source=self.known_crs(assumed), target=LONLAT)
        return list(map(Road.along, self.roads, geometry.transformed(self.lines, convert)))


def no_crs(path: Path) -> UserError:
    return UserError(
        f"{path} has no CRS: it declares none, or its numbers are not longitude and latitude. "
        "Name it, as in `--crs EPSG:32633`."
    )


def flat_parts(shapes: Sequence[shapely.Geometry | None]) -> tuple[NDArray, Indices]:
    """Return the single geometries in `shapes`, and the index of the shape of each."""
    parts, rows = np.array(shapes, object), np.arange(len(shapes))
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts, owners = shapely.get_parts(parts, return_index=True)
        rows = rows[owners]
    return parts, rows


def to_lines(path: Path, features: Sequence[Feature], quiet: bool = False) -> list[NumberedLine]:
    """Return the lines and loops of `features`, and report what is neither."""
    parts, rows = flat_parts([feature.geometry for feature in features])
    if not np.isfinite(shapely.get_coordinates(parts)).all():
        raise UserError(f"{path} holds coordinates that are not numbers. Remove those features.")
    kinds = np.where(shapely.is_empty(parts), np.nan, shapely.get_dimensions(parts))
    is_loop = _loops(parts, kinds, [features[row] for row in rows])
    parts[is_loop] = shapely.get_exterior_ring(parts[is_loop])
    is_line = ((kinds == LINE) | is_loop) & (shapely.length(parts) > 0)
    if not quiet:
        broken = [BROKEN for feature in features if feature.geometry is None]
        _report_skipped(path, [*broken, *kinds[~is_line & (kinds != BROKEN)]], LINE in kinds)
    numbers = (np.arange(len(rows)) - np.searchsorted(rows, rows))[is_line].tolist()
    lines = geometry.from_shapely(parts[is_line])
    return list(zip(rows[is_line].tolist(), numbers, lines, strict=True))


def _report_skipped(path: Path, kinds: list[int], has_lines: bool) -> None:
    if not has_lines and (POINT in kinds or POLYGON in kinds):
        raise UserError(
            f"{path} holds {'polygons' if POLYGON in kinds else 'points'}, not lines. Give road "
            "centerlines, or rasterize road polygons and give them as --masks."
        )
    if not has_lines and BROKEN in kinds:
        raise UserError(
            f"none of the {len(kinds):,} features of {path} has a geometry that can be read. It is "
            "damaged, a plain table, or OpenStreetMap's ways with no nodes. Export it again."
        )
    for kind, reason in SKIPPED.items():
        if kind in kinds:
            log.warning(f"Skipped {kinds.count(kind):,} feature(s) of {path} {reason}.")


def _loops(parts: NDArray, kinds: NDArray, features: list[Feature]) -> NDArray[np.bool_]:
    """Tell closed roads stored as polygons from buildings, squares and a study area."""
    is_loop = np.zeros(len(parts), bool)
    if POLYGON not in kinds:
        return is_loop
    lines = shapely.STRtree(parts[kinds == LINE])
    filled = {name for one in compress(features, kinds == LINE) for name in one.plain_values()}
    for index in np.flatnonzero((kinds == POLYGON) & shapely.is_valid(parts)):
        near = lines.geometries[lines.query(parts[index], "intersects")]
        is_met = len(near) > 0 and shapely.touches(near, parts[index]).all()  # and none enters it
        values = features[index].plain_values()
        is_like_road = "highway" in values or set(values) <= filled
        is_loop[index] = is_met and is_like_road and values.get("area") != "yes"
    return is_loop


def to_roads(
    layer: VectorLayer, features: Sequence[Feature], failing: Container[int], quiet: bool = False
) -> Iterator[FeatureRoad]:
    """Yield the lines of `features`, each as its schema describes it."""
    for row, part, line in to_lines(layer.path, features, quiet):
        stretches = [Stretch(1, None, "failing", {})]
        if features[row].key not in failing:
            stretches = list(describe(features[row].plain_values(), "highway" in layer.columns))
        line, stops = _cut(line, stretches) if len(stretches) > 1 else (line, [len(line) - 1])
        of = partial(FeatureRoad, layer=layer, feature=features[row], part=part, whole=line)
        for start, stop, one in zip([0, *stops], stops, stretches, strict=False):
            if stop > start:
                span = slice(start, stop + 1)
                yield of(line[span], 1, one.attributes, span=span, kind=one.kind, schema=one.schema)


def _cut(line: Line, stretches: list[Stretch]) -> tuple[Line, list[int]]:
    """Give a line a vertex where each stretch stops. Return it, and the numbers of those."""
    scale = math.cos(math.radians(line[0, 1])) if abs(line[0, 1]) <= 90 else 1  # of longitude
    along = geometry.distances(line * (scale, 1))
    shares, stops = along / along[-1], np.array([one.stop for one in stretches])
    new = stops[abs(stops[:, None] - shares).min(axis=1) > SAME_VERTEX_SHARE]
    points = np.column_stack([np.interp(new, shares, axis) for axis in line.T])
    line = np.insert(line, np.searchsorted(shares, new), points, axis=0)
    nearest = abs(stops[:-1, None] - np.sort([*shares, *new])).argmin(axis=1)
    return line, [*nearest.tolist(), len(line) - 1]


def steps_like_degrees(lines: Lines) -> bool:
    steps = geometry.sizes(geometry.to_segments(lines)[0])
    return bool(len(steps) and np.quantile(steps, 0.5, method="lower") <= MAX_STEP_DEGREES)


def node_files(roads: Iterable[FeatureRoad], in_degrees: bool) -> tuple[list[Any], bool]:
    """Node each file whose format does not state its junctions, and then the files together."""
    files = list(map_reduce(roads, lambda road: road.layer.path).values())
    roads, lines, overpasses = list(chain(*files)), Lines(), False
    for own in files:
        found = lines_of(own), True
        if not own[0].layer.is_noded:
            found = node(lines_of(own), in_degrees, list(map(level_of, own)))
        lines, overpasses = lines + found[0], overpasses or found[1]
    if len(files) > 1:
        numbers = [number for number, own in enumerate(files) for _ in own]
        lines, _ = node(lines, in_degrees, list(map(level_of, roads)), numbers)
    return list(map(Road.along, roads, lines)), overpasses


def node(
    lines: Lines, in_degrees: bool, levels: Sequence[str] = (), files: Sequence[int] = ()
) -> tuple[Lines, bool]:
    """Return `lines`, each with its junctions as vertices, and whether overpasses remain.

    An end that lies on a road joins it. Crossings are joined if hardly any shares a vertex or,
    given each line's file, if they are between two files. Nothing joins across `levels`.
    """
    if not lines:
        return [], False
    tolerance = TOLERANCE_DEGREES if in_degrees else TOLERANCE_UNITS
    level = np.array(levels or ["ground"] * len(lines))
    deck = np.where(np.isin(level, SURFACE), "ground", level)  # a motorway lies on the ground too
    max_overpasses = _max_overpasses(lines)
    lines, loose_ends = _ends_onto_vertices(lines, deck, tolerance)

    def insert(chosen: NDArray[np.bool_], points: Points, tolerance: float) -> None:
        changed, _ = insert_vertices(list(compress(lines, chosen)), points, tolerance)
        for number, line in zip(np.flatnonzero(chosen), changed, strict=True):
            lines[number] = line

    for name in np.unique(deck):  # a bridge that just ends on a road comes down to it
        tips = [line[[0, -1]] for line in compress(lines, deck == name)]
        insert(deck == name, np.vstack(tips + [loose_ends] * (name == "ground")), tolerance)
    pairs, points = _loose_crossings(lines, tolerance / 1e4)
    joins = (level[pairs] == "ground").all(axis=0)
    if files:
        joins &= np.not_equal(*np.array(files)[pairs])
    else:
        joins &= len(np.unique(points[joins], axis=0)) > max_overpasses
    insert(level == "ground", points[joins], tolerance / 1e3)
    return lines, not joins.all()


def _max_overpasses(lines: Lines) -> int:
    """Return how many loose crossings these lines may have, and still count as noded."""
    nodes, degree = np.unique(_keys(geometry.to_segments(lines)[0]), return_counts=True)
    tips, meeting = np.unique([_keys(line[[0, -1]]) for line in lines], return_counts=True)
    deliberate = np.union1d(nodes[degree > 3], tips[meeting > 2])  # a crossroads, or three ends
    return max(LOOSE_RATIO * len(deliberate), MANY_CROSSINGS - 1 if (degree > 2).any() else 1)


def _loose_crossings(lines: Lines, grid: float) -> tuple[Indices, Points]:
    """Return the (2, n) pairs of lines that cross without a shared vertex, and where on `grid`."""
    segments, owners = geometry.to_segments(lines)
    pairs, points = geometry.crossings(segments)
    one, other = _keys(segments[:, 1] - segments[:, 0])[pairs]
    across = abs(np.sin(np.angle(one / other))) > PARALLEL_SINE  # and not a road listed twice
    return owners[pairs[:, across]], (points[across] / grid).round() * grid


def _ends_onto_vertices(lines: Lines, decks: NDArray, tolerance: float) -> tuple[Lines, Points]:
    """Move an end that just misses another line's vertex onto it. Return the loose ends too."""
    vertices = np.concatenate(lines)
    stops = np.cumsum([len(line) for line in lines])
    owners = np.searchsorted(stops, np.arange(len(vertices)), "right")
    is_end = np.isin(np.arange(len(vertices)), [0, *stops, *(stops - 1)])
    _, place, sharing = np.unique(_keys(vertices), return_inverse=True, return_counts=True)
    loose = np.flatnonzero(is_end & (sharing[place] == 1)).tolist()
    movable, nearby = set(loose), KDTree(vertices).query_ball_point(vertices[loose], tolerance)
    for end, near in zip(loose, nearby, strict=True):
        movable.remove(end)  # of two loose ends, the later moves to the earlier
        near = [n for n in near if is_end[n] or decks[owners[n]] in ("ground", decks[owners[end]])]
        if settled := [n for n in near if owners[n] != owners[end] and n not in movable]:
            vertices[end] = vertices[min(settled)]
    pairs = zip(lines, np.split(vertices, stops[:-1]), strict=True)
    return [new if (new != new[0]).any() else old for old, new in pairs], vertices[loose]


def _keys(points: Points) -> NDArray[np.complex128]:
    return points[..., 0] + 1j * points[..., 1]
