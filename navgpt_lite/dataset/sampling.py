"""Windows, the places where a tile could be cut, and the choice of those for each split.

Validation and test take whole chips, or small patches of larger scenes, scattered over the input.
Training takes what touches neither, so no two splits overlap.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import shapely
from numpy.random import Generator
from numpy.typing import NDArray

from navgpt_lite.dataset.storage import Row, Rows
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.scene import Box
from navgpt_lite.processes import run_jobs
from navgpt_lite.roads.types import TileSpec
from navgpt_lite.terminal import log, track

Indices = NDArray[np.intp]

HELD_OUT_SHARE = 0.05  # for validation, and again for test
SMALL_HELD_OUT, SMALL_SHARE = 8, 0.1  # a small input holds out 8 tiles, up to a tenth of them
PATCHES = 16  # in a held-out split, when there is ground enough
MAX_PATCH_TILES = 4  # along a side
CHIP_TILES, CHIP_SHARE = 25, 1 / 6  # an image with no more of the grid is held out whole
MIN_VALID_SHARE = 0.9  # of a tile
MIN_LABELLED_SHARE, MIN_AOI_SHARE = 0.95, 0.01
MIN_LABELLED_TILES = 3  # with fewer, a tile that reaches beyond the labels has to do
CROPS_RANGE = 3, 32  # by default, the fewest that give ENOUGH_TILES
ENOUGH_TILES = 1200
MAX_CROPS = 1000
SPARE_CROPS = 4  # crops surveyed for each one wanted, to choose the empty share from
THIN_STRIP = 1 / 32  # of a tile: less than this beyond the grid is not worth another row
FRAME_SPACING = 1e9  # keeps apart the coordinates of scenes that cannot be compared
WINDOW = np.dtype(
    [(name, int) for name in ("scene", "block", "x", "y", "size", "column", "row", "symmetry")]
    + [(name, bool) for name in ("on_grid", "valid", "labelled", "has_road")]
    + [("crossed", bool)]  # the labels run across its scene
    + [("area", float)]  # the area that it adds to the grid, in tiles; 0 for a random crop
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
            raise UserError(
                f"--split is a word of letters, digits and _ other than 'all', not {self.split!r}."
            )
        if self.seed < 0:
            raise UserError(f"--seed is 0 or more, not {self.seed}.")

    @property
    def trains(self) -> bool:
        return self.split in (None, "train")

    def crops_for(self, area_tiles: float) -> float:
        """Return `crops`. By default, a small input is cropped and turned more."""
        if not self.trains:
            return 0
        enough = float(np.clip(ENOUGH_TILES / max(area_tiles, 1), *CROPS_RANGE))
        return enough if self.crops is None else self.crops


def make_windows(origins: NDArray, size_px: int, start: tuple[int, int] = (0, 0)) -> NDArray:
    """Return a window at each top-left corner, of a grid that begins at `start`."""
    windows = np.zeros(len(origins), WINDOW)
    windows["x"], windows["y"], windows["on_grid"] = *origins.T, True
    windows["size"], windows["block"] = size_px, np.arange(len(origins))
    cells, beyond = np.divmod(origins - start, size_px)
    windows["column"], windows["row"] = cells.T
    windows["area"] = np.where(beyond, beyond / size_px, 1).prod(axis=1)
    # Half a pixel inside, so that neighbours do not count as overlapping.
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (size_px - 1) + 0.5
    windows["corners"] = origins[:, None] + square
    return windows


def candidate_windows(box: Box, extent: Box, size_px: int, crops: float, rng: Generator) -> NDArray:
    """Return the windows of `extent` that start in `box`: a grid, and `crops` a tile of area.

    The grid covers all of `extent`: its last row and column overlap the ones before.
    """
    axes = []
    for first, stop, end in zip(box[:2], box[2:], extent[2:], strict=True):
        starts, last = list(range(first, stop, size_px)), end - size_px
        axes.append(starts + [last] * (starts[-1] + THIN_STRIP * size_px < last < stop))
    grid = make_windows(np.reshape(np.meshgrid(*axes), (2, -1)).T, size_px, extent[:2])
    count = round(SPARE_CROPS * crops * grid["area"].sum())
    anywhere = make_windows(rng.integers(box[:2], box[2:], (count, 2)), size_px)
    anywhere["on_grid"], anywhere["area"] = False, 0
    return np.concatenate([grid, anywhere])


def is_labelled(share: NDArray[np.float64], has_aoi: bool) -> NDArray[np.bool_]:
    """Say whether enough of each window is labelled. Beyond an area of interest it is black."""
    return share >= (MIN_AOI_SHARE if has_aoi else MIN_LABELLED_SHARE)


def usable_windows(
    windows: NDArray, names: str, tile: TileSpec, has_aoi: bool, needs_roads: bool
) -> NDArray:
    """Return the windows that show labelled imagery, or say why the images `names` have none."""
    grid, valid, has_road = windows["on_grid"], windows["valid"], windows["has_road"]
    usable = valid & windows["labelled"]
    if has_aoi and not (usable & grid).any():
        raise UserError(
            f"--aoi holds too little of {names} for a tile, or only no-data. Give an area of at "
            f"least {tile.size_px // 4} px across, on the imagery."
        )
    if not (valid & grid).any():
        scale = f" at {tile.resolution_m:g} m" if tile.resolution_m else ""
        raise UserError(
            f"no tile of {tile.size_px} px{scale} fits in {names}: the imagery is too small, or "
            "it is no-data (plain white or black). Try a smaller --tile-size or --resolution."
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


def assign_splits(windows: NDArray, sampling: Sampling) -> NDArray[np.object_]:
    """Return the split of each usable window, or "" if it is not to be cut."""
    rng = np.random.default_rng(sampling.seed)
    grid, splits = windows["on_grid"], np.full(len(windows), "", object)
    if not sampling.trains:
        splits[grid] = sampling.split
        return splits
    free = np.ones(len(windows), bool)
    if sampling.split is None:
        for name, held in _hold_out(windows, _patches(windows, rng), free).items():
            splits[held] = name
    # The grid comes first, so that no ground is missed for the sake of a crop.
    pool = np.concatenate([rng.permutation(np.flatnonzero(free & on)) for on in (grid, ~grid)])
    firsts = np.unique(windows[["scene", "x", "y", "symmetry"]][pool], return_index=True)[1]
    pool = pool[np.sort(firsts)]
    wanted = sampling.crops * windows["area"][free].sum() if sampling.crops else len(pool)
    splits[pool[balance(windows["has_road"][pool], wanted, sampling)]] = "train"
    return splits


def cut_windows(
    windows: NDArray,
    sampling: Sampling,
    cut: Callable[..., Sequence[Row | None]],
    blocks: list[tuple],
) -> tuple[Rows, dict[str, float]]:
    """Choose among usable windows, and return their rows and each split's share of the area.

    `cut(*block, windows)` makes the rows of one block's windows, with None for one that fails.
    """
    splits = assign_splits(windows, sampling)
    total = covered_area(windows[windows["on_grid"] | (splits != "")])
    windows, splits = windows[splits != ""], splits[splits != ""]
    windows["symmetry"] *= splits == "train"
    numbers, starts = np.unique(windows["block"], return_index=True)
    jobs = [
        (*blocks[n], own) for n, own in zip(numbers, np.split(windows, starts[1:]), strict=True)
    ]
    made = chain.from_iterable(track(run_jobs(cut, jobs), "Cutting tiles", len(jobs)))
    rows = ((split, row) for split, row in zip(splits, made, strict=True) if row)
    return rows, {name: covered_area(windows[splits == name]) / total for name in set(splits)}


def covered_area(windows: NDArray) -> float:
    """Return the square pixels that any of the windows shows, each scene apart."""
    x, y, size = windows["x"] + windows["scene"] * FRAME_SPACING, windows["y"], windows["size"]
    return shapely.union_all(shapely.box(x, y, x + size, y + size)).area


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


def _held_out_count(total: int) -> int:
    """Return how many of `total` tiles validation gets, and test too."""
    return max(round(HELD_OUT_SHARE * total), min(SMALL_HELD_OUT, int(SMALL_SHARE * total)), 1)


def _patches(windows: NDArray, rng: Generator) -> list[Indices]:
    """Group the grid into chips and square patches, in random order but for oversized ones."""
    grid = np.flatnonzero(windows["on_grid"])
    wanted = _held_out_count(len(grid))
    scenes = windows["scene"][grid]
    side = int(np.clip(np.sqrt(wanted / PATCHES), 1, MAX_PATCH_TILES))
    is_large = np.bincount(scenes)[scenes] > min(CHIP_TILES, CHIP_SHARE * len(grid))
    cells = [windows[axis][grid] // side * is_large for axis in ("column", "row")]
    patch = np.unique(np.column_stack([scenes, *cells]), axis=0, return_inverse=True)[1]
    patches = np.split(grid[np.argsort(patch, kind="stable")], np.cumsum(np.bincount(patch))[:-1])
    shuffled = [patches[i] for i in rng.permutation(len(patches))]
    return sorted(shuffled, key=lambda patch: max(len(patch), wanted))


def _hold_out(windows: NDArray, patches: list[Indices], free: NDArray) -> dict[str, list[int]]:
    """Give patches to test and validation, and clear `free` wherever they are touched."""
    wanted = _held_out_count(int(windows["on_grid"].sum()))
    tree = shapely.STRtree(shapely.polygons(windows["corners"]))
    roads = windows["on_grid"] & (windows["has_road"] | ~windows["has_road"].any())
    chosen: dict[str, list[int]] = {"test": [], "validation": []}
    # Each split starts with a patch that has a road, if any has, so that it can be scored.
    for starting in (True, False):
        for tiles in chosen.values():
            for patch in patches:
                if tiles and (starting or len(tiles) + len(patch) / 2 >= wanted):
                    break
                patch = patch[free[patch]]
                if not len(patch) or (starting and not roads[patch].any()):
                    continue
                touched = np.unique(tree.query(tree.geometries[patch], "intersects")[1])
                if (roads & free).sum() > (roads[touched] & free[touched]).sum():
                    free[touched] = False  # training still has a road
                    tiles += patch.tolist()
    return chosen
