"""Cutting labelled scenes, or the imagery of a service, into tiles.

A scene is read a block at a time, in worker processes. `survey` finds a block's roads and every
window where a tile could be cut. Once windows have been chosen, `cut` makes the tiles.

A service is queried as in the paper: where roads lie, and at some places between them. Its tiles
form a grid over the world's pixels at one zoom level, and are named `COLUMN_ROW`.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.features import geometry_mask
from shapely.ops import substring

from navgpt_lite.dataset.labels import LabelledImage
from navgpt_lite.dataset.sampling import (
    FRAME_SPACING,
    MIN_VALID_SHARE,
    Sampling,
    balance,
    candidate_windows,
    cut_windows,
    is_labelled,
    make_windows,
    usable_windows,
)
from navgpt_lite.dataset.storage import Row, Rows, make_row
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, Grid, apply, reproject
from navgpt_lite.imagery.masks import RoadMask
from navgpt_lite.imagery.pairing import listed
from navgpt_lite.imagery.scene import Box, Mask, Scene, on_valid_ground, open_scene
from navgpt_lite.imagery.service import MAX_LATITUDE, NoImagery, Service
from navgpt_lite.processes import run_jobs
from navgpt_lite.roads import geometry
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.topology import inherit
from navgpt_lite.roads.types import Lines, Pixels, Road, Roads, Sample, TileSpec, lines_of
from navgpt_lite.terminal import log, track
from navgpt_lite.vectors.layers import RoadFile
from navgpt_lite.vectors.placement import runs_across

BLOCK_PX = 2048
MASK_MARGIN_PX = 64  # traced beyond a block, so that its edges are right
MIN_IMAGERY_SHARE = 1 / 6  # of a tile, in an image that is mostly no-data
MIN_CROP_SHARE = 0.75  # of the area of interest that the fullest crop shows
MIN_REPORTED_SHARE = 0.005
SYMMETRIES = 8  # bit 0 of one mirrors x, bit 1 mirrors y, and bit 2 then swaps x and y
SLIVER_PX = 4
APART_PX = 1.9  # more than a pixel's diagonal, and less than half a sliver
DEFAULT_TILES, MAX_TILES = 10_000, 100_000  # from a service
MAX_TILES_ALONG = 2_000_000  # the roads' length in tiles: the choice is made among all of them
MAX_SCALE_RATIO = 1.5  # between the northernmost and southernmost tile
SPARE_CELLS = 20  # drawn for each tile wanted, in search of empty ones


@dataclass(frozen=True)
class SceneBlock:
    """The windows of a scene whose top-left corners lie in `origins`."""

    source: LabelledImage
    scene: Scene
    number: int  # of the scene
    name: str
    provenance: list[str]
    extent: Box  # what all the scene's blocks cover
    origins: Box

    @property
    def box(self) -> Box:
        """The pixels that its windows can show."""
        (left, top, right, bottom), size = self.origins, self.scene.tile.size_px
        return left, top, right + size - 1, bottom + size - 1

    def read(self) -> tuple[NDArray[np.uint8], Mask]:
        left, top, right, bottom = self.box
        return self.scene.read(left, top, right - left, bottom - top)


def scene_rows(
    sources: list[LabelledImage], tile: TileSpec, sampling: Sampling
) -> tuple[Rows, dict[str, float]]:
    """Return each tile with its split, and each split's share of the usable area."""
    blocks, area_px, stems = [], 0.0, Counter(source.path.stem for source in sources)
    for number, source in enumerate(sources):
        name = source.path.stem + (f"~{number}" if stems[source.path.stem] > 1 else "")
        with source.open(tile) as scene:
            blocks += make_blocks(source, scene, number, name)
        area_px += shapely.area(scene.footprint if source.coverage is None else source.coverage)
    crops = sampling.crops_for(area_px / tile.size_px**2)
    jobs = [(block, crops, (sampling.seed, i)) for i, block in enumerate(blocks)]
    with scene:  # files stay open from block to block, and close at the end
        roads, found = zip(*track(run_jobs(survey, jobs), "Reading labels", len(jobs)), strict=True)
    windows, has_aoi = np.concatenate(found), sources[0].has_aoi
    windows["block"] = np.repeat(range(len(blocks)), list(map(len, found)))
    names = listed(source.path for source in sources)
    usable = usable_windows(windows, names, tile, has_aoi, sampling.trains)
    _report_left_out(windows[windows["on_grid"]], usable, has_aoi)
    surveyed = list(zip(blocks, roads, strict=True))
    rows, shares = cut_windows(usable, replace(sampling, crops=crops), cut, surveyed)

    def closing_files() -> Rows:
        with scene:
            yield from rows

    return closing_files(), shares


