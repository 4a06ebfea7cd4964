"""One question and its answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    about_roads: bool  # False: the vision-language model answered
