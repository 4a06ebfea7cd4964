"""Tiles as a model is taught them, in pieces that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from navgpt_lite.model.head import Example, Features
from navgpt_lite.roads.sample import Sample
from navgpt_lite.training.cache import FeatureCache

MakeExample = Callable[[Sample, np.random.Generator], Example]


@dataclass(frozen=True)
class Budget:
    """How much one forward and backward pass may hold."""

    tokens: int
    prefix_tokens: int  # what each tile costs besides its answer


@dataclass(frozen=True)
class MicroBatch:
    features: Features
    examples: list[Example]

    @property
    def tokens(self) -> int:
        return sum(example.tokens for example in self.examples)


def micro_batches(
    cache: FeatureCache,
    draws: Sequence[tuple[int, np.random.Generator]],
    example: MakeExample,
    budget: Budget,
) -> Iterator[MicroBatch]:
    """Yield the drawn tiles in runs within `budget`. A tile that is over it goes alone, uncut."""
    tiles = cache.tiles
    indices: list[int] = []
    examples: list[Example] = []
    held = 0
    for index, rng in draws:
        one = example(tiles.samples[index], rng)
        cost = budget.prefix_tokens + one.tokens
        if examples and held + cost > budget.tokens:
            yield MicroBatch(cache.read(indices), examples)
            indices, examples, held = [], [], 0
        indices.append(index)
        examples.append(one)
        held += cost
    if examples:
        yield MicroBatch(cache.read(indices), examples)
