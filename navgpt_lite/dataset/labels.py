"""Pairing images with their labels: masks, road files, an area of interest and attributes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from navgpt_lite.dataset.storage import attribute_values
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT
from navgpt_lite.imagery.masks import RoadMask
from navgpt_lite.imagery.pairing import image_name, listed, pair_by_name, pairing_key
from navgpt_lite.imagery.scene import Scene, open_scene
from navgpt_lite.roads.geometry import Box
from navgpt_lite.roads.types import Road, Roads, TileSpec, Value, lines_of
from navgpt_lite.terminal import counted, log
from navgpt_lite.vectors.formats import Area, find_road_files, read_area
from navgpt_lite.vectors.layers import RoadFile, node
from navgpt_lite.vectors.placement import OUTLINE_POINTS, RoadPairing, buffered_bounds, to_pixels
from navgpt_lite.vectors.tables import in_scene, read_tables

MAX_VALUES = 32
MIN_CLASSED_ROADS = 10  # a model would state the classes of fewer on every road that it draws
FEW_VALUES = 12  # with more, a column that differs on most roads names them and has no classes


@dataclass(frozen=True)
class LabelledImage:
    image: Path | str  # a file, a z/x/y folder or a URL
    labels: RoadMask | Roads = field(
        default_factory=list
    )  # in scene pixels, or a service's in degrees
    coverage: shapely.Geometry | None = None  # the labelled area, likewise; None: all of it
    has_aoi: bool = False  # the user gave `coverage`, so a tile may reach beyond it and show black
    crs: CRS | None = None  # for a file that declares none
    pixel_m: float | None = None  # likewise

    @property
    def path(self) -> Path:
        """A path to pair the image by, and to show. Of a URL it is the file's name alone."""
        return self.image if isinstance(self.image, Path) else Path(image_name(self.image))

    @property
    def roads(self) -> Roads:
        """The roads that are known before any mask is traced."""
        return [] if isinstance(self.labels, RoadMask) else self.labels

    def open(self, tile: TileSpec) -> Scene:
        return open_scene(self.image, tile, self.crs, self.pixel_m, bands=tile.bands)


def infer_tile_spec(sources: list[LabelledImage], tile: TileSpec, has_scale: bool) -> TileSpec:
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
    sources: list[LabelledImage], masks: list[Path], tile: TileSpec, values: Sequence[str]
) -> list[LabelledImage]:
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
            paired.append(replace(source, labels=mask))
    return _report_unpaired(sources, paired, masks)


def with_roads(
    sources: list[LabelledImage],
    files: list[RoadFile],
    tables: list[Path],
    tile: TileSpec,
    whole: bool,
) -> list[LabelledImage]:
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
                paired.append(replace(source, labels=roads))
            elif (area := shapely.union_all([one.coverage(scene) for one in indexes])) or roads:
                paired.append(replace(source, labels=roads, coverage=area))
    if missed and not any(source.labels for source in paired):
        raise missed
    if unused and paired:
        log.warning(f"No road of {listed(sorted(unused))} lies on the imagery.")
    return _report_unpaired(sources, paired, [*tables, *(file.path for file in files)])


def with_aoi(
    sources: list[LabelledImage], aoi: Area, tile: TileSpec, crs: CRS | None
) -> list[LabelledImage]:
    """Make `aoi` the labelled area, and leave out the images that it misses.

    On an image with no georeferencing it is in pixels, so it may be a folder with a file for each.
    """
    names = [source.path for source in sources]
    is_folder = isinstance(aoi, str | Path) and Path(aoi).expanduser().is_dir()
    paths = find_road_files(str(aoi)) if is_folder else []
    own = pair_by_name(names, paths)

    @cache
    def in_lonlat() -> shapely.Geometry:
        areas: Sequence[Area] = paths or [aoi]
        return shapely.union_all([read_area(one, crs=crs) for one in areas])

    inside = []
    for source in sources:
        with source.open(tile) as scene:
            if scene.crs:
                outline = scene.outline(LONLAT)
                area = (in_lonlat() & outline).segmentize(outline.length / OUTLINE_POINTS)
            elif source.path in own or not paths:
                area = read_area(own.get(source.path, aoi), pixels=True)
            else:
                continue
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


def surroundings(sources: list[LabelledImage], tile: TileSpec) -> Box | None:
    """Return a generous box of longitude and latitude around images that all declare a CRS."""
    known = [bounds for source in sources if (bounds := _lonlat_bounds(source.image, tile))]
    return buffered_bounds(known) if len(known) == len(sources) else None


def with_one_type(files: list[RoadFile]) -> list[RoadFile]:
    """Make a column text wherever the files disagree on its type, so that 1 and "1" are one."""
    types = {
        (k, type(v)) for one in files for road in one.roads for k, v in road.attributes.items()
    }
    names = [name for name, _ in types]
    if not (mixed := {name for name in names if names.count(name) > 1}):
        return files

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


def _report_unpaired(
    sources: list[LabelledImage], paired: list[LabelledImage], labels: list[Path]
) -> list[LabelledImage]:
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


def _merged(files: list[Roads]) -> Roads:
    """Return the roads of several files as one network."""
    roads = [road for own in files for road in own]
    if sum(map(bool, files)) < 2:
        return roads
    lines, _ = node(lines_of(roads), in_degrees=False)
    return [road.along(line) for road, line in zip(roads, lines, strict=True)]
