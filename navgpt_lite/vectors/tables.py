"""Formats with a row for each feature: GeoJSON, those of GDAL, GeoParquet, and SpaceNet's CSV."""

import csv
import json
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, repeat
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pyproj
import shapely
from more_itertools import chunked
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, on_earth, reproject_shape
from navgpt_lite.imagery.pairing import SPACENET_CHIP, pairing_key
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.roads.geometry import Box, to_shapely
from navgpt_lite.roads.types import Lines
from navgpt_lite.terminal import log
from navgpt_lite.vectors.export import BATCH_FEATURES, Export, SceneRoads, Spool
from navgpt_lite.vectors.layers import Feature, VectorLayer, as_text, node, to_lines
from navgpt_lite.vectors.osm import OsmLayer, overpass_xml
from navgpt_lite.vectors.signature import GENERATOR, UNSEALED

BROKEN = (AttributeError, LookupError, TypeError, ValueError, shapely.errors.ShapelyError)
AS_TEXT = "value(s) in their own type, so they are text"
DRIVERS = {
    ".gpkg": {"driver": "GPKG", "VERSION": "1.2"},  # GDAL before 3.7 warns of version 1.4
    ".shp": {"driver": "ESRI Shapefile", "encoding": "UTF-8"},
    ".fgb": {"driver": "FlatGeobuf", "SPATIAL_INDEX": "NO"},  # an index would reorder the roads
}
# The types that a format cannot hold, as Arrow names them, and shapely's ids of the shapes it can.
NESTED = ("list", "large_list", "fixed_size_list", "struct", "map")
UNFIT = (*NESTED, "null", "time32", "time64", "duration")
UNFIT_TYPES = {".gpkg": UNFIT, ".fgb": UNFIT, ".shp": (*UNFIT, "binary", "timestamp")}
SHAPES = {".shp": (-1, 1, 5), ".fgb": range(8)}
MAX_COLUMNS = 250  # a Shapefile holds 255, and an extract of OpenStreetMap has thousands of tags
ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), type(None): pa.null()}
FORMULA = re.compile(r"^(?='*[-=+@\t\r])")  # a spreadsheet would run such a name
MULTISPECTRAL_SIZE, MULTISPECTRAL_SCALE = (325, 325), 4


