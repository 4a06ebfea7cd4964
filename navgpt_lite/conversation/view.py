"""The part of a scene that is being talked about, and how places and lengths in it are said."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from navgpt_lite.conversation.query import Location
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.mapping.seams import PixelBox
from navgpt_lite.roads.geometry import Points, length
from navgpt_lite.roads.types import Line, Lines, Pixels, Point, Road
from navgpt_lite.vectors.export import SceneRoads

PICTURE_SIDES = {"left": (-1, 0), "right": (1, 0), "top": (0, -1), "bottom": (0, 1)}
COMPASS_SIDES = {"west": (-1, 0), "east": (1, 0), "north": (0, -1), "south": (0, 1)}
METRES = {"m": 1.0, "km": 1000.0, "ft": 0.3048, "yd": 0.9144, "mi": 1609.344}
EDGE_SHARE = 0.03  # of a tile: a road that ends this near the edge runs on beyond it
MIDDLE = (0.25, 0.75)  # as shares of a side


@dataclass(frozen=True)
class View:
    """A tile of a scene, or all of it. Arguments and results are in the scene's pixels.

    A part of it is some words, such as "north east", "middle" or "left edge".
    """

    scene: Scene
    box: PixelBox
    focus: Point | None = field(default=None, compare=False)  # where the user asked to go

    @classmethod
    def around(cls, scene: Scene, x: float, y: float) -> Self:
        width, height = (min(side, scene.tile.size_px) for side in (scene.width, scene.height))
        left = min(max(0, round(x - width / 2)), scene.width - width)
        top = min(max(0, round(y - height / 2)), scene.height - height)
        return cls(scene, (left, top, left + width, top + height), (x, y))

    @property
    def whole(self) -> "View":
        return View(self.scene, (0, 0, self.scene.width, self.scene.height))

    @property
    def corners(self) -> Points:
        return np.reshape(self.box, (2, 2)).astype(float)

    @property
    def size(self) -> tuple[int, int]:
        return self.box[2] - self.box[0], self.box[3] - self.box[1]

    @property
    def scope(self) -> str:
        """What an answer is about, or nothing if the image is only one tile."""
        if self != self.whole:
            return "this tile"
        return "the whole image" if max(self.size) > self.scene.tile.size_px else ""

    @cached_property
    def pixels(self) -> Pixels:
        """The imagery; of a whole scene, shrunk to about a tile."""
        if (factor := max(self.size) // self.scene.tile.size_px) > 1:
            return self.scene.read_reduced(factor)
        return self.scene.read(*self.box[:2], *self.size)[0]

    def km2(self, shape: shapely.Geometry) -> float:
        return shape.area * (self.scene.pixel_m or 0) ** 2 / 1e6

    def __str__(self) -> str:
        scene = self.scene
        text = "{}, {} x {} px".format(Path(scene.name).name, *scene.source_size)
        if scene.source_m:
            area = self.km2(shapely.box(*self.whole.box))
            text += f" of {scene.source_m:.3g} m, {area:,.3f} km² ({100 * area:,.1f} ha)"
        if crs := scene.source.grid.crs:
            text += f", in {crs.to_string()[:40]}"
        if self.scope:
            text += ". In view: pixels {} to {}".format(*self.names(self.corners, "px"))
        if scene.crs:
            text += ", longitude and latitude {} to {}".format(*self.names(self.corners))
            text += f", around {self.names(self.corners.mean(axis=0)[None])[0]}"
        return text + "."

    def locate(self, place: Location) -> Point:
        """Return where in the scene a user's place is, or say which places there are."""
        scene, point = self.scene, np.array([place.point], float)
        if place.lonlat and not scene.crs:
            raise UserError(f"{scene.name} is not georeferenced. Give pixels, as whole numbers.")
        if place.lonlat:
            with np.errstate(invalid="ignore"):  # a place that is nowhere on Earth is NaN
                both = scene.from_map(np.vstack([point, point[:, ::-1]]), LONLAT)
            x, y = max(both, key=self.whole.holds)  # web maps give the latitude first
            is_inside = self.whole.holds((x, y))
            lons, lats = np.sort(scene.to_map(self.whole.corners).T)
            advice = "a longitude from {:.5f} to {:.5f}, then a latitude from {:.5f} to {:.5f}"
            advice = advice.format(*lons, *lats)
        else:
            x, y = scene.from_source([point])[0][0]
            is_inside = bool(((point >= 0) & (point <= scene.source_size)).all())
            advice = "x from 0 to {} and y from 0 to {}".format(*scene.source_size)
        if not is_inside:
            raise UserError(f"{place} is outside {scene.name}. Give {advice}.")
        return x, y

    def holds(self, point: Point) -> bool:
        return self.box[0] <= point[0] <= self.box[2] and self.box[1] <= point[1] <= self.box[3]

    def names(self, points: Points, unit: str | None = None) -> list[str]:
        """Return points as text: longitude and latitude, or else the image file's pixels."""
        if self.scene.crs and unit != "px":
            return [f"({x:.6f}, {y:.6f})" for x, y in self.scene.to_map(points)]
        return [f"({x}, {y})" for x, y in self.scene.to_source([points])[0].round().astype(int)]

    def length(self, lines: Lines, unit: str | None = None) -> float:
        """Return the total length as `predict` measures them, or in the image file's pixels."""
        if (unit := self.unit(unit)) == "px":
            return sum(map(length, self.scene.to_source(lines)))
        own = SceneRoads(self.scene, list(map(Road, lines))).lengths
        unit_m = 1 if self.scene.crs else self.scene.source_m or 1
        return sum(own) * unit_m / METRES[unit]

    def unit(self, asked: str | None = None) -> str:
        """Return the unit of length that was asked for, if the image has a scale."""
        return "px" if not self.scene.source_m else asked if asked in ("px", *METRES) else "m"

    def bearing(self, line: Line) -> float | None:
        """Return degrees clockwise from north, under 180, from end to end. A ring has none."""
        east, south = np.linalg.solve(self._compass.T, line[-1] - line[0])
        return math.degrees(math.atan2(east, -south)) % 180 if east or south else None

    def steps(self, part: str) -> Points:
        """Return a part's direction in the picture, whose top need not be north."""
        ways = [np.array(PICTURE_SIDES.get(word, (0, 0))) for word in part.split()]
        way = sum(ways + [COMPASS_SIDES.get(word, (0, 0)) @ self._compass for word in part.split()])
        return np.rint(way / max(1, np.abs(way).max())).astype(int)

    def region(self, part: str) -> shapely.Geometry:
        """A side is a half, a corner a quarter, and the middle is half as wide and high."""
        rest, steps = MIDDLE if "middle" in part else (0, 1), self.steps(part)
        shares = np.transpose([[rest, (0.5, 1), (0, 0.5)][step] for step in steps])
        off_line = 0.02 * (shares == 0.5)  # so that a road along the middle is in one half only
        region = shapely.box(*(self.corners[0] + shares * self.size + off_line).ravel())
        if "edge" not in part:
            return region
        inwards = -steps if steps.any() else np.array([[1], [-1]])
        return region - shapely.box(*(self.corners + self._edge_px * inwards).ravel())

    def anchor(self, part: str) -> Point:
        """Return a part's outermost point: a corner, the middle of a side, or the very middle."""
        x, y = self.corners[0] + (1 + self.steps(part)) / 2 * self.size
        return x, y

    def is_at_edge(self, point: Point) -> bool:
        """Whether the view or the imagery ends here, so that a road may go on unseen."""
        is_inside = np.abs(self.corners - point).min() > round(self._edge_px)
        return not is_inside or self.scene.ends_near(point, self._edge_px)

    @property
    def _edge_px(self) -> float:
        return max(1, EDGE_SHARE * self.scene.tile.size_px)

    @cached_property
    def _compass(self) -> Points:
        """A step east and a step south, as rows. With no georeferencing, north is up."""
        if not self.scene.crs:
            return np.eye(2)
        middle = self.scene.to_map(self.corners.mean(axis=0)[None], LONLAT)
        nudges = np.array([(0, 0), (1, 0), (0, -1)]) / 1e5
        here, *steps = self.scene.from_map(middle + nudges, LONLAT)
        return (steps - here) / np.hypot(*(steps - here).T)[:, None]
