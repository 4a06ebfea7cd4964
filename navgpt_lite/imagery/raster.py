"""Arrays, files, files on a server and tile folders: their place, colour bands and own values."""

import copy
import hashlib
import os
import re
import threading
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageOps
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.transform import RPCTransformer, from_gcps

from navgpt_lite.errors import UserError
from navgpt_lite.imagery import web
from navgpt_lite.imagery.crs import LONLAT, Grid, apply, on_earth, world_grid
from navgpt_lite.imagery.patch import Box, Patch, slices, squares

RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".jp2", ".mbtiles", ".png", ".jpg", ".jpeg", ".webp")
GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 384 << 20,  # bytes; the default grows with the machine
    # Left alone, GDAL makes up the lost end of a truncated JPEG or PNG.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,
}
MAX_ZOOM = 24
MAX_PIXEL_DEGREES = 1e-3  # smaller pixels are not in metres
MIN_MAP_COORDINATE = 1000  # nearer to 0, a transform only turns or scales a picture
RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
MAX_PLAIN_BANDS = 4  # beyond this, colour tags are a writer's default and cannot be trusted

# "Red", "R", "B04 (red)", "band_3_red" or "Red (630-690 nm)", but not "Red edge" or "Coastal blue".
_COLOUR_NAME = re.compile(
    r"(?:(?:b\d+|band|sr|toa)[\W\d_]*)*(red|green|blue|[rgb]$)(?:[\W\d_]|band|nm)*"
)
_OPENER_LOCK = threading.RLock()  # rasterio adds each opener to a table of GDAL's that has no lock


@contextmanager
def gdal_reading(name: str | Path) -> Iterator[None]:
    """Run GDAL with bounded memory, and turn its failures into a message about `name`."""
    try:
        with rasterio.Env(**GDAL_OPTIONS), warnings.catch_warnings():
            warnings.simplefilter("ignore", NotGeoreferencedWarning)
            yield
    except (RasterioError, CRSError) as error:
        raise UserError(
            f"{name} is truncated, damaged or not an image ({error.__cause__ or error}). "
            "Copy or export it again."
        ) from None


def check_name(path: Path) -> None:
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError:
        raise UserError(f"the path {path} is not UTF-8, which GDAL needs. Rename it.") from None


class UnknownBands(UserError):
    """Nothing says which of an image's many bands are red, green and blue."""


@dataclass(frozen=True)
class BandChoice:
    given: tuple[int, ...] | None = None  # by --bands
    stored: tuple[int, ...] | None = None  # with a model, for imagery like its dataset's

    def of(self, name: str, count: int, rgb: tuple[int, ...], alphas: list[int]) -> tuple[int, ...]:
        """Return three bands to read, or one of grey. `rgb` are any that the image declares."""
        if self.given:
            if (last := max(self.given)) > count:
                raise UserError(f"{name} has {count} band(s), so --bands cannot name band {last}.")
            return self.given
        usable = set(range(1, count + 1)) - set(alphas)
        if self.stored and set(self.stored) <= usable and set(self.stored) != set(rgb):
            return self.stored
        if not rgb and count > MAX_PLAIN_BANDS:
            raise UnknownBands(
                f"{name} has {count} bands. Say which are red, green and blue "
                "(`--bands 5,3,2` for WorldView), or export those three."
            )
        return rgb or ((1, 2, 3) if count >= 3 else (1,))


