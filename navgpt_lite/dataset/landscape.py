"""Painted roads, at about a metre to the pixel: whole synthetic scenes, or roads on a real tile.

In a scene, colour alone does not give the roads away: roofs are as grey as paving, bare fields
match the dirt tracks, and hedges and streams are lines too. A primary road is wide with a centre
line, a track is dirt, and an overpass has parapets and a shadow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import shapely
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy.spatial import KDTree

from navgpt_lite.roads.geometry import clip, from_shapely, simplify, split_at_junctions, to_shapely
from navgpt_lite.roads.topology import inherit
from navgpt_lite.roads.types import Line, Lines, Pixels, Road, Roads, Value, lines_of

Decks = list[tuple[int, Line]]  # for each overpass, the number of the upper road and its deck

HIGHWAYS = ("primary", "residential", "track")
THROUGH_SHARES, BRANCH_SHARES = (0.7, 0.2, 0.1), (0.1, 0.5, 0.4)  # of each class
TWO_WAY_PROB = 0.7  # that a branch leaves its road on both sides
OVERPASS_PROB = 0.55
STEP_PX = 5.0
CLEARANCE_PX = 30.0  # between roads that do not meet, and between junctions
MIN_ROAD_STEPS = 10
RAMP_STEPS = 6  # of each road, on both sides of an overpass


def grow_network(rng: Generator, size_px: int) -> tuple[Roads, Decks]:
    """Return the roads and their overpasses.

    Roads that meet share a vertex. At an overpass, neither road has a vertex near the other.
    """
    lines: Lines = []
    for _ in range(max(2, round(size_px / 330))):
        lines += _join(rng, through_line(rng, size_px), lines, stop_prob=0.1)
    through = len(lines)
    for _ in range(round(rng.uniform(22, 34) * (size_px / 1000) ** 2)):
        lines += _branch(rng, lines)
    lines, decks = _raise_overpasses(rng, lines)
    shares = [THROUGH_SHARES] * through + [BRANCH_SHARES] * (len(lines) - through)
    classes = [{"highway": str(rng.choice(HIGHWAYS, p=p))} for p in shares]
    return [Road(line, attributes=one) for line, one in zip(lines, classes, strict=True)], decks


def _branch(rng: Generator, lines: Lines) -> Lines:
    """Return a road that leaves or crosses one of `lines`, if there is room for it."""
    parent = lines[rng.integers(len(lines))]
    at = int(rng.integers(1, len(parent) - 1))
    if _is_crowded(parent[at], lines):
        return []
    outward = heading_at(parent, at) + rng.choice([-1, 1]) * np.pi / 2 + rng.normal(0, 0.2)
    arms: Lines = []
    for turn in (0, np.pi) if rng.random() < TWO_WAY_PROB else (0,):
        arm = _wander(rng, parent[at], outward + turn, rng.uniform(60, 230))
        arms += _join(rng, arm, lines, stop_prob=0.45)
    return [np.vstack([arms[0][::-1], arms[1][1:]])] if len(arms) == 2 else arms


def _raise_overpasses(rng: Generator, lines: Lines) -> tuple[Lines, Decks]:
    """Take the shared vertex, and its neighbours, out of both roads at some of the crossings."""
    kept, decks = [np.ones(len(line), bool) for line in lines], []
    inner = [
        {(x, y): at for at, (x, y) in enumerate(line[RAMP_STEPS:-RAMP_STEPS].tolist(), RAMP_STEPS)}
        for line in lines
    ]
    for one, other in combinations(range(len(lines)), 2):
        for point in sorted(inner[one].keys() & inner[other].keys()):
            if rng.random() < OVERPASS_PROB:
                for road in rng.permutation([one, other]).tolist():  # the last is the upper
                    at = inner[road][point]
                    kept[road][at - 1 : at + 2] = False
                decks.append((road, lines[road][at + np.array([-3, -2, 2, 3])]))
    return [line[keep] for line, keep in zip(lines, kept, strict=True)], decks


def through_line(rng: Generator, size_px: int) -> Line:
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
    return np.cumsum(np.vstack([start, STEP_PX * unit(headings)]), axis=0)


def _join(rng: Generator, line: Line, roads: Lines, stop_prob: float) -> Lines:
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
        if at and rng.random() < stop_prob:
            end = at + 1
            break
    return [line[:end]] if end > MIN_ROAD_STEPS else []


def _is_crowded(point: NDArray, roads: Lines) -> bool:
    """Say whether a junction here would be close to another, or to the end of its road."""
    near = [np.hypot(*(road - point).T) < CLEARANCE_PX for road in roads]
    return sum(int(on.any()) + int(on[0] or on[-1]) for on in near) > 1


def heading_at(line: Line, at: int) -> float:
    dx, dy = line[at + 1] - line[at - 1]
    return float(np.arctan2(dy, dx))


def unit(heading: ArrayLike) -> NDArray:
    return np.stack([np.cos(heading), np.sin(heading)], axis=-1)


Colour = tuple[int, ...]

OVERSAMPLE = 2  # Pillow draws without antialiasing

PAVING: list[Colour] = [(92, 93, 97), (122, 122, 122), (152, 150, 146), (178, 174, 166)]
DIRT: list[Colour] = [(168, 148, 116), (146, 124, 96)]
CROPS = [(96, 122, 66), (116, 136, 78), (78, 104, 60), (150, 150, 96), (134, 132, 100)]
ROOFS = [(150, 84, 66), (214, 212, 206), (70, 72, 78), *PAVING]
CANOPY, SHADOW, WATER = (52, 80, 46), (30, 42, 36), (54, 76, 88)
CONCRETE, MARKING = (226, 224, 216), (222, 216, 186)
# For each class: the range of its width in pixels, its surfaces, its centre line, and how
# likely a house is at each place beside it.
STYLES: dict[Value, tuple[tuple[float, float], list[Colour], Colour | None, list[float]]] = {
    "primary": ((11, 13), PAVING[:2], MARKING, [0.05, 0.3]),
    "residential": ((6.5, 8.5), PAVING, None, [0.3, 0.9]),
    "track": ((5, 6), DIRT, CROPS[2], [0.03]),
}


def synthetic_scene(seed: int, size_px: int) -> tuple[Pixels, Roads]:
    """Return a square scene and its roads, in pixels, each with its class as `highway`."""
    rng = np.random.default_rng(seed)
    roads, decks = grow_network(rng, size_px)
    lines = simplify(split_at_junctions(clip(lines_of(roads), (0, 0, size_px, size_px))), 0.5)
    return _paint(rng, size_px, roads, decks, stream_prob=0.6), inherit(lines, roads)


def _paint(rng: Generator, size_px: int, roads: Roads, decks: Decks, stream_prob: float) -> Pixels:
    image = Image.new("RGB", (size_px * OVERSAMPLE,) * 2, CROPS[0])
    brush = _Brush(ImageDraw.Draw(image), rng)
    trees = _paint_fields(brush, size_px)
    if rng.random() < stream_prob:
        brush.line(through_line(rng, size_px), rng.uniform(5, 14), brush.tint([WATER]))
    centerlines = KDTree(np.concatenate(lines_of(roads)))
    brush.trees(trees[centerlines.query(trees)[0] > 8])  # the nearest hang over the verge
    _paint_network(brush, roads, decks, centerlines)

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
        field, colour = cell & frame, brush.tint([*CROPS, *DIRT])
        brush.polygon(shapely.get_coordinates(field), colour)
        low, high = np.reshape(field.bounds, (2, 2))
        if rng.random() < 0.25:
            spots = rng.uniform(low, high, (int(np.prod(high - low) / rng.uniform(35, 120)), 2))
            trees.append(spots[shapely.contains_xy(field, spots)])
        elif rng.random() < 0.6:
            along, across = unit(rng.uniform(0, np.pi) + np.array([0, np.pi / 2]))
            reach = np.hypot(*(high - low)) / 2
            offsets = np.arange(-reach, reach, rng.uniform(4, 9))
            middles = (low + high) / 2 + np.outer(offsets, across)
            rows = shapely.linestrings(middles[:, None] + np.outer([-reach, reach], along))
            for furrow in shapely.intersection(rows, field):
                brush.line(shapely.get_coordinates(furrow), 1.5, _shade(colour, 0.92))
        if rng.random() < 0.4:
            hedge = shapely.get_coordinates(field.exterior.segmentize(STEP_PX))
            trees.append(rng.normal(hedge[: len(hedge) // 2], 1))
    return np.concatenate(trees)


def _paint_network(brush: "_Brush", roads: Roads, decks: Decks, centerlines: KDTree) -> None:
    rng, looks = brush.rng, []
    for road in roads:
        widths, surfaces, centre_line, densities = STYLES[road.attributes["highway"]]
        looks.append((rng.uniform(*widths), brush.tint(surfaces), centre_line))
        _paint_buildings(brush, road.line, rng.choice(densities), centerlines)
        brush.line(road.line, looks[-1][0] + rng.uniform(0, 3), brush.tint([*DIRT, *CROPS]))
    for road, look in sorted(zip(roads, looks, strict=True), key=lambda pair: pair[1][0]):
        brush.road(road.line, *look)
    for road in roads:
        verge = road.line[rng.random(len(road.line)) < 0.05]
        brush.trees(verge + 6 * unit(rng.uniform(0, 2 * np.pi, len(verge))))
    for upper, deck in decks:
        parapets_px = looks[upper][0] + 5
        brush.line(deck + 2, parapets_px + 7, SHADOW)
        brush.line(deck, parapets_px, CONCRETE)
        brush.road(deck + np.outer([0.1, 0, 0, -0.1], deck[0] - deck[-1]), *looks[upper])


def _paint_buildings(brush: "_Brush", road: Line, density: float, centerlines: KDTree) -> None:
    rng, places = brush.rng, np.arange(2, len(road) - 2, 3)
    for at in places[rng.random(len(places)) < density]:
        along, across = unit(heading_at(road, at) + np.array([0, np.pi / 2]))
        half = rng.uniform([4, 3.5], [8, 6]) * (2.5 if rng.random() < 0.06 else 1)
        centre = road[at] + across * rng.choice([-1, 1]) * (half[1] + rng.uniform(9, 24))
        corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * half @ [along, across] + centre
        if centerlines.query(centre)[0] > np.hypot(*half) + 6:
            colour = brush.tint(ROOFS)
            brush.polygon(corners + 1.8, SHADOW)
            brush.polygon(corners, colour)
            ridge = (corners[[1, 0]] + corners[[2, 3]]) / 2
            brush.polygon(np.vstack([corners[:2], ridge]), _shade(colour, 0.85))


TRACK_PX, STREET_PX, CARRIAGEWAY_PX, LANE_PX = (3, 7), (5, 12), (8, 26), 3.6
SOILS: list[Colour] = [*DIRT, (214, 196, 160), (190, 132, 92), (200, 190, 178)]
ASPHALTS: list[Colour] = [(44, 44, 50), (62, 60, 66), (78, 78, 82), *PAVING]
GROUNDS: list[Colour] = [*CROPS, *SOILS, CANOPY, (40, 66, 48), (188, 188, 196)]
MIN_CONTRAST = 12  # grey levels between a painted road and even ground; more on rough ground


def invent_roads(rng: Generator, real: Lines, size_px: int) -> tuple[Lines, Lines]:
    """Return `real`, with vertices to join at, and a few new roads where there is room."""
    real = from_shapely(shapely.segmentize(to_shapely(real), STEP_PX))
    new: Lines = []
    for _ in range(rng.integers(1, 4)):
        if rng.random() < 0.5 and (parents := [line for line in real + new if len(line) > 2]):
            new += _branch(rng, parents)
        else:
            new += _join(rng, through_line(rng, size_px), real + new, stop_prob=0.3)
    return real, new


def invent_motorway(rng: Generator, real: Lines, size_px: int) -> tuple[Lines, float]:
    """Return the carriageways and their width, or none if they would hide a real road."""
    middle, width_px = through_line(rng, size_px), rng.uniform(*CARRIAGEWAY_PX)
    along = shapely.LineString(middle)
    offset_px = rng.choice([0, 1, 1]) * (width_px / 2 + rng.uniform(1, 7))
    span_px = 2 * offset_px + width_px
    hidden = shapely.intersection(to_shapely(real), along.buffer(span_px / 2 + 4))
    if shapely.length(hidden).sum() > 1.5 * span_px + 12:
        return [], width_px
    sides = [along.offset_curve(side) for side in sorted({-offset_px, offset_px})]
    return from_shapely(sides), width_px


def tint_ground(rng: Generator, image: Image.Image) -> Image.Image:
    """Recolour a tile as soil, sand, crops or jungle. Pale roads take the colour of a soil."""
    ground, soil = rng.choice(GROUNDS), rng.choice(SOILS)
    dark, pale = ground * rng.uniform(0.1, 0.6), np.maximum(soil, 1.25 * ground).clip(max=255)
    grey = ImageOps.autocontrast(image.convert("L"), cutoff=0.5)
    midpoint = int(np.clip(np.median(np.asarray(grey)), 40, 200))
    black, white, mid = (tuple(map(int, colour)) for colour in (dark, pale, ground))
    tinted = ImageOps.colorize(grey, black, white, mid, midpoint=midpoint)
    return Image.blend(image, tinted, rng.uniform(0.6, 1))


def paint_farmland(rng: Generator, image: Image.Image, lines: Lines) -> Image.Image:
    """Lay a synthetic scene with these roads over a real tile, which shows through a little."""
    dense = from_shapely(shapely.segmentize(to_shapely(lines), STEP_PX))
    classes = ({"highway": str(rng.choice(HIGHWAYS, p=BRANCH_SHARES))} for _ in dense)
    roads = [Road(line, attributes=one) for line, one in zip(dense, classes, strict=True)]
    # Once it is recoloured, a painted stream could not be told from a road.
    scene = Image.fromarray(_paint(rng, image.width, roads, [], stream_prob=0))
    return Image.blend(image, scene, rng.uniform(0.55, 0.95))


def paint_roads(
    rng: Generator, image: Image.Image, lines: Lines, motorway_px: float | None = None
) -> Image.Image:
    """Paint tracks or streets on a real tile or, given their width, a motorway's carriageways."""
    size_px, ground = image.width, np.asarray(image, np.float32)
    is_track = not motorway_px and rng.random() < 0.65
    mean, colour = ground.mean(axis=(0, 1)), rng.choice(SOILS if is_track else ASPHALTS)
    colour = mean + (colour - mean) * rng.uniform(0.35 if is_track else 0.8, 1)
    contrast = (colour - mean).mean()
    colour += np.copysign(max(0, MIN_CONTRAST + ground.std() / 2 - abs(contrast)), contrast)

    layer = Image.new("RGBA", (size_px * OVERSAMPLE,) * 2)
    brush, surface = _Brush(ImageDraw.Draw(layer), rng), _shade(colour.clip(0, 230), 1)
    width_px = motorway_px or rng.uniform(*(TRACK_PX if is_track else STREET_PX))
    verge = (*brush.tint([*SOILS, CONCRETE]), int(rng.choice([0, 60, 160])))
    for line in lines:
        brush.line(line, width_px + rng.uniform(1, 5), verge)
    for line in lines:
        brush.line(line, width_px * rng.uniform(0.85, 1.1), brush.tint([surface]))
        if motorway_px:
            _paint_lanes(brush, line, width_px, surface)
    layer = layer.reduce(OVERSAMPLE).convert("RGBa")  # premultiplied, so that it blurs cleanly
    paint = np.asarray(layer.filter(ImageFilter.GaussianBlur(rng.uniform(0.2, 1))), np.float32)

    # The ground shows through in patches, as where a road is overgrown or lies under trees.
    fine, patches, canopy = (_noise(rng, size_px, grain_px)[..., None] for grain_px in (2, 7, 16))
    opacity = rng.uniform(0.75, 1) + rng.uniform(0, 0.3 if is_track else 0.06) * patches
    if not motorway_px:
        opacity -= (3 * (canopy + patches / 2 - rng.uniform(0.7, 3))).clip(0, 1)
    paint *= opacity.clip(0, 1)
    texture = 1 + rng.uniform(0.01, 0.07) * (fine + canopy)
    # Some of the ground's grain stays, or smoothness alone would give a painted road away.
    blurred = np.asarray(image.filter(ImageFilter.BoxBlur(2)))
    hidden = ground - (ground - blurred) * rng.uniform(0, 0.7)
    pixels = ground - hidden * paint[..., 3:] / 255 + paint[..., :3] * texture
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _paint_lanes(brush: "_Brush", line: Line, width_px: float, surface: Colour) -> None:
    rng, marking = brush.rng, _shade(surface, brush.rng.uniform(1, 1.5))
    traffic = rng.uniform(0, 0.12)
    for offset_px in np.arange(LANE_PX - width_px / 2, width_px / 2 - 1, LANE_PX):
        edge = shapely.get_coordinates(shapely.LineString(line).offset_curve(offset_px))
        brush.line(edge, 0.5, marking)
        for at in np.flatnonzero(rng.random(len(edge))[:-1] < traffic):
            way = (edge[at + 1] - edge[at]) / (np.hypot(*edge[at + 1] - edge[at]) + 1e-9)
            brush.line(edge[at] + np.outer([0, 4], way), 2, brush.tint([*ROOFS, CONCRETE]))


