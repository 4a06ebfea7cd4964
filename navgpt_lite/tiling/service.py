"""The paper's way to collect tiles: query an imagery service where roads lie, and where none do.

Tiles form a grid over the world's pixels at one zoom level, and are named `COLUMN_ROW`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.crs import CRS

from navgpt_lite.dataset.writer import Row, make_row
from navgpt_lite.errors import UserError
from navgpt_lite.geo.nodata import on_valid_ground
from navgpt_lite.geo.projection import LONLAT, apply, reproject
from navgpt_lite.geo.scene import open_scene
from navgpt_lite.geo.tile_server import WORLD_M, XYZ_PX, Piece, TileServer, assemble
from navgpt_lite.road_files.road_file import RoadFile
from navgpt_lite.roads.geometry import from_shapely, to_shapely
from navgpt_lite.roads.road import Lines
from navgpt_lite.roads.sample import Sample
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.terminal import log, track
from navgpt_lite.tiling.sampling import MIN_LABELLED_TILES, Sampling, assign_splits, balance
from navgpt_lite.tiling.tile_labels import MIN_VALID_SHARE, is_labelled, tile_roads
from navgpt_lite.tiling.windows import make_windows
from navgpt_lite.tiling.workers import run_jobs

WEB_MERCATOR = CRS.from_epsg(3857)
MAX_LATITUDE = 85
MAX_ZOOM = 24
DEFAULT_TILES, MAX_TILES = 10_000, 100_000
MAX_REQUESTS = 1_000_000
MAX_TILES_ALONG = 2_000_000  # the roads' length in tiles: the choice is made among all of them
MAX_SCALE_RATIO = 1.5  # between the northernmost and southernmost tile
SPARE_CELLS = 20  # drawn for each tile wanted, in search of empty ones


def service_rows(
    server: TileServer,
    files: list[RoadFile],
    crs: CRS | None,
    tile: TileSpec,
    sampling: Sampling,
    max_tiles: int,
    complete: bool,
) -> tuple[TileSpec, Iterator[tuple[str, Row]]]:
    """Download what is needed, and return the tile's form and each tile with its split."""
    located = [_in_lonlat(file, crs) for file in files if file.roads]
    if not located:
        raise UserError("the road files hold no roads, so there is nowhere to query.")
    lines = np.concatenate([lines for lines, _ in located])
    zoom, resolution_m = _choose_zoom(lines, tile)
    pixel = WORLD_M / (XYZ_PX << zoom)
    to_map = Affine(pixel, 0, -WORLD_M / 2, 0, -pixel, WORLD_M / 2)

    def to_pixels(points: NDArray) -> NDArray:
        return apply(~to_map, reproject(points, LONLAT, WEB_MERCATOR))

    tree, size = shapely.STRtree(shapely.transform(lines, to_pixels)), tile.size_px
    areas = shapely.transform([area for _, area in located], to_pixels)
    coverage = None if complete else shapely.union_all(areas)
    corners = _choose_corners(tree, coverage, size, sampling, max_tiles).tolist()
    log.info(f"{len(corners):,} tiles at zoom {zoom}, {resolution_m:.3g} m a pixel.")
    requests = len(corners) * len(server.pieces(zoom, XYZ_PX - 1, XYZ_PX - 1, size))
    if requests > MAX_REQUESTS:
        raise UserError(
            f"{len(corners):,} tiles of {size} px take up to {requests:,} requests, and the limit "
            f"is {MAX_REQUESTS:,}. Lower --max-tiles or --tile-size."
        )
    pieces = [server.pieces(zoom, x, y, size) for x, y in corners]
    server.fetch([piece for group in pieces for piece in group])

    jobs = []
    for (x, y), group in zip(corners, pieces, strict=True):
        if all(piece.file.exists() for piece in group):
            near = tree.query(shapely.box(x, y, x + size, y + size), "intersects")
            jobs.append((group, from_shapely(tree.geometries[near]), x, y, size, to_map))
    windows = make_windows(np.array([job[2:4] for job in jobs]).reshape(-1, 2), size)
    windows["has_road"] = [bool(job[1]) for job in jobs]
    splits = assign_splits(windows, size, sampling)
    rows = zip(splits, track(run_jobs(_make_tile, jobs), "Cutting tiles", len(jobs)), strict=True)
    tile = replace(tile, resolution_m=resolution_m, bands=None)
    return tile, ((split, row) for split, row in rows if split and row)


