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
from navgpt_lite.imagery.crs import LONLAT, Grid, on_earth, parse_crs, rescaled, square_grid
from navgpt_lite.imagery.mosaic import CELL_PX, INLAND_CELLS, Mosaic, ValueRange, touching
from navgpt_lite.imagery.patch import Box, Mask, moved, slices, squares
from navgpt_lite.imagery.raster import ArraySource, BandChoice, Source, close_files, open_raster
from navgpt_lite.imagery.service import Service, is_service
from navgpt_lite.roads.geometry import Points, clip, transformed
from navgpt_lite.roads.types import DEFAULT_RESOLUTION_M, Lines, Pixels, TileSpec, check_resolution

ImageSource = str | Path | Image.Image | NDArray

BLOCK_PX = 2048
NEAR_DEGREES = 0.01  # images this near to each other are one mosaic
MAX_ENLARGEMENT, MAX_REDUCTION, MIN_SCENE_PX = 8, 500, 4
MIN_OVERLAP = 0.1  # of the smaller area: the bounds of neighbouring images overlap a little
MAX_UNCOVERED = 0.02  # the products of one delivery differ by a rim of pixels
MAX_DISTORTION = 0.25
NOT_GEOREFERENCED = (
    "{} is not georeferenced, so it has no place in a mosaic or in --aoi. "
    "Give it a world file, and name its CRS with --crs."
)


class OutsideArea(UserError):
    """The imagery lies wholly outside `--aoi`."""


