"""The language of queries, which docs/chat.md describes: its grammar, and a query as data.

`count roads new length > 50 m` is a verb and a selection. A selection is a noun and then steps,
which apply from left to right. Square brackets quote the user.
"""

import re
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Self

NOUNS = "roads|segments|junctions|networks|blocks|neighbours|route"
NUMBER_FIELDS = "length|confidence|lanes|speed|arms|crossings|spacing|curve|vertices|area"
WORD_FIELDS = "name|class|surface|heading|direction|status|part|density|bbox|time"
FLAGS = (
    "new|predicted|known|unseen|named|oneway|bridge|tunnel|deadend|attached|loop|curvy|major|minor|"
    "sure|unsure"
)
FORMATS = "geojson|gpkg|shp|csv|osm|graphml|parquet|fgb|png|kml|gpx"
ASIDE = r"(?:thanks|help|manual|about|go whole|go here)[^;]*"  # leaves the subject as it was
UNITS = "m|km|mi|yd|ft|px|lonlat|mph|kph|ha"
SIDES = "north|south|east|west|top|bottom|left|right|middle|edge"

QUOTE = r"\[[^\[\]]+\]"
_SIDES = rf"(?:{SIDES})(?: (?:{SIDES})){{0,2}}"
_PART = rf"(?P<word>{_SIDES})"
_NESTED = r"\( (?:[^()]|\((?:[^()]|\([^()]*\))*\))* \)"
_PLACE = rf"(?P<place>{QUOTE}|{_NESTED}|here|{_SIDES})"
_AMOUNT = rf"(?P<number>-?\d*\.?\d+)(?: (?P<unit>{UNITS}))?"
_COUNT = r"(?: (?P<count>[1-9]\d*|all))?"
_AXIS = r"(?:\b(x|y|lon(?:g|gitude)?|lng|lat(?:itude)?)\s*[=:]?\s*)?"
_VALUE = r"(-?\d{1,9}(?:\.\d+)?)(?:\s*°)?(?:\s*([nsew])\b)?"
POINT = re.compile(rf"{_AXIS}{_VALUE}(?:\s*[,;/]\s*|\s+){_AXIS}{_VALUE}", re.IGNORECASE)

FILTERS = {
    "flag": f"(?P<word>{FLAGS})",
    "value": f"(?P<word>{QUOTE})",
    "compare": f"(?P<word>{NUMBER_FIELDS}) (?P<op>[<>]=?|=) (?:{_AMOUNT}|{_PLACE})",
    "running": f"running {_PART}",
    "meets": f"meets {_PLACE}",
    "within": f"(?:within {_AMOUNT}|near) {_PLACE}",
    "beyond": f"{_PART} of {_PLACE}",
    "in": f"in {_PART}",
}
STEPS = FILTERS | {
    "noun": f"(?P<word>{NOUNS})",
    "traced": f"traced {_PLACE}",
    "scope": "(?P<word>whole|tile)",
    "stop": f"(?P<word>from|to|via) {_PLACE}",
    "mode": "(?P<word>walk|bike|drive)",
    "at": f"at {_AMOUNT}",
    "fastest": "fastest",
    "rank": f"(?P<op>most|least) (?P<word>{NUMBER_FIELDS}|north|south|east|west){_COUNT}",
    "nearest": f"(?P<op>nearest|farthest) {_PLACE}{_COUNT}",
    "item": r"item (?P<count>[1-9]\d*|last)",
}
RANKS = ("rank", "nearest", "item")

_SELECTION = f"(?P<steps>(?:{NOUNS}|traced).*?)"
VERBS = {
    "any|count|list|summary|wkt|geojson": f" {_SELECTION}",
    "show": f"(?P<argument>(?: (?:{NUMBER_FIELDS}|{WORD_FIELDS}|{QUOTE}))+) {_SELECTION}",
    "check": f" {_SELECTION} if (?P<tests>.+?)",
    "save": rf" {_SELECTION}(?: to (?P<argument>\[[^\[\]]*\.[A-Za-z]\w* ?\]|{FORMATS}))?",
    "distance": " (?P<steps>from .+ to .+?)",
    "go": f" (?:{_SELECTION}|(?P<argument>{QUOTE}|{_SIDES}|whole|here))",
    "pan": f" (?P<argument>{_SIDES})(?: {_AMOUNT})?",
    "about": f" (?P<argument>image|model|map|{QUOTE})",
    "open|skip": f" (?P<argument>{QUOTE})",
    "cannot": f" (?P<argument>{QUOTE})(?: {_SELECTION})?",
    "look": f"(?: {_SELECTION})?",
    "next|reset|thanks|help|edit|manual|general|unclear": "",
}


