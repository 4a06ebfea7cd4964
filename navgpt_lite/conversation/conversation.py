"""A conversation about one tile at a time.

Questions about the roads are measured on the network that the model draws, on `predict`'s own
path. A vision-language model guesses at how things look. Anything else is declined.
"""

import math
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Unpack

import numpy as np
import shapely
from more_itertools import peekable
from shapely import MultiLineString, MultiPoint

from navgpt_lite.adapters.adapter import load_model
from navgpt_lite.conversation.guesser import Guesser
from navgpt_lite.conversation.interpreter import QuestionReader
from navgpt_lite.conversation.measurement import Measurement, Reply, one_line
from navgpt_lite.conversation.query import Filter, Query, listing
from navgpt_lite.conversation.selection import STATUS, RoadTable, bare
from navgpt_lite.conversation.view import METRES, Part, Place, View
from navgpt_lite.conversation.vocabulary import VOCABULARY, Legend
from navgpt_lite.errors import UserError, naming_keywords
from navgpt_lite.imagery.pairing import find_images, is_service
from navgpt_lite.imagery.scene import ImageSource
from navgpt_lite.mapping.mapper import USUAL_TILE_M
from navgpt_lite.mapping.region import MapKeywords, MapOptions, Region
from navgpt_lite.mapping.road_map import NOTHING_DRAWN, PRESENCE_ONLY, RoadMap
from navgpt_lite.roads.captions import ROAD_FOUND
from navgpt_lite.roads.topology import inherit
from navgpt_lite.roads.types import Pixels, Point, Prediction, Predictor, Road
from navgpt_lite.vectors.export import SceneRoads
from navgpt_lite.vectors.formats import FORMATS, around

MAX_WHOLE_TILES = 1000  # in area: a larger image is a job for `predict`
SERVICE_TILES = 3  # a side of the scene that is fetched from a service, around a place
TEXT_FORMATS = {"wkt": partial(shapely.to_wkt, rounding_precision=7), "geojson": shapely.to_geojson}
REPLIES = VOCABULARY["replies"]
MISSING = Filter("status", "missing")
MEASURED = ("length", "distance", "degree", "confidence", "heading", "end")  # need no attribute
OF_KNOWN = ("status", "name", "meeting", "naming", "direction", "level", "speed limit")


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    about_roads: bool  # False: the vision-language model answered


