"""Several images read as one, in RGB bytes on a grid, each with its own value range and no-data.

Many scenes are padded with plain white or black and do not say so, while a declared no-data value
of 0 is also reached in shadow. So shape decides, on a grid of cells: no-data is a solid area that
is declared, or very large, or fairly large and on the image's border. In an image that marks its
no-data itself, only declared areas count.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property, partial, reduce
from itertools import count, product

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL.Image import Resampling
from scipy import ndimage

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import Grid
from navgpt_lite.imagery.patch import (
    Box,
    Mask,
    Patch,
    box_around,
    corners,
    moved,
    overlap,
    resample,
    slices,
    squares,
)
from navgpt_lite.imagery.raster import Source
from navgpt_lite.roads.types import Pixels, TileSpec
from navgpt_lite.terminal import log

ValueRange = tuple[float, float]  # the values shown as black and white

GREY_PENALTY = 3  # grey lies on top only of colour that is over this many times too coarse
SAMPLE_WINDOWS, SAMPLE_PX = 6, 128  # the windows along each side from which a range is measured
RANGE_PERCENTILES = (0.5, 99.5)
FAR_SPANS = 8  # a value this many ranges beyond the range is not a measurement
CELL_PX = 8
SOLID = np.ones((3, 3), bool)  # the smallest solid square of cells, wider than a road
BORDER_CELLS, INLAND_CELLS = 8, 18  # the side of the smallest area that is undeclared no-data
BLANK_LEVELS = 2  # JPEG noise on plain white or black
FRINGE_CELLS, FRINGE_LEVELS = 3, 24  # JPEG ringing and resampling at the edge of no-data


class Mosaic:
    """Reads `sources` on `grid`, and takes their value range from within `extent` of it."""

    def __init__(self, sources: Sequence[Source], grid: Grid, extent: Box, tile: TileSpec) -> None:
        outlines = np.array([grid.shape_from_grid(s.outline.envelope, s.grid) for s in sources])
        tree = shapely.STRtree(shapely.buffer(outlines, -0.01, join_style="mitre"))
        keys: list[Hashable] = []
        members = defaultdict(list)
        # Each image joins the first group of its kind in which it overlaps no other.
        for index, source in enumerate(sources):
            kind = source.grid.lattice, source.dtype, source.channels
            taken = {keys[i] for i in tree.query(tree.geometries[index], "intersects") if i < index}
            keys.append(next((kind, n) for n in count() if (kind, n) not in taken))
            members[keys[-1]].append(source)
        groups = {key: AlignedImages(own, grid, extent, tile) for key, own in members.items()}
        self.groups, self.bounds = [groups[key] for key in keys], shapely.bounds(outlines)

    def read(self, box: Box, skipped: list[str] | None) -> tuple[Pixels, Mask]:
        """Return a box's pixels and which are valid."""
        near = dict.fromkeys(self.groups[index] for index in touching(self.bounds, box))
        top, *below = sorted(near, key=lambda group: group.rank) or self.groups[:1]
        pixels, valid = top.read(box, skipped)
        for group in below:
            # A sliver of fill is too small to count as no-data, but must not hide imagery.
            holes = ~valid | _is_blank(pixels) if group.channels >= top.channels else ~valid
            if holes.any():
                under, shown = group.read(box, skipped)
                shown &= holes
                pixels[shown], valid = under[shown], valid | shown
        return pixels, valid


