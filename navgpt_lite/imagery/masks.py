"""Road masks: which of a scene's pixels are road, and which are labelled at all."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL.Image import Resampling
from scipy import ndimage

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import apply
from navgpt_lite.imagery.mosaic import brightness, dilated
from navgpt_lite.imagery.patch import Box, Mask, Patch, corners, moved, overlap, resample, squares
from navgpt_lite.imagery.raster import BandChoice, Source, TileFolder, open_raster
from navgpt_lite.imagery.scene import BLOCK_PX, Scene

MAX_ROAD_SHARE, MAX_GREY_SHARE = 0.6, 0.3
MAX_CLASSES = 64  # a mask with more values is soft or noisy
MAX_CLASS_ID = 32  # a lower value is no shade of a brighter one
MIN_CLASS_SHARE, MIN_CLASS_PIXELS = 0.02, 16
# Shares of the brightest value: most of a class's noise, the faintest grey, and all of the noise.
NOISE, FAINT, SPREAD = 0.08, 0.15, 0.25


class RoadMask:
    """A mask file or a z/x/y folder of them. `road_values` says which of its classes are roads."""

    def __init__(self, path: Path, road_values: Sequence[str | int] | str = ()) -> None:
        self.source = open_raster(path, BandChoice())
        text = road_values if isinstance(road_values, str) else ",".join(map(str, road_values))
        self.colours = [self._colour(word) for word in text.replace(",", " ").split()]

    def _colour(self, word: str) -> NDArray[np.float32]:
        """Return the colour of a grey value, a palette index or #rrggbb."""
        if re.fullmatch(r"#[0-9a-fA-F]{6}", word):
            return np.array(list(bytes.fromhex(word[1:])), np.float32)
        if not re.fullmatch(r"-?\d+(\.\d+)?", word):
            raise UserError(f"--road-values takes numbers, or colours as '#ffff00', not {word}.")
        if (palette := self.source.palette) is None:
            return np.array([word], np.float32)
        is_listed = word.isdecimal() and int(word) < len(palette)
        return np.array(palette[int(word), :3] if is_listed else [np.nan], np.float32)

    def check_fits(self, scene: Scene) -> None:
        mask, image, crs = self.source, scene.source, self.source.grid.crs
        if self._is_georeferenced(scene):
            fits = scene.outline(crs).intersects(mask.grid.shape_to_map(mask.outline, crs))
        elif (fits := mask.size == image.size) and mask.declares_crs and image.declares_crs:
            own = corners((0, 0, *mask.size))
            shift_px = image.grid.from_grid(own, replace(mask.grid, crs=image.grid.crs)) - own
            fits = abs(shift_px).max() <= 0.5
        if not fits:
            raise UserError(
                f"the mask {_described(mask)}, but its image {_described(image)}. "
                "Export both on one grid."
            )

    def read(self, scene: Scene, box: Box) -> tuple[Mask, Mask]:
        """Return which scene pixels of `box` are road, however thin, and which are labelled."""
        grid = (self.source if self._is_georeferenced(scene) else scene.source).grid
        patch = resample(self._read, grid, scene.grid, moved(box, *scene.origin), Resampling.BOX)
        road = patch.values[..., 0] > 0
        if not self.colours and road.mean() > MAX_ROAD_SHARE:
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
            # Many masks declare their background as no-data.
            labelled = patch.covered & (patch.present | (brightness(patch.values) == 0))
            if (labelled != patch.covered).any() and self._has_no_background:
                labelled = patch.covered
            road = self._roads(patch.values, patch.present)[..., None] * np.uint8(255)
            whole.paste(box, Patch(road, labelled, patch.covered), part)
        return whole

    @cached_property
    def _has_no_background(self) -> bool:
        """Say whether all that is not drawn is no-data, as when lines are burnt into nothing."""
        outline, drawn = self.source.outline, 0
        for box in squares((0, 0, *self.source.size), BLOCK_PX, cut=True):
            if outline.intersects(shapely.box(*box)):
                patch = self.source.read(box)
                if not brightness(patch.values)[patch.present].all():
                    return False
                drawn += patch.present.sum()
        return 0 < drawn < (1 - MAX_ROAD_SHARE) * outline.area

    def _roads(self, values: NDArray, present: Mask) -> Mask:
        """Return the pixels of the named colours or, with none named, of the mask's only class."""
        name, palette, is_lossy = self.source.name, self.source.palette, self.source.is_lossy
        if self.colours:
            within = SPREAD * 255 if is_lossy else 0
            return present & np.any([_near(values, one, within) for one in self.colours], axis=0)
        if palette is not None and brightness(values)[present].all():  # no black, so index 0 is it
            present = present & ~_near(values, palette[0, :3], 0)
        level = np.where(present, brightness(values), 0)
        lit = values[level > 0]
        if (lit == lit[:1]).all() and not is_lossy:
            return level > 0
        peak = float(max(level.max(), 128 if is_lossy else 0))  # what is fainter in a JPEG is noise
        is_noisy = is_lossy or len(_counted(lit)[0]) > MAX_CLASSES
        if is_noisy and np.mean(abs(level / peak - 0.5) < 0.5 - FAINT) > MAX_GREY_SHARE:
            raise UserError(
                f"{name} is not a road mask: it has many shades, like a photograph. "
                "Check which files are the images and which the masks."
            )
        if len(classes := _classes(values, level, peak, is_noisy)) > 1:
            shares = [_near(values, one, SPREAD * peak * is_noisy).mean() for one in classes]
            names = list(map(self._name, classes))
            listing = ", ".join(map("{} ({:.1%})".format, names, shares))
            raise UserError(
                f"{name} holds several classes: {listing}. Say which are roads, as "
                f"`--road-values '{names[np.argmin(shares)]}'`, with commas between several."
            )
        return level > peak / 2

    def _name(self, colour: NDArray) -> str:
        is_grey = self.source.palette is None and (colour == colour[0]).all()
        return f"{colour[0]:g}" if is_grey else "#" + bytes(colour.astype(np.uint8)).hex()


