"""Placing road files on scenes: which file, which of its roads, and what area it covers."""

from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS
from scipy import ndimage
from shapely.affinity import translate

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import OUTLINE_POINTS
from navgpt_lite.imagery.pairing import SPACENET_CHIP, pair_by_name
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.roads.geometry import Box, from_shapely, to_shapely
from navgpt_lite.roads.types import Road
from navgpt_lite.vectors.layers import RoadFile

GAP_CELLS = 12  # across the lines' extent; a ring of empty cells sets a district apart
ACROSS = 0.5  # labels that span this share of an area run across it
THIN = 0.1  # the area of a lone road's hull, as a share of its span squared
CHIP_TILES = 2  # along a side; in a smaller image, a hull seldom holds a whole tile
MIN_PIXEL_EXTENT = 4  # roads that span less are in degrees, not pixels
DECIMALS = 4  # of a pixel: far above the noise of reprojection, so shared vertices stay shared
SURROUNDINGS_DEGREES = 0.1  # roads this far around the imagery show that it is labelled


def buffered_bounds(boxes: list[Box]) -> Box:
    low, high = np.min(boxes, axis=0)[:2], np.max(boxes, axis=0)[2:]
    box = np.append(low - SURROUNDINGS_DEGREES, high + SURROUNDINGS_DEGREES)
    return tuple(box.clip((-180, -90) * 2, (180, 90) * 2).tolist())


