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
from affine import Affine
from numpy.typing import NDArray
from PIL import Image, ImageOps
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.transform import RPCTransformer, from_gcps
from rasterio.windows import Window

from navgpt_lite.errors import UserError
from navgpt_lite.imagery import web
from navgpt_lite.imagery.crs import LONLAT, Grid, apply, on_earth, parse_crs, world_grid
from navgpt_lite.imagery.patch import Box, Mask, Patch, slices, squares
from navgpt_lite.roads.types import check_resolution

RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".jp2", ".mbtiles", ".png", ".jpg", ".jpeg", ".webp")
BLOCK_CACHE_BYTES = 384 << 20  # GDAL's default grows with the machine
OPEN_FILES = 16
MIN_OVERVIEW_RATIO = 2  # an overview may be aliased, so it is itself reduced at least this much
MAX_AFFINE_ERROR_PX = 0.5
MAX_ZOOM = 24
# By EXIF orientation: stored pixels are shown transposed, then mirrored in x, then in y.
TRANSPOSED, MIRRORED_X, MIRRORED_Y = "5678", "2367", "3478"
MAX_PIXEL_DEGREES = 1e-3  # smaller pixels are not in metres
MIN_MAP_COORDINATE = 1000  # nearer to 0, a transform only turns or scales a picture
TMS_MARK = "tilemapresource.xml"  # gdal2tiles writes it when rows count from the south
VERSION_HEADERS = ("ETag", "Last-Modified")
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
    options = {
        "GDAL_CACHEMAX": BLOCK_CACHE_BYTES,
        # Left alone, GDAL makes up the lost end of a truncated JPEG or PNG.
        "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
        "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,
    }
    try:
        with rasterio.Env(**options), warnings.catch_warnings():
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


def band_roles(tags: Sequence[ColorInterp], names: Sequence[str | None]) -> list[ColorInterp]:
    """Return what each band of a file is. Names come first, as tags may be a writer's default."""
    found = [_COLOUR_NAME.fullmatch((name or "").strip().lower()) for name in names]
    named = [match and RGB["rgb".index(match[1][0])] for match in found]
    is_named = all(named.count(colour) == 1 for colour in RGB)
    roles = []
    for tag, name, colour in zip(tags, names, named, strict=True):
        is_default = tag in RGB and (is_named or len(tags) > MAX_PLAIN_BANDS)
        is_infrared = re.search(r"(?i)nir|infra", name or "")  # band 4 is tagged alpha by default
        role = ColorInterp.undefined if is_default or is_infrared else tag
        roles.append(colour if is_named and colour else role)
    return roles


@dataclass(frozen=True)
class BandChoice:
    given: tuple[int, ...] | None = None  # by --bands
    stored: tuple[int, ...] | None = None  # with a model, for imagery like its dataset's

    def of(self, name: str, roles: Sequence[ColorInterp]) -> tuple[int, ...]:
        """Return the three bands to read of an image, or the one of a grey or palette image."""
        if self.given:
            if max(self.given) > len(roles):
                raise UserError(
                    f"{name} has {len(roles)} band(s), so --bands cannot name band "
                    f"{max(self.given)}."
                )
            return self.given
        declared = tuple(roles.index(colour) + 1 for colour in RGB if set(RGB) <= set(roles))
        usable = {band for band, role in enumerate(roles, 1) if role != ColorInterp.alpha}
        if self.stored and set(self.stored) <= usable and set(self.stored) != set(declared):
            return self.stored
        if not declared and len(roles) > MAX_PLAIN_BANDS:
            raise UnknownBands(
                f"{name} has {len(roles)} bands. Say which are red, green and blue "
                "(`--bands 5,3,2` for WorldView), or export those three."
            )
        return declared or ((1, 2, 3) if len(roles) >= 3 else (1,))


