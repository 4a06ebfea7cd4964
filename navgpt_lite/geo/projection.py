"""Points of shape (n, 2) between pixels and coordinate systems. Longitude comes first."""

from functools import lru_cache

import numpy as np
from affine import Affine
from numpy.typing import NDArray
from pyproj import Geod, Transformer
from rasterio import warp
from rasterio.crs import CRS

from navgpt_lite.roads.geometry import Box

Points = NDArray[np.float64]

LONLAT = CRS.from_epsg(4326)
WGS84 = Geod(ellps="WGS84")

_transformer = lru_cache(Transformer.from_crs)


def on_earth(crs: CRS | None) -> CRS | None:
    """Return `crs`, unless it is a local one that converts to no other."""
    return crs if crs and (crs.is_geographic or crs.is_projected) else None


def apply(transform: Affine, points: Points) -> Points:
    a, b, c, d, e, f = transform[:6]
    x, y = points[..., 0], points[..., 1]
    return np.stack([a * x + b * y + c, d * x + e * y + f], axis=-1)


def reproject(points: Points, source: CRS, target: CRS) -> Points:
    """Return `points` in `target`, or infinities if that cannot hold them."""
    if source == target or not len(points):
        return points
    return np.column_stack(_transformer(source, target, always_xy=True).transform(*points.T))


def ground_length_m(lonlat: Points) -> float:
    return WGS84.line_length(*lonlat.T)


def reproject_box(box: Box, source: CRS, target: CRS) -> Box | None:
    """Return a box around `box` in `target`, or None if there is no such box."""
    if not on_earth(target):
        return None
    left, bottom, right, top = bounds = warp.transform_bounds(source, target, *box)
    return bounds if np.isfinite(bounds).all() and left < right and bottom < top else None
