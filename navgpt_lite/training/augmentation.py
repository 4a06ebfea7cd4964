"""Other imagery, made from the tiles at hand: other colours, sharpness, scale and orientation.

With painting, also other landscapes and kinds of road.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from navgpt_lite.dataset import landscape
from navgpt_lite.roads.geometry import canonical, clip
from navgpt_lite.roads.topology import inherit
from navgpt_lite.roads.types import Line, Lines, Pixels, Road, Sample, lines_of

COLOUR_PROB, ZOOM_PROB, NEGATIVE_PROB = 0.6, 0.3, 0.1  # elsewhere, roads are darker than the ground
MAX_ZOOM = 1.8  # roads elsewhere are wider far more often than narrower
ENHANCEMENTS = {  # each one's factor is drawn from this range
    ImageEnhance.Color: (0.2, 1.8),
    ImageEnhance.Contrast: (0.6, 1.7),
    ImageEnhance.Sharpness: (0.0, 4.0),
}
GAMMA_SPREAD, CAST_SPREAD = 0.4, 0.2  # of the logarithm: for all bands, and for each
NEW_ROADS_PROB, MOTORWAY_PROB, RESURFACE_PROB, TINT_PROB = 0.3, 0.25, 0.1, 0.2
FARMLAND_PROB = 0.12
SHRINK_PROB, MIN_ZOOM = 0.12, 0.6  # which makes streets as narrow as tracks


class Augmentation:
    """One random augmentation of a tile, for its pixels and its label alike."""

    def __init__(
        self, sample: Sample, size_px: int, rng: np.random.Generator, paint: bool = False
    ) -> None:
        self.size_px = size_px
        zooms = rng.random() < ZOOM_PROB and not sample.unlocated  # such a road might be cut off
        self.zoom = MAX_ZOOM ** rng.random() if zooms else 1.0
        self.corner = rng.uniform(0, size_px - size_px / self.zoom, 2)
        self.mirrored, self.swapped = rng.random(2) < 0.5, rng.random() < 0.5
        self.recoloured = rng.random() < COLOUR_PROB
        self.negative = rng.random() < NEGATIVE_PROB
        self.factors = [rng.uniform(*limits) for limits in ENHANCEMENTS.values()]
        self.gammas = np.exp(rng.normal(0, GAMMA_SPREAD) + rng.normal(0, CAST_SPREAD, (3, 1)))
        paint = paint and not sample.unlocated
        if paint and not zooms and rng.random() < SHRINK_PROB:
            self.zoom = rng.uniform(MIN_ZOOM, 0.9)

        roads = [road.along(line) for road in sample.roads for line in self._moved(road.line)]
        lines = clip(lines_of(roads), (0, 0, size_px, size_px))
        self.painted: list[tuple[Lines, float | None]] = []  # lines, and a motorway's width
        self.tinted = paint and rng.random() < TINT_PROB
        self.farmland = lines if paint and rng.random() < FARMLAND_PROB else []
        self.paint_seed = rng.integers(2**63) if paint else 0
        if paint:
            lines, new = self._invent(lines, rng)
            lines, roads = lines + new, roads + [Road(line) for line in new]
        self.sample = replace(sample, roads=inherit(canonical(lines, size_px), roads))

    def pixels(self, pixels: Pixels) -> Pixels:
        size, rng = self.size_px, np.random.default_rng(self.paint_seed)
        if self.zoom < 1:  # the tile's reflections fill what lies beyond it
            pixels = np.pad(pixels[:-1, :-1], [(0, size), (0, size), (0, 0)], "symmetric")
        box = *self.corner, *(self.corner + size / self.zoom).clip(max=len(pixels))
        image = Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC, box)
        pixels = np.flip(np.asarray(image), tuple(np.flatnonzero(self.mirrored[::-1])))
        image = Image.fromarray(pixels.swapaxes(0, 1) if self.swapped else pixels)
        image = landscape.tint_ground(rng, image) if self.tinted else image
        image = landscape.paint_farmland(rng, image, self.farmland) if self.farmland else image
        for lines, motorway_px in self.painted:
            image = landscape.paint_roads(rng, image, lines, motorway_px)
        if self.recoloured:
            for enhancement, factor in zip(ENHANCEMENTS, self.factors, strict=True):
                image = enhancement(image).enhance(factor)
            curves = np.rint(255 * np.linspace(0, 1, 256) ** self.gammas)
            image = image.point(curves.astype(int).ravel().tolist())
        return np.array(ImageOps.invert(image) if self.negative else image)

    def _invent(self, real: Lines, rng: np.random.Generator) -> tuple[Lines, Lines]:
        """Choose what to paint. Return the real lines, which may gain junctions, and the new."""
        new: Lines = []
        if real and rng.random() < RESURFACE_PROB:
            self.painted.append((real, None))
        if rng.random() < NEW_ROADS_PROB:
            real, new = landscape.invent_roads(rng, real, self.size_px)
            self.painted += [(new, None)] if new else []
        elif rng.random() < MOTORWAY_PROB:
            new, width_px = landscape.invent_motorway(rng, real, self.size_px)
            self.painted += [(new, width_px)] if new else []
        return real, clip(new, (0, 0, self.size_px, self.size_px))

    def _moved(self, line: Line) -> Iterator[Line]:
        """Yield the line in its new place and, in a tile that is shrunk, its three reflections."""
        for reflected in np.ndindex(2, 2) if self.zoom < 1 else [(0, 0)]:
            moved = np.where(reflected, 2 * (self.size_px - 1) - line, line)
            moved = (moved - self.corner) * self.zoom
            moved = np.where(self.mirrored, self.size_px - moved, moved)
            yield moved[:, ::-1] if self.swapped else moved