class Source(ABC):
    """Any kind of image, which may have a place on the map."""

    name: str  # for messages; it holds no key
    version: str  # changes when the pixels do
    size: tuple[int, int]
    bands: tuple[int, ...] = (1, 2, 3)
    channels = 3  # of what `read` gives: 1 for grey
    dtype: np.dtype = np.dtype(np.uint8)
    palette: NDArray[np.uint8] | None = None
    nodata: float | None = None
    grid = Grid()
    declares_crs = False
    declares_nodata = False  # if so, nothing else is taken for no-data
    is_file = False  # a fault in a file lasts, where a server's may pass
    is_lossy = False
    pixel_m: tuple[float, float] | None = None  # across and down; None: unknown

    @abstractmethod
    def read(self, box: Box) -> Patch:
        """Return a box that lies within `size`."""

    def coarser(self, factor: float) -> "Source":
        """Return a version that is quicker to read, and still good for reducing by `factor`."""
        return self

    @property
    def transform(self) -> rasterio.Affine:
        return self.grid.transform

    @property
    def outline(self) -> shapely.Geometry:
        return shapely.box(0, 0, *self.size)

    def georeference(self, crs: CRS | None, resolution_m: float | None) -> str | None:
        """Set `pixel_m`, by the user's values if need be. Return any warning, to follow `name`."""
        middle, is_placed = np.divide(self.size, 2), not self.transform.is_identity
        (x, y), crs, warning = apply(self.transform, middle), self.grid.crs or crs, None
        if is_placed and not (crs or resolution_m):
            units = self.grid.pixel_m(middle)
            if max(units) < MAX_PIXEL_DEGREES and abs(x) <= 360 and abs(y) <= 90:
                crs = LONLAT
                warning = "has no CRS, so it is taken to be in degrees. If not, give --crs."
            elif max(abs(self.transform.c), abs(self.transform.f)) > MIN_MAP_COORDINATE:
                self.pixel_m = units
                return (
                    f"has no CRS, so its units are taken as metres, {max(units):.3g} a pixel, and "
                    "its roads are given in pixels. Give --crs to place them."
                )
        if not (is_placed and crs):
            if resolution_m:
                self.pixel_m = resolution_m, resolution_m
                return None
            return (
                "is not georeferenced, so it is taken to be at the model's own scale. "
                "If not, give --resolution."
            )
        own, self.grid = self.grid.crs, replace(self.grid, crs=crs, middle_x=x)
        if not np.isfinite(self.grid.ground_axes(middle)).all():
            raise UserError(
                f"{self.name} has {'a wrong' if own else 'no'} CRS: it lies at {x:.2f}, {y:.2f}, "
                f"which is nowhere in {crs}. Give the file its CRS, or name one with --crs."
            )
        self.pixel_m = self.grid.pixel_m(middle)
        return "is georeferenced, so --resolution has no effect on it." if resolution_m else warning


class ArraySource(Source):
    def __init__(self, image: Image.Image | NDArray, bands: BandChoice) -> None:
        alphas = []
        if isinstance(image, Image.Image):
            image = ImageOps.exif_transpose(image)
            if not image.mode.startswith(("I", "F")):
                alphas = [4] if image.has_transparency_data else []
                image = image.convert("RGBA" if alphas else "RGB")
        array = np.atleast_3d(np.asarray(image))
        if array.dtype.kind not in "buif":
            raise UserError(f"an image is one path, URL, PIL image or array, not {image!r:.80}.")
        if array.ndim != 3 or not 0 < array.shape[2] <= min(array.shape[:2]):
            raise UserError(f"an image array is (height, width[, bands]), not {array.shape}.")
        height, width, count = array.shape
        is_rgb = alphas or (count == 3 and array.dtype == np.uint8)
        self.name, self.size = "image", (width, height)
        self.bands = bands.of(self.name, count, (1, 2, 3) if is_rgb else (), alphas)
        values = array.take(np.subtract(self.bands, 1), axis=2)
        self._values = values.astype(np.float32) if values.dtype in (bool, np.float16) else values
        self._present = array[..., 3] > 0 if alphas else np.isfinite(values).all(axis=2)
        self.channels, self.dtype = len(self.bands), self._values.dtype
        self.declares_nodata = not self._present[[0, -1]][:, [0, -1]].all()  # as a file's corners
        self.version = hashlib.sha256(array.tobytes()).hexdigest() + str(array.shape)

    def read(self, box: Box) -> Patch:
        part = slices(box, (0, 0, *self.size))
        return Patch.of(self._values[part].copy(), self._present[part])


