"""Cutting labelled imagery into tiles: scenes, a service, or images that are captioned already.

A scene is read a block at a time, in worker processes. `survey` finds a block's roads and every
window where a tile could be cut. Once windows have been chosen, `cut` makes the tiles.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from more_itertools import chunked, side_effect
from numpy.typing import NDArray
from PIL import Image
from rasterio.crs import CRS
from rasterio.features import geometry_mask

from navgpt_lite.dataset.sampling import (
    FRAME_SPACING,
    Sampling,
    Tiling,
    balance,
    covered_tiles,
    cut_windows,
    make_windows,
    usable_windows,
)
from navgpt_lite.dataset.storage import Row, make_row
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, Grid, apply, reproject
from navgpt_lite.imagery.masks import RoadMask
from navgpt_lite.imagery.pairing import image_name, listed
from navgpt_lite.imagery.raster import close_files
from navgpt_lite.imagery.scene import Box, Mask, Scene, on_valid_ground, open_scene
from navgpt_lite.imagery.service import MAX_LATITUDE, NoImagery, Service
from navgpt_lite.processes import run_jobs
from navgpt_lite.roads import geometry
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.topology import inherit
from navgpt_lite.roads.types import Lines, Pixels, Road, Roads, Sample, TileSpec, lines_of
from navgpt_lite.terminal import log, track
from navgpt_lite.vectors.placement import runs_across

BLOCK_PX = 2048
MASK_MARGIN_PX = 64  # traced beyond a block, so that its edges are right
THIN_STRIP = 1 / 32  # of a tile: less than this beyond the grid is not worth another row
CROPS_RANGE, ENOUGH_TILES = (3, 32), 1200  # by default, the fewest crops that give enough tiles
SPARE_CROPS = 4  # crops surveyed for each one wanted, to choose the empty share from
MIN_VALID_SHARE, MIN_LABELLED_SHARE, MIN_AOI_SHARE = 0.9, 0.95, 0.01  # of a tile
MIN_IMAGERY_SHARE = 1 / 6  # of a tile, in an image that is mostly no-data
MIN_CROP_SHARE = 0.75  # of the area of interest that the fullest crop shows
SYMMETRIES = 8  # bit 0 of one mirrors x, bit 1 mirrors y, and bit 2 then swaps x and y
SLIVER_PX = 4
MAX_TILES_ALONG = 2_000_000  # of a service, along the roads: the choice is made among all of them
MAX_SCALE_RATIO = 1.5  # between its northernmost and southernmost tile
SPARE_CELLS = 20  # drawn for each of its tiles that is wanted, in search of empty ones


@dataclass(frozen=True)
class LabelledImage:
    image: Path | str  # a file, a z/x/y folder or a URL
    roads: Roads = field(default_factory=list)  # in scene pixels, or for a service in degrees
    coverage: shapely.Geometry | None = None  # the labelled area, likewise; None: all of it
    has_aoi: bool = False  # the user gave `coverage`, so a tile may reach beyond it and show black
    crs: CRS | None = None  # for a file that declares none
    pixel_m: float | None = None  # likewise
    mask: RoadMask | None = None  # in place of `roads`
    unlocated: bool = False  # its caption says only that there is a road

    @property
    def path(self) -> Path:
        """A path to pair the image by, and to show. Of a URL it is the file's name alone."""
        return self.image if isinstance(self.image, Path) else Path(image_name(self.image))

    def open(self, tile: TileSpec) -> Scene:
        return open_scene(self.image, tile, self.crs, self.pixel_m, bands=tile.bands)


Sources = list[LabelledImage]


def infer_tile_spec(sources: Sources, tile: TileSpec, has_scale: bool) -> TileSpec:
    """Complete `tile` with what only the images can tell: their value range, and any scale."""
    facts = []
    for source in sources:
        with source.open(tile) as scene:
            facts.append((scene.own_range, scene.source_m, scene.crs))
    ranges, scales, systems = zip(*facts, strict=True)
    if sources[0].pixel_m and all(systems):
        raise UserError("--image-resolution has no effect on georeferenced images. Leave it out.")
    if tile.resolution_m and any(scales) and not all(scales):
        plain = listed(one.path for one, scale in zip(sources, scales, strict=True) if not scale)
        log.warning(f"Took {plain} to be at {tile.resolution_m:g} m. See --image-resolution.")
    if any(ranges):
        low, high = np.quantile(list(filter(None, ranges)), 0.5, axis=0, method="lower").tolist()
        tile = replace(tile, value_range=(low, high))
    return tile if has_scale or any(scales) else replace(tile, resolution_m=None)


