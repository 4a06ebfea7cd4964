"""The table of formats, and reading and writing any of them. A file's suffix picks its format."""

import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np
import pyarrow as pa
import rasterio
import shapely
from affine import Affine
from more_itertools import map_reduce, spy
from PIL import Image
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS
from rasterio.errors import CRSError

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import (
    LONLAT,
    WGS84,
    on_earth,
    parse_crs,
    reproject,
    reproject_shape,
    unwrap,
)
from navgpt_lite.imagery.pairing import Paths, find_files, listed
from navgpt_lite.imagery.raster import check_name
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.roads.conflation import is_tunnel, level_of
from navgpt_lite.roads.geometry import Box, to_shapely, transformed
from navgpt_lite.roads.types import Lines, Road, Roads, lines_of
from navgpt_lite.terminal import log
from navgpt_lite.vectors import graphml, osm, tables
from navgpt_lite.vectors.export import Export, SceneRoads
from navgpt_lite.vectors.layers import (
    FeatureRoad,
    RoadFile,
    VectorLayer,
    no_crs,
    node,
    steps_like_degrees,
    to_lines,
    to_roads,
)
from navgpt_lite.vectors.placement import coverage_of
from navgpt_lite.vectors.signature import (
    AREA_MARK,
    GENERATOR,
    UNSEALED,
    check_replaceable,
    signed_output,
)


@dataclass(frozen=True)
class Format:
    open: Callable[[Path], list[VectorLayer]] | None = None
    write: Callable[[Path, Export], None] | None = None
    picture: Mapping[str, Any] | None = None  # rasterio's options, if it holds only an overlay
    many_images: bool = False  # one file holds many images' roads, each in that image's pixels
    needs_crs: bool = False
    any_crs: bool = False  # a merged map stays in its own; otherwise it is WGS 84
    only_if_named: bool = False  # in a folder, such a file is as often something else
    sidecars: tuple[str, ...] = ()  # see `signed_output`. {} stands for the file's own suffix
    derived: tuple[str, ...] = ("{}.aux.xml",)

    @property
    def is_picture(self) -> bool:
        return self.picture is not None

    @property
    def can_merge(self) -> bool:
        """Whether it can tell known roads from new ones."""
        return not (self.is_picture or self.many_images)


def _gdal(driver: str, limits: tables.Limits, sidecars: tuple[str, ...], **options: Any) -> Format:
    write = partial(tables.write_gdal, driver=driver, limits=limits, **options)
    return Format(tables.open_gdal, write, any_crs=True, sidecars=sidecars)


