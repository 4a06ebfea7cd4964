"""Any image, as the model sees it: RGB bytes at the model's ground resolution, read by window.

A scene keeps its file's axes and is only stretched along them, until its pixels are square on the
ground. So scene pixels, source pixels and map coordinates differ by an affine map.
"""

import io
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import rasterio
from affine import Affine
from numpy.typing import NDArray
from PIL import Image
from rasterio.crs import CRS
from rasterio.enums import MaskFlags, Resampling
from rasterio.io import DatasetReader
from rasterio.windows import Window

from navgpt_lite.errors import UserError
from navgpt_lite.geo import nodata
from navgpt_lite.geo.colours import ValueRange, choose_bands, measure_range, to_bytes
from navgpt_lite.geo.nodata import CELL_PX, Mask
from navgpt_lite.geo.projection import LONLAT, apply, ground_length_m, on_earth, reproject
from navgpt_lite.geo.raster import gdal_reading, open_raster, read_colours
from navgpt_lite.roads.road import Lines
from navgpt_lite.roads.tile import Pixels, TileSpec
from navgpt_lite.terminal import log

Box = tuple[int, int, int, int]  # left, top, right, bottom
ImageSource = str | Path | Image.Image | NDArray

EARTH_CENTRED = CRS.from_epsg(4978)  # metres in three dimensions: true lengths anywhere
SAME_SCALE = 0.01  # a smaller difference in scale is not worth the blur of resampling
MAX_ENLARGEMENT = 16


