"""Running a selection's steps: which roads, junctions, networks, blocks or route it means."""

import math
from functools import cache, cached_property
from operator import eq, ge, gt, le, lt

import numpy as np
import shapely
from more_itertools import map_reduce

from navgpt_lite.conversation.legend import Declined, Legend
from navgpt_lite.conversation.query import FILTERS, RANKS, Location, Place, Step, Steps
from navgpt_lite.conversation.table import MILE_KM, Item, RoadTable
from navgpt_lite.conversation.view import METRES, View
from navgpt_lite.errors import UserError
from navgpt_lite.mapping.mapper import Mapper
from navgpt_lite.roads.geometry import from_shapely, length
from navgpt_lite.roads.types import Point, Road, Roads
from navgpt_lite.vectors.schemas import speed_kph

MAX_WHOLE_TILES = 1000  # in area: a larger image is a job for `predict`
MODE_KPH = {"drive": 30, "bike": 15, "walk": 5}  # a car's is for roads that state none
NEAR_TILES = 0.25  # how far "near" reaches
COMPARE = {"<": lt, "<=": le, "=": eq, ">=": ge, ">": gt}
FLAG_VALUES = {  # each flag's field, and the values that it stands for
    "new": ("status", ["missing"]),
    "predicted": ("status", ["missing"]),
    "known": ("status", ["known", "undetected"]),
    "unseen": ("status", ["undetected"]),
    "oneway": ("direction", ["one-way"]),
    "bridge": ("level", ["bridge"]),
    "tunnel": ("level", ["tunnel"]),
}
FLAG_TESTS = {
    "sure": Step("compare", "confidence", ">=", 0.8),
    "unsure": Step("compare", "confidence", "<", 0.5),
    "curvy": Step("compare", "curve", ">", 1.1),
}
# These speak of a whole street. Any other filter keeps those of its segments that pass.
OF_WHOLE = {"meets", "within", "length", "crossings", "curve", "curvy", "vertices", "loop", "edge"}


class Atlas:
    """An open image: the view, and the roads of each part that has been asked about."""

    def __init__(self, mapper: Mapper, view: View) -> None:
        self.mapper, self.view = mapper, view
        self.legend = Legend(mapper.model.labels, mapper.known)
        self.last: Selection | None = None
        self.trace = cache(Mapper(mapper.model, mapper.scene).trace)
        self._tables: dict[View, RoadTable] = {}

    def table(self, view: View) -> RoadTable:
        if math.prod(view.size) > MAX_WHOLE_TILES * view.scene.tile.size_px**2:
            raise UserError(f"{view.scene.name} is too large to map in chat. Use predict.")
        if view not in self._tables:
            self._tables[view] = RoadTable(view, self.mapper, self.legend)
        return self._tables[view]

    def select(self, steps: Steps) -> "Selection":
        return Selection(self, self.table(self._scope(steps)), steps)

    def _scope(self, steps: Steps) -> View:
        """A name, or a place beyond the view, widens a question. A follow-up keeps its scope."""
        view, options = self.view, [one for step in steps for one in step.options]
        if asked := [step.word for step in steps if step.kind == "scope"]:
            return view.whole if asked[-1] == "whole" else view
        values = [one for one in options if one.kind == "value"]
        names = [one for one in values if self.legend.look_up(one.word)[0] == "name"]
        if self.last and self.last.steps[1:] and all(one.negated for one in names):
            before = {step for step in self.last.steps if step.kind != "item"}
            if before <= set(steps) and steps[0].word != "route":
                return self.last.view
        points = [one.place for one in options if isinstance(one.place, Location)]
        is_beyond = not all(view.holds(view.locate(point)) for point in points)
        is_named = names or any(isinstance(one.place, tuple) for one in options)
        return view.whole if is_named or is_beyond else view


