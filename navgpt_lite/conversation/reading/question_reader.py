"""From a line of English to queries, in the light of the question before.

    line -> terms (lexicon) -> clauses with slots (clause) -> a kind (intents) -> Query (follow_up)

Whatever is in doubt is not read as a query, since a wrong exact answer is worse than a loose one.
"""

import re
from dataclasses import replace
from itertools import product

from navgpt_lite.conversation.legend import Legend
from navgpt_lite.conversation.query import Query
from navgpt_lite.conversation.reading.clause import Clause, split_clauses
from navgpt_lite.conversation.reading.follow_up import AGAIN, to_query
from navgpt_lite.conversation.reading.intents import OTHER, Intents
from navgpt_lite.conversation.reading.lexicon import FOREIGN, Lexicon, english, terms
from navgpt_lite.roads.label_spec import LabelSpec


class QuestionReader:
    def __init__(self, labels: LabelSpec) -> None:
        self.legend = Legend(labels, terms())
        self._lexicon = Lexicon(self.legend.terms(), lambda word: self.intents.is_word(word))
        self.intents: Intents = Intents(
            {
                self.sentence(wording): kind
                for kind, wordings in english()["wordings"].items()
                for wording in wordings
            }
        )
        self.forget()

    def sentence(self, wording: str) -> str:
        return Clause(self._lexicon.read(wording.rstrip("?."))).sentence

    def forget(self) -> None:
        self.last = Query("presence")
        self._passed_on = False  # the last question was no query
        self._off_roads = False  # and "it" no longer means a road

    def read(self, line: str) -> list[Query]:
        """Return what a line asks of the roads, or nothing if any of it asks something else."""
        queries: list[Query] = []
        for text in split_clauses(self._lexicon.read(line), self._is_foreign):
            if text is None:
                self._off_roads = True
                continue
            clause = Clause(text)
            kind = self._kind(clause)
            if kind == OTHER and queries and not self.intents.keywords(text):
                continue  # a tag: "..., are there?"
            if kind == OTHER or not self._stays_on_roads(clause, kind):
                self._pass_on(clause)
                return []
            last = replace(self.last, kind="count") if self._passed_on else self.last
            for part, rank in product([*clause.parts] or [None], [*clause.ranks] or [None]):
                queries.append(to_query(clause, kind, part, rank, last))
            self.last, self._passed_on, self._off_roads = queries[-1], False, False
        return list(dict.fromkeys(queries))

    def _is_foreign(self, text: str) -> bool:
        return bool(self.intents.new_words(Clause(text).sentence))

    def _kind(self, clause: Clause) -> str:
        sentence, keywords = clause.sentence, self.intents.keywords(clause.sentence)
        if keywords & FOREIGN:
            return OTHER
        if len(clause.places) > 1:
            return "route"
        if "image" in clause.words and not (
            clause.is_about_roads or clause.goes_on or not keywords
        ):
            return OTHER  # "how long is this image?"
        if not keywords or (keywords == {"what"} and clause.units):
            return AGAIN if clause.has_slots else OTHER
        if keywords == {"road"} and not re.search(r"\b(is|are|any|do|does|has)\b", sentence):
            return AGAIN if clause.goes_on else "presence"
        kind = self.intents.kind(sentence)
        said_of_roads = re.findall(
            r"\b(?:is|are) (?:the road|the junction|it|they) (\w+)", sentence
        )
        if self.intents.new_words(" ".join(said_of_roads)) and kind != "connected":
            return OTHER  # "is the road usable?"
        if kind == "where" and "not" in clause.sentence.split():
            return "spread" if "where" in keywords else OTHER
        if "except" in keywords and kind not in ("dead_ends", "route", "connected"):
            return OTHER  # an exception that no slot took
        return kind

    def _stays_on_roads(self, clause: Clause, kind: str) -> bool:
        if kind == AGAIN and self._passed_on:  # "Any cars?" "And roads?", but not "And up north?"
            return self._off_roads and clause.is_about_roads
        return clause.is_about_roads or not self._off_roads

    def _pass_on(self, clause: Clause) -> None:
        self._passed_on = True
        if "THING" in clause.words or not (clause.is_about_roads or clause.refers):
            self._off_roads = True
        elif clause.is_about_roads:  # "Is the longest road wet?" "How long is it?"
            part, rank = next(iter(clause.parts), None), next(iter(clause.ranks), None)
            self.last, self._off_roads = to_query(clause, "where", part, rank, self.last), False
