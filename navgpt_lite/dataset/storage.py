"""The dataset folder: a Parquet file for each split, a card that `datasets` reads, and a manifest.

It is read in place, so that nothing cached can outlive a rebuild, and without GDAL, so that
training runs on a bare GPU image.
"""

import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import chain, count, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from more_itertools import chunked, map_reduce
from PIL import Image, ImageDraw

from navgpt_lite.dataset import massachusetts
from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.overlay import overlay
from navgpt_lite.roads.types import LabelSpec, Pixels, Road, Roads, Sample, TileSpec, Value

Row = dict[str, Any]
Rows = Iterable[tuple[str, Row]]  # each with the name of its split

FORMAT_VERSION = 2  # 1 had no attributes, and no `labels` in its manifest
SPLITS = ("train", "validation", "test")
MANIFEST, CARD, CONTACT_SHEET = "navgpt_dataset.json", "README.md", "contact_sheet.png"
SPLIT_FILES, DIGEST_FILES = "data/*.parquet", f"data/*-{'[0-9a-f]' * 16}.parquet"
OUR_FILES = (MANIFEST, CARD, CONTACT_SHEET, "data", DIGEST_FILES, ".DS_Store")
GROUP_PIXELS = 500_000  # reading one tile reads its whole row group
PARQUET_OPTIONS = {"use_dictionary": False, "write_statistics": False}
SHEET_COLUMNS, CELL_PX, LABEL_PX, GAP_PX = 6, 224, 20, 4


class Tiles:
    """The tiles of one split. Only `image` decodes pixels."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self._read_group = lru_cache(1)(partial(pq.ParquetFile.read_row_group, use_threads=False))
        self._places: list[tuple[pq.ParquetFile, int, int]] = []  # each tile's file, group and row
        self._labels: list[pa.Table] = []
        for path in files:
            try:
                file = pq.ParquetFile(path)
                if absent := {"image_id", "image", "roads"} - set(file.schema_arrow.names):
                    raise ValueError(f"it has no column {min(absent)}")
                self._labels.append(file.read(["image_id", "roads", "attributes"]))
            except (pa.ArrowException, OSError, ValueError) as error:
                raise UserError(f"{path} is damaged ({error}). Build the dataset again.") from None
            for group in range(file.num_row_groups):
                rows = range(file.metadata.row_group(group).num_rows)
                self._places += [(file, group, row) for row in rows]
        self.ids = [str(name) for table in self._labels for name in table["image_id"].to_pylist()]

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def samples(self) -> list[Sample]:
        return [_sample(row) for table in self._labels for row in table.to_pylist()]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the split's content."""
        return hashlib.sha256("".join(map(_digest, self._files)).encode()).hexdigest()[:16]

    def image(self, index: int) -> Pixels:
        file, group, row = self._places[index]
        encoded = self._read_group(file, group, ("image",))["image"][row]["bytes"].as_py()
        return np.array(Image.open(io.BytesIO(encoded)).convert("RGB"))


def _sample(row: Row) -> Sample:
    roads = [
        Road(np.array(line, float), 1.0, {k: v for k, v in (own or {}).items() if v is not None})
        for line, own in zip_longest(row["roads"] or [], row.get("attributes") or [])
    ]
    return Sample(roads, unlocated=row["roads"] is None)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class TileDataset:
    name: str  # the path or Hub id, as given
    tile: TileSpec
    labels: LabelSpec
    files: dict[str, list[Path]]
    provenance: tuple[str, ...] = ()  # the `Scene.provenance` of all that it trains on

    @property
    def splits(self) -> list[str]:
        return list(self.files)

    def split(self, name: str) -> Tiles:
        if name not in self.files:
            raise UserError(
                f"{self.name} has no split {name!r}. Its splits: {', '.join(self.splits)}. "
                "Choose one with --split, or build from more ground."
            )
        return Tiles(self.files[name])


def is_massachusetts(path: str | Path) -> bool:
    """Say whether `path` names that public dataset, and not a built one in a folder so named."""
    return bool(massachusetts.NAME.fullmatch(str(path))) and not any(Path(path).glob(SPLIT_FILES))