class AlignedImages:
    """Images that share one pixel grid and do not overlap, read as if they were one file.

    Resampling, the value range and no-data all see across the joins, so an image that was cut into
    parts gives the very pixels that it gave whole.
    """

    def __init__(self, sources: Sequence[Source], grid: Grid, extent: Box, tile: TileSpec) -> None:
        first = sources[0]
        self.sources, self.grid, self.extent, self.trained = sources, grid, extent, tile.value_range
        self.own_grid, self.channels, self.is_deep = first.grid, first.channels, first.dtype != "u1"
        others = [first.grid.from_grid(np.zeros((1, 2)), s.grid)[0] for s in sources[1:]]
        starts = np.round([(0, 0), *others]).astype(int)
        self.boxes = np.hstack([starts, starts + [source.size for source in sources]])
        own_m = round(max(first.pixel_m or [1]), 2)
        useful_m = max(own_m, tile.resolution_m or 0) * (GREY_PENALTY if self.channels == 1 else 1)
        self.rank = useful_m, own_m, self.is_deep  # the lowest lies on top
        self._has_white_nodata = all(source.nodata == 255 for source in sources)
        self._ranges: dict[int, ValueRange | None] = {}

    def read(self, box: Box, skipped: list[str] | None) -> tuple[Pixels, Mask]:
        read = partial(self._paste, as_bytes=True, skipped=skipped)
        # Look further around only if a cell near enough to matter is blank.
        for margin in (FRINGE_CELLS + 1, INLAND_CELLS):
            left, top, right, bottom = box_around(corners(box) / CELL_PX, margin)
            around = left * CELL_PX, top * CELL_PX, right * CELL_PX, bottom * CELL_PX
            patch = resample(read, self.own_grid, self.grid, around, Resampling.BICUBIC)
            valid = patch.covered
            if not _has_blank_cell(patch):
                break
        else:
            valid = ~_find_nodata(patch, self._declares_nodata(around), self.is_deep)
            if self.is_deep:
                patch.values[~valid] = 0
        if self._has_white_nodata:  # specks of it are imagery, and were read as black
            patch.values[valid & ~patch.present] = 255
        asked = slices(box, around)
        pixels = patch.values[asked]
        return pixels.repeat(3, axis=2) if self.channels == 1 else pixels.copy(), valid[asked]

    def _declares_nodata(self, box: Box) -> bool:
        near = touching(self.boxes, box_around(self.own_grid.from_grid(corners(box), self.grid)))
        with suppress(UserError):  # a damaged file is reported by the read that needs it
            return any(self.sources[index].declares_nodata for index in near)
        return False

    def _paste(self, box: Box, as_bytes: bool, skipped: list[str] | None) -> Patch:
        whole = Patch.empty(box, self.channels, np.uint8 if as_bytes else self.sources[0].dtype)
        for index in touching(self.boxes, box):
            own = tuple(self.boxes[index].tolist())
            part = overlap(box, own) or box
            try:
                patch = self.sources[index].read(moved(part, -own[0], -own[1]))
                whole.paste(box, self._to_bytes(patch, index) if as_bytes else patch, part)
            except UserError as error:
                if skipped is None or not self.sources[index].is_file:
                    raise
                if str(error) not in skipped:
                    skipped.append(str(error))
        return whole

    def _to_bytes(self, patch: Patch, index: int) -> Patch:
        if not self.is_deep:
            patch.values[~patch.present] = 0
            return patch
        if len(self.sources) > 1 and index not in self._ranges:  # it may be of another bit depth
            self._ranges[index] = self.fitting_range(self.value_range, self.boxes[index])
        return _stretched(patch, self._ranges.get(index, self.value_range))

    @cached_property
    def value_range(self) -> ValueRange | None:
        chosen = self.fitting_range(self.trained, self.boxes)
        if self.trained and chosen and chosen != self.trained:
            log.warning(
                f"{self.sources[0].name} holds values from {chosen[0]:g} to {chosen[1]:g}, not the "
                f"dataset's {self.trained[0]:g} to {self.trained[1]:g}, so it is scaled by its own."
            )
        return chosen

    def fitting_range(self, wanted: ValueRange | None, boxes: NDArray) -> ValueRange | None:
        """Return the range of some of `self.boxes`, unless `wanted` suits them. None: 8 bits."""
        if not self.is_deep or not len(values := self._sample(boxes)):
            return wanted if self.is_deep else None
        low, high = map(float, np.percentile(values, RANGE_PERCENTILES))
        own = (low, high) if low < high else (low - abs(low), low + abs(low))
        black, white = wanted or own
        is_clipped = np.mean((values >= black) & (values <= white)) < 1 / 2
        is_dark = own[1] - black < (white - black) / 8
        return own if is_clipped or is_dark else (black, white)

    def _sample(self, boxes: NDArray) -> NDArray[np.float64]:
        """Return valid values from windows spread over some of `self.boxes`."""
        whole = box_around(boxes.reshape(-1, 2))
        extent = box_around(self.own_grid.from_grid(corners(self.extent), self.grid).round())
        left, top, right, bottom = area = overlap(whole, extent) or whole
        width, height = min(SAMPLE_PX, right - left), min(SAMPLE_PX, bottom - top)
        xs = np.unique(np.linspace(left, right - width, SAMPLE_WINDOWS, dtype=int)).tolist()
        ys = np.unique(np.linspace(top, bottom - height, SAMPLE_WINDOWS, dtype=int)).tolist()
        read = partial(self._paste, as_bytes=False, skipped=[])
        values = _valid_values([read((x, y, x + width, y + height)) for y, x in product(ys, xs)])
        between = (_valid_values([read(square)]) for square in squares(area, 8 * SAMPLE_PX))
        return values if len(values) else next(filter(len, between), values)


def touching(boxes: NDArray, box: Box) -> list[int]:
    """Return the indices of the (n, 4) `boxes` that overlap `box`."""
    return np.flatnonzero(((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2])).all(1)).tolist()