class Source(ABC):
    """Any kind of image, which may have a place on the map."""

    name: str  # for messages; it holds no key
    version: str  # changes when the pixels do
    size: tuple[int, int]
    bands: tuple[int, ...]
    channels: int  # of what `read` gives: 1 or 3
    dtype: np.dtype
    grid = Grid()
    declares_crs = False
    is_file = False  # a fault in a file lasts, where a server's may pass
    is_lossy = False
    palette: NDArray[np.uint8] | None = None
    pixel_m: tuple[float, float] | None = None  # across and down; None: unknown
    assumed: str | None = None  # what `georeference` had to assume, for a warning

    @abstractmethod
    def read(self, box: Box) -> Patch:
        """Return a box that lies within `size`."""

    def coarser(self, factor: float) -> "Source":
        """Return a version that is quicker to read, and still good for reducing by `factor`."""
        return self

    @cached_property
    def declares_nodata(self) -> bool:
        """Whether it marks its no-data itself. A corner tells, as many alpha bands are unused."""
        xs, ys = ((0, side - 1) for side in self.size)
        return not all(self.read((x, y, x + 1, y + 1)).present.all() for y in ys for x in xs)

    @property
    def fingerprint(self) -> str:
        return repr((self.version, self.bands, self.grid.crs, self.pixel_m))

    @property
    def transform(self) -> Affine:
        return self.grid.transform

    @property
    def outline(self) -> shapely.Geometry:
        return shapely.box(0, 0, *self.size)

    def georeference(self, crs: CRS | str | None, resolution_m: float | None) -> None:
        """Find the size of a pixel, using the user's values for what the image does not declare."""
        check_resolution(resolution_m)
        middle = np.divide(self.size, 2)
        x, y = apply(self.transform, middle)
        own, crs = self.grid.crs, on_earth(parse_crs(crs))
        is_placed = not self.transform.is_identity
        if is_placed and not (own or crs or resolution_m):
            units = self.grid.pixel_m(middle)
            if max(units) < MAX_PIXEL_DEGREES and abs(x) <= 360 and abs(y) <= 90:
                crs = LONLAT
                self.assumed = (
                    f"{self.name} has no CRS, so it is taken to be in longitude and latitude. "
                    "If not, give --crs."
                )
            elif max(abs(self.transform.c), abs(self.transform.f)) > MIN_MAP_COORDINATE:
                self.pixel_m = units
                self.assumed = (
                    f"{self.name} has no CRS, so its units are taken as metres, {max(units):.3g} "
                    "a pixel, and its roads are given in pixels. Give --crs to place them."
                )
        if is_placed and (own or crs):
            self.grid = replace(self.grid, crs=own or crs, middle_x=x)
            if not np.isfinite(self.grid.ground_axes(middle)).all():
                raise UserError(
                    f"{self.name} has {'a wrong' if own else 'no'} CRS: it lies at {x:.2f}, "
                    f"{y:.2f}, which is nowhere in {self.grid.crs}. Give the file its CRS, or add "
                    "`--crs EPSG:NUMBER`."
                )
            self.pixel_m = self.grid.pixel_m(middle)
            if resolution_m:
                self.assumed = f"{self.name} is georeferenced, so --resolution has no effect on it."
        elif resolution_m:
            self.pixel_m = resolution_m, resolution_m
        elif not self.pixel_m:
            self.assumed = (
                f"{self.name} is not georeferenced, so it is taken to be at the model's own "
                "scale. If not, give --resolution."
            )


class ArraySource(Source):
    def __init__(self, image: Image.Image | NDArray, bands: BandChoice) -> None:
        has_alpha = False
        if isinstance(image, Image.Image):
            image = ImageOps.exif_transpose(image)
            if not image.mode.startswith(("I", "F")):
                has_alpha = image.has_transparency_data
                image = image.convert("RGBA" if has_alpha else "RGB")
        given = np.asarray(image)
        array = np.atleast_3d(given)
        if given.ndim not in (2, 3) or not array.size or array.shape[2] > min(array.shape[:2]):
            raise UserError(f"an image array is (height, width[, bands]), not {given.shape}.")
        height, width, count = array.shape
        self.name, self.size = "image", (width, height)
        roles = [ColorInterp.undefined] * count
        if has_alpha or (count == len(RGB) and array.dtype == np.uint8):
            roles = [*RGB, ColorInterp.alpha][:count]
        self.bands = bands.of(self.name, roles)
        values = array.take(np.subtract(self.bands, 1), axis=2)
        if values.dtype in (bool, np.float16):
            values = values.astype(np.float32)
        self.channels, self.dtype = len(self.bands), values.dtype
        present = array[..., 3] > 0 if has_alpha else np.ones((height, width), bool)
        self._whole = Patch.of(values, present)

    def read(self, box: Box) -> Patch:
        part = slices(box, (0, 0, *self.size))
        return Patch.of(self._whole.values[part].copy(), self._whole.present[part])

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        data = self._whole.values.tobytes() + self._whole.present.tobytes()
        return repr((self.size, self.dtype, hashlib.sha256(data).hexdigest()))


