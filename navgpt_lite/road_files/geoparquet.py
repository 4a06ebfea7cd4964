"""GeoParquet, through pyarrow: the GDAL in pyogrio's wheels lacks it."""

import json
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import shapely
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.road_files.layer import SAMPLE_FEATURES, Layer, box_in
from navgpt_lite.road_files.signature import UNSEALED
from navgpt_lite.roads.geometry import Box


def read_geoparquet(path: Path, near: Box | None) -> Layer:
    """Read the features `near`, or else a sample of the others."""
    with pq.ParquetFile(path) as file:
        geo = json.loads((file.metadata.metadata or {}).get(b"geo", "{}"))
        name = geo.get("primary_column")
        column = geo.get("columns", {}).get(name, {})
        if column.get("encoding") != "WKB":
            raise UserError(f"{path} is not GeoParquet with WKB geometry. Export it as that.")
        stated = column.get("crs", "EPSG:4326")
        crs = stated and CRS.from_user_input(
            stated if isinstance(stated, str) else json.dumps(stated)
        )
        box = box_in(crs, near, column.get("bbox"))

        def shapes(table: pa.Table | pa.RecordBatch) -> shapely.Geometry:
            return shapely.from_wkb(table[name].to_pylist(), on_invalid="ignore")

        batches = [
            batch.filter(shapely.intersects(shapes(batch), shapely.box(*box))) if box else batch
            for batch in file.iter_batches()
        ]
        if not sum(map(len, batches)):
            batches = list(islice(file.iter_batches(SAMPLE_FEATURES), 1))
        table = pa.Table.from_batches(batches, file.schema_arrow)
    return Layer(shapes(table), table.drop_columns(name).to_pydict(), crs)


def write_geoparquet(path: Path, batches: pa.RecordBatchReader, lonlat: bool) -> None:
    column = {"encoding": "WKB", "geometry_types": ["LineString"]} | (
        {} if lonlat else {"crs": None}
    )
    geo = {"version": "1.0.0", "primary_column": "geometry", "columns": {"geometry": column}}
    with pq.ParquetWriter(path, batches.schema.with_metadata({"geo": json.dumps(geo)})) as file:
        for batch in batches:
            file.write_batch(batch)
        file.add_key_value_metadata({"generator": UNSEALED})