class RasterFile(Source):
    is_file = True

    def __init__(self, path: Path, bands: BandChoice) -> None:
        self.location, self.name = str(path.absolute()), str(path)
        self._options: dict[str, object] = {}  # for GDAL, to open it with
        if not path.is_file():
            raise UserError(f"there is no image file at {path}. Check the path.")
        check_name(path)
        with gdal_reading(path), rasterio.open(self.location) as raster:
            self.version = _version_of(file for file in map(Path, raster.files) if file.exists())
            self._describe(raster, bands)
            # Georeferencing describes the pixels as they are stored.
            if self.transform.is_identity and raster.tags().get("EXIF_Orientation", "1") != "1":
                self._options = {"APPLY_ORIENTATION": "YES"}
                with self._opened() as turned:
                    self.size, self._overviews = turned.shape[::-1], turned.overviews(1)
        for sidecar in map(path.with_suffix, (".prj", ".PRJ")):  # GDAL reads them for vectors only
            if sidecar.exists() and not (self.grid.crs or self.transform.is_identity):
                with gdal_reading(sidecar):
                    crs = CRS.from_user_input(sidecar.read_text("utf-8-sig", errors="replace"))
                self.grid = Grid(self.transform, on_earth(crs))

    def _describe(self, raster: DatasetReader, bands: BandChoice) -> None:
        if not raster.count or "complex" in raster.dtypes[0]:
            raise UserError(f"{self.name} holds no single optical image. Export one as a GeoTIFF.")
        self.grid, self.size = _grid_of(raster, self.name), (raster.width, raster.height)
        rgb, alphas = _declared_bands(raster.colorinterp, raster.descriptions)
        self.bands = bands.of(self.name, raster.count, rgb, alphas)
        if raster.colorinterp[0] == ColorInterp.palette:
            self.palette = np.array(list(raster.colormap(1).values()), np.uint8)
        else:
            self.channels, self.dtype = len(self.bands), np.dtype(raster.dtypes[self.bands[0] - 1])
        compression = raster.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "")
        self.is_lossy = bool({"JPEG", "WEBP"} & {raster.driver, *compression.split()})
        self.declares_crs, self.nodata = bool(self.grid.crs), raster.nodata
        self._alphas = [band for band in alphas if band not in self.bands][-1:]
        self._has_mask = raster.mask_flag_enums[0] == [MaskFlags.per_dataset]
        self._overviews = raster.overviews(1)

    def read(self, box: Box) -> Patch:
        left, top, right, bottom = box
        window, shape = ((top, bottom), (left, right)), (bottom - top, right - left)
        with self._opened() as raster:
            values = np.empty((*shape, len(self.bands)), raster.dtypes[self.bands[0] - 1])
            planes = raster.read(list(self.bands), values.transpose(2, 0, 1), window)
            present = np.ones(shape, bool)
            if self.nodata is not None:
                present = np.any([plane != self.nodata for plane in planes], axis=0)
            if self._has_mask:
                present &= raster.read_masks(1, window=window) > 0
            for band in self._alphas:
                present &= raster.read(band, window=window) > 0
        if self.palette is None:
            return Patch.of(values, present)
        colours = self.palette.take(values[..., 0], axis=0, mode="clip")
        return Patch.of(colours[..., :3], present & (colours[..., 3] > 0))

    @cached_property
    def declares_nodata(self) -> bool:  # type: ignore[override]
        """A corner tells, as many alpha bands and no-data values are unused."""
        has_value = self.nodata is not None and not self.is_lossy  # JPEG blurs a no-data value
        corners = product(*((0, side - 1) for side in self.size))
        shown = (self.read((x, y, x + 1, y + 1)).present.all() for x, y in corners)
        return self._has_mask or (bool(self._alphas or has_value) and not all(shown))

    def coarser(self, factor: float) -> Source:
        # An overview may be aliased, so it is itself reduced by at least half.
        levels = [level for level, own in enumerate(self._overviews) if 2 * own <= factor]
        if not levels or self.grid.gcps:
            return self
        overview = copy.copy(self)
        overview._options = {"overview_level": levels[-1]}
        with overview._opened() as raster:
            overview.size = raster.width, raster.height
        overview.grid = self.grid.scaled(*np.divide(self.size, overview.size).tolist())
        return overview

    @contextmanager
    def _opened(self) -> Iterator[DatasetReader]:
        owner = os.getpid(), threading.get_ident()  # GDAL's handles cannot be shared
        with gdal_reading(self.name):
            yield _open(self.location, self.version, owner, **self._options)


