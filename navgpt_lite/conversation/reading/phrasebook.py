"""Tags with no language model, for a line whose keywords are those of a listed wording."""

import re

from navgpt_lite.conversation.reading.mentions import PLACE_MARK
from navgpt_lite.conversation.reading.vocabulary import Tags, listed, phrases, wordings

ALIKE = {"{bare}": "{part}", "{surface}": "{class}", "{xy}": PLACE_MARK, "street": "road"}


class Phrasebook:
    def __init__(self) -> None:
        self._grammar = set(listed("grammar"))
        values = (
            p for p, term in phrases("terms").items() if term.startswith(("class", "surface"))
        )
        # Each phrase's placeholder, and the tags that it brings.
        self._fills = dict.fromkeys(values, ("{class}", ""))
        self._fills |= {phrase: ("{part}", tags) for phrase, tags in phrases("parts").items()}
        self._fills |= dict.fromkeys(listed("whole"), ("{whole}", "whole"))
        self._fill = re.compile(rf"\b({'|'.join(sorted(self._fills, key=len, reverse=True))})\b")
        longest_first = sorted(wordings().items(), key=lambda item: -len(item[0]))
        self._tags = {self._keywords(wording): tags for wording, tags in longest_first}

    def tags(self, text: str) -> Tags:
        if as_listed := self._tags.get(self._keywords(text)):
            return as_listed
        pattern = self._fill.sub(lambda match: self._fills[match[1]][0], text)
        if not (tags := self._tags.get(self._keywords(pattern))):
            return frozenset(["thing"])
        return tags.union(*(self._fills[phrase][1].split() for phrase in self._fill.findall(text)))

    def _keywords(self, text: str) -> tuple[str, ...]:
        words = re.findall(rf"[\w{{}}{PLACE_MARK}]+", text.lower())
        stems = (word.removesuffix("s") for word in words if word not in self._grammar)
        return tuple(ALIKE.get(stem, stem) for stem in stems)