class Conversation:
    """Questions about the open image, and any others. `turns` holds what was said."""

    @naming_keywords("vlm", *MapKeywords.__annotations__)
    def __init__(
        self,
        model: Predictor | str | Path,
        image: ImageSource | None = None,
        *,
        vlm: str | None = None,
        **options: Unpack[MapKeywords],
    ) -> None:
        self._options = MapOptions.of(**options)
        self.model = load_model(model) if isinstance(model, str | Path) else model
        self.vlm, self.reader = Guesser(vlm, self.model), QuestionReader(Legend(self.model.labels))
        self.turns: list[Turn] = []
        self.queued: list[Path | str] = []  # the rest of the open folder
        self.service: str | None = None  # imagery with no bounds, which `goto` opens a piece of
        self._view: View | None = None
        self._talk: list[tuple[str, str]] = []  # with the vision-language model, about this view
        if image is not None:
            self.open(image)

    @property
    def view(self) -> View:
        """The tile that is being talked about."""
        if self._view is None and self.service:
            raise UserError("a service has no middle. Go to a place (in chat, /goto LON,LAT).")
        if self._view is None:
            raise UserError("no image is open. Open one first (in chat, /open PATH).")
        return self._view

    def open(self, image: ImageSource) -> None:
        """Look at a tile, at the middle of a larger scene, or at the first image of a folder."""
        if not isinstance(image, str | Path):
            self._look_at(image, None)
            self.queued, self.service = [], None
        elif isinstance(image, str) and is_service(image) and not self._options.aoi:
            self.queued, self.service, self._view = [], image, None
        else:
            self.queued = find_images([image])
            self.next()

    def next(self) -> None:
        """Look at the folder's next image. If that cannot be read, the next call passes it."""
        if not self.queued:
            raise UserError("there is no next image. Open a folder to step through.")
        self._look_at(self.queued.pop(0), self._options.aoi)
        self.service = None

    def goto(self, x: float, y: float, *, lonlat: bool = False) -> None:
        """Look at the tile around a pixel of the image file, or a longitude and latitude."""
        if self.service and lonlat:
            tile = self.model.tile
            tile_m = tile.size_px * tile.resolution_m if tile.resolution_m else USUAL_TILE_M
            self._look_at(self.service, around(x, y, SERVICE_TILES * tile_m / 2))
        self._move(View.around(self.view.scene, *self.view.locate(Place((x, y), lonlat))))

    def roads(self) -> RoadMap:
        """Return the roads of the tile in view or, with a known map, those that it lacks."""
        return self.table(self.view).drawn

    def route(self, start: Point, end: Point, *, lonlat: bool = False) -> RoadMap:
        """Return the shortest way, as a map of that one road. Its ends move to the nearest road.

        Pixels are those of the image file, as in `roads()`.
        """
        query = Query("route", places=(Place(start, lonlat), Place(end, lonlat)))
        table = self.table(self._scope(query))
        if table.drawn.unlocated:
            raise UserError(NOTHING_DRAWN)
        if not (legs := table.select(query)):
            raise UserError("no roads join those two places. Pick two on joined roads.")
        (way,) = inherit([one_line(legs)], list(map(bare, legs)), math.inf)
        return RoadMap(SceneRoads(table.view.scene, [way]), table.view.box)

    def ask(self, question: str) -> str:
        """Return the answer to a question."""
        return "".join(self.stream(question))

    def stream(self, question: str) -> Generator[str, None, None]:
        """Yield the answer in pieces. If it is stopped, what was said so far is remembered."""
        with closing(self.respond(question)) as pieces:
            yield from (piece if isinstance(piece, str) else piece.text for piece in pieces)

    def respond(self, line: str) -> Generator[Reply | str, None, None]:
        """Yield each measured reply whole, a guess in pieces, and a new line between answers."""
        said, is_measured, queries = "", True, peekable(self.reader.read(line))
        try:
            for query in queries:
                if query.kind == "aside" and not query.unused and (said or queries):
                    continue
                is_guess = query.kind in ("looks", "general")
                is_measured &= not is_guess
                reply = None if is_guess else self.answer(query)
                if reply and reply.text in said:  # "a route, and how long does it take?"
                    continue
                pieces: Iterable[Reply | str] = [reply] if reply else self._guess(query.text)
                pieces = chain(["\n"], pieces) if said else pieces
                for piece in pieces:
                    said += piece if isinstance(piece, str) else piece.text
                    yield piece
        finally:
            self.turns += [Turn(line, said, is_measured)] * bool(said)

    def answer(self, query: Query) -> Reply:
        """Measure or do what a query asks, or else name the words that it could not use."""
        unused = listing(f'"{words}"' for words in query.unused)
        if query.kind == "unknown":
            reason = f"use {unused}" if unused else f'tell what "{query.text}" asks'
            return Reply(f"I cannot {reason}, so that is not answered. {REPLIES['unknown']}")
        if query.kind not in REPLIES:
            return self._act(query) or self._measure(query)
        text = "" if query.kind == "aside" and unused else REPLIES[query.kind]
        return Reply(f"{text} Not used: {unused}.".strip() if unused else text)

    def base(self) -> Generator[str, None, None]:
        """Yield the untuned model's answer to the last question alone, about the same image."""
        if not self.turns:
            raise UserError("there is no question to repeat. Ask one first.")
        return self.vlm.reply(self._pixels, [], self.turns[-1].question, tuned=False)

    def reset(self) -> None:
        """Forget what was said. The image stays open."""
        self.turns, self._talk = [], []
        self.reader.forget()

    def table(self, view: View) -> RoadTable:
        """Return the roads of a view of the open image, with the known ones."""
        if math.prod(view.size) > MAX_WHOLE_TILES * self.model.tile.size_px**2:
            raise UserError(f"{view.scene.name} is too large to map in chat. Use predict.")
        if view not in self._tables:
            self._tables[view] = RoadTable(view, self._mapper, self.reader.legend)
        return self._tables[view]

    def _guess(self, question: str) -> Generator[str, None, None]:
        said = ""
        try:
            for piece in self.vlm.reply(self._pixels, self._talk, question):
                said += piece
                yield piece
        finally:
            self._talk += [(question, said.partition("] ")[2])] * bool(said)

    def _act(self, query: Query) -> Reply | None:
        """Do what needs no roads."""
        match query:
            case Query(kind="reset"):
                self.reset()
                return Reply("The conversation is forgotten.")
            case Query(kind="open", output=Path() as path):
                self.open(path.expanduser())
            case Query(kind="next"):
                self.next()
            case Query(kind="goto", noun="road", filters=(), rank=None, places=(Place() as place,)):
                self.goto(*place.point, lonlat=place.lonlat)
            case Query(kind="goto", noun="road", filters=(), rank=None, places=()):
                self._move(_destination(self.view, query))
            case Query(kind="open"):
                return Reply("Name the image: /open PATH.")
            case Query(kind=kind) if kind != "about":
                return None
        return Reply(str(self.view), None if query.kind == "about" else self.view)

    def _measure(self, query: Query) -> Reply:
        if reason := self._obstacle(query):
            self.reader.forget("unknown")
            return Reply(reason)
        table = self.table(self._scope(query))
        if table.drawn.unlocated:
            is_plain = query == Query("presence")
            return Reply(ROAD_FOUND + f", and cannot tell more: {PRESENCE_ONLY}." * (not is_plain))
        found = Measurement(query, table)
        reply, more = found.reply(), ""
        if query.kind == "goto" and found.roads:
            self._move(View.around(table.view.scene, *found.lines[0].mean(axis=0)))
            self.reader.last, more = replace(query, whole=True), f" Moved there. {self.view}"
        elif query.output is not None and found.roads:
            return replace(reply, text=_exported(found))
        return replace(reply, text=reply.text + more)

    def _obstacle(self, query: Query) -> str | None:
        """Return why a query cannot be answered, if it asks what nothing here states."""
        legend, filters, view = self.reader.legend, query.filters + query.allowed, self.view
        if query.kind == "route" and not query.is_route:
            return 'Give both ends, as in "from 10,20 to 200,180", or to /route as X,Y X,Y.'
        if (query.traced or query.on("distance")) and len(query.places) != 1:
            return 'Give one place, as in "trace the road at 10,20" or "within 50 m of 10,20".'
        for field in (*query.fields, *(one.field for one in filters)):
            if field in OF_KNOWN and not self._options.known and field not in legend.words:
                return f"Only a known map tells a road's {field}. Start with --known ROADS."
            if field not in (*MEASURED, *OF_KNOWN, *legend.words):
                return f"Neither the model nor a known map states a road's {field}."
        for name in (
            *query.places,
            *(one.value for one in filters if one.field in ("name", "meeting")),
        ):
            if isinstance(name, str) and name not in legend.names.values():
                return f"No road here is named {name}. Names come from the known map."
        for one in filters:
            words = legend.words.get(one.field, ())
            is_told = any(legend.covers(str(one.value), word) for word in words)
            if words and isinstance(one.value, str) and not (is_told or self._options.known):
                return f"This model knows a road's {one.field} only as {', '.join(words)}."
            if one.unit in METRES and one.unit != view.unit(one.unit):
                return "This image has no scale, so give a length in px."
        return None

    def _scope(self, query: Query) -> View:
        """A place outside the view widens a question to the whole image, and so does a name."""
        view, places = self.view, [one for one in query.places if not isinstance(one, Part)]
        is_beyond = any(isinstance(x, str) or not view.holds(view.locate(x)) for x in places)
        is_named = query.on("name", "meeting") and query.whole is None
        return view.whole if query.whole or is_beyond or is_named else view

    @property
    def _pixels(self) -> Pixels | None:
        return self._view.pixels if self._view else None

    @naming_keywords(*MapKeywords.__annotations__)
    def _look_at(self, image: ImageSource, aoi: shapely.Geometry | None) -> None:
        (mapper,) = Region(self.model, [[image]], replace(self._options, aoi=aoi)).mappers
        self._move(View.around(mapper.scene, mapper.scene.width / 2, mapper.scene.height / 2))
        self._mapper = mapper
        self.reader.legend = legend = Legend(self.model.labels, mapper.known)
        legend.files = dict.fromkeys((path.name for path in self._options.known), "my map")
        legend.files[Path(mapper.scene.name).name] = "the whole image"
        self._tables: dict[View, RoadTable] = {}

    def _move(self, view: View) -> None:
        _ = view.pixels  # a damaged file is refused before the old view is given up
        self._view, self._talk = view, []
        self.reader.last = replace(self.reader.last, places=(), part=None, traced=False, whole=None)


