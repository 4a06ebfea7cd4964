"""A conversation about one tile at a time.

Questions about the roads are measured on the network that the model draws, on `predict`'s own
path. A vision-language model guesses at how things look. Anything else is declined.
"""

import math
import re
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Unpack

import numpy as np
import shapely

from navgpt_lite.adapters.adapter import load_model
from navgpt_lite.conversation.answers import Answer, Reply
from navgpt_lite.conversation.guesser import Guesser
from navgpt_lite.conversation.legend import Declined
from navgpt_lite.conversation.parser import Parser
from navgpt_lite.conversation.query import ASIDE, Location, Query, Step, parse, unquoted
from navgpt_lite.conversation.selection import Atlas, Selection
from navgpt_lite.conversation.table import STATUS
from navgpt_lite.conversation.view import View
from navgpt_lite.errors import UserError, naming_keywords
from navgpt_lite.imagery.pairing import find_images, is_service
from navgpt_lite.imagery.scene import ImageSource
from navgpt_lite.mapping.mapper import USUAL_TILE_M
from navgpt_lite.mapping.region import MapKeywords, MapOptions, Region
from navgpt_lite.mapping.road_map import NOTHING_DRAWN, PRESENCE_ONLY, RoadMap
from navgpt_lite.model.device import pick_device
from navgpt_lite.roads.captions import ROAD_FOUND
from navgpt_lite.roads.topology import inherit
from navgpt_lite.roads.types import Pixels, Point, Predictor, Road, Roads
from navgpt_lite.terminal import counted
from navgpt_lite.vectors.export import SceneRoads
from navgpt_lite.vectors.formats import around