class RasterFile(Source):
    is_file = True
    _overview: tuple[tuple[str, int], ...] = ()  # the option that opens one, if one is read

    def __init__(self, path: Path, bands: BandChoice) -> None:
        self.location, self.name = str(path.absolute()), str(path)
        if not path.is_file():
            raise UserError(f"there is no image file at {path}. Check the path.")
        check_name(path)
        with gdal_reading(path), rasterio.open(self.location) as raster:
            if not raster.count:
                raise UserError(f"{path} holds no single image. Export one as a GeoTIFF.")
            self.version = _version_of(file for file in map(Path, raster.files) if file.exists())
            self._describe(raster, bands)
        for sidecar in map(path.with_suffix, (".prj", ".PRJ")):  # GDAL reads them for vectors only
            if sidecar.exists() and not (self.grid.crs or self.transform.is_identity):
                with gdal_reading(sidecar):
                    crs = CRS.from_user_input(sidecar.read_text("utf-8-sig", errors="replace"))
                self.grid = Grid(self.transform, on_earth(crs))

    def read(self, box: Box) -> Patch:
        (left, top, right, bottom), (width, height) = box, self.size
        if self._orientation in MIRRORED_X:
            left, right = width - right, width - left
        if self._orientation in MIRRORED_Y:
            top, bottom = height - bottom, height - top
        rows, columns = (top, bottom), (left, right)
        stored = (columns, rows) if self._orientation in TRANSPOSED else (rows, columns)
        with self._opened() as raster:
            values, present = self._read(raster, Window.from_slices(*stored))
        return Patch.of(self._shown(values), self._shown(present))

    @cached_property
    def declares_nodata(self) -> bool:
        has_value = self._nodata is not None and not self.is_lossy  # JPEG blurs a no-data value
        return self._has_mask or (bool(self._alphas or has_value) and super().declares_nodata)

    def coarser(self, factor: float) -> Source:
        levels = [i for i, n in enumerate(self._overviews) if n * MIN_OVERVIEW_RATIO <= factor]
        if not levels or self.grid.gcps:
            return self
        overview = copy.copy(self)
        overview._overview = (("overview_level", levels[-1]),)
        with overview._opened() as raster:
            overview.size = self._shown_size(raster)
        overview.grid = self.grid.scaled(*np.divide(self.size, overview.size).tolist())
        return overview

    @contextmanager
    def _opened(self) -> Iterator[DatasetReader]:
        owner = os.getpid(), threading.get_ident()  # GDAL's handles cannot be shared
        with gdal_reading(self.name):
            yield _open(self.location, self._overview, self.version, owner)

    def _describe(self, raster: DatasetReader, bands: BandChoice) -> None:
        self.grid, self._overviews = _grid_of(raster, self.name), raster.overviews(1)
        exif = raster.tags() | raster.tags(ns="EXIF")
        tags = band_roles(raster.colorinterp, raster.descriptions)
        if tags[0] == ColorInterp.palette:
            self.palette = np.array(list(raster.colormap(1).values()), np.uint8)
        compression = raster.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "")
        self.is_lossy = bool({"JPEG", "WEBP"} & {raster.driver, *compression.split()})
        self._has_mask = raster.mask_flag_enums[0] == [MaskFlags.per_dataset]
        # Georeferencing describes the pixels as they are stored.
        self._orientation = (self.transform.is_identity and exif.get("EXIF_Orientation")) or "1"
        self.size = self._shown_size(raster)
        self.declares_crs, self.bands = bool(self.grid.crs), bands.of(self.name, tags)
        self.channels = len(self.bands) if self.palette is None else 3
        self.dtype = np.dtype(raster.dtypes[self.bands[0] - 1] if self.palette is None else "uint8")
        alphas = [band for band, tag in enumerate(tags, 1) if tag == ColorInterp.alpha]
        self._alphas = [band for band in alphas if band not in self.bands][-1:]
        self._nodata = raster.nodata

    def _read(self, raster: DatasetReader, window: Window) -> tuple[NDArray, Mask]:
        shape, dtype = (window.height, window.width), raster.dtypes[self.bands[0] - 1]
        values, present = np.empty((*shape, len(self.bands)), dtype), np.ones(shape, bool)
        planes = raster.read(list(self.bands), values.transpose(2, 0, 1), window)
        if self._nodata is not None:
            present = np.any([plane != self._nodata for plane in planes], axis=0)
        if self._has_mask:
            present &= raster.read_masks(1, window=window) > 0
        for band in self._alphas:
            present &= raster.read(band, window=window) > 0
        if self.palette is None:
            return values, present
        colours = self.palette.take(values[..., 0], axis=0, mode="clip")
        return colours[..., :3], present & (colours[..., 3] > 0)

    def _shown(self, stored: NDArray) -> NDArray:
        shown = stored.swapaxes(0, 1) if self._orientation in TRANSPOSED else stored
        down, across = (-1 if self._orientation in way else 1 for way in (MIRRORED_Y, MIRRORED_X))
        return shown[::down, ::across]

    def _shown_size(self, raster: DatasetReader) -> tuple[int, int]:
        return raster.shape if self._orientation in TRANSPOSED else raster.shape[::-1]