@dataclass(frozen=True)
class Location:
    point: tuple[float, float]
    lonlat: bool = False  # or else the pixels of the image file

    @classmethod
    def read(cls, text: str) -> Self | None:
        """Return the place that a text such as "120, 80" or "48.8 N, 2.3 E" is, if any."""
        if not (match := POINT.fullmatch(text.lower().strip("[]() "))):
            return None
        axis, first, first_side, _, second, second_side = match.groups("")
        x, y = (
            -abs(float(number)) if side in ("s", "w") else float(number)
            for number, side in ((first, first_side), (second, second_side))
        )
        y_first = axis.startswith(("y", "lat")) or first_side in ("n", "s")
        return cls((y, x) if y_first else (x, y), "." in first + second)

    def __str__(self) -> str:
        return str(self.point) if self.lonlat else "pixel ({:g}, {:g})".format(*self.point)


@dataclass(frozen=True)
class Step:
    kind: str  # a key of `STEPS`
    word: str = ""
    op: str = ""
    number: float | None = None
    unit: str | None = None
    place: "Place" = ""
    count: str = ""  # how many a rank keeps, or which item
    negated: bool = False
    alternative: "Step | None" = None  # what follows "or"
    text: str = field(default="", compare=False)

    @property
    def options(self) -> list["Step"]:
        return [self, *(self.alternative.options if self.alternative else [])]


Steps = tuple[Step, ...]
Place = str | Location | Steps  # a text is a part of the view, or "here"


@dataclass(frozen=True)
class Query:
    verb: str
    steps: Steps = ()
    argument: str = ""  # the fields to show, a file, a place or some words, by the verb
    tests: Steps = ()  # of `check`
    number: float | None = None  # how far to pan
    unit: str | None = None  # of the answer
    text: str = field(default="", compare=False)


def parse(text: str) -> list[Query]:
    """Return the queries of a text, or raise ValueError."""
    return list(map(_query, re.split(r" ; (?![^\[]*\])", text.strip())))


def unquoted(text: str) -> str:
    return text.strip("[] ")


def _query(text: str) -> Query:
    for verbs, rest in VERBS.items():
        if match := re.fullmatch(f"(?P<verb>{verbs}){rest}(?: as (?P<answer>{UNITS}))?", text):
            found = {name: value for name, value in match.groupdict().items() if value}
            steps, tests = (_steps(found.get(name, "")) for name in ("steps", "tests"))
            if any(test.kind not in FILTERS for test in tests):
                break
            number = float(found["number"]) if "number" in found else None
            argument, unit = found.get("argument", "").strip(), found.get("unit", match["answer"])
            return Query(match["verb"], steps, argument, tests, number, unit, text)
    raise ValueError(f"not a query: {text}")


def _steps(text: str) -> Steps:
    steps = []
    while text:
        step = first_step(text)
        steps.append(step)
        text = text[len(step.text) + 1 :]
    stops = [step.word for step in steps if step.kind == "stop"]
    is_route = bool(steps) and steps[0].word in ("route", "from")
    if not (stops.count("from") == stops.count("to") == 1 if is_route else not stops):
        raise ValueError("a route, and only that, has a start and an end")
    if any(one.kind == "noun" and two.kind == "stop" for one, two in combinations(steps[1:], 2)):
        raise ValueError("a route's places come before the next noun")
    return tuple(steps)


def first_step(text: str) -> Step:
    """Return the step that a text begins with."""
    for kind, pattern in STEPS.items():
        negation = "(?P<negated>not )?" if kind in FILTERS else ""
        if match := re.match(f"{negation}{pattern}(?= |$)", text):
            found = {name: value for name, value in match.groupdict().items() if value}
            step = Step(kind, text=match[0], **found)  # type: ignore[arg-type]
            number = float(found["number"]) if "number" in found else None
            step = replace(step, number=number, negated="negated" in found)
            if (place := found.get("place", "")).startswith("("):
                step = replace(step, place=_query(f"list {place[2:-2]}").steps)
            elif place.startswith("["):
                step = replace(step, place=Location.read(place) or _steps(f"roads {place}"))
            if kind in FILTERS and text.startswith(" or ", match.end()):
                other = first_step(text[match.end() + len(" or ") :])
                if other.kind not in FILTERS:
                    break
                step = replace(step, alternative=other, text=f"{step.text} or {other.text}")
            return step
    raise ValueError(f"not a step: {text}")
