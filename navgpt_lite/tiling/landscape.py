"""Seeded aerial scenes with known roads, at about a metre to the pixel.

Colour alone does not give the roads away: roofs are as grey as paving, bare fields match the dirt
tracks, and hedges and streams are lines too.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw
from scipy.spatial import KDTree

from navgpt_lite.roads.geometry import clip, simplify, split_at_junctions
from navgpt_lite.roads.road import Line, Lines
from navgpt_lite.roads.tile import Pixels

STEP_PX = 5.0
CLEARANCE_PX = 30.0  # between roads that do not meet, and between junctions
SHORTEST_ROAD_STEPS = 10
OVERSAMPLE = 2  # Pillow draws without antialiasing

PAVING = [(92, 93, 97), (122, 122, 122), (152, 150, 146), (178, 174, 166)]
DIRT = [(168, 148, 116), (146, 124, 96)]
CROPS = [(96, 122, 66), (116, 136, 78), (78, 104, 60), (150, 150, 96), (134, 132, 100)]
ROOFS = [(150, 84, 66), (214, 212, 206), (70, 72, 78), *PAVING]
CANOPY, SHADOW, WATER = (52, 80, 46), (30, 42, 36), (54, 76, 88)


def synthetic_scene(seed: int, size_px: int) -> tuple[Pixels, Lines]:
    """Return a square scene and its roads, in pixels."""
    rng = np.random.default_rng(seed)
    roads = _grow_roads(rng, size_px)
    pixels = _paint(rng, size_px, roads)
    return pixels, simplify(split_at_junctions(clip(roads, (0, 0, size_px, size_px))), 0.5)


def _grow_roads(rng: Generator, size_px: int) -> Lines:
    """Lay roads across the scene, then branch off them. Roads that meet share a vertex."""
    roads: Lines = []
    through = max(2, round(size_px / 330))
    for _ in range(through):
        roads += _join(rng, _crossing(rng, size_px), roads, stop_chance=0.2)
    for _ in range(round(rng.uniform(12, 30) * (size_px / 1000) ** 2)):
        parent = roads[rng.integers(len(roads))]
        at = int(rng.integers(1, len(parent) - 1))
        heading = _heading(parent, at) + rng.choice([-1, 1]) * np.pi / 2 + rng.normal(0, 0.2)
        branch = _wander(rng, parent[at], heading, rng.uniform(70, 400))
        if not _is_crowded(parent[at], roads):
            roads += _join(rng, branch, roads, stop_chance=0.6)
    return roads


def _crossing(rng: Generator, size_px: int) -> Line:
    """Return a line through a random point that runs out of the scene both ways."""
    line = _wander(rng, np.zeros(2), rng.uniform(0, 2 * np.pi), 3.2 * size_px)
    line += rng.uniform(0.1, 0.9, 2) * size_px - line[len(line) // 2]
    inside = np.flatnonzero((np.abs(line - size_px / 2) < size_px / 2 + CLEARANCE_PX).all(axis=1))
    return line[inside[0] : inside[-1] + 1]


def _wander(rng: Generator, start: NDArray, heading: float, length_px: float) -> Line:
    """Return a line that is straight, or sways about its heading."""
    along = np.arange(0, length_px, STEP_PX)[:, None]
    waves = np.sin(along / rng.uniform(45, 220, 3) + rng.uniform(0, 2 * np.pi, 3)).sum(axis=1)
    headings = heading + rng.choice([0, 0.15, 0.3]) * (waves - waves[0])
    return np.cumsum(np.vstack([start, STEP_PX * _unit(headings)]), axis=0)


def _join(rng: Generator, line: Line, roads: Lines, stop_chance: float) -> Lines:
    """Fit `line` in: it ends on or crosses a road that it meets squarely, and else stops short."""
    if not roads:
        return [line]
    vertices = np.concatenate(roads)
    distance, nearest = KDTree(vertices).query(line)
    line, end = line.copy(), len(line)
    near = np.diff(distance < CLEARANCE_PX, prepend=False, append=False)
    for first, stop in np.flatnonzero(near).reshape(-1, 2):
        at = first + distance[first:stop].argmin()
        is_square = stop - first < (2.6 if at else 1.5) * CLEARANCE_PX / STEP_PX
        junction = vertices[nearest[at]]
        if not is_square or distance[at] > STEP_PX or _is_crowded(junction, roads):
            end = first
            break
        line[at] = junction
        if at and rng.random() < stop_chance:
            end = at + 1
            break
    return [line[:end]] if end > SHORTEST_ROAD_STEPS else []


def _is_crowded(point: NDArray, roads: Lines) -> bool:
    """Say whether a junction here would be close to another, or to the end of its road."""
    near = [np.hypot(*(road - point).T) < CLEARANCE_PX for road in roads]
    return sum(int(on.any()) + int(on[0] or on[-1]) for on in near) > 1


def _heading(line: Line, at: int) -> float:
    dx, dy = line[at + 1] - line[at - 1]
    return float(np.arctan2(dy, dx))


def _unit(heading: ArrayLike) -> NDArray:
    return np.stack([np.cos(heading), np.sin(heading)], axis=-1)


def _paint(rng: Generator, size_px: int, roads: Lines) -> Pixels:
    image = Image.new("RGB", (size_px * OVERSAMPLE,) * 2, CROPS[0])
    brush = _Brush(ImageDraw.Draw(image), rng)
    trees = _paint_fields(brush, size_px)
    if rng.random() < 0.6:
        brush.line(_crossing(rng, size_px), rng.uniform(5, 14), brush.tint([WATER]))
    centerlines = KDTree(np.concatenate(roads))
    for tree in trees[centerlines.query(trees)[0] > 6]:  # the nearest hang over the verge
        brush.tree(tree)
    for road in roads:
        _paint_buildings(brush, road, centerlines)
    for road in reversed(roads):
        width_px = rng.uniform(5, 10)
        brush.line(road, width_px + rng.uniform(0, 3), brush.tint(DIRT + CROPS))
        brush.line(road, width_px, brush.tint(PAVING * 2 + DIRT))
    for road in roads:
        verge = road[rng.random(len(road)) < 0.05]
        for tree in verge + 6 * _unit(rng.uniform(0, 2 * np.pi, len(verge))):
            brush.tree(tree)

    light = 1 + 0.035 * np.sum([_noise(rng, size_px, grain_px) for grain_px in (2, 9, 60)], axis=0)
    cast = rng.uniform(0.88, 1.12) * rng.uniform(0.96, 1.04, 3)
    pixels = np.asarray(image.reduce(OVERSAMPLE)) * cast.astype(np.float32) * light[..., None]
    return pixels.clip(0, 255).astype(np.uint8)


def _paint_fields(brush: "_Brush", size_px: int) -> NDArray:
    """Paint crops and bare ground, and return where the woods and hedges want trees."""
    rng, trees = brush.rng, [np.empty((0, 2))]
    centres = rng.uniform(0, size_px, (3 + size_px**2 // 130**2, 2))
    frame = shapely.box(0, 0, size_px, size_px)
    for cell in shapely.voronoi_polygons(shapely.multipoints(centres), extend_to=frame).geoms:
        field, colour = cell & frame, brush.tint(CROPS + DIRT)
        brush.polygon(shapely.get_coordinates(field), colour)
        low, high = np.reshape(field.bounds, (2, 2))
        if rng.random() < 0.25:
            spots = rng.uniform(low, high, (int(np.prod(high - low) / rng.uniform(35, 120)), 2))
            trees.append(spots[shapely.contains_xy(field, spots)])
        elif rng.random() < 0.6:
            along, across = _unit(rng.uniform(0, np.pi) + np.array([0, np.pi / 2]))
            reach = np.hypot(*(high - low)) / 2
            middles = (low + high) / 2 + np.arange(-reach, reach, rng.uniform(4, 9))[
                :, None
            ] * across
            rows = shapely.linestrings(middles[:, None] + np.outer([-reach, reach], along))
            for furrow in shapely.intersection(rows, field):
                brush.line(shapely.get_coordinates(furrow), 1.5, _shade(colour, 0.92))
        if rng.random() < 0.4:
            hedge = shapely.get_coordinates(field.exterior.segmentize(STEP_PX))
            trees.append(rng.normal(hedge[: len(hedge) // 2], 1))
    return np.concatenate(trees)


def _paint_buildings(brush: "_Brush", road: Line, centerlines: KDTree) -> None:
    rng, density = brush.rng, brush.rng.choice([0.05, 0.3, 0.9])
    for at in range(2, len(road) - 2, 3):
        along, across = _unit(_heading(road, at) + np.array([0, np.pi / 2]))
        half = rng.uniform([4, 3.5], [8, 6]) * (2.5 if rng.random() < 0.06 else 1)
        centre = road[at] + across * rng.choice([-1, 1]) * (half[1] + rng.uniform(9, 24))
        corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * half @ [along, across] + centre
        if rng.random() < density and centerlines.query(centre)[0] > np.hypot(*half) + 5:
            colour = brush.tint(ROOFS)
            brush.polygon(corners + 1.8, SHADOW)
            brush.polygon(corners, colour)
            ridge = (corners[[1, 0]] + corners[[2, 3]]) / 2
            brush.polygon(np.vstack([corners[:2], ridge]), _shade(colour, 0.85))


def _noise(rng: Generator, size_px: int, grain_px: int) -> NDArray[np.float32]:
    coarse = rng.standard_normal((size_px // grain_px + 2,) * 2, dtype=np.float32)
    return np.asarray(Image.fromarray(coarse).resize((size_px,) * 2, Image.Resampling.BILINEAR))


Colour = tuple[int, ...]


def _shade(colour: Colour, factor: float) -> Colour:
    return tuple(int(band * factor) for band in colour)


@dataclass(frozen=True)
class _Brush:
    """Paints in scene pixels on the oversampled image."""

    pen: ImageDraw.ImageDraw
    rng: Generator

    def tint(self, palette: list[tuple[int, int, int]]) -> Colour:
        return _shade(palette[self.rng.integers(len(palette))], self.rng.uniform(0.9, 1.1))

    def line(self, points: NDArray, width_px: float, colour: Colour) -> None:
        width = round(width_px * OVERSAMPLE)
        self.pen.line((points * OVERSAMPLE).ravel().tolist(), colour, width, joint="curve")

    def polygon(self, points: NDArray, colour: Colour) -> None:
        self.pen.polygon((points * OVERSAMPLE).ravel().tolist(), colour)

    def tree(self, centre: NDArray) -> None:
        x, y = (centre * OVERSAMPLE).tolist()
        radius = self.rng.uniform(2.5, 5.5) * OVERSAMPLE
        self.pen.circle((x + radius / 3, y + radius / 3), radius, SHADOW)
        self.pen.circle((x, y), radius, _shade(CANOPY, self.rng.uniform(0.8, 1.35)))