def coverage_of(lines: NDArray[np.object_]) -> shapely.Geometry:
    """Return the convex hull of each district of `lines`, which leaves out the gaps between."""
    hull = _hull(lines)
    if not (span := _span(hull)):
        return hull
    cell = span / GAP_CELLS
    points, owners = shapely.get_coordinates(shapely.segmentize(lines, cell / 2), return_index=True)
    x, y = ((points - points.min(axis=0)) // cell).astype(int).T
    crossed = np.zeros((GAP_CELLS + 1, GAP_CELLS + 1), bool)
    crossed[x, y] = True
    numbers = ndimage.label(crossed, np.ones((3, 3)))[0][x, y]
    numbers = numbers[np.unique(owners, return_index=True)[1]]  # one for each line
    districts = [lines[numbers == number] for number in np.unique(numbers)]
    long = [one for one in map(_hull, districts) if _span(one) > ACROSS * span]
    # Between a lone through road and other roads as long lies countryside, and not a gap.
    is_rural = len(long) > 1 and any(one.area < THIN * _span(one) ** 2 for one in long)
    if len(districts) == 1 or is_rural:
        return hull
    return shapely.union_all([coverage_of(district) for district in districts])


def runs_across(coverage: shapely.Geometry | None, width: int, height: int) -> bool:
    """Say whether labels span a scene, where those of one small patch would not."""
    if coverage is None:
        return True
    return any(_span(part) >= ACROSS * min(width, height) for part in shapely.get_parts(coverage))


def _hull(lines: NDArray[np.object_]) -> shapely.Geometry:
    return shapely.convex_hull(shapely.geometrycollections(lines))


def _span(shape: shapely.Geometry) -> float:
    left, bottom, right, top = shape.bounds
    return 0 if shape.is_empty else max(right - left, top - bottom)


class RoadIndex:
    """A road file, indexed so that each scene converts only the roads near it."""

    def __init__(self, file: RoadFile, crs: CRS | None = None) -> None:
        self.file, self.crs = file, file.crs or crs
        self._tree = shapely.STRtree(to_shapely(file.lines))

    def on(self, scene: Scene, margin_m: float = 0) -> dict[int, Road]:
        """Return the roads on or near a scene, whole and in its pixels, by their numbers."""
        if not self.file.roads:
            return {}
        self._check(scene)
        outline = self._outline(scene)
        margin = margin_m / (scene.pixel_m or 1) * outline.length / scene.footprint.length
        numbers = np.sort(self._tree.query(outline, "dwithin", margin)).tolist()
        lines = from_shapely(to_pixels(self._tree.geometries[numbers], self.crs, scene))
        return {n: self.file.roads[n].along(line) for n, line in zip(numbers, lines, strict=True)}

    def coverage(self, scene: Scene) -> shapely.Geometry:
        """Return the part of a scene that the file seems to label, in its pixels."""
        outline, districts = self._outline(scene), shapely.get_parts(self.file.coverage)
        districts = districts[shapely.intersects(districts, outline)]
        if not len(districts):
            return shapely.Polygon()
        step = outline.length / OUTLINE_POINTS
        parts = shapely.segmentize(shapely.intersection(districts, outline), step)
        labelled = shapely.union_all(shapely.convex_hull(to_pixels(parts, self.crs, scene)))
        # A chip with districts of its own, as in merged SpaceNet files, is labelled whole.
        is_chip = max(scene.width, scene.height) < CHIP_TILES * scene.tile.size_px
        was_cut = is_chip and shapely.within(districts, outline.buffer(step)).all()
        if was_cut and runs_across(labelled, scene.width, scene.height):
            return shapely.box(0, 0, scene.width, scene.height)
        return labelled

    def no_overlap(self, scene: Scene) -> UserError:
        """Return the error for roads that all miss a scene."""
        lines, outline = shapely.multilinestrings(self._tree.geometries), self._outline(scene)
        advice = "Check that both show the same place, and that each has the right CRS."
        if shapely.transform(lines, np.fliplr).intersects(outline):
            advice = f"The axes look swapped in {self.file.path.name}: x or longitude comes first."
        if not scene.source.declares_crs and not scene.source.transform.is_identity:
            advice += " The image file declares no CRS; name it with --crs."
        return UserError(
            f"none of the {len(self.file.roads):,} roads in {self.file.path} touches {scene.name}."
            f"\n  roads: {_extent(lines)}    image: {_extent(outline)}"
            f"    ({self.crs if scene.crs else 'pixels'})\n  {advice}"
        )

    def _outline(self, scene: Scene) -> shapely.Geometry:
        """Return a scene's outline in the file's coordinates; empty if they cannot hold it."""
        if not (scene.crs and self.crs):
            return shapely.box(0, 0, *scene.source_size)
        parts = [x for x in shapely.get_parts(scene.outline(self.crs)) if x]  # they are cut at 180°
        if self.crs.is_geographic and self.file.coverage:  # so each goes to the roads' side of it
            middle = np.mean(self.file.coverage.bounds[::2])
            parts = [translate(one, 360 * round((middle - one.centroid.x) / 360)) for one in parts]
        return shapely.union_all(parts)

    def _check(self, scene: Scene) -> None:
        if scene.crs:
            self.file.known_crs(self.crs)
            return
        left, top, right, bottom = self.file.coverage.bounds
        if not (self.file.maybe_pixels and max(right - left, bottom - top) >= MIN_PIXEL_EXTENT):
            lack, advice = "CRS", f"Name it, as in --crs {self.file.crs or 'EPSG:32633'}."
            if scene.source.transform.is_identity:
                lack, advice = "georeferencing", "Give it a world file, or roads in its pixels."
            raise UserError(
                f"{scene.name} has no {lack}, so the map coordinates of {self.file.path} cannot "
                f"be placed on it. {advice}"
            )


def to_pixels(shapes: shapely.Geometry, crs: CRS | None, scene: Scene) -> shapely.Geometry:
    """Convert from `crs` or, if the scene has none, from the pixels of its file."""
    return shapely.transform(shapes, lambda points: scene.from_map(points, crs).round(DECIMALS))


def _extent(shape: shapely.Geometry) -> str:
    left, bottom, right, top = shape.bounds
    if shape.is_empty:
        return "beyond the reach of this CRS"
    return f"x {left:.9g} to {right:.9g}, y {bottom:.9g} to {top:.9g}"


class RoadPairing:
    """Which road files label which images: one that is named after its image, or else all."""

    def __init__(self, files: list[RoadFile], images: list[Path], crs: CRS | None = None) -> None:
        indexes = {file.path: RoadIndex(file, crs) for file in files}
        self._several = len(images) > 1
        self._named = pair_by_name(images, list(indexes))
        # A lone file may be named after its image, and still have been drawn on a part of it.
        self._owned = {
            path: indexes.pop(path)
            for path in set(self._named.values())
            if len(files) > 1 or SPACENET_CHIP.search(path.stem)
        }
        self.shared = list(indexes.values())

    def own(self, image: Path) -> RoadIndex | None:
        """Return the file that labels this image, whole, and no other."""
        return self._owned.get(self._named.get(image, Path()))

    def indexes(self, scene: Scene, image: Path) -> list[RoadIndex]:
        """Return the files whose roads may lie on the scene of `image`."""
        if own := self.own(image):
            return [own]
        if scene.crs or not self._several:
            return self.shared
        path = self._named.get(image)  # pixels fit any image, so only a name can tell
        return [one for one in self.shared if one.file.path == path or not one.file.maybe_pixels]
