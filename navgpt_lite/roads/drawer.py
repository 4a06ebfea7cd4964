"""All that mapping and evaluation know of a model."""

from collections.abc import Iterable
from typing import Protocol

from navgpt_lite.roads.label_spec import LabelSpec
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.prompt import Prompt
from navgpt_lite.roads.tile import Pixels, TileSpec
from navgpt_lite.roads.window_grid import WindowGrid


class Drawer(Protocol):
    @property
    def tile(self) -> TileSpec: ...

    @property
    def labels(self) -> LabelSpec: ...

    @property
    def fingerprint(self) -> str:
        """Changes whenever the answers could."""

    @property
    def windows(self) -> WindowGrid: ...

    def draw(
        self, images: Iterable[Pixels], prompts: Iterable[Prompt] | None = None
    ) -> list[Prediction]:
        """Answer tiles or windows. A model that takes no prompts draws every road."""
