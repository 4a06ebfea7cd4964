"""Windows, the places where a tile could be cut, and the choice of those for each split.

Validation and test take whole chips, or small patches of larger scenes, scattered over the input.
Training takes what touches neither, so no two splits overlap.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from operator import call
from typing import NamedTuple

import numpy as np
import shapely
from more_itertools import map_reduce
from numpy.random import Generator
from numpy.typing import NDArray

from navgpt_lite.dataset.storage import Row, Rows
from navgpt_lite.errors import UserError
from navgpt_lite.processes import run_jobs
from navgpt_lite.roads.geometry import Indices
from navgpt_lite.roads.types import TileSpec
from navgpt_lite.terminal import log, track

HELD_OUT_SHARE = 0.05  # for validation, and again for test
SMALL_HELD_OUT, SMALL_SHARE = 8, 0.1  # a small input holds out 8 tiles, up to a tenth of them
PATCHES, MAX_PATCH_TILES = 16, 4  # in a held-out split, and along the side of each
CHIP_TILES, CHIP_SHARE = 25, 1 / 6  # an image with no more of the grid is held out whole
MIN_LABELLED_TILES = 3  # with fewer, a tile that reaches beyond the labels has to do
MAX_CROPS = 1000
FRAME_SPACING = 1e9  # keeps apart the coordinates of scenes that cannot be compared
WINDOW = np.dtype(
    [(name, int) for name in ("scene", "block", "x", "y", "size", "symmetry")]
    + [(name, bool) for name in ("on_grid", "valid", "labelled", "has_road")]
    + [("crossed", bool)]  # the labels run across its scene
    + [("corners", float, (4, 2))]  # where it lies, in coordinates shared by all scenes
)


@dataclass(frozen=True)
class Sampling:
    split: str | None = None  # None: train, validation and test
    crops: float | None = None  # training tiles for each tile of area; 0: the plain grid
    empty_share: float | None = None  # of training tiles; None: at most `max_empty_share`
    seed: int = 0
    max_empty_share: float = 0.15

    def __post_init__(self) -> None:
        if not 0 <= (self.crops or 0) <= MAX_CROPS:
            raise UserError(f"--crops is from 0 to {MAX_CROPS}, not {self.crops}.")
        if not 0 <= (share := self.empty_share or 0) < 1:
            raise UserError(f"--empty-share is from 0 to below 1, such as 0.4, not {share}.")
        if self.split is not None and not re.fullmatch(r"(?!all$)\w+", self.split, re.ASCII):
            raise UserError(f"--split is one plain word other than 'all', not {self.split!r}.")
        if self.seed < 0:
            raise UserError(f"--seed is 0 or more, not {self.seed}.")

    @property
    def trains(self) -> bool:
        return self.split in (None, "train")


class Tiling(NamedTuple):
    tile: TileSpec
    rows: Rows  # they are cut as they are read
    area_shares: dict[str, float]  # each split's, of the usable area


def make_windows(origins: NDArray, size_px: int) -> NDArray:
    """Return a window of the grid at each top-left corner, each in a block of its own."""
    windows = np.zeros(len(origins), WINDOW)
    windows["x"], windows["y"], windows["on_grid"] = *origins.T, True
    windows["size"], windows["block"] = size_px, np.arange(len(origins))
    # Half a pixel inside, so that neighbours do not count as overlapping.
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (size_px - 1) + 0.5
    windows["corners"] = origins[:, None] + square
    return windows


def usable_windows(windows: NDArray, names: str, has_aoi: bool, needs_roads: bool) -> NDArray:
    """Return the windows that show labelled imagery, or say why the images `names` have none."""
    grid, valid, has_road = windows["on_grid"], windows["valid"], windows["has_road"]
    usable = valid & windows["labelled"]
    if not (grid & (usable if has_aoi else valid)).any():
        raise UserError(
            f"no tile of {windows['size'][0]} px fits in {names}: the imagery or its --aoi is too "
            "small, or no-data (plain white or black). Try a smaller --tile-size or --resolution."
        )
    if needs_roads and not (valid & has_road).any():
        raise UserError(
            f"the labels put no road on any tile of {names}, so there is nothing to learn. Check "
            "that they lie on the imagery, off its no-data, and within any --aoi."
        )
    # A lone road across an image encloses no area, yet its author saw what lies beside it.
    beside = valid & has_road & windows["crossed"] & ~usable
    if (usable & grid & has_road).sum() < MIN_LABELLED_TILES and beside.any():
        log.warning("The roads cross the imagery but enclose little, so their tiles are all used.")
        usable |= beside
    if not (usable & grid).any():
        raise UserError(
            f"the roads enclose no whole tile of {names}, and the ground around them may have "
            "roads that nobody drew. State the labelled ground with --aoi or, if that is all of "
            "it, add --complete."
        )
    return windows[usable]


def cut_windows(
    windows: NDArray,
    tile: TileSpec,
    sampling: Sampling,
    cutters: Sequence[Callable[[NDArray], Sequence[Row | None]]],
) -> Tiling:
    """Choose among usable windows, and cut those in worker processes.

    Each block has a cutter, which makes the rows of its windows, with None for one that fails.
    """
    splits = _assign_splits(windows, sampling)
    total = covered_tiles(windows[windows["on_grid"] | (splits != "")])
    windows, splits = windows[splits != ""], splits[splits != ""]
    windows["symmetry"] *= splits == "train"
    blocks = map_reduce(range(len(windows)), lambda n: windows["block"][n])
    jobs = [(cutters[block], windows[own]) for block, own in blocks.items()]
    made = chain.from_iterable(track(run_jobs(call, jobs), "Cutting tiles", len(jobs)))
    rows = ((split, row) for split, row in zip(splits, made, strict=True) if row)
    return Tiling(tile, rows, {s: covered_tiles(windows[splits == s]) / total for s in set(splits)})


def covered_tiles(windows: NDArray) -> float:
    """Return the area that any of the windows shows, in tiles, each scene apart."""
    x, y, size = windows["x"] + windows["scene"] * FRAME_SPACING, windows["y"], windows["size"]
    return shapely.union_all(shapely.box(x, y, x + size, y + size)).area / size.max(initial=1) ** 2


def balance(has_road: NDArray[np.bool_], wanted: float, sampling: Sampling) -> Indices:
    """Choose about `wanted` tiles, the earliest first, of which the right share have no road."""
    roads, empties = np.flatnonzero(has_road), np.flatnonzero(~has_road)
    share = sampling.empty_share
    if not len(roads) or (share and not len(empties)):
        if share is not None:
            kind = "Every" if len(roads) else "No"
            log.warning(f"{kind} tile has a road, so there is no mix for --empty-share to set.")
        return np.append(roads, empties)[: math.ceil(wanted)]
    if share is None:
        share = min(sampling.max_empty_share, 1 - has_road.mean())
    total = min(wanted, len(roads) / (1 - share), len(empties) / share if share else wanted)
    return np.append(roads[: max(1, round(total * (1 - share)))], empties[: round(total * share)])


def _assign_splits(windows: NDArray, sampling: Sampling) -> NDArray[np.object_]:
    """Return the split of each usable window, or "" if it is not to be cut."""
    rng = np.random.default_rng(sampling.seed)
    grid, splits = windows["on_grid"], np.full(len(windows), "", object)
    if not sampling.trains:
        splits[grid] = sampling.split
        return splits
    free = _hold_out(windows, splits, rng) if sampling.split is None else splits == ""
    # The grid comes first, so that no ground is missed for the sake of a crop.
    pool = np.concatenate([rng.permutation(np.flatnonzero(free & on)) for on in (grid, ~grid)])
    firsts = np.unique(windows[["scene", "x", "y", "symmetry"]][pool], return_index=True)[1]
    pool = pool[np.sort(firsts)]
    wanted = sampling.crops * covered_tiles(windows[free & grid]) if sampling.crops else len(pool)
    splits[pool[balance(windows["has_road"][pool], wanted, sampling)]] = "train"
    return splits


def _hold_out(windows: NDArray, splits: NDArray, rng: Generator) -> NDArray[np.bool_]:
    """Fill in `splits` for test and validation, and return the windows that touch neither."""
    count = windows["on_grid"].sum()
    wanted = max(round(HELD_OUT_SHARE * count), min(SMALL_HELD_OUT, int(SMALL_SHARE * count)), 1)
    patches, free = _patches(windows, wanted, rng), np.ones(len(windows), bool)
    tree, taken = shapely.STRtree(shapely.polygons(windows["corners"])), Counter[str]()
    roads = windows["on_grid"] & (windows["has_road"] | ~windows["has_road"].any())
    # Each split starts with a patch that has a road, if any has, so that it can be scored.
    for is_start, split in product((True, False), ("test", "validation")):
        for patch in patches:
            if taken[split] and (is_start or taken[split] + len(patch) / 2 >= wanted):
                break
            patch = patch[free[patch]]
            if not len(patch) or (is_start and not roads[patch].any()):
                continue
            touched = np.unique(tree.query(tree.geometries[patch], "intersects")[1])
            if (roads & free).sum() > (roads & free)[touched].sum():  # training keeps a road
                free[touched], splits[patch] = False, split
                taken[split] += len(patch)
    return free


def _patches(windows: NDArray, wanted: int, rng: Generator) -> list[Indices]:
    """Group the grid into chips and square patches, in random order but for oversized ones."""
    grid = np.flatnonzero(windows["on_grid"])
    scene, x, y, size = (windows[name][grid] for name in ("scene", "x", "y", "size"))
    side_px = size * int(np.clip(np.sqrt(wanted / PATCHES), 1, MAX_PATCH_TILES))
    is_large = np.bincount(scene)[scene] > min(CHIP_TILES, CHIP_SHARE * len(grid))
    # Rounding up parts the last row and column from the ones that they overlap.
    keys = np.column_stack([scene, *(np.ceil(at / side_px) * is_large for at in (x, y))]).tolist()
    patches = list(map_reduce(range(len(grid)), lambda n: tuple(keys[n])).values())
    rng.shuffle(patches)
    return sorted((grid[patch] for patch in patches), key=lambda patch: max(len(patch), wanted))
