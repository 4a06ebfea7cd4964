"""Pairing images with road masks."""

from pathlib import Path

from rasterio.crs import CRS

from navgpt_lite.geo.masks import RoadMask
from navgpt_lite.geo.pairing import pair_by_name
from navgpt_lite.geo.scene import open_scene
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.tiling.labels.labelled_image import (
    Image,
    LabelledImage,
    all_paired,
    lonlat_bounds,
    named,
)


def mask_sources(
    images: list[Image], masks: list[Path], tile: TileSpec, crs: CRS | None, values: tuple[str, ...]
) -> list[LabelledImage]:
    """Pair images with masks by name, or else by lying on the same ground."""
    names = list(map(named, images))
    pairs = {names[0]: masks[0]} if len(images) == len(masks) == 1 else pair_by_name(names, masks)
    unnamed = set(masks) - set(pairs.values()) if len(pairs) < len(images) else set()
    spare = {at: mask for mask in sorted(unnamed) if (at := lonlat_bounds(mask, TileSpec()))}
    sources = []
    for image, name in zip(images, names, strict=True):
        path = pairs.get(name)
        if not path and spare and (at := lonlat_bounds(image, tile)):
            path = spare.get(at)
        if path:
            mask = RoadMask(path, values)
            with open_scene(image, tile, crs) as scene:
                mask.check_fits(scene)
            sources.append(LabelledImage(image, mask, crs=crs))
    return all_paired(sources, images, masks)
