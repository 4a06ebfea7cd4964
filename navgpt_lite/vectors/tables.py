"""Formats with a row for each feature: those of GDAL, GeoParquet, and SpaceNet's CSV."""

import csv
import errno
import json
import math
import os
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice, repeat, starmap
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pyproj
import shapely
from more_itertools import chunked
from pyogrio.errors import DataLayerError
from rasterio.crs import CRS
from shapely.geometry import shape

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT
from navgpt_lite.imagery.pairing import SPACENET_CHIP, pairing_key
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.roads.geometry import Box, to_shapely, transformed
from navgpt_lite.roads.types import Lines
from navgpt_lite.terminal import log
from navgpt_lite.vectors.export import (
    AS_TEXT,
    BATCH_FEATURES,
    PIXEL_DECIMALS,
    Export,
    SceneRoads,
    Spool,
    from_scene,
)
from navgpt_lite.vectors.layers import Feature, VectorLayer, as_text, node, to_lines
from navgpt_lite.vectors.osm import OsmLayer, overpass_xml
from navgpt_lite.vectors.signature import GENERATOR, UNSEALED

MAX_COLUMNS = 250  # a Shapefile holds 255, and an extract of OpenStreetMap has thousands of tags
ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
FORMULA = re.compile(r"^(?='*[-=+@\t\r])")  # a spreadsheet would run such a name
MULTISPECTRAL_SIZE, MULTISPECTRAL_SCALE = (325, 325), 4


def open_gdal(path: Path) -> list[VectorLayer]:
    name = str(path.absolute())
    # pyogrio takes what is before a ! for an archive, unless the path is in GDAL's own form.
    datasets = [f"/vsisubfile/0,{name}" if "!" in name else name]
    if path.suffix.lower() == ".zip":  # GDAL does not look into its folders
        with zipfile.ZipFile(path) as archive:
            members = [m for m in map(PurePosixPath, archive.namelist()) if m.name[:1] != "."]
        inner = {m.parent for m in members if m.suffix.lower() in (".shp", ".gdbtable")}
        inner |= {m for m in members if m.suffix.lower() in (".gpkg", ".geojson", ".fgb")}
        datasets = [
            "/".join([f"/vsizip/{name}", *m.parts]) for m in sorted(inner) or [PurePosixPath()]
        ]
    return [GdalLayer(path, one, *layer) for one in datasets for layer in pyogrio.list_layers(one)]


class GdalLayer(VectorLayer):
    def __init__(self, path: Path, dataset: str, name: str, kind: str | None) -> None:
        super().__init__(path, name, kind or "")
        self._source, self._options = (dataset, name), dict[str, Any]()

    def open(self) -> None:
        try:
            self._read_header()
        except (UnicodeDecodeError, pa.ArrowInvalid):
            advice = f"A Shapefile declares it in {self.name}.cpg: write it there, such as GBK"
            if self.path.with_suffix(".cpg").exists():
                self.text_fault = f"is not in the encoding that it declares. {advice}"
            else:
                log.warning(
                    f"The text in {self.path} is not UTF-8, so it is read as Latin-1. {advice}."
                )
            self._options["encoding"] = "ISO-8859-1"
            self._read_header()

    def _read_header(self) -> None:
        info = self._info = pyogrio.read_info(*self._source, **self._options)
        self.crs = info["crs"] and CRS.from_user_input(info["crs"])
        self.generator = (info["layer_metadata"] or {}).get("generator", "")
        if info["driver"] == "GeoJSON":  # in a zip
            self._options["DATE_AS_STRING"], self.plain_geojson = "YES", self.crs == LONLAT
        elif info["driver"] in ("GPKG", "SQLite", "OpenFileGDB"):
            self.id_column = info["fid_column"] or None
        with self._stream(read_geometry=False) as (_, batches):
            fields = list(batches.schema)[not self.id_column :]
            self.types = {one.name: getattr(one.type, "storage_type", one.type) for one in fields}
            self.columns = list(self.types)
            for batch in batches if info["driver"] == "ESRI Shapefile" else ():
                batch.validate(full=True)  # with no .cpg, its text is taken for UTF-8
        if self.path.suffix.lower() == ".shp" and self.path.is_file():
            # A stream of Arrow passes in silence over what a truncated .dbf or .shp lacks.
            last = max(0, info["features"] - 1)
            pyogrio.raw.read(*self._source, skip_features=last, **self._options)
            if 2 * np.fromfile(self.path, ">i4", 7)[6].item() > self.path.stat().st_size:
                raise DataLayerError("it is shorter than its header says")
            if (about := self.path.with_suffix(".shp.xml")).is_file():
                self.generator = about.read_text("latin-1").partition("</tool>")[0]

    def features(self, near: Box | None = None) -> Iterator[Feature]:
        if not self.kind:
            raise UserError(f"layer {self.name} of {self.path} has no geometry. Give lines.")
        columns = np.arange(len(self.columns)) + (not self.id_column)
        with self._stream(bbox=self._box(near, self._info["total_bounds"])) as (meta, batches):
            for batch in batches:
                wkb = batch[meta["geometry_name"] or "wkb_geometry"].to_pylist()
                rows = batch.select(columns.tolist()).to_pylist() or repeat({})
                shapes = shapely.from_wkb(wkb, on_invalid="ignore")
                yield from map(Feature, shapes, rows, batch[0].to_pylist())

    def passing(self, features: Iterable[Feature]) -> Container[int]:
        try:
            with self._stream(where=self.where, read_geometry=False) as (_, batches):
                return {key for batch in batches for key in batch[0].to_pylist()}
        except (ValueError, OSError, DataLayerError):
            raise self._bad_filter() from None

    def _stream(self, **options: Any) -> Any:
        """Open the layer as batches whose first column is GDAL's number of each feature."""
        options |= {"return_fids": True, "use_pyarrow": True, "batch_size": BATCH_FEATURES}
        return pyogrio.open_arrow(*self._source, **self._options, **options)


