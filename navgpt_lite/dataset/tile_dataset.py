"""A built dataset, read back. Imports no GDAL, so training runs on a bare GPU image.

The folder holds `data/SPLIT-DIGEST.parquet` for each split and a manifest. It is read in place:
nothing is cached that could outlive a rebuild.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from navgpt_lite.dataset.tiles import Tiles
from navgpt_lite.errors import UserError
from navgpt_lite.roads.label_spec import LabelSpec
from navgpt_lite.roads.road import Road, Value
from navgpt_lite.roads.tile import TileSpec

FORMAT_VERSION = 2  # 1 had no attributes, and no `labels` in its manifest
MANIFEST = "navgpt_dataset.json"
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class TileDataset:
    name: str  # the path or Hub id, as given
    tile: TileSpec
    labels: LabelSpec
    files: dict[str, list[Path]]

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


def open_dataset(path: str | Path) -> TileDataset:
    """Open a folder made by `build`, or a dataset on the Hub by its id."""
    folder = Path(path).expanduser()
    if not folder.exists():
        folder = _download(str(path))
    files: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("data/*.parquet")):
        files.setdefault(file.stem.partition("-")[0], []).append(file)
    if not files:
        raise UserError(
            f"{path} is not a dataset: it has no data/SPLIT-*.parquet. "
            "Make one with `navgpt-lite build`."
        )
    files = {name: files[name] for name in (*SPLITS, *files) if name in files}
    if (folder / MANIFEST).exists():
        return TileDataset(str(path), *_read_manifest(folder / MANIFEST), files)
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


def _read_manifest(path: Path) -> tuple[TileSpec, LabelSpec]:
    try:
        manifest = json.loads(path.read_text(encoding="utf-8-sig"))
        if manifest["format_version"] <= FORMAT_VERSION:
            labels = LabelSpec(**manifest.get("labels", {}))
            attributes = {name: tuple(values) for name, values in dict(labels.attributes).items()}
            return TileSpec(**manifest["tile"]), replace(labels, attributes=attributes)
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
                repo_id, repo_type="dataset", allow_patterns=[MANIFEST, "data/*.parquet"]
            )
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"{repo_id} is neither a folder nor a dataset that the Hub will give "
            f"({type(error).__name__}). {advice} For a private one, run `hf auth login`."
        ) from None