@dataclass(frozen=True)
class SceneBlock:
    """A part of a scene's grid."""

    source: LabelledImage  # with only the roads near
    scene: Scene
    number: int  # of the scene
    name: str
    provenance: list[str]
    origins: NDArray  # the top-left corners of its tiles
    box: Box  # they, and the crops that start in them

    def read(self) -> tuple[Pixels, Mask]:
        left, top, right, bottom = self.box
        return self.scene.read(left, top, right - left, bottom - top)


def cut_scenes(sources: Sources, tile: TileSpec, sampling: Sampling) -> Tiling:
    """Cut a grid of tiles from each scene and, for training, turned crops too."""
    blocks, area_px, stems = [], 0.0, Counter(source.path.stem for source in sources)
    for number, source in enumerate(sources):
        name = source.path.stem + (f"~{number}" if stems[source.path.stem] > 1 else "")
        with source.open(tile) as scene:
            blocks += _blocks(source, scene, number, name)
        area_px += shapely.area(scene.footprint if source.coverage is None else source.coverage)
    crops = sampling.crops if sampling.trains else 0
    if crops is None:
        crops = np.clip(ENOUGH_TILES / max(area_px / tile.size_px**2, 1), *CROPS_RANGE)
    jobs = [(block, crops, (sampling.seed, n)) for n, block in enumerate(blocks)]
    with scene:  # files stay open from block to block, and close at the end
        roads, found = zip(*track(run_jobs(survey, jobs), "Reading labels", len(jobs)), strict=True)
    windows, has_aoi = np.concatenate(found), sources[0].has_aoi
    windows["block"] = np.repeat(range(len(blocks)), list(map(len, found)))
    usable = usable_windows(windows, listed(one.path for one in sources), has_aoi, sampling.trains)
    _report_left_out(windows[windows["on_grid"] & (windows["labelled"] | (not has_aoi))], usable)
    cutters = [partial(cut, block, own) for block, own in zip(blocks, roads, strict=True)]
    tiling = cut_windows(usable, tile, replace(sampling, crops=crops), cutters)
    return tiling._replace(rows=side_effect(lambda row: None, tiling.rows, after=close_files))