class ParquetLayer(VectorLayer):
    def __init__(self, path: Path) -> None:
        schema = pq.read_schema(path)
        geo = json.loads((schema.metadata or {}).get(b"geo", "{}"))
        self._primary = geo.get("primary_column")
        self._about = geo.get("columns", {}).get(self._primary, {})
        if self._about.get("encoding") != "WKB":
            raise UserError(f"{path} is not GeoParquet with WKB geometry. Export it as that.")
        crs = self._about.get("crs", "EPSG:4326")
        super().__init__(path, crs=crs and CRS.from_user_input(crs))
        self.types = {field.name: field.type for field in schema if field.name != self._primary}
        self.columns = list(self.types)
        self.generator = pq.read_metadata(path).metadata.get(b"generator", b"").decode()

    def features(self, near: Box | None = None) -> Iterator[Feature]:
        box, start = self._box(near, self._about.get("bbox")), 0
        with pq.ParquetFile(self.path) as file:
            for batch in file.iter_batches(BATCH_FEATURES):
                shapes = shapely.from_wkb(batch[self._primary].to_pylist(), on_invalid="ignore")
                rows = np.arange(len(batch))
                rows = rows[shapely.intersects(shapes, shapely.box(*box))] if box else rows
                values = batch.take(rows).select(self.columns).to_pylist() or repeat({})
                yield from map(Feature, shapes[rows], values, (rows + start).tolist())
                start += len(batch)


@dataclass(frozen=True)
class Limits:
    """What a format of tables can hold."""

    as_text: Collection[Callable[[pa.DataType], bool]] = ()  # the types that it cannot
    shapes: Collection[int] | None = None  # shapely's ids of its geometries; None: any
    taken: Collection[str] = ()  # the names of its own columns


