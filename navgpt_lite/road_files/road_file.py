"""Road files: whatever GDAL reads as lines, OpenStreetMap, and SpaceNet's pixel CSV."""

import csv
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.geo.projection import LONLAT, on_earth, reproject_box
from navgpt_lite.geo.raster import check_name
from navgpt_lite.road_files.coverage import labelled_ground
from navgpt_lite.roads.geometry import Box, from_shapely
from navgpt_lite.roads.road import Lines
from navgpt_lite.terminal import log

VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".zip", ".osm", ".pbf", ".csv")
MAIN_HIGHWAYS = ("motorway", "trunk", "primary", "secondary", "tertiary")
DRIVABLE_HIGHWAYS = (
    *MAIN_HIGHWAYS,
    *(f"{name}_link" for name in MAIN_HIGHWAYS),
    *("unclassified", "residential", "living_street", "service", "road", "busway"),
)
# A tunnel is drivable but cannot be seen, and a square's outline is no centerline.
OSM_ROADS = (
    f"highway IN {DRIVABLE_HIGHWAYS} AND (other_tags IS NULL OR NOT "
    """(other_tags LIKE '%"tunnel"=>"yes"%' OR other_tags LIKE '%"area"=>"yes"%'))"""
)
MAX_DEGREES = 180


@dataclass(frozen=True)
class RoadFile:
    path: Path
    roads: Lines
    crs: CRS | None  # None: it declares none, or is GeoJSON whose numbers cannot be degrees
    coverage: shapely.Geometry  # the ground that its author looked at, as far as the file shows
    maybe_pixels: bool  # plain GeoJSON reads as longitude and latitude whatever it holds

    def known_crs(self, assumed: CRS | None) -> CRS:
        if not (self.crs or assumed):
            raise UserError(
                f"{self.path} has no CRS: it declares none, or its numbers are not longitude and "
                "latitude. Name it, as in `--crs EPSG:32633`."
            )
        return self.crs or assumed


def read_roads(
    path: str | Path, layer: str | None = None, where: str | None = None, near: Box | None = None
) -> RoadFile:
    """Read the lines of `layer` that pass the SQL filter `where`, in the file's coordinates.

    With `near`, a box of longitude and latitude, the rest of a large file is not held in memory.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"there is no road file at {path}. Check the path.")
    check_name(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # about attributes and measures
            layer = _choose_layer(path, layer)
            info = pyogrio.read_info(gdal_path(path), layer=layer)
            crs = CRS.from_user_input(info["crs"]) if info["crs"] else None
            geojson = info["driver"] == "GeoJSON"  # a box would hide its broken features
            box = reproject_box(near, LONLAT, crs) if near and crs and not geojson else None
            everything = _read_lines(path, layer, box)
            if box and not len(everything):  # the message about that will want their extent
                everything, box = _read_lines(path, layer, None), None
            where = where or (OSM_ROADS if info["driver"] == "OSM" else None)
            lines = _read_filtered(path, layer, box, where) if where else everything
    except (DataSourceError, DataLayerError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is truncated, damaged or not a road file ({str(error).partition(';')[0]}). "
            "Give GeoJSON, GeoPackage, a Shapefile with its .shx, .osm or .pbf."
        ) from None

    points = shapely.get_coordinates(everything)
    if not np.isfinite(points).all():
        raise UserError(f"{path} holds coordinates that are not numbers. Remove those features.")
    coverage = labelled_ground(everything)
    if info["driver"] == "OSM" and info["total_bounds"]:  # ways run on beyond an extract's bounds
        coverage &= shapely.box(*info["total_bounds"])
    plain = geojson and info["crs"] in ("EPSG:4326", "EPSG:4979")
    if not on_earth(crs) or (plain and (abs(points) > MAX_DEGREES).any()):
        crs = None
    return RoadFile(path, from_shapely(lines), crs, coverage, plain or crs is None)


def read_pixel_csv(path: Path) -> dict[str, Lines]:
    """Read SpaceNet's `ImageId,WKT_Pix` table: each image's roads, in that image's pixels."""
    roads: dict[str, Lines] = {}
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = csv.reader(file)
        header = [name.strip().lower() for name in next(rows, [])]
        if not {"imageid", "wkt_pix"} <= set(header):
            raise UserError(
                f"{path} does not start with SpaceNet's columns ImageId,WKT_Pix. "
                "Give that comma-separated table, or roads as GeoJSON."
            )
        try:
            for row in (row for row in rows if "".join(row).strip()):
                line = shapely.from_wkt(row[header.index("wkt_pix")])
                name = row[header.index("imageid")].strip()
                roads.setdefault(name, []).extend(from_shapely(_lines_of(np.array([line]), path)))
        except (csv.Error, IndexError, shapely.errors.ShapelyError) as error:
            raise UserError(
                f"line {rows.line_num} of {path} is not an image's name and a quoted LINESTRING "
                f"({error}). Correct or remove it."
            ) from None
    return roads


