"""The tables of formats, and reading and writing any of them. A file's suffix picks its format."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import rasterio
import shapely
from affine import Affine
from more_itertools import always_iterable, map_reduce, spy
from PIL import Image
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, WGS84, parse_crs, reproject, reproject_shape, unwrap
from navgpt_lite.imagery.pairing import Paths, find_files, listed
from navgpt_lite.imagery.raster import check_name
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.roads.conflation import is_tunnel
from navgpt_lite.roads.geometry import Box, to_shapely, transformed
from navgpt_lite.roads.types import Road, lines_of
from navgpt_lite.terminal import log
from navgpt_lite.vectors import graphml, layers, osm, tables
from navgpt_lite.vectors.export import Export, SceneRoads
from navgpt_lite.vectors.layers import FeatureRoad, RoadFile, VectorLayer
from navgpt_lite.vectors.placement import coverage_of
from navgpt_lite.vectors.signature import AREA_MARK, UNSEALED, check_replaceable, signed_output

Area = str | Path | Sequence[float]
Layers = str | Sequence[str] | None


@dataclass(frozen=True)
class Format:
    write: Callable[[Path, Export], None] | None = None
    picture: Mapping[str, Any] | None = None  # rasterio's options, if it holds only an overlay
    many_images: bool = False  # one file holds many images' roads, each in that image's pixels
    needs_crs: bool = False
    any_crs: bool = False  # a merged map stays in its own; otherwise it is WGS 84
    sidecars: tuple[str, ...] = ()  # see `signed_output`. {} stands for the file's own suffix
    derived: tuple[str, ...] = ("{}.aux.xml",)

    @property
    def is_picture(self) -> bool:
        return self.picture is not None

    @property
    def can_merge(self) -> bool:
        """Whether it can tell known roads from new ones."""
        return not (self.is_picture or self.many_images)


SHP_PARTS, SHP_INDEXES = (".shx", ".dbf", ".prj", ".cpg", ".shp.xml"), (".qix", ".sbn", ".sbx")
COG = {"driver": "COG", "compress": "JPEG", "quality": 90}
FORMATS = {
    **dict.fromkeys((".geojson", ".json"), Format(tables.write_geojson)),
    ".gpkg": Format(tables.write_gdal, any_crs=True, sidecars=("{}-wal",)),
    ".shp": Format(tables.write_gdal, any_crs=True, sidecars=SHP_PARTS, derived=SHP_INDEXES),
    ".fgb": Format(tables.write_gdal, any_crs=True),
    ".parquet": Format(tables.write_geoparquet, any_crs=True),
    ".graphml": Format(graphml.write_graphml),
    ".osm": Format(osm.write_osm, needs_crs=True),
    ".csv": Format(tables.write_pixel_csv, many_images=True, sidecars=(".csvt",)),
    ".png": Format(picture={"driver": "PNG", "zlevel": 1}),
    **dict.fromkeys((".jpg", ".jpeg"), Format(picture={"driver": "JPEG", "quality": 90})),
    **dict.fromkeys((".tif", ".tiff"), Format(picture=COG)),
}
READERS: dict[str, Callable[[Path], list[VectorLayer]]] = {  # GDAL reads any other
    **dict.fromkeys((".geojson", ".json", ".geojsonl"), tables.open_json),
    **dict.fromkeys((".parquet", ".geoparquet"), lambda path: [tables.ParquetLayer(path)]),
    **dict.fromkeys((".osm", ".pbf", ".o5m", ".bz2", ".gz"), lambda path: [osm.OsmLayer(path)]),
    ".graphml": graphml.open_graph,
}
# What a folder is searched for. An archive counts only if its name says that it is OpenStreetMap.
ROAD_SUFFIXES = tuple(f".osm{one}" if one in (".bz2", ".gz") else one for one in READERS)
ROAD_SUFFIXES += (".gpkg", ".shp", ".fgb", ".csv", ".zip", ".gdb", ".kml")
# In a folder, such a file is as often something else.
ONLY_IF_NAMED = (".kmz", ".gml", ".gpx", ".tab", ".mif", ".dxf", ".sqlite", ".topojson")
ROADS, WAYS = "road(s)", "path(s) or railway(s) (not routed on)"
USES = {"road": ROADS, "way": WAYS, "other": "other line(s)", "failing": "that fail --where"}
SAMPLE_FEATURES = 10_000  # read from a file that lies elsewhere, to say where
AREAS = "An area is a polygon file, or WEST,SOUTH,EAST,NORTH in longitude and latitude."


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"{path} names no format. End it with one of {', '.join(FORMATS)}.")
    return FORMATS[path.suffix.lower()]


def check_output(path: Path, reviewed: bool = False) -> None:
    """Refuse a name that picks no format, and any file but one of ours that nobody has edited."""
    check_replaceable(path, format_of(path).sidecars, reviewed)


def check_scene(path: Path, scene: Scene) -> None:
    if format_of(path).needs_crs and not scene.crs:
        raise UserError(f"{path} needs a georeferenced image. Write roads in pixels as .geojson.")


def write_roads(
    path: Path,
    parts: Iterable[SceneRoads],
    merged: bool = False,
    files: Sequence[RoadFile] = (),
    reviewed: bool = False,
) -> None:
    """Write a stream of at least one part, as `Export` describes, whole or not at all."""
    form = format_of(path)
    if not form.write or (merged and not form.can_merge):
        raise UserError(f"{path} cannot hold these roads. End it with .geojson or .gpkg.")
    (first,), parts = spy(parts)
    check_scene(path, first.scene)
    crs = files[0].crs if merged and files and form.any_crs else LONLAT
    crs = crs if first.scene.crs and not form.many_images else None
    is_ranked = first.known is not None and not form.many_images
    with signed_output(path, form.sidecars, form.derived, reviewed) as draft:
        export = Export(parts, crs, merged, files, reviewed, is_ranked)
        try:
            form.write(draft, export)
        except (RuntimeError, UnicodeError, pa.ArrowException) as error:
            raise UserError(
                f"{path} could not be written ({error}). If {draft.parents[2]} is full, free some "
                "space. Otherwise try .geojson."
            ) from None
    for what, number in (+export.lost).items():  # the plus drops counts of 0
        log.warning(f"{path} cannot hold {number:,} {what}.")


def write_picture(
    path: Path, picture: Image.Image, transform: Affine | None = None, crs: CRS | None = None
) -> None:
    """Write a picture. A PNG's or a JPEG's georeferencing goes into an .aux.xml beside it."""
    form = format_of(path)
    options = {"width": picture.width, "height": picture.height, **(form.picture or {})}
    with signed_output(path, (), form.derived) as draft, warnings.catch_warnings(action="ignore"):
        place = {"transform": transform, "crs": crs}  # rasterio warns if there is none
        with rasterio.open(draft, "w", count=3, dtype="uint8", **place, **options) as file:
            file.write(np.asarray(picture.convert("RGB")).transpose(2, 0, 1))
        with draft.open("ab") as end:  # readers ignore what follows a picture, and editors drop it
            end.write(UNSEALED.encode())


def find_road_files(paths: Paths, suffixes: tuple[str, ...] = ROAD_SUFFIXES) -> list[Path]:
    """Return the road files named, and those in the folders named."""
    found = []
    for path in (Path(one).expanduser() for one in always_iterable(paths)):
        # A geodatabase is a folder, and so is Geofabrik's zip once it is unpacked.
        if path.is_dir() and (path.suffix.lower() == ".gdb" or any(path.glob("gis_osm_*.shp"))):
            found.append(path)
            continue
        found += find_files(path, suffixes)
        if others := [one for one in sorted(path.glob("*")) if one.suffix.lower() in ONLY_IF_NAMED]:
            log.warning(f"Left out {listed(others)} in {path}. Name any that holds roads.")
    return list({path.resolve(): path for path in found}.values())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn whatever the libraries raise about a file into an error that a user can act on."""
    try:
        with warnings.catch_warnings(action="ignore"):  # GDAL's, about attributes and measures
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(
            f"{path} is truncated, damaged or not a road file ({str(error).partition(';')[0]}). "
            "Give GeoJSON, GeoPackage, a Shapefile with its .shx, or OpenStreetMap."
        ) from error