_FLAT = (pa.types.is_nested, pa.types.is_time, pa.types.is_duration, pa.types.is_null)
_SHAPEFILE = _gdal(
    "ESRI Shapefile",
    tables.Limits((*_FLAT, pa.types.is_binary, pa.types.is_timestamp), shapes=(-1, 1, 5)),
    (".shx", ".dbf", ".prj", ".cpg", ".shp.xml"),
    encoding="UTF-8",
)
_OSM = Format(lambda path: [osm.OsmLayer(path)])
_PARQUET = Format(lambda path: [tables.ParquetLayer(path)], any_crs=True)
_NAMED = Format(tables.open_gdal, only_if_named=True)
FORMATS = {
    **dict.fromkeys((".geojson", ".json"), Format(tables.open_json, tables.write_geojson)),
    # GDAL before 3.7 warns of version 1.4.
    ".gpkg": _gdal("GPKG", tables.Limits(_FLAT, taken=("fid", "geom")), ("{}-wal",), VERSION="1.2"),
    ".shp": replace(_SHAPEFILE, derived=(".qix", ".sbn", ".sbx")),
    # An index would reorder the roads.
    ".fgb": _gdal("FlatGeobuf", tables.Limits(_FLAT, shapes=range(8)), (), SPATIAL_INDEX="NO"),
    ".parquet": replace(_PARQUET, write=tables.write_geoparquet),
    ".graphml": Format(graphml.open_graph, graphml.write_graphml),
    ".osm": replace(_OSM, write=osm.write_osm, needs_crs=True),
    ".csv": Format(tables.open_gdal, tables.write_pixel_csv, many_images=True, sidecars=(".csvt",)),
    ".geoparquet": _PARQUET,
    **dict.fromkeys((".pbf", ".o5m", ".bz2", ".gz"), _OSM),
    ".geojsonl": Format(tables.open_json),
    **dict.fromkeys((".zip", ".gdb", ".kml"), Format(tables.open_gdal)),
    **dict.fromkeys((".kmz", ".gml", ".gpx", ".tab", ".mif", ".dxf", ".sqlite"), _NAMED),
    ".topojson": _NAMED,
    ".png": Format(picture={"driver": "PNG", "zlevel": 1}),
    **dict.fromkeys((".jpg", ".jpeg"), Format(picture={"driver": "JPEG", "quality": 90})),
    **dict.fromkeys(
        (".tif", ".tiff"), Format(picture={"driver": "COG", "compress": "JPEG", "quality": 90})
    ),
}
ROADS = "road(s)"
USES = {"road": ROADS, "way": "path(s) or railway(s) (not routed on)", "other": "other line(s)"}
Layers = str | Sequence[str] | None
ROAD_SUFFIXES = tuple(name for name, one in FORMATS.items() if one.open and not one.only_if_named)
DAMAGE: tuple[type[Exception], ...]
DAMAGE = (DataSourceError, DataLayerError, pa.ArrowException, CRSError, nx.NetworkXError)
DAMAGE += (OSError, UnicodeDecodeError, ParseError, zipfile.BadZipFile, *osm.OSM_ERRORS)
SAMPLE_FEATURES = 10_000  # read from a file that lies elsewhere, to say where


def format_in(path: Path) -> Format:
    """Return the format of an input. GDAL may know one that the table does not."""
    return FORMATS.get(path.suffix.lower(), Format())


def format_of(path: Path) -> Format:
    """Return the format of an output."""
    written = {suffix: one for suffix, one in FORMATS.items() if one.write or one.picture}
    if path.suffix.lower() not in written:
        raise UserError(f"{path} names no format. End it with one of {', '.join(written)}.")
    return written[path.suffix.lower()]


def check_output(path: Path, reviewed: bool = False) -> None:
    """Refuse a name that picks no format, and any file but one of ours that nobody has edited."""
    check_replaceable(path, format_of(path).sidecars, reviewed)


def check_scene(path: Path, scene: Scene) -> None:
    if format_of(path).needs_crs and not scene.crs:
        raise UserError(f"{path} needs a georeferenced image. Write roads in pixels as .geojson.")


def write_roads(
    path: Path,
    parts: Iterable[SceneRoads],
    *,
    merged: bool = False,
    files: Sequence[RoadFile] = (),
    reviewed: bool = False,
) -> None:
    """Write a stream of at least one part. The file appears whole or not at all.

    With known roads, the most confident new one comes first. `merged` writes the known roads too,
    with a `status`: all that is in `files`, or else those on the scenes.
    """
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
        except (RuntimeError, pa.ArrowException) as error:  # as GDAL's and osmium's errors are
            raise UserError(
                f"{path} could not be written ({error}). If {draft.parents[2]} is full, free some "
                "space. Otherwise try .geojson."
            ) from None
    for what, number in (+export.lost).items():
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
    for given in [paths] if isinstance(paths, str | Path) else paths:
        path = Path(given).expanduser()
        # A geodatabase is a folder, and so is Geofabrik's zip once it is unpacked.
        if path.is_dir() and (path.suffix.lower() == ".gdb" or any(path.glob("gis_osm_*.shp"))):
            found.append(path)
            continue
        found += [one for one in find_files(path, suffixes) if one == path or not _is_archive(one)]
        beside = sorted(path.iterdir()) if path.is_dir() else []
        if others := [file for file in beside if format_in(file).only_if_named]:
            log.warning(f"Left out {listed(others)} in {path}. Name any that holds roads.")
    return list({path.resolve(): path for path in found}.values())


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the libraries' errors about a file into one that a user can act on."""
    try:
        with warnings.catch_warnings(action="ignore"):  # GDAL's, about attributes and measures
            yield
    except DAMAGE as error:
        raise UserError(
            f"{path} is truncated, damaged or not a road file ({str(error).partition(';')[0]}). "
            "Give GeoJSON, GeoPackage, a Shapefile with its .shx, or OpenStreetMap."
        ) from None