def open_dataset(path: str | Path, needed: Sequence[str] = SPLITS) -> TileDataset:
    """Open a folder made by `build`, a dataset on the Hub by its id, or `massachusetts`.

    Of that last one, only the `needed` splits are fetched and built.
    """
    name, folders = str(path), [Path(path).expanduser()]
    if is_massachusetts(name):
        folders = massachusetts.split_folders(name, needed)
    elif name.count("/") == 1 and not folders[0].parent.is_dir():
        folders = [_download(name)]
    if not (files := _split_files(folders)):
        raise UserError(
            f"there is no dataset at {name}, which would have data/SPLIT-*.parquet. "
            "Check the path, or make the dataset with `navgpt-lite build`."
        )
    if not (manifest := folders[0] / MANIFEST).exists():  # `push_to_hub` uploads only the tiles
        tiles = Tiles(list(chain(*files.values())))
        values = attribute_values(road for sample in tiles.samples for road in sample.roads)
        return TileDataset(name, TileSpec(len(tiles.image(0))), LabelSpec(values), files)
    try:
        about = json.loads(manifest.read_bytes())
        if about["format_version"] <= FORMAT_VERSION:
            tile, labels = TileSpec(**about["tile"]), LabelSpec(**about.get("labels", {}))
            values = {key: tuple(own) for key, own in dict(labels.attributes).items()}
            provenance = tuple(about.get("provenance", ()))
            return TileDataset(name, tile, replace(labels, attributes=values), files, provenance)
    except (ValueError, KeyError, TypeError, RecursionError, UserError) as error:
        raise UserError(f"{manifest} is damaged ({error}). Build the dataset again.") from None
    raise UserError(
        f"{manifest} has format_version {about['format_version']}, and this navgpt_lite "
        f"reads up to {FORMAT_VERSION}. Upgrade navgpt_lite."
    )


def _split_files(folders: list[Path]) -> dict[str, list[Path]]:
    """Return each split's files, with the usual splits first."""
    paths = sorted(file for folder in folders for file in folder.glob(SPLIT_FILES))
    found = map_reduce(paths, lambda file: file.stem.partition("-")[0])
    return {split: found[split] for split in (*SPLITS, *found) if split in found}


def _download(repo_id: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        wanted = [MANIFEST, SPLIT_FILES]
        return Path(snapshot_download(repo_id, repo_type="dataset", allow_patterns=wanted))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{repo_id} is neither a folder nor a dataset that the Hub will give "
            f"({type(error).__name__}). Check the name. For a private one, run `hf auth login`."
        ) from None


def attribute_values(roads: Iterable[Road]) -> dict[str, tuple[Value, ...]]:
    """Return the values that each attribute takes on `roads`, in order."""
    pairs = (pair for road in roads for pair in road.attributes.items())
    found = map_reduce(pairs, itemgetter(0), itemgetter(1), set)
    return {name: tuple(sorted(values, key=str)) for name, values in found.items()}


def make_row(image_id: str, pixels: Pixels, sample: Sample, source: str) -> Row:
    encoded = io.BytesIO()
    # At its lowest effort, lossless WebP is both faster and smaller than PNG.
    Image.fromarray(pixels).save(encoded, "WEBP", lossless=True, method=0, quality=0)
    lines = [road.line.astype(int).tolist() for road in sample.roads]
    return {
        "image_id": image_id,
        "image": {"bytes": encoded.getvalue(), "path": None},
        "caption": write_caption(sample),
        "roads": None if sample.unlocated else lines,
        "attributes": [dict(road.attributes) for road in sample.roads],
        "source": source,
    }


def check_replaceable(out: Path) -> None:
    """Refuse an `out` that holds anything but an earlier dataset, as it was written."""
    ours = {path for pattern in OUR_FILES for path in out.glob(pattern)}
    with suppress(OSError, ValueError, LookupError, TypeError):  # there is nothing to go by
        if json.loads((out / MANIFEST).read_bytes())["card_sha256"] != _card_digest(out):
            ours.remove(out / CARD)
    for path in [out] if out.is_file() else out.rglob("*"):
        if path not in ours or out / MANIFEST not in ours:
            raise UserError(
                f"building {out} would delete {path}, which build did not write, or which has "
                "been edited since. Move it, or choose another --out."
            )


