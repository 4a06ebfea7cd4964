"""`build_dataset`: pair imagery with its labels, have it cut into tiles, and write those."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from inspect import signature
from itertools import compress
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pyarrow.parquet as pq
import shapely
from more_itertools import map_reduce
from rasterio.crs import CRS

from navgpt_lite.dataset import scenes, storage
from navgpt_lite.dataset.sampling import Sampling
from navgpt_lite.dataset.scenes import LabelledImage, Sources
from navgpt_lite.errors import UserError, naming_keywords, printable
from navgpt_lite.imagery import pairing
from navgpt_lite.imagery.crs import LONLAT, parse_crs, reproject_shape
from navgpt_lite.imagery.masks import RoadMask
from navgpt_lite.imagery.pairing import Paths, listed, pair_by_name
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.geometry import Box, to_shapely
from navgpt_lite.roads.types import DEFAULT_RESOLUTION_M, LabelSpec, Road, Roads, TileSpec, lines_of
from navgpt_lite.terminal import counted, log
from navgpt_lite.vectors import formats
from navgpt_lite.vectors.layers import RoadFile, node
from navgpt_lite.vectors.placement import OUTLINE_POINTS, RoadPairing, buffered_bounds, to_pixels
from navgpt_lite.vectors.tables import in_scene, read_tables

MAX_CAPTION_CHARACTERS = 100_000
NOT_SPACE = re.compile(r"\S")
MAX_VALUES = 32
MIN_CLASSED_ROADS = 10  # a model would state the classes of fewer on every road that it draws
FEW_VALUES = 12  # with more, a column that differs on most roads names them and has no classes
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
        if not self.labels.overpasses:
            lines.append("The labels tell no overpasses, so the model will join roads that cross.")
        if not self.labels.complete:
            lines.append("Training allows for unlabelled roads. If there are none, add --complete.")
        lines.append(f"Check that the lines lie on the roads: {self.out / storage.CONTACT_SHEET}")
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
    if (url := pairing.find_service(images)) and not roads:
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
    kind = "a service" if url else kind
    if unused := given & set(UNUSED[kind].split()):
        flag = min(unused).removesuffix("_m").replace("_", "-")
        raise UserError(f"--{flag} has no effect on {kind}. Leave it out.")
    if not (url or sampling.trains) and given & {"crops", "empty_share"}:
        log.warning(f"--crops and --empty-share choose training tiles, so {split} keeps every one.")
    storage.check_replaceable(out)

    def read(near: Box | None) -> list[RoadFile]:  # of a large file, only what is near is held
        chosen, files = formats.open_layers(vectors, layer, where) if layer else [], []
        for path in vectors:
            own = [one.name for one in chosen if one.path == path and one.name]
            files.append(formats.read_roads(path, own, where, near, columns))
        if not (complete or aoi) and len(files) == 1 and not files[0].roads:
            raise UserError(f"no lines in {vectors[0]} are roads. Check --layer and --where.")
        return _with_one_type(files)

    found, mask_files = ([], []) if url else _find_images(images, masks or [])
    sources = [LabelledImage(one, crs=assumed, pixel_m=image_resolution_m) for one in found]
    if url:
        area = formats.read_area(aoi, crs=assumed) if aoi else None
        files = read(area.bounds if area else None)
        source = with_service(url, files, assumed, area, complete)
        labels = _label_spec([source], columns, files, complete)
        tiling = scenes.cut_service(source, tile, sampling, max_tiles or DEFAULT_TILES)
    elif captions:
        labels = LabelSpec(complete=complete)
        captioned = with_captions(sources, Path(captions).expanduser())
        with next(iter(captioned.values())).open(TileSpec(bands=tile.bands)) as first:
            tile = TileSpec(tile_size or first.source_size[0], resolution_m, tile.bands)
        tiling = scenes.cut_captioned(captioned, tile, sampling)
    else:
        if resolution_m is None and pairing.is_tile_folder(found[0]):  # its zoom level was a choice
            with sources[0].open(TileSpec(bands=tile.bands)) as scene:
                tile = replace(tile, resolution_m=scene.pixel_m)
        boxes = [box for image in found if vectors and (box := _lonlat_bounds(image, tile))]
        files = read(buffered_bounds(boxes) if len(boxes) == len(found) else None)
        if masks:
            sources = with_masks(sources, mask_files, tile, _items(road_values))
        else:
            sources = with_roads(sources, files, tables, tile, whole=complete or bool(aoi))
        sources = with_aoi(sources, aoi, tile, assumed) if aoi else sources
        labels = _label_spec(sources, columns, files, complete)
        tile = scenes.infer_tile_spec(sources, tile, has_scale=resolution_m is not None)
        tiling = scenes.cut_scenes(sources, tile, sampling)
    storage.write_dataset(out, tiling.tile, tiling.rows, labels)
    splits = storage.open_dataset(out).files
    if split is None and len(splits) < 3:
        log.warning("There is too little ground for three splits. Five tiles a side is enough.")
    counts = {name: _count(file, tiling.area_shares[name]) for name, (file,) in splits.items()}
    return BuildSummary(out, tiling.tile, labels, counts)


build_dataset = naming_keywords(*signature(build_dataset).parameters)(build_dataset)


def _find_images(images: Paths, masks: Paths) -> tuple[list[Path | str], list[Path]]:
    """Return the images and the masks, which may share a folder."""
    if any(map(pairing.is_url, named := pairing.find_images(masks))):
        raise UserError("masks are files, not URLs. Download them first.")
    found, mask_files = pairing.separate(pairing.find_images(images), list(map(Path, named)))
    if not found:
        raise UserError("--images names no image, or only the masks. Give the imagery itself.")
    return found, mask_files


def _count(file: Path, area_share: float) -> SplitCounts:
    table = pq.ParquetFile(file).read(["roads", "source"])
    roads = table["roads"].combine_chunks().value_lengths().to_pylist()  # None: "Found a road"
    images = len(table["source"].unique())
    return SplitCounts(len(roads), roads.count(0), sum(filter(None, roads)), images, area_share)


def _items(given: str | Sequence[str | int]) -> tuple[str, ...]:
    items = given.split(",") if isinstance(given, str) else map(str, given)
    return tuple(dict.fromkeys(item.strip() for item in items if item.strip()))


def with_masks(
    sources: Sources, masks: list[Path], tile: TileSpec, values: Sequence[str]
) -> Sources:
    """Pair images with masks by name, or else by lying in the same place."""
    names = [source.path for source in sources]
    pairs = {names[0]: masks[0]} if len(names) == len(masks) == 1 else pair_by_name(names, masks)
    unnamed = set(masks) - set(pairs.values()) if len(pairs) < len(names) else set()
    spare = {at: mask for mask in sorted(unnamed) if (at := _lonlat_bounds(mask, TileSpec()))}
    paired = []
    for source in sources:
        path = pairs.get(source.path)
        if not path and spare and (at := _lonlat_bounds(source.image, tile)):
            path = spare.get(at)
        if path:
            mask = RoadMask(path, values)
            with source.open(tile) as scene:
                mask.check_fits(scene)
            paired.append(replace(source, mask=mask))
    return _report_unpaired(sources, paired, masks)


def with_roads(
    sources: Sources, files: list[RoadFile], tables: list[Path], tile: TileSpec, whole: bool
) -> Sources:
    """Give each image its rows of `tables`, and the file named after it or else the roads on it.

    Rows, or one file of a set named after the images, label an image whole. Any other file labels
    only the area that it spans, unless `whole`.
    """
    names, rows = [source.path for source in sources], read_tables(tables)
    if spare := sorted(set(rows) - {pairing.pairing_key(name.stem) for name in names}):
        log.warning(f"The CSV also has rows for images that were not given: {listed(spare)}")
    by_image, paired, missed = RoadPairing(files, names, sources[0].crs), [], None
    unused = {file.path for file in files if file.roads}
    for source in sources:
        own, lines = by_image.own(source.path), rows.get(pairing.pairing_key(source.path.stem))
        if not source.crs and (own or by_image.shared):  # a world file takes its roads' CRS
            source = replace(source, crs=(own or by_image.shared[0]).crs)
        with source.open(tile) as scene:
            indexes = by_image.indexes(scene, source.path)
            if lines is not None and not scene.crs:  # files in map coordinates are for other images
                indexes = [index for index in indexes if index.file.maybe_pixels]
            placed = {index.file.path: list(index.on(scene).values()) for index in indexes}
            unused -= {path for path in placed if placed[path]}
            roads = _merged([*placed.values(), list(map(Road, in_scene(lines or [], scene)))])
            if not roads and (filled := [index for index in indexes if index.file.roads]):
                missed = missed or filled[0].no_overlap(scene)
                if own:
                    continue  # its own labels are misplaced, so it is not known to be empty
            if own or lines is not None or (whole and indexes):
                paired.append(replace(source, roads=roads))
            elif (area := shapely.union_all([one.coverage(scene) for one in indexes])) or roads:
                paired.append(replace(source, roads=roads, coverage=area))
    if missed and not any(source.roads for source in paired):
        raise missed
    if unused and paired:
        log.warning(f"No road of {listed(sorted(unused))} lies on the imagery.")
    return _report_unpaired(sources, paired, [*tables, *(file.path for file in files)])


def with_service(
    url: str, files: list[RoadFile], crs: CRS | None, aoi: shapely.Geometry | None, complete: bool
) -> LabelledImage:
    """Give a service the roads that touch `aoi`, if any, and its labelled area, in degrees."""
    files = [file for file in files if file.roads]
    roads = _merged([file.in_lonlat(crs) for file in files], in_degrees=True)
    if aoi:
        roads = list(compress(roads, shapely.intersects(aoi, to_shapely(lines_of(roads)))))
    if not roads:
        raise UserError("the road files hold no roads, or none in --aoi, to query along.")
    districts = [reproject_shape(file.coverage, file.known_crs(crs), LONLAT) for file in files]
    coverage = aoi or (None if complete else shapely.union_all(districts))
    return LabelledImage(url, roads, coverage, has_aoi=bool(aoi))


def with_captions(sources: Sources, path: Path) -> dict[str, LabelledImage]:
    """Return the image of each `image_id` in the paper's list, filter_cap.json or JSON Lines."""
    names = ((name, one) for one in sources for name in (one.path.stem, one.path.name))
    # macOS spells the accents of a file's name apart.
    images = map_reduce(names, lambda pair: normalize("NFC", pair[0]), lambda pair: pair[1])
    captions, missing = {}, []
    for number, record in enumerate(_records(path), 1):
        if not isinstance(record, dict) or not {"image_id", "caption"} <= set(record):
            raise UserError(f'record {number} of {path} needs an "image_id" and a "caption".')
        name, text = normalize("NFC", str(record["image_id"])), str(record["caption"])
        if name not in images:
            missing.append(name)
            continue
        try:
            if name in captions or len(images[name]) > 1:
                raise UserError("it appears twice, or names two images. Keep one.")
            if len(text) > MAX_CAPTION_CHARACTERS:
                raise UserError(f"it is over the limit of {MAX_CAPTION_CHARACTERS:,} characters.")
            sample = parse_caption(text)
        except UserError as error:
            raise UserError(f"image_id {name!r} in {path}: {error}") from None
        captions[name] = replace(images[name][0], roads=sample.roads, unlocated=sample.unlocated)
    _report_unpaired(sources, list(captions.values()), missing)
    if missing:
        log.warning(f"Left out {len(missing):,} unpaired, with no image: {listed(missing)}")
    return captions


