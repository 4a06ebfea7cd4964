"""Placing the roads of vector files on images, with the ground that they label."""

from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.geo.pairing import SPACENET_CHIP, pair_by_name
from navgpt_lite.geo.projection import apply, on_earth
from navgpt_lite.geo.scene import Scene, open_scene
from navgpt_lite.road_files.coverage import runs_across
from navgpt_lite.road_files.road_file import RoadFile
from navgpt_lite.roads.geometry import Box, from_shapely, to_shapely
from navgpt_lite.roads.road import Lines, Road
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.tiling.source import Source, all_paired, extent, lonlat_bounds

SURROUNDINGS_DEGREES = 0.1  # roads this far around the imagery show that it is labelled
OUTLINE_POINTS = 64  # a straight edge is a curve in another CRS
CHIP_TILES = 2  # along a side; in a smaller image, a hull seldom holds a whole tile
MIN_PIXEL_EXTENT = 4  # roads that span less are in degrees, not pixels
DECIMALS = 4  # of a pixel: far above the noise of reprojection, so shared vertices stay shared


def surroundings(images: list[Path]) -> Box | None:
    """Return a generous box of longitude and latitude around images that all declare a CRS."""
    places = [lonlat_bounds(image) for image in images]
    known = [place for place in places if place]
    if len(known) < len(places):
        return None
    low, high = np.min(known, axis=0)[:2], np.max(known, axis=0)[2:]
    return tuple(np.append(low - SURROUNDINGS_DEGREES, high + SURROUNDINGS_DEGREES).tolist())


def vector_sources(
    images: list[Path], files: list[RoadFile], tile: TileSpec, crs: CRS | None, complete: bool
) -> list[Source]:
    """Give each image the road file named after it, or else every road that lies on it.

    One file of a set named after the images labels its image whole. Any other file labels only
    the ground that it spans, unless `complete`.
    """
    paths = [file.path for file in files]
    named, by_path = pair_by_name(images, paths), dict(zip(paths, files, strict=True))
    owned = {path for path in named.values() if len(files) > 1 or SPACENET_CHIP.search(path.stem)}
    shared = [_Located(file, crs) for file in files if file.path not in owned]
    sources, missed = [], None
    for image in images:
        own = named.get(image)
        candidates = [_Located(by_path[own], crs)] if own in owned else shared
        with open_scene(image, tile, crs or next((c.crs for c in candidates), None)) as scene:
            if not scene.crs and len(images) > 1 and own not in owned:
                candidates = [c for c in shared if c.file.path == own or not c.file.maybe_pixels]
            outlines = {crs: _outline(scene, crs) for crs in {c.crs for c in candidates}}
            found = [candidate.on(scene, outlines[candidate.crs]) for candidate in candidates]
            roads = [Road(road) for roads, _ in found for road in roads]
            coverage = shapely.union_all([area for _, area in found])
            if not roads and any(candidate.file.roads for candidate in candidates):
                missed = missed or _no_overlap(candidates[0], scene)
                if own in owned:
                    continue  # its own labels are misplaced, so it is not known to be empty
            whole = own in owned or (complete and bool(candidates))
            if whole or roads or not coverage.is_empty:
                sources.append(Source(image, roads, None if whole else coverage, scene.crs))
    if missed and not any(source.labels for source in sources):
        raise missed
    return all_paired(sources, images, paths)


class _Located:
    """A road file, indexed so that each scene converts only the roads near it."""

    def __init__(self, file: RoadFile, crs: CRS | None) -> None:
        self.file, self.crs = file, file.crs or crs
        self.tree = shapely.STRtree(to_shapely(file.roads))

    def on(self, scene: Scene, outline: shapely.Polygon) -> tuple[Lines, shapely.Geometry]:
        """Return the roads that touch a scene and the part of it labelled, in its pixels."""
        if self.file.roads:
            self._check(scene)
        if not self.file.coverage.intersects(outline):
            return [], shapely.Polygon()
        near = self.tree.geometries[np.sort(self.tree.query(outline, "intersects"))]
        area = (self.file.coverage & outline).segmentize(outline.length / OUTLINE_POINTS)

        def to_scene(points: np.ndarray) -> np.ndarray:
            pixels = scene.from_map(points, self.crs) if scene.crs else apply(~scene.scale, points)
            return pixels.round(DECIMALS)

        districts = shapely.get_parts(shapely.transform(area, to_scene))
        labelled = shapely.union_all(shapely.convex_hull(districts))
        if self._was_cut_to(scene, outline) and runs_across(labelled, scene.width, scene.height):
            labelled = shapely.box(0, 0, scene.width, scene.height)
        return from_shapely(shapely.transform(near, to_scene)), labelled

    def _was_cut_to(self, scene: Scene, outline: shapely.Polygon) -> bool:
        """Say whether a scene is a chip with districts of its own, as in merged SpaceNet files."""
        districts = shapely.get_parts(self.file.coverage)
        touching = districts[shapely.intersects(districts, outline)]
        is_chip = max(scene.width, scene.height) < CHIP_TILES * scene.tile.size_px
        margin = outline.length / OUTLINE_POINTS
        return is_chip and bool(shapely.within(touching, outline.buffer(margin)).all())

    def _check(self, scene: Scene) -> None:
        file = self.file
        if scene.crs:
            file.known_crs(self.crs)
        left, top, right, bottom = file.coverage.bounds
        in_pixels = file.maybe_pixels and max(right - left, bottom - top) >= MIN_PIXEL_EXTENT
        if not scene.crs and not in_pixels:
            raise UserError(
                f"{scene.name} has no CRS or georeferencing, so the map coordinates of {file.path} "
                "cannot be placed on it. Give it a world file, or give roads in its pixels."
            )


def _outline(scene: Scene, crs: CRS | None) -> shapely.Polygon:
    """Return a scene's outline in a road file's coordinates; empty if they cannot hold it."""
    if not (scene.crs and crs):
        return shapely.box(0, 0, *scene.source_size)
    box = shapely.box(0, 0, scene.width, scene.height)
    points = scene.to_map(shapely.get_coordinates(box.segmentize(box.length / OUTLINE_POINTS)), crs)
    return shapely.Polygon(points if np.isfinite(points).all() else None)


def _no_overlap(roads: _Located, scene: Scene) -> UserError:
    lines, outline = shapely.multilinestrings(roads.tree.geometries), _outline(scene, roads.crs)
    advice = "Check that both show the same place, and that each has the right CRS."
    if shapely.transform(lines, np.fliplr).intersects(outline):
        advice = f"The axes look swapped in {roads.file.path.name}: x or longitude comes first."
    unit = roads.crs if scene.crs else "pixels"
    if not on_earth(scene.raster.crs) and not scene.raster.transform.is_identity:
        advice += " The image file declares no CRS; name it with --crs."
    return UserError(
        f"none of the {len(roads.file.roads):,} roads in {roads.file.path} touches {scene.name}.\n"
        f"  roads: {extent(lines.bounds)}    image: {extent(outline.bounds)}    ({unit})\n"
        f"  {advice}"
    )
