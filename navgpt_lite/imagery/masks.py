"""Road masks: which of a scene's pixels are road, and which are labelled at all."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL.Image import Resampling
from scipy import ndimage

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import apply
from navgpt_lite.imagery.mosaic import dilated
from navgpt_lite.imagery.patch import Box, Mask, Patch, corners, moved, overlap, resample, squares
from navgpt_lite.imagery.raster import Source, TileFolder
from navgpt_lite.imagery.scene import Scene, open_source
from navgpt_lite.roads.types import TileSpec

MAX_GREY_SHARE = 0.3
GREY = (0.15, 0.85)  # of the brightest value
LOWEST_LOSSY_PEAK = 128  # anything fainter in a JPEG is noise
MAX_CLASSES = 64  # a mask with more values is soft or noisy
MAX_CLASS_ID = 32  # a lower value is no shade of a brighter one
EDGE_PX = 5  # the side of the square in which an edge fades
NOISE, SPREAD = 0.08, 0.25  # of the brightest value: around a class's colour, and all of its noise
MIN_CLASS_SHARE, MIN_CLASS_PIXELS = 0.02, 16
MIN_CLUSTER_SHARE = 0.3  # of the pixels left over; soft values are spread more thinly
MAX_ROAD_SHARE = 0.6
MAX_SHIFT_PX = 0.5
SEARCH_PX = 1024


def parse_values(values: Sequence[str | int] | str | int, mask: Source) -> NDArray[np.float64]:
    """Return grey values, palette indices and #rrggbb colours as rows of three."""
    text = str(values) if isinstance(values, str | int) else ",".join(map(str, values))
    colours: list[Sequence[float]] = []
    for word in text.replace(",", " ").split():
        if re.fullmatch(r"#[0-9a-fA-F]{6}", word):
            colours.append(list(bytes.fromhex(word[1:])))
        elif not re.fullmatch(r"-?\d+(\.\d+)?", word):
            raise UserError(f"--road-values takes numbers, or colours as '#ffff00', not {word}.")
        elif mask.palette is None:
            colours.append([float(word)] * 3)
        elif word.isdecimal() and int(word) < len(mask.palette):
            colours.append(mask.palette[int(word), :3].tolist())
        else:
            colours.append([np.nan] * 3)
    return np.reshape(colours, (-1, 3)).astype(float)


def find_roads(patch: Patch, colours: NDArray[np.float64], mask: Source) -> Mask:
    """Return the pixels of the named colours or, with none named, of the mask's only class."""
    values = patch.values
    if len(colours):
        return patch.present & _matching(values, colours, SPREAD * 255 if mask.is_lossy else 0)
    drawn = patch.present
    if mask.palette is not None and _brightness(values)[drawn].all():
        drawn = drawn & (values != mask.palette[0, :3]).any(axis=2)  # no black, so index 0 is it
    brightness = np.where(drawn, _brightness(values), 0)
    lit = values[brightness > 0]
    if (lit == lit[:1]).all() and not mask.is_lossy:
        return brightness > 0
    peak = float(max(brightness.max(), LOWEST_LOSSY_PEAK if mask.is_lossy else 0))
    is_noisy = mask.is_lossy or len(_count(lit)[0]) > MAX_CLASSES
    greys = (brightness > GREY[0] * peak) & (brightness < GREY[1] * peak)
    if is_noisy and greys.mean() > MAX_GREY_SHARE:
        raise UserError(
            f"{mask.name} is not a road mask: it has many shades, like a photograph. "
            "Check which files are the images and which the masks."
        )
    classes = _classes(values, brightness, peak, is_noisy)
    if len(classes) > 1:
        shares = [_matching(values, [one], SPREAD * peak * is_noisy).mean() for one in classes]
        names = [_name(one, mask) for one in classes]
        listing = ", ".join(f"{n} ({share:.1%})" for n, share in zip(names, shares, strict=True))
        raise UserError(
            f"{mask.name} holds several classes: {listing}. Say which are roads, as "
            f"`--road-values '{names[np.argmin(shares)]}'`, with commas between several."
        )
    return brightness > peak / 2


def _classes(values: NDArray, brightness: NDArray, peak: float, is_noisy: bool) -> list[NDArray]:
    """Return the colours that fill areas of their own, where shades of an edge do not."""
    highest = ndimage.maximum_filter(brightness, EDGE_PX).astype(np.float32)
    if is_noisy:
        # JPEG tints the black beside a colour, but only faintly and in one band.
        is_lit = (brightness > SPREAD * peak) | (values.mean(axis=2) > GREY[0] * peak)
        return _clusters(values, is_lit & (brightness >= highest - NOISE * peak), peak)
    is_id = (brightness == 1) & (peak > 1) | (brightness >= 1) & (peak <= MAX_CLASS_ID)
    colours, counts = _count(values[(brightness > 0) & (brightness == highest) | is_id])
    return list(colours[(counts >= MIN_CLASS_PIXELS) | (1 < peak <= MAX_CLASS_ID)])