def layers_in(path: Path) -> list[VectorLayer]:
    if not path.exists():
        raise UserError(f"there is no road file at {path}. Check the path.")
    check_name(path)
    with reading(path):
        if layers := (format_in(path).open or tables.open_gdal)(path):
            return layers
        raise DataLayerError("it has no layer")


def open_layers(
    paths: Sequence[Path], names: Layers, where: str | None, needs_text: bool = True
) -> list[VectorLayer]:
    """Return each file's layers that have these names or, if it has none, its layer of lines."""
    names = [names] if isinstance(names, str) else list(names or ())
    files = list(map(layers_in, paths))
    named = {f"{one.name} ({one.kind})": one for layers in files for one in layers if one.name}
    if files and (absent := set(names) - {one.name or one.path.stem for one in chain(*files)}):
        raise UserError(
            f"{listed(paths)} has no layer {listed(sorted(absent))}. Choose with --layer: "
            f"{', '.join(named) or 'it has only one, so leave that out'}."
        )
    chosen = []
    for path, layers in zip(paths, files, strict=True):
        lines = [one for one in layers if "Line" in one.kind or "Unknown" in one.kind]
        asked = [one for one in layers if one.name in names]
        for one in (own := asked or (lines if len(layers) > 1 else layers)):
            with reading(path):
                one.where = where
                one.open()
            if one.text_fault and (needs_text or where):
                raise UserError(f"the text in {path} {one.text_fault}.")
        is_one_map = path.suffix.lower() == ".zip" and len({(x.crs, *x.columns) for x in own}) == 1
        if not (asked or len(own) == 1 or is_one_map):
            raise UserError(
                f"{path} has {len(own)} layers of lines. Choose one or more with --layer: "
                f"{', '.join(name for name, one in named.items() if one in layers)}."
            )
        if len(own) > 1:
            log.info(f"Read {', '.join(one.name for one in own)} in {path} as one map.")
        own[0].other_layers = len(layers) - len(own)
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
    `attributes` are the columns to keep. With `proposals`, our own .osm gives only its new ways.
    """
    layers = open_layers([Path(path).expanduser()], layer, where, bool(attributes))
    is_osm = isinstance(first := layers[0], osm.OsmLayer)

    def choose(road: FeatureRoad) -> str:
        if proposals and isinstance(first, osm.OsmLayer) and AREA_MARK in first.generator:
            return ROADS if first.edits.get(("way", road.feature.key)) == "" else "known way(s)"
        if where or (proposals and GENERATOR in first.generator and not is_osm):
            return ROADS
        if road.kind != "road":
            return USES[road.kind]
        is_track = is_osm and road.attributes["highway"] == "track"
        return "track(s) or tunnel(s)" if is_track or is_tunnel(road) else ROADS

    file, roads = read_layers(layers, near, choose), Roads()
    names = ("highway", "paved", *attributes) if is_osm else attributes
    for road in cast(list[FeatureRoad], file.roads):
        own = {**road.attributes, **road.feature.plain_values()}  # labels keep their own spelling
        roads.append(Road(road.line, attributes={name: own[name] for name in names if name in own}))
    columns = {name for road in file.roads for name in road.attributes}
    columns |= {"paved"} if is_osm else {name for one in layers for name in one.columns}
    if roads and (absent := sorted(set(attributes) - columns)):
        raise UserError(
            f"no road in {path} has the tag {listed(absent)}. Check its spelling."
            if is_osm
            else f"{path} has no column {listed(absent)}. "
            f"Its columns are: {', '.join(first.columns) or 'none'}."
        )
    return replace(file, roads=roads, other_ways=())


def read_layers(
    layers: Sequence[VectorLayer],
    near: Box | None = None,
    choose: Callable[[FeatureRoad], str] | None = None,
    assumed: CRS | None = None,
) -> RoadFile:
    """Read layers as one noded map, in the CRS of the first or of any from OpenStreetMap.

    `choose` says if a line is among the ROADS, or why not. Without it, they are a known map.
    """
    first, *_ = layers = sorted(layers, key=lambda layer: not isinstance(layer, osm.OsmLayer))
    found, extent, failing = list[FeatureRoad](), Lines(), 0
    for layer in layers:
        with reading(layer.path):
            features = list(layer.features(near)) or list(islice(layer.features(), SAMPLE_FEATURES))
            passing = layer.passing(features) if layer.where else {one.key for one in features}
        own = list(to_roads(layer, [one for one in features if one.key in passing], quiet=False))
        rest = [one for one in features if one.key not in passing]
        lines = lines_of(own) + [line for *_, line in to_lines(layer.path, rest, quiet=True)]
        lines = _in_crs_of(first, layer, lines, assumed)
        found += map(FeatureRoad.along, own, lines)
        extent, failing = extent + lines, failing + len(rest)

    crs, longitudes = first.crs, np.concatenate([line[:, 0] for line in extent] or [np.zeros(1)])
    in_degrees = steps_like_degrees(extent) if first.plain_geojson or not crs else crs.is_geographic
    straddles = crs and in_degrees and np.ptp(longitudes) > 180 > np.ptp(longitudes % 360)
    eastward = partial(unwrap, crs=LONLAT if straddles else None, x=180)
    found = [replace(road, line=eastward(road.line), crs=crs) for road in osm.without_copies(found)]
    coverage = coverage_of(to_shapely(transformed(extent, eastward)))
    if len(layers) == 1 and not straddles and (bounds := getattr(first, "bounds", None)):
        coverage &= shapely.box(*bounds)  # ways run on beyond an extract's bounds
    ways = map_reduce(found, choose or (lambda road: USES[road.kind]))
    _report(layers, ways, failing, is_known=choose is None)
    roads, overpasses = _noded(ways.get(ROADS, []), crs.is_geographic if crs else in_degrees)
    maybe_pixels = all(one.plain_geojson or one.crs is None for one in layers)
    others = ways.get(USES["way"], [])
    return RoadFile(first.path, roads, crs, coverage, maybe_pixels, overpasses, layers, others)


def _in_crs_of(first: VectorLayer, layer: VectorLayer, lines: Lines, assumed: CRS | None) -> Lines:
    """Settle a layer's CRS by its lines, and return those in the CRS of the `first` layer."""
    limit = 360 if layer.plain_geojson and steps_like_degrees(lines) else 180
    is_flat = layer.plain_geojson and any((abs(line) > limit).any() for line in lines)
    layer.crs = (None if is_flat else on_earth(layer.crs)) or assumed
    if first.crs and layer.crs:
        return transformed(lines, partial(reproject, source=layer.crs, target=first.crs))
    if not all(one.plain_geojson or not one.crs for one in (first, layer)):
        raise no_crs(layer.path if first.crs else first.path)
    return lines


