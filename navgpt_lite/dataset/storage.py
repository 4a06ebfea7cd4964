"""A built dataset, read back. Imports no GDAL, so training runs on a bare GPU image.

The folder holds `data/SPLIT-DIGEST.parquet` for each split and a manifest. It is read in place:
nothing is cached that could outlive a rebuild.
"""

import hashlib
import io
import json
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image, ImageDraw

from navgpt_lite.dataset import massachusetts
from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing
from navgpt_lite.roads.captions import parse_caption, write_caption
from navgpt_lite.roads.overlay import overlay
from navgpt_lite.roads.types import LabelSpec, Pixels, Road, Roads, Sample, TileSpec, Value

FORMAT_VERSION = 2  # 1 had no attributes, and no `labels` in its manifest
MANIFEST, SPLIT_FILES = "navgpt_dataset.json", "data/*.parquet"
SPLITS = ("train", "validation", "test")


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
    folders = [Path(path).expanduser()]
    if is_massachusetts(path):
        folders = massachusetts.split_folders(str(path), needed)
    elif not folders[0].exists():
        folders = [_download(str(path))]
    files: dict[str, list[Path]] = {}
    for file in sorted(file for folder in folders for file in folder.glob(SPLIT_FILES)):
        files.setdefault(file.stem.partition("-")[0], []).append(file)
    if not files:
        raise UserError(
            f"{path} is not a dataset: it has no data/SPLIT-*.parquet. "
            "Make one with `navgpt-lite build`."
        )
    files = {name: files[name] for name in (*SPLITS, *files) if name in files}
    if (manifest := folders[0] / MANIFEST).exists():
        return _with_manifest(str(path), files, manifest)
    # `push_to_hub` uploads the tiles without the manifest.
    splits = [Tiles(paths) for paths in files.values()]
    roads = (road for tiles in splits for sample in tiles.samples for road in sample.roads)
    labels = LabelSpec(attribute_values(roads))
    return TileDataset(str(path), TileSpec(len(splits[0].image(0))), labels, files)


def attribute_values(roads: Iterable[Road]) -> dict[str, tuple[Value, ...]]:
    """Return the values that each attribute takes on `roads`, in order."""
    found: dict[str, set[Value]] = {}
    for road in roads:
        for name, value in road.attributes.items():
            found.setdefault(name, set()).add(value)
    return {name: tuple(sorted(values, key=str)) for name, values in found.items()}


def _with_manifest(name: str, files: dict[str, list[Path]], path: Path) -> TileDataset:
    try:
        manifest = json.loads(path.read_text(encoding="utf-8-sig"))
        if manifest["format_version"] <= FORMAT_VERSION:
            labels = LabelSpec(**manifest.get("labels", {}))
            attributes = {key: tuple(values) for key, values in dict(labels.attributes).items()}
            tile, places = TileSpec(**manifest["tile"]), tuple(manifest.get("provenance", ()))
            return TileDataset(name, tile, replace(labels, attributes=attributes), files, places)
    except (ValueError, KeyError, TypeError, RecursionError, UserError) as error:
        raise UserError(f"{path} is damaged ({error}). Build the dataset again.") from None
    raise UserError(
        f"{path} has format_version {manifest['format_version']}, and this navgpt_lite "
        f"reads up to {FORMAT_VERSION}. Upgrade navgpt_lite."
    )


def _download(repo_id: str) -> Path:
    import huggingface_hub

    advice = "Check the path, or make the dataset with `navgpt-lite build`."
    if repo_id.count("/") != 1 or Path(repo_id).parent.is_dir():
        raise UserError(f"there is no dataset at {repo_id}. {advice}")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo_id, repo_type="dataset", allow_patterns=[MANIFEST, SPLIT_FILES]
            )
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"{repo_id} is neither a folder nor a dataset that the Hub will give "
            f"({type(error).__name__}). {advice} For a private one, run `hf auth login`."
        ) from None


Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with the name of its split

