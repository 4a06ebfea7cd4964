"""Road masks: 0/1 or 0/255, grey, RGB or palette, JPEG noise and all."""

import math

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import Resampling
from rasterio.io import DatasetReader

from navgpt_lite.errors import UserError
from navgpt_lite.geo.colours import choose_bands
from navgpt_lite.geo.nodata import Mask
from navgpt_lite.geo.raster import gdal_reading, read_colours
from navgpt_lite.geo.scene import Box, Scene

MAX_ROAD_SHARE = 0.6
MAX_GREY_SHARE = 0.3
GREY = (0.15, 0.85)  # of the brightest value
LOWEST_JPEG_PEAK = 128  # anything fainter in a JPEG is noise
MAX_CLASS_ID = 32
MAX_FINE_PIXELS = 16 << 20


def read_mask(mask: DatasetReader, scene: Scene, box: Box) -> Mask:
    """Return which scene pixels of `box` are road."""
    return read_labels(mask, scene, box)[0]


def read_labels(mask: DatasetReader, scene: Scene, box: Box) -> tuple[Mask, Mask]:
    """Return which scene pixels of `box` are road, and which are labelled at all."""
    values = _read_pooled(mask, scene, box)
    # Many masks declare their background, 0, as no-data. Any other value means it.
    labelled = np.isfinite(values) & (values != (mask.nodata or np.nan))
    return _threshold(np.where(labelled, values, 0), mask), labelled


def _read_pooled(mask: DatasetReader, scene: Scene, box: Box) -> NDArray:
    """Read a mask at its own scale or finer, and keep the highest value under each scene pixel."""
    left, top, right, bottom = box
    fine = math.ceil(max(scene.scale.a, scene.scale.e))
    width, bands = right - left, choose_bands(mask, None)
    rows = max(1, MAX_FINE_PIXELS // (width * fine**2))
    strips = []
    for y in range(top, bottom, rows):
        height = min(rows, bottom - y)
        window = scene.source_window(left, y, right, y + height)
        with gdal_reading(mask.name):
            values = read_colours(
                mask, bands, window, (height * fine, width * fine), Resampling.nearest
            )
        values = values.max(axis=0).reshape(height, fine, -1).max(axis=1)
        strips.append(values.reshape(height, width, fine).max(axis=2))
    return np.concatenate(strips)


def _threshold(values: NDArray, mask: DatasetReader) -> Mask:
    peak = float(max(values.max(), LOWEST_JPEG_PEAK if mask.driver == "JPEG" else 0))
    between = values[(values > 0) & (values < peak)]
    ones = between == 1
    if ones.any() and (peak <= MAX_CLASS_ID or (ones.all() and mask.driver != "JPEG")):
        raise UserError(
            f"{mask.name} holds several classes, from 1 to {peak:g}. "
            "Save the road class alone, as 1 or 255 on 0."
        )
    if (
        (between > GREY[0] * peak) & (between < GREY[1] * peak)
    ).sum() > MAX_GREY_SHARE * values.size:
        raise UserError(
            f"{mask.name} is not a road mask: it has many shades, like a photograph. "
            "Check which files are the images and which the masks."
        )
    road = values > peak / 2
    if road.mean() > MAX_ROAD_SHARE:
        raise UserError(
            f"{mask.name} marks {road.mean():.0%} of the ground as road, so it looks inverted. "
            "Save roads bright on black."
        )
    return road