class Selection:
    def __init__(self, atlas: Atlas, table: RoadTable, steps: Steps) -> None:
        self.atlas, self.table, self.view, self.steps = atlas, table, table.view, steps
        self.noun, self.items = "segments", [Item([road]) for road in table.roads]
        self.unstated = set[str]()  # the fields for lack of which something was left out
        self.ties = 0  # with the last of a rank
        self.place = cache(self._place)
        self._is_ranked = False
        options = {step.kind: step for step in steps}
        self.mode = options["mode"].word if "mode" in options else "drive"
        at = options.get("at", Step("at"))
        self.given_kph = at.number and at.number * (MILE_KM if at.unit == "mph" else 1)
        self.stops = [s.place for word in ("from", "via", "to") for s in steps if s.word == word]
        self.last_steps = steps  # those from the last noun on
        for number, step in enumerate(steps):
            if step.word == "route":
                self._route(steps[number + 1 :])
            elif step.kind == "traced":
                self.noun, self.items = "roads", self._streets(atlas.trace(self.point(step.place)))
            elif step.kind == "noun":
                self._step_to(step.word, is_first=not number)
                self.last_steps = steps[number:]
            elif step.kind in FILTERS and self.noun != "route":
                self.items = self.passing(self.items, step)
            elif step.kind in RANKS:
                self._rank(step)

    @property
    def roads(self) -> Roads:
        return Item.roads_of(self.items)

    @property
    def shape(self) -> shapely.Geometry:
        return shapely.GeometryCollection([item.shape for item in self.items])

    @property
    def is_road(self) -> bool:
        return self.noun in ("roads", "segments", "route")

    @property
    def region(self) -> shapely.Geometry:
        """The view, or the part of it that the steps keep to."""
        region = shapely.box(*self.view.box)
        for step in self.steps:
            region = self._cut(region, step) if step.kind == "in" else region
        return region

    def kph(self, road: Road) -> float:
        stated = speed_kph(road.attributes) if self.mode == "drive" else None
        return self.given_kph or stated or MODE_KPH[self.mode]

    def point(self, place: Place) -> Point:
        """Return a place as one point: of a road, its middle."""
        return shapely.shortest_line(shape := self.place(place), shape.centroid).coords[0]

    def require(self, field: str, unit: str | None = None) -> None:
        """Decline a field or a unit that nothing here can give."""
        has_known, words = self.table.has_known, self.table.legend.words
        if field in ("status", "name", "direction", "level", "speed") and not has_known:
            raise Declined(f"Only a known map tells a road's {field}. Start with --known ROADS.")
        if field in ("class", "surface", "lanes") and not words.get(field):
            raise Declined(f"Neither the model nor a known map states a road's {field}.")
        if unit in METRES and unit != self.view.unit(unit):
            raise Declined("This image has no scale, so give a length in px.")

    def passing(self, items: list[Item], step: Step) -> list[Item]:
        """Return the items that pass a filter. In a part, a road is only its stretch there."""
        if not self.is_road or any({x.kind, *x.word.split()} & OF_WHOLE for x in step.options):
            return [item for item in items if self._passes(item, step)]
        roads = Item.roads_of(items)
        if all(one.kind == "in" for one in step.options):
            pieces = ((road, from_shapely(self._cut(Item([road]).shape, step))) for road in roads)
            roads = [road.along(line) for road, own in pieces for line in own if length(line) > 0.1]
        else:
            roads = [road for road in roads if self._passes(Item([road]), step)]
        return self._streets(roads)

    def _cut(self, shape: shapely.Geometry, step: Step) -> shapely.Geometry:
        region = shapely.union_all([self.view.region(one.word) for one in step.options])
        return shape - region if step.negated else shape & region

    def _passes(self, item: Item, step: Step) -> bool:
        fits = [(self._fits(item, one), one) for one in step.options]
        if any(fit is not None and fit != one.negated for fit, one in fits):
            return True
        self.unstated.update(self._field(one)[0] for fit, one in fits if fit is None)
        return False

    def _field(self, step: Step) -> tuple[str, list[str]]:
        """Return the field that a filter reads, and the values that it wants."""
        if step.kind == "value" or step.word in ("major", "minor"):
            field, _, values = self.table.legend.look_up(step.word)
            return field, values
        return FLAG_VALUES.get(step.word, (FLAG_TESTS.get(step.word, step).word, []))

    def _fits(self, item: Item, step: Step) -> bool | None:
        """Whether an item fits a filter, negation aside, or None if it states no such value."""
        table, shape, step = self.table, item.shape, FLAG_TESTS.get(step.word, step)
        field, values = self._field(step)
        self.require({"predicted": "", "named": "name"}.get(step.word, field), step.unit)
        taught = table.legend.words.get(field, {})
        if taught and values and not (table.has_known or taught.keys() & values):
            raise Declined(f"This model knows a road's {field} only as {', '.join(taught)}.")
        if values:
            columns = ("name", "ref") if field == "name" else (field,)
            words = {table.word(road, name) for road in item.roads for name in columns} - {None}
            return any(str(w).removesuffix(" link") in values for w in words) if words else None
        if step.kind == "compare":
            value, asked = table.number(item, field, step.unit), step.number
            if asked is None:
                other = self.atlas.select(step.place).roads if isinstance(step.place, tuple) else []
                asked = table.number(Item(other), field) if other else None
            elif field == "confidence" and asked > 1:
                asked /= 100
            if value is None or asked is None:
                return None
            # To four figures, so that a road that is said to be 100 m long is not over 100 m.
            return COMPARE[step.op](float(f"{value:.4g}"), float(f"{asked:.4g}"))
        if step.place and self._is_part_of(item, step.place):
            return step.negated  # a road neither meets nor avoids itself
        match step.kind, step.word:
            case "in", part:
                return shape.intersects(self.view.region(part))
            case "running", part:
                way = Road(np.array([(0, 0), self.view.steps(part)]))
                return table.word(way, "heading") == table.word(item.roads[0], "heading")
            case "meets", _:
                return table.meets(item, self.place(step.place))
            case "within", _:
                gap = table.distance(shape, self.place(step.place), step.unit)
                return round(gap, 3) <= (self.near if step.number is None else step.number)
            case "beyond", part:
                start, end = shapely.shortest_line(self.place(step.place), shape.centroid).coords
                return bool(np.subtract(end, start) @ self.view.steps(part) > table.touch_px)
            case _, "named":
                return any(table.word(road, "name") for road in item.roads)
            case _, "deadend":
                return bool(table.on(table.dead_ends, shape))
            case _, "loop":
                return shape.is_closed
        return shape.dwithin(table.main_network, table.touch_px)  # "attached"

    @cached_property
    def near(self) -> int:
        side = np.array([(0, 0), (self.view.scene.tile.size_px, 0)])
        return round(NEAR_TILES * self.view.length([side]))

    def _is_part_of(self, item: Item, place: Place) -> bool:
        """Whether a place is, or holds, this very road or junction."""
        shape, parts = item.shape, shapely.get_parts(self.place(place))
        if shapely.get_dimensions(shape) != shapely.get_dimensions(parts[0]):
            return False
        middles = [Item([road]).shape.interpolate(0.5, normalized=True) for road in item.roads]
        probes = middles if shape.length and not shape.area else [shape]
        return shapely.dwithin(probes, self.place(place), 0.01).all()

    def _place(self, place: Place) -> shapely.Geometry:
        if isinstance(place, Location):
            return shapely.Point(self.view.locate(place))
        if isinstance(place, str):
            here = self.atlas.view.focus or self.atlas.view.anchor("middle")
            return shapely.Point(here if place == "here" else self.view.anchor(place))
        if not (found := self.atlas.select(place)).items:
            raise Declined(f"Found no {' '.join(step.text for step in place)} to measure from.")
        return found.shape

    def _streets(self, roads: Roads) -> list[Item]:
        """Return segments as items: those of one name are one road. The longest comes first."""
        is_merged = self.noun == "roads"
        groups = map_reduce(
            roads, lambda road: (is_merged and self.table.word(road, "name")) or road
        )
        items = list(map(Item, groups.values()))
        return items if self._is_ranked else sorted(items, key=lambda item: -item.shape.length)

    def _step_to(self, noun: str, is_first: bool) -> None:
        table, roads, shape, own = self.table, self.roads, self.shape, set(self.roads)
        self.noun, self._is_ranked = noun.replace("neighbours", "roads"), False
        if noun == "junctions":
            self.items = table.junctions if is_first else table.on(table.junctions, shape)
        elif noun == "networks":
            self.items = table.networks(roads)
        elif noun == "blocks":
            areas = shapely.polygonize([Item([road]).shape for road in table.joined(roads)]).geoms
            items = (Item(list(map(Road, from_shapely(area.boundary))), area) for area in areas)
            self.items = sorted(items, key=lambda item: -item.shape.area)
        elif noun == "neighbours":
            others = self._streets([road for road in table.roads if road not in own])
            self.items = [item for item in others if table.meets(item, shape)]
        else:
            self.items = self._streets(roads)

    def _rank(self, step: Step) -> None:
        self._is_ranked, self.ties = True, 0
        if step.kind == "item":
            self.items = self.items[-1 if step.count == "last" else int(step.count) - 1 :][:1]
            return
        self.require(step.word)
        values = {}
        for item in self.items:
            if step.place and not self._is_part_of(item, step.place):
                values[item] = item.shape.distance(self.place(step.place))
            elif not step.place and (value := self.table.number(item, step.word)) is not None:
                values[item] = value
        if not step.place and len(values) < len(self.items):
            self.unstated.add(step.word)
        items = sorted(values, key=values.__getitem__, reverse=step.op in ("most", "farthest"))
        self.items = kept = items if step.count == "all" else items[: int(step.count or 1)]
        self.ties = sum(abs(values[one] - values[kept[-1]]) < 0.005 for one in items[len(kept) :])

    def _route(self, steps: Steps) -> None:
        roads, is_fastest = self.table.roads, Step("fastest") in steps
        for step in steps:
            if step.kind == "noun":
                break
            if step.kind in FILTERS and step.negated:  # a road that states nothing is not avoided
                roads = [road for road in roads if not self._fits(Item([road]), step)]
            elif step.kind in FILTERS:
                roads = [road for road in roads if self._passes(Item([road]), step)]
        stops = list(map(self.point, self.stops))
        # Any road in a part will do, so take the nearest network that reaches every part.
        if regions := [
            self.view.region(x) for x in self.stops if isinstance(x, str) and x != "here"
        ]:
            serving = [n for n in self.table.networks(roads) if n.shape.intersects(regions).all()]
            serving.sort(key=lambda network: network.shape.distance(shapely.points(stops)).min())
            roads = Item.roads_of(serving[:1])

        def cost(road: Road) -> float:
            return length(road.line) / (self.kph(road) if is_fastest else 1)

        legs = roads and self.table.way(roads, stops, cost, on_foot=self.mode == "walk")
        self.noun, self.items = "route", []
        if legs:
            points = [legs[0].line[0], *(point for leg in legs for point in leg.line[1:])]
            self.items = [Item(legs, shapely.LineString(points))]