def _records(path: Path) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(strict=False), 0  # the paper breaks lines inside a caption
    try:
        text = path.read_text(encoding="utf-8-sig")
        while start := NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            value = value.get("annotations", value) if isinstance(value, dict) else value
            yield from value if isinstance(value, list) else [value]
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a file of JSON or JSON Lines in UTF-8: {error}.") from None


def with_aoi(sources: Sources, aoi: formats.Area, tile: TileSpec, crs: CRS | None) -> Sources:
    """Make `aoi` the labelled area, and leave out the images that it misses.

    On an image with no georeferencing it is in pixels, so it may be a folder with a file for each.
    """
    names, given = [one.path for one in sources], aoi
    read, own, inside = cache(formats.read_area), {}, []
    if not isinstance(given, str | Path):
        given = ",".join(map(str, given))
    elif Path(given).expanduser().is_dir():
        own = pair_by_name(names, formats.find_road_files(given))
    for source in [one for one in sources if one.path in own] or sources:
        with source.open(tile) as scene:
            area = read(own.get(source.path, given), not scene.crs, crs)
            if scene.crs:
                outline = scene.outline(LONLAT)
                area = (area & outline).segmentize(outline.length / OUTLINE_POINTS)
            parts = shapely.make_valid(to_pixels(shapely.get_parts(area), LONLAT, scene))
            area = shapely.union_all(parts) & shapely.box(0, 0, scene.width, scene.height)
        if area.area >= 1:
            inside.append(replace(source, coverage=area, has_aoi=True))
    if not inside:
        raise UserError(
            f"--aoi {aoi} covers no part of {listed(names)}. Give WEST,SOUTH,EAST,NORTH or "
            "polygons, in longitude and latitude or, for an image with no CRS, in its pixels."
        )
    if len(inside) < len(sources):
        log.info(f"Left out {len(sources) - len(inside):,} image(s) outside --aoi.")
    return inside


