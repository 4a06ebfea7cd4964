"""Choosing which windows become tiles, and of which split, so that no two splits share ground.

Validation and test take small patches of the grid, scattered over all scenes. Training takes
what touches neither.
"""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.random import Generator
from numpy.typing import NDArray

from navgpt_lite.terminal import log
from navgpt_lite.tiling.windows import SPARE_CROPS

Indices = NDArray[np.intp]

HELD_OUT_SHARE = 0.05  # for validation, and again for test
SMALL_HELD_OUT = 8  # a small input holds out this many tiles, up to a sixth of them
PATCHES = 16  # in a held-out split, when there is ground enough
MAX_PATCH_TILES = 4  # along a side
MIN_LABELLED_TILES = 3  # with fewer, a tile that reaches beyond the labels has to do


@dataclass(frozen=True)
class Sampling:
    split: str | None = None  # None: train, validation and test
    crops: float = 3  # training tiles for each tile of area; 0: the plain grid
    empty_share: float | None = None  # of training tiles; None: at most `max_empty_share`
    seed: int = 0
    max_empty_share: float = 0.15

    @property
    def surveyed_crops(self) -> float:
        return self.crops * SPARE_CROPS if self.split in (None, "train") else 0


def assign_splits(windows: NDArray, size_px: int, sampling: Sampling) -> NDArray[np.object_]:
    """Return the split of each usable window, or "" if it is not to be cut."""
    rng = np.random.default_rng(sampling.seed)
    grid, splits = windows["on_grid"], np.full(len(windows), "", object)
    if sampling.split not in (None, "train"):
        splits[grid] = sampling.split
        return splits
    free = np.ones(len(windows), bool)
    if sampling.split is None:
        for name, held in _hold_out(windows, _patches(windows, size_px, rng), free).items():
            splits[held] = name
    pool = np.flatnonzero(free & ~grid)
    wanted = max(len(pool) / SPARE_CROPS, sampling.crops * (free & grid).sum())
    if not windows["has_road"][pool].any():  # no crops were asked for, or none fit
        pool = np.flatnonzero(free & grid)
        wanted = len(pool)
    pool = pool[np.unique(windows[["scene", "x", "y", "symmetry"]][pool], return_index=True)[1]]
    splits[pool[balance(windows["has_road"][pool], wanted, sampling, rng)]] = "train"
    return splits


def held_out_count(total: int) -> int:
    """Return how many of `total` tiles validation gets, and test too."""
    return max(round(HELD_OUT_SHARE * total), min(SMALL_HELD_OUT, total // 6), 1)


def balance(has_road: NDArray, wanted: float, sampling: Sampling, rng: Generator) -> Indices:
    """Choose about `wanted` tiles, of which `empty_share` have no road."""
    roads, empties = (rng.permutation(np.flatnonzero(kind)) for kind in (has_road, ~has_road))
    if (share := sampling.empty_share) is None:
        share = min(sampling.max_empty_share, 1 - has_road.mean())
    if share and not (len(roads) and len(empties)):
        log.warning(
            f"{'Every' if len(roads) else 'No'} tile has a road, so there is no mix to set."
        )
        return np.append(roads, empties)[: math.ceil(wanted)]
    total = min(wanted, len(roads) / (1 - share), len(empties) / share if share else wanted)
    return np.append(roads[: max(1, round(total * (1 - share)))], empties[: round(total * share)])


def _patches(windows: NDArray, size_px: int, rng: Generator) -> list[Indices]:
    """Group the grid into square patches, in random order."""
    grid = np.flatnonzero(windows["on_grid"])
    side = size_px * int(np.clip(np.sqrt(held_out_count(len(grid)) / PATCHES), 1, MAX_PATCH_TILES))
    keys = np.column_stack([windows["scene"], windows["x"] // side, windows["y"] // side])[grid]
    patch = np.unique(keys, axis=0, return_inverse=True)[1]
    patches = np.split(grid[np.argsort(patch, kind="stable")], np.cumsum(np.bincount(patch))[:-1])
    return [patches[i] for i in rng.permutation(len(patches))]


def _hold_out(windows: NDArray, patches: list[Indices], free: NDArray) -> dict[str, list[int]]:
    """Give patches to test and validation, and clear `free` wherever they are touched."""
    wanted = held_out_count(int(windows["on_grid"].sum()))
    tree = shapely.STRtree(shapely.polygons(windows["corners"]))
    roads = windows["on_grid"] & windows["has_road"]
    chosen: dict[str, list[int]] = {"test": [], "validation": []}
    # Each split starts with a patch that has a road, so that it can be scored.
    for starting in (True, False):
        for tiles in chosen.values():
            for patch in patches:
                if len(tiles) >= (1 if starting else wanted):
                    break
                patch = patch[free[patch]]
                if not len(patch) or (starting and not roads[patch].any()):
                    continue
                touched = np.unique(tree.query(tree.geometries[patch], "intersects")[1])
                if (roads & free).sum() > (roads[touched] & free[touched]).sum():
                    free[touched] = False  # training still has a road
                    tiles += patch.tolist()
    return chosen
