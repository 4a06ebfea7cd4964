"""The unit of work: a square of ground that any worker can draw by itself."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from navgpt_lite.files import replacing
from navgpt_lite.imagery.scene import Scene, on_valid_ground
from navgpt_lite.mapping.seams import REACH_SHARE, stitch
from navgpt_lite.roads.geometry import (
    Box,
    Points,
    clip,
    from_shapely,
    to_shapely,
)
from navgpt_lite.roads.topology import as_parts_of, connect, inherit
from navgpt_lite.roads.types import (
    Lines,
    Point,
    Prediction,
    Predictor,
    Prompt,
    Road,
    Roads,
    WindowGrid,
    lines_of,
)

CACHE_VERSION = 3
PART_SHARE = 0.6  # of a side: a tile that is too dense is drawn again as four such parts
MAX_DIVISIONS = 3
COLOUR_STEP = 61  # pixels from one sample of the mean colour to the next
SEEN_CONFIDENCE = 0.5  # the model has not detected a known road that it rates lower

PixelBox = tuple[int, int, int, int]


@dataclass(frozen=True)
class Window:
    box: PixelBox  # what the model sees, in scene pixels
    core: Box  # the ground that it answers for: up to the seams, midway through the overlaps

    @property
    def size(self) -> tuple[int, int]:
        return self.box[2] - self.box[0], self.box[3] - self.box[1]


def cover(
    area: shapely.Geometry, extent: PixelBox, origin: tuple[int, int], grid: WindowGrid
) -> list[Window]:
    """Return the windows that map `area`, row by row, each no larger than its share needs.

    They start on the grid, on which the scene's corner lies at `origin`, and end within `extent`.
    """
    (start, stop), stride, overlap = np.reshape(extent, (2, 2)), grid.stride_px, grid.overlap_px
    span = stride * grid.max_strides

    def snap(point: Points, step: int) -> Points:
        return (point + origin) // step * step - origin

    def seams(axis: int) -> list[float]:
        """Return the edges of the windows' cores. What fits in one window is not cut."""
        fits = stop[axis] - snap(start, stride)[axis] <= span + overlap
        inner = np.arange(snap(start, span)[axis] + span, stop[axis] - overlap, span) + overlap / 2
        return [extent[axis], *([] if fits else inner.tolist()), extent[axis + 2]]

    across, down, cells, windows = seams(0), seams(1), set[tuple[int, int]](), []
    for bounds in shapely.bounds(shapely.get_parts(area)):
        left, right = np.searchsorted(across[1:-1], bounds[::2])
        top, bottom = np.searchsorted(down[1:-1], bounds[1::2])
        cells.update(product(range(top, bottom + 1), range(left, right + 1)))
    for row, column in sorted(cells):
        core = across[column], down[row], across[column + 1], down[row + 1]
        if (share := shapely.clip_by_rect(area, *core)).area:
            # The window sees its share, and half an overlap on each side of it.
            low, high = np.reshape(share.bounds, (2, 2))
            first = snap(np.maximum(start, low - overlap / 2), stride)
            strides = np.ceil((np.minimum(stop, high + overlap / 2) - first - overlap) / stride)
            last = np.minimum(stop, first + strides.clip(1) * stride + overlap)
            windows.append(Window(tuple(np.append(first, last).astype(int).tolist()), core))
    return windows


@dataclass(eq=False)
class ChunkRoads:
    """What a model drew on a chunk. A file caches it until the whole map is written."""

    core: Box  # the part of the scene that it answers for
    roads: Roads = field(default_factory=list)  # running on past the seams
    unseen: Lines = field(default_factory=list)  # stretches of known roads that it did not detect
    complete: bool = True  # False: it ran out of tokens somewhere
    unlocated: bool = False
    faults: list[str] = field(default_factory=list)  # why images of a mosaic were left out

    def save(self, path: Path | None) -> Self:
        if path and not self.faults:
            record = vars(self) | {"roads": [vars(road) for road in self.roads]}
            with replacing(path) as draft:
                draft.write_text(json.dumps(record, default=lambda array: array.tolist()))
        return self

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return None if there is no such file, or a power cut has left only a part of it."""
        try:
            record = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        roads = [Road(**road | {"line": np.array(road["line"])}) for road in record["roads"]]
        unseen = list(map(np.array, record["unseen"]))
        return cls(**record | {"core": tuple(record["core"]), "roads": roads, "unseen": unseen})


@dataclass(frozen=True, eq=False)
class Chunk:
    """Everything is in the scene's pixels."""

    scene: Scene
    window: Window
    area: shapely.Geometry  # the part of the window that is to be mapped
    known: Lines
    start: Point | None = None
    skips_faults: bool = False  # an image that cannot be read counts as no-data, and is named

    def key(self, model_fingerprint: str) -> str:
        """Return a name that changes with anything that the drawing depends on."""
        imagery = self.scene.fingerprint_of(self.window.box)
        facts = CACHE_VERSION, model_fingerprint, imagery, self.window, self.area.wkt
        shapes = b"".join(shapely.to_wkb(to_shapely(self.known)))
        return hashlib.sha256(repr(facts).encode() + shapes).hexdigest()[:32]

    def draw(self, model: Predictor) -> ChunkRoads:
        """Draw the chunk's windows in one batch, and join them."""
        windows, drawer = [self.window], _ChunkDrawer(self, model)
        if not is_tile(self.scene):
            windows = cover(self.area, self.window.box, self.scene.origin, model.windows)
        roads = _within(drawer.joined(windows, MAX_DIVISIONS), self.area)
        return replace(drawer.found, roads=roads, unseen=clip(drawer.unseen, self.window.core))


