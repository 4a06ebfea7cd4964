"""Pairing images with their labels: masks, road files or captions, and an area of interest."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import shapely
from more_itertools import map_reduce
from rasterio.crs import CRS

from navgpt_lite.dataset.storage import attribute_values
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, reproject_shape
from navgpt_lite.imagery.masks import RoadMask
from navgpt_lite.imagery.pairing import image_name, listed, pair_by_name, pairing_key
from navgpt_lite.imagery.scene import Scene, open_scene
from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.geometry import Box, to_shapely
from navgpt_lite.roads.types import Road, Roads, TileSpec, Value, lines_of
from navgpt_lite.terminal import counted, log
from navgpt_lite.vectors.formats import Area, find_road_files, read_area
from navgpt_lite.vectors.layers import RoadFile, node
from navgpt_lite.vectors.placement import OUTLINE_POINTS, RoadPairing, buffered_bounds, to_pixels
from navgpt_lite.vectors.tables import in_scene, read_tables

MAX_CAPTION_CHARACTERS = 100_000
NOT_SPACE = re.compile(r"\S")
MAX_VALUES = 32
MIN_CLASSED_ROADS = 10  # a model would state the classes of fewer on every road that it draws
FEW_VALUES = 12  # with more, a column that differs on most roads names them and has no classes


@dataclass(frozen=True)
class LabelledImage:
    image: Path | str  # a file, a z/x/y folder or a URL
    roads: Roads = field(default_factory=list)  # in scene pixels, or for a service in degrees
    coverage: shapely.Geometry | None = None  # the labelled area, likewise; None: all of it
    has_aoi: bool = False  # the user gave `coverage`, so a tile may reach beyond it and show black
    crs: CRS | None = None  # for a file that declares none
    pixel_m: float | None = None  # likewise
    mask: RoadMask | None = None  # in place of `roads`
    unlocated: bool = False  # its caption says only that there is a road

    @property
    def path(self) -> Path:
        """A path to pair the image by, and to show. Of a URL it is the file's name alone."""
        return self.image if isinstance(self.image, Path) else Path(image_name(self.image))

    def open(self, tile: TileSpec) -> Scene:
        return open_scene(self.image, tile, self.crs, self.pixel_m, bands=tile.bands)


Sources = list[LabelledImage]


def infer_tile_spec(sources: Sources, tile: TileSpec, has_scale: bool) -> TileSpec:
    """Complete `tile` with what only the images can tell: their value range, and any scale."""
    ranges, has_pictures = [], False
    for source in sources:
        with source.open(tile) as scene:
            ranges += [scene.own_range] if scene.own_range else []
            has_scale |= scene.source_m is not None
            has_pictures |= not scene.crs
    if sources[0].pixel_m and not has_pictures:
        raise UserError("--image-resolution has no effect on georeferenced images. Leave it out.")
    if ranges:
        low, high = np.quantile(ranges, 0.5, axis=0, method="lower").tolist()
        tile = replace(tile, value_range=(low, high))
    return tile if has_scale else replace(tile, resolution_m=None)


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
    if spare := sorted(set(rows) - {pairing_key(name.stem) for name in names}):
        log.warning(f"The CSV also has rows for images that were not given: {listed(spare)}")
    pairing, paired, missed = RoadPairing(files, names, sources[0].crs), [], None
    unused = {file.path for file in files if file.roads}
    for source in sources:
        own, lines = pairing.own(source.path), rows.get(pairing_key(source.path.stem))
        roads_crs = next((index.crs for index in ([own] if own else pairing.shared)), None)
        source = replace(source, crs=source.crs or roads_crs)
        with source.open(tile) as scene:
            indexes = pairing.indexes(scene, source.path)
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
    if not captions:
        raise UserError(
            f"no image_id in {path} names an image.\n  ids: {listed(missing) or 'none'}\n"
            f"  images: {listed(one.path for one in sources)}\n"
            "  An id is its image's file name without the suffix."
        )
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
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON or JSON Lines in UTF-8: {error}.") from None


def with_aoi(sources: Sources, aoi: Area, tile: TileSpec, crs: CRS | None) -> Sources:
    """Make `aoi` the labelled area, and leave out the images that it misses.

    On an image with no georeferencing it is in pixels, so it may be a folder with a file for each.
    """
    names, read, inside = [source.path for source in sources], cache(read_area), []
    given = aoi if isinstance(aoi, str | Path) else ",".join(map(str, aoi))
    own = pair_by_name(names, find_road_files(given)) if Path(given).expanduser().is_dir() else {}
    for source in (source for source in sources if source.path in own or not own):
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


def surroundings(sources: Sources, tile: TileSpec) -> Box | None:
    """Return a generous box of longitude and latitude around images that all declare a CRS."""
    known = [bounds for source in sources if (bounds := _lonlat_bounds(source.image, tile))]
    return buffered_bounds(known) if len(known) == len(sources) else None


def with_one_type(files: list[RoadFile]) -> list[RoadFile]:
    """Make a column text wherever the files disagree on its type, so that 1 and "1" are one."""
    pairs = (pair for file in files for road in file.roads for pair in road.attributes.items())
    types = Counter(name for name, _ in {(name, type(value)) for name, value in pairs})
    mixed = {name for name in types if types[name] > 1}

    def as_text(road: Road) -> Road:
        texts = {k: str(v).removesuffix(".0") for k, v in road.attributes.items() if k in mixed}
        return replace(road, attributes={**road.attributes, **texts})

    return [replace(file, roads=list(map(as_text, file.roads))) for file in files]


def classes_of(
    roads: Roads, asked: Sequence[str], files: list[RoadFile]
) -> dict[str, tuple[Value, ...]]:
    """Return each attribute's values, having checked the columns that were `asked` for."""
    classes, where = attribute_values(roads), listed(file.path for file in files)
    having = Counter(name for road in roads for name in road.attributes)
    for name in asked:
        values = classes.get(name, ())
        if not values:
            raise UserError(
                f"no road of {where} on the imagery has a value for {name!r}, so there is "
                "nothing to learn. Leave it out of --attributes."
            )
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
    return {name: values for name, values in classes.items() if having[name] >= MIN_CLASSED_ROADS}


def _lonlat_bounds(image: Path | str, tile: TileSpec) -> Box | None:
    """Return where an image lies, if it declares a CRS."""
    with open_scene(image, TileSpec(), bands=tile.bands) as scene:
        return tuple(round(side, 6) for side in scene.outline(LONLAT).bounds) if scene.crs else None


def _report_unpaired(sources: Sources, paired: Sources, labels: list[Path]) -> Sources:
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
