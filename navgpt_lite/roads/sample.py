"""What is true of a tile, to teach or to score against."""

from dataclasses import dataclass

from navgpt_lite.roads.road import Roads


@dataclass(frozen=True, eq=False)
class Sample:
    roads: Roads  # in the tile's pixels
    unlocated: bool = False  # there is a road, and the label does not say where

    @property
    def has_road(self) -> bool:
        return self.unlocated or bool(self.roads)
