"""A road: its line, and what is known about it.

Pixel coordinates are continuous, x right and y down from the image's top-left corner.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

Line = NDArray[np.float64]  # (vertices, 2), at least two vertices
Lines = list[Line]
Value = str | int | float | bool


@dataclass(frozen=True, eq=False)
class Road:
    line: Line
    confidence: float = 1.0  # from 0 to 1
    attributes: Mapping[str, Value] = field(default_factory=dict)  # an unknown one is absent
    attribute_confidence: Mapping[str, float] = field(default_factory=dict)  # of predicted ones

    def along(self, line: Line) -> Self:
        """Return the same road on another line: a part of its own, or its own moved."""
        return replace(self, line=line)


Roads = list[Road]


def lines_of(roads: Iterable[Road]) -> Lines:
    return [road.line for road in roads]
