"""Points of shape (n, 2) between pixels and coordinate systems. Longitude comes first."""

import numpy as np
from affine import Affine
from numpy.typing import NDArray
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

Points = NDArray[np.float64]

LONLAT = CRS.from_epsg(4326)


def apply(transform: Affine, points: Points) -> Points:
    return np.stack(transform @ (points[..., 0], points[..., 1]), axis=-1)


def reproject(points: Points, source: CRS, target: CRS) -> Points:
    """Return `points` in `target`, or infinities if that cannot hold them."""
    if source == target or not len(points):
        return points
    try:
        return np.column_stack(warp.transform(source, target, *points.T))
    except CPLE_BaseError:
        return np.full(points.shape, np.inf)
