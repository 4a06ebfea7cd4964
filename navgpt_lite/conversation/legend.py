"""What the columns, values and names of a model and a known map are called in a question."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from more_itertools import substrings

from navgpt_lite.errors import UserError
from navgpt_lite.roads.types import LabelSpec, Roads, Value

COLUMNS = {
    "class": "class|highway|road type|type|fclass|category|road class",
    "surface": "surface|paved|surface type|material",
    "lanes": "lanes|lane number|lane count",
}
# The columns whose values are codes: SpaceNet's, and any that is a switch.
ROAD_TYPES = "motorway|primary|secondary|tertiary|residential|unclassified|track"
SWITCH = {"1": "yes", "true": "yes", "yes": "yes", "0": "no", "false": "no", "no": "no"}
CODES = {
    "road_type": {str(code): word for code, word in enumerate(ROAD_TYPES.split("|"), 1)},
    "paved": {code: "paved" if SWITCH.get(code) == "yes" else "unpaved" for code in [*SWITCH, "2"]},
}
# A general word, its field, and the values that it covers.
GROUPS = {
    "paved": ("surface", "asphalt|concrete|tarmac|sealed|blacktop|paving stones|sett|cobblestone"),
    "unpaved": ("surface", "dirt|gravel|unsealed|compacted|fine gravel|ground|earth|sand|grass"),
    "major": ("class", "motorway|trunk|primary|secondary"),
    "minor": ("class", "tertiary|residential|unclassified|service|track|living street"),
}
SYNONYMS = {  # each holds unless a road has that very value
    **dict.fromkeys(("asphalt", "tarmac", "sealed", "blacktop", "surfaced"), "paved"),
    **dict.fromkeys(("dirt", "gravel", "unsealed", "unsurfaced", "earth"), "unpaved"),
    **{"freeway": "motorway", "expressway": "motorway", "highway": "major", "alley": "service"},
}
STREET_WORDS = "street|road|avenue|lane|drive|boulevard|court|place|close|crescent|terrace|way"
ABBREVIATIONS = {"st": "street", "rd": "road", "ave": "avenue", "ln": "lane", "dr": "drive"}
TYPO_LIKENESS, MAX_NAME_WORDS = 0.86, 5


class Declined(UserError):
    """A query asks what nothing here states. The message is the answer."""


class Legend:
    """Each column is a field: "class", "surface", "lanes", or else its own name."""

    def __init__(self, labels: LabelSpec, known: Roads | None) -> None:
        values = defaultdict(dict, {c: dict.fromkeys(own) for c, own in labels.attributes.items()})
        for road in known or []:
            for column, value in road.attributes.items():
                values[column][value] = None
        self.words: dict[str, dict[str, None]] = defaultdict(dict)  # of each field, in order
        self.columns: dict[str, tuple[str, Mapping[str, str]]] = {}  # each one's field and codes
        for column in sorted(values, key=lambda name: name not in ("highway", "surface")):
            words = list(map(spoken, values[column]))
            field = next((f for f in COLUMNS if re.fullmatch(COLUMNS[f], spoken(column))), column)
            codes = CODES.get(column, {} if field == "lanes" else SWITCH)
            self.columns[column] = field, (codes := codes if set(words) <= set(codes) else {})
            self.words[field] |= dict.fromkeys(codes.get(word, word) for word in words)
        self.names = {_in_full(name): str(name) for c in ("name", "ref") for name in values[c]}

    def word(self, attributes: Mapping[str, Value], field: str) -> str | None:
        """Return what a road's attributes say of a field."""
        for column, (own, codes) in self.columns.items():
            if field in (own, column) and column in attributes:
                return codes.get(word := spoken(attributes[column]), word)
        return None

    def mentioned(self, line: str) -> Iterator[str]:
        """Yield the names in a line, as it spells them. One of a single word must be exact."""
        yield from self.names.values()
        for words in substrings(re.findall(r"[\w'-]+", line)):
            if 1 < len(words) <= MAX_NAME_WORDS and _in_full(" ".join(words)) in self.names:
                yield " ".join(words)

    def column(self, text: str) -> str:
        for column in self.columns:
            if spoken(column) == spoken(text.strip("[]")):
                return column
        raise Declined(f"No column is named {text}. There are: {', '.join(self.columns) or 'none'}")

    def look_up(self, text: str) -> tuple[str, str, list[str]]:
        """Return the field that some words speak of, how to say them, and the values meant."""
        meanings: dict[str, tuple[str, str, list[str]]] = {}
        for general, (field, own) in GROUPS.items():
            meanings |= {word: (field, word, [word]) for word in own.split("|")}
            meanings[general] = field, general, [general, *own.split("|")]
        meanings |= {word: meanings[usual] for word, usual in SYNONYMS.items()}
        for field, words in reversed(self.words.items()):
            if set(words) <= {"yes", "no"}:
                meanings[spoken(field)] = field, spoken(field), ["yes"]
            elif field not in ("name", "ref"):
                meanings |= {word: (field, word, [word]) for word in words if word not in GROUPS}
        for full, name in self.names.items():
            meanings[full] = "name", name, [name]
        stems = [re.sub(f" ({STREET_WORDS})$", "", full) for full in self.names]
        asked = _in_full(text.strip("[]"))
        if stems.count(asked) == 1 and asked not in meanings:  # "elm" for Elm Street
            asked = list(self.names)[stems.index(asked)]
        for word in asked, asked.removesuffix("s"), re.sub(r" (road|street)s?$", "", asked):
            if word in meanings:
                return meanings[word]
        for word in difflib.get_close_matches(asked, meanings, 1, TYPO_LIKENESS):
            if re.findall(r"^.|\d+", word) == re.findall(r"^.|\d+", asked):  # not "hill" for "mill"
                return meanings[word]
        raise Declined(f'No road here is named or marked "{text[1:-1]}", so that is not answered.')


def spoken(name: Value) -> str:
    return re.sub(r"[-.,_\s]+", " ", str(name).lower().removesuffix(".0")).strip()


def _in_full(name: Value) -> str:
    return " ".join(ABBREVIATIONS.get(word, word) for word in spoken(name).split())
