"""Roads on their way into a file. They wait on disk, so that memory does not grow with them."""

import pickle
import sqlite3
from collections.abc import Iterator

import pyarrow as pa
import shapely
from more_itertools import chunked

from navgpt_lite.roads.geometry import to_shapely
from navgpt_lite.roads.road import Road, lines_of

BATCH_ROADS = 2000
STORAGE_NAMES = ("fid", "geom", "geometry")  # of a table's own columns


class RoadTable:
    """Can be read many times, and knows its columns: the roads' attributes."""

    def __init__(self) -> None:
        self.columns: dict[str, set[type]] = {}
        self._store = sqlite3.connect("", check_same_thread=False)  # a temporary file
        self._store.execute("CREATE TABLE roads (rank, road)")

    def add(self, road: Road, rank: float = 0) -> None:
        """Roads come back by rank, and then in the order given."""
        for name, value in road.attributes.items():
            self.columns.setdefault(name, set()).add(type(value))
        self._store.execute("INSERT INTO roads VALUES (?, ?)", (rank, pickle.dumps(road)))

    def __iter__(self) -> Iterator[Road]:
        rows = self._store.execute("SELECT road FROM roads ORDER BY rank, rowid")
        return (pickle.loads(road) for (road,) in rows)

    def close(self) -> None:
        self._store.close()

    def batches(self) -> pa.RecordBatchReader:
        """Return the roads as Arrow with WKB geometry."""
        fields, taken = {}, set(STORAGE_NAMES)
        for name, kinds in self.columns.items():
            stored = name
            while stored.lower() in taken:  # most formats ignore case
                stored += "_"
            taken.add(stored.lower())
            fields[name] = pa.field(stored, _arrow_type(kinds))
        schema = pa.schema([*fields.values(), pa.field("geometry", pa.binary())])

        def batch(some: list[Road]) -> pa.RecordBatch:
            columns = []
            for name, field in fields.items():
                values = [road.attributes.get(name) for road in some]
                is_text = field.type == pa.string()
                columns.append([str(v) if is_text and v is not None else v for v in values])
            return pa.record_batch([*columns, shapely.to_wkb(to_shapely(lines_of(some)))], schema)

        return pa.RecordBatchReader.from_batches(schema, map(batch, chunked(self, BATCH_ROADS)))


def _arrow_type(kinds: set[type]) -> pa.DataType:
    if kinds == {bool}:
        return pa.bool_()
    if kinds == {int}:
        return pa.int64()
    return pa.float64() if kinds <= {int, float} else pa.string()
