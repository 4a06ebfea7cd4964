"""What a model is told about an image besides its pixels."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from navgpt_lite.roads.geometry import Point
from navgpt_lite.roads.road import Lines


@dataclass(frozen=True, eq=False)
class Prompt:
    known: Lines = field(default_factory=list)  # roads that are on the map already
    start: Point | None = None  # draw only the road through this point
    ground: NDArray[np.bool_] | None = None  # the pixels to draw on; None: all
