"""Known roads on a scene, indexed to say what lies on them, near them and ahead of a road's end."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from navgpt_lite.mapping.splicing import as_shapes, nearest_line
from navgpt_lite.roads.geometry import (
    Point,
    Points,
    degrees,
    from_shapely,
    length,
    to_pieces,
    to_shapely,
    vertices,
)
from navgpt_lite.roads.repair import EXACT_PX, first_of_each, unit
from navgpt_lite.roads.road import Lines, Road, Roads, lines_of

Shapes = NDArray[np.object_]

# In reaches: how far an end goes to meet a known road.
ASIDE = 1.25
AHEAD = 2
MERGING = 6  # ahead, for an end that runs beside the road already, as a slip road does
AHEAD_COSINE = 0.7
UNTAGGED = ("", "no", "n", "f", "false", "none", "null", "0", "0.0")


class KnownLines:
    """`reach_px` is how far a known road may lie from where a model draws it."""

    def __init__(self, roads: Roads, reach_px: float) -> None:
        self.roads, self.reach_px = roads, reach_px
        self.lines = lines_of(road for road in roads if not is_tunnel(road))
        self._tree = shapely.STRtree(to_shapely(self.lines))
        self._level = shapely.STRtree(to_shapely(lines_of(filter(_is_level, roads))))

    @cached_property
    def nodes(self) -> KDTree:
        return KDTree(list(degrees(self.lines)))

    @cached_property
    def dead_ends(self) -> set[Point]:
        tips = [end for end, degree in degrees(self.lines).items() if degree == 1]
        touched = self._tree.query(as_shapes(tips), "dwithin", EXACT_PX)[0]
        return {tips[tip] for tip in np.flatnonzero(np.bincount(touched) == 1)}

    def level_in(self, box: shapely.Polygon) -> Lines:
        """Return the lines to show a model. It is to draw on across the others."""
        return from_shapely(self._level.geometries[np.sort(self._level.query(box))])

    def level_crossings(self, lines: Lines) -> Points:
        shapes = to_shapely(lines)
        own, other = self._level.query(shapes, "intersects")
        return shapely.get_coordinates(shapes[own] & self._level.geometries[other])

    def touching(self, points: Iterable[Point]) -> set[Point]:
        points = list(points)
        return {points[n] for n in self._tree.query(as_shapes(points), "dwithin", EXACT_PX)[0]}

    def clearances(self, lines: Lines) -> NDArray[np.float64]:
        """Return how far each line gets from the known roads."""
        pieces, owners = to_pieces(lines, self.reach_px / 2)
        probes, farthest_px = shapely.points(pieces.reshape(-1, 2)), np.zeros(len(lines))
        gaps_px = self._tree.query_nearest(probes, return_distance=True, all_matches=False)[1]
        np.maximum.at(farthest_px, owners.repeat(2), gaps_px)
        return farthest_px

    def landings(self, lines: Lines) -> dict[Point, Point]:
        """Return where the start of each line meets a known road, if it is near enough to."""
        tips = np.reshape([line[0] for line in lines], (-1, 2))
        probes, places = shapely.points(tips), np.full(tips.shape, np.nan)
        behind = shapely.line_interpolate_point(to_shapely(lines), AHEAD * self.reach_px)
        heading = unit(tips - shapely.get_coordinates(behind))

        near, line = self._tree.query_nearest(probes, ASIDE * self.reach_px, all_matches=False)
        places[near] = _nearest_on(self._tree.geometries[line], probes[near])
        ray_px = np.full((len(tips), 1), float(AHEAD * self.reach_px))
        faces = (unit(places[near] - tips[near]) * heading[near]).sum(axis=1) > AHEAD_COSINE
        ray_px[near, 0] = np.where(faces, 0, MERGING * self.reach_px)

        rays = shapely.linestrings(np.stack([tips, tips + heading * ray_px], axis=1))
        ray, line = self._tree.query(rays, "intersects")
        hits = _nearest_on(rays[ray] & self._tree.geometries[line], probes[ray])
        first = first_of_each(ray, np.hypot(*(hits - tips[ray]).T))
        places[ray[first]] = hits[first]

        # A known road that stops just ahead is this road's continuation.
        gaps_px, nearest = self.nodes.query(tips + heading * self.reach_px / 2)
        for number, node in enumerate(vertices(self.nodes.data[nearest])):
            if gaps_px[number] < ASIDE * self.reach_px and node in self.dead_ends:
                places[number] = node
        landed = ~np.isnan(places[:, 0])
        return dict(zip(vertices(tips[landed]), vertices(places[landed]), strict=True))

    def mostly_among(self, stretches: Lines) -> Roads:
        """Return the roads of which `stretches` make up more than half."""
        owners = nearest_line(stretches, lines_of(self.roads))
        lengths = np.bincount(owners, list(map(length, stretches)))
        found = [(self.roads[number], lengths[number]) for number in np.flatnonzero(lengths)]
        return [road for road, part_px in found if part_px > length(road.line) / 2]


def is_tunnel(road: Road) -> bool:
    return _tag(road, "tunnel") not in UNTAGGED


def _nearest_on(shapes: Shapes, points: Shapes) -> Points:
    return shapely.get_coordinates(shapely.shortest_line(shapes, points))[::2]


def _tag(road: Road, *names: str) -> str:
    """Read a tag as OpenStreetMap and its Shapefile extracts write it."""
    tags = {name.lower(): value for name, value in road.attributes.items()}
    return next((str(tags[name]).lower() for name in names if name in tags), "")


def _is_level(road: Road) -> bool:
    """Say whether a road that crosses this one meets it."""
    apart = _tag(road, "bridge") not in UNTAGGED or is_tunnel(road)
    return not apart and _tag(road, "highway", "fclass") != "motorway"
