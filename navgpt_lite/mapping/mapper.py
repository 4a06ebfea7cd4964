"""Mapping an image of any size: overlapping tiles are drawn in batches, then stitched."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, product, tee

import numpy as np

from navgpt_lite.geo.nodata import Mask
from navgpt_lite.geo.scene import ImageSource, Scene, open_scene
from navgpt_lite.mapping.road_map import RoadMap
from navgpt_lite.mapping.stitching import stitch
from navgpt_lite.mapping.voting import View
from navgpt_lite.roads.drawer import Drawer
from navgpt_lite.roads.geometry import clip, from_segments, simplify, to_pieces
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.road import Line, Lines, Road
from navgpt_lite.roads.tile import Pixels
from navgpt_lite.terminal import log, track

Window = tuple[int, int, int, int]  # x0, y0, x1, y1 in scene pixels

PART_SHARE = 0.6  # of a side: a window that is too dense is drawn again as four such parts
MOST_DIVISIONS = 3


@dataclass(frozen=True)
class _Answer:
    window: Window
    drawing: Prediction
    valid: Mask  # which pixels of the window show ground


def map_roads(model: Drawer, image: ImageSource) -> RoadMap:
    """Map the roads of an image file, a PIL image or an array."""
    with open_scene(image, model.tile) as scene:
        return map_scene(model, scene)


def map_scene(drawer: Drawer, scene: Scene) -> RoadMap:
    """Map a scene. Memory holds one batch of tiles and the roads, never the whole image."""
    size_px = drawer.tile.size_px
    windows = tile_windows(scene.width, scene.height, size_px)
    views, unfinished = [], 0
    for answer in _answers(drawer, scene, track(windows, "Mapping tiles"), MOST_DIVISIONS):
        views.append(_as_view(answer))
        if not answer.drawing.complete:
            unfinished += 1
        elif answer.drawing.unlocated:
            return RoadMap(scene, answer.drawing)  # all that a presence model can say
    if unfinished:
        log.warning(
            f"The model ran out of tokens on {unfinished:,} part(s) of {scene.name}, so roads "
            "may be missing there. Train it for longer, or with a higher model.max_tokens."
        )
    lines, confidence = (views[0].roads, views[0].confidence) if len(views) == 1 else stitch(views)
    return RoadMap(scene, Prediction(list(map(Road, lines, confidence)), complete=not unfinished))


def tile_windows(width: int, height: int, size_px: int) -> list[Window]:
    """Cover a scene, row by row, with tiles that overlap by half or a little more."""

    def starts(extent: int) -> list[int]:
        last = max(0, extent - size_px)
        return np.linspace(0, last, math.ceil(2 * last / size_px) + 1).round().astype(int).tolist()

    return [
        (x, y, min(x + size_px, width), min(y + size_px, height))
        for y, x in product(starts(height), starts(width))
    ]


def _answers(
    drawer: Drawer, scene: Scene, windows: Iterable[Window], divisions: int
) -> Iterator[_Answer]:
    """Draw each window that shows ground, in parts where the model runs out of tokens."""
    read = ((box, *scene.read(*box[:2], box[2] - box[0], box[3] - box[1])) for box in windows)
    with_ground = ((window, pixels, valid) for window, pixels, valid in read if valid.any())
    for first in with_ground:
        # The drawer reads each tile as it needs it, so the progress bar follows its work.
        batch, shown = tee(chain([first], islice(with_ground, drawer.tile.batch_tiles - 1)))
        drawings = drawer.draw(_as_tile(pixels, drawer.tile.size_px) for _, pixels, _ in shown)
        for (window, _, valid), drawing in zip(batch, drawings, strict=True):
            parts = []
            if divisions and not drawing.complete:
                parts = list(_answers(drawer, scene, _quarters(window), divisions - 1))
            # Parts that find nothing do not outweigh the roads that the whole had begun.
            found = any(part.drawing.roads for part in parts)
            yield from parts if found else [_Answer(window, drawing, valid)]


def _quarters(window: Window) -> list[Window]:
    x0, y0, x1, y1 = window
    width, height = math.ceil(PART_SHARE * (x1 - x0)), math.ceil(PART_SHARE * (y1 - y0))
    return [(x, y, x + width, y + height) for y in (y0, y1 - height) for x in (x0, x1 - width)]


def _as_tile(pixels: Pixels, size_px: int) -> Pixels:
    """Fill a small window out with its mean colour, which keeps the scale and adds no roads."""
    height, width, _ = pixels.shape
    if height == width == size_px:
        return pixels
    tile = np.full((size_px, size_px, 3), pixels.mean(axis=(0, 1)), np.uint8)
    tile[:height, :width] = pixels
    return tile


def _as_view(answer: _Answer) -> View:
    drawn = answer.drawing.roads
    parts = [(part, r.confidence) for r in drawn for part in _on_ground(r.line, answer.valid)]
    origin = answer.window[:2]
    return View(answer.window, [part + origin for part, _ in parts], [sure for _, sure in parts])


def _on_ground(road: Line, valid: Mask) -> Lines:
    height, width = valid.shape
    parts = clip([road], (0, 0, width, height))
    if valid.all():
        return parts
    pieces, _ = to_pieces(parts, 1.0)
    x, y = pieces.mean(axis=1).astype(int).clip(0, (width - 1, height - 1)).T
    return parts if valid[y, x].all() else simplify(from_segments(pieces[valid[y, x]]), 1e-6)
