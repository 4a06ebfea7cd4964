"""Several images read as one in RGB bytes on a grid, each with its own value range and no-data."""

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

# Telling no-data from white roofs and black shadows.
#
# Many scenes are padded with plain white or black and do not say so, while a declared no-data
# value of 0 is also reached in shadow. So shape decides, on a grid of cells: no-data is a solid
# area that is declared, or very large, or fairly large and on the image's border. In an image that
# marks its no-data itself, only declared areas count.

CELL_PX = 8
SOLID_CELLS = 3  # the side of the smallest solid square, wider than a road
BORDER_AREA_CELLS = 8 * 8
INLAND_AREA_CELLS = 18 * 18
CONTEXT_PX = 18 * CELL_PX  # how far around a window to look, to see the size of such an area
BLANK_LEVELS = 2  # JPEG noise on plain white or black
FRINGE_CELLS = 3
FRINGE_LEVELS = 24  # JPEG ringing and resampling at the edge of no-data

_SOLID = np.ones((SOLID_CELLS, SOLID_CELLS), bool)


def blankness(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return how many levels each pixel of (..., bands) is from plain white or black."""
    bands = np.moveaxis(pixels, -1, 0)
    return np.minimum(reduce(np.maximum, bands), 255 - reduce(np.minimum, bands))


def valid_mask(pixels: NDArray[np.uint8], declared: Mask, outside: Mask, exact: bool) -> Mask:
    """Return which pixels are imagery. With `exact`, fill has no noise: it is 0 or 255."""
    bands, invalid = np.moveaxis(pixels, -1, 0), outside
    for levels in reduce(np.maximum, bands), 255 - reduce(np.minimum, bands):
        levels = (np.sign(levels) * 255 if exact else levels) * ~outside
        invalid = invalid | _find_nodata(levels, declared, outside)
    return ~invalid


def has_blank_cell(pixels: NDArray[np.uint8], outside: Mask) -> bool:
    """Say quickly whether there can be any no-data but for what is `outside`."""
    corners = blankness(pixels[::CELL_PX, ::CELL_PX]) <= BLANK_LEVELS
    rows, columns = np.nonzero(corners & ~cells(outside))
    tiled = pixels.reshape(len(corners), CELL_PX, -1, CELL_PX, pixels.shape[2])
    return bool((blankness(tiled[rows, :, columns]) <= BLANK_LEVELS).all(axis=(1, 2)).any())


def cells(mask: Mask) -> Mask:
    """Return the cells in which every pixel is set. The mask's sides are whole cells."""
    height, width = (side // CELL_PX for side in mask.shape)
    rows = np.logical_and.reduce(mask.reshape(height, CELL_PX, -1), axis=1)
    return np.logical_and.reduce(rows.reshape(height, width, CELL_PX), axis=2)


def _find_nodata(levels: NDArray[np.uint8], declared: Mask, outside: Mask) -> Mask:
    """Return the no-data pixels of one colour, given each pixel's distance from it in `levels`."""
    beyond = cells(outside)
    solid = ndimage.binary_opening(cells(levels <= BLANK_LEVELS), _SOLID) & ~beyond
    if not solid.any():
        return outside
    areas, count = ndimage.label(solid)
    size = np.bincount(areas.ravel())
    on_border = np.bincount(areas[ndimage.binary_dilation(beyond)], minlength=count + 1) > 0
    empty = size >= np.where(on_border, BORDER_AREA_CELLS, INLAND_AREA_CELLS)
    empty[areas[cells(declared)]] = True
    near = ndimage.binary_dilation(empty[areas] & solid, _SOLID, FRINGE_CELLS)
    blank = near.repeat(CELL_PX, 0).repeat(CELL_PX, 1) & (levels <= BLANK_LEVELS)
    # Ringing lies between blank pixels, whereas a shadow only lies beside them.
    return outside | (~dilated(~dilated(blank)) & (levels <= FRINGE_LEVELS))


def dilated(mask: Mask) -> Mask:
    """Grow a mask by 3 px on each side, ten times as fast as scipy does."""
    grown = mask.copy()
    for view, step in product((grown, grown[::-1], grown.T, grown.T[::-1]), (1, 2)):
        view[step:] |= view[:-step]
    return grown


ValueRange = tuple[float, float]  # the values shown as black and white

SAMPLE_WINDOWS = 6  # along each side
SAMPLE_WINDOW_PX = 128
SEARCH_PX = 1024
GREY_PENALTY = 3  # grey lies on top only of colour that is over this many times too coarse
RANGE_PERCENTILES = (0.5, 99.5)
FAR_SPANS = 8  # a value this many ranges beyond the range is not a measurement
HIGHEST_NEGATIVE_FILL = -999.0
MIN_SHARE_IN_RANGE = 0.5
MIN_SHARE_OF_RANGE = 1 / 8


class Mosaic:
    """Reads `sources` on `grid`, and takes their value range from within `extent` of it."""

    def __init__(self, sources: Sequence[Source], grid: Grid, extent: Box, tile: TileSpec) -> None:
        self.tile = tile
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
        top, *below = sorted(near, key=self._rank) or self.groups[:1]
        pixels, valid = top.read(box, skipped)
        for group in below:
            # A sliver of fill is too small to count as no-data, but must not hide imagery.
            blank = blankness(pixels) <= BLANK_LEVELS
            if (holes := ~valid | blank if group.channels >= top.channels else ~valid).any():
                under, shown = group.read(box, skipped)
                shown &= holes
                pixels[shown], valid = under[shown], valid | shown
        return pixels, valid

    def _rank(self, group: "AlignedImages") -> tuple[float, float, bool]:
        """Return what is lowest for the image on top: colour, then sharpness, then 8 bits."""
        own_m = round(max(group.sources[0].pixel_m or [1]), 2)
        useful_m = max(own_m, self.tile.resolution_m or 0)
        return useful_m * (GREY_PENALTY if group.channels == 1 else 1), own_m, group.is_deep


class AlignedImages:
    """Images that share one pixel grid and do not overlap, read as if they were one file.

    Resampling, the value range and no-data all see across the joins, so an image that was cut into
    parts gives the very pixels that it gave whole.
    """

    def __init__(self, sources: Sequence[Source], grid: Grid, extent: Box, tile: TileSpec) -> None:
        self.sources, self.grid, self.extent, self.trained = sources, grid, extent, tile.value_range
        self.own_grid, self.is_deep = sources[0].grid, sources[0].dtype != np.uint8
        others = [self.own_grid.from_grid(np.zeros((1, 2)), s.grid)[0] for s in sources[1:]]
        starts = np.round([(0, 0), *others]).astype(int)
        self.boxes = np.hstack([starts, starts + [source.size for source in sources]])
        self.channels = sources[0].channels
        self._ranges: dict[int, ValueRange | None] = {}

    def read(self, box: Box, skipped: list[str] | None) -> tuple[Pixels, Mask]:
        read = partial(self._paste, as_bytes=True, skipped=skipped)
        # Look further around only if something blank is near enough to matter.
        for margin in (FRINGE_CELLS + 1, CONTEXT_PX // CELL_PX):
            left, top, right, bottom = box_around(corners(box) / CELL_PX, margin)
            around = left * CELL_PX, top * CELL_PX, right * CELL_PX, bottom * CELL_PX
            patch = resample(read, self.own_grid, self.grid, around, Resampling.BICUBIC)
            if not has_blank_cell(patch.values, ~patch.covered):
                valid = patch.covered
                break
        else:
            outside, shades = ~patch.covered, patch.values
            if is_declared := self._declares_nodata(around):
                shades = patch.present[..., None] * np.uint8(128)  # all else is imagery
            exact = self.is_deep or is_declared
            valid = valid_mask(shades, ~patch.present & ~outside, outside, exact)
            if self.is_deep:
                patch.values[~valid] = 0
        asked = slices(box, around)
        pixels = patch.values[asked]
        return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels.copy(), valid[asked]

    @cached_property
    def value_range(self) -> ValueRange | None:
        """The dataset's range if it suits the imagery, and otherwise the imagery's own."""
        chosen = _fitting_range(self.trained, self._sample(self.boxes)) if self.is_deep else None
        if self.trained and chosen and chosen != self.trained:
            log.warning(
                f"{self.sources[0].name} holds values from {chosen[0]:g} to {chosen[1]:g}, unlike "
                f"the dataset's {self.trained[0]:g} to {self.trained[1]:g}, so it is scaled by its "
                "own."
            )
        return chosen

    @property
    def own_range(self) -> ValueRange | None:
        return _measure_range(self._sample(self.boxes)) if self.is_deep else None

    def _sample(self, boxes: NDArray) -> NDArray[np.float64]:
        """Return valid values from windows spread over some of `self.boxes`."""
        whole = box_around(boxes.reshape(-1, 2))
        extent = box_around(self.own_grid.from_grid(corners(self.extent), self.grid).round())
        left, top, right, bottom = area = overlap(whole, extent) or whole
        width, height = min(SAMPLE_WINDOW_PX, right - left), min(SAMPLE_WINDOW_PX, bottom - top)
        xs = np.unique(np.linspace(left, right - width, SAMPLE_WINDOWS, dtype=int)).tolist()
        ys = np.unique(np.linspace(top, bottom - height, SAMPLE_WINDOWS, dtype=int)).tolist()
        read = partial(self._paste, as_bytes=False, skipped=[])
        values = _valid_values([read((x, y, x + width, y + height)) for y, x in product(ys, xs)])
        for square in squares(area, SEARCH_PX):
            if len(values):
                break
            values = _valid_values([read(square)])  # the data lies between the windows
        return values

    def _declares_nodata(self, box: Box) -> bool:
        own = box_around(self.own_grid.from_grid(corners(box), self.grid))
        with suppress(UserError):  # a damaged file is reported by the read that needs it
            return any(self.sources[index].declares_nodata for index in touching(self.boxes, own))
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
            if not patch.present.all():
                patch.values[~patch.present] = 0
            return patch
        if len(self.sources) > 1 and index not in self._ranges:  # it may be of another bit depth
            self._ranges[index] = _fitting_range(self.value_range, self._sample(self.boxes[index]))
        return _stretched(patch, self._ranges.get(index, self.value_range))


def touching(boxes: NDArray, box: Box) -> list[int]:
    """Return the indices of the (n, 4) `boxes` that overlap `box`."""
    return np.flatnonzero(((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2])).all(1)).tolist()


def _valid_values(windows: list[Patch]) -> NDArray[np.float64]:
    """Return the values in sample windows, without no-data and without undeclared fill."""
    values = np.concatenate([[], *(w.values[w.present].ravel() for w in windows)])
    values = values[values != 0]
    for extreme in (values.min(), values.max()) if len(values) else ():
        rest = values[values != extreme]
        if len(rest) and _is_fill(extreme, rest, windows):
            values = rest
    return values


def _measure_range(values: NDArray[np.float64]) -> ValueRange | None:
    """Return the values to show as black and white, or None if there are none."""
    if not len(values):
        return None
    low, high = map(float, np.percentile(values, RANGE_PERCENTILES))
    return (low, high) if low < high else (low - abs(low), low + abs(low))


def _fitting_range(wanted: ValueRange | None, values: NDArray[np.float64]) -> ValueRange | None:
    """Return `wanted`, unless it would burn `values` out or leave them all dark."""
    own = _measure_range(values)
    if not (wanted and own):
        return wanted or own
    low, high = wanted
    inside = np.mean((values >= low) & (values <= high))
    fits = inside >= MIN_SHARE_IN_RANGE and own[1] - low >= MIN_SHARE_OF_RANGE * (high - low)
    return wanted if fits else own


def _stretched(patch: Patch, value_range: ValueRange | None) -> Patch:
    """Stretch deep imagery to bytes. Only what may be fill becomes plain black or white."""
    values, (low, high) = patch.values, value_range or (0.0, 255.0)
    first = values[..., 0].astype(np.float64)
    flat = reduce(np.logical_and, np.moveaxis(values == values[..., :1], -1, 0))
    far = (first < min(low, HIGHEST_NEGATIVE_FILL + 1)) | (first > high + FAR_SPANS * (high - low))
    present = patch.present & ~(flat & far)
    inside = np.nan_to_num(values.clip(low, high), nan=low).astype(np.float32)
    pixels = np.rint((inside - low) / (high - low) * 255).astype(np.uint8).clip(1, 254)
    pixels[flat & (first > high)] = 255
    pixels[flat & (first == 0) | ~present] = 0
    return Patch(pixels, present, patch.covered)


def _is_fill(value: float, rest: NDArray[np.float64], windows: list[Patch]) -> bool:
    """Say whether the lowest or highest value lies far from the rest, or covers a solid area."""
    low, high = np.percentile(rest, RANGE_PERCENTILES)
    if max(low - value, value - high) > FAR_SPANS / 2 * (high - low):
        return True
    filled = ((window.values == value).all(axis=2) for window in windows)
    erode = partial(ndimage.minimum_filter, size=SOLID_CELLS * CELL_PX, mode="constant")
    return any(erode(mask).any() for mask in filled if mask.any())