def make_blocks(source: LabelledImage, scene: Scene, number: int, name: str) -> list[SceneBlock]:
    """Cover a scene, or its area of interest, with blocks. Each carries only its own roads."""
    size, limit = scene.tile.size_px, np.array([scene.width, scene.height])
    low, high = 0 * limit, limit
    if source.has_aoi and source.coverage:
        low, high = np.reshape(source.coverage.bounds, (2, 2)).round().astype(int)
        spare = (size - (high - low)).clip(min=0)  # a small area lies in the middle of its tile
        low = np.minimum(low - spare // 2, limit - size).clip(min=0)
        high = np.maximum(high, np.minimum(low + size, limit))
    left, top, right, bottom = extent = (*low.tolist(), *high.tolist())
    across, down = max(right - size, left) + 1, max(bottom - size, top) + 1
    step = size * max(1, BLOCK_PX // size)
    provenance = scene.crop(*extent).provenance
    tree, blocks = shapely.STRtree(geometry.to_shapely(lines_of(source.roads))), []
    for y in range(top, down, step):
        for x in range(left, across, step):
            origins = x, y, min(x + step, across), min(y + step, down)
            block = SceneBlock(source, scene, number, name, provenance, extent, origins)
            box = shapely.box(*block.box)
            if source.roads:
                near = [source.roads[i] for i in sorted(tree.query(box))]
                block = replace(block, source=replace(source, labels=near))
            if not source.has_aoi or box.intersects(source.coverage):
                blocks.append(block)
    return blocks


def survey(block: SceneBlock, crops: float, seed: tuple[int, int]) -> tuple[Lines, NDArray]:
    """Return a block's roads and its windows."""
    source, scene, size = block.source, block.scene, block.scene.tile.size_px
    left, top, _, _ = block.box
    roads, valid = _block_labels(block)
    valid &= block.read()[1]
    labelled = pixels_in(source.coverage, block.box)
    shown = labelled if source.has_aoi else np.ones_like(labelled)
    roads = on_valid_ground(roads, valid & shown, (left, top))

    rng = np.random.default_rng(seed)
    windows = candidate_windows(block.origins, block.extent, size, crops, rng)
    if crops:  # in rotation, so that one place is turned every way before any way twice
        windows["symmetry"] = (rng.integers(SYMMETRIES) + np.arange(len(windows))) % SYMMETRIES
    x, y, on_grid = windows["x"], windows["y"], windows["on_grid"]
    valid_share, shown_share, labelled_share = (
        _window_means(mask, x - left, y - top, size) for mask in (valid & shown, shown, labelled)
    )
    imagery = valid_share / shown_share.clip(min=1e-9)
    # Where no-data leaves only a strip, as at the edge of a survey, its fullest tiles have to do.
    fullest = imagery[on_grid].max() if min(scene.width, scene.height) >= size else 1
    windows["valid"] = imagery >= MIN_VALID_SHARE * max(fullest, MIN_IMAGERY_SHARE)
    windows["labelled"] = is_labelled(labelled_share, source.has_aoi)
    if source.has_aoi:
        windows["labelled"] &= on_grid | (labelled_share >= MIN_CROP_SHARE * labelled_share.max())
    else:
        windows["crossed"] = runs_across(source.coverage, scene.width, scene.height)
    windows["has_road"], windows["scene"] = _have_roads(roads, x, y, size), block.number
    corners = apply(scene.transform, windows["corners"]).reshape(-1, 2)
    if scene.crs:
        corners = reproject(corners, scene.crs, LONLAT)
    else:  # an image that is placed nowhere overlaps no other
        corners += FRAME_SPACING * (2 + block.number if scene.source.transform.is_identity else 1)
    windows["corners"] = corners.reshape(-1, 4, 2)
    return roads, windows


def cut(block: SceneBlock, roads: Lines, windows: NDArray) -> list[Row]:
    """Return the tile at each of a block's windows."""
    source, scene, size = block.source, block.scene, block.scene.tile.size_px
    (left, top, _, _), (pixels, _) = block.box, block.read()
    if source.has_aoi:
        pixels = pixels * pixels_in(source.coverage, block.box)[..., None]
    tree = shapely.STRtree(geometry.to_shapely(roads))
    originals = shapely.STRtree(geometry.to_shapely(lines_of(source.roads)))
    grid, rows = Grid(scene.transform, scene.crs), []
    for x, y, symmetry in windows[["x", "y", "symmetry"]].tolist():
        box = shapely.box(x, y, x + size, y + size)
        described = [source.roads[i] for i in originals.query(box, "intersects")]
        labels = tile_roads([roads[i] for i in tree.query(box)], x, y, symmetry, size, described)
        name = f"{block.name}_{x}_{y}" if max(scene.width, scene.height) > size else block.name
        image = pixels[y - top :, x - left :][:size, :size]
        rows.append(cut_tile(name, source.path.name, image, labels, grid, x, y, symmetry))
    return [row | {"provenance": block.provenance} for row in rows]


def _block_labels(block: SceneBlock) -> tuple[Lines, Mask]:
    """Return the roads around a block, and which of its pixels are not a mask's no-data."""
    (left, top, right, bottom), scene = block.box, block.scene
    labels, valid = block.source.labels, np.ones((bottom - top, right - left), bool)
    if not isinstance(labels, RoadMask):
        return lines_of(labels), valid
    x0, y0 = max(left - MASK_MARGIN_PX, 0), max(top - MASK_MARGIN_PX, 0)
    x1, y1 = min(right + MASK_MARGIN_PX, scene.width), min(bottom + MASK_MARGIN_PX, scene.height)
    mask, known = labels.read(scene, (x0, y0, x1, y1))
    known = known[top - y0 : bottom - y0, left - x0 : right - x0]
    valid[: known.shape[0], : known.shape[1]] = known
    return [np.add(road, (x0, y0)) for road in mask_to_roads(mask)], valid


def _have_roads(roads: Lines, x: NDArray, y: NDArray, size: int) -> Mask:
    """Return which windows keep a road. Only one that is near the border needs a close look."""
    tree, boxes = shapely.STRtree(geometry.to_shapely(roads)), shapely.box(x, y, x + size, y + size)
    found = np.zeros(len(boxes), bool)
    found[tree.query(shapely.buffer(boxes, -SLIVER_PX), "intersects")[0]] = True
    for i in np.setdiff1d(tree.query(boxes, "intersects")[0], np.flatnonzero(found)):
        near = [roads[j] for j in tree.query(boxes[i])]
        found[i] = bool(tile_roads(near, x[i], y[i], 0, size, []))
    return found


def _window_means(mask: Mask, x: NDArray, y: NDArray, size: int) -> NDArray[np.float64]:
    if mask.all():
        return np.ones(len(x))
    sums = np.pad(mask.cumsum(1, np.int32).cumsum(0, np.int32), ((1, 0), (1, 0)))
    return (sums[y + size, x + size] - sums[y, x + size] - sums[y + size, x] + sums[y, x]) / size**2


def _report_left_out(grid: NDArray, usable: NDArray, has_aoi: bool) -> None:
    grid = grid[grid["labelled"]] if has_aoi else grid
    total, valid = grid["area"].sum(), grid["area"][grid["valid"]].sum()
    if (share := 1 - valid / total) > MIN_REPORTED_SHARE:
        log.info(f"Left out {share:.0%} of the ground: no-data.")
    if (share := (valid - usable["area"].sum()) / total) > MIN_REPORTED_SHARE:
        log.warning(
            f"Left out {share:.0%} of the ground: it lies beyond the outermost roads, and may have "
            "roads that nobody drew. If it is labelled, say so with --aoi or --complete."
        )


def cut_tile(
    name: str, source: str, pixels: Pixels, roads: Roads, grid: Grid, x: int, y: int, symmetry: int
) -> Row:
    """Return the row of the tile at (x, y) of `grid`. Its `roads` are turned already."""
    name += f"_t{symmetry}" if symmetry else ""
    row = make_row(name, dihedral_pixels(pixels, symmetry), Sample(roads), source)
    to_map = grid.transform @ Affine.translation(x, y) @ ~dihedral(symmetry, len(pixels))
    return row | {"x": x, "y": y, "crs": grid.crs and str(grid.crs), "transform": to_map[:6]}


def pixels_in(area: shapely.Geometry | None, box: Box) -> Mask:
    """Return which pixels of `box` lie in `area`. With None, all do."""
    left, top, right, bottom = box
    shape = bottom - top, right - left
    parts = shapely.get_parts(shapely.get_parts(shapely.intersection(area, shapely.box(*box))))
    if not len(parts := parts[shapely.area(parts) > 0]):
        return np.full(shape, area is None)
    return geometry_mask(parts, shape, Affine.translation(left, top), invert=True)


def tile_roads(lines: Lines, x: int, y: int, symmetry: int, size_px: int, sources: Roads) -> Roads:
    """Return the roads of the tile at (x, y), as its caption holds them.

    They take their attributes from the `sources` that `lines` were cut from.
    """
    box = x, y, x + size_px, y + size_px
    inside = geometry.split_at_junctions(geometry.clip(lines, box))
    degree = geometry.degrees(inside)
    to_tile = dihedral(symmetry, size_px) @ Affine.translation(-x, -y)
    kept = [
        apply(to_tile, line)
        for line in inside
        if min(degree[end] for end in geometry.ends(line)) > 1 or geometry.length(line) >= SLIVER_PX
    ]
    kept = geometry.canonical(_hold_apart(kept, size_px), size_px)
    if not any(road.attributes for road in sources):
        return [Road(line) for line in kept]
    near = [
        road.along(apply(to_tile, part))
        for road in sources
        for part in geometry.clip([road.line], box)
    ]
    return [road.along(road.line.round()) for road in inherit(kept, near)]


def _hold_apart(lines: Lines, size_px: int) -> Lines:
    """Shorten a road that rounding would join to another, as at an overpass on the border."""
    taken: dict[geometry.Point, geometry.Point] = {}
    degree, result = geometry.degrees(lines), []
    for line in lines:
        gaps = []
        for end in geometry.ends(line):
            x, y = (min(round(at), size_px - 1) for at in end)
            is_cut = degree[end] == 1 and bool({x, y} & {0, size_px - 1})
            gaps.append(APART_PX if is_cut and taken.setdefault((x, y), end) != end else 0)
        if any(gaps):
            whole = shapely.LineString(line)
            line = shapely.get_coordinates(substring(whole, gaps[0], whole.length - gaps[1]))
        result.append(line)
    return result


def dihedral_pixels(pixels: Pixels, symmetry: int) -> Pixels:
    mirrored = pixels[:: -1 if symmetry & 2 else 1, :: -1 if symmetry & 1 else 1]
    return mirrored.swapaxes(0, 1) if symmetry & 4 else mirrored


def dihedral(symmetry: int, size: int) -> Affine:
    mirror_x, mirror_y = symmetry & 1, symmetry >> 1 & 1
    mirror = Affine(1 - 2 * mirror_x, 0, size * mirror_x, 0, 1 - 2 * mirror_y, size * mirror_y)
    return Affine.permutation() @ mirror if symmetry & 4 else mirror


def service_rows(
    source: LabelledImage, tile: TileSpec, sampling: Sampling, max_tiles: int
) -> tuple[TileSpec, Rows, dict[str, float]]:
    """Download what is needed, and return the tile's form and what `scene_rows` does."""
    points = np.concatenate(lines_of(source.roads))
    (west, south), (east, north) = points.min(axis=0) - 1e-5, points.max(axis=0) + 1e-5
    scales = np.cos(np.radians(points[:, 1]))
    if scales.max() > MAX_SCALE_RATIO * scales.min():
        raise UserError(
            f"the roads span latitudes {south:.1f} to {north:.1f}, where one zoom level has too "
            "many scales. Give a smaller region."
        )
    box = shapely.box(west, south, east, north)
    service = Service(str(source.image), box, tile.resolution_m or 1, wms_px=tile.size_px)
    return service.at_sharpest_zoom(partial(_rows_at_zoom, source, tile, sampling, max_tiles))


def _rows_at_zoom(
    source: LabelledImage, tile: TileSpec, sampling: Sampling, max_tiles: int, service: Service
) -> tuple[TileSpec, Rows, dict[str, float]]:
    roads, has_aoi, size = source.roads, source.has_aoi, tile.size_px
    tile = replace(tile, resolution_m=service.resolution_m)

    def to_pixels(points: NDArray) -> NDArray:
        points = points.clip((-np.inf, -MAX_LATITUDE), (np.inf, MAX_LATITUDE))
        return service.world.from_map(points, LONLAT)

    tree = shapely.STRtree(shapely.transform(geometry.to_shapely(lines_of(roads)), to_pixels))
    coverage = shapely.make_valid(shapely.transform(source.coverage, to_pixels))
    rng = np.random.default_rng(sampling.seed)
    windows = _service_windows(tree, coverage, has_aoi, size, max_tiles, rng)
    windows = usable_windows(windows, service.name, tile, has_aoi, needs_roads=False)
    pool = rng.permutation(len(windows))
    windows = windows[np.sort(pool[balance(windows["has_road"][pool], max_tiles, sampling)])]
    corners = windows[["x", "y"]].tolist()
    log.info(f"{len(corners):,} tiles at zoom {service.zoom}, {tile.resolution_m:.3g} m a pixel.")
    arrived = service.download([(x, y, x + size, y + size) for x, y in corners])
    if not any(arrived):
        raise NoImagery(
            f"{service.name} has no imagery where these roads lie, at zoom {service.zoom}. "
            "Check the URL, or try a coarser --resolution."
        )
    if missing := arrived.count(False):
        log.warning(f"Left out {missing:,} of {len(corners):,} tiles, which have no imagery.")
    jobs = []
    for x, y in corners:
        box = shapely.box(x, y, x + size, y + size)
        near = tree.query(box, "intersects")
        own = [roads[i].along(shapely.get_coordinates(tree.geometries[i])) for i in near]
        jobs.append((service, own, box & coverage if has_aoi else None))
    windows["block"] = np.arange(len(windows))
    return tile, *cut_windows(windows[arrived], replace(sampling, crops=0), _cut_service_tile, jobs)


def label_service(
    url: str, files: list[RoadFile], crs: CRS | None, aoi: shapely.Geometry | None, complete: bool
) -> LabelledImage:
    """Give a service the roads that touch `aoi`, if any, and its labelled area, in degrees."""
    roads, districts = [], []
    for file in (file for file in files if file.roads):
        own = file.in_lonlat(crs)
        if not all((abs(road.line[:, 1]) <= MAX_LATITUDE).all() for road in own):
            raise UserError(
                f"{file.path} has latitudes beyond {MAX_LATITUDE}, where services have no tiles. "
                "Check its CRS, and that its axes are not swapped."
            )
        roads += own
        to_lonlat = partial(reproject, source=file.known_crs(crs), target=LONLAT)
        districts.append(shapely.make_valid(shapely.transform(file.coverage, to_lonlat)))
    if aoi:
        roads = list(compress(roads, shapely.intersects(aoi, geometry.to_shapely(lines_of(roads)))))
    if not roads:
        where = " within --aoi" if aoi else ""
        raise UserError(f"the road files hold no roads{where}, so there is nowhere to query.")
    coverage = aoi or (None if complete else shapely.union_all(districts))
    return LabelledImage(url, roads, coverage, has_aoi=bool(aoi))


def _service_windows(
    tree: shapely.STRtree,
    coverage: shapely.Geometry | None,
    has_aoi: bool,
    size: int,
    max_tiles: int,
    rng: np.random.Generator,
) -> NDArray:
    """Return the windows of the world's grid that the roads cross, and some between them."""
    lines = shapely.intersection(tree.geometries, coverage) if has_aoi else tree.geometries
    if (length := shapely.length(lines).sum() / size) > MAX_TILES_ALONG:
        raise UserError(
            f"the roads are {length:,.0f} tiles long, and the limit is {MAX_TILES_ALONG:,}. "
            "Give a smaller region, or a coarser --resolution."
        )
    along = shapely.get_coordinates(shapely.segmentize(lines, size / 4)) // size
    along = np.unique(along.astype(np.int64), axis=0)
    low, extent = along.min(axis=0), np.ptp(along, axis=0) + 1
    drawn = rng.choice(extent.prod(), min(extent.prod(), SPARE_CELLS * max_tiles), replace=False)
    anywhere = low + np.column_stack(np.unravel_index(drawn, extent))
    corners = size * np.unique(np.concatenate([along, anywhere]), axis=0)
    windows, boxes = make_windows(corners, size), shapely.box(*corners.T, *(corners + size).T)
    covered = shapely.area(boxes if coverage is None else shapely.intersection(boxes, coverage))
    windows["labelled"], windows["crossed"] = is_labelled(covered / size**2, has_aoi), not has_aoi
    windows["has_road"][tree.query(boxes, "intersects")[0]] = windows["valid"] = True
    return windows


def _cut_service_tile(
    service: Service, roads: Roads, aoi: shapely.Geometry | None, window: NDArray
) -> list[Row | None]:
    x, y, size = window[["x", "y", "size"]].item()
    with open_scene(service.picture((x, y, x + size, y + size)), TileSpec(size)) as scene:
        pixels, valid = scene.read(0, 0, size, size)
    shown = pixels_in(aoi, (x, y, x + size, y + size))
    if (valid & shown).sum() < MIN_VALID_SHARE * shown.sum():
        return [None]
    lines = on_valid_ground(lines_of(roads), valid & shown, (x, y))
    name, labels = f"{x // size}_{y // size}", tile_roads(lines, x, y, 0, size, roads)
    row = cut_tile(name, "service", pixels * shown[..., None], labels, service.world, x, y, 0)
    return [row | {"provenance": [",".join(map(str, service.aoi.bounds))]}]
