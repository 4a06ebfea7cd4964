"""Tiles as a model is taught them, in pieces that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from navgpt_lite.model.head import Example, Features
from navgpt_lite.roads.sample import Sample
from navgpt_lite.training.tile_reader import TileReader

MakeExample = Callable[[Sample, np.random.Generator], Example]


@dataclass(frozen=True)
class Budget:
    """How much one forward and backward pass may hold."""

    tokens: int
    tile_tokens: int  # what each tile costs besides its answer


@dataclass(frozen=True)
class MicroBatch:
    features: Features
    examples: list[Example]

    @property
    def tokens(self) -> int:
        return sum(example.tokens for example in self.examples)


def micro_batches(
    reader: TileReader,
    draws: Sequence[tuple[int, np.random.Generator]],
    example: MakeExample,
    budget: Budget,
) -> Iterator[MicroBatch]:
    """Yield the drawn tiles in runs within `budget`. A tile that is over it goes alone, uncut."""
    rows: list[Features] = []
    examples: list[Example] = []
    held = 0
    for index, rng in draws:
        sample, features = reader.read(index, rng)
        one = example(sample, rng)
        cost = budget.tile_tokens + one.tokens
        if examples and held + cost > budget.tokens:
            yield MicroBatch(stack(rows), examples)
            rows, examples, held = [], [], 0
        rows.append(features)
        examples.append(one)
        held += cost
    if examples:
        yield MicroBatch(stack(rows), examples)


def stack(rows: Sequence[Features]) -> Features:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
