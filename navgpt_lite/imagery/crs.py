"""Coordinate systems, pixel grids in them, and points between them. Longitude comes first."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import shapely
from affine import Affine
from pyproj import Geod, Transformer
from rasterio import Env
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import GCPTransformer
from shapely.affinity import translate

from navgpt_lite.errors import UserError
from navgpt_lite.roads.geometry import Points

LONLAT = CRS.from_epsg(4326)
WEB_MERCATOR = CRS.from_epsg(3857)
WORLD_M = 40_075_016.685_578_49  # the side of Web Mercator's square
OUTLINE_POINTS = 64  # a straight edge is a curve in another CRS
WGS84 = Geod(ellps="WGS84")
SAME_SCALE = 0.02  # a smaller difference in scale is not worth the blur of resampling
SCALE_BITS = 8  # so that a scene pixel's edges are exact numbers in the image's pixels
MAX_SHEAR_DEGREES, MAX_DISTORTION = 2, 0.1  # of an image that keeps its own axes

_transformer = lru_cache(Transformer.from_crs)


def on_earth(crs: CRS | None) -> CRS | None:
    """Return `crs`, unless it is a local one that converts to no other."""
    return crs if crs and (crs.is_geographic or crs.is_projected) else None


def parse_crs(given: CRS | str | None, option: str = "--crs") -> CRS | None:
    """Return the CRS that the user has named with `option`."""
    try:
        with Env():  # or GDAL prints its own complaint
            return CRS.from_user_input(given) if given else None
    except ValueError:
        raise UserError(f"{option} {given!r} names no CRS. Write one as EPSG:32633.") from None


def apply(transform: Affine, points: Points) -> Points:
    across, down, origin = transform.column_vectors
    return points[..., :1] * across + points[..., 1:] * down + origin


def reproject(points: Points, source: CRS, target: CRS) -> Points:
    """Return `points` in `target`, or infinities if that cannot hold them."""
    if source == target or not len(points):
        return points
    return np.column_stack(_transformer(source, target, always_xy=True).transform(*points.T))


def unwrap(points: Points, crs: CRS | None, x: float) -> Points:
    """Move points by whole turns of the globe, to lie as near to `x` as they can."""
    if not (turn := _turn(crs)):
        return points
    turns = np.nan_to_num((points[:, :1] - x) / turn, posinf=0, neginf=0).round()
    return points - turns * (turn, 0)


def reproject_shape(shape: shapely.Geometry, source: CRS, target: CRS) -> shapely.Geometry:
    """Return an area in `target`, cut at the antimeridian. It is empty if that cannot hold it."""
    if shape.is_empty:
        return shape
    shape = shape.segmentize(shape.length / OUTLINE_POINTS)
    points = reproject(shapely.get_coordinates(shape), source, target)
    if not np.isfinite(points).all():
        return shapely.Polygon()
    if turn := _turn(target):
        points[:, 0] = np.unwrap(points[:, 0], period=turn)
    shape = shapely.make_valid(shapely.set_coordinates(shape, points), method="structure")
    if not turn or abs(points[:, 0]).max() <= turn / 2:
        return shape
    world = shapely.box(-turn / 2, -turn, turn / 2, turn)
    return shapely.union_all([translate(shape, shift) & world for shift in (-turn, 0, turn)])


@lru_cache
def _turn(crs: CRS | None) -> float | None:
    """Return how far east a CRS repeats itself, if it does."""
    if crs and crs.is_geographic:
        return round(2 * np.pi / crs.units_factor[1], 6)
    return WORLD_M if crs == WEB_MERCATOR else None


@dataclass(frozen=True)
class Grid:
    """An endless grid of pixels, whose corners are at whole numbers."""

    transform: Affine = Affine.identity()  # noqa: RUF009
    crs: CRS | None = None
    middle_x: float = 0  # in `crs`: says which side of the antimeridian the pixels are on
    gcps: tuple[GroundControlPoint, ...] = ()  # where `transform` only approximates them

    def to_map(self, points: Points, crs: CRS | None) -> Points:
        return unwrap(reproject(self._in_crs(points), self.crs, crs), crs, 0)

    def from_map(self, points: Points, crs: CRS | None) -> Points:
        points = unwrap(reproject(points, crs, self.crs), self.crs, self.middle_x)
        if not (self.gcps and len(points)):
            return apply(~self.transform, points)
        with GCPTransformer(self.gcps) as control:
            return np.column_stack(control.rowcol(*points.T, op=np.positive)[::-1])

    def from_grid(self, points: Points, other: "Grid") -> Points:
        return self.from_map(other._in_crs(points), other.crs)

    def shape_from_grid(self, shape: shapely.Geometry, other: "Grid") -> shapely.Geometry:
        if not self.shares_axes(other):
            shape = shape.segmentize(shape.length / OUTLINE_POINTS or 1)
        return shapely.transform(shape, lambda points: self.from_grid(points, other)).buffer(0)

    def shape_to_map(self, shape: shapely.Geometry, crs: CRS) -> shapely.Geometry:
        in_crs = Grid(crs=self.crs, middle_x=self.middle_x).shape_from_grid(shape, self)
        return reproject_shape(in_crs, self.crs, crs)

    def shares_axes(self, other: "Grid") -> bool:
        """Say whether two grids differ only by a shift and a stretch along their axes."""
        a, b, _, d, e, _ = (~self.transform @ other.transform)[:6]
        is_straight = self.crs == other.crs and not (self.gcps or other.gcps)
        return is_straight and max(abs(b), abs(d)) < 1e-9 * min(a, e)

    def moved(self, x: float, y: float) -> Self:
        """Return the same pixels, counted from (x, y)."""
        return replace(self, transform=self.transform @ Affine.translation(x, y))

    def scaled(self, across: float, down: float) -> Self:
        return replace(self, transform=self.transform @ Affine.scale(across, down))

    @property
    def lattice(self) -> Hashable:
        """Equal for grids whose pixels coincide."""
        a, b, _, d, e, _ = self.transform[:6]
        phase = apply(~self.transform, np.zeros(2)).round(2) % 1
        return self.crs, self.gcps, *(f"{n + 0:.9g}" for n in (a, b, d, e, *phase.round(2)))

    def ground_axes(self, point: Points) -> tuple[float, float, float]:
        """Return a pixel's metres across and down, and by how many degrees it is sheared."""
        here, *ends = self.to_map(point + np.array([(0, 0), (1, 0), (0, 1)]), LONLAT)
        (east, _, across_m), (south, _, down_m) = (WGS84.inv(*here, *end) for end in ends)
        return across_m, down_m, abs((south - east) % 180 - 90)

    def pixel_m(self, point: Points) -> tuple[float, float]:
        """Return a pixel's size rounded to 2%, so that neighbouring images get the same."""
        a, b, _, d, e, _ = self.transform[:6]
        units = np.hypot((a, b), (d, e))
        if not self.crs:
            return units[0].item(), units[1].item()
        steps = (np.log(self.ground_axes(point)[:2] / units) / SAME_SCALE).round()
        across_m, down_m = (units * np.exp(steps * SAME_SCALE)).tolist()
        return across_m, down_m

    def distortion(self, area: shapely.Geometry) -> float:
        """Return the largest share by which the scale at an area's corners is not its middle's."""
        points = shapely.get_coordinates([area.envelope.centroid, area.envelope])
        sizes = np.array([self.ground_axes(point)[:2] for point in points])
        return float(np.nan_to_num(abs(sizes / sizes[0] - 1), nan=np.inf).max())

    def _in_crs(self, points: Points) -> Points:
        if not (self.gcps and len(points)):
            return apply(self.transform, points)
        with GCPTransformer(self.gcps) as control:
            return np.column_stack(control.xy(*points.T[::-1], offset="ul"))


