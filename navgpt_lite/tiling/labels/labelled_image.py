"""An image with its labels."""

from dataclasses import dataclass
from pathlib import Path

import shapely
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.geo.masks import RoadMask
from navgpt_lite.geo.pairing import listed
from navgpt_lite.geo.projection import LONLAT
from navgpt_lite.geo.scene import open_scene
from navgpt_lite.geo.sources.finding import image_name
from navgpt_lite.roads.geometry import Box
from navgpt_lite.roads.road import Roads
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.terminal import log

Image = Path | str  # a file, a z/x/y folder or a URL


@dataclass(frozen=True)
class LabelledImage:
    image: Image
    labels: RoadMask | Roads  # in scene pixels
    coverage: shapely.Geometry | None = None  # the labelled ground, likewise; None: all of it
    crs: CRS | None = None  # for a file that declares none
    stated: bool = False  # `coverage` is no guess, so a tile may reach beyond it and show black

    @property
    def roads(self) -> Roads:
        """The roads that are known before any mask is traced."""
        return [] if isinstance(self.labels, RoadMask) else self.labels


def named(image: Image) -> Path:
    """Return a path to pair an image by, and to show. Of a URL it is the file's name alone."""
    return image if isinstance(image, Path) else Path(image_name(image))


def lonlat_bounds(image: Image, tile: TileSpec) -> Box | None:
    """Return where an image lies, if it declares a CRS."""
    with open_scene(image, TileSpec(bands=tile.bands)) as scene:
        return tuple(round(side, 6) for side in scene.outline(LONLAT).bounds) if scene.crs else None


def all_paired(
    sources: list[LabelledImage], images: list[Image], labels: list[Path]
) -> list[LabelledImage]:
    """Report the images without labels, which are left out and never taught as empty."""
    paired = {source.image for source in sources}
    unpaired = [named(image) for image in images if image not in paired]
    if not sources:
        raise UserError(
            f"no image pairs with any labels, by name or by location.\n  images: {listed(unpaired)}"
            f"\n  labels: {listed(labels) or 'none'}\n"
            "  Name them alike, as 12_sat.jpg and 12_mask.png."
        )
    if unpaired:
        log.warning(f"Left out {len(unpaired):,} unpaired, with no labels: {listed(unpaired)}")
    return sources
