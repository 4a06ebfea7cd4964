"""Windows: the squares of a scene from which tiles could be cut, as one structured array."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from navgpt_lite.geo.scene import Box

SPARE_CROPS = 4  # crops surveyed for each one wanted, to choose the empty share from
THIN_STRIP = 1 / 32  # of a tile: less than this beyond the grid is not worth another row
WINDOW = np.dtype(
    [(name, int) for name in ("scene", "x", "y", "column", "row", "symmetry")]
    + [(name, bool) for name in ("on_grid", "valid", "labelled", "has_road")]
    + [("area", float)]  # the ground that it adds to the grid, in tiles; 0 for a random crop
    + [("corners", float, (4, 2))]  # where it lies, in coordinates shared by all scenes
)


def make_windows(origins: NDArray, size_px: int, start: tuple[int, int] = (0, 0)) -> NDArray:
    """Return a window at each top-left corner, of a grid that begins at `start`."""
    windows = np.zeros(len(origins), WINDOW)
    windows["x"], windows["y"], windows["on_grid"] = *origins.T, True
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