def is_tile(scene: Scene) -> bool:
    return max(scene.width, scene.height) <= scene.tile.size_px


class _ChunkDrawer:
    """A chunk's pixels, and what the model has said about them besides its roads."""

    def __init__(self, chunk: Chunk, model: Predictor) -> None:
        self.chunk, self.model, self.tile_px = chunk, model, model.tile.size_px
        self.found, self.unseen = ChunkRoads(chunk.window.core), Lines()
        skipped = self.found.faults if chunk.skips_faults else None
        self.pixels, self.valid = chunk.scene.read(
            *chunk.window.box[:2], *chunk.window.size, skipped
        )

    def joined(self, windows: list[Window], divisions: int) -> Roads:
        shown = [window for window in windows if self._cut(self.valid, window).any()]
        images = map(self._image, shown)
        answers = self.model.draw(images, map(self._prompt, shown)) if shown else []
        drawn = [self._roads(*pair, divisions) for pair in zip(shown, answers, strict=True)]
        cores = [window.core for window in shown]
        return list(chain(*stitch(zip(cores, drawn, strict=True), self.tile_px)))

    def _roads(self, window: Window, answer: Prediction, divisions: int) -> Roads:
        corner, seen = np.array(window.box[:2]), answer.seen or []
        self.found.unlocated |= answer.unlocated and answer.complete
        faint = [road.line + corner for road in seen if road.confidence < SEEN_CONFIDENCE]
        self.unseen += clip(faint, window.core)
        if not answer.complete:
            # Parts that find nothing do not outweigh the roads that the whole had begun.
            can_divide = divisions and max(window.size) <= self.tile_px
            if can_divide and (parts := self.joined(_quarters(window.box), divisions - 1)):
                return parts
            self.found.complete = False
        roads = [road.along(road.line + corner) for road in answer.roads]
        is_caption = is_tile(self.chunk.scene) and window == self.chunk.window
        if self.model.windows.max_strides == 1 and not is_caption:  # its lines are loose
            roads = inherit(connect(lines_of(roads), REACH_SHARE * self.tile_px), roads)
        return as_parts_of(self._on_imagery(lines_of(roads), window), roads)

    def _on_imagery(self, lines: Lines, window: Window) -> Lines:
        valid = self._cut(self.valid, window)
        xs, ys = (np.flatnonzero(valid.any(axis=axis)) + window.box[axis] for axis in (0, 1))
        left, top, right, bottom = bounds = xs[0], ys[0], xs[-1] + 1, ys[-1] + 1
        if np.count_nonzero(valid) == (right - left) * (bottom - top):  # a plain rectangle
            return clip(lines, bounds)
        return on_valid_ground(lines, valid, window.box[:2])

    def _cut(self, array: NDArray, window: Window) -> NDArray:
        """Return a window's part of the chunk's pixels or mask, padded to at least a tile."""
        left, top, right, bottom = np.subtract(window.box, self.chunk.window.box[:2] * 2)
        part = array[top:bottom, left:right]
        short = [(0, max(0, self.tile_px - side)) for side in part.shape[:2]]
        return np.pad(part, short + [(0, 0)] * (part.ndim - 2))

    def _image(self, window: Window) -> NDArray[np.uint8]:
        """No-data gets the mean colour, which shows no road."""
        image, valid = self._cut(self.pixels, window), self._cut(self.valid, window)
        if not valid.all():
            image[~valid] = image.reshape(-1, 3)[np.flatnonzero(valid)[::COLOUR_STEP]].mean(0)
        return image

    def _prompt(self, window: Window) -> Prompt:
        (left, top, *_), start = window.box, self.chunk.start
        known = [line - (left, top) for line in self._on_imagery(self.chunk.known, window)]
        at = start and (start[0] - left, start[1] - top)
        return Prompt(known, at, self._cut(self.valid, window))


def _quarters(box: PixelBox) -> list[Window]:
    def halves(low: int, high: int) -> list[tuple[int, int, float, float]]:
        side, middle = math.ceil(PART_SHARE * (high - low)), (low + high) / 2
        return [(low, low + side, low, middle), (high - side, high, middle, high)]

    return [
        Window((x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3]))
        for y, x in product(halves(*box[1::2]), halves(*box[::2]))
    ]


def _within(roads: Roads, area: shapely.Geometry) -> Roads:
    lines = to_shapely(lines_of(roads))
    shapely.prepare(area)
    return [
        part
        for road, line, inside in zip(roads, lines, shapely.covers(area, lines), strict=True)
        for part in ([road] if inside else map(road.along, from_shapely(line & area)))
        if len(part.line) > 1
    ]
