"""A conversation about one tile at a time.

The model draws a tile once, and every answer about its roads is read from that drawing, so the
answers agree. Any other question goes to a vision-language model, which sees the tile.
"""

import hashlib
from collections.abc import Generator, Iterable
from pathlib import Path

import numpy as np

from navgpt_lite.conversation.questions import Kind, question_reader
from navgpt_lite.conversation.turn import Turn
from navgpt_lite.conversation.vlm import Vlm
from navgpt_lite.errors import UserError
from navgpt_lite.geo.crop import Crop
from navgpt_lite.geo.pairing import find_files
from navgpt_lite.geo.projection import LONLAT, apply
from navgpt_lite.geo.raster import RASTER_SUFFIXES
from navgpt_lite.geo.scene import ImageSource, Scene, open_scene
from navgpt_lite.mapping.mapper import map_scene
from navgpt_lite.mapping.road_map import NOTHING_DRAWN, PRESENCE_ONLY, RoadMap
from navgpt_lite.mapping.stitching import SNAP_PX
from navgpt_lite.model.road_model import RoadModel
from navgpt_lite.roads.captions import NO_ROADS, ROAD_FOUND, write_caption
from navgpt_lite.roads.drawer import Drawer
from navgpt_lite.roads.geometry import Point, length
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.repair import connect
from navgpt_lite.roads.road import Road
from navgpt_lite.roads.routing import shortest_way
from navgpt_lite.roads.tile import Pixels

HOW_TO_ROUTE = "For the shortest way and its length, give both ends to /route, as X,Y X,Y."


class Conversation:
    """Questions about the open image, and any others. `turns` holds what was said."""

    def __init__(self, model: RoadModel, image: ImageSource | None = None) -> None:
        self.model, self.vlm = model, Vlm()
        self.turns: list[Turn] = []
        self.queued: list[Path] = []  # the rest of the open folder
        self._drawer = _DrawnOnce(model)
        self._view: Crop | None = None
        self._found: RoadMap | None = None
        if image is not None:
            self.open(image)

    @property
    def view(self) -> Crop:
        """The tile that is being talked about."""
        if self._view is None:
            raise UserError("no image is open. Open one first (in chat, /open PATH).")
        return self._view

    def open(self, image: ImageSource) -> None:
        """Look at a tile, at the middle of a larger scene, or at the first image of a folder."""
        if isinstance(image, str | Path) and Path(image).expanduser().is_dir():
            self.queued = find_files(image, RASTER_SUFFIXES)
            self.next()
        else:
            self._look_at(image)
            self.queued = []

    def next(self) -> None:
        """Look at the folder's next image. If that cannot be read, the next call passes it."""
        if not self.queued:
            raise UserError("there is no next image. Open a folder to step through.")
        self._look_at(self.queued.pop(0))

    def goto(self, x: float, y: float, *, lonlat: bool = False) -> None:
        """Look at the tile around a pixel of the image file, or a longitude and latitude."""
        scene = self.view.whole
        if lonlat:
            self._view = Crop(scene, *_from_lonlat(scene, (x, y), scene.name))
        else:
            _check_inside((x, y), *scene.source_size, scene.name)
            self._view = Crop(scene, *apply(~scene.scale, np.array((x, y))))

    def roads(self) -> RoadMap:
        """Return the roads of the tile in view."""
        if self._found is None or self._found.scene is not self.view:
            self._found = map_scene(self._drawer, self.view)
        return self._found

    def route(self, start: Point, end: Point, *, lonlat: bool = False) -> RoadMap:
        """Return the shortest way along the tile's roads, as a map of that one road.

        The ends are in the tile's pixels, as in its caption, and move to the nearest road.
        """
        if lonlat:
            start, end = (_from_lonlat(self.view, place, "this tile") for place in (start, end))
        for place in (start, end):
            _check_inside(place, self.view.width, self.view.height, "this tile")
        found = self.roads()
        if found.prediction.unlocated:
            raise UserError(NOTHING_DRAWN)
        way = shortest_way(connect(found.scene_roads, SNAP_PX), start, end)
        if way is None:
            raise UserError("no drawn roads join those two places. Pick two on joined roads.")
        if not length(way):
            raise UserError("both places are nearest to one point of a road. Pick two apart.")
        return RoadMap(self.view, Prediction([Road(way, min(found.confidence))]))

    def ask(self, question: str) -> str:
        """Return the answer to a question."""
        return "".join(self.stream(question))

    def stream(self, question: str) -> Generator[str, None, None]:
        """Yield the answer in pieces. If it is stopped, what was said so far is remembered."""
        kind, said = question_reader().kind(question), ""
        about_roads = kind != "other"
        pieces = [self._answer(kind)] if about_roads else self._reply(self.turns, question)
        try:
            for piece in pieces:
                said += piece
                yield piece
        finally:
            if said:
                self.turns.append(Turn(question, said, about_roads))

    def base(self) -> Generator[str, None, None]:
        """Yield the vision-language model's answer to the last question, asked on its own."""
        if not self.turns:
            raise UserError("there is no question to repeat. Ask one first.")
        return self._reply([], self.turns[-1].question)

    def reset(self) -> None:
        """Forget what was said. The image stays open."""
        self.turns = []

    def _look_at(self, image: ImageSource) -> None:
        scene = open_scene(image, self.model.tile)
        self._view = Crop(scene, scene.width / 2, scene.height / 2)

    def _reply(self, turns: list[Turn], question: str) -> Generator[str, None, None]:
        own = [(turn.question, turn.answer) for turn in turns if not turn.about_roads]
        return self.vlm.reply(self._view and self._view.pixels, own, question)

    def _answer(self, kind: Kind) -> str:
        found = self.roads()
        caption = write_caption(found.prediction)
        if not (found.prediction.roads or found.prediction.unlocated):
            return NO_ROADS
        if kind == "presence":
            return ROAD_FOUND
        if found.prediction.unlocated:
            return f"{ROAD_FOUND} ({PRESENCE_ONLY})"
        if kind == "route":
            return HOW_TO_ROUTE
        count = f"Found {len(found.roads)} road{'s' * (len(found.roads) > 1)}."
        if kind == "length":
            lengths = found.lengths or [0.0]  # a road written in digits may be a single point
            total, longest = (with_unit(pick(lengths), self.view) for pick in (sum, max))
            return f"{count} In all: {total}. The longest: {longest}."
        return count if kind == "count" else caption


