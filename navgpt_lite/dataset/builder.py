"""`build_dataset`: imagery and its labels in, a dataset of captioned tiles out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path

import pyarrow.parquet as pq

from navgpt_lite.dataset import labels, scenes, storage
from navgpt_lite.dataset.sampling import Sampling
from navgpt_lite.errors import UserError, naming_keywords, printable
from navgpt_lite.imagery.crs import parse_crs
from navgpt_lite.imagery.pairing import Paths, find_images, find_service, is_tile_folder, separate
from navgpt_lite.roads.geometry import Box
from navgpt_lite.roads.types import DEFAULT_RESOLUTION_M, LabelSpec, TileSpec
from navgpt_lite.terminal import log
from navgpt_lite.vectors import formats
from navgpt_lite.vectors.layers import RoadFile

DEFAULT_TILES, MAX_TILES = 10_000, 100_000  # from a service
UNUSED = {  # the options that each kind of input has no use for
    "road files": "max_tiles road_values",
    "SpaceNet's CSV": "max_tiles road_values layer where attributes",
    "masks": "max_tiles layer where attributes",
    "captions": "max_tiles road_values layer where attributes crops image_resolution_m crs aoi",
    "a service": "road_values crops image_resolution_m bands",
}


@dataclass(frozen=True)
class SplitCounts:
    tiles: int
    empty: int  # tiles with no road
    roads: int
    images: int  # that its tiles were cut from
    area_share: float  # of the usable area; what no split has is in no tile


@dataclass(frozen=True)
class BuildSummary:
    out: Path
    tile: TileSpec
    labels: LabelSpec
    splits: dict[str, SplitCounts]

    def __str__(self) -> str:
        metres = self.tile.resolution_m
        scale = f"{metres:.3g} m a pixel" if metres else "the images' own scale"
        lines = [
            f"Built {self.out}: tiles of {self.tile.size_px} px at {scale}.",
            f"  {'split':<12}{'tiles':>8}{'empty':>8}{'roads':>10}{'images':>8}{'ground':>8}",
            *(
                f"  {name:<12}{n.tiles:>8,}{n.empty / n.tiles:>8.0%}{n.roads:>10,}"
                f"{n.images:>8,}{n.area_share:>8.0%}"
                for name, n in self.splits.items()
            ),
        ]
        if round(unused := 1 - sum(n.area_share for n in self.splits.values()), 2):
            lines.append(f"  {'in no tile':<46}{unused:>8.0%}  (empty, or beside held-out tiles)")
        for name, values in self.labels.attributes.items():
            lines.append(f"Attribute {name}: {', '.join(map(str, values))}.")
        lines += [
            "Roads that cross without a shared vertex are overpasses."
            if self.labels.overpasses
            else "The labels tell no overpasses, so the model will join roads that cross.",
            "The labels are complete."
            if self.labels.complete
            else "Training will allow for roads that the labels lack. If none, add --complete.",
            f"Check that the lines lie on the roads: {self.out / storage.CONTACT_SHEET}",
        ]
        return printable("\n".join(lines))


def build_dataset(
    images: Paths,
    out: str | Path,
    *,
    roads: Paths | None = None,
    masks: Paths | None = None,
    captions: str | Path | None = None,
    split: str | None = None,
    tile_size: int | None = None,
    resolution_m: float | None = None,
    image_resolution_m: float | None = None,
    crops: float | None = None,
    empty_share: float | None = None,
    max_tiles: int | None = None,
    seed: int = 0,
    bands: Sequence[int] | None = None,
    layer: formats.Layers = None,
    where: str | None = None,
    crs: str | None = None,
    complete: bool = False,
    aoi: formats.Area | None = None,
    attributes: str | Sequence[str] = (),
    road_values: str | Sequence[str | int] = (),
) -> BuildSummary:
    """Build a dataset in `out` from `images` and one of `roads`, `masks` and `captions`.

    The options are the flags of `navgpt-lite build`. An earlier dataset in `out` is replaced
    only once the new one is whole.
    """
    given = {name for name, value in locals().items() if value}
    if len(kinds := given & {"roads", "masks", "captions"}) != 1:
        raise UserError("give exactly one of roads, masks and captions.")
    if (url := find_service(images)) and not roads:
        raise UserError("an imagery service is queried where roads lie, so it needs --roads.")
    if max_tiles is not None and not 1 <= max_tiles <= MAX_TILES:
        raise UserError(f"--max-tiles is from 1 to {MAX_TILES:,}, not {max_tiles}.")
    out, sampling = Path(out).expanduser(), Sampling(split, crops, empty_share, seed)
    tile = TileSpec(
        TileSpec.size_px if tile_size is None else tile_size,
        DEFAULT_RESOLUTION_M if resolution_m is None else resolution_m,
        tuple(bands) if bands else None,
    )
    assumed, columns = parse_crs(crs), _items(attributes)
    paths = formats.find_road_files(roads or [])
    tables = [path for path in paths if path.suffix.lower() == ".csv" and not url]
    vectors = [path for path in paths if path not in tables]
    kind = "road files" if vectors else "SpaceNet's CSV" if tables else kinds.pop()
    _refuse_unused(given, "a service" if url else kind)
    storage.check_replaceable(out)

    def read(near: Box | None) -> list[RoadFile]:
        chosen, files = formats.open_layers(vectors, layer, where) if layer else [], []
        for path in vectors:
            own = [one.name for one in chosen if one.path == path and one.name]
            files.append(formats.read_roads(path, own, where, near, columns))
        if not (complete or aoi) and len(files) == 1 and not files[0].roads:
            raise UserError(f"no lines in {vectors[0]} are roads. Check --layer and --where.")
        return labels.with_one_type(files)

    mask_files = [Path(mask) for mask in find_images(masks or [])]
    found, mask_files = separate([] if url else find_images(images), mask_files)
    sources = [labels.LabelledImage(one, crs=assumed, pixel_m=image_resolution_m) for one in found]
    if url:
        area = formats.read_area(aoi, crs=assumed) if aoi else None
        files = read(area.bounds if area else None)
        source = labels.with_service(url, files, assumed, area, complete)
        classes = labels.classes_of(source.roads, columns, files)
        tiling = scenes.cut_service(source, tile, sampling, max_tiles or DEFAULT_TILES)
    elif captions:
        files, classes = [], {}
        captioned = labels.with_captions(sources, Path(captions).expanduser())
        tile = replace(tile, resolution_m=resolution_m)
        tiling = scenes.cut_captioned(captioned, tile, sampling, own_size=tile_size is None)
    else:
        if resolution_m is None and is_tile_folder(found[0]):  # its zoom level was a choice
            with sources[0].open(TileSpec(bands=tile.bands)) as scene:
                tile = replace(tile, resolution_m=scene.pixel_m)
        files = read(labels.surroundings(sources, tile)) if vectors else []
        if masks:
            sources = labels.with_masks(sources, mask_files, tile, _items(road_values))
        else:
            sources = labels.with_roads(sources, files, tables, tile, whole=complete or bool(aoi))
        sources = labels.with_aoi(sources, aoi, tile, assumed) if aoi else sources
        classes = labels.classes_of([road for one in sources for road in one.roads], columns, files)
        tile = labels.infer_tile_spec(sources, tile, has_scale=resolution_m is not None)
        tiling = scenes.cut_scenes(sources, tile, sampling)
    spec = LabelSpec(classes, any(file.overpasses for file in files), complete)
    storage.write_dataset(out, tiling.tile, tiling.rows, spec)
    splits = storage.open_dataset(out).files
    if split is None and len(splits) < 3:
        log.warning("There is too little ground for three splits. Five tiles a side is enough.")
    counts = {name: _count(file, tiling.area_shares[name]) for name, (file,) in splits.items()}
    return BuildSummary(out, tiling.tile, spec, counts)


build_dataset = naming_keywords(*signature(build_dataset).parameters)(build_dataset)


def _count(file: Path, area_share: float) -> SplitCounts:
    table = pq.ParquetFile(file).read(["roads", "source"])
    roads = table["roads"].combine_chunks().value_lengths().to_pylist()  # None: "Found a road"
    images = len(table["source"].unique())
    return SplitCounts(len(roads), roads.count(0), sum(filter(None, roads)), images, area_share)


def _refuse_unused(given: set[str], kind: str) -> None:
    if unused := given & set(UNUSED[kind].split()):
        flag = min(unused).removesuffix("_m").replace("_", "-")
        raise UserError(f"--{flag} has no effect on {kind}. Leave it out.")


def _items(given: str | Sequence[str | int]) -> tuple[str, ...]:
    items = given.split(",") if isinstance(given, str) else map(str, given)
    return tuple(dict.fromkeys(item.strip() for item in items if item.strip()))
