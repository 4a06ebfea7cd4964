"""The unit of work: a square of ground that any worker can draw by itself."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from navgpt_lite.files import replacing
from navgpt_lite.imagery.scene import Mask, Scene, on_valid_ground
from navgpt_lite.mapping.seams import REACH_SHARE, stitch
from navgpt_lite.roads.geometry import Box, clip, from_shapely, split_at_junctions, to_shapely
from navgpt_lite.roads.topology import as_parts_of, connect, drop_stubs, inherit, join_dead_ends
from navgpt_lite.roads.types import (
    Lines,
    Pixels,
    Point,
    Prediction,
    Predictor,
    Prompt,
    Road,
    Roads,
    WindowGrid,
    lines_of,
)

PixelBox = tuple[int, int, int, int]


@dataclass(frozen=True)
class Window:
    box: PixelBox  # what the model sees, in scene pixels
    core: Box  # the ground that it answers for: up to the seams, midway through the overlaps

    @classmethod
    def whole(cls, box: PixelBox) -> Self:
        return cls(box, box)

    @property
    def size(self) -> tuple[int, int]:
        return self.box[2] - self.box[0], self.box[3] - self.box[1]


def cover(
    area: shapely.Geometry, extent: PixelBox, origin: tuple[int, int], grid: WindowGrid
) -> list[Window]:
    """Return the windows that map `area`, row by row, each no larger than its share needs.

    They start on the grid, on which the scene's corner lies at `origin`, and end within `extent`.
    """
    axes = [_Axis(extent[axis], extent[axis + 2], origin[axis], grid) for axis in (0, 1)]
    across, down = seams = [axis.seams() for axis in axes]
    cells = set()
    for bounds in shapely.bounds(shapely.get_parts(area)).reshape(-1, 2, 2):
        columns, rows = (np.searchsorted(seams[a][1:-1], bounds[:, a]).tolist() for a in (0, 1))
        cells |= set(product(range(rows[0], rows[1] + 1), range(columns[0], columns[1] + 1)))
    windows = []
    for row, column in sorted(cells):
        core = across[column], down[row], across[column + 1], down[row + 1]
        if (share := shapely.clip_by_rect(area, *core)).area:
            (x0, x1), (y0, y1) = (axes[a].around(*share.bounds[a::2]) for a in (0, 1))
            windows.append(Window((x0, y0, x1, y1), core))
    return windows


@dataclass(frozen=True)
class _Axis:
    start: int
    stop: int
    origin: int
    grid: WindowGrid

    def seams(self) -> list[float]:
        """Return the edges of the windows' cores. What fits in one window is not cut."""
        span, overlap = self.grid.stride_px * self.grid.max_strides, self.grid.overlap_px
        fits = self.stop - self._snap(self.start, self.grid.stride_px) <= span + overlap
        starts = range(self._snap(self.start, span) + span, self.stop - overlap, span)
        return [self.start, *([] if fits else np.add(starts, overlap / 2).tolist()), self.stop]

    def around(self, low: float, high: float) -> tuple[int, int]:
        """Return the least window that sees a stretch and half an overlap on each side of it."""
        stride, overlap = self.grid.stride_px, self.grid.overlap_px
        first = self._snap(max(self.start, low - overlap / 2), stride)
        strides = max(1, math.ceil((min(self.stop, high + overlap / 2) - first - overlap) / stride))
        return first, min(self.stop, first + strides * stride + overlap)

    def _snap(self, place: float, step: int) -> int:
        return int((place + self.origin) // step) * step - self.origin


@dataclass(frozen=True, eq=False)
class ChunkRoads:
    """What a model drew on a chunk. A file caches it until the whole map is written."""

    core: Box  # the part of the scene that it answers for
    roads: Roads  # in the scene's pixels, running on past the seams
    unseen: Lines  # stretches of known roads that the imagery does not show
    unfinished: int = 0  # windows on which the model ran out of tokens
    unlocated: bool = False
    faults: list[str] = field(default_factory=list)  # why images of a mosaic were left out

    def save(self, path: Path) -> None:
        record = vars(self) | {"roads": [vars(road) for road in self.roads]}
        with replacing(path) as draft:
            draft.write_text(json.dumps(record, default=lambda array: array.tolist()))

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


CACHE_VERSION = 2
PART_SHARE = 0.6  # of a side: a tile that is too dense is drawn again as four such parts
MAX_DIVISIONS = 3
COLOUR_STEP = 61  # pixels from one sample of the mean colour to the next
SEEN_CONFIDENCE = 0.5  # the model has not detected a known road that it rates lower


@dataclass(frozen=True, eq=False)
class Chunk:
    """Everything is in the scene's pixels."""

    scene: Scene
    window: Window
    area: shapely.Geometry  # the part of the window that is to be mapped
    known: Lines = field(default_factory=list)
    start: Point | None = None
    in_mosaic: bool = False  # an image that cannot be read is then a fault, and not the end

    def key(self, model_fingerprint: str) -> str:
        """Return a name that changes with anything that the drawing depends on."""
        imagery = self.scene.fingerprint_of(self.window.box)
        facts = CACHE_VERSION, model_fingerprint, imagery, self.window, self.area.wkt
        shapes = b"".join(shapely.to_wkb(to_shapely(self.known)))
        return hashlib.sha256(repr(facts).encode() + shapes).hexdigest()[:32]

    def draw(self, model: Predictor) -> ChunkRoads:
        """Draw the chunk's windows in one batch, and join them."""
        windows = [self.window]
        if not is_tile(self.scene):
            windows = cover(self.area, self.window.box, self.scene.origin, model.windows)
        drawer = _ChunkDrawer(self, model)
        roads = drawer.joined(windows, MAX_DIVISIONS)
        unseen = clip(drawer.unseen, self.window.core)
        roads = _within(roads, self.area)
        return ChunkRoads(
            self.window.core, roads, unseen, drawer.unfinished, drawer.unlocated, drawer.faults
        )


def is_tile(scene: Scene) -> bool:
    return max(scene.width, scene.height) <= scene.tile.size_px


class _ChunkDrawer:
    """A chunk's pixels, and what the model has said about them besides its roads."""

    def __init__(self, chunk: Chunk, model: Predictor) -> None:
        self.chunk, self.model, self.tile_px = chunk, model, model.tile.size_px
        self.faults: list[str] = []
        self.pixels, self.valid_mask = chunk.scene.read(
            *chunk.window.box[:2], *chunk.window.size, self.faults if chunk.in_mosaic else None
        )
        self.unseen: Lines = []
        self.unfinished, self.unlocated = 0, False

    def joined(self, windows: list[Window], divisions: int) -> Roads:
        shown = [window for window in windows if self._valid(window.box).any()]
        images = (self._image(window.box) for window in shown)
        answers = self.model.draw(images, map(self._prompt, shown)) if shown else []
        drawn = [self._roads(*pair, divisions) for pair in zip(shown, answers, strict=True)]
        cores = [window.core for window in shown]
        return list(chain(*stitch(zip(cores, drawn, strict=True), self.tile_px)))

    def _roads(self, window: Window, answer: Prediction, divisions: int) -> Roads:
        corner, seen = np.array(window.box[:2]), answer.seen or []
        self.unlocated |= answer.unlocated and answer.complete
        faint = [road.line + corner for road in seen if road.confidence < SEEN_CONFIDENCE]
        self.unseen += clip(faint, window.core)
        if not answer.complete:
            unfinished = self.unfinished
            # Parts that find nothing do not outweigh the roads that the whole had begun.
            can_divide = divisions and max(window.size) <= self.tile_px
            if can_divide and (parts := self.joined(_quarters(window.box), divisions - 1)):
                return parts
            self.unfinished = unfinished + 1
        roads = [road.along(road.line + corner) for road in answer.roads]
        is_caption = is_tile(self.chunk.scene) and window == self.chunk.window
        if self.model.windows.max_strides == 1 and not is_caption:
            roads = self._connected(roads)
        return as_parts_of(self._on_valid_pixels(lines_of(roads), window.box), roads)

    def _connected(self, roads: Roads) -> Roads:
        """Make a network of the loose lines of a model that draws single tiles."""
        snap_px = REACH_SHARE * self.tile_px
        if not self.model.labels.overpasses:
            return inherit(connect(lines_of(roads), snap_px), roads)
        joined = join_dead_ends(split_at_junctions(lines_of(roads)), snap_px)
        return inherit(drop_stubs(joined, snap_px), roads)

    def _on_valid_pixels(self, lines: Lines, box: PixelBox) -> Lines:
        valid = self._valid(box)
        xs, ys = (np.flatnonzero(valid.any(axis=axis)) + box[axis] for axis in (0, 1))
        bounds = xs[0], ys[0], xs[-1] + 1, ys[-1] + 1
        if self._valid(bounds).all():  # as it mostly is, and this is many times quicker
            return clip(lines, bounds)
        return on_valid_ground(lines, valid, box[:2])

    def _place(self, box: PixelBox) -> tuple[slice, slice]:
        left, top = self.chunk.window.box[:2]
        return np.s_[box[1] - top : box[3] - top, box[0] - left : box[2] - left]

    def _valid(self, box: PixelBox) -> Mask:
        return self.valid_mask[self._place(box)]

    def _padded(self, array: NDArray, box: PixelBox) -> NDArray:
        part = array[self._place(box)]
        short = [(0, max(0, self.tile_px - side)) for side in part.shape[:2]]
        return np.pad(part, short + [(0, 0)] * (part.ndim - 2))

    def _image(self, box: PixelBox) -> Pixels:
        """Return at least a tile. No-data gets the mean colour, which shows no road."""
        image, valid = self._padded(self.pixels, box), self._padded(self.valid_mask, box)
        if not valid.all():
            image[~valid] = image.reshape(-1, 3)[np.flatnonzero(valid)[::COLOUR_STEP]].mean(0)
        return image

    def _prompt(self, window: Window) -> Prompt:
        (left, top, *_), start = window.box, self.chunk.start
        known = [line - (left, top) for line in self._on_valid_pixels(self.chunk.known, window.box)]
        at = start and (start[0] - left, start[1] - top)
        return Prompt(known, at, self._padded(self.valid_mask, window.box))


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
