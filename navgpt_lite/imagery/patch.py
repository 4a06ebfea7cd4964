"""Boxes of pixels, the patches of imagery in them, and resampling from one grid to another.

Pillow does the resampling: GDAL's warper takes 4 to 11 times as long for the same kernel.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image
from PIL.Image import Resampling

from navgpt_lite.imagery.crs import Grid
from navgpt_lite.roads.geometry import Points

Box = tuple[int, int, int, int]  # left, top, right, bottom
Mask = NDArray[np.bool_]

# Pillow takes a box as float32, which holds 4,096ths of a pixel exactly up to 4,096 px.
SUBPIXELS, PIECE_PX = 4096, 3072
WARP_PX = 256  # any projection is as good as linear over so few pixels
WARP_OVERSAMPLING = 1.25  # kept when shrinking before a warp, which blurs a second time
MIN_WEIGHT = 32  # of 255: how much of a resampled pixel must come from data


def overlap(one: Box, other: Box) -> Box | None:
    left, top = max(one[0], other[0]), max(one[1], other[1])
    right, bottom = min(one[2], other[2]), min(one[3], other[3])
    return (left, top, right, bottom) if left < right and top < bottom else None


def moved(box: Box, x: int, y: int) -> Box:
    return box[0] + x, box[1] + y, box[2] + x, box[3] + y


def slices(box: Box, within: Box) -> tuple[slice, slice]:
    left, top, right, bottom = moved(box, -within[0], -within[1])
    return slice(top, bottom), slice(left, right)


def corners(box: Box) -> Points:
    """Return a box's corners, from the top left and anticlockwise."""
    left, top, right, bottom = box
    return np.array([(left, top), (left, bottom), (right, bottom), (right, top)], float)


def box_around(points: Points, margin: int = 0) -> Box:
    left, top = (math.floor(low) - margin for low in points.min(axis=0))
    right, bottom = (math.ceil(high) + margin for high in points.max(axis=0))
    return left, top, right, bottom


def squares(box: Box, side: int, cut: bool = False) -> Iterator[Box]:
    """Yield the squares of a grid, fixed at (0, 0), that a box touches, whole or `cut` to it."""
    left, top, right, bottom = box
    for y in range(top - top % side, bottom, side):
        for x in range(left - left % side, right, side):
            square = x, y, x + side, y + side
            yield (cut and overlap(square, box)) or square


@dataclass(frozen=True)
class Patch:
    values: NDArray  # (height, width, bands)
    present: Mask  # not declared as no-data
    covered: Mask  # within an image

    @classmethod
    def empty(cls, box: Box, bands: int, dtype: DTypeLike = np.uint8) -> Self:
        shape = box[3] - box[1], box[2] - box[0]
        return cls(np.zeros((*shape, bands), dtype), np.zeros(shape, bool), np.zeros(shape, bool))

    @classmethod
    def of(cls, values: NDArray, present: Mask) -> Self:
        """Return a window that lies within its image."""
        if values.dtype.kind == "f":
            present = present & np.isfinite(values).all(axis=2)
        return cls(values, present, np.ones(present.shape, bool))

    def paste(self, box: Box, other: "Patch", other_box: Box) -> None:
        """Copy in what `other` has of this patch's `box`."""
        if shared := overlap(box, other_box):
            here, there = slices(shared, box), slices(shared, other_box)
            self.values[here] = other.values[there]
            self.present[here], self.covered[here] = other.present[there], other.covered[there]


def resample(
    read: Callable[[Box], Patch], source: Grid, target: Grid, box: Box, kernel: Resampling
) -> Patch:
    """Return `box` of `target`, from the bytes that `read` gives for any box of `source`.

    A pixel comes out the same in whichever box it is asked for.
    """

    def quad(piece: Box) -> Points:
        return (source.from_grid(corners(piece), target) * SUBPIXELS).round() / SUBPIXELS

    is_aligned = source.shares_axes(target)
    left, top, *_ = under = box_around(quad(box))
    if is_aligned and (quad(box) == corners(moved(box, left - box[0], top - box[1]))).all():
        return read(under)
    ratio = max(1, *np.ptp(quad(box), axis=0) / np.ptp(corners(box), axis=0))
    side = max(1, min(int(PIECE_PX / ratio), PIECE_PX if is_aligned else WARP_PX))
    pieces = list(squares(box, side, cut=is_aligned))
    patches = [_resample(read, quad(piece), piece, is_aligned, kernel) for piece in pieces]
    whole = Patch.empty(box, patches[0].values.shape[2])
    for piece, patch in zip(pieces, patches, strict=True):
        whole.paste(box, patch, piece)
    return whole


def _resample(
    read: Callable[[Box], Patch], quad: Points, box: Box, is_aligned: bool, kernel: Resampling
) -> Patch:
    size = box[2] - box[0], box[3] - box[1]
    ratios = np.hypot(*(quad[[3, 1]] - quad[0]).T) / size
    around = box_around(quad, math.ceil(2 * ratios.max()) + 3)  # the kernels' reach
    patch, quad = read(around), quad - around[:2]
    if not patch.covered.any():
        return Patch.empty(box, patch.values.shape[2])

    def move(array: NDArray, kernel: Resampling) -> NDArray:
        image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
        if is_aligned:
            return np.array(image.resize(size, kernel, (*quad[0], *quad[2])))
        shrink = 1 if kernel == Resampling.NEAREST else max(1, ratios.min() / WARP_OVERSAMPLING)
        small = image.resize([round(side / shrink) for side in image.size], kernel)
        data = (quad * small.size / image.size).ravel().tolist()
        kernel = Resampling.BILINEAR if kernel == Resampling.BOX else kernel
        return np.array(small.transform(size, Image.Transform.QUAD, data, kernel))

    if patch.present.all():
        return Patch.of(np.atleast_3d(move(patch.values, kernel)), np.ones(size[::-1], bool))
    # With an alpha band, Pillow keeps no-data out of the colours beside it.
    values = move(np.dstack([patch.values, patch.present * np.uint8(255)]), kernel)
    covered = move(patch.covered.view(np.uint8), Resampling.NEAREST) > 0
    present = covered & (values[..., -1] >= MIN_WEIGHT)
    values[~present] = 0
    return Patch(values[..., :-1], present, covered)
