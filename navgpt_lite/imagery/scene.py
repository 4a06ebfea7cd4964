"""Any imagery, as the model sees it: RGB bytes at the model's ground resolution, read by window."""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from math import ceil
from pathlib import Path
from typing import Self

import networkx as nx
import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from PIL import Image
from rasterio.crs import CRS
from shapely.affinity import translate

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, Grid, rescaled, square_grid
from navgpt_lite.imagery.mosaic import CELL_PX, CONTEXT_PX, Mosaic, ValueRange, touching
from navgpt_lite.imagery.pairing import is_tile_folder
from navgpt_lite.imagery.patch import Box, Mask, moved, overlap, slices, squares
from navgpt_lite.imagery.raster import (
    ArraySource,
    BandChoice,
    RasterFile,
    RemoteFile,
    Source,
    TileFolder,
    close_files,
)
from navgpt_lite.imagery.service import Service, is_service
from navgpt_lite.imagery.web import is_url
from navgpt_lite.roads.geometry import Points, clip, transformed
from navgpt_lite.roads.types import DEFAULT_RESOLUTION_M, Lines, Pixels, TileSpec

ImageSource = str | Path | Image.Image | NDArray

BLOCK_PX = 2048
NEAR_DEGREES = 0.01  # images this near to each other are one mosaic
MAX_ENLARGEMENT, MAX_REDUCTION = 8, 500
MIN_SCENE_PX = 4
DIGEST_WINDOWS = 32  # along the diagonal
MIN_OVERLAP = 0.1  # of the smaller area: the bounds of neighbouring images overlap a little
MAX_UNCOVERED = 0.02  # the products of one delivery differ by a rim of pixels
MAX_DISTORTION = 0.25
AOI_STEP_DEGREES = 0.01


class OutsideArea(UserError):
    """The imagery lies wholly outside `--aoi`."""