SERVICE_TILES = 3  # a side of the scene that is fetched from a service, around a place
REPLIES = {
    "thanks": "Ask about the roads. /help lists the commands, and /quit leaves.",
    "help": "Chat counts, lists, measures, filters and ranks roads, junctions and dead ends, and "
    "finds routes with a time. With a known map it tells what that lacks, and its names and "
    "speed limits. It can go to a place, trace a road, and save what it found. A road is a named "
    "street, or else a segment from junction to junction. Three or more segments meet at a "
    "junction. Confidence is the model's estimate that a road is real. /help lists the commands.",
    "cannot": 'I cannot use "{}", so that is not answered. Chat measures only roads, and what the '
    'model or the known map states of them. Ask "what can you do?" for more.',
    "unclear": "I cannot tell what that asks, so it is not answered. Ask it in full, naming the "
    "roads that you mean.",
    "doubt": "I am not sure what that asks, so it is not answered. Reword it or, if this query is "
    "right, type it: {}",
    "skip": 'Not used: "{}".',
    "edit": "Chat changes no road. `navgpt-lite review` accepts, rejects and draws them, and "
    "`navgpt-lite predict --merged FILE` writes the known and the new ones as one network.",
    "manual": "That is outside chat. `navgpt-lite predict` maps whole images, `review` checks what "
    "it proposes, `build` and `train` teach a model, and `evaluate` and `score` tell how good it "
    "is. Each has --help, and the README links to the manual.",
}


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
        if options.get("adapt"):
            raise UserError("a conversation cannot adapt. Give it the adapter that map_roads made.")
        self._options = MapOptions.of(**options)
        self.model = load_model(model) if isinstance(model, str | Path) else model
        self.vlm, self.parser = Guesser(vlm, self.model), Parser()
        self.previous = ""  # the queries of the line that the next one may build on
        self.turns: list[Turn] = []
        self.queued: list[Path | str] = []  # the rest of the open folder
        self.service: str | None = None  # imagery with no bounds, which `goto` opens a piece of
        self._atlas: Atlas | None = None
        self._talk: list[tuple[str, str]] = []  # with the vision-language model, about this view
        if image is not None:
            self.open(image)

    @property
    def atlas(self) -> Atlas:
        if self._atlas is None and self.service:
            raise UserError("a service has no middle. Go to a place (in chat, /goto LON,LAT).")
        if self._atlas is None:
            raise UserError("no image is open. Open one first (in chat, /open PATH).")
        return self._atlas

    @property
    def view(self) -> View:
        """The tile that is being talked about."""
        return self.atlas.view

    def open(self, image: ImageSource) -> None:
        """Look at a tile, at the middle of a larger scene, or at the first image of a folder."""
        if not isinstance(image, str | Path):
            self._look_at(image, None)
            self.queued, self.service = [], None
        elif isinstance(image, str) and is_service(image) and not self._options.aoi:
            self.queued, self.service, self._atlas = [], image, None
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
        self._move(View.around(self.view.scene, *self.view.locate(Location((x, y), lonlat))))

    def roads(self) -> RoadMap:
        """Return the roads of the tile in view or, with a known map, those that it lacks."""
        return self.atlas.table(self.view).drawn

    def route(self, start: Point, end: Point, *, lonlat: bool = False) -> RoadMap:
        """Return the shortest way, as a map of that one road. Its ends move to the nearest road.

        Pixels are those of the image file, as in `roads()`.
        """
        stops = ("from", start), ("to", end)
        ends = (Step("stop", word, place=Location((x, y), lonlat)) for word, (x, y) in stops)
        if self.roads().unlocated:
            raise UserError(NOTHING_DRAWN)
        if not (found := self.atlas.select((Step("noun", "route"), *ends))).items:
            raise UserError("no roads join those two places. Pick two on joined roads.")
        ways = inherit(found.items[0].outline, _bare(found.roads), math.inf)
        return RoadMap(SceneRoads(found.view.scene, ways), found.view.box)

    def ask(self, question: str) -> str:
        """Return the answer to a question."""
        return "".join(self.stream(question))

    def stream(self, question: str) -> Generator[str, None, None]:
        """Yield the answer in pieces. If it is stopped, what was said so far is remembered."""
        with closing(self.respond(question)) as pieces:
            yield from (piece if isinstance(piece, str) else piece.text for piece in pieces)

    def respond(self, line: str) -> Generator[Reply | str, None, None]:
        """Yield each measured reply whole, a guess in pieces, and a new line between answers."""
        names = self._atlas.legend.mentioned(line) if self._atlas else ()
        queries, said, is_guess = self.parser.read(line, self.previous, names), "", False
        if not re.fullmatch(ASIDE, reading := " ; ".join(query.text for query in queries)):
            self.previous = reading
        try:
            for query in queries:
                if said:
                    said += "\n"
                    yield "\n"
                if is_guess := query.verb in ("look", "general"):
                    for piece in self.vlm.reply(self._pixels, self._talk, line):
                        said += piece
                        yield piece
                else:
                    reply = self._reply(query)
                    said += reply.text
                    yield reply
        finally:
            if said:
                self.turns.append(Turn(line, said, not is_guess))
            if said and is_guess:
                self._talk.append((line, said.partition("] ")[2]))

    def base(self) -> Generator[str, None, None]:
        """Yield the untuned model's answer to the last question alone, about the same image."""
        if not self.turns:
            raise UserError("there is no question to repeat. Ask one first.")
        return self.vlm.reply(self._pixels, [], self.turns[-1].question, tuned=False)

    def reset(self) -> None:
        """Forget what was said. The image stays open."""
        self.turns, self._talk, self.previous = [], [], ""
        if self._atlas:
            self._atlas.last = None

    def _reply(self, query: Query) -> Reply:
        if query.verb in REPLIES:
            words = query.argument if query.verb == "doubt" else unquoted(query.argument)
            return Reply(REPLIES[query.verb].format(words))
        try:
            return self._measure(query) if query.steps else self._act(query)
        except Declined as reason:
            self.previous = "unclear"
            return Reply(str(reason))

    def _act(self, query: Query) -> Reply:
        """Do what needs no roads."""
        words, place = unquoted(query.argument), Location.read(query.argument)
        if query.verb == "about":
            return Reply(self._about(place or words))
        if query.verb == "reset":
            self.reset()
            return Reply("The conversation is forgotten.")
        if query.verb == "open":
            self.open(Path(words).expanduser())
        elif query.verb == "next":
            self.next()
        elif place:
            self.goto(*place.point, lonlat=place.lonlat)
        elif query.argument.startswith("["):
            return self._measure(parse(f"go roads {query.argument}")[0])
        else:
            self._move(_destination(self.view, query))
        return Reply(f"Now looking at {self.view}", self.view)

    def _about(self, topic: Location | str) -> str:
        if isinstance(topic, Location):
            point = np.array([self.view.locate(topic)])
            return f"That is {self.view.names(point)[0]}: pixel {self.view.names(point, 'px')[0]}."
        if topic == "model":
            return f"The model is {self.model.source or 'unsaved'}, on the device {pick_device()}."
        if topic == "map":
            files = ", ".join(path.name for path in self._options.known) or "none"
            return f"Known map: {files}. Columns: {', '.join(self.atlas.legend.columns) or 'none'}."
        return str(self.view)

    def _measure(self, query: Query) -> Reply:
        roads = Step("noun", "roads")
        if self.roads().unlocated:
            more = f", and cannot tell more: {PRESENCE_ONLY}."
            return Reply(ROAD_FOUND if query == Query("any", (roads,)) else ROAD_FOUND + more)
        found = self.atlas.select(
            (roads, *query.steps) if query.verb == "distance" else query.steps
        )
        reply = Answer(query, found).reply()
        if found.items and query.verb == "go":
            self._move(View.around(found.view.scene, *found.items[0].shape.centroid.coords[0]))
            reply = replace(reply, text=f"{reply.text} Now looking at {self.view}")
        elif found.items and query.verb == "save":
            reply = replace(reply, text=_saved(query, found))
        self.atlas.last = found
        return reply

    @property
    def _pixels(self) -> Pixels | None:
        return self._atlas.view.pixels if self._atlas else None

    @naming_keywords(*MapKeywords.__annotations__)
    def _look_at(self, image: ImageSource, aoi: shapely.Geometry | None) -> None:
        (mapper,) = Region(self.model, [[image]], replace(self._options, aoi=aoi)).mappers
        view = View.around(mapper.scene, mapper.scene.width / 2, mapper.scene.height / 2)
        _ = view.pixels  # a damaged file is refused before the old one is given up
        self._atlas, self._talk = Atlas(mapper, view), []

    def _move(self, view: View) -> None:
        _ = view.pixels
        self.atlas.view, self.atlas.last, self._talk = view, None, []


