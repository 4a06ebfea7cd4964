"""An image with its labels, and pairing images with masks or with the rows of a CSV."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.geo.pairing import SPACENET_CHIP, listed, pair_by_name, pairing_key
from navgpt_lite.geo.projection import LONLAT, apply, on_earth, reproject_box
from navgpt_lite.geo.raster import open_raster
from navgpt_lite.geo.scene import Scene, open_scene
from navgpt_lite.road_files.road_file import read_pixel_csv
from navgpt_lite.roads.road import Lines, Road, Roads
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.terminal import log

SPACENET_MUL_SIZE, SPACENET_MUL_STEP = (325, 325), 4  # its CSV counts the sharper bands' pixels


@dataclass(frozen=True)
class Source:
    """An image and its labels: a mask file, or roads in scene pixels."""

    image: Path
    labels: Path | Roads
    coverage: shapely.Geometry | None = None  # the labelled ground; None: all of it
    crs: CRS | None = None  # for a file that declares none


def mask_sources(images: list[Path], masks: list[Path], crs: CRS | None) -> list[Source]:
    """Pair images with masks by name, or else by lying on the same ground."""
    pairs = {images[0]: masks[0]} if len(images) == len(masks) == 1 else pair_by_name(images, masks)
    if unnamed := [image for image in images if image not in pairs]:
        spare = {lonlat_bounds(mask): mask for mask in sorted(set(masks) - set(pairs.values()))}
        pairs |= {
            image: spare[at] for image in unnamed if (at := lonlat_bounds(image)) and at in spare
        }
    for image, mask in pairs.items():
        with open_raster(image) as picture, open_raster(mask) as labels:
            if picture.shape != labels.shape:
                raise UserError(
                    f"the mask {mask} is {labels.width} x {labels.height} px, but its image "
                    f"{image} is {picture.width} x {picture.height}. Export both on one grid."
                )
            shift = ~picture.transform @ labels.transform
            if picture.crs and labels.crs and not shift.almost_equals(shift.identity(), 0.5):
                raise UserError(
                    f"the mask {mask} covers {extent(labels.bounds)}, but its image {image} "
                    f"covers {extent(picture.bounds)}. Export both on one grid."
                )
    sources = [Source(image, pairs[image], crs=crs) for image in images if image in pairs]
    return all_paired(sources, images, masks)


def csv_sources(
    images: list[Path], tables: list[Path], tile: TileSpec, crs: CRS | None
) -> list[Source]:
    named: dict[str, Lines] = {}
    for table in tables:
        for name, rows in read_pixel_csv(table).items():
            named.setdefault(pairing_key(name), []).extend(rows)
    if spare := sorted(set(named) - {pairing_key(image.stem) for image in images}):
        log.warning(f"The CSV also has rows for images that were not given: {listed(spare)}")
    sources = []
    for image in images:
        if (roads := named.get(pairing_key(image.stem))) is not None:
            with open_scene(image, tile, crs) as scene:
                roads = _in_own_pixels(roads, scene)
                sources.append(
                    Source(image, [Road(apply(~scene.scale, road)) for road in roads], crs=crs)
                )
    return all_paired(sources, images, tables)


def _in_own_pixels(roads: Lines, scene: Scene) -> Lines:
    if scene.source_size == SPACENET_MUL_SIZE and SPACENET_CHIP.search(Path(scene.name).stem):
        roads = [road / SPACENET_MUL_STEP for road in roads]
    if any((road > np.add(scene.source_size, 1)).any() for road in roads):
        raise UserError(
            f"the CSV's roads run beyond the {scene.source_size} pixels of {scene.name}, so they "
            "were drawn on an image of another size. Give that image, or roads as GeoJSON."
        )
    return roads


def extent(bounds: tuple[float, ...]) -> str:
    left, bottom, right, top = bounds
    if np.isnan(left):
        return "beyond the reach of this CRS"
    return f"x {left:.9g} to {right:.9g}, y {bottom:.9g} to {top:.9g}"


def lonlat_bounds(path: Path) -> tuple[float, ...] | None:
    with open_raster(path) as raster:
        box = on_earth(raster.crs) and reproject_box(raster.bounds, raster.crs, LONLAT)
    return tuple(np.round(box, 6)) if box else None


def all_paired(sources: list[Source], images: list[Path], labels: list[Path]) -> list[Source]:
    """Report the images without labels, which are left out and never taught as empty."""
    paired = {source.image for source in sources}
    unpaired = [image for image in images if image not in paired]
    if not sources:
        raise UserError(
            f"no image pairs with any labels, by name or by location.\n  images: {listed(images)}"
            f"\n  labels: {listed(labels) or 'none'}\n"
            "  Name them alike, as 12_sat.jpg and 12_mask.png."
        )
    if unpaired:
        log.warning(f"Left out {len(unpaired):,} unpaired, with no labels: {listed(unpaired)}")
    return sources
