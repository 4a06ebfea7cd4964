"""What the two heads have in common, and all that code outside `model/` knows about them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor, nn

from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.sample import Sample

if TYPE_CHECKING:
    from navgpt_lite.model.language.language_model import LanguageModel

# "patches": (tiles, grid, grid, width), and from a Q-Former "queries": (tiles, queries, width).
Features = dict[str, Tensor]


@dataclass(frozen=True)
class FeatureShape:
    """The sizes of an encoder's features, known from its configuration alone."""

    grid: int
    width: int
    queries: int = 0  # 0: the encoder has no Q-Former
    query_width: int = 0


class Example(Protocol):
    """One tile's label as a head is taught it."""

    @property
    def tokens(self) -> int:
        """The number of tokens that carry a loss."""


E = TypeVar("E", bound=Example)


class Head(nn.Module, ABC, Generic[E]):
    """Everything trained outside the language model: the projection in, and the way out."""

    feature_names: tuple[str, ...]  # the features that it needs
    prefix_tokens: int  # image and prompt tokens before the answer

    @abstractmethod
    def example(self, sample: Sample, rng: np.random.Generator) -> E:
        """Return a tile's label as a sequence to teach, whole."""

    @abstractmethod
    def loss(self, lm: "LanguageModel", features: Features, examples: Sequence[E]) -> Tensor:
        """Return the loss summed over `examples`, so that micro-batches add up."""

    @abstractmethod
    def decode(self, lm: "LanguageModel", features: Features, max_tokens: int) -> list[Prediction]:
        """Answer each tile greedily. An answer does not depend on the others in the batch."""
