"""Mapping a tile, a scene or a country: chunks are drawn once each, and joined at their seams."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.special import expit, logit

from navgpt_lite.files import replacing
from navgpt_lite.imagery.scene import Scene, on_valid_ground
from navgpt_lite.mapping.road_map import RoadMap
from navgpt_lite.mapping.seams import REACH_SHARE, PixelBox, Window, cover, stitch
from navgpt_lite.roads.conflation import REACH_M, Junctions, KnownLines, conflate
from navgpt_lite.roads.geometry import Box, clip, degrees, ends, from_shapely, to_shapely
from navgpt_lite.roads.topology import as_parts_of, components, connect, inherit
from navgpt_lite.roads.types import Lines, Prediction, Predictor, Prompt, Road, Roads, lines_of
from navgpt_lite.terminal import counted, log, track
from navgpt_lite.vectors.export import SceneRoads

MARGIN_SHARE = 0.25  # of a tile: no seam or known road changes a road from further away
USUAL_TILE_M = 224.0  # of imagery whose scale is unknown
# Platt scaling of the pointer's confidence: its slope, and its bias without and with a known map.
# Fitted on Massachusetts training scenes. A model's manifest may hold its own.
CALIBRATION = 2.5, -0.45, 0.05
CLICK_REACHES = 2  # how far from a traced road its start may be
CACHE_VERSION = 3
PART_SHARE = 0.6  # of a side: a tile that is too dense is drawn again as four such parts
MAX_DIVISIONS = 3
COLOUR_STEP = 61  # pixels from one sample of the mean colour to the next
SEEN_CONFIDENCE = 0.5  # the model has not detected a known road that it rates lower

OnStep = Callable[[float], object]  # told the share that is done, and may raise to stop


def is_tile(scene: Scene) -> bool:
    return max(scene.width, scene.height) <= scene.tile.size_px


def pixel_metres(scene: Scene) -> float:
    return scene.pixel_m or USUAL_TILE_M / scene.tile.size_px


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
    start: tuple[float, float] | None = None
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


class _ChunkDrawer:
    """A chunk's pixels, and what the model has said about them besides its roads."""

    def __init__(self, chunk: Chunk, model: Predictor) -> None:
        self.chunk, self.model, self.tile_px = chunk, model, model.tile.size_px
        self.found, self.unseen = ChunkRoads(chunk.window.core), Lines()
        corner, skipped = chunk.window.box[:2], self.found.faults if chunk.skips_faults else None
        self.pixels, self.valid = chunk.scene.read(*corner, *chunk.window.size, skipped)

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


