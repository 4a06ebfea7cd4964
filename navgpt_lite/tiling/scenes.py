"""From labelled scenes to a dataset's rows: survey every block, choose windows, cut them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from navgpt_lite.dataset.writer import Row
from navgpt_lite.errors import UserError
from navgpt_lite.geo.pairing import listed
from navgpt_lite.geo.scene import open_scene
from navgpt_lite.road_files.coverage import runs_across
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.terminal import log, track
from navgpt_lite.tiling.block import Block, close_files, cut, make_blocks, survey
from navgpt_lite.tiling.sampling import MIN_LABELLED_TILES, Sampling, assign_splits
from navgpt_lite.tiling.source import Source
from navgpt_lite.tiling.workers import run_jobs


def infer_tile_spec(sources: list[Source], tile: TileSpec, scale_given: bool) -> TileSpec:
    """Complete `tile` with what only the images can tell: their value range, and any scale."""
    ranges, georeferenced = [], False
    for source in sources:
        with open_scene(source.image, tile, source.crs) as scene:
            if tile.bands and scene.bands != tile.bands:
                raise UserError(
                    f"{scene.name} has {scene.raster.count} band(s), so --bands cannot name band "
                    f"{max(tile.bands)}."
                )
            ranges += [scene.own_range] if scene.own_range else []
            georeferenced |= scene.crs is not None
    if ranges:
        low, high = np.quantile(ranges, 0.5, axis=0, method="lower").tolist()
        tile = replace(tile, value_range=(low, high))
    return tile if georeferenced or scale_given else replace(tile, resolution_m=None)


def scene_rows(
    sources: list[Source], tile: TileSpec, sampling: Sampling
) -> Iterator[tuple[str, Row]]:
    """Yield each tile with the name of its split."""
    blocks, (scenes, frames, crossed) = _all_blocks(sources, tile)
    try:
        crops = sampling.surveyed_crops
        jobs = [(block, crops, (sampling.seed, i)) for i, block in enumerate(blocks)]
        surveys = list(track(run_jobs(survey, jobs), "Reading labels", len(jobs)))
        close_files()
        windows = np.concatenate([windows for _, windows in surveys])
        owners = np.repeat(np.arange(len(blocks)), [len(windows) for _, windows in surveys])
        needs_roads = sampling.split in (None, "train")
        usable = _usable(windows, crossed[owners] > 0, sources, tile, needs_roads)
        windows, owners = windows[usable], owners[usable]
        windows["scene"] = scenes[owners]
        spacing = 2 * np.ptp(windows["corners"])  # sets the frames apart
        windows["corners"] += (frames[owners] * spacing)[:, None, None]
        splits = assign_splits(windows, tile.size_px, sampling)
        kept = np.flatnonzero(splits != "")
        groups = np.split(kept, np.flatnonzero(np.diff(owners[kept])) + 1)
        cuts = [(blocks[owners[g[0]]], surveys[owners[g[0]]][0], windows[g]) for g in groups]
        made = track(run_jobs(cut, cuts), "Cutting tiles", len(cuts))
        for group, rows in zip(groups, made, strict=True):
            yield from zip(splits[group], rows, strict=True)
    finally:
        close_files()


def _all_blocks(sources: list[Source], tile: TileSpec) -> tuple[list[Block], NDArray]:
    """Return the blocks, and for each: its image, its frame, and whether labels cross the image."""
    blocks, numbers = [], []
    stems = Counter(source.image.stem for source in sources)
    for index, source in enumerate(sources):
        stem = source.image.stem
        with open_scene(source.image, tile, source.crs) as scene:
            made = make_blocks(source, stem if stems[stem] == 1 else f"{stem}~{index}", scene)
            # An image that is placed nowhere has its ground to itself.
            frame = 0 if scene.crs else 2 + index if scene.raster.transform.is_identity else 1
        crossed = runs_across(source.coverage, scene.width, scene.height)
        blocks += made
        numbers += [(index, frame, crossed)] * len(made)
    return blocks, np.transpose(numbers)


def _usable(
    windows: NDArray, crossed: NDArray, sources: list[Source], tile: TileSpec, needs_roads: bool
) -> NDArray[np.bool_]:
    """Return which windows show ground that is labelled, and say how much is not."""
    grid, valid, has_road = windows["on_grid"], windows["valid"], windows["has_road"]
    names = listed(source.image for source in sources)
    if not valid.any():
        scale = f" at {tile.resolution_m:g} m" if tile.resolution_m else ""
        raise UserError(
            f"no tile of {tile.size_px} px{scale} fits in {names}: the imagery is too small, or "
            "it is no-data (plain white or black). Try a smaller --tile-size or --resolution."
        )
    if needs_roads and not (valid & has_road).any():
        raise UserError(
            f"the labels put no road on any tile of {names}, no-data aside, so there is nothing "
            "to learn. Check them, and that a mask does not declare its roads as no-data."
        )
    usable = valid & windows["labelled"]
    # A lone road across an image has no hull to speak of, yet its author saw what lies beside it.
    beside = valid & has_road & crossed & ~usable
    if (usable & grid & has_road).sum() < MIN_LABELLED_TILES and beside.any():
        log.warning("The roads cross the imagery but enclose little, so their tiles are all used.")
        usable |= beside
    if not (usable & grid).any():
        raise UserError(
            f"the roads enclose no whole tile of {names}, and the ground around them may have "
            "roads that nobody drew. Label more of it or, if it truly has none, add --complete."
        )
    if (grid & ~valid).any():
        log.info(f"Left out {(grid & ~valid).sum() / grid.sum():.0%} of the ground: no-data.")
    if (grid & valid & ~usable).any():
        log.warning(
            f"Left out {(grid & valid & ~usable).sum() / grid.sum():.0%} of the ground: it lies "
            "outside the labelled districts. If it truly has no roads, add --complete."
        )
    return usable
