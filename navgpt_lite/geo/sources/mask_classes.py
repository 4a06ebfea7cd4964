"""Which of a mask's values are road: 0/1 or 0/255, grey, RGB or palette, JPEG noise and all."""

import re
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from navgpt_lite.errors import UserError
from navgpt_lite.geo.nodata import Mask
from navgpt_lite.geo.patch import Patch
from navgpt_lite.geo.sources.source import Source

MAX_GREY_SHARE = 0.3
GREY = (0.15, 0.85)  # of the brightest value
LOWEST_LOSSY_PEAK = 128  # anything fainter in a JPEG is noise
MAX_CLASSES = 64  # a mask with more values is soft or noisy
MAX_CLASS_ID = 32  # a lower value is no shade of a brighter one
EDGE_PX = 5  # the side of the square in which an edge fades
NOISE, SPREAD = 0.08, 0.25  # of the brightest value: around a class's colour, and all of its noise
MIN_CLASS_SHARE, MIN_CLASS_PIXELS = 0.02, 16
MIN_CLUSTER_SHARE = 0.3  # of the pixels left over; soft values are spread more thinly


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
        cores = values[(brightness > GREY[0] * peak) & (brightness >= highest - NOISE * peak)]
        return _clusters(cores, peak)
    is_id = (brightness == 1) & (peak > 1) | (brightness >= 1) & (peak <= MAX_CLASS_ID)
    colours, counts = _count(values[(brightness > 0) & (brightness == highest) | is_id])
    return list(colours[(counts >= MIN_CLASS_PIXELS) | (1 < peak <= MAX_CLASS_ID)])


def _clusters(colours: NDArray, peak: float) -> list[NDArray]:
    """Return the centres of the tight clusters among noisy colours, the largest first."""
    centres, least = [], max(MIN_CLASS_PIXELS, MIN_CLASS_SHARE * len(colours))
    while len(colours) >= least:
        bins, counts = _count((colours / (2 * NOISE * peak)).round())
        fullest = _matching(
            colours, [bins[counts.argmax()] * 2 * NOISE * peak], 1.01 * NOISE * peak
        )
        centre = np.quantile(colours[fullest], 0.5, axis=0, method="lower")
        if _matching(colours, [centre], NOISE * peak).sum() < max(
            least, MIN_CLUSTER_SHARE * len(colours)
        ):
            break
        centres.append(centre)
        colours = colours[~_matching(colours, [centre], SPREAD * peak)]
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
    return (
        f"{colour[0]:g}"
        if (colour == colour[0]).all()
        else "#" + bytes(colour.astype(np.uint8)).hex()
    )