def _noise(rng: Generator, size_px: int, grain_px: int) -> NDArray[np.float32]:
    coarse = rng.standard_normal((size_px // grain_px + 2,) * 2, dtype=np.float32)
    return np.asarray(Image.fromarray(coarse).resize((size_px,) * 2, Image.Resampling.BILINEAR))


def _shade(colour: Colour, factor: float) -> Colour:
    return tuple(int(band * factor) for band in colour)


@dataclass(frozen=True)
class _Brush:
    """Paints in scene pixels on the oversampled image."""

    pen: ImageDraw.ImageDraw
    rng: Generator

    def tint(self, palette: Sequence[Colour]) -> Colour:
        return _shade(palette[int(self.rng.integers(len(palette)))], self.rng.uniform(0.9, 1.1))

    def line(self, points: NDArray, width_px: float, colour: Colour) -> None:
        width = round(width_px * OVERSAMPLE)
        if len(points):
            self.pen.line((points * OVERSAMPLE).ravel().tolist(), colour, width, joint="curve")

    def road(self, line: Line, width_px: float, colour: Colour, centre_line: Colour | None) -> None:
        self.line(line, width_px, colour)
        if centre_line:
            self.line(line, 1, centre_line)

    def polygon(self, points: NDArray, colour: Colour) -> None:
        self.pen.polygon((points * OVERSAMPLE).ravel().tolist(), colour)

    def trees(self, centres: NDArray) -> None:
        radii = self.rng.uniform(2.5, 5.5, len(centres))
        colours = np.outer(self.rng.uniform(0.8, 1.35, len(centres)), CANOPY)
        trees = np.column_stack([np.column_stack([centres, radii]) * OVERSAMPLE, colours])
        for x, y, radius, *colour in trees.tolist():
            self.pen.circle((x + radius / 3, y + radius / 3), radius, SHADOW)
            self.pen.circle((x, y), radius, tuple(map(int, colour)))
