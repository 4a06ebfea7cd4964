"""Mapping a tile, a scene or a country: chunks are drawn once each, and joined at their seams."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import shapely
from scipy.special import expit, logit

from navgpt_lite.imagery.scene import Scene
from navgpt_lite.mapping.chunk import Chunk, ChunkRoads, PixelBox, Window, cover, is_tile
from navgpt_lite.mapping.road_map import RoadMap
from navgpt_lite.mapping.seams import REACH_SHARE, stitch
from navgpt_lite.roads.conflation import REACH_M, Junctions, KnownLines, conflate
from navgpt_lite.roads.geometry import Box, clip, degrees, ends, to_shapely
from navgpt_lite.roads.topology import as_parts_of, components
from navgpt_lite.roads.types import Lines, Point, Prediction, Predictor, Road, Roads, lines_of
from navgpt_lite.terminal import counted, log, track
from navgpt_lite.vectors.export import SceneRoads

MARGIN_SHARE = 0.25  # of a tile: no seam or known road changes a road from further away
USUAL_TILE_M = 224.0  # of imagery whose scale is unknown
# Platt scaling of the pointer's confidence: its slope, and its bias without and with a known map.
# Fitted on Massachusetts training scenes. A model's manifest may hold its own.
CALIBRATION = 2.5, -0.45, 0.05
CLICK_REACHES = 2  # how far from a traced road its start may be


def pixel_metres(scene: Scene) -> float:
    return scene.pixel_m or USUAL_TILE_M / scene.tile.size_px


class Mapper:
    """A model and a scene. Everything is in the scene's pixels, the `known` roads too."""

    def __init__(
        self,
        model: Predictor,
        scene: Scene,
        known: Roads | None = None,
        min_confidence: float = 0,
        other_ways: Sequence[Road] = (),
    ) -> None:
        self.model, self.scene, self.known = model, scene, known
        self.min_confidence, self._other_ways = min_confidence, other_ways
        self.unseen: Roads = []  # known roads that the last network's imagery did not show
        self._lines, self._overpasses = self.lines_with([]), model.labels.overpasses
        self._drawn: dict[Window, ChunkRoads] = {}
        # A chunk is one large window or, of a model that draws single tiles, one batch of them.
        strides, side = model.windows.max_strides, math.isqrt(model.tile.batch_tiles)
        self.windows = self._cover(scene.footprint, strides if strides > 1 else side)

    @property
    def surface_lines(self) -> Lines:
        """The known roads that the imagery could show."""
        return self._lines.lines

    def chunk(self, window: Window) -> Chunk:
        box = shapely.box(*window.box)
        return Chunk(self.scene, window, self.scene.footprint & box, self._lines.level_in(box))

    def roads(self, box: PixelBox | None = None) -> RoadMap:
        """Return the scene's roads, or their parts within `box`. No chunk is drawn twice."""
        windows = self.windows
        if box:
            near = shapely.box(*box).buffer(MARGIN_SHARE * self.scene.tile.size_px)
            windows = [window for window in windows if near.intersects(shapely.box(*window.core))]
        for window in track([w for w in windows if w not in self._drawn], "Mapping"):
            self._drawn[window] = self.chunk(window).draw(self.model)
        chunks = [self._drawn[window] for window in windows]
        parts = list(self.network(chunks))
        roads = [road for part in parts for road in part.roads]
        if box:
            roads = as_parts_of(clip(lines_of(roads), box), roads)
        unlocated, complete = any(c.unlocated for c in chunks), all(c.complete for c in chunks)
        found = Prediction(roads, unlocated, complete)
        return RoadMap(self.scene, found, self.known, box, parts[0].junctions, self.unseen)

    def network(self, drawn: Iterable[ChunkRoads]) -> Iterator[SceneRoads]:
        """Join the chunks of `windows`, in order, and yield roads as soon as they are whole.

        With known roads, all the new ones come as one part.
        """
        unseen, junctions = Lines(), dict[Point, Any]()
        unfinished = left_out = 0

        def cores() -> Iterator[tuple[Box, Roads]]:
            nonlocal unfinished
            for chunk in drawn:
                unseen.extend(chunk.unseen)
                unfinished += not chunk.complete
                yield chunk.core, chunk.roads

        batches: Iterable[Roads] = stitch(cores(), self.scene.tile.size_px)
        if self.known is not None:
            roads, junctions = conflate(list(chain(*batches)), self._lines, self._overpasses)
            batches, self.unseen = [roads], self._lines.mostly_among(unseen)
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

    def trace(self, start: Point, joined_to: Lines | None = None) -> Roads:
        """Return the road through `start`, ending on the known roads and on `joined_to`.

        It runs to the next junction on each side, or as far as a few tiles show it.
        """
        if not self.scene.footprint.intersects(here := shapely.Point(start)):
            return []
        # Half a stride each way, with the overlaps, makes a window of two strides.
        near = here.buffer(self.model.windows.stride_px / 2) & self.scene.footprint
        (window,) = self._cover(near, max_strides=self.scene.width + self.scene.height)
        others = self.lines_with(joined_to or [])
        chunk = replace(self.chunk(window), known=others.level_in(shapely.box(*window.box)))
        drawn = replace(chunk, start=start).draw(self.model).roads
        roads = conflate(drawn, others, self._overpasses).roads
        tree = shapely.STRtree(to_shapely(lines_of(roads)))
        nearest = tree.query_nearest(here, CLICK_REACHES * others.reach_px, all_matches=False)
        return [roads[number] for number in nearest]

    def lines_with(self, more: Lines) -> KnownLines:
        """Return the known roads and `more`, for other roads to be joined to."""
        reach_px = max(REACH_M / pixel_metres(self.scene), REACH_SHARE * self.scene.tile.size_px)
        return KnownLines([*(self.known or []), *map(Road, more)], reach_px, self._other_ways)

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