def layers_in(path: Path) -> list[VectorLayer]:
    check_name(path)
    with _reading(path):
        if found := READERS.get(path.suffix.lower(), tables.open_gdal)(path):
            return found
        raise ValueError("it has no layer")


def open_layers(
    paths: Sequence[Path], names: Layers, where: str | None, needs_text: bool = True
) -> list[VectorLayer]:
    """Return each file's layers that have these names or, if it has none, its layer of lines."""
    names, files = list(always_iterable(names)), list(map(layers_in, paths))
    present = [layer.name or layer.path.stem for layer in chain(*files)]
    if files and (absent := sorted(set(names) - set(present))):
        raise UserError(
            f"{listed(paths)} has no layer {listed(absent)}. Leave out --layer, or choose from: "
            f"{', '.join(present)}."
        )
    chosen = []
    for path, all_layers in zip(paths, files, strict=True):
        lines = [one for one in all_layers if "Line" in one.kind or "Unknown" in one.kind]
        asked = [one for one in all_layers if one.name in names]
        own = asked or (lines if len(all_layers) > 1 else all_layers)
        for layer in own:
            layer.where = where
            with _reading(path):
                layer.open()
            if layer.text_fault and (needs_text or where):
                raise UserError(f"the text in {path} {layer.text_fault}.")
        is_one_map = path.suffix.lower() == ".zip" and len({(x.crs, *x.columns) for x in own}) == 1
        if not (asked or len(own) == 1 or is_one_map):
            raise UserError(
                f"{path} has {len(own)} layers of lines. Choose one or more with --layer: "
                f"{', '.join(f'{one.name} ({one.kind})' for one in all_layers)}."
            )
        own[0].losses[f"other layer(s) of {path.name}"] = len(all_layers) - len(own)
        chosen += own
    return chosen


