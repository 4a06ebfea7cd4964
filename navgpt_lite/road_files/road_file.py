"""The roads of one file, in that file's coordinates."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.geo.projection import LONLAT, reproject
from navgpt_lite.roads.geometry import Points, transformed
from navgpt_lite.roads.road import Lines, Roads, lines_of


@dataclass(frozen=True)
class RoadFile:
    """Roads that meet share a vertex. Those that straddle 180° have longitudes from 0 to 360."""

    path: Path
    roads: Roads
    crs: CRS | None  # None: it declares none, or is GeoJSON whose numbers cannot be degrees
    coverage: shapely.Geometry  # the ground that its author looked at, as far as the file shows
    maybe_pixels: bool  # plain GeoJSON reads as longitude and latitude whatever it holds
    overpasses: bool = False  # whether its crossings tell overpasses from junctions

    @property
    def lines(self) -> Lines:
        return lines_of(self.roads)

    def known_crs(self, assumed: CRS | None) -> CRS:
        if not (self.crs or assumed):
            raise UserError(
                f"{self.path} has no CRS: it declares none, or its numbers are not longitude and "
                "latitude. Name it, as in `--crs EPSG:32633`."
            )
        return self.crs or assumed

    def in_lonlat(self, assumed: CRS | None = None) -> Roads:
        """Return the roads in longitude and latitude, vertex for vertex."""
        lines = transformed(self.lines, lambda xy: reproject(xy, self.known_crs(assumed), LONLAT))
        return [road.along(line) for road, line in zip(self.roads, lines, strict=True)]

    def unwrap(self, outline: Points) -> Points:
        """Return an outline in the file's CRS in one piece, on the roads' side of 180°."""
        if not (self.crs and self.crs.is_geographic and self.roads and np.isfinite(outline).all()):
            return outline
        outline = np.column_stack([np.unwrap(outline[:, 0], period=360), outline[:, 1]])
        middle = np.mean(self.coverage.bounds[::2] if self.coverage else self.roads[0].line[:, 0])
        return outline + np.array([360 * round((middle - outline[:, 0].mean()) / 360), 0])
