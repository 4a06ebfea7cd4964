"""What a chunk gives, and the file that keeps it until the whole map is written."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from navgpt_lite.files import replacing
from navgpt_lite.roads.road import Lines, Road, Roads


@dataclass(frozen=True, eq=False)
class Drawing:
    roads: Roads  # in the scene's pixels, running on past the seams
    unseen: Lines  # stretches of known roads that the imagery does not show
    unfinished: int = 0  # windows on which the model ran out of tokens
    unlocated: bool = False
    faults: list[str] = field(default_factory=list)  # why images of a mosaic were left out

    def save(self, path: Path) -> None:
        record = vars(self) | {"roads": [vars(road) for road in self.roads]}
        with replacing(path) as draft:
            draft.write_text(json.dumps(record, default=lambda array: array.tolist()))

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return None if there is no such file, or a power cut has left only a part of it."""
        try:
            record = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        roads = [Road(**road | {"line": np.array(road["line"])}) for road in record["roads"]]
        return cls(**record | {"roads": roads, "unseen": list(map(np.array, record["unseen"]))})
