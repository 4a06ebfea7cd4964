"""What one tile may be taught: its roads, clipped and turned with its pixels.

A symmetry is 0 to 7. Bit 0 mirrors x, bit 1 mirrors y, and bit 2 then swaps x and y.
"""

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray

from navgpt_lite.geo.nodata import Mask
from navgpt_lite.geo.projection import apply
from navgpt_lite.roads import geometry
from navgpt_lite.roads.road import Lines, Road, Roads
from navgpt_lite.roads.tile import Pixels

SYMMETRIES = 8
SLIVER_PX = 4
MIN_VALID_SHARE = 0.9
MIN_LABELLED_SHARE = 0.95


def is_labelled(boxes: NDArray[np.object_], coverage: shapely.Geometry | None) -> Mask:
    """Return which tiles lie on labelled ground. With no `coverage`, all of it is."""
    if coverage is None:
        return np.ones(len(boxes), bool)
    covered = shapely.area(shapely.intersection(boxes, coverage))
    return covered >= MIN_LABELLED_SHARE * shapely.area(boxes)


def tile_roads(roads: Lines, x: int, y: int, symmetry: int, size_px: int) -> Roads:
    """Return the roads of the tile at (x, y), as its caption holds them."""
    inside = geometry.split_at_junctions(geometry.clip(roads, (x, y, x + size_px, y + size_px)))
    degree = geometry.degrees(inside)
    to_tile = dihedral(symmetry, size_px) @ Affine.translation(-x, -y)
    kept = [
        apply(to_tile, road)
        for road in inside
        if min(degree[end] for end in geometry.ends(road)) > 1 or geometry.length(road) >= SLIVER_PX
    ]
    return [Road(line) for line in geometry.canonical(kept, size_px)]


def dihedral_pixels(pixels: Pixels, symmetry: int) -> Pixels:
    mirrored = pixels[:: -1 if symmetry & 2 else 1, :: -1 if symmetry & 1 else 1]
    return mirrored.swapaxes(0, 1) if symmetry & 4 else mirrored


def dihedral(symmetry: int, size: int) -> Affine:
    mirror_x, mirror_y = symmetry & 1, symmetry >> 1 & 1
    mirror = Affine(1 - 2 * mirror_x, 0, size * mirror_x, 0, 1 - 2 * mirror_y, size * mirror_y)
    return Affine.permutation() @ mirror if symmetry & 4 else mirror