def write_dataset(out: Path, tile: TileSpec, rows: Rows, labels: LabelSpec | None = None) -> None:
    """Write each row into the split named with it. `out` changes only once all is written.

    Roads keep the attributes that `labels` names. The manifest lists the training rows' provenance.
    """
    labels = labels or LabelSpec()
    with replacing(out) as draft:
        provenance = _write_splits(draft / "data", rows, _schema(labels), tile.size_px)
        if not (splits := _split_files([draft])):
            raise UserError("the imagery gave no tile: all of it is missing or no-data.")
        files = [{"split": name, "path": f"data/{file.name}"} for name, (file,) in splits.items()]
        header = yaml.safe_dump({"configs": [{"config_name": "default", "data_files": files}]})
        (draft / CARD).write_text(
            f"---\n{header}---\n\nAerial tiles of {tile.size_px} px, captioned with their roads by "
            f"`navgpt-lite build`.\n\n![A sample of the tiles]({CONTACT_SHEET})\n"
        )
        manifest = {
            "format_version": FORMAT_VERSION,
            "tile": asdict(tile),
            "labels": asdict(labels),
            "provenance": sorted(provenance),
            "card_sha256": _card_digest(draft),
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        contact_sheet(open_dataset(draft)).save(draft / CONTACT_SHEET, compress_level=1)
        check_replaceable(out)


def _card_digest(folder: Path) -> str:
    return hashlib.sha256((folder / CARD).read_text("utf-8-sig", "replace").encode()).hexdigest()


def _write_splits(folder: Path, rows: Rows, schema: pa.Schema, size_px: int) -> set[str]:
    """Write a file for each split, and return the provenance of the training rows."""
    folder.mkdir(parents=True)
    provenance, writers = set[str](), {}
    with ExitStack() as stack:
        for batch in chunked(rows, GROUP_PIXELS // size_px**2 + 1):
            for split, own in map_reduce(batch, itemgetter(0), itemgetter(1)).items():
                if split not in writers:
                    writer = pq.ParquetWriter(folder / split, schema, **PARQUET_OPTIONS)
                    writers[split] = stack.enter_context(writer)
                writers[split].write_table(pa.Table.from_pylist(own, schema))
                provenance.update(*(row.get("provenance", ()) for row in own if split == "train"))
    # With its digest in its name, no cache can mistake a file for an earlier build's.
    for split in writers:
        (folder / split).rename(folder / f"{split}-{_digest(folder / split)[:16]}.parquet")
    return provenance


def _schema(labels: LabelSpec) -> pa.Schema:
    from datasets import Features, Image, List, Value  # slow to import, and no worker needs it

    text, whole = Value("string"), Value("int32")
    lines, numbers = List(List(List(whole))), List(Value("float64"))
    columns = {"image_id": text, "image": Image(), "caption": text, "roads": lines}
    columns |= {"source": text, "x": whole, "y": whole, "crs": text, "transform": numbers}
    if labels.attributes:  # Parquet has no empty record
        types = {name: Value(str(pa.array(own).type)) for name, own in labels.attributes.items()}
        columns["attributes"] = List(types)
    return Features(columns).arrow_schema


def contact_sheet(dataset: TileDataset) -> Image.Image:
    """Return an even spread of each split's tiles, under their roads."""
    across, down, places = CELL_PX + GAP_PX, CELL_PX + LABEL_PX, count()
    sheet = Image.new("RGB", (across * SHEET_COLUMNS, down * 2 * len(dataset.splits)))
    for split in dataset.splits:
        tiles = dataset.split(split)
        for n in np.linspace(0, len(tiles) - 1, min(len(tiles), 2 * SHEET_COLUMNS), dtype=int):
            row, column = divmod(next(places), SHEET_COLUMNS)
            x, y = column * across, row * down
            sheet.paste(tile_picture(tiles.image(n), CELL_PX, tiles.samples[n].roads), (x, y))
            ImageDraw.Draw(sheet).text((x + 2, y + CELL_PX + 1), f"{split} {tiles.ids[n]}", "white")
    return sheet.crop((0, 0, sheet.width, y + down))


def tile_picture(pixels: Pixels, side_px: int, *networks: Roads) -> Image.Image:
    """Return a tile at another size, under its roads and then any truth."""
    image, scale = Image.fromarray(pixels).resize((side_px, side_px)), side_px / len(pixels)
    return overlay(np.asarray(image), *([road.line * scale for road in one] for one in networks))
