"""Cutting scenes into labelled tiles, a block at a time.

`survey` finds a block's roads and every window where a tile could be cut. Once windows have been
chosen among all blocks, `cut` makes the tiles. Both run in worker processes.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.io import DatasetReader

from navgpt_lite.dataset.writer import Row, make_row
from navgpt_lite.geo.masks import read_labels
from navgpt_lite.geo.nodata import Mask, on_valid_ground
from navgpt_lite.geo.projection import LONLAT, apply, reproject
from navgpt_lite.geo.raster import open_raster
from navgpt_lite.geo.scene import Box, Scene, open_scene
from navgpt_lite.roads import geometry
from navgpt_lite.roads.road import Lines, lines_of
from navgpt_lite.roads.sample import Sample
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.tiling import tile_labels
from navgpt_lite.tiling.source import Source
from navgpt_lite.tiling.tile_labels import dihedral, dihedral_pixels
from navgpt_lite.tiling.windows import candidate_windows

BLOCK_PX = 2048
MASK_MARGIN_PX = 64  # traced beyond a block, so that its edges are right


@dataclass(frozen=True)
class Block:
    """The tiles of a source whose top-left corners lie in `box`."""

    source: Source
    name: str
    tile: TileSpec
    box: Box

    @property
    def reach(self) -> Box:
        left, top, right, bottom = self.box
        return left, top, right + self.tile.size_px - 1, bottom + self.tile.size_px - 1


def make_blocks(source: Source, name: str, scene: Scene) -> list[Block]:
    """Cover a scene with blocks, row by row. Each carries only the roads that it needs."""
    size = scene.tile.size_px
    step = size * max(1, BLOCK_PX // size)
    across, down = (max(side - size, 0) + 1 for side in (scene.width, scene.height))
    blocks = [
        Block(source, name, scene.tile, (x, y, min(x + step, across), min(y + step, down)))
        for y in range(0, down, step)
        for x in range(0, across, step)
    ]
    if isinstance(source.labels, Path):
        return blocks
    roads, tree = source.labels, shapely.STRtree(geometry.to_shapely(lines_of(source.labels)))
    near = (tree.query(shapely.box(*block.reach)) for block in blocks)
    return [
        replace(block, source=replace(source, labels=[roads[i] for i in sorted(indices)]))
        for block, indices in zip(blocks, near, strict=True)
    ]


def survey(block: Block, crops: float, seed: tuple[int, int]) -> tuple[Lines, NDArray]:
    """Return a block's roads and windows: its grid, and `crops` random ones a tile of area."""
    scene, size = _open_scene(block.source.image, block.tile, block.source.crs), block.tile.size_px
    left, top, right, bottom = block.reach
    _, valid = scene.read(left, top, right - left, bottom - top)
    roads, labelled = _block_labels(block, scene)
    valid &= labelled
    roads = on_valid_ground(roads, valid, (left, top))

    windows = candidate_windows(block.box, scene, crops, np.random.default_rng(seed))
    x, y = windows["x"], windows["y"]
    windows["valid"] = _window_means(valid, x - left, y - top, size) >= tile_labels.MIN_VALID_SHARE
    boxes = shapely.box(x, y, x + size, y + size)
    windows["labelled"] = tile_labels.is_labelled(boxes, block.source.coverage)
    inner = shapely.buffer(boxes, -tile_labels.SLIVER_PX)
    tree = shapely.STRtree(geometry.to_shapely(roads))
    windows["has_road"][tree.query(inner, "intersects")[0]] = True
    for i in np.setdiff1d(tree.query(boxes, "intersects")[0], np.flatnonzero(windows["has_road"])):
        near = [roads[j] for j in tree.query(boxes[i])]
        windows["has_road"][i] = bool(tile_labels.tile_roads(near, x[i], y[i], 0, size, []))

    ground = apply(scene.transform, windows["corners"]).reshape(-1, 2)
    ground = reproject(ground, scene.crs, LONLAT) if scene.crs else ground
    windows["corners"] = ground.reshape(-1, 4, 2)
    return roads, windows


def cut(block: Block, roads: Lines, windows: NDArray) -> list[Row]:
    """Return the tile at each of a block's windows."""
    scene, size = _open_scene(block.source.image, block.tile, block.source.crs), block.tile.size_px
    left, top, right, bottom = block.reach
    pixels, _ = scene.read(left, top, right - left, bottom - top)
    tree = shapely.STRtree(geometry.to_shapely(roads))
    sources = [] if isinstance(block.source.labels, Path) else block.source.labels
    source_tree = shapely.STRtree(geometry.to_shapely(lines_of(sources)))
    whole = max(scene.width, scene.height) <= size
    rows = []
    for x, y, symmetry in windows[["x", "y", "symmetry"]].tolist():
        box = shapely.box(x, y, x + size, y + size)
        near = [roads[i] for i in tree.query(box)]
        described = [sources[i] for i in source_tree.query(box, "intersects")]
        labels = tile_labels.tile_roads(near, x, y, symmetry, size, described)
        image = dihedral_pixels(pixels[y - top :, x - left :][:size, :size], symmetry)
        name = block.name + ("" if whole else f"_{x}_{y}") + (f"_t{symmetry}" if symmetry else "")
        row = make_row(name, image, Sample(labels), block.source.image.name)
        to_ground = scene.transform @ Affine.translation(x, y) @ ~dihedral(symmetry, size)
        crs = scene.crs.to_string() if scene.crs else None
        rows.append(row | {"x": x, "y": y, "crs": crs, "transform": to_ground[:6]})
    return rows


def close_files() -> None:
    _open_scene.cache_clear()
    _open_mask.cache_clear()


# A file stays open from block to block, so GDAL decodes a wide strip once and not for each block.
@lru_cache(maxsize=1)
def _open_scene(path: Path, tile: TileSpec, crs: CRS | None) -> Scene:
    return open_scene(path, tile, crs)


@lru_cache(maxsize=1)
def _open_mask(path: Path) -> DatasetReader:
    return open_raster(path)


def _block_labels(block: Block, scene: Scene) -> tuple[Lines, Mask]:
    """Return the roads around a block, and which pixels of its reach a mask does not disown."""
    left, top, right, bottom = block.reach
    labels, labelled = block.source.labels, np.ones((bottom - top, right - left), bool)
    if not isinstance(labels, Path):
        return lines_of(labels), labelled
    x0, y0 = max(left - MASK_MARGIN_PX, 0), max(top - MASK_MARGIN_PX, 0)
    x1, y1 = min(right + MASK_MARGIN_PX, scene.width), min(bottom + MASK_MARGIN_PX, scene.height)
    mask, known = read_labels(_open_mask(labels), scene, (x0, y0, x1, y1))
    known = known[top - y0 : bottom - y0, left - x0 : right - x0]
    labelled[: known.shape[0], : known.shape[1]] = known
    return [np.add(road, (x0, y0)) for road in mask_to_roads(mask)], labelled


def _window_means(mask: Mask, x: NDArray, y: NDArray, size: int) -> NDArray[np.float64]:
    if mask.all():
        return np.ones(len(x))
    sums = np.pad(mask.cumsum(1, np.int32).cumsum(0, np.int32), ((1, 0), (1, 0)))
    return (sums[y + size, x + size] - sums[y, x + size] - sums[y + size, x] + sums[y, x]) / size**2
