"""Choosing which places become tiles, and of which split, so that no two splits share ground.

Validation and test take small patches of the grid, scattered over all scenes. Training takes
what touches neither.
"""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from navgpt_lite.terminal import log

Indices = NDArray[np.intp]

HELD_OUT_SHARE = 0.05  # for validation, and again for test
SMALL_HELD_OUT = 8  # a small input holds out this many tiles, up to a sixth of them
PATCHES = 16  # in a held-out split, when there is ground enough
MAX_PATCH_TILES = 4  # along a side
DEFAULT_EMPTY_SHARE = 0.15
MIN_LABELLED_TILES = 3  # with fewer, a tile that reaches beyond the labels has to do
SPARE_CROPS = 4  # crops surveyed for each one wanted, to choose the empty share from


@dataclass(frozen=True)
class Sampling:
    split: str | None = None  # None: train, validation and test
    crops: float = 3  # training tiles for each tile of area; 0: the plain grid
    empty_share: float | None = None  # of training tiles; None: at most DEFAULT_EMPTY_SHARE
    seed: int = 0

    @property
    def surveyed_crops(self) -> float:
        return self.crops * SPARE_CROPS if self.split in (None, "train") else 0


def choose_tiles(
    places: NDArray, scenes: Indices, frames: Indices, size_px: int, sampling: Sampling
) -> dict[str, Indices]:
    """Return each split's places, of all usable `places`.

    `scenes` numbers the image of each place, and `frames` the coordinate system of its corners.
    """
    rng = np.random.default_rng(sampling.seed)
    grid = places["on_grid"]
    if sampling.split not in (None, "train"):
        return {str(sampling.split): np.flatnonzero(grid)}
    free, held_out = np.ones(len(places), bool), {}
    if sampling.split is None:
        spacing = 2 * np.ptp(places["corners"])  # sets the frames apart
        ground = shapely.polygons(places["corners"] + (frames * spacing)[:, None, None])
        patches = _patches(places, scenes, size_px, rng)
        held_out = _hold_out(places, patches, shapely.STRtree(ground), free)
    pool = np.flatnonzero(free & ~grid)
    wanted = max(len(pool) / SPARE_CROPS, sampling.crops * (free & grid).sum())
    if not places["has_road"][pool].any():  # no crops were asked for, or none fit
        pool = np.flatnonzero(free & grid)
        wanted = len(pool)
    keys = np.column_stack([scenes[pool], *(places[key][pool] for key in ("x", "y", "symmetry"))])
    pool = pool[np.unique(keys, axis=0, return_index=True)[1]]
    train = balance(places["has_road"][pool], wanted, sampling.empty_share, rng)
    return {"train": pool[train], **held_out}


def held_out_count(total: int) -> int:
    """Return how many of `total` tiles validation gets, and test too."""
    return max(round(HELD_OUT_SHARE * total), min(SMALL_HELD_OUT, total // 6), 1)


def balance(
    has_road: NDArray[np.bool_], wanted: float, empty_share: float | None, rng: np.random.Generator
) -> Indices:
    """Choose about `wanted` tiles, of which `empty_share` have no road."""
    roads, empties = (rng.permutation(np.flatnonzero(kind)) for kind in (has_road, ~has_road))
    share = min(DEFAULT_EMPTY_SHARE, 1 - has_road.mean()) if empty_share is None else empty_share
    if share and not (len(roads) and len(empties)):
        log.warning(
            f"{'Every' if len(roads) else 'No'} tile has a road, so there is no mix to set."
        )
        return np.append(roads, empties)[: math.ceil(wanted)]
    total = min(wanted, len(roads) / (1 - share), len(empties) / share if share else wanted)
    return np.append(roads[: max(1, round(total * (1 - share)))], empties[: round(total * share)])


def _patches(
    places: NDArray, scenes: Indices, size_px: int, rng: np.random.Generator
) -> list[Indices]:
    """Group the grid into square patches, in random order."""
    grid = np.flatnonzero(places["on_grid"])
    side = size_px * int(np.clip(np.sqrt(held_out_count(len(grid)) / PATCHES), 1, MAX_PATCH_TILES))
    keys = np.column_stack([scenes[grid], places["x"][grid] // side, places["y"][grid] // side])
    patch = np.unique(keys, axis=0, return_inverse=True)[1]
    patches = np.split(grid[np.argsort(patch, kind="stable")], np.cumsum(np.bincount(patch))[:-1])
    return [patches[i] for i in rng.permutation(len(patches))]


def _hold_out(
    places: NDArray, patches: list[Indices], tree: shapely.STRtree, free: NDArray[np.bool_]
) -> dict[str, Indices]:
    """Give patches to test and validation, and clear `free` wherever they are touched."""
    wanted = held_out_count(int(places["on_grid"].sum()))
    roads = places["on_grid"] & places["has_road"]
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
    return {name: np.array(chosen[name]) for name in ("validation", "test") if chosen[name]}


def deal(has_road: NDArray[np.bool_], sampling: Sampling) -> list[str]:
    """Return a split for each of some tiles that are known not to overlap."""
    if sampling.split:
        return [sampling.split] * len(has_road)
    order = np.random.default_rng(sampling.seed).permutation(len(has_road))
    # The first three go to one split each, and have roads if any do.
    first = order[np.argsort(~has_road[order], kind="stable")[:3]]
    order = np.append(first, order[~np.isin(order, first)])
    turns = ["train", *["test", "validation"] * held_out_count(len(order))]
    names = np.full(len(order), "train", object)
    names[order[: len(turns)]] = turns[: len(order)]
    return names.tolist()
