"""Which kind of question was asked: one of five about the tile's roads, or any other.

A small classifier over word and letter sequences. It is fitted to `questions.yaml` on first use,
in a fraction of a second, and so is the same for every model.
"""

import difflib
import random
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib import resources
from itertools import pairwise
from typing import Literal, get_args

import numpy as np
import yaml
from scipy import linalg, sparse

Kind = Literal["presence", "count", "where", "length", "route", "other"]
KINDS: tuple[Kind, ...] = get_args(Kind)

FILLINGS = 5  # sentences made from each wording that has slots
ASIDE_SHARE = 0.3  # of sentences that get words before or after them
UNKNOWN = "?"
TYPO_SIMILARITY = 0.75
LETTER_WEIGHT = 0.5  # of four letters in a row, against a word or a pair of words
RIDGE = 0.3
MAX_WORDS = 60  # read from the end of a longer text, where its question usually is


class QuestionReader:
    """Kernel ridge regression. The kernel is squared, so "how many" and "road" count as a pair."""

    def __init__(self, examples: Sequence[tuple[str, Kind]]):
        questions = [_words(question) for question, _ in examples]
        # Words met only once stand in for those never met, which teaches what to make of them.
        counts = Counter(word for words in questions for word in words)
        self._known = {word for word, count in counts.items() if count > 1}
        grams = [self._grams(words) for words in questions]
        self._columns = {
            gram: i for i, gram in enumerate(dict.fromkeys(g for r in grams for g in r))
        }
        self._examples = self._matrix(grams)
        kernel = self._kernel(self._examples) + RIDGE * np.eye(len(examples), dtype=np.float32)
        targets = np.array([[kind == k for k in KINDS] for _, kind in examples], np.float32)
        self._weights = linalg.solve(kernel, targets, assume_a="pos")

    def kind(self, question: str) -> Kind:
        words = [self._respell(word) for word in _words(question)[-MAX_WORDS:]]
        scores = self._kernel(self._matrix([self._grams(words)])) @ self._weights
        *about_roads, other = scores[0]
        # A road question that is unclear in kind is still a road question.
        return "other" if other > sum(about_roads) else KINDS[np.argmax(about_roads)]

    def _respell(self, word: str) -> str:
        if word in self._known:
            return word
        # Slips of the finger seldom touch the first letter, and other words often differ by it.
        alike = [known for known in self._known if known[0] == word[0]]
        return (difflib.get_close_matches(word, alike, 1, TYPO_SIMILARITY) or [word])[0]

    def _grams(self, words: list[str]) -> dict[str, float]:
        padded = [f"<{word}>" for word in words]
        letters = [word[i : i + 4] for word in padded for i in range(len(word) - 3)]
        words = [word if word in self._known else UNKNOWN for word in words]
        pairs = [f"{a} {b}" for a, b in pairwise(["^", *words, "$"])]
        return {f"~{gram}": LETTER_WEIGHT for gram in letters} | dict.fromkeys(words + pairs, 1.0)

    def _matrix(self, rows: list[dict[str, float]]) -> sparse.csr_array:
        entries = [
            (weight / norm, row, self._columns[gram])
            for row, grams in enumerate(rows)
            for norm in [np.linalg.norm(list(grams.values()))]
            for gram, weight in grams.items()
            if gram in self._columns
        ]
        values, *places = np.array(entries).reshape(-1, 3).T
        return sparse.csr_array((values, places), (len(rows), len(self._columns)), np.float32)

    def _kernel(self, rows: sparse.csr_array) -> np.ndarray:
        return (1 + (rows @ self._examples.T).toarray()) ** 2


@cache
def question_reader() -> QuestionReader:
    return QuestionReader(training_questions())


def training_questions() -> list[tuple[str, Kind]]:
    """Return the wordings of `questions.yaml`, their slots filled in the same way each time."""
    text = resources.files(__package__).joinpath("questions.yaml").read_text(encoding="utf-8")
    wordings, rng = yaml.safe_load(text), random.Random(0)
    slots = wordings["slots"]

    def fill(wording: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda slot: fill(rng.choice(slots[slot[1]])), wording)

    def vary(wording: str) -> str:
        asides = ["{before} " + wording, wording + " {after}"]
        return fill(rng.choice(asides) if rng.random() < ASIDE_SHARE else wording)

    examples: list[tuple[str, Kind]] = []
    for kind in KINDS:
        for wording in wordings[kind]:
            examples += [(vary(wording), kind) for _ in range(FILLINGS)]
            if kind != "other" and "{road" in wording:
                examples.append((vary(wording.replace("{road", "{thing")), "other"))
    return list(dict.fromkeys(examples))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", re.sub(r"\d+", "0", text.lower()))  # all numbers are alike
