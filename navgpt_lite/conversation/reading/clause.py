"""One question within a line: what rules can take from its terms, and the sentence that is left."""

import re
from collections.abc import Callable, Iterator

from navgpt_lite.conversation.query import AXES, Bound, Label, Part, Place, Rank

ASKS = "how|what|where|is|are|do|does|can|could|any|show|list|count|find|trace|draw|give"
NUMBER = r"\d[\d.]*"
_FILLERS = "any|a|an|the|are|is|be|that|in|on|at|of|road|they|run|running|go|going"
NEGATION = rf"(?:(not|except) (?:(?:{_FILLERS}) )*)?"
_V, _H = "top|bottom|north|south", "left|right|east|west"
_SIDE = rf"(?:{_V})(?: (?:{_H}|middle))?|(?:{_H})(?: (?:{_V}))?|middle(?: (?:{_V}|{_H}))?"
PART = rf"(?:{_SIDE})(?: edge)?|edge"
SPAN = rf"(?<!\S)((?>{PART}))(?: side)? (to )?(?:the )?({PART})(?!\S)"
SUBJECT = r"\b(road|junction|connected)\b|(?<!are )(?<!of=)(class|end)=|status="
# Turns of phrase that take more than a list of synonyms, rewritten in this order.
REWRITES = {
    r"(how many|\S*\d) unit=(\S+) of|how many unit=(\S+)( long)?": r"how long unit=\2\3",
    r"^unit=(?!lonlat)(\S+) of": r"how long unit=\1",
    r"(?<=status=missing )(\S+ )*?(from |in |on |to )?(my map|the map)": r"\1",
    r"(not|except) (\S+ ){0,3}?(my|the) map|(my|the) map (\S+ )?not( \w+)?": "status=missing",
    r"(my map|the map)(?=.*status=)|(?<=connected to )(my map|the map)": "",
    r"(on|in) my map": "status=known",
    r"(is )?(my map|the map) complete|gaps? in (my map|the map)": "status=missing",
    rf"({NUMBER}) of=lanes": r"lanes=\1",
    r"one of=lanes": "lanes=1",
    rf"of=(\S+) ({NUMBER})": r"\1=\2",
    r"of=class of (?=of=)": "",
    r"(run|go|head|lead|point|travel)(?:s|es|n?ing|ed)? (?:due )?"
    r"((?:north|south|east|west)(?: east| west)?)"
    r"(?! (?:to|and|north|south|east|west))": r"run \2 \2",
    r"(in|on|of|across|for|from|within|through(out)?|at) (the |this |that |my )?(image|map)": "",
    r"(?<!is )(?<!are )(?<!^)(?<!be )there(?! (is|are))": "therein",
    r"(unit=px|unit=lonlat) (?=@)|(location|position|coordinates?|spot|point) (?=@)": "",
    r"(?<!what does the )(image|it|this) show": r"\1 has",
    r"show (any|a(?= road))": "is there any",
    r"((any|some)thing|what is)( \S+ing)? (on|near|along|by) (the|a|it) (road|junction)": "THING",
    r"(what way|where) is (north|up)$": "QUALITY",
}