def _clusters(values: NDArray, is_core: Mask, peak: float) -> list[NDArray]:
    """Return the centres of the tight clusters among the cores' colours, the largest first."""
    centres, noise = [], NOISE * peak
    minimum = max(MIN_CLASS_PIXELS, MIN_CLASS_SHARE * is_core.sum())
    while len(colours := values[is_core]) >= minimum:
        bins, counts = _count((colours / (2 * noise)).round())
        fullest = _matching(colours, [bins[counts.argmax()] * 2 * noise], 1.01 * noise)
        centre = np.quantile(colours[fullest], 0.5, axis=0, method="lower")
        size = _matching(colours, [centre], noise).sum()
        if size < max(minimum, MIN_CLUSTER_SHARE * len(colours)):
            break
        centres.append(centre)
        # JPEG tints the edge of a coloured class, and that tint is no class of its own.
        is_core = is_core & ~dilated(is_core & _matching(values, [centre], SPREAD * peak))
    return centres


def _brightness(values: NDArray) -> NDArray:
    return reduce(np.maximum, np.moveaxis(values, -1, 0))


def _matching(values: NDArray, colours: Sequence[NDArray] | NDArray, within: float) -> Mask:
    distances = (_brightness(abs(values - np.float32(colour))) for colour in colours)
    return reduce(np.logical_or, (distance <= within for distance in distances))


def _count(colours: NDArray) -> tuple[NDArray, NDArray]:
    keys = colours @ 2.0 ** (16 * np.arange(colours.shape[1]))  # far quicker than unique rows
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    return colours[first], counts


def _name(colour: NDArray, mask: Source) -> str:
    if mask.palette is not None and (found := (mask.palette[:, :3] == colour).all(axis=1)).any():
        return str(found.argmax())
    is_grey = (colour == colour[0]).all()
    return f"{colour[0]:g}" if is_grey else "#" + bytes(colour.astype(np.uint8)).hex()


class RoadMask:
    """A mask file or a z/x/y folder of them. `road_values` says which of its classes are roads."""

    def __init__(self, path: Path, road_values: Sequence[str | int] | str | int = ()) -> None:
        self.source = open_source(path, TileSpec())
        self.colours = parse_values(road_values, self.source)

    def check_fits(self, scene: Scene) -> None:
        mask, image = self.source, scene.source
        if self._is_georeferenced(scene):
            crs = mask.grid.crs
            fits = scene.outline(crs).intersects(mask.grid.shape_to_map(mask.outline, crs))
        elif mask.size != image.size:
            raise UserError(
                f"the mask {mask.name} is {mask.size[0]} x {mask.size[1]} px, but its image "
                f"{image.name} is {image.size[0]} x {image.size[1]}. Export both on one grid."
            )
        else:
            own = corners((0, 0, *mask.size))
            shift = image.grid.from_grid(own, replace(mask.grid, crs=image.grid.crs)) - own
            are_placed = mask.declares_crs and image.declares_crs
            fits = not are_placed or abs(shift).max() <= MAX_SHIFT_PX
        if not fits:
            raise UserError(
                f"the mask {mask.name} covers {_extent(mask)}, but its image {image.name} covers "
                f"{_extent(image)}. Export both on one grid."
            )

    def read(self, scene: Scene, box: Box) -> tuple[Mask, Mask]:
        """Return which scene pixels of `box` are road, however thin, and which are labelled."""
        grid = (self.source if self._is_georeferenced(scene) else scene.source).grid
        patch = resample(self._read, grid, scene.grid, moved(box, *scene.origin), Resampling.BOX)
        road = patch.values[..., 0] > 0
        if not len(self.colours) and road.mean() > MAX_ROAD_SHARE:
            raise UserError(
                f"{self.source.name} marks {road.mean():.0%} of the image as road, so it looks "
                "inverted. Save roads bright on black, or name their value, as `--road-values 0`."
            )
        return road, patch.present

    def _is_georeferenced(self, scene: Scene) -> bool:
        """Say whether the mask is placed by its own georeferencing, and not pixel for pixel."""
        is_tiled = any(isinstance(one, TileFolder) for one in (self.source, scene.source))
        return is_tiled and bool(self.source.grid.crs and scene.crs)

    def _read(self, box: Box) -> Patch:
        whole = Patch.empty(box, 1)
        if part := overlap(box, (0, 0, *self.source.size)):
            patch = self.source.read(part)
            labelled = patch.present
            if not labelled.all():  # many masks declare their background, 0, as no-data
                is_background = ~patch.values.any(axis=2)
                labelled = patch.covered & (labelled | is_background)
                if (labelled != patch.covered).any() and self._has_no_background:
                    labelled = patch.covered
            road = find_roads(patch, self.colours, self.source)
            whole.paste(box, Patch(road[..., None] * np.uint8(255), labelled, patch.covered), part)
        return whole

    @cached_property
    def _has_no_background(self) -> bool:
        """Say whether all that is not drawn is no-data, as when lines are burnt into nothing."""
        whole, drawn = (0, 0, *self.source.size), 0
        for square in squares(whole, SEARCH_PX):
            if self.source.outline.intersects(shapely.box(*square)):
                patch = self.source.read(overlap(square, whole) or whole)
                if not patch.values[patch.present].any(axis=1).all():
                    return False
                drawn += patch.present.sum()
        return 0 < drawn < (1 - MAX_ROAD_SHARE) * self.source.outline.area


def _extent(source: Source) -> str:
    x, y = np.sort(apply(source.transform, corners((0, 0, *source.size))).T)
    return f"x {x[0]:.9g} to {x[-1]:.9g}, y {y[0]:.9g} to {y[-1]:.9g}"
