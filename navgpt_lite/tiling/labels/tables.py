"""Pairing images with the rows of SpaceNet's CSV."""

from pathlib import Path

import numpy as np
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.geo.pairing import listed, pairing_key
from navgpt_lite.geo.scene import Scene, open_scene
from navgpt_lite.road_files.pixel_csv import csv_scale, read_pixel_csv
from navgpt_lite.roads.road import Lines, Road
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.terminal import log
from navgpt_lite.tiling.labels.labelled_image import Image, LabelledImage, all_paired, named


def csv_sources(
    images: list[Image], tables: list[Path], tile: TileSpec, crs: CRS | None
) -> list[LabelledImage]:
    rows, keys = read_tables(tables), [pairing_key(named(image).stem) for image in images]
    if spare := sorted(set(rows) - set(keys)):
        log.warning(f"The CSV also has rows for images that were not given: {listed(spare)}")
    sources = []
    for image, key in zip(images, keys, strict=True):
        if key in rows:
            with open_scene(image, tile, crs) as scene:
                sources.append(
                    LabelledImage(image, list(map(Road, in_scene(rows[key], scene))), crs=crs)
                )
    return all_paired(sources, images, tables)


def read_tables(tables: list[Path]) -> dict[str, Lines]:
    """Return each image's rows, by its `pairing_key`."""
    rows: dict[str, Lines] = {}
    for table in tables:
        for name, lines in read_pixel_csv(table).items():
            rows.setdefault(pairing_key(name), []).extend(lines)
    return rows


def in_scene(lines: Lines, scene: Scene) -> Lines:
    """Convert an image's rows to the pixels of its scene."""
    scale = csv_scale(Path(scene.name).stem, scene.source_size)
    lines = [line / scale for line in lines]
    if any((line > np.add(scene.source_size, 1)).any() for line in lines):
        raise UserError(
            f"the CSV's roads run beyond the {scene.source_size} pixels of {scene.name}, so they "
            "were drawn on an image of another size. Give that image, or roads as GeoJSON."
        )
    return scene.from_source(lines)
