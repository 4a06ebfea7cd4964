"""Labelled ground that the user states, with `--aoi`."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import shapely

from navgpt_lite.errors import UserError
from navgpt_lite.geo.area import Area, read_area
from navgpt_lite.geo.pairing import listed, pair_by_name
from navgpt_lite.geo.projection import LONLAT
from navgpt_lite.geo.scene import open_scene
from navgpt_lite.road_files.reading import find_road_files
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.terminal import log
from navgpt_lite.tiling.labels.labelled_image import LabelledImage, named
from navgpt_lite.tiling.labels.road_index import OUTLINE_POINTS, to_pixels


def within(sources: list[LabelledImage], aoi: Area, tile: TileSpec) -> list[LabelledImage]:
    """Make `aoi` the labelled ground, and leave out the images that it misses.

    On an image with no georeferencing it is in pixels, so it may be a folder with a file for each.
    """
    names = [named(source.image) for source in sources]
    is_folder = isinstance(aoi, str | Path) and Path(aoi).expanduser().is_dir()
    paths = find_road_files(str(aoi)) if is_folder else []
    own = pair_by_name(names, paths)

    @cache
    def on_earth() -> shapely.Geometry:
        return shapely.union_all(list(map(read_area, paths))) if paths else read_area(aoi)

    kept = []
    for source, name in zip(sources, names, strict=True):
        with open_scene(source.image, tile, source.crs) as scene:
            if scene.crs:
                outline = scene.outline(LONLAT)
                area = (on_earth() & outline).segmentize(outline.length / OUTLINE_POINTS)
            elif name in own or not paths:
                area = read_area(own.get(name, aoi), pixels=True)
            else:
                continue
            parts = shapely.make_valid(to_pixels(shapely.get_parts(area), LONLAT, scene))
            area = shapely.union_all(parts) & shapely.box(0, 0, scene.width, scene.height)
        if area.area >= 1:
            kept.append(replace(source, coverage=area, stated=True))
    if not kept:
        raise UserError(
            f"--aoi {aoi} covers no part of {listed(names)}. Give WEST,SOUTH,EAST,NORTH or "
            "polygons, in longitude and latitude or, for an image with no CRS, in its pixels."
        )
    if len(kept) < len(sources):
        log.info(f"Left out {len(sources) - len(kept):,} image(s) outside --aoi.")
    return kept
