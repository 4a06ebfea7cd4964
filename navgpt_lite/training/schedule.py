"""How long a run lasts, which tiles each step sees, and its learning rate.

All but the time limit are functions of the seed and the step, so resuming needs no sampler state.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import chain, pairwise

import numpy as np
from more_itertools import roundrobin, take
from numpy.typing import NDArray

from navgpt_lite.dataset.storage import TileDataset, Tiles
from navgpt_lite.errors import UserError
from navgpt_lite.recipe import TrainRecipe
from navgpt_lite.roads.geometry import length
from navgpt_lite.roads.types import LabelSpec, TileSpec

EMPTY_TILE_WEIGHT = 0.25  # beside 1 for the mean length of road
MAX_WARMUP_SHARE = 0.1
MIN_VALIDATION_TILES, MAX_VALIDATION_TILES = 32, 256
MIN_VALIDATIONS = 4
# A tile costs about half as much to validate as to train on, so this spends about 3% of the time.
TRAINED_PER_VALIDATED = 16
MAX_DISTINCT_EPOCHS, PHASE_STRIDE = 8, 3  # with weights; after these, the same tiles come again
WRAP_UP_SHARE = 0.02  # of a time limit, kept for the last validation


class Draw(IntEnum):
    """The independent random streams of a run."""

    ORDER = 1
    EXAMPLE = 2
    DROPOUT = 3
    VALIDATION = 4


@dataclass(frozen=True)
class Schedule:
    recipe: TrainRecipe
    seed: int
    tiles: int
    held_out_tiles: tuple[int, ...] = ()  # of each dataset
    weights: tuple[float, ...] = ()  # how often each tile is drawn; empty: once an epoch

    @property
    def steps(self) -> int:
        recipe = self.recipe
        passes = math.ceil(recipe.epochs * self.tiles / recipe.batch_size)
        return recipe.max_steps or max(passes, recipe.min_steps)

    @property
    def limit_s(self) -> float:
        return 60 * (self.recipe.max_minutes or math.inf) * (1 - WRAP_UP_SHARE)

    def rng(self, draw: Draw, *place: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, draw, *place])

    def batch(self, step: int) -> list[int]:
        """Return the tiles of `step`, from 0. Epochs follow on, so every batch is full."""
        size = self.recipe.batch_size
        places = (divmod(place, self.tiles) for place in range(step * size, (step + 1) * size))
        return [int(_order(self, epoch)[place]) for epoch, place in places]

    def visited(self) -> list[int]:
        """Return every training tile that some step sees."""
        drawn = self.steps * self.recipe.batch_size
        epochs = range(min(math.ceil(drawn / self.tiles), MAX_DISTINCT_EPOCHS))
        return np.unique(np.concatenate([_order(self, epoch) for epoch in epochs])[:drawn]).tolist()

    def validated(self, step: int | None = None) -> list[int]:
        """Return the held-out tiles to score: always the same, but fewer after a very short run."""
        size = self.recipe.batch_size
        count = self.steps * size // (TRAINED_PER_VALIDATED * MIN_VALIDATIONS)
        count = min(max(count, MIN_VALIDATION_TILES), MAX_VALIDATION_TILES)
        count = min(count, max(size, (step or self.steps) * size // TRAINED_PER_VALIDATED))
        rng, bounds = self.rng(Draw.VALIDATION), pairwise(np.cumsum([0, *self.held_out_tiles]))
        each = [rng.permutation(np.arange(start, stop)).tolist() for start, stop in bounds]
        return take(count, roundrobin(*each))

    @cached_property
    def validate_every(self) -> int:
        tiles = max(len(self.validated()), MIN_VALIDATION_TILES)
        return math.ceil(tiles * TRAINED_PER_VALIDATED / self.recipe.batch_size)

    def validates_after(self, step: int) -> bool:
        """Return whether a validation is due, apart from the one that ends every run."""
        return step % self.validate_every == 0 and step + self.validate_every // 2 < self.steps

    def share_done(self, step: int, seconds: float) -> float:
        """Return the share of the run that is over, by the nearer of its two limits."""
        return min(1, max(step / self.steps, seconds / self.limit_s))

    def learning_rate(self, step: int, seconds: float) -> float:
        recipe = self.recipe
        warmup = min(recipe.warmup_steps, int(MAX_WARMUP_SHARE * self.steps))
        # Decay starts after a tenth of the run, so a slow first step cannot start it early.
        left = min(1, (1 - self.share_done(step, seconds)) / (1 - MAX_WARMUP_SHARE))
        if recipe.decay == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        rise = min(1, max((step + 1) / (warmup + 1), seconds / self.limit_s / MAX_WARMUP_SHARE))
        return recipe.learning_rate * rise * (recipe.decay_to + (1 - recipe.decay_to) * left)


@lru_cache(maxsize=2)
def _order(schedule: Schedule, epoch: int) -> NDArray[np.int64]:
    rng, tiles = schedule.rng(Draw.ORDER, epoch), np.arange(schedule.tiles)
    if schedule.weights:  # systematic resampling, which has less variance than independent draws
        bounds = np.cumsum(schedule.weights) * (schedule.tiles / sum(schedule.weights))
        phase = (epoch % MAX_DISTINCT_EPOCHS + 0.5) / MAX_DISTINCT_EPOCHS
        tiles = np.searchsorted(bounds, tiles + (phase * PHASE_STRIDE) % 1)
    return rng.permutation(tiles)


class Mixture:
    """Datasets as one, each with an equal share of the steps. One named twice has two shares."""

    def __init__(self, datasets: Sequence[TileDataset]) -> None:
        for one in datasets:
            if not len(one.split("train")):
                raise UserError(f"{one.name} has no training tiles. Build it from more imagery.")
        self.name = ", ".join(dict.fromkeys(one.name for one in datasets))
        self.tile, self.labels = _common_tile(datasets), join_labels([d.labels for d in datasets])
        self.shares = Counter(tuple(one.files["train"]) for one in datasets)
        self._held_out = dict.fromkeys(tuple(one.files.get("validation", ())) for one in datasets)
        self.train = Tiles(list(chain(*self.shares)))
        self.validation = Tiles(list(chain(*self._held_out)))

    def schedule(self, recipe: TrainRecipe, seed: int) -> Schedule:
        sizes = [len(Tiles(list(files))) for files in self.shares]
        held_out = tuple(len(Tiles(list(files))) for files in self._held_out)
        weights: list[float] = []
        if recipe.favour_roads or len(sizes) > 1:
            lengths = [sum(length(road.line) for road in one.roads) for one in self.train.samples]
            parts = np.split(np.multiply(lengths, recipe.favour_roads), np.cumsum(sizes)[:-1])
            for own, share in zip(parts, self.shares.values(), strict=True):
                own = own / (own.mean() or 1) + EMPTY_TILE_WEIGHT
                weights += list(own * share / own.sum())
        return Schedule(recipe, seed, len(self.train), held_out, tuple(weights))


def join_labels(specs: Sequence[LabelSpec]) -> LabelSpec:
    """Earlier attributes and values come first, so a trained model's keep their weights."""
    attributes = {
        name: tuple(dict.fromkeys(value for one in specs for value in one.attributes.get(name, ())))
        for name in chain(*(one.attributes for one in specs))
    }
    return LabelSpec(attributes, any(s.overpasses for s in specs), all(s.complete for s in specs))


def _common_tile(datasets: Sequence[TileDataset]) -> TileSpec:
    """Return the tile of the first dataset that states a scale, which the others must match."""
    first = next((one for one in datasets if one.tile.resolution_m), datasets[0])
    for other in datasets:
        if other.tile.size_px != first.tile.size_px or first.tile.scale_ratio(other.tile) > 1:
            sides = [
                f"{one.name} has tiles of {one.tile.size_px} px"
                + (f" at {one.tile.resolution_m:g} m" if one.tile.resolution_m else "")
                for one in (first, other)
            ]
            raise UserError(
                f"{', but '.join(sides)}. Build them with the same --tile-size and --resolution."
            )
    if len({(one.tile.bands, one.tile.value_range) for one in datasets}) > 1:
        return replace(first.tile, bands=None, value_range=None)  # each image then tells its own
    return first.tile