# A file stays open from window to window, so that GDAL decodes each strip of it once.
@lru_cache(OPEN_FILES)
def _open(location: str, options: tuple[tuple[str, int], ...], *_: object) -> DatasetReader:
    return rasterio.open(location, **dict(options))


close_files = _open.cache_clear


def _version_of(files: Iterable[Path]) -> str:
    stats = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stats).encode()).hexdigest()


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
    fitted = apply(~transform, np.array([(point.x, point.y) for point in gcps]))
    is_bent = abs(fitted - pixels).max() > MAX_AFFINE_ERROR_PX
    return Grid(transform, on_earth(crs), gcps=tuple(gcps) if is_bent else ())


class RemoteFile(RasterFile):
    """A GeoTIFF on a server, read through `web`, so that it is retried as a service is."""

    is_file = False

    def __init__(self, url: str, bands: BandChoice) -> None:
        self.name, self.location = web.name_of(url), url
        headers = web.get_range(url, 0, 0).headers
        self._bytes = int(headers.get("Content-Range", "").rpartition("/")[2].strip("*") or 0)
        self.version = repr((web.digest(url), self._bytes, *map(headers.get, VERSION_HEADERS)))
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
        options = {"driver": "GTiff", "opener": opener, **dict(self._overview)}
        try:
            with (
                _OPENER_LOCK,
                gdal_reading(f"{self.name} at {web.host_of(self.location)}"),
                rasterio.open("remote.tif", **options) as raster,
            ):
                yield raster
        finally:
            if errors:
                raise errors[0] from None


class TileFolder(Source):
    """A folder of ZOOM/COLUMN/ROW.png. Its fullest zoom level is read as one image."""

    is_file = declares_crs = True
    declares_nodata = False  # tiles at the edge are often padded, whatever their corners say

    def __init__(self, folder: Path, bands: BandChoice) -> None:
        levels: dict[int, dict[tuple[int, int], Path]] = defaultdict(dict)
        for zoom, column, row, path in tiles_in(folder.absolute()):
            levels[zoom][column, row] = path
        zoom = max(levels, key=lambda zoom: (len(levels[zoom]), zoom))
        paths, (columns, rows) = list(levels[zoom].values()), np.transpose(list(levels[zoom]))
        if (folder / TMS_MARK).exists():
            rows = 2**zoom - 1 - rows
        if np.ptp(columns) > 2**zoom / 2:  # across the antimeridian
            columns = np.where(columns < 2**zoom / 2, columns + 2**zoom, columns)
        first = RasterFile(paths[0], bands)
        self.name, self.version, self.side = str(folder), _version_of(paths), first.size[0]
        self.bands, self.channels, self.dtype = first.bands, 3, first.dtype
        self.palette, self.is_lossy, self._chosen = first.palette, first.is_lossy, bands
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
