"""`build_dataset`: imagery and its labels in, a dataset of captioned tiles out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path

import pyarrow.parquet as pq

from navgpt_lite.dataset import labels
from navgpt_lite.dataset.captioned import captioned_rows
from navgpt_lite.dataset.sampling import Sampling
from navgpt_lite.dataset.scenes import (
    DEFAULT_TILES,
    MAX_TILES,
    label_service,
    scene_rows,
    service_rows,
)
from navgpt_lite.dataset.storage import (
    CONTACT_SHEET,
    check_replaceable,
    open_dataset,
    write_dataset,
)
from navgpt_lite.errors import UserError, naming_keywords, printable
from navgpt_lite.imagery.crs import parse_crs
from navgpt_lite.imagery.pairing import Paths, find_images, find_service, is_tile_folder, separate
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.roads.geometry import Box
from navgpt_lite.roads.types import DEFAULT_RESOLUTION_M, LabelSpec, TileSpec
from navgpt_lite.terminal import log
from navgpt_lite.vectors.formats import (
    Area,
    Layers,
    find_road_files,
    layers_in,
    read_area,
    read_roads,
)
from navgpt_lite.vectors.layers import RoadFile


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
            f"Check that the lines lie on the roads: {self.out / CONTACT_SHEET}",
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
    layer: Layers = None,
    where: str | None = None,
    crs: str | None = None,
    complete: bool = False,
    aoi: Area | None = None,
    attributes: str | Sequence[str] = (),
    road_values: str | Sequence[str | int] = (),
) -> BuildSummary:
    """Build a dataset in `out` from `images` and one of `roads`, `masks` and `captions`.

    The options are the flags of `navgpt-lite build`. An earlier dataset in `out` is replaced
    only once the new one is whole.
    """
    if sum(given is not None for given in (roads, masks, captions)) != 1:
        raise UserError("give exactly one of roads, masks and captions.")
    out = Path(out).expanduser()
    sampling = Sampling(split, crops, empty_share, seed)
    tile = TileSpec(
        TileSpec.size_px if tile_size is None else tile_size,
        DEFAULT_RESOLUTION_M if resolution_m is None else resolution_m,
        tuple(bands) if bands else None,
    )
    if max_tiles is not None and not 1 <= max_tiles <= MAX_TILES:
        raise UserError(f"--max-tiles is from 1 to {MAX_TILES:,}, not {max_tiles}.")
    check_replaceable(out)
    assumed, columns, values = parse_crs(crs), _items(attributes), _items(road_values)
    for_vectors = {"layer": layer, "where": where, "attributes": columns}
    for_scenes = {"crops": crops, "image_resolution": image_resolution_m}
    if not masks:
        _refuse_unused("roads" if roads else "captions", road_values=values)

    def read(paths: list[Path], near: Box | None) -> list[RoadFile]:
        asked = zip(paths, _layers_of(paths, layer), strict=True)
        files = [read_roads(path, own, where, near, columns) for path, own in asked]
        if not (complete or aoi) and len(files) == 1 and not files[0].roads:
            cause = f"pass --where {where!r}" if where else "are roads"
            raise UserError(f"no lines in {paths[0]} {cause}. Check --layer and --where.")
        return labels.with_one_type(files)

    files: list[RoadFile] = []
    if url := find_service(images):
        if not roads:
            raise UserError("an imagery service is queried where roads lie, so it needs --roads.")
        _refuse_unused("an imagery service", bands=bands, **for_scenes)
        area = read_area(aoi, crs=assumed) if aoi else None
        files = read(find_road_files(roads), area.bounds if area else None)
        source = label_service(url, files, assumed, area, complete)
        classes = labels.classes_of(source.roads, columns, files)
        tile, rows, shares = service_rows(source, tile, sampling, max_tiles or DEFAULT_TILES)
    elif captions:
        _refuse_unused(
            "captions", max_tiles=max_tiles, crs=crs, aoi=aoi, **for_scenes, **for_vectors
        )
        path = Path(captions).expanduser()
        tile, rows, shares = captioned_rows(_local(images), path, tile_size, tile, sampling)
        tile, classes = replace(tile, resolution_m=resolution_m), {}
    else:
        _refuse_unused("image files", max_tiles=max_tiles)
        found, paths = find_images(images), find_road_files(roads or [])
        if resolution_m is None and is_tile_folder(found[0]):  # its zoom level was a choice
            with open_scene(found[0], TileSpec(), bands=tile.bands) as scene:
                tile = replace(tile, resolution_m=scene.pixel_m)
        found, mask_files = separate(found, _local(masks or []))
        sources = [
            labels.LabelledImage(one, crs=assumed, pixel_m=image_resolution_m) for one in found
        ]
        tables = [path for path in paths if path.suffix.lower() == ".csv"]
        if vectors := [path for path in paths if path not in tables]:
            files = read(vectors, labels.surroundings(sources, tile))
        else:
            _refuse_unused("masks" if masks else "SpaceNet's CSV", **for_vectors)
        if masks:
            sources = labels.with_masks(sources, mask_files, tile, values)
        else:
            sources = labels.with_roads(sources, files, tables, tile, whole=complete or bool(aoi))
        sources = labels.with_aoi(sources, aoi, tile, assumed) if aoi else sources
        classes = labels.classes_of([road for one in sources for road in one.roads], columns, files)
        tile = labels.infer_tile_spec(sources, tile, has_scale=resolution_m is not None)
        rows, shares = scene_rows(sources, tile, sampling)
    write_dataset(out, tile, rows, LabelSpec(classes, any(f.overpasses for f in files), complete))
    dataset = open_dataset(out)
    if split is None and len(dataset.splits) < 3:
        log.warning(
            "There is too little ground for all of train, validation and test. A scene of five "
            "tiles a side is enough."
        )
    counts = {name: _count(file, shares[name]) for name, (file,) in dataset.files.items()}
    return BuildSummary(out, tile, dataset.labels, counts)


build_dataset = naming_keywords(*signature(build_dataset).parameters)(build_dataset)


def _count(file: Path, area_share: float) -> SplitCounts:
    table = pq.ParquetFile(file).read(["roads", "source"])
    roads = table["roads"].combine_chunks().value_lengths().to_pylist()  # None: "Found a road"
    images = len(table["source"].unique())
    return SplitCounts(len(roads), roads.count(0), sum(filter(None, roads)), images, area_share)


def _layers_of(paths: list[Path], layer: Layers) -> list[list[str]]:
    """Return the layers to read from each file. A name that none has is left for the reader."""
    names = [layer] if isinstance(layer, str) else layer or []
    found = [{one.name for one in layers_in(path)} if names else set() for path in paths]
    anywhere = set().union(*found)
    return [[name for name in names if name in own or name not in anywhere] for own in found]


def _refuse_unused(inputs: str, **options: object) -> None:
    for name, value in options.items():
        if value:
            raise UserError(f"--{name.replace('_', '-')} has no effect on {inputs}. Leave it out.")


def _items(given: str | Sequence[str | int]) -> tuple[str, ...]:
    items = given.split(",") if isinstance(given, str) else map(str, given)
    return tuple(dict.fromkeys(item.strip() for item in items if item.strip()))


def _local(paths: Paths) -> list[Path]:
    found = find_images(paths)
    if not all(isinstance(path, Path) for path in found):
        raise UserError("masks and captioned images are files, not URLs. Download them first.")
    return list(map(Path, found))