class _Table:
    """An export's rows as Arrow. They wait on disk until all of their columns are known."""

    def __init__(self, export: Export, limits: Limits) -> None:
        self._export, self._limits, self.kinds, self.count = export, limits, set[str](), 0
        self._types = {name: {pa.float64()} for name in (export.length_name, "confidence")}
        self._filled = defaultdict(float, dict.fromkeys(self._types, math.inf))
        self._rows = Spool(filter(None, starmap(self._row, export.rows())))
        self._rare = set(sorted(self._types, key=lambda name: -self._filled[name])[MAX_COLUMNS:])
        export.lost["rare column(s) apart, so they are in other_tags"] += len(self._rare)
        types = {name: self._unified(self._types[name]) for name in self._types}
        self._as_text = {k for k, v in types.items() if v == pa.string() and self._types[k] != {v}}
        types = {name: kind for name, kind in types.items() if name not in self._rare}
        self._struct = pa.struct(types | ({"other_tags": pa.string()} if self._rare else {}))
        self.schema, taken = pa.schema([]), {"geometry", *limits.taken}
        for one in self._struct:  # most formats ignore the case of names
            name = next(name for n in count() if (name := one.name + "_" * n).lower() not in taken)
            taken.add(name.lower())
            self.schema = self.schema.append(one.with_name(name))
        self.schema = self.schema.append(pa.field("geometry", pa.binary()))

    def batches(self, needs_z: bool = False) -> Iterator[pa.RecordBatch]:
        for rows in chunked(self._rows, BATCH_FEATURES):
            for values, _ in rows:
                for name in self._as_text.intersection(values):
                    self._export.lost[AS_TEXT] += not isinstance(values[name], str)
                    values[name] = as_text(values[name])
                for name in [name for name in values if name in self._rare]:  # as GDAL has them
                    tag = f'"{name}"=>{json.dumps(as_text(values[name]), ensure_ascii=False)}'
                    values["other_tags"] = f"{values.get('other_tags', '')},{tag}".lstrip(",")
            columns = pa.array([values for values, _ in rows], self._struct).flatten()
            shapes = [shape for _, shape in rows]
            wkb = shapely.to_wkb(shapely.force_3d(shapes) if needs_z else shapes, flavor="iso")
            yield pa.record_batch([*columns, wkb], self.schema)

    def _row(self, row: Feature, declared: Mapping[str, pa.DataType]) -> tuple[Any, Any] | None:
        if self._limits.shapes and shapely.get_type_id(row.geometry) not in self._limits.shapes:
            self._export.lost["feature(s) with another kind of geometry, or none"] += 1
            return None
        if row.geometry:
            self.kinds.add(row.geometry.geom_type + " Z" * row.geometry.has_z)
        members = {k: v for k, v in row.members.items() if k not in ("geometry", "bbox")}
        values = {k + "_" * (k in row.values): v for k, v in members.items()} | dict(row.values)
        for name, value in values.items():
            types = self._types.setdefault(name, set())
            if name in declared or value is not None:
                types.add(declared.get(name) or _arrow_type(value))
                self._filled[name] += math.inf if name in declared else 1
        self.count += 1
        values = {name: value for name, value in values.items() if value is not None}
        return values, row.geometry

    def _unified(self, types: set[pa.DataType | None]) -> pa.DataType:
        """Return the type that holds all of `types`, which is text if no other does."""
        with suppress(TypeError, ValueError):
            schemas = [pa.schema({"": kind}) for kind in types]
            (kind,) = pa.unify_schemas(schemas, promote_options="permissive").types
            if not any(is_unfit(kind) for is_unfit in self._limits.as_text):
                return kind
        return pa.string()


def _arrow_type(value: Any) -> pa.DataType | None:
    return None if isinstance(value, int) and abs(value) >= 2**63 else ARROW_TYPES.get(type(value))