def _noded(roads: list[FeatureRoad], in_degrees: bool) -> tuple[Roads, bool]:
    """Node each file whose format does not state its junctions, and then the files together."""
    files, lines, overpasses = map_reduce(roads, lambda road: road.layer.path), Lines(), False
    for own in files.values():
        found = lines_of(own), True
        if not own[0].layer.is_noded:
            found = node(lines_of(own), in_degrees, list(map(level_of, own)))
        lines, overpasses = lines + found[0], overpasses or found[1]
    if len(files) > 1:
        numbers = [number for number, own in enumerate(files.values()) for _ in own]
        lines, _ = node(lines, in_degrees, list(map(level_of, roads)), numbers)
    return list(map(Road.along, roads, lines)), overpasses


def _report(
    layers: Sequence[VectorLayer], ways: dict[str, list[FeatureRoad]], failing: int, is_known: bool
) -> None:
    """Say which schemas were recognised, and what was used."""
    lines, name = list(chain(*ways.values())), listed(dict.fromkeys(one.path for one in layers))
    if cut := {r.feature for r in lines if len(r.whole) < len(getattr(r.feature, "node_ids", ()))}:
        log.info(f"{name} lacks nodes of {len(cut):,} way(s), which are cut there.")
    counts = {use: f"{len(own):,} {use}" for use, own in {ROADS: [], **ways}.items()}
    used = [counts.pop(use) for use in (ROADS, *[USES["way"]] * is_known) if use in counts]
    if is_known and (tunnels := sum(map(is_tunnel, ways.get(ROADS, ())))):
        used[0] += f", of which {tunnels:,} in tunnels"
    others = [*counts.values(), *[f"{failing:,} that fail --where"] * bool(failing)]
    schemas = " and ".join(sorted({road.schema for road in lines if road.schema}))
    if is_known or schemas or others:
        rest = f" Left out {', '.join(others)}." if others else ""
        log.info(f"Read {name} as {schemas or 'plain lines'}: {', '.join(used)}.{rest}")


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".bz2") and not path.stem.lower().endswith(".osm")


