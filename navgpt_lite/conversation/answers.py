"""Exact answers to queries. Each says what it measured, so that a misunderstanding shows."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import shapely
from more_itertools import map_reduce

from navgpt_lite.conversation import query as grammar
from navgpt_lite.conversation.query import QUOTE, Location, Query, Step, Steps
from navgpt_lite.conversation.selection import MODE_KPH, Selection
from navgpt_lite.conversation.table import Item
from navgpt_lite.conversation.view import View
from navgpt_lite.roads.captions import NO_ROADS, ROAD_FOUND, write_caption
from navgpt_lite.roads.geometry import CAPTION_TOLERANCE_PX, simplify
from navgpt_lite.roads.types import Lines, Prediction, Road, Roads, lines_of
from navgpt_lite.terminal import counted

MAX_LISTED = 10
NUMBERS = grammar.NUMBER_FIELDS.split("|")
QUARTERS = ("north west", "north east", "south west", "south east")
WORDS = {  # how the words of a query are said, unless as they are
    **{"most length": "longest", "least length": "shortest", "all": "first"},
    **{"in edge": "at the edge", "in": "in the", "meets": "meeting", "traced": "traced at"},
    **{f"most {side}": f"furthest {side}" for side in ("north", "south", "east", "west")},
    **{"<": "under", "<=": "at most", ">=": "at least", ">": "over", "=": "exactly"},
    **{"most": "highest", "least": "lowest", "nearest": "nearest to", "farthest": "farthest from"},
    **{"drive": "by car", "bike": "by bicycle", "walk": "on foot", "oneway": "one-way"},
    **{"new": "missing from the map", "unseen": "in the map but undetected", "deadend": "dead end"},
    **{"sure": "confidence at least 0.8", "unsure": "confidence under 0.5", "curve": "sinuosity"},
    **{"attached": "joined to the main network", "spacing": "distance to the next junction"},
    **{"speed": "speed limit", "crossings": "junction count", "lanes": "lane count", "kph": "km/h"},
}


@dataclass(frozen=True, eq=False)
class Reply:
    text: str
    view: View | None = None  # whose roads it is about
    lines: Lines = field(default_factory=list)  # what it singles out. A node has no length


class Answer:
    """A selection in words. A verb is the method of its name, or else is answered as `list`."""

    def __init__(self, query: Query, found: Selection) -> None:
        self.query, self.found, self.items, self.unit = query, found, found.items, query.unit
        self.table, self.view = table, view = found.table, found.view
        self.is_narrowed = [step.word for step in found.steps] not in (["roads"], ["segments"])
        self.axes = "[longitude, latitude]" if view.scene.crs and self.unit != "px" else "[pixels]"
        self.subject = counted(len(self.items), found.noun.removesuffix("s"))
        self.subject += self._conditions(found.steps)
        if view.scope:
            is_current = view in (found.atlas.view, view.whole)
            self.subject += f" in {view.scope if is_current else 'the earlier tile'}"
        total = f", {self._length(found.roads)} in all" if found.is_road else ""
        self.opening = f"Found {self.subject}{total}"
        # The paper's captions answer the plainest questions about a tile.
        self.is_plain = not (self.is_narrowed or self.unit or view.scope or table.has_known)

    def reply(self) -> Reply:
        is_empty = not self.items and self.query.verb != "distance"
        said = [self._nothing() if is_empty else getattr(self, self.query.verb, self.list)()]
        for name in sorted(self.found.unstated):
            said.append(f"Any with no {WORDS.get(name, name)} stated are left out.")
        if self.found.ties:
            said.append(f"Tied with {self.found.ties:,} more.")
        if self.unit not in (None, "px") and not self.view.scene.source_m:
            said.append("The image is not georeferenced, so this is in pixels.")
        marked = [line for item in self.items for line in item.outline if self.is_narrowed]
        return Reply(" ".join(said), self.view, marked)

    def any(self) -> str:
        return ROAD_FOUND if self.is_plain else self.count()

    def count(self) -> str:
        found, (noun, *rest) = self.found, self.found.steps
        filters = [step for step in rest if step.kind != "scope"]
        if self.is_plain:
            return f"Found {self.subject}."
        if not found.is_road or any(step.kind not in grammar.FILTERS for step in filters):
            return self.list()
        said = [f"{self.opening}."]
        for number in range(min(2, len(filters))):  # of all, and of those that pass one filter
            among = Selection(found.atlas, self.table, (noun, *filters[:number]))
            said.append(
                f"That is {len(self.items) / len(among.items):.0%} of {len(among.items):,} "
                f"{noun.word}{self._conditions(among.steps)}, and "
                f"{found.shape.length / among.shape.length:.0%} of their length."
            )
        if self.table.has_known and not filters:
            said.append(self._breakdown("status"))
        return " ".join(said)

    def list(self) -> str:
        if self.found.noun == "route":
            return self._route()
        if self.is_plain and self.view.size == self.view.scene.source_size:
            return write_caption(Prediction(self.table.roads))
        limit = len(self.items) if self.found.steps[-1].count.isdecimal() else MAX_LISTED
        rows = [self._row(item) for item in self.items[:limit]]
        numbered = [f"#{n} {row}" for n, row in enumerate(rows, 1)] if rows[1:] else rows
        return f"{self.opening}: {_listing(numbered, len(self.items), '; ')} {self.axes}."

    def show(self) -> str:
        names = re.findall(rf"{QUOTE}|\w+", self.query.argument)
        return " ".join([f"{self.opening}.", *map(self._field, names)]).strip()

    def check(self) -> str:
        passed = self.items
        for test in self.query.tests:
            passed = self.found.passing(passed, test)
        verdict = f"Partly: {len(passed)} of them, for {self._length(Item.roads_of(passed))}"
        if not passed:
            verdict = "Not stated" if self.found.unstated else "No"
        elif len(passed) == len(self.items):
            size = sum(item.shape.length for item in passed)
            verdict = "Yes" if math.isclose(size, self.found.shape.length) else verdict
        question = " and ".join(self._in_words(test.text) for test in self.query.tests)
        return f"{self.opening}. {_capital(question)}? {verdict}."

    def summary(self) -> str:
        table, found = self.table, self.found
        figures = [
            counted(len(found.roads), "segment"),
            counted(len(table.on(table.junctions, found.shape)), "junction"),
            counted(len(table.on(table.dead_ends, found.shape)), "dead end"),
            counted(len(table.networks(found.roads)), "connected network"),
        ]
        more = [self._breakdown(name) for name in ("status", "name") if table.has_known]
        return " ".join([f"{self.opening}, with {', '.join(figures)}.", *more])

    def distance(self) -> str:
        gap = self._gap(*map(self.found.place, self.found.stops))
        way = self._in_words(" ".join(step.text for step in self.query.steps))
        return f"{_capital(way)} is {gap} in a straight line, at the nearest."

    def wkt(self) -> str:
        parts = shapely.get_parts([item.shape for item in self.items])
        kinds = shapely.multipoints, shapely.multilinestrings, shapely.multipolygons
        shape = kinds[shapely.get_dimensions(parts[0])](parts) if len(parts) > 1 else parts[0]
        shape = shapely.transform(shape, lambda xy: self.view.scene.to_map(xy).round(7))
        text = shape.wkt if self.query.verb == "wkt" else shapely.to_geojson(shape)
        return f"{self.opening}:\n{text}"

    geojson = wkt

    def _nothing(self) -> str:
        text = f"Found no{self.subject.removeprefix('0')}."
        if self.found.noun == "route":
            return f"{text} {self._straight()}"
        if self.view != self.view.whole:
            return f'{text} "In the whole image" looks further.'
        return NO_ROADS if self.is_plain else text

    def _route(self) -> str:
        found, (way,) = self.found, self.items
        said = [f"{self.opening}: {self._course(way)} {self.axes}.", self._time()]
        places = [found.place(stop) for stop in found.stops if not isinstance(stop, str)]
        if any(place.distance(way.shape) >= 1 for place in places):
            gaps = " and ".join(self._gap(place, way.shape) for place in places)
            said.append(f"It lies {gaps} from the places given.")
        if self.table.has_known:
            runs = (f"{x} ({self._length([*own])})" for x, own in groupby(way.roads, self._name))
            said.append(f"It follows {', then '.join(runs)}.")
        return " ".join([*said, self._straight()])

    def _straight(self) -> str:
        start, *_, end = (shapely.Point(self.found.point(stop)) for stop in self.found.stops)
        return f"The ends are {self._gap(start, end)} apart in a straight line."

    def _time(self) -> str:
        found = self.found
        if not self.view.scene.source_m:
            return "The image has no scale, so that has no time."
        minutes = 60 * sum(self.view.length([r.line], "km") / found.kph(r) for r in found.roads)
        time = f"{60 * minutes:.0f} s" if minutes < 1.5 else f"{minutes:.1f} min"
        how = f"{found.given_kph:.0f}" if found.given_kph else f"an assumed {MODE_KPH[found.mode]}"
        if self.table.has_known and found.mode == "drive" and not found.given_kph:
            how = f"the map's speed limits, or else {how}"
        return f"That takes about {time} {WORDS[found.mode]}, at {how} km/h."

    def _field(self, name: str) -> str:
        view, found = self.view, self.found
        found.require(name, "km" if name == "density" else None)
        if name == "time":
            return self._time()
        if name == "bbox":
            low, high = view.names(np.reshape(found.shape.bounds, (2, 2)), self.unit)
            return f"The bounding box is from {low} to {high} {self.axes}."
        if name == "density":
            amount = view.length(lines_of(found.roads), "km") if found.is_road else len(self.items)
            what, area = "km of road" if found.is_road else found.noun, view.km2(found.region)
            return f"That is {amount / area:,.1f} {what} a km², over {area:,.3f} km²."
        if name == "part":
            each = []
            for part in QUARTERS:
                own = found.passing(self.items, Step("in", part))
                size = f" ({self._length(Item.roads_of(own))})" if found.is_road else ""
                each.append(f"{len(own)}{size} in the {part}")
            return f"By quarter: {', '.join(each)}."
        if name in NUMBERS:
            return self._statistics(name)
        return self._breakdown(self.table.legend.column(name) if name[0] == "[" else name)

    def _breakdown(self, name: str) -> str:
        def word(road: Road) -> str:
            return self.table.word(road, name) or ("unnamed" if name == "name" else "not stated")

        groups, each = map_reduce(self.found.roads, word), []
        bearing = self.view.bearing(self.items[0].outline[0])
        has_bearing = name == "heading" and len(self.items) == 1 and bearing is not None
        more = f" From end to end, the bearing is {bearing:.0f}°." if has_bearing else ""
        if len(groups) == 1:
            return f"{_capital(name)}: {next(iter(groups))}.{more}"
        sizes = Counter({value: self.view.length(lines_of(own)) for value, own in groups.items()})
        for value, size in sizes.most_common(3 * MAX_LISTED):
            count = sum(value in map(word, item.roads) for item in self.items)
            share = size / sizes.total()
            each.append(f"{value} ({count:,}, {self._length(groups[value])}, {share:.0%})")
        return f"By {name} ({self.found.noun}, length, share): {_listing(each, len(groups))}.{more}"

    def _statistics(self, name: str) -> str:
        values = {item: self.table.number(item, name, self.unit) for item in self.items}
        stated = {item: value for item, value in values.items() if value is not None}
        title, numbers = _capital(WORDS.get(name, name)), sorted(stated.values())
        if len(values) == 1 and name == "length" and self.found.is_road:
            return ""  # the opening says it
        if not stated:
            return f"{title}: not stated."
        if len(stated) < len(values):
            self.found.unstated.add(name)
        figures = numbers[0], numbers[-1], float(np.mean(numbers)), float(np.median(numbers))
        low, high, mean, median = (self._say(value, name) for value in figures)
        if low == high:
            return f"{title}: {low}{' each' if len(values) > 1 else ''}."
        text = f"{title}: from {low} to {high}, with a mean of {mean} and a median of {median}."
        if len(numbers) == 2:
            text += f" They differ by {self._say(numbers[1] - numbers[0], name)}."
        if name == "arms":
            each = [f"{count:,} with {arms}" for arms, count in Counter(numbers).items()]
            return f"{text} In all: {', '.join(each)}."
        each = [
            f"{self._name(item.roads[0]) if self.found.is_road else ''} {self._say(value, name)}"
            for item, value in [*stated.items()][:MAX_LISTED]
        ]
        return f"{text} Each: {_listing([one.strip() for one in each], len(stated))}."

    def _row(self, item: Item) -> str:
        """Say where an item is, and the values that the query chose it by."""
        table, found, size = self.table, self.found, self._length(item.roads)
        lines = item.outline
        start, end = self.view.names(np.array([lines[0][0], lines[-1][-1]]), self.unit)
        text = {
            "junctions": f"{len(item.roads)} roads meet at {start}",
            "blocks": f"{size} around, with a corner at {start}",
            "networks": f"{size} through {start}",
        }.get(found.noun, f"{size} from {start} to {end}")
        if found.is_road and len(self.items) == len(lines) == 1:
            text = self._course(item)
        notes = [self._name(road) for road in item.roads if found.noun != "blocks"]
        if all(table.word(road, "status") == "undetected" for road in item.roads):
            notes.append("undetected")
        shown = ["confidence" if found.is_road else "area"]
        for step in found.last_steps:
            if step.word == "deadend":
                tips = [node.outline[0][:1] for node in table.on(table.dead_ends, item.shape)]
                notes += [f"dead end at {self.view.names(tip, self.unit)[0]}" for tip in tips]
            elif step.kind in ("nearest", "within"):
                notes.append(f"{self._gap(item.shape, found.place(step.place))} away")
            elif step.word in NUMBERS and step.word not in ("length", "arms"):
                shown.append(step.word)
        for name in shown:
            if (value := table.number(item, name, self.unit)) is not None:
                notes.append(f"{WORDS.get(name, name)} {self._say(value, name)}")
        remark = ", ".join(dict.fromkeys(filter(None, notes)))
        return f"{text} ({remark})" if remark else text

    def _name(self, road: Road) -> str:
        is_new = self.table.word(road, "status") == "missing"
        name = "a missing road" if is_new else self.table.word(road, "name") or "an unnamed road"
        return name if self.table.has_known else ""

    def _course(self, item: Item) -> str:
        (line,) = simplify(item.outline, CAPTION_TOLERANCE_PX)
        return ", ".join(self.view.names(line, self.unit))

    def _length(self, roads: Roads) -> str:
        return self._say(self.view.length(lines_of(roads), self.unit))

    def _gap(self, a: shapely.Geometry, b: shapely.Geometry) -> str:
        return self._say(self.table.distance(a, b, self.unit))

    def _say(self, value: float, name: str = "length") -> str:
        if name in ("length", "spacing"):
            unit = self.view.unit(self.unit)
            return f"{value:,.{2 if unit in ('km', 'mi') else 0}f} {unit}"
        unit = {"speed": " mph" if self.unit == "mph" else " km/h", "area": " ha"}.get(name, "")
        return f"{round(value, 2):g}{unit}"

    def _conditions(self, steps: Steps) -> str:
        """Return a selection's steps as, for example, " (paved, in the north, longest)"."""
        at = max(n for n, step in enumerate(steps) if step.kind == "noun" or not n)
        said = [step.text for step in steps[at:] if step.kind not in ("noun", "scope")]
        if at:
            link = "joining the" if steps[at].word == "neighbours" else "of the"
            said.append(" ".join([link, *(s.text for s in steps[:at] if s.kind != "scope")]))
        return f" ({self._in_words(', '.join(said))})" if said else ""

    def _in_words(self, text: str) -> str:
        def say(match: re.Match[str]) -> str:
            if match[0].startswith("["):
                return str(Location.read(match[0]) or self.table.legend.look_up(match[0])[1])
            near = f"within {self.found.near} {self.view.unit()} of"
            return WORDS.get(match[0], near)

        text = re.sub(r"(within [\d.]+(?: (?:m|km|mi|yd|ft|px))?) ", r"\1 of ", text)
        text = text.replace("] [", "] and [").replace("( ", "the ").replace(" )", "")
        return re.sub(rf"{QUOTE}|(?<!\S)(?:{'|'.join(WORDS)}|near)(?![^ ,])", say, text)


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _listing(first: Sequence[str], total: int, joint: str = ", ") -> str:
    left = total - len(first)
    return joint.join([*first, f"and {left:,} more"] if left else first)
