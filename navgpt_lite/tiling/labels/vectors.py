"""Giving images the roads of vector files."""

import numpy as np
import shapely
from rasterio.crs import CRS

from navgpt_lite.geo.scene import open_scene
from navgpt_lite.road_files.noding import node
from navgpt_lite.road_files.road_file import RoadFile
from navgpt_lite.roads.geometry import Box
from navgpt_lite.roads.road import Roads, lines_of
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.tiling.labels.labelled_image import Image, LabelledImage, all_paired, lonlat_bounds
from navgpt_lite.tiling.labels.road_pairing import RoadPairing

SURROUNDINGS_DEGREES = 0.1  # roads this far around the imagery show that it is labelled


def surroundings(images: list[Image], tile: TileSpec) -> Box | None:
    """Return a generous box of longitude and latitude around images that all declare a CRS."""
    known = [bounds for image in images if (bounds := lonlat_bounds(image, tile))]
    return buffered_bounds(known) if len(known) == len(images) else None


def buffered_bounds(boxes: list[Box]) -> Box:
    low, high = np.min(boxes, axis=0)[:2], np.max(boxes, axis=0)[2:]
    box = np.append(low - SURROUNDINGS_DEGREES, high + SURROUNDINGS_DEGREES)
    return tuple(box.clip((-180, -90) * 2, (180, 90) * 2).tolist())


def vector_sources(
    images: list[Image], files: list[RoadFile], tile: TileSpec, crs: CRS | None, whole: bool
) -> list[LabelledImage]:
    """Give each image the road file named after it, or else every road that lies on it.

    One file of a set named after the images labels its image whole. Any other file labels only
    the ground that it spans, unless `whole`.
    """
    pairing, sources, missed = RoadPairing(files, images, crs), [], None
    for image in images:
        own = pairing.own(image)
        roads_crs = next((index.crs for index in ([own] if own else pairing.shared)), None)
        with open_scene(image, tile, crs or roads_crs) as scene:
            indexes = pairing.indexes(scene, image)
            roads = _merged([list(index.on(scene).values()) for index in indexes])
            if not roads and (filled := [index for index in indexes if index.file.roads]):
                missed = missed or filled[0].no_overlap(scene)
                if own:
                    continue  # its own labels are misplaced, so it is not known to be empty
            if own or (whole and indexes):
                sources.append(LabelledImage(image, roads, None, crs or roads_crs))
                continue
            coverage = shapely.union_all([index.coverage(scene) for index in indexes])
            if roads or not coverage.is_empty:
                sources.append(LabelledImage(image, roads, coverage, crs or roads_crs))
    if missed and not any(source.labels for source in sources):
        raise missed
    return all_paired(sources, images, [file.path for file in files])


def _merged(files: list[Roads]) -> Roads:
    """Return the roads of several files as one network."""
    roads = [road for own in files for road in own]
    if sum(map(bool, files)) < 2:
        return roads
    lines, _ = node(lines_of(roads), in_degrees=False)
    return [road.along(line) for road, line in zip(roads, lines, strict=True)]