def _destination(view: View, query: Query) -> View:
    """Return the whole image, the tile in the middle of a part of it, or the tile a step away."""
    if not query.part:
        return view.whole if query.whole else View.around(view.scene, *view.corners.mean(axis=0))
    if not query.step:
        return View.around(view.scene, *view.whole.region(query.part).centroid.coords[0])
    middle, step = view.corners.mean(axis=0), view.steps(query.part) * view.scene.tile.size_px
    (size,) = view.lengths([np.array([middle, middle + step])], query.step.unit)
    asked = float(query.step.value[0])
    return View.around(view.scene, *(middle + step * (asked / size if asked and size else 1)))


def _exported(found: Measurement) -> str:
    """Write what was found to a file, or return it as text."""
    query, table, is_road = found.query, found.table, found.query.noun == "road"
    roads = [Road(one_line(found.roads))] if query.kind == "route" else found.roads
    if query.output in TEXT_FORMATS:
        lines = [found.view.scene.to_map(road.line).round(7) for road in roads]
        shapes = MultiLineString(lines) if is_road else MultiPoint([line[0] for line in lines])
        text = TEXT_FORMATS[query.output](shapes if lines[1:] else shapes.geoms[0])
        return f"{found.opening} {found.system}:\n{text}"
    if not (isinstance(query.output, Path) and is_road):
        written = (suffix for suffix, one in FORMATS.items() if one.write or one.picture)
        return REPLIES["save"].format(written=", ".join(written))
    if table.has_known and not query.is_narrowed:  # as `predict` does, only what the map lacks
        found = Measurement(replace(query, filters=(MISSING,)), table)
        return _exported(found) if found.roads else found.nothing()
    saved = replace(table.drawn, prediction=Prediction(list(map(bare, roads))))
    if query.is_route or any(STATUS in road.attributes for road in roads):
        if query.output.suffix.lower() == ".osm":
            raise UserError("an .osm file would add these roads to the map again. Use .geojson.")
        saved = replace(saved, known=None, junctions={}, unseen=())
    saved.save(query.output)
    return f"Wrote {found.subject} to {query.output}."