class Scene:
    """One image or a mosaic of them, on a pixel grid that is fixed to the map.

    Its own pixels start at (0, 0), which is `origin` on that grid. It holds no open file.
    """

    offset: tuple[float, float] = (0, 0)  # how far the map lies off the imagery; see `shifted`

    def __init__(
        self, sources: Sequence[Source], tile: TileSpec, aoi: shapely.Geometry | None = None
    ) -> None:
        self.sources, self.tile, self.aoi = sources, tile, aoi
        self.source, self.pixel_m, self.grid, self._area = _lay_out(sources, tile.resolution_m, aoi)
        # A pixel belongs to the scene if its centre does.
        left, top, right, bottom = (ceil(round(side, 4) - 0.5) for side in self._area.bounds)
        self.origin = left, top
        self.width, self.height = max(1, right - left), max(1, bottom - top)
        self.crs, self.assumed = self.grid.crs, self.source.assumed
        self.source_m = max(self.source.pixel_m) if self.source.pixel_m else None
        more = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
        self.name = self.source.name + more
        self._own_pixels = len(sources) == 1 and not isinstance(self.source, Service)
        self._mosaic = self._mosaic_on(self.grid, self._box, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Close the files that this process has open. Any scene reopens its own on demand."""
        close_files()

    def read(
        self, x: int, y: int, width: int, height: int, skipped: list[str] | None = None
    ) -> tuple[Pixels, Mask]:
        """Return a window's pixels and which of them are valid. It may overhang the scene.

        With `skipped`, a file that cannot be read counts as no-data, and its fault is added.
        """
        box = moved((int(x), int(y), int(x + width), int(y + height)), *self.origin)
        return self._mosaic.read(box, skipped)

    def read_reduced(self, factor: float, skipped: list[str] | None = None) -> Pixels:
        """Return the whole scene in pixels `factor` times as wide, which may be under 1."""
        whole, read = self._whole(factor), self.reduced(factor)
        pixels = np.zeros((whole[3], whole[2], 3), np.uint8)
        for square in squares(whole, BLOCK_PX):
            box = overlap(square, whole) or whole
            pixels[slices(box, whole)] = read(box, skipped)[0]
        return pixels

    def reduced(self, factor: float) -> Callable[[Box, list[str] | None], tuple[Pixels, Mask]]:
        """Return what reads a box of the scene, in pixels `factor` times as wide."""
        grid = Grid(self.transform, self.crs, self.grid.middle_x).scaled(factor, factor)
        return self._mosaic_on(grid, self._whole(factor), factor).read

    def ends_near(self, point: tuple[float, float], reach_px: float) -> bool:
        """Whether the imagery or the area ends this near, so that a road may go on unseen."""
        (x, y), reach = map(round, point), max(1, round(reach_px))
        inside = self.footprint.contains(shapely.box(x - reach, y - reach, x + reach, y + reach))
        return not (inside and self.read(x - reach, y - reach, 2 * reach, 2 * reach)[1].all())

    def crop(self, left: int, top: int, right: int, bottom: int) -> Self:
        """Return a part that has its own (0, 0), and converts to the map and the file as before."""
        part = copy.copy(self)
        part.origin = self.origin[0] + left, self.origin[1] + top
        part.width, part.height = right - left, bottom - top
        return part

    def shifted(self, offset_px: tuple[float, float]) -> Self:
        """Return the same pixels for a map that lies off them, as an editor's imagery offset does.

        The offset is added to points on their way to the map or the image, and taken off again on
        their way back.
        """
        scene = copy.copy(self)
        scene.offset = float(offset_px[0]), float(offset_px[1])
        return scene

    @property
    def provenance(self) -> list[str]:
        """What identifies the place for `overlaps`: its bounds, or else a digest of some pixels."""
        if self.crs:
            boxes = shapely.bounds(shapely.get_parts(self.outline(LONLAT)))
            return [",".join(f"{side:.5f}" for side in box) for box in boxes]
        size, digest = self.source.size, hashlib.sha256(repr(self.source.size).encode())
        for x, y in np.linspace(0, size, DIGEST_WINDOWS, endpoint=False, dtype=int).tolist():
            window = x, y, min(x + CELL_PX, size[0]), min(y + CELL_PX, size[1])
            digest.update(np.sort(self.source.read(window).values).tobytes())  # in any band order
        return [digest.hexdigest()[:16]]

    @property
    def transform(self) -> Affine:
        """From the scene's pixels to map coordinates, or else to the image's pixels."""
        return self.grid.transform @ Affine.translation(*self.origin)

    @property
    def footprint(self) -> shapely.Geometry:
        """Where there can be imagery, within the area of interest, in the scene's pixels."""
        inside = self._area & shapely.box(*self._box)
        return translate(inside, -self.origin[0], -self.origin[1])

    def outline(self, crs: CRS) -> shapely.Geometry:
        """Return the footprint in `crs`, cut at the antimeridian; empty if that cannot hold it."""
        inside = self._area & shapely.box(*self._box)
        # The same vertices in the same order, whichever files the area was cut into.
        return self.grid.shape_to_map(inside.simplify(0).normalize(), crs)

    def fingerprint_of(self, box: Box) -> str:
        """Return a digest that changes whenever the pixels or the footprint of `box` may have."""
        box = moved(box, *self.origin)
        margin = CONTEXT_PX + CELL_PX
        near = touching(self._mosaic.bounds + margin * np.array([-1, -1, 1, 1]), box)
        images = [(self.sources[i].fingerprint, self._mosaic.groups[i].value_range) for i in near]
        area = shapely.to_wkt((self._area & shapely.box(*box)).simplify(0.01).normalize(), 1)
        grid = self.grid.lattice, self.pixel_m
        return hashlib.sha256(repr((images, grid, box, area)).encode()).hexdigest()

    @cached_property
    def own_range(self) -> ValueRange | None:
        """The values that would be black and white by the image alone. None: it is 8-bit."""
        return self._mosaic.groups[0].own_range

    @property
    def source_size(self) -> tuple[int, int]:
        return self.source.size if self._own_pixels else (self.width, self.height)

    def to_source(self, roads: Lines) -> Lines:
        """Convert roads to the pixels of the image. A mosaic or a service has only the scene's."""
        return transformed(roads, self._to_source)

    def from_source(self, roads: Lines) -> Lines:
        def convert(points: Points) -> Points:
            if self._own_pixels:
                points = (self.grid.from_grid(points, self.source.grid) - self.origin).round(6)
            return points - self.offset

        return transformed(roads, convert)

    def to_lonlat(self, roads: Lines) -> Lines:
        """Convert roads from the pixels of a georeferenced scene to longitude and latitude."""
        return transformed(roads, partial(self.to_map, crs=LONLAT))

    def to_map(self, points: Points, crs: CRS) -> Points:
        return self.grid.to_map(points + self.offset + self.origin, crs)

    def from_map(self, points: Points, crs: CRS) -> Points:
        return self.grid.from_map(points, crs) - self.origin - self.offset

    @property
    def _box(self) -> Box:
        return moved((0, 0, self.width, self.height), *self.origin)

    def _whole(self, factor: float) -> Box:
        return 0, 0, ceil(self.width / factor), ceil(self.height / factor)

    def _to_source(self, points: Points) -> Points:
        if not self._own_pixels:
            return points + self.offset
        pixels = self.source.grid.from_grid(points + self.offset + self.origin, self.grid).round(6)
        # The scene's edge may lie half a pixel beyond the image's.
        inside = ((points >= 0) & (points <= (self.width, self.height))).all(axis=1, keepdims=True)
        return np.where(inside & (not any(self.offset)), pixels.clip(0, self.source.size), pixels)

    def _mosaic_on(self, grid: Grid, extent: Box, factor: float) -> Mosaic:
        def reduced(source: Source) -> Source:
            own = self.pixel_m / max(source.pixel_m) if self.pixel_m and source.pixel_m else 1
            return source.coarser(own * factor)

        return Mosaic(list(map(reduced, self.sources)), grid, extent, self.tile)


def open_scene(
    image: ImageSource,
    tile: TileSpec,
    crs: CRS | str | None = None,
    resolution_m: float | None = None,
    aoi: shapely.Geometry | None = None,
    bands: Sequence[int] | None = None,
) -> Scene:
    """Open a file, a URL, a z/x/y folder, a PIL image or an array the way `tile` says.

    `crs` and `resolution_m` are for an image that does not tell its own. `aoi` is an area in
    longitude and latitude, to which the scene is cut. `bands` are read whatever the image says
    of its own, whereas `tile.bands` give way to an image that is evidently of another kind.
    """
    source = open_source(image, tile, aoi, bands)
    source.georeference(crs, resolution_m)
    return Scene([source], tile, aoi)


def open_source(
    image: ImageSource,
    tile: TileSpec,
    aoi: shapely.Geometry | None = None,
    bands: Sequence[int] | None = None,
) -> Source:
    choice = BandChoice(TileSpec(bands=bands).bands, tile.bands)  # type: ignore[arg-type]
    if not isinstance(image, str | Path):
        return ArraySource(image, choice)
    if is_service(image):
        if bands:
            raise UserError("--bands has no effect on an imagery service. Leave it out.")
        service = Service(str(image), aoi, tile.resolution_m or DEFAULT_RESOLUTION_M)
        return service.at_sharpest_zoom(Service.checked)
    if is_url(image):
        return RemoteFile(str(image), choice)
    kind = TileFolder if is_tile_folder(image) else RasterFile
    return kind(Path(image).expanduser(), choice)


def open_mosaics(scenes: Sequence[Scene], aoi: shapely.Geometry | None = None) -> list[Scene]:
    """Return a mosaic for each group of neighbouring one-image scenes that touches `aoi`.

    Groups that lie apart share no road, and no one grid would be true to scale for all of them.
    """
    for scene in scenes:
        if not scene.crs:
            raise _not_georeferenced(scene.source, "it has no place in a mosaic")
    outlines = [scene.outline(LONLAT) for scene in scenes]
    across_180 = [translate(outline, 360) for outline in outlines]
    pairs = shapely.STRtree(outlines).query([*outlines, *across_180], "dwithin", NEAR_DEGREES)
    near = nx.from_edgelist((pairs % len(scenes)).T.tolist())  # each is also near itself
    groups = [sorted(group) for group in nx.connected_components(near)]
    if aoi is not None:
        groups = [group for group in groups if any((outlines[i] & aoi).area for i in group)]
    if not groups:
        name = scenes[0].name if len(scenes) == 1 else "the imagery"
        raise _outside_aoi(name, shapely.union_all(outlines))
    return [Scene([scenes[i].source for i in group], scenes[0].tile, aoi) for group in groups]


def overlaps(one: Iterable[str], other: Iterable[str]) -> bool:
    """Say whether two collections of `Scene.provenance` have a picture or a place in common."""
    names = set(one), set(other)
    ours, theirs = (
        shapely.box(*np.array([n.split(",") for n in own if "," in n], float).reshape(-1, 4).T)
        for own in names
    )
    i, j = shapely.STRtree(theirs).query(ours)
    shared = shapely.area(shapely.intersection(ours[i], theirs[j]))
    smaller = np.minimum(shapely.area(ours[i]), shapely.area(theirs[j]))
    return bool(names[0] & names[1] or (shared > MIN_OVERLAP * smaller).any())


def is_covered(image: ImageSource, scenes: Sequence[Scene], crs: str | None) -> bool:
    """Say whether other scenes show all the area of an image, whatever its bands are."""
    with open_scene(image, TileSpec(), crs, bands=[1]) as own:
        area = own.outline(LONLAT) if own.crs else shapely.Polygon()
    shown = shapely.union_all([scene.outline(LONLAT) for scene in scenes if scene.crs])
    return (area - shown).area < MAX_UNCOVERED * area.area


def on_valid_ground(lines: Lines, valid: Mask, origin: tuple[int, int] = (0, 0)) -> Lines:
    """Return the stretches of `lines` on the valid pixels of a window that starts at `origin`."""
    (x, y), (height, width) = origin, valid.shape
    kept = []
    for line in clip(lines, (x, y, x + width, y + height)):
        points = shapely.get_coordinates(shapely.LineString(line).segmentize(1))
        columns, rows = (points - origin).astype(int).clip(0, (width - 1, height - 1)).T
        ends = np.flatnonzero(np.diff(valid[rows, columns], prepend=False, append=False))
        is_vertex = np.isin(points @ (1, 1j), line @ (1, 1j))
        is_vertex[ends[::2]] = is_vertex[ends[1::2] - 1] = True
        kept += [points[a:b][is_vertex[a:b]] for a, b in ends.reshape(-1, 2) if b - a > 1]
    return kept


def _lay_out(
    sources: Sequence[Source], pixel_m: float | None, aoi: shapely.Geometry | None
) -> tuple[Source, float | None, Grid, shapely.Geometry]:
    """Return the main image, a scene pixel's size, the grid, and the area on it to be read."""
    shares: Counter[Hashable] = Counter()
    for source in sources:
        shares[source.grid.lattice] += source.outline.area * np.prod(source.pixel_m or 1)
        _check_scale(source, pixel_m)
    main = max(sources, key=lambda source: shares[source.grid.lattice])
    pixel_m = pixel_m or (max(main.pixel_m) if main.pixel_m else None)
    if not (main.grid.crs and pixel_m):
        if aoi is not None:
            raise _not_georeferenced(main, "--aoi cannot be placed on it")
        grid = rescaled(main.grid, main.pixel_m, pixel_m) if main.pixel_m and pixel_m else main.grid
        return main, pixel_m, grid, grid.shape_from_grid(main.outline, main.grid)

    lonlat, area = Grid(crs=LONLAT), _area_on(main.grid, sources)
    if aoi is not None:
        whole = main.grid.shape_to_map(area, LONLAT)
        aoi = (aoi & whole).buffer(0).segmentize(AOI_STEP_DEGREES)
        if aoi.is_empty:
            raise _outside_aoi(main.name, whole)
        area = main.grid.shape_from_grid(aoi, lonlat)
    grid = square_grid(main.grid, _middle_and_corners(area), pixel_m)
    area = _area_on(grid, sources) if aoi is None else grid.shape_from_grid(aoi, lonlat)
    if area.is_empty or grid.distortion(_middle_and_corners(area)) > MAX_DISTORTION:
        raise UserError(
            f"{main.name} spans too much of the globe to be read at one scale. "
            "Take it in parts, each with its own --aoi."
        )
    return main, pixel_m, grid, area


def _not_georeferenced(source: Source, consequence: str) -> UserError:
    return UserError(
        f"{source.name} is not georeferenced, so {consequence}. "
        "Give it a world file, and name its CRS with --crs."
    )


def _outside_aoi(name: str, outline: shapely.Geometry) -> OutsideArea:
    return OutsideArea(
        f"--aoi does not touch {name}, which spans {','.join(f'{n:.5f}' for n in outline.bounds)}. "
        "An area is WEST,SOUTH,EAST,NORTH, in longitude and latitude."
    )


def _check_scale(source: Source, pixel_m: float | None) -> None:
    if not (pixel_m and source.pixel_m):
        return
    own_m = max(source.pixel_m)
    vanishes = not source.grid.crs and own_m * max(source.size) < MIN_SCENE_PX * pixel_m
    if pixel_m > own_m * (1 if vanishes else MAX_REDUCTION):
        raise UserError(
            f"{source.name} is {own_m * max(source.size):.3g} m across at {own_m:.3g} m a pixel, "
            f"too fine to reduce to {pixel_m:g} m. Check --resolution, which is in metres."
        )
    if own_m > MAX_ENLARGEMENT * pixel_m:
        raise UserError(
            f"{source.name} has pixels of {own_m:,.1f} m, too coarse to enlarge to "
            f"{pixel_m:g} m. Use sharper imagery, or build with a coarser `--resolution`."
        )


def _area_on(grid: Grid, sources: Sequence[Source]) -> shapely.Geometry:
    outlines = [grid.shape_from_grid(source.outline, source.grid) for source in sources]
    return shapely.union_all(outlines, grid_size=2**-10)  # rounding leaves no cracks between them


def _middle_and_corners(area: shapely.Geometry) -> Points:
    return shapely.get_coordinates([area.envelope.centroid, area.envelope])[:5]