def write_gdal(path: Path, export: Export, driver: str, limits: Limits, **options: str) -> None:
    is_shapefile = driver == "ESRI Shapefile"
    if driver == "GPKG" and len(export.layers) == 1 and (key := export.layers[0].id_column):
        options["FID"] = key  # its features keep their ids
        limits = replace(limits, taken=("geom",))
    table = _Table(export, limits)
    flat = {kind.removesuffix(" Z") for kind in table.kinds}
    kind = "LineString" if is_shapefile or not flat else min(flat) if len(flat) == 1 else "Unknown"
    has_z = flat != table.kinds
    if has_z and kind == "Unknown" and driver != "GPKG":
        export.lost["set of heights, as its kinds of geometry are mixed"] = 1
    batches = table.batches(needs_z=has_z and driver == "FlatGeobuf")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "'crs' was not provided")  # pixels have none
        pyogrio.write_arrow(
            pa.RecordBatchReader.from_batches(table.schema, batches),
            path,
            layer="roads",
            driver=driver,
            geometry_name="geometry",
            geometry_type=f"{kind} Z" if has_z and kind != "Unknown" else kind,
            crs=export.crs and export.crs.to_wkt(),
            layer_metadata=None if is_shapefile else {"generator": export.generator},
            **options,
        )
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        log.warning(message)  # a Shapefile shortens names and text
    if is_shapefile:
        about = f"<metadata><tool>{export.generator}</tool></metadata>\n"
        path.with_suffix(".shp.xml").write_text(about)
    # GDAL does not notice every write that fails.
    if (
        len(pyogrio.raw.read(path, columns=[], read_geometry=False, return_fids=True)[1])
        < table.count
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def write_geoparquet(path: Path, export: Export) -> None:
    table, crs = _Table(export, Limits()), export.crs and pyproj.CRS(export.crs).to_json_dict()
    column: dict[str, Any] = {"encoding": "WKB", "geometry_types": sorted(table.kinds)}
    column |= {} if export.crs == LONLAT else {"crs": crs}
    geo = {"version": "1.0.0", "primary_column": "geometry", "columns": {"geometry": column}}
    with pq.ParquetWriter(path, table.schema.with_metadata({"geo": json.dumps(geo)})) as file:
        for batch in table.batches():
            file.write_batch(batch)
        file.add_key_value_metadata({"generator": export.generator})


def read_pixel_csv(path: Path) -> dict[str, Lines]:
    """Read SpaceNet's `ImageId,WKT_Pix`: the roads of many images, each in that image's pixels."""
    images: dict[str, list[Feature]] = {}
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        delimiter = max(",;\t", key=file.readline().count)  # as a spreadsheet may have saved it
        file.seek(0)
        rows = csv.reader(file, delimiter=delimiter)
        try:
            header = [name.strip().lower() for name in next(rows, [])]
            if not {"imageid", "wkt_pix"} <= set(header):
                raise UserError(
                    f"{path} does not start with SpaceNet's columns ImageId,WKT_Pix. "
                    "Give that table, or roads as GeoJSON."
                )
            for row in (row for row in rows if "".join(row).strip()):
                feature = Feature(shapely.from_wkt(row[header.index("wkt_pix")]), {})
                name = row[header.index("imageid")].strip()
                name = name.removeprefix("'") if FORMULA.match(name) else name
                images.setdefault(name, []).append(feature)
        except (csv.Error, IndexError, shapely.errors.ShapelyError) as error:
            raise UserError(
                f"line {rows.line_num} of {path} is not an image's name and a quoted LINESTRING "
                f"({error}). Correct or remove it."
            ) from None
    lines = {
        name: [line for *_, line in to_lines(path, own, False)] for name, own in images.items()
    }
    return {name: node(own, in_degrees=False)[0] for name, own in lines.items()}


def read_tables(tables: list[Path]) -> dict[str, Lines]:
    """Return each image's rows in SpaceNet's tables, by its `pairing_key`."""
    rows: dict[str, Lines] = {}
    for name, lines in (pair for table in tables for pair in read_pixel_csv(table).items()):
        rows.setdefault(pairing_key(name), []).extend(lines)
    return rows


def in_scene(lines: Lines, scene: Scene) -> Lines:
    """Convert an image's rows to the pixels of its scene."""
    lines = [line / _csv_scale(scene) for line in lines]
    if any((line > np.add(scene.source_size, 1)).any() for line in lines):
        raise UserError(
            f"the CSV's roads run beyond the {scene.source_size} pixels of {scene.name}, so they "
            "were drawn on an image of another size. Give that image, or roads as GeoJSON."
        )
    return scene.from_source(lines)


def rows_as_layer(path: Path, lines: Lines, scene: Scene) -> VectorLayer:
    """Return an image's rows as a file of its own would hold them."""
    shapes = to_shapely(transformed(in_scene(lines, scene), partial(from_scene, scene)))
    held = [Feature(shape, {}, key) for key, shape in enumerate(shapes)]
    return VectorLayer(path, crs=scene.crs and LONLAT, held=held, is_noded=True)


def write_pixel_csv(path: Path, export: Export) -> None:
    # The table has no room for a seal, so that goes beside it, under GDAL's types for its columns.
    path.with_suffix(".csvt").write_text(f"String,String\n{UNSEALED}\n")
    with path.open("w", encoding="utf-8", newline="") as file:
        table, roads = csv.writer(file, lineterminator="\n"), iter(export.new)
        table.writerow(["ImageId", "WKT_Pix"])
        for scene, number in export.counts.items():
            chip = SPACENET_CHIP.search(name := Path(scene.name).stem)
            shapes = to_shapely([road.line * _csv_scale(scene) for road in islice(roads, number)])
            texts = shapely.to_wkt(shapes, PIXEL_DECIMALS).tolist() or ["LINESTRING EMPTY"]
            name = FORMULA.sub("'", "_".join(chip.groups()) if chip else name)
            table.writerows([name, text] for text in texts)


def _csv_scale(scene: Scene) -> int:
    """Return the table's pixels to one of the image's: it counts those of the sharpest bands."""
    is_small = tuple(scene.source_size) == MULTISPECTRAL_SIZE
    return MULTISPECTRAL_SCALE if is_small and SPACENET_CHIP.search(Path(scene.name).stem) else 1


BROKEN = (AttributeError, LookupError, TypeError, ValueError, shapely.errors.ShapelyError)


def open_json(path: Path) -> list[VectorLayer]:
    """Open GeoJSON, whole or a feature on each line, or Overpass's JSON. GDAL reads the others."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")
    with suppress(json.JSONDecodeError, AttributeError):
        if path.suffix.lower() == ".geojsonl":
            items = [json.loads(line.strip("\x1e")) for line in text.split("\n") if line.strip()]
            document: Any = {"type": "FeatureCollection", "features": items}
        elif "elements" in (document := json.loads(text)):
            return [OsmLayer(path, overpass_xml(document["elements"]))]
        if document.get("type", "Topology") != "Topology":  # ESRI's JSON has no type
            layer = _layer(path, document)
            if "\ufffd" in text and "\ufffd".encode() not in content:
                layer.text_fault = "is not UTF-8, as GeoJSON must be. Save it as that"
            return [layer]
    return open_gdal(path)


def _layer(path: Path, document: dict[str, Any]) -> VectorLayer:
    items = document.get("features", [document]) or ()
    held = [_feature(item or {}, key) for key, item in enumerate(items)]
    name = ((document.get("crs") or {}).get("properties") or {}).get("name") or "CRS84"
    is_plain = name.endswith(("CRS84", "CRS84h", ":4326", ":4979"))
    crs, generator = LONLAT if is_plain else CRS.from_user_input(name), document.get("generator")
    return VectorLayer(path, crs=crs, held=held, generator=str(generator), plain_geojson=is_plain)


def _feature(item: dict[str, Any], key: int) -> Feature:
    """A geometry that cannot be read as it is stays among the members, to be written back."""
    members: Any = (
        {"geometry": item} if "coordinates" in item or "geometries" in item else dict(item)
    )
    members.pop("type", None)
    values, geometry = members.pop("properties", None) or {}, members.pop("geometry", None)
    with suppress(*BROKEN):
        return Feature(shape(geometry), values, key, members)
    members["geometry"] = geometry
    with suppress(*BROKEN):  # some of its vertices have a height, or a time
        flat = geometry | {"coordinates": _flat(geometry["coordinates"])}
        return Feature(shape(flat), values, key, members)
    return Feature(None, values, key, members)


def _flat(coordinates: list[Any]) -> list[Any]:
    return list(map(_flat, coordinates)) if isinstance(coordinates[0], list) else coordinates[:2]


def as_geojson(part: SceneRoads) -> dict[str, Any]:
    features = [_item(row) for row, _ in Export([part], part.scene.crs and LONLAT).rows()]
    return {"type": "FeatureCollection", "generator": GENERATOR, "features": features}


def write_geojson(path: Path, export: Export) -> None:
    def text(value: Any) -> str:
        export.lost[AS_TEXT] += 1
        return as_text(value)

    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type": "FeatureCollection", "generator": "{export.generator}"')
        file.write(', "features": [')
        for number, (row, _) in enumerate(export.rows()):
            file.write(f"{',' if number else ''}\n{json.dumps(_item(row), default=text)}")
        file.write("\n]}\n")


def _item(row: Feature) -> dict[str, Any]:
    values = {name: value if value == value else None for name, value in row.values.items()}  # NaN
    geometry = None if row.geometry is None else json.loads(shapely.to_geojson(row.geometry))
    return {"type": "Feature", "properties": values, "geometry": geometry, **row.members}