def _destination(view: View, query: Query) -> View:
    """Return the whole image, the tile in the middle of a part of it, or the tile a step away."""
    part, middle = query.argument, view.corners.mean(axis=0)
    if part in ("whole", "here"):
        return view.whole if part == "whole" else View.around(view.scene, *(view.focus or middle))
    if query.verb == "go":
        return View.around(view.scene, *view.whole.region(part).centroid.coords[0])
    step = view.steps(part) * view.scene.tile.size_px
    size = view.length([np.array([middle, middle + step])], query.unit)
    share = query.number / size if query.number and size else 1
    return View.around(view.scene, *(middle + share * step))


def _saved(query: Query, found: Selection) -> str:
    """Write a selection to the file that a query names, or to a new one of its format."""
    if not query.argument or found.noun == "junctions":
        return 'Nothing was written. Chat saves roads ("save them to a.gpkg"), and prints any WKT.'
    path, drawn = Path(unquoted(query.argument)).expanduser(), found.table.drawn
    if not query.argument.startswith("["):
        names = (Path(f"chat-{number}.{query.argument}") for number in count(1))
        path = next(name for name in names if not name.exists())
    is_osm = path.suffix.lower() == ".osm"
    if found.table.has_known and all(step.kind == "scope" for step in found.steps[1:]):
        drawn.save(path, merged=not is_osm)  # as `predict` does: known roads stay as they came
        new = counted(len(drawn.roads), "new road")
        return f"Wrote {new if is_osm else f'the known roads and {new}'} to {path}."
    roads = list(map(Road, found.items[0].outline)) if found.noun == "route" else found.roads
    part = replace(drawn.part, roads=_bare(roads))
    if found.noun in ("route", "blocks") or any(STATUS in road.attributes for road in roads):
        if is_osm:
            raise UserError("an .osm file would add these roads to the map again. Use .geojson.")
        part = SceneRoads(part.scene, part.roads)
    replace(drawn, part=part).save(path)
    return f"Wrote {Answer(query, found).subject} to {path}."


def _bare(roads: Roads) -> Roads:
    """Return roads without the attribute that the table gave them."""
    return [
        replace(r, attributes={k: v for k, v in r.attributes.items() if k != STATUS}) for r in roads
    ]