@dataclass(eq=False)
class Mapper:
    """A model and a scene. Everything is in the scene's pixels."""

    model: Predictor
    scene: Scene
    known: Roads | None = None
    min_confidence: float = 0
    other_ways: Sequence[Road] = ()  # such as paths and railways, which are not to be proposed

    def __post_init__(self) -> None:
        self.unseen: Roads = []  # known roads that the model did not detect when it last drew
        self.known_lines, self._overpasses = self.lines_with([]), self.model.labels.overpasses
        self._drawn: dict[Window, ChunkRoads] = {}
        # A chunk is one large window or, of a model that draws single tiles, one batch of them.
        strides, side = self.model.windows.max_strides, math.isqrt(self.scene.tile.batch_tiles)
        self.windows = self._cover(self.scene.footprint, strides if strides > 1 else side)

    def chunk(self, window: Window, known: KnownLines | None = None) -> Chunk:
        box, known = shapely.box(*window.box), known or self.known_lines
        return Chunk(self.scene, window, self.scene.footprint & box, known.level_in(box))

    def roads(self, box: PixelBox | None = None, on_step: OnStep = lambda _: None) -> RoadMap:
        """Return the scene's roads, or their parts within `box`. No chunk is drawn twice."""
        windows = self.windows
        if box:
            near = shapely.box(*box).buffer(MARGIN_SHARE * self.scene.tile.size_px)
            windows = [window for window in windows if near.intersects(shapely.box(*window.core))]
        for window in track([w for w in windows if w not in self._drawn], "Mapping"):
            on_step(len(self._drawn) / len(self.windows))
            self._drawn[window] = self.chunk(window).draw(self.model)
        chunks = [self._drawn[window] for window in windows]
        parts = list(self.network(chunks))
        roads = [road for part in parts for road in part.roads]
        if box:
            roads = as_parts_of(clip(lines_of(roads), box), roads)
        return RoadMap(replace(parts[0], roads=roads), box, any(one.unlocated for one in chunks))

    def network(self, drawn: Iterable[ChunkRoads]) -> Iterator[SceneRoads]:
        """Join the chunks of `windows`, in order, and yield roads as soon as they are whole.

        With known roads, all the new ones come as one part.
        """
        unseen: Lines = []
        junctions: Junctions = {}
        unfinished = left_out = 0

        def cores() -> Iterator[tuple[Box, Roads]]:
            nonlocal unfinished
            for chunk in drawn:
                unseen.extend(chunk.unseen)
                unfinished += not chunk.complete
                yield chunk.core, chunk.roads

        batches: Iterable[Roads] = stitch(cores(), self.scene.tile.size_px)
        if self.known is not None:
            roads, junctions = conflate(list(chain(*batches)), self.known_lines, self._overpasses)
            batches, self.unseen = [roads], self.known_lines.mostly_among(unseen)
        for batch in batches:
            roads = list(map(self._calibrated, batch))
            kept = [road for road in roads if road.confidence >= self.min_confidence]
            left_out += len(roads) - len(kept)
            yield SceneRoads(self.scene, kept, self.known, junctions, self.unseen)
        if left_out:
            cut_off = _reachable(roads, junctions) & set(kept) - _reachable(kept, junctions)
            loss = f" That cuts {len(cut_off):,} of the others off from the known map."
            log.info(
                f"Left out {counted(left_out, 'road')} of {self.scene.name} with a confidence "
                f"under {self.min_confidence:g}.{loss if self.known else ''}"
            )
        if unfinished:
            log.warning(
                f"The model ran out of tokens on parts of {self.scene.name}, so roads may be "
                "missing there. Train it for longer, or with more model.max_tokens."
            )

    def trace(self, start: tuple[float, float], joined_to: Lines | None = None) -> Roads:
        """Return the road through `start`, ending on the known roads and on `joined_to`.

        It runs to the next junction on each side, or as far as a few tiles show it.
        """
        if not self.scene.footprint.intersects(here := shapely.Point(start)):
            return []
        # Half a stride each way, with the overlaps, makes a window of two strides.
        near = here.buffer(self.model.windows.stride_px / 2) & self.scene.footprint
        (window,) = self._cover(near, max_strides=self.scene.width + self.scene.height)
        others = self.lines_with(joined_to or [])
        drawn = replace(self.chunk(window, others), start=start).draw(self.model).roads
        roads = conflate(drawn, others, self._overpasses).roads
        tree = shapely.STRtree(to_shapely(lines_of(roads)))
        nearest = tree.query_nearest(here, CLICK_REACHES * others.reach_px, all_matches=False)
        return [self._calibrated(roads[number]) for number in nearest]

    def lines_with(self, more: Lines) -> KnownLines:
        """Return the known roads and `more`, for other roads to be joined to."""
        reach_px = max(REACH_M / pixel_metres(self.scene), REACH_SHARE * self.scene.tile.size_px)
        return KnownLines([*(self.known or []), *map(Road, more)], reach_px, self.other_ways)

    def _cover(self, area: shapely.Geometry, max_strides: int) -> list[Window]:
        scene, grid = self.scene, replace(self.model.windows, max_strides=max_strides)
        if is_tile(scene):
            return [Window(whole := (0, 0, scene.width, scene.height), whole)]
        context = grid.overlap_px // 2 if scene.aoi else 0  # imagery goes on beyond an area
        extent = -context, -context, scene.width + context, scene.height + context
        return cover(area, extent, scene.origin, grid)

    def _calibrated(self, road: Road) -> Road:
        """Return a road whose confidence is the chance that it is right."""
        if self.model.recipe.head != "pointer":
            return road
        slope, *biases = self.model.manifest.get("training", {}).get("calibration", CALIBRATION)
        chance = expit(slope * logit(road.confidence) + biases[bool(self.known)])
        return replace(road, confidence=round(float(chance), 3))


def _reachable(roads: Roads, junctions: Junctions) -> set[Road]:
    """Return the new roads from which the known map can be reached."""
    networks = map(degrees, components(lines_of(roads)))
    joined = {node for nodes in networks if nodes.keys() & junctions.keys() for node in nodes}
    return {road for road in roads if ends(road.line)[0] in joined}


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
