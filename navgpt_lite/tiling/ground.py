"""What became of each part of a scene, noted at points a sixteenth of a tile apart."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from navgpt_lite.geo.scene import Box

# Later ones are painted over by the tiles that show them. A split's own code follows UNUSED.
OUTSIDE, NODATA, UNLABELLED, UNUSED = range(4)
POINTS_A_TILE, LEAST_STEP_PX = 16, 4


def thinned(states: NDArray[np.uint8], box: Box, size_px: int) -> NDArray[np.uint8]:
    """Return the states of a box's pixels at the points that `Ground` keeps."""
    step = _step(size_px)
    return states[-box[1] % step :: step, -box[0] % step :: step].copy()


class Ground:
    def __init__(self, extent: Box, size_px: int) -> None:
        self._size_px, self._step = size_px, _step(size_px)
        self._left, self._top, right, bottom = (-(-side // self._step) for side in extent)
        self._states = np.full((bottom - self._top, right - self._left), OUTSIDE, np.uint8)

    def note(self, box: Box, states: NDArray[np.uint8]) -> None:
        """Take in the `thinned` states of a box, which may overhang to the right and below."""
        own = self._at(box)
        own[:] = states[: len(own), : own.shape[1]]

    def show(self, x: int, y: int, code: int) -> None:
        """Mark the ground that a tile shows with the code of its split."""
        own = self._at((x, y, x + self._size_px, y + self._size_px))
        own[own >= UNLABELLED] = code

    def counts(self) -> Counter[int]:
        return Counter(dict(enumerate(np.bincount(self._states.ravel()).tolist())))

    def _at(self, box: Box) -> NDArray[np.uint8]:
        left, top, right, bottom = (-(-side // self._step) for side in box)
        rows = slice(top - self._top, bottom - self._top)
        return self._states[rows, left - self._left : right - self._left]


def _step(size_px: int) -> int:
    return max(size_px // POINTS_A_TILE, LEAST_STEP_PX)