CONTACT_SHEET, CARD = "contact_sheet.png", "README.md"
GROUP_BYTES = 1 << 20  # reading one tile reads its whole row group
PARQUET_OPTIONS = {"use_dictionary": False, "write_statistics": False}
DIGEST_FILES = f"data/*-{'[0-9a-f]' * 16}.parquet"
OUR_FILES = (MANIFEST, CONTACT_SHEET, CARD, "data", DIGEST_FILES, ".DS_Store")
SHEET_COLUMNS, SHEET_ROWS = 6, 3  # of the first split; each other split gets one row
CELL_PX, LABEL_PX, GAP_PX = 224, 20, 4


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
    """Refuse an `out` that holds anything but an earlier dataset."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / MANIFEST).exists():
        raise UserError(f"{out} exists and is not a dataset made by build. Choose another --out.")
    ours = {path for pattern in OUR_FILES for path in out.glob(pattern)}
    for path in out.rglob("*"):
        if path not in ours:
            raise UserError(
                f"rebuilding {out} would delete {path}, which build did not write. "
                "Move it, or choose another --out."
            )
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # nothing to go by
        if json.loads((out / MANIFEST).read_bytes())["card_sha256"] != _card_digest(out):
            raise UserError(
                f"rebuilding {out} would undo the edits in {out / CARD}. "
                "Move it, or choose another --out."
            )


def write_dataset(
    out: Path, tile: TileSpec, rows: Iterable[tuple[str, Row]], labels: LabelSpec | None = None
) -> None:
    """Write each row into the split named with it. `out` changes only once all is written.

    Roads keep the attributes that `labels` names. The manifest lists the training rows' provenance.
    """
    labels = labels or LabelSpec()
    with replacing(out) as draft:
        (draft / "data").mkdir(parents=True)
        splits, provenance = _write_splits(draft / "data", rows, _schema(labels))
        if not splits:
            raise UserError("the imagery gave no tile: all of it is missing or no-data.")
        files = []
        for name in splits:
            # With its digest in its name, no cache can mistake a file for an earlier build's.
            file = draft / "data" / name
            path = f"data/{name}-{file_digest(file)[:16]}.parquet"
            file.rename(draft / path)
            files.append({"split": name, "path": path})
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


def _write_splits(
    folder: Path, rows: Iterable[tuple[str, Row]], schema: pa.Schema
) -> tuple[list[str], set[str]]:
    """Write a file named after each split, and return those names and the provenance."""
    provenance: set[str] = set()
    writers: dict[str, pq.ParquetWriter] = {}
    waiting: dict[str, list[Row]] = {}
    with ExitStack() as stack:
        for name, row in rows:
            if name not in writers:
                writer = pq.ParquetWriter(folder / name, schema, **PARQUET_OPTIONS)
                writers[name] = stack.enter_context(writer)
            provenance.update(row.get("provenance", ()) if name == "train" else ())
            waiting.setdefault(name, []).append(row)
            if sum(len(held["image"]["bytes"]) for held in waiting[name]) >= GROUP_BYTES:
                writers[name].write_table(pa.Table.from_pylist(waiting.pop(name), schema))
        for name, rest in waiting.items():
            writers[name].write_table(pa.Table.from_pylist(rest, schema))
    return [name for name in dict.fromkeys([*SPLITS, *writers]) if name in writers], provenance


def _schema(labels: LabelSpec) -> pa.Schema:
    import datasets  # slow to import, and no worker needs it

    text, whole = datasets.Value("string"), datasets.Value("int32")
    columns = {
        "image_id": text,
        "image": datasets.Image(),
        "caption": text,
        "roads": datasets.List(datasets.List(datasets.List(whole))),
        "source": text,
        "x": whole,
        "y": whole,
        "crs": text,
        "transform": datasets.List(datasets.Value("float64")),
    }
    if labels.attributes:  # Parquet has no empty record
        types = {name: str(pa.array(values).type) for name, values in labels.attributes.items()}
        columns["attributes"] = datasets.List({name: datasets.Value(types[name]) for name in types})
    return datasets.Features(columns).arrow_schema


def contact_sheet(dataset: TileDataset) -> Image.Image:
    shown: list[tuple[str, Tiles, int]] = []
    for name in dataset.splits:
        tiles = dataset.split(name)
        count = min(len(tiles), SHEET_COLUMNS * (1 if shown else SHEET_ROWS))
        shown += [(name, tiles, int(at)) for at in np.linspace(0, len(tiles) - 1, count)]
    columns, across, down = min(len(shown), SHEET_COLUMNS), CELL_PX + GAP_PX, CELL_PX + LABEL_PX
    sheet = Image.new("RGB", (across * columns, down * math.ceil(len(shown) / columns)))
    for place, (name, tiles, index) in enumerate(shown):
        x, y = place % columns * across, place // columns * down
        sheet.paste(tile_picture(tiles.image(index), CELL_PX, tiles.samples[index].roads), (x, y))
        label = " ".join([name, *tiles.ids[index].split()])
        ImageDraw.Draw(sheet).text((x + 2, y + CELL_PX + 1), label, "white")
    return sheet


def tile_picture(pixels: Pixels, side_px: int, *networks: Roads) -> Image.Image:
    """Return a tile at another size, under its roads and then any truth."""
    image, scale = Image.fromarray(pixels).resize((side_px, side_px)), side_px / len(pixels)
    return overlay(np.asarray(image), *([road.line * scale for road in one] for one in networks))