def read_roads(
    path: str | Path,
    layer: Layers = None,
    where: str | None = None,
    near: Box | None = None,
    attributes: Sequence[str] = (),
    proposals: bool = False,
) -> RoadFile:
    """Read labels: the roads that a camera can see, or else the lines that pass the SQL `where`.

    With `near`, a box of longitude and latitude, the rest of a large file is not held in memory.
    `attributes` are the columns to keep. With `proposals`, all that a model drew counts, and of
    our own .osm nothing else.
    """
    first, *_ = opened = open_layers([Path(path).expanduser()], layer, where, bool(attributes))
    is_osm = isinstance(first, osm.OsmLayer)

    def use_of(road: FeatureRoad) -> str:
        if proposals and isinstance(first, osm.OsmLayer) and AREA_MARK in first.generator:
            return ROADS if first.edits.get(("way", road.feature.key)) == "" else "known way(s)"
        if (where and road.kind != "failing") or (proposals and "confidence" in road.attributes):
            return ROADS
        if road.kind != "road":
            return USES[road.kind]
        is_track = is_osm and road.attributes["highway"] == "track"
        return "track(s) or tunnel(s)" if is_track or is_tunnel(road) else ROADS

    file = read_layers(opened, near, use_of)
    found = cast(list[FeatureRoad], file.roads)
    # Labels keep their file's own spelling of a value.
    rows = [{**road.attributes, **road.feature.plain_values()} for road in found]
    columns = dict.fromkeys(chain(*(one.columns for one in opened), *rows, ["paved"] * is_osm))
    if rows and (absent := sorted(set(attributes) - set(columns))):
        raise UserError(
            f"{path} has no {'tag' if is_osm else 'column'} {listed(absent)}. Check its spelling "
            f"against those that it has: {', '.join(columns) or 'none'}."
        )
    names = ("highway", "paved", *attributes) if is_osm else attributes
    rows = [{name: row[name] for name in names if name in row} for row in rows]
    roads = [Road(line, attributes=row) for line, row in zip(file.lines, rows, strict=True)]
    return replace(file, roads=roads, other_ways=())


def read_layers(
    opened: Sequence[VectorLayer],
    near: Box | None = None,
    use_of: Callable[[FeatureRoad], str] | None = None,
    assumed: CRS | None = None,
) -> RoadFile:
    """Read layers as one noded map, in the CRS of the first or of any from OpenStreetMap.

    `use_of` says if a line is among the ROADS, or why not. Without it, they are a known map.
    """
    first, *_ = opened = sorted(opened, key=lambda layer: not isinstance(layer, osm.OsmLayer))
    found = osm.without_copies([x for one in opened for x in _read_in(first, one, near, assumed)])
    crs, lines = first.crs, lines_of(found)
    maybe_pixels = all(layer.plain_geojson or not layer.crs for layer in opened)
    longitudes = np.concatenate([line[:, 0] for line in lines] or [np.zeros(1)])
    in_degrees = crs.is_geographic if crs and not maybe_pixels else layers.steps_like_degrees(lines)
    if straddles := crs and in_degrees and np.ptp(longitudes) > 180 > np.ptp(longitudes % 360):
        lines = transformed(lines, partial(unwrap, crs=LONLAT, x=180))
    found = [replace(road, line=line, crs=crs) for road, line in zip(found, lines, strict=True)]
    coverage = coverage_of(to_shapely(lines))
    if len(opened) == 1 and not straddles and first.area:
        coverage &= first.area  # ways run on beyond an extract's bounds
    uses = {ROADS: [], **map_reduce(found, use_of or (lambda road: USES[road.kind]))}
    _report(opened, uses, is_known=not use_of)
    roads, overpasses = layers.node_files(uses[ROADS], crs.is_geographic if crs else in_degrees)
    others = uses.get(WAYS, [])
    return RoadFile(first.path, roads, crs, coverage, maybe_pixels, overpasses, opened, others)


