"""How much a split holds."""

from dataclasses import dataclass


@dataclass
class SplitCounts:
    tiles: int = 0
    empty: int = 0  # tiles with no road
    roads: int = 0
    images: int = 0  # that its tiles were cut from