def open_json(path: Path) -> list[VectorLayer]:
    """Open GeoJSON or Overpass's JSON. GDAL would change values that look like dates."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")
    document: Any = {}
    if path.suffix.lower() == ".geojsonl":  # GDAL would skip a damaged line in silence
        records = text.split("\x1e" if "\x1e" in text else "\n")
        items = [json.loads(record) for record in records if record.strip()]
        document = {"type": "FeatureCollection", "features": items}
    with suppress(json.JSONDecodeError):
        document = document or json.loads(text)
    if "elements" in document:
        return [OsmLayer(path, overpass_xml(document["elements"]))]
    if "type" not in document or document["type"] == "Topology":
        return open_gdal(path)  # ESRI's JSON, TopoJSON, or JSON with comments
    name = ((document.get("crs") or {}).get("properties") or {}).get("name") or "CRS84"
    layer = VectorLayer(path, generator=str(document.get("generator")))
    layer.plain_geojson = name.endswith(("CRS84", "CRS84h", ":4326", ":4979"))
    layer.crs = LONLAT if layer.plain_geojson else CRS.from_user_input(name)
    items = document.get("features", [document]) or []
    layer.held = [_from_geojson(item or {}, key) for key, item in enumerate(items)]
    if "\ufffd" in text and "\ufffd".encode() not in content:
        layer.text_fault = "is not UTF-8, as GeoJSON must be. Save it as that"
    return [layer]


def _from_geojson(item: dict[str, Any], key: int) -> Feature:
    """A geometry that cannot be read as it is stays among the members, to be written back."""
    item = {"geometry": item} if "coordinates" in item or "geometries" in item else item
    values, geometry = item.get("properties") or {}, item.get("geometry") or {}
    members = {k: v for k, v in item.items() if k not in ("type", "properties", "geometry")}
    with suppress(*BROKEN):
        return Feature(shapely.geometry.shape(geometry), values, key, members)
    members["geometry"], shape = geometry or None, None
    with suppress(*BROKEN):  # some of its vertices have a height, or a time
        shape = shapely.geometry.shape(geometry | {"coordinates": _flat(geometry["coordinates"])})
    return Feature(shape, values, key, members)


def _flat(coordinates: list[Any]) -> list[Any]:
    return list(map(_flat, coordinates)) if isinstance(coordinates[0], list) else coordinates[:2]


def _to_geojson(row: Feature) -> dict[str, Any]:
    values = {name: value if value == value else None for name, value in row.values.items()}  # NaN
    geometry = None if row.geometry is None else json.loads(shapely.to_geojson(row.geometry))
    return {"type": "Feature", "properties": values, "geometry": geometry, **row.members}


def as_geojson(part: SceneRoads) -> dict[str, Any]:
    features = [_to_geojson(row) for row, _ in Export([part], part.scene.crs and LONLAT).rows()]
    return {"type": "FeatureCollection", "generator": GENERATOR, "features": features}


def write_geojson(path: Path, export: Export) -> None:
    def text(value: Any) -> str:
        export.lost[AS_TEXT] += 1
        return as_text(value)

    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type": "FeatureCollection", "generator": "{export.generator}"')
        file.write(', "features": [')
        for number, (row, _) in enumerate(export.rows()):
            file.write(f"{',' if number else ''}\n{json.dumps(_to_geojson(row), default=text)}")
        file.write("\n]}\n")


def open_gdal(path: Path) -> list[VectorLayer]:
    name = str(path.absolute())
    # pyogrio takes what is before a ! for an archive, unless the path is in GDAL's own form.
    datasets = [f"/vsisubfile/0,{name}" if "!" in name else name]
    if path.suffix.lower() == ".zip":  # GDAL does not look into its folders
        with zipfile.ZipFile(path) as archive:
            members = [m for m in map(PurePosixPath, archive.namelist()) if m.name[:1] != "."]
        inner = {m.parent.parts for m in members if m.suffix.lower() in (".shp", ".gdbtable")}
        inner |= {m.parts for m in members if m.suffix.lower() in (".gpkg", ".geojson", ".fgb")}
        datasets = ["/".join([f"/vsizip/{name}", *parts]) for parts in sorted(inner) or [()]]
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
                log.warning(f"Read {self.path} as Latin-1, as its encoding is not UTF-8. {advice}.")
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
            self.columns = {one.name: getattr(one.type, "storage_type", one.type) for one in fields}
            for batch in batches if info["driver"] == "ESRI Shapefile" else ():
                batch.validate(full=True)  # with no .cpg, its text is taken for UTF-8
        if self.path.suffix.lower() == ".shp" and self.path.is_file():
            # A stream of Arrow passes in silence over what a truncated .dbf or .shp lacks.
            last = max(0, info["features"] - 1)
            pyogrio.raw.read(*self._source, skip_features=last, **self._options)
            if 2 * np.fromfile(self.path, ">i4", 7)[6].item() > self.path.stat().st_size:
                raise EOFError("it is shorter than its header says")
            if (about := self.path.with_suffix(".shp.xml")).is_file():
                self.generator = about.read_text("latin-1").partition("</tool>")[0]

    def features(self, near: Box | None = None) -> Iterator[Feature]:
        if not self.kind:
            raise UserError(f"layer {self.name} of {self.path} has no geometry. Give lines.")
        columns = np.arange(len(self.columns)) + (not self.id_column)
        with self._stream(bbox=_box(near, self.crs, self._info["total_bounds"])) as (meta, batches):
            for batch in batches:
                wkb = batch[meta["geometry_name"] or "wkb_geometry"].to_pylist()
                rows = batch.select(columns.tolist()).to_pylist() or repeat({})
                keys = batch[0].to_pylist()
                try:
                    shapes = shapely.from_wkb(wkb, on_invalid="ignore")
                except NotImplementedError:  # arcs, which pyogrio's other reader turns into lines
                    wkb = pyogrio.raw.read(*self._source, fids=keys, columns=[], **self._options)[2]
                    shapes = shapely.from_wkb(wkb, on_invalid="ignore")
                    self.losses["layer's arcs, so they are lines"] = 1
                yield from map(Feature, shapes, rows, keys)

    def _passing(self, rows: Mapping[int, dict[str, Any]]) -> Collection[int]:
        with self._stream(where=self.where, read_geometry=False) as (_, batches):
            return {key for batch in batches for key in batch[0].to_pylist()}

    def _stream(self, **options: Any) -> Any:
        """Open the layer as batches whose first column is GDAL's number of each feature."""
        options |= {"return_fids": True, "use_pyarrow": True, "batch_size": BATCH_FEATURES}
        return pyogrio.open_arrow(*self._source, **self._options, **options)