def _with_one_type(files: list[RoadFile]) -> list[RoadFile]:
    """Make a column text wherever the files disagree on its type, so that 1 and "1" are one."""
    pairs = (pair for file in files for road in file.roads for pair in road.attributes.items())
    types = Counter(name for name, _ in {(name, type(value)) for name, value in pairs})
    mixed = {name for name in types if types[name] > 1}

    def as_text(road: Road) -> Road:
        texts = {k: str(v).removesuffix(".0") for k, v in road.attributes.items() if k in mixed}
        return replace(road, attributes={**road.attributes, **texts})

    return [replace(file, roads=list(map(as_text, file.roads))) for file in files]


def _label_spec(
    sources: Sources, asked: Sequence[str], files: list[RoadFile], complete: bool
) -> LabelSpec:
    """Return what the labels can teach, having checked the columns that were `asked` for."""
    roads = [road for source in sources for road in source.roads]
    classes, where = storage.attribute_values(roads), listed(file.path for file in files)
    having = Counter(name for road in roads for name in road.attributes)
    for name in asked:
        values = classes.get(name, ())
        if len(values) > min(MAX_VALUES, max(FEW_VALUES, having[name] / 2)):
            raise UserError(
                f"{name!r} has {len(values):,} distinct values on {having[name]:,} roads of "
                f"{where} ({listed(map(str, values))}), too many to be classes. Choose a column "
                f"of up to {MAX_VALUES} categories that roads share, or group its values first."
            )
        if having[name] < MIN_CLASSED_ROADS:
            log.warning(
                f"Left out {name!r}, which has a value on only {counted(having[name], 'road')} of "
                f"{where}. Learning it takes {MIN_CLASSED_ROADS} or more."
            )
    classes = {name: own for name, own in classes.items() if having[name] >= MIN_CLASSED_ROADS}
    return LabelSpec(classes, any(file.overpasses for file in files), complete)


