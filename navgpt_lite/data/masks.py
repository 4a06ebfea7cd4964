"""Road masks: 0/1 or 0/255, grey, RGB or palette, JPEG noise and all."""

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import Resampling
from rasterio.io import DatasetReader

from navgpt_lite.data.colours import choose_bands
from navgpt_lite.data.imagery import Scene
from navgpt_lite.data.nodata import Mask
from navgpt_lite.data.raster import gdal_reading, read_colours
from navgpt_lite.errors import UserError

MAX_ROAD_SHARE = 0.6
LOWEST_JPEG_PEAK = 128  # anything fainter in a JPEG is noise
MAX_CLASS_ID = 32
MAX_FINE_PIXELS = 16 << 20


def read_mask(mask: DatasetReader, scene: Scene, box: tuple[int, int, int, int]) -> Mask:
    """Return which scene pixels of `box` are road."""
    left, top, right, bottom = box
    # A mask finer than the scene is read finely and pooled, so that thin lines survive.
    fine = int(np.ceil(max(scene.scale.a, scene.scale.e)))
    width, bands = right - left, choose_bands(mask, None)
    rows = max(1, MAX_FINE_PIXELS // (width * fine**2))
    strips = []
    for y in range(top, bottom, rows):
        height = min(rows, bottom - y)
        window, shape = (
            scene.source_window(left, y, right, y + height),
            (height * fine, width * fine),
        )
        with gdal_reading(mask.name):
            values = read_colours(mask, bands, window, shape, Resampling.nearest).max(axis=0)
        strips.append(values.reshape(height, fine, -1).max(1).reshape(height, width, fine).max(2))
    return _threshold(np.nan_to_num(np.concatenate(strips)), mask)


def _threshold(values: NDArray, mask: DatasetReader) -> Mask:
    peak = max(values.max(), LOWEST_JPEG_PEAK if mask.driver == "JPEG" else 0)
    if 1 < peak <= MAX_CLASS_ID and (values == 1).any():
        raise UserError(
            f"{mask.name} holds several classes, numbered up to {peak}. "
            "Save the road class alone, as 1 or 255 on 0."
        )
    road = values > peak / 2
    if road.mean() > MAX_ROAD_SHARE:
        raise UserError(
            f"{mask.name} marks {road.mean():.0%} of the ground as road, so it is inverted or not "
            "a mask. Roads are bright on black. Check the order of --images and --masks."
        )
    return road