class Scene:
    """An image, opened on demand. `width`, `height`, `read` and `transform` are in its pixels."""

    def __init__(self, file: Path | bytes, name: str, tile: TileSpec, crs: CRS | None) -> None:
        self.file, self.name, self.tile = file, name, tile
        raster = self.raster
        self.bands = choose_bands(raster, tile.bands)
        self.crs = None if raster.transform.is_identity else on_earth(raster.crs) or crs
        self.width, self.height = self.source_size = raster.width, raster.height
        self.pixel_m = tile.resolution_m  # None: unknown
        if self.crs:
            across_m, down_m = self._source_pixel_m()
            self.pixel_m = tile.resolution_m or max(across_m, down_m)
            self.width = self._resampled(raster.width, across_m, self.pixel_m)
            self.height = self._resampled(raster.height, down_m, self.pixel_m)
        self.scale = Affine.scale(raster.width / self.width, raster.height / self.height)
        self.transform = raster.transform @ self.scale  # to map coordinates, or source pixels

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        vars(self).pop("raster", None)  # which closes it

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "raster"}

    @cached_property
    def raster(self) -> DatasetReader:
        with gdal_reading(self.name):
            file = self.file
            return open_raster(file) if isinstance(file, Path) else rasterio.open(io.BytesIO(file))

    def read(self, x: int, y: int, width: int, height: int) -> tuple[Pixels, Mask]:
        """Return a window's pixels and which of them show ground. It may overhang the scene."""
        # Look further around only if something blank is near enough to matter.
        for margin in (nodata.FRINGE_CELLS * CELL_PX + CELL_PX, nodata.CONTEXT_PX):
            left, top = ((start - margin) // CELL_PX * CELL_PX for start in (x, y))
            right, bottom = (
                -(-(end + margin) // CELL_PX) * CELL_PX for end in (x + width, y + height)
            )
            colours, levels, declared, outside = self._read(left, top, right, bottom)
            if not (nodata.blank_cells(levels) & ~nodata.cells(outside)).any():
                break
        asked = np.s_[y - top : y - top + height, x - left : x - left + width]
        bands = [band[asked] for band in colours] * (3 // len(colours))
        return np.stack(bands, axis=-1), ~nodata.find_nodata(levels, declared, outside)[asked]

    def to_source(self, roads: Lines) -> Lines:
        """Convert roads from scene pixels to the pixels of the image file."""
        return _convert(roads, lambda points: apply(self.scale, points))

    def to_lonlat(self, roads: Lines) -> Lines:
        """Convert roads from the pixels of a georeferenced scene to longitude and latitude."""
        return _convert(roads, lambda points: self.to_map(points, LONLAT))

    def to_map(self, points: NDArray[np.float64], crs: CRS) -> NDArray[np.float64]:
        return reproject(apply(self.transform, points), self.crs, crs)

    def from_map(self, points: NDArray[np.float64], crs: CRS) -> NDArray[np.float64]:
        return apply(~self.transform, reproject(points, crs, self.crs))

    def source_window(self, left: int, top: int, right: int, bottom: int) -> Window:
        """Return the file's pixels, with fractions, under a box that is inside the scene."""
        across, down = self.scale.a, self.scale.e
        return Window(left * across, top * down, (right - left) * across, (bottom - top) * down)

    @cached_property
    def own_range(self) -> ValueRange | None:
        with gdal_reading(self.name):
            return measure_range(self.raster, self.bands)

    @cached_property
    def _value_range(self) -> ValueRange | None:
        trained, own = self.tile.value_range, self.own_range
        if trained and own and (own[1] <= trained[0] or own[0] >= trained[1]):
            log.warning(
                f"{self.name} holds values from {own[0]:g} to {own[1]:g}, all outside the "
                f"dataset's {trained[0]:g} to {trained[1]:g}, so it is scaled by its own."
            )
            return own
        return trained or own

    def _read(self, left: int, top: int, right: int, bottom: int) -> tuple[NDArray, ...]:
        """Return a box's bands, their blankness, declared no-data and what is outside the scene."""
        shape = bottom - top, right - left
        colours = np.zeros((3, *shape), np.uint8)
        levels, declared = np.zeros(shape, np.uint8), np.zeros(shape, bool)
        outside = np.ones(shape, bool)
        x0, y0, x1, y1 = max(left, 0), max(top, 0), min(right, self.width), min(bottom, self.height)
        if x0 < x1 and y0 < y1:
            window, size = self.source_window(x0, y0, x1, y1), (y1 - y0, x1 - x0)
            with gdal_reading(self.name):
                values = read_colours(self.raster, self.bands, window, size, Resampling.cubic)
                present = np.isfinite(values).all(axis=0)
                if MaskFlags.all_valid not in self.raster.mask_flag_enums[0]:
                    masks_shape = (len(self.bands), *size)
                    masks = self.raster.read_masks(list(self.bands), None, masks_shape, window)
                    present &= masks.any(axis=0)
            inside = np.s_[y0 - top : y1 - top, x0 - left : x1 - left]
            colours[:, *inside] = to_bytes(values, self._value_range) * present
            levels[inside] = nodata.blankness(values) * present
            declared[inside], outside[inside] = ~present, False
        return colours, levels, declared, outside

    def _source_pixel_m(self) -> tuple[float, float]:
        """Return the ground size of the file's central pixel, across and down."""
        centre = np.array(self.source_size) / 2
        points = apply(self.raster.transform, centre + np.array([(0, 0), (1, 0), (0, 1)]))
        lonlat = reproject(points, self.crs, LONLAT)
        if not (np.isfinite(lonlat).all() and (abs(lonlat[:, 1]) <= 90).all()):
            fault = "has a wrong CRS" if on_earth(self.raster.crs) else "has no CRS"
            raise UserError(
                f"{self.name} {fault}: it lies at {points[0].round(2).tolist()}, which is nowhere "
                f"in {self.crs}. Give the file its CRS, or build with `--crs EPSG:NUMBER`."
            )
        return ground_length_m(lonlat[[0, 1]]), ground_length_m(lonlat[[0, 2]])

    def _resampled(self, count: int, source_m: float, scene_m: float) -> int:
        factor = source_m / scene_m
        if factor > MAX_ENLARGEMENT:
            raise UserError(
                f"{self.name} has pixels of {source_m:,.1f} m, too coarse to enlarge to "
                f"{scene_m:g} m. Use sharper imagery, or build with a coarser `--resolution`."
            )
        return count if abs(factor - 1) < SAME_SCALE else max(1, round(count * factor))


def open_scene(source: ImageSource, tile: TileSpec, crs: CRS | None = None) -> Scene:
    """Open a file, a PIL image or a (height, width[, bands]) array the way `tile` says.

    `crs` is for a world file with no `.prj` beside it.
    """
    if not isinstance(source, str | Path):
        return Scene(_in_memory(source), "image", tile, None)
    path = Path(source).expanduser()
    for sidecar in map(path.with_suffix, (".prj", ".PRJ")):  # GDAL reads them for vectors only
        if sidecar.exists() and not open_raster(path).crs:
            with gdal_reading(sidecar):
                crs = CRS.from_user_input(sidecar.read_text(encoding="utf-8-sig"))
    return Scene(path.absolute(), str(path), tile, crs)


def _in_memory(image: Image.Image | NDArray) -> bytes:
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F")):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        alpha = {"photometric": "RGB", "alpha": "YES"} if image.mode == "RGBA" else {}
    else:
        alpha = {"photometric": "MINISBLACK"}
    given = np.asarray(image)
    array = np.atleast_3d(given)
    if given.ndim not in (2, 3) or not array.size or array.shape[2] > min(array.shape[:2]):
        raise UserError(f"an image array is (height, width[, bands]), not {given.shape}.")
    if array.dtype in (bool, np.float16):  # GeoTIFF has neither
        array = array.astype(np.float32)
    height, width, count = array.shape
    file = io.BytesIO()
    profile = {"dtype": array.dtype, **alpha}
    with (
        gdal_reading("image"),
        rasterio.open(file, "w", "GTiff", width, height, count, **profile) as out,
    ):
        out.write(array.transpose(2, 0, 1))
    return file.getvalue()


def _convert(roads: Lines, convert: Callable[[NDArray], NDArray]) -> Lines:
    if not roads:
        return []
    return np.split(
        convert(np.concatenate(roads)), np.cumsum([len(road) for road in roads[:-1]], dtype=int)
    )