class Scene:
    """One image or a mosaic of them, on a pixel grid that is fixed to the map.

    Its own pixels start at (0, 0), which is `origin` on that grid. It holds no open file.
    """

    offset: tuple[float, float] = (0, 0)  # how far the map lies off the imagery; see `shifted`
    assumed: str | None = None  # a warning of what the image left to be guessed

    def __init__(
        self, sources: Sequence[Source], tile: TileSpec, aoi: shapely.Geometry | None = None
    ) -> None:
        shares: Counter[Hashable] = Counter()  # the grid that covers the most ground is kept
        for source in sources:
            shares[source.grid.lattice] += source.outline.area * np.prod(source.pixel_m or 1)
        self.sources, self.tile, self.aoi = sources, tile, aoi
        self.source = max(sources, key=lambda source: shares[source.grid.lattice])
        self.source_m = max(self.source.pixel_m) if self.source.pixel_m else None
        self.pixel_m = tile.resolution_m or self.source_m
        self.name = self.source.name + (f" and {len(sources) - 1:,} more" if sources[1:] else "")
        self.grid, self._area = self._lay_out()
        # A pixel belongs to the scene if its centre does.
        left, top, right, bottom = (ceil(round(side, 4) - 0.5) for side in self._area.bounds)
        self.crs, self.origin = self.grid.crs, (left, top)
        self.width, self.height = max(1, right - left), max(1, bottom - top)
        self._own_pixels = len(sources) == 1 and not isinstance(self.source, Service)
        self.source_size = self.source.size if self._own_pixels else (self.width, self.height)
        self._mosaic = self._mosaic_on(self.grid, self._box, 1)

    def _lay_out(self) -> tuple[Grid, shapely.Geometry]:
        """Return the grid, and the area on it that is to be read."""
        own, own_m, pixel_m, aoi = self.source.grid, self.source.pixel_m, self.pixel_m, self.aoi
        if not (own.crs and pixel_m):
            if aoi is not None:
                raise UserError(NOT_GEOREFERENCED.format(self.name))
            grid = rescaled(own, own_m, pixel_m) if own_m and pixel_m else own
            return grid, grid.shape_from_grid(self.source.outline, own)

        def area_on(grid: Grid) -> shapely.Geometry:
            if aoi is not None:
                return grid.shape_from_grid(aoi, Grid(crs=LONLAT))
            return _union_on(grid, self.sources)

        if aoi is not None:
            whole = own.shape_to_map(_union_on(own, self.sources), LONLAT)
            if (aoi := (aoi & whole).buffer(0).segmentize(0.01)).is_empty:
                span = ",".join(f"{side:.5f}" for side in whole.bounds)
                raise OutsideArea(
                    f"--aoi does not touch {self.name}, which spans {span}. "
                    "An area is WEST,SOUTH,EAST,NORTH, in longitude and latitude."
                )
        grid = square_grid(own, area_on(own), pixel_m)
        if (area := area_on(grid)).is_empty or grid.distortion(area) > MAX_DISTORTION:
            raise UserError(
                f"{self.name} spans too much of the globe to be read at one scale. "
                "Take it in parts, each with its own --aoi."
            )
        return grid, area

    def _mosaic_on(self, grid: Grid, extent: Box, factor: float) -> Mosaic:
        ratios = [(self.pixel_m or 1) / max(s.pixel_m) if s.pixel_m else 1 for s in self.sources]
        sources = [s.coarser(ratio * factor) for s, ratio in zip(self.sources, ratios, strict=True)]
        return Mosaic(sources, grid, extent, self.tile)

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

    def reduced(self, factor: float) -> Callable[[Box, list[str] | None], tuple[Pixels, Mask]]:
        """Return what reads a box of the scene in pixels `factor` times as wide."""
        grid = Grid(self.transform, self.crs, self.grid.middle_x).scaled(factor, factor)
        extent = 0, 0, ceil(self.width / factor), ceil(self.height / factor)
        return self._mosaic_on(grid, extent, factor).read

    def read_reduced(self, factor: float, skipped: list[str] | None = None) -> Pixels:
        whole = 0, 0, ceil(self.width / factor), ceil(self.height / factor)
        read, pixels = self.reduced(factor), np.zeros((whole[3], whole[2], 3), np.uint8)
        for box in squares(whole, BLOCK_PX, cut=True):
            pixels[slices(box, whole)] = read(box, skipped)[0]
        return pixels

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
        """Return the same pixels, whose points are moved by an offset on their way to the map."""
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
        for x, y in np.linspace(0, size, 32, endpoint=False, dtype=int).tolist():  # the diagonal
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
        return translate(self._area & shapely.box(*self._box), -self.origin[0], -self.origin[1])

    def outline(self, crs: CRS) -> shapely.Geometry:
        """Return the footprint in `crs`, cut at the antimeridian; empty if that cannot hold it."""
        inside = self._area & shapely.box(*self._box)
        # The same vertices in the same order, whichever files the area was cut into.
        return self.grid.shape_to_map(inside.simplify(0).normalize(), crs)

    def fingerprint_of(self, box: Box) -> str:
        """Return a digest that changes whenever the pixels or the footprint of `box` may have."""
        box, margin = moved(box, *self.origin), (INLAND_CELLS + 1) * CELL_PX
        area = shapely.to_wkt((self._area & shapely.box(*box)).simplify(0.01).normalize(), 1)
        facts = [self.grid.lattice, self.pixel_m, box, area]
        for index in touching(self._mosaic.bounds + margin * np.array([-1, -1, 1, 1]), box):
            source, value_range = self.sources[index], self._mosaic.groups[index].value_range
            facts += [source.version, source.bands, source.grid.crs, source.pixel_m, value_range]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @cached_property
    def own_range(self) -> ValueRange | None:
        """The values that would be black and white by the image alone. None: it is 8-bit."""
        return self._mosaic.groups[0].fitting_range(None, self._mosaic.groups[0].boxes)

    def to_map(self, points: Points, crs: CRS | None = LONLAT) -> Points:
        """Convert to `crs` or, if that or the scene's own is None, to the pixels of the image.

        A mosaic or a service has only the scene's pixels.
        """
        if crs and self.crs:
            return self.grid.to_map(points + self.offset + self.origin, crs)
        if not self._own_pixels:
            return points + self.offset
        pixels = self.source.grid.from_grid(points + self.offset + self.origin, self.grid).round(6)
        # The scene's edge may lie half a pixel beyond the image's.
        inside = ((points >= 0) & (points <= (self.width, self.height))).all(axis=1, keepdims=True)
        return np.where(inside & (not any(self.offset)), pixels.clip(0, self.source.size), pixels)

    def from_map(self, points: Points, crs: CRS | None = LONLAT) -> Points:
        if crs and self.crs:
            points = self.grid.from_map(points, crs) - self.origin
        elif self._own_pixels:
            points = (self.grid.from_grid(points, self.source.grid) - self.origin).round(6)
        return points - self.offset

    def to_source(self, roads: Lines) -> Lines:
        return transformed(roads, partial(self.to_map, crs=None))

    def from_source(self, roads: Lines) -> Lines:
        return transformed(roads, partial(self.from_map, crs=None))

    @property
    def _box(self) -> Box:
        return moved((0, 0, self.width, self.height), *self.origin)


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
    check_resolution(resolution_m)
    choice = BandChoice(TileSpec(bands=bands).bands, tile.bands)  # type: ignore[arg-type]
    if not isinstance(image, str | Path):
        source: Source = ArraySource(image, choice)
    elif is_service(image):
        if bands:
            raise UserError("--bands has no effect on an imagery service. Leave it out.")
        service = Service(str(image), aoi, tile.resolution_m or DEFAULT_RESOLUTION_M)
        source = service.at_sharpest_zoom(Service.checked)
    else:
        source = open_raster(image, choice)
    warning = source.georeference(on_earth(parse_crs(crs)), resolution_m)
    if tile.resolution_m and source.pixel_m:
        _check_scale(source, max(source.pixel_m), tile.resolution_m)
    scene = Scene([source], tile, aoi)
    scene.assumed = warning and f"{source.name} {warning}"
    return scene