# A file stays open from window to window, so that GDAL decodes each strip of it once.
@lru_cache(maxsize=16)
def _open(location: str, *_: object, **options: object) -> DatasetReader:
    return rasterio.open(location, **options)


close_files = _open.cache_clear


def _version_of(files: Iterable[Path]) -> str:
    stats = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stats).encode()).hexdigest()


def _declared_bands(
    tags: Sequence[ColorInterp], names: Sequence[str | None]
) -> tuple[tuple[int, ...], list[int]]:
    """Return any red, green and blue bands, and the alpha bands. Tags may be a writer's default."""
    found = [_COLOUR_NAME.fullmatch((name or "").strip().lower()) for name in names]
    initials, rgb = [match and match[1][0] for match in found], tuple[int, ...]()
    if all(initials.count(colour) == 1 for colour in "rgb"):
        rgb = tuple(initials.index(colour) + 1 for colour in "rgb")
    elif set(RGB) <= set(tags) and len(tags) <= MAX_PLAIN_BANDS:
        rgb = tuple(tags.index(colour) + 1 for colour in RGB)
    alphas = [band for band, tag in enumerate(tags, 1) if tag == ColorInterp.alpha]
    return rgb, [band for band in alphas if not re.search("(?i)nir|infra", names[band - 1] or "")]


def _grid_of(raster: DatasetReader, name: str) -> Grid:
    """Return where a file lies, by its transform, its control points or its sensor model."""
    if raster.transform.is_degenerate:
        raise UserError(f"{name} has pixels of no size. Check its world file or georeferencing.")
    if not raster.transform.is_identity:
        return Grid(raster.transform, on_earth(raster.crs))
    gcps, crs = raster.gcps
    if not gcps and raster.rpcs:
        rows, columns = np.transpose(list(product(*(np.linspace(0, n, 5) for n in raster.shape))))
        with RPCTransformer(raster.rpcs, RPC_HEIGHT=raster.rpcs.height_off) as sensor:
            places = sensor.xy(rows, columns, offset="ul")
        gcps, crs = list(map(GroundControlPoint, rows, columns, *places)), LONLAT
    pixels = np.array([(point.col, point.row) for point in gcps]).reshape(-1, 2)
    if len(gcps) < 3 or np.linalg.matrix_rank(pixels - pixels[0]) < 2:
        return Grid()
    transform = from_gcps(gcps)
    error_px = abs(apply(~transform, np.array([(point.x, point.y) for point in gcps])) - pixels)
    return Grid(transform, on_earth(crs), gcps=tuple(gcps) if error_px.max() > 0.5 else ())


class RemoteFile(RasterFile):
    """A GeoTIFF on a server, read through `web`, so that it is retried as a service is."""

    is_file = False

    def __init__(self, url: str, bands: BandChoice) -> None:
        self.name, self.location, self._options = web.name_of(url), url, {}
        headers = web.get_range(url, 0, 0).headers
        self._bytes = int(headers.get("Content-Range", "").rpartition("/")[2].strip("*") or 0)
        changed = headers.get("ETag"), headers.get("Last-Modified")
        self.version = repr((web.digest(url), self._bytes, changed))
        with self._opened() as raster:
            self._describe(raster, bands)

    @contextmanager
    def _opened(self) -> Iterator[DatasetReader]:
        errors: list[BaseException] = []

        def opener(name: str, mode: str = "rb") -> web.RangeFile:
            if name != "remote.tif":  # GDAL looks for sidecars
                raise FileNotFoundError(name)
            return web.RangeFile(self.location, self._bytes, self.version, errors)

        # Only GeoTIFF, as other formats can name further files and hosts. It is closed after each
        # read, because rasterio crashes if another thread closes a file that has an opener.
        options = {"driver": "GTiff", "opener": opener, **self._options}
        name = f"{self.name} at {web.host_of(self.location)}"
        try:
            with _OPENER_LOCK, gdal_reading(name), rasterio.open("remote.tif", **options) as raster:
                yield raster
        finally:
            if errors:
                raise errors[0] from None


