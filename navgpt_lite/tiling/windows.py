"""Windows: the squares of a scene from which tiles could be cut, as one structured array."""

import numpy as np
from numpy.typing import NDArray

from navgpt_lite.geo.scene import Box, Scene
from navgpt_lite.tiling.tile_labels import SYMMETRIES

SPARE_CROPS = 4  # crops surveyed for each one wanted, to choose the empty share from
WINDOW = np.dtype(
    [(name, int) for name in ("scene", "x", "y", "symmetry")]
    + [(name, bool) for name in ("on_grid", "valid", "labelled", "has_road")]
    + [("corners", float, (4, 2))]  # where it lies, in coordinates shared by all scenes
)


def make_windows(origins: NDArray, size_px: int) -> NDArray:
    """Return a grid window at each top-left corner."""
    windows = np.zeros(len(origins), WINDOW)
    windows["x"], windows["y"], windows["on_grid"] = *origins.T, True
    # Half a pixel inside, so that neighbours do not count as overlapping.
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (size_px - 1) + 0.5
    windows["corners"] = origins[:, None] + square
    return windows


def candidate_windows(box: Box, scene: Scene, crops: float, rng: np.random.Generator) -> NDArray:
    """Return the windows that start in `box`: its grid, and `crops` random ones a tile of area."""
    left, top, right, bottom = box
    size = scene.tile.size_px
    grid = np.mgrid[top:bottom:size, left:right:size].reshape(2, -1).T[:, ::-1]
    corners = (max(scene.width - size, 0) + 1) * (max(scene.height - size, 0) + 1)
    tiles = scene.width * scene.height / size**2 * (right - left) * (bottom - top) / corners
    count = round(crops * tiles)
    # Some crops lie on the grid: between held-out tiles of a small scene, no other would fit.
    aligned = np.linspace(0, len(grid), count // SPARE_CROPS, endpoint=False, dtype=int)
    anywhere = rng.integers((left, top), (right, bottom), (count - len(aligned), 2))
    windows = make_windows(np.concatenate([grid, grid[aligned], anywhere]), size)
    windows["on_grid"][len(grid) :] = False
    # In rotation, so that one window is not turned the same way twice.
    windows["symmetry"][len(grid) :] = (rng.integers(SYMMETRIES) + np.arange(count)) % SYMMETRIES
    return windows
