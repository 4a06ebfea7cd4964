"""Giving each image its labels: a mask, or roads in the scene's pixels."""

from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.geo.pairing import SPACENET_CHIP, listed, pair_by_name, pairing_key
from navgpt_lite.geo.projection import LONLAT, apply, on_earth, reproject_box
from navgpt_lite.geo.raster import open_raster
from navgpt_lite.geo.scene import Scene, open_scene
from navgpt_lite.road_files.coverage import runs_across
from navgpt_lite.road_files.road_file import RoadFile, read_pixel_csv
from navgpt_lite.roads.geometry import Box, from_shapely, to_shapely
from navgpt_lite.roads.road import Lines
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.terminal import log
from navgpt_lite.tiling.blocks import Source

SPACENET_MUL_SIZE, SPACENET_MUL_STEP = (325, 325), 4  # its CSV counts the sharper bands' pixels
SURROUNDINGS_DEGREES = 0.1  # roads this far around the imagery show that it is labelled
OUTLINE_POINTS = 64  # a straight edge is a curve in another CRS
CHIP_TILES = 2  # along a side; in a smaller image, a hull seldom holds a whole tile
MIN_PIXEL_EXTENT = 4  # roads that span less are in degrees, not pixels
DECIMALS = 4  # of a pixel: far above the noise of reprojection, so shared vertices stay shared


def mask_sources(images: list[Path], masks: list[Path], crs: CRS | None) -> list[Source]:
    """Pair images with masks by name, or else by lying on the same ground."""
    pairs = {images[0]: masks[0]} if len(images) == len(masks) == 1 else pair_by_name(images, masks)
    if unnamed := [image for image in images if image not in pairs]:
        spare = {_place(mask): mask for mask in sorted(set(masks) - set(pairs.values()))}
        pairs |= {image: spare[at] for image in unnamed if (at := _place(image)) and at in spare}
    for image, mask in pairs.items():
        with open_raster(image) as picture, open_raster(mask) as labels:
            if picture.shape != labels.shape:
                raise UserError(
                    f"the mask {mask} is {labels.width} x {labels.height} px, but its image "
                    f"{image} is {picture.width} x {picture.height}. Export both on one grid."
                )
            shift = ~picture.transform @ labels.transform
            if picture.crs and labels.crs and not shift.almost_equals(shift.identity(), 0.5):
                raise UserError(
                    f"the mask {mask} covers {_extent(labels.bounds)}, but its image {image} "
                    f"covers {_extent(picture.bounds)}. Export both on one grid."
                )
    sources = [Source(image, pairs[image], crs=crs) for image in images if image in pairs]
    return _all_paired(sources, images, masks)


def csv_sources(
    images: list[Path], tables: list[Path], tile: TileSpec, crs: CRS | None
) -> list[Source]:
    named: dict[str, Lines] = {}
    for table in tables:
        for name, rows in read_pixel_csv(table).items():
            named.setdefault(pairing_key(name), []).extend(rows)
    if spare := sorted(set(named) - {pairing_key(image.stem) for image in images}):
        log.warning(f"The CSV also has rows for images that were not given: {listed(spare)}")
    sources = []
    for image in images:
        if (roads := named.get(pairing_key(image.stem))) is not None:
            with open_scene(image, tile, crs) as scene:
                roads = _in_own_pixels(roads, scene)
                sources.append(
                    Source(image, [apply(~scene.scale, road) for road in roads], crs=crs)
                )
    return _all_paired(sources, images, tables)


def _in_own_pixels(roads: Lines, scene: Scene) -> Lines:
    if scene.source_size == SPACENET_MUL_SIZE and SPACENET_CHIP.search(Path(scene.name).stem):
        roads = [road / SPACENET_MUL_STEP for road in roads]
    if any((road > np.add(scene.source_size, 1)).any() for road in roads):
        raise UserError(
            f"the CSV's roads run beyond the {scene.source_size} pixels of {scene.name}, so they "
            "were drawn on an image of another size. Give that image, or roads as GeoJSON."
        )
    return roads


def surroundings(images: list[Path]) -> Box | None:
    """Return a generous box of longitude and latitude around images that all declare a CRS."""
    places = [_place(image) for image in images]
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
            roads = [road for roads, _ in found for road in roads]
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
    return _all_paired(sources, images, paths)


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
        f"  roads: {_extent(lines.bounds)}    image: {_extent(outline.bounds)}    ({unit})\n"
        f"  {advice}"
    )


def _extent(bounds: tuple[float, ...]) -> str:
    left, bottom, right, top = bounds
    if np.isnan(left):
        return "beyond the reach of this CRS"
    return f"x {left:.9g} to {right:.9g}, y {bottom:.9g} to {top:.9g}"


def _place(path: Path) -> tuple[float, ...] | None:
    with open_raster(path) as raster:
        box = on_earth(raster.crs) and reproject_box(raster.bounds, raster.crs, LONLAT)
    return tuple(np.round(box, 6)) if box else None


def _all_paired(sources: list[Source], images: list[Path], labels: list[Path]) -> list[Source]:
    """Report the images without labels, which are left out and never taught as empty."""
    paired = {source.image for source in sources}
    unpaired = [image for image in images if image not in paired]
    if not sources:
        raise UserError(
            f"no image pairs with any labels, by name or by location.\n  images: {listed(images)}"
            f"\n  labels: {listed(labels) or 'none'}\n"
            "  Name them alike, as 12_sat.jpg and 12_mask.png."
        )
    if unpaired:
        log.warning(f"Left out {len(unpaired):,} unpaired, with no labels: {listed(unpaired)}")
    return sources