def _blocks(source: LabelledImage, scene: Scene, number: int, name: str) -> list[SceneBlock]:
    """Cover a scene, or its area of interest, with a grid, and divide that into blocks."""
    size, limit = scene.tile.size_px, np.array([scene.width, scene.height])
    low, high = 0 * limit, limit
    if source.has_aoi and source.coverage:
        low, high = np.reshape(source.coverage.bounds, (2, 2)).round().astype(int)
        spare = (size - (high - low)).clip(min=0)  # a small area lies in the middle of its tile
        low = np.minimum(low - spare // 2, limit - size).clip(min=0)
    axes, lasts = [], np.maximum(high - size, low).tolist()
    for first, last in zip(low.tolist(), lasts, strict=True):
        starts = list(range(first, last + 1, size))
        if last - starts[-1] > THIN_STRIP * size:
            starts.append(last)  # it overlaps the one before, to reach the far edge
        axes.append(chunked(starts, max(1, BLOCK_PX // size)))
    provenance, blocks = scene.crop(*low.tolist(), *high.tolist()).provenance, []
    tree = shapely.STRtree(geometry.to_shapely(lines_of(source.roads)))
    for ys, xs in product(*axes[::-1]):  # from the top, as PNG and JPEG are decoded
        right, bottom = min(xs[-1] + size - 1, lasts[0]), min(ys[-1] + size - 1, lasts[1])
        box, origins = (xs[0], ys[0], right + size, bottom + size), np.array([*product(xs, ys)])
        if (outline := shapely.box(*box)).intersects(source.coverage) or not source.has_aoi:
            own = replace(source, roads=[source.roads[i] for i in sorted(tree.query(outline))])
            blocks.append(SceneBlock(own, scene, number, name, provenance, origins, box))
    return blocks


def survey(block: SceneBlock, crops: float, seed: tuple[int, int]) -> tuple[Lines, NDArray]:
    """Return a block's roads, and its windows: the grid's, and random crops."""
    source, scene, box, size = block.source, block.scene, block.box, block.scene.tile.size_px
    labelled = pixels_in(source.coverage, box)
    shown = labelled if source.has_aoi else np.ones_like(labelled)
    valid = block.read()[1] & shown
    roads = _trace(source.mask, scene, box, valid) if source.mask else lines_of(source.roads)
    roads = on_valid_ground(roads, valid, box[:2])

    rng, grid = np.random.default_rng(seed), make_windows(block.origins, size)
    count = round(SPARE_CROPS * crops * covered_tiles(grid))
    anywhere = rng.integers(box[:2], np.subtract(box[2:], size - 1), (count, 2))
    windows = make_windows(origins := np.vstack([block.origins, anywhere]), size)
    windows["scene"], windows["on_grid"][len(grid) :] = block.number, False
    if crops:  # in rotation, so that one place is turned every way before any way twice
        windows["symmetry"] = (rng.integers(SYMMETRIES) + np.arange(len(windows))) % SYMMETRIES

    def count_in(mask: Mask) -> NDArray:
        starts = origins - box[:2]
        return np.array([np.count_nonzero(mask[y : y + size, x : x + size]) for x, y in starts])

    imagery, share = count_in(valid) / count_in(shown).clip(1), count_in(labelled) / size**2
    # Where no-data leaves only a strip, as at the edge of a survey, its fullest tiles have to do.
    fullest = imagery[: len(grid)].max() if min(scene.width, scene.height) >= size else 1
    windows["valid"] = imagery >= MIN_VALID_SHARE * max(fullest, MIN_IMAGERY_SHARE)
    windows["labelled"] = share >= (MIN_AOI_SHARE if source.has_aoi else MIN_LABELLED_SHARE)
    if source.has_aoi:
        windows["labelled"] &= windows["on_grid"] | (share >= MIN_CROP_SHARE * share.max())
    else:
        windows["crossed"] = runs_across(source.coverage, scene.width, scene.height)
    road_px = count_in(pixels_in(shapely.MultiLineString(roads), box))
    windows["has_road"] = road_px >= 3 * SLIVER_PX
    for n in np.flatnonzero((road_px > 0) & ~windows["has_road"]):  # these may be only slivers
        x, y = origins[n]
        windows["has_road"][n] = bool(tile_roads(roads, x, y, 0, size, []))
    corners = apply(scene.transform, windows["corners"]).reshape(-1, 2)
    if scene.crs:
        corners = reproject(corners, scene.crs, LONLAT)
    else:  # an image that is placed nowhere overlaps no other
        corners += FRAME_SPACING * (2 + block.number if scene.source.transform.is_identity else 1)
    windows["corners"] = corners.reshape(-1, 4, 2)
    return roads, windows


def _trace(mask: RoadMask, scene: Scene, box: Box, valid: Mask) -> Lines:
    """Return a mask's roads around `box`, and clear `valid` wherever the mask has no-data."""
    left, top, right, bottom = box
    x0, y0 = max(left - MASK_MARGIN_PX, 0), max(top - MASK_MARGIN_PX, 0)
    x1, y1 = min(right + MASK_MARGIN_PX, scene.width), min(bottom + MASK_MARGIN_PX, scene.height)
    road, known = mask.read(scene, (x0, y0, x1, y1))
    known = known[top - y0 : bottom - y0, left - x0 : right - x0]
    valid[: known.shape[0], : known.shape[1]] &= known
    return [np.add(line, (x0, y0)) for line in mask_to_roads(road)]


def _report_left_out(grid: NDArray, usable: NDArray) -> None:
    total, valid, used = map(covered_tiles, (grid, grid[grid["valid"]], usable[usable["on_grid"]]))
    if share := round(1 - valid / total, 2):
        log.info(f"Left out {share:.0%} of the ground: no-data.")
    if share := round((valid - used) / total, 2):
        log.warning(
            f"Left out {share:.0%} of the ground: it lies beyond the outermost roads, and may have "
            "roads that nobody drew. If it is labelled, say so with --aoi or --complete."
        )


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
        rows.append(_placed_row(name, source.path.name, image, labels, grid, x, y, symmetry))
    return [row | {"provenance": block.provenance} for row in rows]


def _placed_row(
    name: str, source: str, pixels: Pixels, roads: Roads, grid: Grid, x: int, y: int, symmetry: int
) -> Row:
    """Return the row of the tile at (x, y) of `grid`. Its `roads` are turned already."""
    name += f"_t{symmetry}" if symmetry else ""
    row = make_row(name, dihedral_pixels(pixels, symmetry), Sample(roads), source)
    to_map = grid.transform @ Affine.translation(x, y) @ ~dihedral(symmetry, len(pixels))
    return row | {"x": x, "y": y, "crs": grid.crs and str(grid.crs), "transform": to_map[:6]}


def pixels_in(shape: shapely.Geometry | None, box: Box) -> Mask:
    """Return which pixels of `box` lie in an area, or on lines. With None, all do."""
    left, top, right, bottom = box
    if not shape:
        return np.full((bottom - top, right - left), shape is None)
    return ~geometry_mask([shape], (bottom - top, right - left), Affine.translation(left, top))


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
    kept = geometry.canonical(kept, size_px)
    if not any(road.attributes for road in sources):
        return [Road(line) for line in kept]
    parts = [(road, part) for road in sources for part in geometry.clip([road.line], box)]
    near = [road.along(apply(to_tile, part)) for road, part in parts]
    return [road.along(road.line.round()) for road in inherit(kept, near)]


def dihedral_pixels(pixels: Pixels, symmetry: int) -> Pixels:
    mirrored = pixels[:: -1 if symmetry & 2 else 1, :: -1 if symmetry & 1 else 1]
    return mirrored.swapaxes(0, 1) if symmetry & 4 else mirrored


def dihedral(symmetry: int, size: int) -> Affine:
    mirror_x, mirror_y = symmetry & 1, symmetry >> 1 & 1
    mirror = Affine(1 - 2 * mirror_x, 0, size * mirror_x, 0, 1 - 2 * mirror_y, size * mirror_y)
    return Affine.permutation() @ mirror if symmetry & 4 else mirror


def cut_service(source: LabelledImage, tile: TileSpec, sampling: Sampling, count: int) -> Tiling:
    """Query a service as the paper does: where roads lie, and at some places between them.

    Its tiles form a grid over the world's pixels at one zoom level, and are named `COLUMN_ROW`.
    """
    points = np.concatenate(lines_of(source.roads))
    (west, south), (east, north) = points.min(axis=0) - 1e-5, points.max(axis=0) + 1e-5
    scales = np.cos(np.radians(points[:, 1]))
    if max(-south, north) > MAX_LATITUDE or scales.max() > MAX_SCALE_RATIO * scales.min():
        raise UserError(
            f"the roads span latitudes {south:.1f} to {north:.1f}, which no zoom level shows at "
            "one scale. Check that longitude comes first, or give a smaller region."
        )
    box = shapely.box(west, south, east, north)
    service = Service(str(source.image), box, tile.resolution_m or 1, wms_px=tile.size_px)
    return service.at_sharpest_zoom(partial(_cut_zoom, source, tile, sampling, count))


def _cut_zoom(
    source: LabelledImage, tile: TileSpec, sampling: Sampling, count: int, service: Service
) -> Tiling:
    def to_pixels(points: NDArray) -> NDArray:
        points = points.clip((-np.inf, -MAX_LATITUDE), (np.inf, MAX_LATITUDE))
        return service.world.from_map(points, LONLAT)

    tile, size = replace(tile, resolution_m=service.resolution_m), tile.size_px
    lines = geometry.transformed(lines_of(source.roads), to_pixels)
    tree, rng = shapely.STRtree(geometry.to_shapely(lines)), np.random.default_rng(sampling.seed)
    coverage = shapely.make_valid(shapely.transform(source.coverage, to_pixels))
    aoi = coverage if source.has_aoi else None

    inside = shapely.intersection(tree.geometries, aoi) if aoi else tree.geometries
    origins = size * _cells(inside, size, count, rng)
    windows, boxes = make_windows(origins, size), shapely.box(*origins.T, *(origins + size).T)
    covered = shapely.area(boxes if coverage is None else shapely.intersection(boxes, coverage))
    windows["labelled"] = covered / size**2 >= (MIN_AOI_SHARE if aoi else MIN_LABELLED_SHARE)
    windows["valid"], windows["crossed"] = True, not aoi
    windows["has_road"][tree.query(boxes, "intersects")[0]] = True
    windows = rng.permutation(usable_windows(windows, service.name, bool(aoi), needs_roads=False))
    windows = np.sort(windows[balance(windows["has_road"], count, sampling)], order="block")

    log.info(f"{len(windows):,} tiles at zoom {service.zoom}, {tile.resolution_m:.3g} m a pixel.")
    boxes = boxes[windows["block"]]
    arrived = service.download(shapely.bounds(boxes).astype(np.int64).tolist())
    if not any(arrived):
        raise NoImagery(f"{service.name} has no whole tile here. Try a coarser --resolution.")
    if missing := arrived.count(False):
        log.warning(f"Left out {missing:,} of {len(windows):,} tiles, which have no imagery.")
    cutters = []
    for box in boxes:
        roads = [source.roads[i].along(lines[i]) for i in tree.query(box, "intersects")]
        cutters.append(partial(_cut_service_tile, service, roads, aoi and aoi & box))
    windows["block"] = range(len(windows))
    return cut_windows(windows[arrived], tile, replace(sampling, crops=0), cutters)


def _cells(lines: NDArray, size: int, count: int, rng: np.random.Generator) -> NDArray:
    """Return the column and row of each tile that `lines` cross, and of some between them."""
    if (length := shapely.length(lines).sum() / size) > MAX_TILES_ALONG:
        raise UserError(
            f"the roads are {length:,.0f} tiles long, and the limit is {MAX_TILES_ALONG:,}. "
            "Give a smaller region, or a coarser --resolution."
        )
    along = (shapely.get_coordinates(shapely.segmentize(lines, size / 4)) // size).astype(np.int64)
    between = rng.integers(along.min(axis=0), along.max(axis=0) + 1, (SPARE_CELLS * count, 2))
    return np.unique(np.vstack([along, between]), axis=0)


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
    row = _placed_row(name, "service", pixels * shown[..., None], labels, service.world, x, y, 0)
    return [row | {"provenance": [",".join(map(str, service.aoi.bounds))]}]


def cut_captioned(captions: dict[str, LabelledImage], tile: TileSpec, sampling: Sampling) -> Tiling:
    """Make one tile of each image, by its id. Its roads keep their order and vertices."""
    sources, plain = list(captions.values()), replace(tile, resolution_m=None)
    tile = replace(tile, value_range=infer_tile_spec(sources, plain, has_scale=False).value_range)
    windows = make_windows(np.outer(range(len(captions)), (tile.size_px, 0)), tile.size_px)
    windows["scene"] = range(len(captions))
    windows["has_road"] = [bool(one.roads) or one.unlocated for one in sources]
    cutters = [partial(_cut_captioned, name, one, tile) for name, one in captions.items()]
    return cut_windows(windows, tile, replace(sampling, crops=0, max_empty_share=1), cutters)


def _cut_captioned(name: str, source: LabelledImage, tile: TileSpec, _: NDArray) -> list[Row]:
    with source.open(replace(tile, resolution_m=None)) as scene:
        pixels, (width, height) = scene.read(0, 0, scene.width, scene.height)[0], scene.source_size
    farthest = max((road.line.max() for road in source.roads), default=0)
    if width != height or farthest > width:
        raise UserError(
            f"{source.path} is {width} x {height} px, and the caption of image_id {name!r} reaches "
            f"{farthest:.0f}. Give a square image, of the size that it was captioned at."
        )
    pixels = np.asarray(Image.fromarray(pixels).resize((tile.size_px, tile.size_px)))
    scale, last = tile.size_px / width, tile.size_px - 1
    roads = [Road((road.line * scale).round().clip(0, last)) for road in source.roads]
    return [make_row(name, pixels, Sample(roads, source.unlocated), source.path.name)]