class _DrawnOnce:
    """A drawer that knows a tile by its pixels, so none is encoded twice and none goes stale."""

    def __init__(self, drawer: Drawer) -> None:
        self.tile, self._drawer = drawer.tile, drawer
        self._drawn: dict[bytes, Prediction] = {}

    def draw(self, images: Iterable[Pixels]) -> list[Prediction]:
        keyed = [(hashlib.sha256(image.tobytes()).digest(), image) for image in images]
        new = {key: image for key, image in keyed if key not in self._drawn}
        self._drawn |= zip(new, self._drawer.draw(new.values()), strict=True)
        return [self._drawn[key] for key, _ in keyed]


def with_unit(road_length: float, scene: Scene) -> str:
    return f"{road_length:,.0f} {'m' if scene.crs else 'px'}"


def _check_inside(pixel: Point, width: int, height: int, name: str) -> None:
    if not (0 <= pixel[0] <= width and 0 <= pixel[1] <= height):
        raise UserError(
            f"pixel {pixel} is outside {name}. Give x from 0 to {width} and y from 0 to {height}."
        )


def _from_lonlat(scene: Scene, place: Point, name: str) -> Point:
    if not scene.crs:
        raise UserError(f"{scene.name} is not georeferenced. Give pixels, as whole numbers.")
    with np.errstate(invalid="ignore"):  # a place that is nowhere on Earth is NaN
        x, y = scene.from_map(np.array([place], float), LONLAT)[0].tolist()
    if not (0 <= x <= scene.width and 0 <= y <= scene.height):
        corners = np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * (scene.width, scene.height)
        lons, lats = scene.to_map(corners, LONLAT).T
        raise UserError(
            f"{place} is outside {name}. Give a longitude from {lons.min():.5f} to "
            f"{lons.max():.5f}, then a latitude from {lats.min():.5f} to {lats.max():.5f}."
        )
    return x, y