class TileFolder(Source):
    """A folder of ZOOM/COLUMN/ROW.png. Its fullest zoom level is read as one image."""

    is_file = declares_crs = True

    def __init__(self, folder: Path, bands: BandChoice) -> None:
        levels: dict[int, dict[tuple[int, int], Path]] = defaultdict(dict)
        for zoom, column, row, path in tiles_in(folder.absolute()):
            levels[zoom][column, row] = path
        zoom = max(levels, key=lambda zoom: (len(levels[zoom]), zoom))
        paths, (columns, rows) = list(levels[zoom].values()), np.transpose(list(levels[zoom]))
        if (folder / "tilemapresource.xml").exists():  # gdal2tiles' mark of rows from the south
            rows = 2**zoom - 1 - rows
        if np.ptp(columns) > 2**zoom / 2:  # across the antimeridian
            columns = np.where(columns < 2**zoom / 2, columns + 2**zoom, columns)
        first = RasterFile(paths[0], bands)
        self.name, self.version, self.side = str(folder), _version_of(paths), first.size[0]
        self.bands, self.dtype, self._chosen = first.bands, first.dtype, bands
        self.palette, self.is_lossy = first.palette, first.is_lossy
        starts = np.column_stack([columns, rows]) * self.side
        corner = starts.min(axis=0)
        self.size = tuple((np.ptp(starts, axis=0) + self.side).tolist())
        self._tiles = dict(zip(map(tuple, (starts - corner).tolist()), paths, strict=True))
        self.grid = world_grid(self.side << zoom).moved(*corner.tolist())

    @cached_property
    def outline(self) -> shapely.Geometry:
        starts = np.array(list(self._tiles)).T
        return shapely.union_all(shapely.box(*starts, *starts + self.side)).simplify(0)

    def read(self, box: Box) -> Patch:
        whole = Patch.empty(box, self.channels, self.dtype)
        for square in squares(box, self.side):
            if path := self._tiles.get(square[:2]):
                tile = RasterFile(path, self._chosen)
                if (tile.size, tile.dtype) != ((self.side, self.side), self.dtype):
                    raise UserError(
                        f"{path} is not a square of {self.side} px and {self.dtype}, as the first "
                        f"tile of {self.name} is. Export all the tiles alike."
                    )
                whole.paste(box, tile.read((0, 0, *tile.size)), square)
        return whole


def tiles_in(folder: Path) -> Iterator[tuple[int, int, int, Path]]:
    """Yield the zoom level, column, row and path of each tile."""
    for across in sorted(folder.glob("[0-9]*/[0-9]*/")):
        for path in sorted(across.iterdir()):
            names = across.parent.name, across.name, path.stem.removesuffix("@2x")
            if path.suffix.lower() in RASTER_SUFFIXES and all(map(str.isdecimal, names)):
                zoom, column, row = map(int, names)
                if zoom <= MAX_ZOOM and max(column, row) < 2**zoom:
                    yield zoom, column, row, path


def is_tile_folder(image: Path | str) -> bool:
    return not web.is_url(image) and any(tiles_in(Path(image).expanduser()))


def open_raster(image: Path | str, bands: BandChoice) -> Source:
    if web.is_url(image):
        return RemoteFile(image, bands)
    return (TileFolder if is_tile_folder(image) else RasterFile)(Path(image).expanduser(), bands)