def _lonlat_bounds(image: Path | str, tile: TileSpec) -> Box | None:
    """Return where an image lies, if it declares a CRS."""
    with open_scene(image, TileSpec(), bands=tile.bands) as scene:
        return tuple(round(side, 6) for side in scene.outline(LONLAT).bounds) if scene.crs else None


def _report_unpaired(sources: Sources, paired: Sources, labels: Sequence[Path | str]) -> Sources:
    """Return `paired`. The other images are left out, and never taught as empty."""
    images = {source.image for source in paired}
    unpaired = [source.path for source in sources if source.image not in images]
    if not paired:
        raise UserError(
            f"no image pairs with any labels, by name or by location.\n  images: {listed(unpaired)}"
            f"\n  labels: {listed(labels) or 'none'}\n"
            "  Name them alike, as 12_sat.jpg and 12_mask.png."
        )
    if unpaired:
        log.warning(f"Left out {len(unpaired):,} unpaired, with no labels: {listed(unpaired)}")
    return paired


def _merged(files: list[Roads], in_degrees: bool = False) -> Roads:
    """Return the roads of several files as one network."""
    roads = [road for own in files for road in own]
    if sum(map(bool, files)) < 2:
        return roads
    lines, _ = node(lines_of(roads), in_degrees)
    return [road.along(line) for road, line in zip(roads, lines, strict=True)]
