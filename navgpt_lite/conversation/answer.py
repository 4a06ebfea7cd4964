"""An exact answer about roads."""

from dataclasses import dataclass, field

from navgpt_lite.roads.geometry import Point
from navgpt_lite.roads.road import Lines


@dataclass(frozen=True, eq=False)
class Answer:
    text: str
    # What it singles out, in the scene's pixels.
    lines: Lines = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
