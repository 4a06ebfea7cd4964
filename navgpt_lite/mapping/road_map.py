"""The roads of one image: the result of mapping, ready to save, show or route on."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from affine import Affine
from PIL import Image, ImageDraw, ImageFont
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from navgpt_lite.errors import UserError
from navgpt_lite.files import expanded
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.mapping.seams import PixelBox
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.geometry import Segments, to_segments
from navgpt_lite.roads.overlay import ROAD_COLOUR, TRUTH_COLOUR, draw_lines, draw_nodes
from navgpt_lite.roads.types import Lines, Point, Prediction, Roads, Value, lines_of
from navgpt_lite.terminal import counted
from navgpt_lite.vectors.export import PIXEL_DECIMALS, SceneRoads
from navgpt_lite.vectors.formats import format_of, write_picture, write_roads
from navgpt_lite.vectors.graphml import as_graph
from navgpt_lite.vectors.layers import RoadFile
from navgpt_lite.vectors.tables import as_geojson

PRESENCE_ONLY = "this model was trained only to say whether there is a road"
NOTHING_DRAWN = f"{PRESENCE_ONLY}. Use one trained with model.task=coords."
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
        self, scene: Scene, attribute: str, values: Sequence[Value], skipped: list[str] | None
    ) -> None:
        self.scene, self.attribute = scene, attribute
        finest = scene.source_m / scene.pixel_m if scene.source_m and scene.pixel_m else 1
        coarsest = math.sqrt(scene.width * scene.height / MAX_PIXELS)
        factor = max(min(1, finest), coarsest, max(scene.width, scene.height) / MAX_SIDE_PX)
        self.image = Image.fromarray(scene.read_reduced(factor, skipped))
        self.factors = scene.width / self.image.width, scene.height / self.image.height
        self.colours = dict(zip(values, cycle(VALUE_COLOURS)))
        self.legend = [(attribute, "white"), *self.colours.items()] if attribute else []

    def add(self, part: SceneRoads) -> None:
        """Draw roads of the scene, or of the one that it was cropped from."""
        corner = np.subtract(self.scene.origin, part.scene.origin)
        known, unseen, lines = (
            [(road.line - corner) / self.factors for road in roads]
            for roads in (part.known or [], part.unseen, part.roads)
        )
        if known:
            self.legend = [*(self.legend or [("new", ROAD_COLOUR)]), *KNOWN_LEGEND.items()]
        draw_lines(self.image, known, TRUTH_COLOUR)
        draw_lines(self.image, unseen, UNSEEN_COLOUR)
        for road, line in zip(part.roads, lines, strict=True):
            colour = self.colours.get(road.attributes.get(self.attribute, ""), NO_VALUE_COLOUR)
            draw_lines(self.image, [line], colour if self.attribute else ROAD_COLOUR)
        if self.scene.tile.size_px / self.factors[0] >= MIN_TILE_PX:
            draw_nodes(self.image, lines)

    def finished(self) -> Image.Image:
        size = max(MIN_LEGEND_PX, round(LEGEND_SHARE * min(self.image.size)))
        pen, font = ImageDraw.Draw(self.image), ImageFont.load_default(size)
        for row, (value, colour) in enumerate(self.legend):
            place = size / 2, size / 2 + 1.3 * size * row
            pen.text(place, str(value), colour, font, stroke_width=2, stroke_fill="black")
        return self.image

    def save(self, path: Path) -> None:
        transform = self.scene.transform @ Affine.scale(*self.factors) if self.scene.crs else None
        write_picture(path, self.finished(), transform, self.scene.crs)


class Summary:
    """A scene's roads in one line: how many, how long, and in how many separate networks."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.count, self.length = scene, 0, 0.0
        self._known: Roads | None = None
        self._links = [np.empty((0, 2, 2))]  # pairs of points in the same network

    def add(self, part: SceneRoads) -> None:
        self.count, self.length = self.count + len(part.roads), self.length + sum(part.lengths)
        links = [road.line[[0, -1]].tolist() for road in part.roads]
        tips = {tuple(tip) for link in links for tip in link} & part.junctions.keys()
        links += [[tip, one.road.line[0]] for tip in tips for one in part.junctions[tip]]
        self._known, self._links = part.known, [*self._links, np.reshape(links, (-1, 2, 2))]

    def __str__(self) -> str:
        links, scene = np.concatenate(self._links), self.scene
        extent = f"{self.length / 1000:,.2f} km" if scene.crs else f"{self.length:,.0f} px"
        if not scene.crs and scene.source_m:
            extent += f" ({self.length * scene.source_m / 1000:,.2f} km)"
        if self._known is None:
            networks = f", in {counted(_networks(links), 'network')}" if self.count else ""
            return f"{counted(self.count, 'road')}, {extent}{networks}"
        before = to_segments(lines_of(self._known))[0]
        after = counted(_networks(np.concatenate([before, links])), "separate network")
        new = counted(self.count, "new road")
        return f"{new}, {extent}; with the known roads, {after} ({_networks(before):,} before)"