class ParquetLayer(VectorLayer):
    def __init__(self, path: Path) -> None:
        metadata = pq.read_metadata(path).metadata or {}
        geo = json.loads(metadata.get(b"geo", "{}"))
        self._primary = geo.get("primary_column")
        self._about = geo.get("columns", {}).get(self._primary, {})
        if self._about.get("encoding") != "WKB":
            raise UserError(f"{path} is not GeoParquet with WKB geometry. Export it as that.")
        crs = self._about.get("crs", "EPSG:4326")
        super().__init__(path, crs=crs and CRS.from_user_input(crs))
        self.columns = {x.name: x.type for x in pq.read_schema(path) if x.name != self._primary}
        self.generator = metadata.get(b"generator", b"").decode()

    def features(self, near: Box | None = None) -> Iterator[Feature]:
        box, start = _box(near, self.crs, self._about.get("bbox")), 0
        with pq.ParquetFile(self.path) as file:
            for batch in file.iter_batches(BATCH_FEATURES):
                shapes = shapely.from_wkb(batch[self._primary].to_pylist(), on_invalid="ignore")
                rows = np.arange(len(batch))
                rows = rows[shapely.intersects(shapes, shapely.box(*box))] if box else rows
                values = batch.take(rows).select(list(self.columns)).to_pylist() or repeat({})
                yield from map(Feature, shapes[rows], values, (rows + start).tolist())
                start += len(batch)


def _box(near: Box | None, crs: CRS | None, bounds: Sequence[float] | None) -> Box | None:
    """Return `near` in a layer's CRS, or None where a box could miss features beyond 180°."""
    if not (near and crs and on_earth(crs)) or (crs.is_geographic and bounds and bounds[2] > 180):
        return None
    area = reproject_shape(shapely.box(*near), LONLAT, crs)
    return area.bounds if area else None


def write_gdal(path: Path, export: Export) -> None:
    options, is_shapefile = dict(DRIVERS[path.suffix]), path.suffix == ".shp"
    taken = {"fid", "geom"} if path.suffix == ".gpkg" else set()  # names of its own columns
    if taken and len(export.layers) == 1 and (key := export.layers[0].id_column):
        options["FID"], taken = key, {"geom"}  # its features keep their ids
    table = _Table(export, path.suffix, taken)
    flat = {kind.removesuffix(" Z") for kind in table.kinds}
    has_z, is_mixed = flat != table.kinds, len(flat) > 1 and not is_shapefile
    needs_z = has_z and path.suffix == ".fgb"  # it has heights for all features, or for none
    export.lost["set of heights, as its kinds of geometry are mixed"] = needs_z and is_mixed
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.filterwarnings("ignore", "'crs' was not provided")  # pixels have none
        pyogrio.write_arrow(
            pa.RecordBatchReader.from_batches(table.schema, table.batches(needs_z)),
            path,
            layer="roads",
            geometry_name="geometry",
            geometry_type="Unknown" if is_mixed else min(flat, default="LineString") + " Z" * has_z,
            crs=export.crs and export.crs.to_wkt(),
            layer_metadata=None if is_shapefile else {"generator": export.generator},
            **options,
        )
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        log.warning(message)  # a Shapefile shortens names and text
    if is_shapefile:
        about = f"<metadata><tool>{export.generator}</tool></metadata>\n"
        path.with_suffix(".shp.xml").write_text(about)
    written = pyogrio.raw.read(path, columns=[], read_geometry=False, return_fids=True)[1]
    if len(written) < table.rows.count:  # GDAL does not notice every write that fails
        raise RuntimeError("it was cut short")


def write_geoparquet(path: Path, export: Export) -> None:
    table = _Table(export, ".parquet", set())
    column: dict[str, Any] = {"encoding": "WKB", "geometry_types": sorted(table.kinds)}
    if export.crs != LONLAT:
        column["crs"] = export.crs and pyproj.CRS(export.crs).to_json_dict()
    geo = {"version": "1.0.0", "primary_column": "geometry", "columns": {"geometry": column}}
    with pq.ParquetWriter(path, table.schema.with_metadata({"geo": json.dumps(geo)})) as file:
        for batch in table.batches():
            file.write_batch(batch)
        file.add_key_value_metadata({"generator": export.generator})