def _read_in(
    first: VectorLayer, layer: VectorLayer, near: Box | None, assumed: CRS | None
) -> list[FeatureRoad]:
    """Return a layer's lines in the CRS of the `first` layer."""
    with _reading(layer.path):
        features = list(layer.features(near)) or list(islice(layer.features(), SAMPLE_FEATURES))
        roads = list(layers.to_roads(layer, features, layer.failing(features)))
    if cut := sum(isinstance(x, osm.Way) and x.part_ids != [x.node_ids] for x in features):
        log.info(f"{layer.path} lacks nodes of {cut:,} way(s), which are cut there.")
    layer.settle_crs(lines_of(roads), assumed)
    if first.crs and layer.crs:
        convert = partial(reproject, source=layer.crs, target=first.crs)
        lines = transformed(lines_of(roads), convert)
        if layer.crs != first.crs and not all(np.isfinite(line).all() for line in lines):
            raise UserError(
                f"{layer.path} has roads beyond the reach of {first.path}'s CRS. Check that x or "
                "longitude comes first, or name that file first."
            )
        return list(map(FeatureRoad.along, roads, lines))
    if not all(one.plain_geojson or not one.crs for one in (first, layer)):
        raise layers.no_crs(layer.path if first.crs else first.path)
    return roads


def _report(opened: list[VectorLayer], uses: dict[str, list[FeatureRoad]], is_known: bool) -> None:
    """Say which schemas were recognised, and what was used."""
    counts = {use: f"{len(roads):,} {use}" for use, roads in uses.items()}
    used = [counts.pop(use) for use in ((ROADS, WAYS) if is_known else [ROADS]) if use in counts]
    left_out = f" Left out {', '.join(counts.values())}." if counts else ""
    schemas = " and ".join(sorted({road.schema for road in chain(*uses.values()) if road.schema}))
    if is_known or schemas or left_out:
        names = listed(dict.fromkeys(layer.path for layer in opened))
        log.info(f"Read {names} as {schemas or 'plain lines'}: {', '.join(used)}.{left_out}")


def read_area(area: Area, pixels: bool = False, crs: CRS | str | None = None) -> shapely.Geometry:
    """Return an area in longitude and latitude, cut at 180°; with `pixels`, in its own numbers.

    `crs` is that of a file which declares none.
    """
    if isinstance(area, str | Path) and Path(area).expanduser().exists():
        shape, source = _read_polygons(Path(area).expanduser(), parse_crs(crs))
    else:
        shape, source = _parse_box(area, pixels), LONLAT
    is_on_earth = not source.is_geographic or (np.abs(shape.bounds) <= (360, 90, 360, 90)).all()
    if pixels or (is_on_earth and (shape := reproject_shape(shape, source, LONLAT))):
        return shape
    raise UserError(
        f"--aoi {area} lies nowhere in {source}. {AREAS} A file may declare another CRS, or --crs "
        "name it."
    )


def around(lon: float, lat: float, radius_m: float) -> shapely.Geometry:
    """Return the box that reaches `radius_m` from a place."""
    (_, east), (north, _), _ = WGS84.fwd([0, 0], [lat, lat], [0, 90], [radius_m, radius_m])
    return read_area((lon - east, 2 * lat - north, lon + east, north))


def _parse_box(area: Area, pixels: bool) -> shapely.Geometry:
    with suppress(TypeError, ValueError):
        parts = str(area).split(",") if isinstance(area, str | Path) else area
        west, south, east, north = map(float, parts)
        if not pixels and west - east > 180:  # across the antimeridian, as RFC 7946 writes it
            east += 360
        if -np.inf < west < east < np.inf and -np.inf < south < north < np.inf:
            return shapely.box(west, south, east, north)
    raise UserError(f"--aoi {area} is neither a file nor four numbers that make a box. {AREAS}")


def _read_polygons(path: Path, assumed: CRS | None) -> tuple[shapely.Geometry, CRS]:
    found = {}
    for layer in (one for one in layers_in(path) if one.kind and "Line" not in one.kind):
        with _reading(path):
            layer.open()
            shapes = np.array([feature.geometry for feature in layer.features()], object)
        if broken := shapely.is_missing(shapes).sum():
            log.warning(f"Skipped {broken:,} feature(s) of {path} with a null or broken geometry.")
        shapes = shapely.make_valid(shapes[shapely.area(shapes) != 0], method="structure")
        if shape := shapely.force_2d(shapely.union_all(shapes)).buffer(0):
            layer.settle_crs([shapely.get_coordinates(shape)], assumed)
            found[layer.name] = shape, layer.crs or LONLAT
    if len(found) != 1:
        fault = f"polygons in several layers ({', '.join(found)})" if found else "no polygon"
        raise UserError(f"{path} has {fault}. Save the area alone, as polygons.")
    return found.popitem()[1]
