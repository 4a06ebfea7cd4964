"""From a typed line to plain terms: slips mended, synonyms made one, and asides dropped."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Mapping
from functools import cache
from importlib import resources
from typing import Any

import yaml

FOREIGN = {"THING", "QUALITY"}  # the terms for what the road network cannot tell
MOST_WORDS = 60  # a longer text is no simple question
LONG_WORD, TWO_SLIPS = 8, 0.84  # from this many letters, a word this like another may be it
SHORT_FORMS = {
    r"can'?t\b": "can not", r"n't\b": " not", r"'re\b": " are", r"'m\b": " am", r"'d\b": " would",
    r"(?<=at|re|it|ow)'s\b": " is", r"'(s|ve|ll)\b": "", r"#|\bno\. of": " number of ",
    r"(?<=\d),(?=\d{3} ?(m|ft|feet|met\w+)\b)": "", r"\s[-\u2013\u2014]+\s|\u2014": " , ",
}  # fmt: skip
_AXIS = r"(?:\b(x|y|lon(?:g|gitude)?|lng|lat(?:itude)?)\s*[=:]?\s*)?"
_NUMBER = r"(-?\d{1,9}(?:\.\d+)?)(?:\s*°)?(?:\s*([nsew])\b)?"
PLACE = re.compile(
    rf"(?<![\w.]){_AXIS}{_NUMBER}(?:\s*[,;/]\s*|\s+(?:and (?=[xyl]))?){_AXIS}{_NUMBER}"
)
WORD = re.compile(r"@\S+|\d{1,9}(?:\.\d+)?|[^\W\d_]+|[,.;:?!&]")


@cache
def english() -> dict[str, Any]:
    text = resources.files(__package__).joinpath("english.yaml").read_text(encoding="utf-8")
    return yaml.safe_load(text)


def listed(name: str) -> list[str]:
    return english()[name].split(", ")


@cache
def terms() -> dict[str, str]:
    """Return the term that each phrase is read as. An aside is read as nothing."""
    said = {p.strip('"'): term for term, ps in english()["terms"].items() for p in ps.split(", ")}
    return {word: word for word in listed("grammar")} | dict.fromkeys(listed("asides"), "") | said


class Lexicon:
    def __init__(self, more_terms: Mapping[str, str], is_word: Callable[[str], bool]) -> None:
        self._terms, self._is_word = terms() | dict(more_terms), is_word
        phrases = "|".join(map(re.escape, sorted(self._terms, key=len, reverse=True)))
        self._phrase = re.compile(rf"(?<!\S)({phrases})s?(?!\S)")
        wordings = [line for lines in english()["wordings"].values() for line in lines]
        self._words = set(WORD.findall(" ".join([*self._terms, *wordings]).lower()))
        self._by_deletion: dict[str, set[str]] = {}
        for word in self._words:
            for key in _deletions(word) | _deletions(f"{word}s"):
                self._by_deletion.setdefault(key, set()).add(word)

    def read(self, line: str) -> str:
        """Return terms between single spaces. A place becomes @X/Y, and a long text nothing."""
        if len(line.split()) > MOST_WORDS:
            return ""
        line = unicodedata.normalize("NFKC", line).lower()
        line = line.replace("\u2019", "'").replace("\u2212", "-")
        for short, full in SHORT_FORMS.items():
            line = re.sub(short, full, line)
        words = map(self._mend, WORD.findall(PLACE.sub(_as_place, line.replace("@", " at "))))
        return " ".join(self._phrase.sub(lambda m: self._terms[m[1]], " ".join(words)).split())

    def _mend(self, word: str) -> str:
        if word in self._words or not word.isalpha() or len(word) < 2:
            return word
        if word.removesuffix("s") in self._words:
            return word[:-1]
        if word.removesuffix("es") in self._words:
            return word[:-2]
        near = sorted({w for key in _deletions(word) for w in self._by_deletion.get(key, ())})
        swaps = [known for known in near if sorted(word) in (sorted(known), sorted(f"{known}s"))]
        # Slips seldom touch the first letter, and other words often differ by it.
        alike = sorted(
            w for w in (self._words if len(word) >= LONG_WORD else near) if w[0] == word[0]
        )
        best = (
            swaps
            or difflib.get_close_matches(word, [w for w in alike if w in near], 1, 0.5)
            or difflib.get_close_matches(word, alike, 1, TWO_SLIPS)
        )
        return best[0] if best and not self._is_word(word) else word


def _deletions(word: str) -> set[str]:
    """Two words share one of these if a letter was added, lost, changed or swapped."""
    return {word[:i] + word[i + 1 :] for i in range(len(word) + 1)}


def _as_place(match: re.Match[str]) -> str:
    axis, first, first_side, _, second, second_side = match.groups("")
    pair = [
        f"-{number}" if side in ("s", "w") and number[0] != "-" else number
        for number, side in ((first, first_side), (second, second_side))
    ]
    y_first = axis.startswith(("y", "lat")) or first_side in ("n", "s")
    return f" @{'/'.join(pair[::-1] if y_first else pair)} "
