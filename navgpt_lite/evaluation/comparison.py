"""Scoring road files: pairing them by name and bringing each pair into the same flat metres."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.geo.masks import read_mask
from navgpt_lite.geo.pairing import find_files, listed, pair_by_name, separate
from navgpt_lite.geo.projection import LONLAT, reproject
from navgpt_lite.geo.raster import RASTER_SUFFIXES
from navgpt_lite.geo.scene import open_scene
from navgpt_lite.metrics.scores import Scores, Tally, pool, tally_roads
from navgpt_lite.road_files.road_file import VECTOR_SUFFIXES, read_pixel_csv, read_roads
from navgpt_lite.roads.geometry import from_shapely, to_segments, to_shapely
from navgpt_lite.roads.road import Lines
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.terminal import log, track

LONGEST_STEP_DEGREES = 0.1  # 11 km: far above a road's usual step in degrees, far below a pixel
MAX_MASK_PIXELS = 100_000_000
MAX_APART_M = 10_000


@dataclass(frozen=True)
class _Side:
    path: Path
    roads: Lines
    crs: CRS | None  # None: pixels, or other flat coordinates


def score_files(
    truth: str | Path, proposal: str | Path, *, resolution_m: float = 1.0, layer: str | None = None
) -> Scores:
    """Score two road files or masks, or pool two folders or SpaceNet tables of them.

    `resolution_m` is the size of a unit where there is no georeferencing. `layer` is read from
    a file that has several layers of lines.
    """
    if not 0 < resolution_m < np.inf:
        raise UserError(f"a resolution of {resolution_m:g} m is impossible. Give metres per pixel.")
    truth, proposal = Path(truth).expanduser(), Path(proposal).expanduser()
    truths, proposals = _networks(truth, layer), _networks(proposal, layer)
    pairs = _pair(truth, list(truths), proposal, list(proposals))
    total = pool(
        _tally(truths[true](), proposals[proposed](), resolution_m)
        for true, proposed in track(pairs.items(), "Scoring")
    )
    if not total.true_m:
        log.warning(f"{truth} has no roads, so every score is 0.")
    return total.scores()


def _networks(path: Path, layer: str | None) -> dict[Path, Callable[[], _Side]]:
    """Return a reader for each network that `path` holds, by its file name."""
    files = find_files(path, VECTOR_SUFFIXES + RASTER_SUFFIXES)
    # Pictures beside road files are overlays, and beside files named as masks they are imagery.
    vectors = [file for file in files if file.suffix.lower() not in RASTER_SUFFIXES]
    readers: dict[Path, Callable[[], _Side]] = {}
    for file in vectors or separate(files, files)[1] or files:
        if file.suffix.lower() == ".csv":
            for name, roads in read_pixel_csv(file).items():
                readers[file / f"{name}.csv"] = partial(_Side, file, roads, None)
        else:
            readers[file] = partial(_read_lines, file, layer) if vectors else partial(_trace, file)
    return readers


def _pair(truth: Path, true: list[Path], proposal: Path, proposed: list[Path]) -> dict[Path, Path]:
    if len(true) == len(proposed) == 1 and not (truth.is_dir() and proposal.is_dir()):
        return {true[0]: proposed[0]}
    pair_by_name(proposed, true)  # refuses two truths of one name
    pairs = pair_by_name(true, proposed)
    if not pairs:
        raise UserError(
            f"nothing in {truth} pairs by name with anything in {proposal}.\n"
            f"  truth: {listed(true)}\n  proposal: {listed(proposed)}\n"
            "  Name them alike, as 12_mask.png and 12.geojson."
        )
    # Leaving these out would flatter a proposal that skips hard scenes.
    missing = [path for path in true if path not in pairs]
    if missing and proposed != [proposal]:
        raise UserError(
            f"{proposal} has nothing for {listed(missing)} of {truth}. "
            "Map those images too, or give only the truth that should count."
        )
    if spare := sorted(set(proposed) - set(pairs.values())):
        log.warning(f"Left out {len(spare):,} with no truth: {listed(spare)}")
    return pairs


def _read_lines(path: Path, layer: str | None) -> _Side:
    try:
        file = read_roads(path)
    except UserError:
        if layer is None:
            raise
        file = read_roads(path, layer)
    steps = np.hypot(*np.diff(to_segments(file.roads)[0], axis=1)[:, 0].T)
    if not len(steps):
        return _Side(path, [], None)
    if not file.maybe_pixels:
        on_earth = file.crs and (file.crs.is_geographic or file.crs.is_projected)
        return _Side(path, file.roads, file.crs if on_earth else None)
    if np.quantile(steps, 0.5, method="lower") > LONGEST_STEP_DEGREES:
        return _Side(path, file.roads, None)
    if not file.crs and np.abs(file.coverage.bounds).max() <= 180:
        raise UserError(
            f"{path} declares no CRS, and its numbers look like degrees. "
            "Give it a CRS; a Shapefile keeps it in the .prj beside it."
        )
    return _Side(path, file.roads, file.crs)


def _trace(path: Path) -> _Side:
    with open_scene(path, TileSpec()) as scene:
        if scene.width * scene.height > MAX_MASK_PIXELS:
            raise UserError(
                f"{path} is {scene.width:,} x {scene.height:,} px, and a mask may have "
                f"{MAX_MASK_PIXELS:,} pixels. Cut it into a folder of smaller ones."
            )
        roads = mask_to_roads(read_mask(scene.raster, scene, (0, 0, scene.width, scene.height)))
        return (
            _Side(path, scene.to_lonlat(roads), LONLAT) if scene.crs else _Side(path, roads, None)
        )


def _tally(truth: _Side, proposal: _Side, resolution_m: float) -> Tally:
    sides = [side for side in (truth, proposal) if side.roads]
    placed = [side for side in sides if side.crs]
    if 0 < len(placed) < len(sides):
        flat = proposal if truth.crs else truth
        raise UserError(
            f"{placed[0].path} is georeferenced, but {flat.path} is in pixels or has no CRS. "
            "Give both in map coordinates, or both in the same pixels."
        )
    ground = _local_crs(placed[0]) if placed else None
    true, proposed = (_in_metres(side, ground, resolution_m) for side in (truth, proposal))
    extents = [
        shapely.box(*shapely.total_bounds(lines)) for lines in (true, proposed) if len(lines)
    ]
    if len(extents) == 2 and (apart_m := shapely.distance(*extents)) > MAX_APART_M:
        raise UserError(
            f"{truth.path} and {proposal.path} lie {apart_m / 1000:,.0f} km apart. Check that they "
            "show the same place, each in the right CRS and with x or longitude first."
        )
    try:
        return tally_roads(from_shapely(true), from_shapely(proposed))
    except UserError as error:
        raise UserError(f"{truth.path} against {proposal.path}: {error}") from None


def _local_crs(side: _Side) -> CRS:
    """Return a projection in true metres around these roads, whatever their own CRS's unit."""
    points = np.concatenate(side.roads)
    middle = points[[np.hypot(*(points - np.median(points, axis=0)).T).argmin()]]
    lon, lat = _projected(middle, side, LONLAT)[0]
    return CRS.from_dict(proj="aeqd", lon_0=lon, lat_0=lat, datum="WGS84")


def _in_metres(side: _Side, ground: CRS | None, resolution_m: float) -> np.ndarray:
    convert = partial(_projected, side=side, crs=ground) if side.crs else lambda p: p * resolution_m
    return shapely.transform(to_shapely(side.roads), convert)


def _projected(points: np.ndarray, side: _Side, crs: CRS) -> np.ndarray:
    points = reproject(points, side.crs, crs)
    if not np.isfinite(points).all() or (crs == LONLAT and (abs(points[:, 1]) > 90).any()):
        raise UserError(
            f"{side.path} lies nowhere on Earth in its CRS, {side.crs}. "
            "Check the CRS, and that x or longitude comes first."
        )
    return points