def world_grid(side_px: int) -> Grid:
    """Return the pixels of a picture of the whole world in Web Mercator."""
    pixel, half = WORLD_M / side_px, WORLD_M / 2
    return Grid(Affine(pixel, 0, -half, 0, -pixel, half), WEB_MERCATOR)


def rescaled(image: Grid, source_m: tuple[float, float], pixel_m: float) -> Grid:
    """Return an image's grid, stretched until its pixels are `pixel_m` square.

    They are counted from the CRS's origin, so that the parts of one image get the same grid.
    """

    def factor(side_m: float) -> float:
        fraction, exponent = math.frexp(pixel_m / side_m)
        rounded = math.ldexp(round(fraction * 2 ** (SCALE_BITS + 1)), exponent - SCALE_BITS - 1)
        return 1 if abs(rounded - 1) < SAME_SCALE else rounded

    origin = apply(~image.transform, np.zeros(2))
    shift = np.floor(origin + 1e-3).tolist()  # no image is likely to lie this far off a whole pixel
    return image.moved(*shift).scaled(*map(factor, source_m))


def square_grid(image: Grid, area: shapely.Geometry, pixel_m: float) -> Grid:
    """Return square pixels for an area: on the image's axes if they are true there, or in UTM."""
    middle = shapely.get_coordinates(area.envelope.centroid)
    is_square = not image.gcps and image.ground_axes(middle[0])[2] < MAX_SHEAR_DEGREES
    if is_square and image.distortion(area) < MAX_DISTORTION:
        return rescaled(image, image.pixel_m(middle[0]), pixel_m)
    lon, lat = image.to_map(middle, LONLAT)[0]
    utm = CRS.from_epsg((32601 if lat >= 0 else 32701) + int((lon + 180) // 6) % 60)
    return Grid(Affine.scale(pixel_m, -pixel_m), utm)