def _networks(links: Segments) -> int:
    nodes, numbers = np.unique(links[..., 0] + 1j * links[..., 1], return_inverse=True)
    graph = coo_array((np.ones(len(links)), numbers.reshape(-1, 2).T), (len(nodes), len(nodes)))
    return int(connected_components(graph, directed=False)[0])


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
        seen, recall = (share and round(share, 3) for share in (self.seen, self.recall))
        figures = {"seen": seen, "recall": recall, "offset_m": self.offset_m}
        return figures | {"adapted": self.adapted and str(self.adapted), "verdict": str(self)}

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

    part: SceneRoads  # in scene pixels, at the model's resolution
    box: PixelBox | None = None  # the part of the scene that was asked for
    unlocated: bool = False  # there is a road, and the model does not say where
    files: Sequence[RoadFile] = ()  # the known map, to be merged with
    check: MapCheck | None = None  # of the model on the known map

    @property
    def confidence(self) -> list[float]:
        return [road.confidence for road in self.part.roads]

    @property
    def attributes(self) -> list[dict[str, Any]]:
        return [dict(road.attributes) for road in self.part.roads]

    @property
    def caption(self) -> str | None:
        """The paper's caption, or None for the roads of an image that is larger than a tile."""
        scene = self.part.scene.crop(*self.box) if self.box else self.part.scene
        if max(scene.width, scene.height) > scene.tile.size_px and not self.unlocated:
            return None
        corner = self.box[:2] if self.box else (0, 0)
        roads = [road.along(road.line - corner) for road in self.part.roads]
        return write_caption(Prediction(roads, self.unlocated))

    @cached_property
    def roads(self) -> Lines:
        """The roads in the pixels of the image as it was given."""
        lines = self.part.scene.to_source(lines_of(self.part.roads))
        return [line.round(PIXEL_DECIMALS) for line in lines]

    @cached_property
    def lengths(self) -> list[float]:
        """In metres if the image is georeferenced, and otherwise in pixels."""
        return self.part.lengths

    def geojson(self) -> dict[str, Any]:
        """Return a FeatureCollection in longitude and latitude, or else in pixels."""
        return as_geojson(self.part)

    def graph(self) -> nx.MultiDiGraph:
        """Return each road as an edge in both directions; route with `weight="length"`."""
        return as_graph(self.part)

    def overlay(self, colour_by: str | None = None) -> Image.Image:
        """Return the roads over the imagery: in orange or by an attribute, known ones in blue."""
        return self._picture(colour_by or "").finished()

    def save(self, path: str | Path, *, merged: bool = False) -> None:
        """Write the roads or their overlay, by the suffix. `merged` adds the known roads."""
        path = expanded(path)
        if self.unlocated:
            raise UserError(NOTHING_DRAWN)
        if format_of(path).is_picture:
            self._picture("").save(path)
        else:
            write_roads(path, [self.part], merged=merged, files=self.files)

    def summary(self) -> str:
        summary = Summary(self.part.scene)
        summary.add(self.part)
        return f"{summary}\n{self.check}" if self.check else str(summary)

    def __repr__(self) -> str:
        return f"<RoadMap of {self.part.scene.name}: {self.summary().splitlines()[0]}>"

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.overlay().save(picture, "PNG", compress_level=1)
        return picture.getvalue()

    def _picture(self, attribute: str) -> Overlay:
        values = {row[attribute] for row in self.attributes if attribute in row}
        if attribute and self.attributes and not values:
            raise UserError(f"no road has a value of {attribute!r} to be coloured by.")
        scene = self.part.scene.crop(*self.box) if self.box else self.part.scene
        picture = Overlay(scene, attribute, sorted(values, key=str), None)
        picture.add(self.part)
        return picture