def _choose_layer(path: Path, layer: str | None) -> str:
    kinds = {name: kind or "" for name, kind in pyogrio.list_layers(gdal_path(path))}
    if layer in kinds:
        return str(layer)
    lines = [name for name, kind in kinds.items() if "Line" in kind or "Unknown" in kind]
    if layer is None and "other_relations" in kinds:  # OpenStreetMap
        return "lines"
    if not kinds:
        raise DataLayerError("it has no layer")
    if layer is None and (len(lines) == 1 or len(kinds) == 1):
        return (lines or list(kinds))[0]
    fault = f"has no layer {layer!r}" if layer else f"has {len(lines)} layers of lines"
    names = ", ".join(f"{name} ({kind})" for name, kind in kinds.items())
    raise UserError(f"{path} {fault}. Choose one with --layer: {names}.")


def gdal_path(path: Path) -> str:
    if path.suffix.lower() != ".zip":
        # pyogrio takes what is before a ! for an archive, unless the path is in GDAL's own form.
        name = str(path.absolute())
        return f"/vsisubfile/0,{name}" if "!" in name else name
    with zipfile.ZipFile(path) as archive:  # GDAL does not look into its folders
        shapefiles = [Path(name) for name in archive.namelist() if name.lower().endswith(".shp")]
    folder = next((file.parent for file in shapefiles if not file.name.startswith(".")), Path())
    return "/".join([f"/vsizip/{path.absolute()}", *folder.parts])


def _read_filtered(path: Path, layer: str, box: Box | None, where: str) -> NDArray[np.object_]:
    try:
        return _read_lines(path, layer, box, where)
    except (ValueError, DataLayerError):
        fields = ", ".join(pyogrio.read_info(gdal_path(path), layer=layer)["fields"]) or "none"
        raise UserError(
            f"{path} cannot be filtered by {where!r}. Write SQL such as \"highway = 'primary'\" "
            f"on its fields: {fields}."
        ) from None


def _read_lines(
    path: Path, layer: str, box: Box | None, where: str | None = None
) -> NDArray[np.object_]:
    options: dict[str, object] = {"where": where} if where else {"columns": []}
    _, _, wkb, _ = pyogrio.raw.read(
        gdal_path(path), layer=layer, bbox=box, force_2d=True, **options
    )
    if wkb is None:
        raise UserError(f"layer {layer} of {path} is a table with no geometry. Give road lines.")
    geometries = shapely.from_wkb(wkb, on_invalid="ignore")
    # GDAL reads a broken geometry as a null one, which is legal, so only a count can be given.
    if not where and (unread := shapely.is_missing(geometries).sum()):
        if unread == len(geometries):
            raise DataLayerError("no feature has a geometry that can be read")
        log.warning(f"Skipped {unread:,} feature(s) of {path} with a null or broken geometry.")
    return _lines_of(geometries, path)


def _lines_of(geometries: NDArray[np.object_], path: Path) -> NDArray[np.object_]:
    parts = shapely.get_parts(shapely.get_parts(geometries))  # a collection may hold multi-parts
    parts = parts[~shapely.is_empty(parts)]
    dimensions = shapely.get_dimensions(parts)
    if len(parts) and not (dimensions == 1).any():
        kind = "polygons" if (dimensions == 2).any() else "points"
        raise UserError(
            f"{path} holds {kind}, not lines. Give road centerlines, or rasterize road polygons "
            "and give them as --masks."
        )
    return parts[dimensions == 1]
