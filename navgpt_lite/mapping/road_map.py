"""The roads of one image: the result of mapping, ready to save, show or route on."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import networkx as nx
from affine import Affine
from PIL import Image, ImageDraw, ImageFont

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.mapping.chunk import PixelBox
from navgpt_lite.mapping.known_map import Summary
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.conflation import Junctions
from navgpt_lite.roads.overlay import (
    NODE_COLOUR,
    OUTLINE_COLOUR,
    ROAD_COLOUR,
    TRUTH_COLOUR,
    draw_lines,
    draw_nodes,
)
from navgpt_lite.roads.types import Lines, Point, Prediction, Road, Roads, Value, lines_of
from navgpt_lite.vectors.export import PIXEL_DECIMALS, SceneRoads
from navgpt_lite.vectors.formats import format_of, write_picture, write_roads
from navgpt_lite.vectors.graphml import as_graph
from navgpt_lite.vectors.layers import RoadFile
from navgpt_lite.vectors.tables import as_geojson

MAX_PIXELS = 5000**2
MAX_SIDE_PX = 2**15
MIN_TILE_PX = 56  # in a picture shrunk further, dots would hide the roads
VALUE_COLOURS = (
    *(ROAD_COLOUR, "#ff3df2", "#f4ff3d", "#3dff8b", "#ff3b30", "#a98bff"),
    *("#ffc9d9", "#00a88a", "#b5651d", "#2f5bff", "#b6d900", "#8f1a7a"),
)
NO_VALUE_COLOUR, UNSEEN_COLOUR = "#bbbbbb", "#ff2d55"
KNOWN_LEGEND = {"known": TRUTH_COLOUR, "known, not seen": UNSEEN_COLOUR}
LEGEND_SHARE, MIN_LEGEND_PX = 1 / 70, 11  # the height of its text


class Overlay:
    """Known roads are blue, or red if unseen. Others are orange, or coloured by an attribute."""

    def __init__(
        self,
        scene: Scene,
        known: Roads | None,
        attribute: str | None = None,
        values: Sequence[Value] = (),
        skipped: list[str] | None = None,
    ) -> None:
        self.scene, self.attribute = scene, attribute
        finest = scene.source_m / scene.pixel_m if scene.source_m and scene.pixel_m else 1
        factor = max(
            min(1, finest),
            math.sqrt(scene.width * scene.height / MAX_PIXELS),
            max(scene.width, scene.height) / MAX_SIDE_PX,
        )
        self.image = Image.fromarray(scene.read_reduced(factor, skipped))
        self.factors = scene.width / self.image.width, scene.height / self.image.height
        self.colours = {v: VALUE_COLOURS[n % len(VALUE_COLOURS)] for n, v in enumerate(values)}
        self.legend: list[tuple[Value, str]] = []
        if attribute:
            self.legend = [(attribute, NODE_COLOUR), *self.colours.items()]
        if known:
            self.legend = [*(self.legend or [("new", ROAD_COLOUR)]), *KNOWN_LEGEND.items()]
            draw_lines(self.image, [road.line / self.factors for road in known], TRUTH_COLOUR)

    def draw(self, roads: Roads, unseen: Iterable[Road] = ()) -> None:
        draw_lines(self.image, [road.line / self.factors for road in unseen], UNSEEN_COLOUR)
        lines = [road.line / self.factors for road in roads]
        for road, line in zip(roads, lines, strict=True):
            colour = ROAD_COLOUR
            if self.attribute:
                colour = self.colours.get(road.attributes.get(self.attribute, ""), NO_VALUE_COLOUR)
            draw_lines(self.image, [line], colour)
        if self.scene.tile.size_px / self.factors[0] >= MIN_TILE_PX:
            draw_nodes(self.image, lines)

    def finished(self) -> Image.Image:
        size = max(MIN_LEGEND_PX, round(LEGEND_SHARE * min(self.image.size)))
        pen, font = ImageDraw.Draw(self.image), ImageFont.load_default(size)
        for row, (value, colour) in enumerate(self.legend):
            place = size / 2, size / 2 + 1.3 * size * row
            pen.text(place, str(value), colour, font, stroke_width=2, stroke_fill=OUTLINE_COLOUR)
        return self.image

    def save(self, path: Path) -> None:
        transform = self.scene.transform @ Affine.scale(*self.factors) if self.scene.crs else None
        write_picture(path, self.finished(), transform, self.scene.crs)


PRESENCE_ONLY = "this model was trained only to say whether there is a road"
NOTHING_DRAWN = f"{PRESENCE_ONLY}. Use one trained with model.task=coords."


@dataclass(frozen=True)
class MapCheck:
    """How far a run can be trusted. A figure that the map is too small to give is None."""

    seen: float | None = None  # by the given model
    recall: float | None = None  # by the model that drew
    offset_m: float | None = None  # how far the map lies from the imagery
    adapted: Path | None = None  # the new adapter, if that drew
    shift_m: Point = (0, 0)  # the offset that was allowed for, right and down
    notes: list[str] = field(default_factory=list)  # what was done, and why

    def as_dict(self) -> dict[str, Any]:
        shares = {"seen": self.seen, "recall": self.recall}
        return {name: share and round(share, 3) for name, share in shares.items()} | {
            "offset_m": self.offset_m,
            "adapted": self.adapted and str(self.adapted),
            "verdict": str(self),
        }

    def __str__(self) -> str:
        """Return the verdict."""
        found = "The map has too few roads here to tell how many of the missing ones were found."
        if self.recall is not None:
            share = f"{round(10 * self.recall)} in 10" if self.recall >= 0.05 else "almost none"
            found = f"On this imagery it found {share} of the known roads that were hidden from it."
        return "\n".join([*self.notes, found])


@dataclass(frozen=True, eq=False)
class RoadMap:
    """Roads run from junction to junction, and those that meet share that point exactly."""

    scene: Scene
    prediction: Prediction  # in scene pixels, at the model's resolution
    known: Roads | None = None  # in scene pixels; the prediction then holds only the new roads
    box: PixelBox | None = None  # the part of the scene that was asked for
    junctions: Junctions = field(default_factory=dict)  # with the known roads
    unseen: Sequence[Road] = ()  # the known roads that the model did not detect
    files: Sequence[RoadFile] = ()  # the known map, to be merged with
    check: MapCheck | None = None  # of the model on the known map

    @property
    def scene_roads(self) -> Lines:
        return lines_of(self.prediction.roads)

    @property
    def confidence(self) -> list[float]:
        return [road.confidence for road in self.prediction.roads]

    @property
    def attributes(self) -> list[dict[str, Any]]:
        return [dict(road.attributes) for road in self.prediction.roads]

    @property
    def caption(self) -> str | None:
        """The paper's caption, or None for the roads of an image that is larger than a tile."""
        left, top, right, bottom = self.box or (0, 0, self.scene.width, self.scene.height)
        if (
            max(right - left, bottom - top) > self.scene.tile.size_px
            and not self.prediction.unlocated
        ):
            return None
        return write_caption(replace(self.prediction, roads=self._in_box(self.prediction.roads)))

    @cached_property
    def roads(self) -> Lines:
        """The roads in the pixels of the image as it was given."""
        lines = self.scene.to_source(self.scene_roads)
        return [line.round(PIXEL_DECIMALS) for line in lines]

    @cached_property
    def lengths(self) -> list[float]:
        """In metres if the image is georeferenced, and otherwise in pixels."""
        return self._part.lengths

    def geojson(self) -> dict[str, Any]:
        """Return a FeatureCollection in longitude and latitude, or else in pixels."""
        return as_geojson(self._part)

    def graph(self) -> nx.MultiDiGraph:
        """Return each road as an edge in both directions; route with `weight="length"`."""
        return as_graph(self._part)

    def overlay(self, colour_by: str | None = None) -> Image.Image:
        """Return the roads over the imagery: in orange or by an attribute, known ones in blue."""
        return self._picture(colour_by).finished()

    def save(self, path: str | Path, *, merged: bool = False) -> None:
        """Write the roads or their overlay, by the suffix. `merged` adds the known roads."""
        path = Path(path).expanduser()
        if self.prediction.unlocated:
            raise UserError(NOTHING_DRAWN)
        if format_of(path).is_picture:
            self._picture(None).save(path)
        else:
            write_roads(path, [self._part], merged=merged, files=self.files)

    def summary(self) -> str:
        summary = Summary(self.scene)
        summary.add(self._part)
        return f"{summary}\n{self.check}" if self.check else str(summary)

    def __repr__(self) -> str:
        return f"<RoadMap of {self.scene.name}: {self.summary().splitlines()[0]}>"

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.overlay().save(picture, "PNG", compress_level=1)
        return picture.getvalue()

    @cached_property
    def _part(self) -> SceneRoads:
        roads = self.prediction.roads
        return SceneRoads(self.scene, roads, self.known, self.junctions, self.unseen)

    def _in_box(self, roads: Roads) -> Roads:
        return [road.along(road.line - self.box[:2]) for road in roads] if self.box else roads

    def _picture(self, attribute: str | None) -> Overlay:
        values = {row[attribute] for row in self.attributes if attribute and attribute in row}
        if attribute and self.attributes and not values:
            raise UserError(f"no road has a value of {attribute!r} to be coloured by.")
        scene = self.scene.crop(*self.box) if self.box else self.scene
        picture = Overlay(
            scene, self.known and self._in_box(self.known), attribute, sorted(values, key=str)
        )
        picture.draw(self._in_box(self.prediction.roads), self._in_box(list(self.unseen)))
        return picture
