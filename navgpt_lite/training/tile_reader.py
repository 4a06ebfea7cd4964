"""One split's tiles, as a model is fed them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from navgpt_lite.dataset.tiles import Tiles
from navgpt_lite.model.head import PIXELS, Features
from navgpt_lite.roads.sample import Sample
from navgpt_lite.training.augmentation import Augmentation


@dataclass
class TileReader:
    """Gives pixels, for an encoder that is being trained. `FeatureCache` gives features."""

    tiles: Tiles
    size_px: int
    augment: bool

    def read(self, index: int, rng: np.random.Generator) -> tuple[Sample, Features]:
        sample, pixels = self.tiles.samples[index], self.tiles.image(index)
        if self.augment:
            augmentation = Augmentation(sample, self.size_px, rng)
            sample, pixels = augmentation.sample(), augmentation.pixels(pixels)
        return sample, {PIXELS: torch.from_numpy(pixels)}

    def missing(self, indices: Iterable[int]) -> list[int]:
        """Return the tiles that are not ready to be read."""
        return []

    def fill(self, indices: Iterable[int]) -> None:
        """Make these tiles ready."""
