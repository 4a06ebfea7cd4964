"""All that mapping and evaluation know of a model."""

from collections.abc import Iterable
from typing import Protocol

from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.tile import Pixels, TileSpec


class Drawer(Protocol):
    @property
    def tile(self) -> TileSpec: ...

    def draw(self, images: Iterable[Pixels]) -> list[Prediction]: ...
