"""One split of a dataset, read in place from its Parquet files."""

import hashlib
import io
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from navgpt_lite.errors import UserError
from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.road import Road
from navgpt_lite.roads.sample import Sample
from navgpt_lite.roads.tile import Pixels


class Tiles:
    """The tiles of one split. Only `image` decodes pixels."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self._groups: list[tuple[pq.ParquetFile, int]] = []
        self._starts = [0]  # the first row of each group
        self._last: tuple[int, pa.ChunkedArray] = (-1, None)
        self.ids: list[str] = []
        self._labels: list[pa.Table] = []
        for path in files:
            try:
                file = pq.ParquetFile(path)
                names = file.schema_arrow.names
                # A dataset from elsewhere may have only the paper's captions.
                columns = {"roads", "attributes"} & set(names) if "roads" in names else {"caption"}
                labels = file.read(["image_id", *columns])
                self.ids += map(str, labels["image_id"].to_pylist())
                self._labels.append(labels.select(sorted(columns)))
            except (pa.ArrowException, KeyError) as error:
                raise UserError(
                    f"{path} is damaged, or lacks the columns image_id and caption ({error}). "
                    "Make it again with `navgpt-lite build`."
                ) from None
            for group in range(file.num_row_groups):
                self._groups.append((file, group))
                self._starts.append(self._starts[-1] + file.metadata.row_group(group).num_rows)

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tiles, (self._files,)

    @cached_property
    def samples(self) -> list[Sample]:
        labels = (label for table in self._labels for label in table.to_pylist())
        return [self._sample(*pair) for pair in zip(self.ids, labels, strict=True)]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the split's content."""
        return hashlib.sha256("".join(map(file_digest, self._files)).encode()).hexdigest()[:16]

    def image(self, index: int) -> Pixels:
        index = range(len(self))[index]
        wanted = bisect_right(self._starts, index) - 1
        held, images = self._last
        if held != wanted:
            file, group = self._groups[wanted]
            images = file.read_row_group(group, ["image"], use_threads=False)["image"]
            self._last = wanted, images
        encoded = images[index - self._starts[wanted]]["bytes"].as_py()
        return np.array(Image.open(io.BytesIO(encoded)).convert("RGB"))

    def _sample(self, image_id: str, label: dict[str, Any]) -> Sample:
        if "roads" in label:
            lines = label["roads"] or []
            values: Iterable[dict[str, Any]] = chain(label.get("attributes") or [], repeat({}))
            roads = [
                Road(np.array(line, float), 1.0, {k: v for k, v in own.items() if v is not None})
                for line, own in zip(lines, values, strict=False)
            ]
            return Sample(roads, unlocated=label["roads"] is None)
        try:
            return parse_caption(label["caption"] or "")
        except UserError as error:
            raise UserError(f"tile {image_id!r} of {self._files[0].parent}: {error}") from None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