Area = str | Path | Sequence[float]

FORMS = "An area is a polygon file, or WEST,SOUTH,EAST,NORTH in longitude and latitude."


def read_area(area: Area, pixels: bool = False, crs: CRS | str | None = None) -> shapely.Geometry:
    """Return an area in longitude and latitude, cut at 180°; with `pixels`, in its own numbers.

    `crs` is that of a file which declares none.
    """
    if isinstance(area, str | Path) and Path(area).expanduser().exists():
        return _read_file(Path(area).expanduser(), pixels, parse_crs(crs))
    try:
        parts = str(area).split(",") if isinstance(area, str | Path) else area
        west, south, east, north = map(float, parts)
    except (TypeError, ValueError):
        raise UserError(f"--aoi {area} is neither a file nor four numbers. {FORMS}") from None
    if not pixels and west - east > 180:  # across the antimeridian, as RFC 7946 writes it
        east += 360
    if not (np.isfinite([west, south, east, north]).all() and west < east and south < north):
        raise UserError(f"--aoi {area} encloses nothing. {FORMS}")
    box = shapely.box(west, south, east, north)
    return box if pixels else _in_lonlat(box, LONLAT, f"--aoi {area}")


def around(lon: float, lat: float, radius_m: float) -> shapely.Geometry:
    """Return the box that reaches `radius_m` from a place."""
    (_, east), (north, _), _ = WGS84.fwd([0, 0], [lat, lat], [0, 90], [radius_m, radius_m])
    return read_area((lon - east, 2 * lat - north, lon + east, north))


def _read_file(path: Path, pixels: bool, assumed: CRS | None) -> shapely.Geometry:
    found = {}
    for layer in layers_in(path):
        if layer.kind and not any(word in layer.kind for word in ("Point", "LineString")):
            with reading(path):
                layer.open()
                shapes = np.array([feature.geometry for feature in layer.features()], object)
            if broken := shapely.is_missing(shapes).sum():
                log.warning(
                    f"Skipped {broken:,} feature(s) of {path} with a null or broken geometry."
                )
            shapes = shapely.make_valid(shapes[shapely.area(shapes) != 0], method="structure")
            if not (shape := shapely.force_2d(shapely.union_all(shapes)).buffer(0)).is_empty:
                found[layer] = shape
    if len(found) != 1:
        names = ", ".join(layer.name for layer in found)
        fault = f"polygons in several layers ({names})" if found else "no polygon"
        raise UserError(f"{path} has {fault}. Save the area alone, as polygons.")
    ((layer, shape),) = found.items()
    is_flat = layer.plain_geojson and max(map(abs, shape.bounds)) > 360
    crs = (None if is_flat else on_earth(layer.crs)) or assumed or LONLAT
    return shape if pixels else _in_lonlat(shape, crs, str(path))


def _in_lonlat(shape: shapely.Geometry, crs: CRS, name: str) -> shapely.Geometry:
    in_degrees = (np.abs(shape.bounds) <= (360, 90, 360, 90)).all()
    if in_degrees or not crs.is_geographic:
        shape = reproject_shape(shape, crs, LONLAT)
        if not shape.is_empty:
            return shape
    raise UserError(
        f"{name} lies nowhere in {crs}. {FORMS} A file may declare another CRS, or --crs name it."
    )
