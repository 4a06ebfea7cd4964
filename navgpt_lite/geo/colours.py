"""Which bands of a raster are red, green and blue, and how their values become bytes."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader
from rasterio.windows import Window

from navgpt_lite.errors import UserError

ValueRange = tuple[float, float]

MAX_PLAIN_BANDS = 4  # beyond this, colour tags are a writer's default and cannot be trusted
RANGE_PERCENTILES = (0.5, 99.5)
SAMPLE_WINDOWS = 6  # along each side
SAMPLE_WINDOW_PX = 128


def choose_bands(raster: DatasetReader, chosen: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the three bands to read, or the one of a grey or palette image.

    `chosen` is for imagery like the one it was chosen for. An ordinary picture that lacks those
    bands, such as an RGB export of an 8-band scene, is read as it is.
    """
    if chosen and max(chosen) <= raster.count:
        return chosen
    if raster.count > MAX_PLAIN_BANDS:
        raise UserError(
            f"{raster.name} has {raster.count} bands. Say which are red, green and blue when you "
            "build the dataset (`--bands 5,3,2` for WorldView), or export those three."
        )
    colours = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
    if set(colours) <= set(raster.colorinterp):
        return tuple(raster.colorinterp.index(colour) + 1 for colour in colours)
    return (1, 2, 3) if raster.count >= 3 else (1,)


def measure_range(raster: DatasetReader, bands: Sequence[int]) -> ValueRange | None:
    """Return the values to show as black and white, from windows spread over the raster.

    None: the raster is 8-bit, or holds no data.
    """
    if raster.dtypes[0] == "uint8" or raster.colorinterp[0] == ColorInterp.palette:
        return None
    height, width = (min(SAMPLE_WINDOW_PX, side) for side in raster.shape)
    rows = np.unique(np.linspace(0, raster.height - height, SAMPLE_WINDOWS, dtype=int))
    columns = np.unique(np.linspace(0, raster.width - width, SAMPLE_WINDOWS, dtype=int))
    windows = [Window(x, y, width, height) for y, x in product(rows, columns)]
    values = np.concatenate(
        [_data_of(raster.read(list(bands), window=w, masked=True)) for w in windows]
    )
    if not len(values):  # the data lies between the windows
        shape = (len(bands), *np.minimum(raster.shape, SAMPLE_WINDOWS * SAMPLE_WINDOW_PX))
        values = _data_of(raster.read(list(bands), out_shape=shape, masked=True))
    if not len(values):
        return None
    low, high = map(float, np.percentile(values, RANGE_PERCENTILES))
    return (low, high) if low < high else (low - abs(low), low + abs(low))


def _data_of(pixels: np.ma.MaskedArray) -> NDArray:
    values = pixels.compressed()
    return values[np.isfinite(values) & (values != 0)]


def to_bytes(values: NDArray, value_range: ValueRange | None) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    low, high = value_range or (0, 255)
    shares = (np.nan_to_num(values.clip(low, high), nan=low).astype(np.float32) - low) / (
        high - low
    )
    return np.rint(shares * 255).astype(np.uint8)