class Clause:
    """Slots are taken from the terms, and `sentence` keeps the rest."""

    def __init__(self, terms: str) -> None:
        for old, new in REWRITES.items():
            terms = " ".join(re.sub(rf"(?<!\S)(?:{old})(?!\S)", new, terms).split())
        self.sentence = terms
        self.words = set(terms.split())
        self.goes_on = terms.startswith("and ")
        self.refers = bool(self.words & {"it", "they", "route"})
        self.has_subject = bool(re.search(SUBJECT, terms))
        self.whole = bool(self._take("whole"))
        self._take("therein")
        self.places = [
            Place((float(x), float(y)), "." in x + y) for x, y in self._take(r"@(\S+)/(\S+)")
        ]
        self.gives_start = bool(re.search(rf"from (the )?(@|{PART})", terms))
        self.ends_reversed = bool(re.search(r"(to|reach) @.* from @", terms))
        self.bounds = [
            Bound(float(number), unit or None, (side in ("above", "longer")) != bool(negation))
            for negation, side, number, unit in self._take(
                rf"{NEGATION}(longer|shorter|(?:above|below)(?= \S+ unit=)) ({NUMBER})"
                r"(?: unit=(\S+))?(?: long)?",
                "road",
            )
        ]
        self.ranks = [
            Rank(word, int(nth) - 1, int(nth)) if nth else Rank(word, 0, int(count or 1))
            for nth, count, word in self._take(
                r"(?:([1-9]) th |(?:top )?([1-9]\d*) )?(longest|shortest)", "road"
            )
        ]
        self.ends: list[Place | Part] = [*self.places]
        self.ends += [
            Part(tuple(part.split())) for part in re.findall(rf"(?<!\S)(?:{PART})(?!\S)", terms)
        ]
        self.sentence = re.sub(SPAN, _as_axis, self.sentence)
        self.parts = [
            Part(tuple(words.split()), bool(negation))
            for negation, words in self._take(f"{NEGATION}({PART})")
        ]
        self.units = [unit for (unit,) in self._take(r"unit=(\S+)")]
        self.families = [family for (family,) in self._take(r"of=(\S+)", "road")]
        self.labels = [
            Label("axis", word, not negation)
            for negation, word in self._take(rf"{NEGATION}span=(\S+)")
        ] + [
            Label(family, word.replace("_", " "), not negation)
            for negation, family, word in self._take(rf"{NEGATION}(\S+)=(\S+)", "road")
        ]
        self.sentence = re.sub(r"road( road)+", "road", re.sub(NUMBER, "2", self.sentence))

    @property
    def is_about_roads(self) -> bool:
        slots = self.places or self.ranks or self.labels
        return bool(self.has_subject or slots or "route" in self.words)

    @property
    def has_slots(self) -> bool:
        return bool(self.ends or self.units or self.whole or "total" in self.words)

    def _take(self, pattern: str, leaving: str = "") -> list[tuple[str, ...]]:
        whole_words = re.compile(rf"(?<!\S)(?:{pattern})(?!\S)")
        found = [match.groups("") for match in whole_words.finditer(self.sentence)]
        self.sentence = " ".join(whole_words.sub(leaving, self.sentence).split())
        return found


def split_clauses(terms: str, is_foreign: Callable[[str], bool]) -> Iterator[str | None]:
    """Yield the questions in a line, and None for a remark about something else."""
    terms = re.sub(rf" (and ({ASKS}|junction|end=dead))\b", r" , \1", terms)
    terms = re.sub(r"(junction|end=dead) and (?=road)", r"\1 , and ", terms)
    phrases = [
        (p.strip(), stop) for p, stop in re.findall(r"([^,;:?!.]*(?:\.\d[^,;:?!.]*)*)(.?)", terms)
    ]
    phrases = [(phrase, stop) for phrase, stop in phrases if phrase not in ("", "right", "not")]
    clause = ""
    for number, (phrase, stop) in enumerate(phrases, 1):
        asks = re.match(rf"(and )?({ASKS}|junction|end=dead|road$)\b", phrase)
        if len(phrases) > 1 and _is_dismissed(phrase, terms, is_foreign):
            continue
        is_remark = stop in ".!" or re.match(r"(i|im|we|my|our|it|this|that|for|as)\b", phrase)
        if (
            number < len(phrases)
            and is_remark
            and not (asks or "@" in phrase)
            and is_foreign(phrase)
        ):
            yield None
        elif asks and re.search(rf"\b({ASKS})\b", clause) and "@" not in clause:
            yield clause
            clause = phrase
        else:
            clause = f"{clause} {phrase}".strip()
    yield clause


def _is_dismissed(phrase: str, line: str, is_foreign: Callable[[str], bool]) -> bool:
    """Whether a phrase says what is not being asked, as "not the junctions" does."""
    if re.match(r"((i|im|we|am|are|do|did|there|is) )*forget", phrase):
        return True
    if phrase.startswith("except"):
        return is_foreign(phrase)
    if not re.match(r"(and |do )?not (?!you)", phrase):
        return False
    slot = rf"\b({PART}|class=|surface=)"  # "not in the north" narrows, unless it corrects
    return not re.search(slot, phrase) or bool(re.search(slot, line.replace(phrase, "")))


def _as_axis(span: re.Match[str]) -> str:
    """Turn two parts into their axis, if they are opposite or the same."""
    (x, y), end = (Part(tuple(span[group].split())).direction for group in (1, 3))
    if not (x or y) or end not in ((x, y), (-x, -y)):
        return span[0]
    return f"{span[2] or ''}span={AXES[0 if not x else 2 if not y else 1 if x != y else 3]}"