def _classes(values: NDArray, level: NDArray, peak: float, is_noisy: bool) -> list[NDArray]:
    """Return the colours that fill areas of their own, where shades of an edge do not."""
    highest = ndimage.maximum_filter(level, 5).astype(np.float32)  # an edge fades within 5 px
    if not is_noisy:
        is_id = (level == 1) & (peak > 1) | (level >= 1) & (peak <= MAX_CLASS_ID)
        colours, counts = _counted(values[(level > 0) & (level == highest) | is_id])
        return list(colours[(counts >= MIN_CLASS_PIXELS) | (1 < peak <= MAX_CLASS_ID)])
    # JPEG tints the black beside a colour, but only faintly and in one band.
    is_lit = (level > SPREAD * peak) | (values.mean(axis=2) > FAINT * peak)
    classes, noise = [], NOISE * peak
    is_core = is_lit & (level >= highest - noise)
    min_size = max(MIN_CLASS_PIXELS, MIN_CLASS_SHARE * is_core.sum())
    while len(cores := values[is_core]) >= min_size:
        bins, counts = _counted((cores / (2 * noise)).round())
        fullest = cores[_near(cores, bins[counts.argmax()] * 2 * noise, 1.01 * noise)]
        centre = np.quantile(fullest, 0.5, axis=0, method="lower")
        if _near(cores, centre, noise).sum() < max(min_size, 0.3 * len(cores)):
            break  # soft values are spread more thinly than a class's noise
        classes.append(centre)
        # It also tints the edge of a coloured class, and that tint is no class of its own.
        is_core &= ~dilated(is_core & _near(values, centre, SPREAD * peak))
    return classes


def _near(values: NDArray, colour: NDArray, within: float) -> Mask:
    return brightness(abs(values - colour.astype(np.float32))) <= within


def _counted(colours: NDArray) -> tuple[NDArray, NDArray]:
    keys = colours @ 2.0 ** (16 * np.arange(colours.shape[1]))  # far quicker than unique rows
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    return colours[first], counts


def _described(source: Source) -> str:
    x, y = np.sort(apply(source.transform, corners((0, 0, *source.size))).T)
    place = f"covers x {x[0]:.9g} to {x[-1]:.9g}, y {y[0]:.9g} to {y[-1]:.9g}"
    return "{} is {} x {} px and {}".format(source.name, *source.size, place)