def _check_scale(source: Source, own_m: float, pixel_m: float) -> None:
    vanishes = not source.grid.crs and own_m * max(source.size) < MIN_SCENE_PX * pixel_m
    is_too_fine = pixel_m > own_m * (1 if vanishes else MAX_REDUCTION)
    if is_too_fine or own_m > MAX_ENLARGEMENT * pixel_m:
        fault = "fine to reduce" if is_too_fine else "coarse to enlarge"
        raise UserError(
            f"{source.name} has pixels of {own_m:,.5g} m, too {fault} to {pixel_m:g} m. Check "
            "--resolution, which is in metres, or use imagery nearer to that scale."
        )


def open_mosaics(scenes: Sequence[Scene], aoi: shapely.Geometry | None = None) -> list[Scene]:
    """Return a mosaic for each group of neighbouring one-image scenes that touches `aoi`.

    Groups that lie apart share no road, and no one grid would be true to scale for all of them.
    """
    if unplaced := [scene.name for scene in scenes if not scene.crs]:
        raise UserError(NOT_GEOREFERENCED.format(unplaced[0]))
    outlines = [scene.outline(LONLAT) for scene in scenes]
    across_180 = [translate(outline, 360) for outline in outlines]
    pairs = shapely.STRtree(outlines).query([*outlines, *across_180], "dwithin", NEAR_DEGREES)
    near = nx.from_edgelist((pairs % len(scenes)).T.tolist())  # each is also near itself
    groups = [sorted(group) for group in nx.connected_components(near)]
    if aoi is not None:  # if it touches none, the first says so
        groups = [one for one in groups if any((outlines[i] & aoi).area for i in one)] or groups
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


def _union_on(grid: Grid, sources: Sequence[Source]) -> shapely.Geometry:
    outlines = [grid.shape_from_grid(source.outline, source.grid) for source in sources]
    return shapely.union_all(outlines, grid_size=2**-10)  # rounding leaves no cracks between them