def _in_lonlat(file: RoadFile, assumed: CRS | None) -> tuple[NDArray, shapely.Geometry]:
    crs = file.known_crs(assumed)
    shapes = np.append(to_shapely(file.roads), file.coverage)
    shapes = shapely.transform(shapes, lambda points: reproject(points, crs, LONLAT))
    if not (abs(shapely.get_coordinates(shapes)[:, 1]) <= MAX_LATITUDE).all():
        raise UserError(
            f"{file.path} has latitudes beyond {MAX_LATITUDE}, where services have no tiles. "
            "Check its CRS, and that its axes are not swapped."
        )
    return shapes[:-1], shapes[-1]


def _choose_zoom(lines: NDArray, tile: TileSpec) -> tuple[int, float]:
    """Return the zoom level nearest to the wanted resolution, and its true resolution."""
    latitudes = shapely.get_coordinates(lines)[:, 1]
    scales = np.cos(np.radians(latitudes))
    if scales.max() > MAX_SCALE_RATIO * scales.min():
        raise UserError(
            f"the roads span latitudes {latitudes.min():.1f} to {latitudes.max():.1f}, where one "
            "zoom level has too many scales. Give a smaller region."
        )
    zoom_0_m = WORLD_M / XYZ_PX * float(np.median(scales))
    zoom = min(max(round(math.log2(zoom_0_m / (tile.resolution_m or 1))), 0), MAX_ZOOM)
    return zoom, zoom_0_m / 2**zoom


def _choose_corners(
    tree: shapely.STRtree,
    coverage: shapely.Geometry | None,
    size: int,
    sampling: Sampling,
    limit: int,
) -> NDArray[np.int64]:
    """Return the top-left corners of tiles with roads and, within the labels, without."""
    rng = np.random.default_rng(sampling.seed)
    if (length := shapely.length(tree.geometries).sum() / size) > MAX_TILES_ALONG:
        raise UserError(
            f"the roads are {length:,.0f} tiles long, and the limit is {MAX_TILES_ALONG:,}. "
            "Give a smaller region, or a coarser --resolution."
        )
    along = shapely.get_coordinates(shapely.segmentize(tree.geometries, size / 4)) // size
    along = np.unique(along.astype(np.int64), axis=0)
    low, extent = along.min(axis=0), np.ptp(along, axis=0) + 1
    drawn = rng.choice(extent.prod(), min(extent.prod(), SPARE_CELLS * limit), replace=False)
    anywhere = low + np.column_stack(np.unravel_index(drawn, extent))
    corners = size * np.unique(np.concatenate([along, anywhere]), axis=0)
    boxes = shapely.box(*corners.T, *(corners + size).T)
    has_road = np.isin(np.arange(len(boxes)), tree.query(boxes, "intersects")[0])
    usable = is_labelled(boxes, coverage)
    if (usable & has_road).sum() < MIN_LABELLED_TILES and (has_road & ~usable).any():
        log.warning("The roads enclose little, so every tile with a road is used.")
        usable |= has_road
    chosen = balance(has_road[usable], limit, sampling, rng)
    return corners[usable][np.sort(chosen)]


def _make_tile(
    pieces: list[Piece], roads: Lines, x: int, y: int, size: int, to_map: Affine
) -> Row | None:
    with open_scene(assemble(pieces, size), TileSpec(size)) as scene:
        pixels, valid = scene.read(0, 0, size, size)
    if valid.mean() < MIN_VALID_SHARE:
        return None
    labels = tile_roads(on_valid_ground(roads, valid, (x, y)), x, y, 0, size, [])
    row = make_row(f"{x // size}_{y // size}", pixels, Sample(labels), "service")
    transform = to_map @ Affine.translation(x, y)
    return row | {"x": x, "y": y, "crs": WEB_MERCATOR.to_string(), "transform": transform[:6]}
