"""A road under review, and a change to some of them."""

from dataclasses import dataclass
from typing import Literal, Self

from navgpt_lite.roads.road import Road

Verdict = Literal["open", "accepted", "rejected"]


@dataclass(frozen=True, eq=False)
class Proposal(Road):
    """It never changes: a decision replaces it, so a page can tell that its copy is out of date."""

    verdict: Verdict = "open"


@dataclass(frozen=True)
class Change:
    removed: list[Proposal]
    added: list[Proposal]

    def undone(self) -> Self:
        return type(self)(self.added, self.removed)