class _Table:
    """An export's rows as Arrow. They wait on disk until all of their columns are known."""

    def __init__(self, export: Export, suffix: str, taken: set[str]) -> None:
        self._export, self._suffix = export, suffix
        self.kinds: set[str] = set()  # of its geometries
        self._seen = {name: {pa.float64()} for name in (export.length_name, "confidence")}
        self.rows = Spool(self._rows())
        self._types = {name: self._unified(types) for name, types in self._seen.items()}
        fields = [pa.field("geometry", pa.binary())]
        for name, kind in self._types.items():
            while name.lower() in {*taken, *(one.name.lower() for one in fields)}:
                name += "_"  # most formats ignore the case of names
            fields.insert(-1, pa.field(name, kind))
        self.schema = pa.schema(fields)

    def batches(self, needs_z: bool = False) -> Iterator[pa.RecordBatch]:
        texts = {name for name, kind in self._types.items() if kind == pa.string()}
        for some in chunked(self.rows, BATCH_FEATURES):
            rows, shapes = zip(*some, strict=True)
            for row in rows:
                unfit = [name for name in texts & row.keys() if not isinstance(row[name], str)]
                self._export.lost[AS_TEXT] += len(unfit)
                row.update({name: as_text(row[name]) for name in unfit})
            wkb = shapely.to_wkb(shapely.force_3d(shapes) if needs_z else shapes, flavor="iso")
            columns = pa.array(rows, pa.struct(self._types)).flatten()
            yield pa.record_batch([*columns, wkb], self.schema)

    def _rows(self) -> Iterator[tuple[dict[str, Any], shapely.Geometry | None]]:
        shapes = SHAPES.get(self._suffix)
        for row, declared in self._export.rows():
            if shapes and shapely.get_type_id(row.geometry or None) not in shapes:
                self._export.lost["feature(s) with another kind of geometry, or none"] += 1
                continue
            if row.geometry:
                self.kinds.add(row.geometry.geom_type + " Z" * row.geometry.has_z)
            members = {k: v for k, v in row.members.items() if k not in ("geometry", "bbox")}
            values = {k + "_" * (k in row.values): v for k, v in members.items()} | dict(row.values)
            for name, value in list(values.items()):
                has_room = len(self._seen) < MAX_COLUMNS or values.get("status") == "new"
                if has_room or name in self._seen or declared.get(name):
                    self._seen.setdefault(name, set()).add(declared.get(name) or _arrow_type(value))
                elif values.pop(name) is not None:
                    self._export.lost["value(s) in columns, so they share other_tags"] += 1
                    tag = f'"{name}"=>{json.dumps(as_text(value), ensure_ascii=False)}'  # as GDAL's
                    values["other_tags"] = f"{values.get('other_tags') or ''},{tag}".lstrip(",")
                    self._seen["other_tags"] = {pa.string()}
            yield {k: v for k, v in values.items() if v is not None}, row.geometry

    def _unified(self, types: set[pa.DataType]) -> pa.DataType:
        """Return the type that holds all of `types`, which is text if no other does."""
        with suppress(TypeError, ValueError):
            schemas = [pa.schema({"": kind}) for kind in types]
            (kind,) = pa.unify_schemas(schemas, promote_options="permissive").types
            if not str(kind).startswith(UNFIT_TYPES.get(self._suffix, ())):
                return kind
        return pa.string()


def _arrow_type(value: Any) -> pa.DataType:
    is_huge = isinstance(value, int) and abs(value) >= 2**63
    return pa.string() if is_huge else ARROW_TYPES.get(type(value), pa.string())


def read_pixel_csv(path: Path) -> dict[str, Lines]:
    """Read SpaceNet's `ImageId,WKT_Pix`: the roads of many images, each in that image's pixels."""
    text = path.read_text("utf-8-sig", "replace").splitlines() or [""]
    rows = csv.reader(text, delimiter=max(",;\t", key=text[0].count))  # as a spreadsheet saved it
    images: dict[str, list[Feature]] = {}
    try:
        header = [name.strip().lower() for name in next(rows)]
        ids, shapes = header.index("imageid"), header.index("wkt_pix")
        for row in (row for row in rows if "".join(row).strip()):
            name = row[ids].removeprefix("'") if FORMULA.match(row[ids]) else row[ids]
            images.setdefault(name.strip(), []).append(Feature(shapely.from_wkt(row[shapes]), {}))
    except (csv.Error, *BROKEN) as error:
        raise UserError(
            f"line {rows.line_num} of {path} is not as in SpaceNet's tables ({error}). They start "
            "with ImageId,WKT_Pix, and each row has an image's name and a quoted LINESTRING."
        ) from None
    lines = {name: [x for *_, x in to_lines(path, own)] for name, own in images.items()}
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
    shapes = to_shapely([scene.to_map(line) for line in in_scene(lines, scene)])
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
            name = FORMULA.sub("'", "_".join(chip.groups()) if chip else name)
            shapes = to_shapely([road.line * _csv_scale(scene) for road in islice(roads, number)])
            texts = shapely.to_wkt(shapes).tolist() or ["LINESTRING EMPTY"]
            table.writerows([name, text] for text in texts)


def _csv_scale(scene: Scene) -> int:
    """Return the table's pixels to one of the image's: it counts those of the sharpest bands."""
    is_small = tuple(scene.source_size) == MULTISPECTRAL_SIZE
    return MULTISPECTRAL_SCALE if is_small and SPACENET_CHIP.search(Path(scene.name).stem) else 1