def _valid_values(windows: list[Patch]) -> NDArray[np.float64]:
    """Return the values of imagery. An extreme is fill if it lies far off or covers an area."""
    values = np.concatenate([[], *(w.values[w.present].ravel() for w in windows)])
    values = values[values != 0]
    erode = partial(ndimage.minimum_filter, size=len(SOLID) * CELL_PX, mode="constant")
    for extreme in (values.min(), values.max()) if len(values) else ():
        if len(rest := values[values != extreme]):
            low, high = np.percentile(rest, RANGE_PERCENTILES)
            is_far = max(low - extreme, extreme - high) > FAR_SPANS / 2 * (high - low)
            areas = filter(np.any, ((window.values == extreme).all(axis=2) for window in windows))
            values = rest if is_far or any(erode(area).any() for area in areas) else values
    return values


def _stretched(patch: Patch, value_range: ValueRange | None) -> Patch:
    """Stretch deep imagery to bytes. Only what may be fill becomes plain black or white."""
    values, (low, high) = patch.values, value_range or (0.0, 255.0)
    first = values[..., 0].astype(np.float64)
    flat = reduce(np.logical_and, np.moveaxis(values == values[..., :1], -1, 0))
    far = (first < min(low, -998)) | (first > high + FAR_SPANS * (high - low))  # as -999 or -9999
    present = patch.present & ~(flat & far)
    inside = np.nan_to_num(values.clip(low, high), nan=low).astype(np.float32)
    pixels = np.rint((inside - low) / (high - low) * 255).astype(np.uint8).clip(1, 254)
    pixels[flat & (first > high)] = 255
    pixels[flat & (first == 0) | ~present] = 0
    return Patch(pixels, present, patch.covered)


def _find_nodata(patch: Patch, is_declared: bool, is_deep: bool) -> Mask:
    """Return which pixels are not imagery. The patch's sides are whole cells."""
    found, beyond = ~patch.covered, _cells(~patch.covered)
    shades = patch.present[..., None] * np.uint8(128) if is_declared else patch.values
    for levels in brightness(shades), brightness(~shades):  # how far from black, and from white
        if is_declared or is_deep:  # such fill has no noise
            levels = np.sign(levels) * 255
        levels = levels * patch.covered
        solid = ndimage.binary_opening(_cells(levels <= BLANK_LEVELS), SOLID) & ~beyond
        if not solid.any():
            continue
        areas, count = ndimage.label(solid)
        on_border = np.bincount(areas[ndimage.binary_dilation(beyond)], minlength=count + 1) > 0
        empty = np.bincount(areas.ravel()) >= np.where(on_border, BORDER_CELLS, INLAND_CELLS) ** 2
        empty[areas[_cells(patch.covered & ~patch.present)]] = True
        near = ndimage.binary_dilation(empty[areas] & solid, SOLID, FRINGE_CELLS)
        blank = near.repeat(CELL_PX, 0).repeat(CELL_PX, 1) & (levels <= BLANK_LEVELS)
        # Ringing lies between blank pixels, whereas a shadow only lies beside them.
        found |= ~dilated(~dilated(blank)) & (levels <= FRINGE_LEVELS)
    return found


def brightness(values: NDArray) -> NDArray:
    """Return each pixel's highest band, far sooner than `max` over the last axis does."""
    return reduce(np.maximum, np.moveaxis(values, -1, 0))


def _is_blank(pixels: NDArray[np.uint8]) -> Mask:
    return np.minimum(brightness(pixels), brightness(~pixels)) <= BLANK_LEVELS


def _has_blank_cell(patch: Patch) -> bool:
    """Say quickly whether there can be no-data in the image, trying each cell's corner first."""
    might_be = _is_blank(patch.values[::CELL_PX, ::CELL_PX]) & ~_cells(~patch.covered)
    tiled = patch.values.reshape(len(might_be), CELL_PX, -1, CELL_PX, patch.values.shape[2])
    return bool(_is_blank(tiled.swapaxes(1, 2)[might_be]).all(axis=(1, 2)).any())


def _cells(mask: Mask) -> Mask:
    """Return the cells in which every pixel is set."""
    rows = np.logical_and.reduce(mask.reshape(-1, CELL_PX, mask.shape[1]), axis=1)
    return np.logical_and.reduce(rows.reshape(len(rows), -1, CELL_PX), axis=2)


def dilated(mask: Mask) -> Mask:
    """Grow a mask by 3 px on each side, ten times as fast as scipy does."""
    grown = mask.copy()
    for view, step in product((grown, grown[::-1], grown.T, grown.T[::-1]), (1, 2)):
        view[step:] |= view[:-step]
    return grown
