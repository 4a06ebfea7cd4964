"""What a recipe will do with a dataset, worked out and checked before any weights are fetched.

That is its schedule, and the micro-batches that fit in memory. Each step's tiles and learning rate
are functions of the seed and the step, so resuming needs no sampler state.
"""

import importlib.util
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, lru_cache, partial
from itertools import chain, pairwise

import numpy as np
import torch
from more_itertools import roundrobin, take
from numpy.typing import NDArray
from rich.filesize import decimal
from torch import nn

from navgpt_lite.adapters.adapter import SavedModel
from navgpt_lite.dataset.storage import TileDataset, Tiles
from navgpt_lite.errors import UserError
from navgpt_lite.model.device import device_bytes
from navgpt_lite.model.digits import CHUNK_LOGITS, LOGIT_BYTES
from navgpt_lite.model.road_model import RoadModel, create_model
from navgpt_lite.recipe import ModelRecipe, Recipe, TrainRecipe
from navgpt_lite.roads.captions import ROAD_FOUND
from navgpt_lite.roads.geometry import length
from navgpt_lite.roads.types import LabelSpec, TileSpec
from navgpt_lite.training.batches import FeatureCache, TileReader

EMPTY_TILE_WEIGHT = 0.25  # beside 1 for the mean length of road
MAX_WARMUP_SHARE = 0.1
MIN_VALIDATION_TILES, MAX_VALIDATION_TILES = 32, 256
MIN_VALIDATIONS = 4
# A tile costs about half as much to validate as to train on, so this spends about 3% of the time.
TRAINED_PER_VALIDATED = 16
MAX_DISTINCT_EPOCHS, PHASE_STRIDE = 8, 3  # with weights; after these, the same tiles come again
WRAP_UP_SHARE = 0.02  # of a time limit, kept for the last validation
GIB = 2**30
MEASURED_TILES, LONGEST_TILES = 512, 32  # whose answers are counted, chosen by their vertices

# The estimate of peak memory, from the shapes of a model without weights.
MAX_MICRO_TOKENS = {"cuda": 8192, "mps": 4096, "cpu": 1536}  # larger micro-batches are no faster
NF4_BYTES = 0.516  # four bits, and a double-quantized scale for each block
SAVED_BYTES = 4
TRAINED_BYTES = 18  # fp32 weight, gradient and two moments, and a 16-bit copy
POINTER_BYTES = 200_000  # the pen's window and ink, and a token's share of the convolutions
QFORMER_TILE_BYTES = 30_000_000  # when it is trained, in fp32
ENCODER_WIDTHS = 24  # what a layer of a tuned encoder keeps for each patch, in its own widths
USABLE_SHARE = 0.9  # of a limit; the rest is for the allocator's fragments
# A card holds its context and workspaces; a CPU, the libraries and its compiled kernels.
RUNTIME_BYTES = {"cuda": 0.6 * GIB, "mps": 1.3 * GIB, "cpu": 1.3 * GIB}


class Draw(IntEnum):
    """The independent random streams of a run."""

    ORDER = 1
    EXAMPLE = 2
    DROPOUT = 3
    VALIDATION = 4


@dataclass(frozen=True, eq=False)  # so that `_order` does not hash every weight at each call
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
            if not Tiles(one.files.get("train", [])):
                raise UserError(f"{one.name} has no training tiles. Build it without --split.")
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


class Plan:
    """A run's sizes. As text, it is what `train --dry-run` prints."""

    def __init__(self, recipe: Recipe, *datasets: TileDataset) -> None:
        """Raise for a mistake in the recipe or the data."""
        if (tracker := recipe.train.tracker) and not importlib.util.find_spec(tracker):
            raise UserError(f"train.tracker is {tracker}, which needs `pip install {tracker}`.")
        data = Mixture(datasets)
        tiles, validation = data.train, data.validation
        self.make_model = starting_model(recipe.model, data)
        self.model = model = self.make_model(False)  # without weights
        self.recipe = recipe = recipe.model_copy(update={"model": model.recipe})
        samples = tiles.samples + validation.samples
        if recipe.model.task == "coords" and any(sample.unlocated for sample in samples):
            raise UserError(
                f"{data.name} has captions that say only {ROAD_FOUND!r}, with no coordinates to "
                "learn. Train recipes/presence.yaml, or build the dataset from roads or masks."
            )
        self.schedule = data.schedule(recipe.train, recipe.seed)

        paint = recipe.train.paint_roads
        goes_on = recipe.model.start_from and recipe.model.head == "pointer"
        self.pseudo_labels = goes_on and recipe.train.pseudo_labels and not model.labels.complete
        if self.pseudo_labels and paint and not recipe.model.encoder_lora_rank:
            raise UserError(
                "with a frozen encoder, train.paint_roads paints before there are pseudo-labels to "
                "fit. Set train.pseudo_labels=false, or a model.encoder_lora_rank above 0."
            )
        self.train = self._reader(tiles, recipe.train.augment or paint, paint)
        self.held_out = self._reader(validation) if validation else None
        wanted = [(self.train, self.schedule.visited()), (self.held_out, self.schedule.validated())]
        self.caches = [(one, indices) for one, indices in wanted if isinstance(one, FeatureCache)]
        used = [(one.tiles, index) for one, indices in wanted if one for index in indices]
        self.answer_tokens = _answer_tokens(model, used)
        limit_bytes = min(device_bytes(model.device), GIB * (recipe.train.memory_gib or np.inf))
        self.memory = fit_memory(model, limit_bytes, self.answer_tokens, recipe.train.batch_size)
        self.inputs = {  # what the run learns from, and a fingerprint of each
            "the training tiles": tiles.fingerprint,
            "the validation tiles": validation.fingerprint if validation else "",
            "the datasets' shares": str(list(data.shares.values())),
            "the model to start from": str(model.manifest.get("files", "")),
            "the encoder's source": model.encoder.pinned if model.encoder.repo.revision else "",
            "the encoder": model.encoder.fingerprint,
            "the language model": model.lm.repo.pinned,
            "the language model's weights": str(model.lm.repo.stamps(model.lm.repo.weights)),
        }

    def _reader(self, tiles: Tiles, augment: bool = False, paint: bool = False) -> TileReader:
        model, size_px = self.model, self.model.tile.size_px
        if model.recipe.encoder_lora_rank:
            return TileReader(tiles, size_px, augment, paint)
        return FeatureCache(tiles, size_px, augment, paint, model.encoder, model.feature_names)

    def uncached_bytes(self) -> int:
        return sum(cache.tile_bytes * len(cache.missing(tiles)) for cache, tiles in self.caches)

    def __str__(self) -> str:
        model, schedule, memory, train = self.model, self.schedule, self.memory, self.recipe.train
        epochs = schedule.steps * train.batch_size / schedule.tiles
        cached = sum(cache.tile_bytes * len(tiles) for cache, tiles in self.caches)
        uncached, peak = self.uncached_bytes(), memory.peak_bytes
        if uncached:  # the encoder runs alone, before the language model loads
            weights = model.encoder.load(weights=False).parameters()
            peak = max(peak, RUNTIME_BYTES[model.device.type] + sum(w.nbytes for w in weights))
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        rows = {
            "Device": f"{model.device.type}, {str(model.dtype).removeprefix('torch.')}",
            "Trainable": f"{trained:,} parameters, an adapter of {decimal(SAVED_BYTES * trained)}",
            "Tiles": f"{schedule.tiles:,} to train on, {len(schedule.validated())} to validate on"
            + (f", at {model.tile.resolution_m:g} m a pixel" if model.tile.resolution_m else ""),
            "Captions": f"median {np.median(self.answer_tokens):.0f} tokens, longest "
            f"{self.answer_tokens.max()}, limit {self.recipe.model.max_tokens}",
            "Steps": f"{schedule.steps:,} of {train.batch_size} tiles ({round(epochs, 2):g} epochs)"
            + (f", or {train.max_minutes:g} minutes if sooner" if train.max_minutes else ""),
            "Cache": f"{decimal(cached)} on disk, {decimal(uncached)} of it still to compute",
            "Memory": f"about {peak / GIB:.1f} GiB at the peak, of "
            f"{memory.limit_bytes / GIB:.1f} GiB; up to {memory.micro_tokens:,} tokens at once"
            + (", recomputing activations" if memory.recompute else ""),
        }
        if peak > memory.limit_bytes:
            rows["Warning"] = f"this is unlikely to fit. {self.memory_advice()}"
        return "\n".join(f"{name:<10} {text}" for name, text in rows.items())

    def memory_advice(self) -> str:
        model, memory = self.recipe.model, self.memory
        fits, less_gib = memory.peak_bytes <= memory.limit_bytes, 0.8 * memory.peak_bytes / GIB
        ways = {
            f"train.memory_gib={less_gib:.1f} (slower, but it learns the same)": fits,
            "model.four_bit=true": not model.four_bit,
            "a lower model.lora_rank": model.lora_rank,
        }
        return f"Try {', '.join([*filter(ways.get, ways), 'smaller tiles'])}, or a smaller model."


def starting_model(recipe: ModelRecipe, data: TileDataset | Mixture) -> partial[RoadModel]:
    """Return what makes the model, given whether to load its weights."""
    if not recipe.start_from:
        return partial(create_model, recipe, data.tile, data.labels)
    saved = SavedModel.open(recipe.start_from)
    before, trained = saved.recipe, saved.manifest
    trained.tile.check_size(data.tile, data.name)
    # LoRA that the model lacks may be added. What it has keeps its rank.
    ranks = ["lora_rank"] if before.vlm else ["lora_rank", "encoder_lora_rank"]
    free = {"start_from", "projection_from", "tile_overlap", "max_tokens"}
    free |= {key for key in ranks if not getattr(before, key)}
    grown = before.model_copy(update=recipe.model_dump(include=free))
    tile = replace(data.tile, resolution_m=data.tile.resolution_m or trained.tile.resolution_m)
    labels = replace(join_labels([trained.labels, data.labels]), complete=data.labels.complete)
    return partial(saved.build, grown, tile, labels)


def _answer_tokens(model: RoadModel, used: list[tuple[Tiles, int]]) -> NDArray:
    """Measure a spread of answers. One that the model could never give in full is refused."""
    samples = [(tiles.samples[index], tiles.ids[index]) for tiles, index in used]
    samples.sort(key=lambda one: sum(len(road.line) for road in one[0].roads))
    if len(samples) >= MEASURED_TILES:
        samples = samples[:: len(samples) // MEASURED_TILES + 1] + samples[-LONGEST_TILES:]
    tokens = np.array(
        [model.example(sample, np.random.default_rng(0)).tokens for sample, _ in samples]
    )
    room = model.lm.context_tokens - model.head.prefix_tokens
    if (longest := tokens.max()) > (limit := min(model.recipe.max_tokens, room)):
        fix = "Choose a model with more context" if longest > room else "Raise model.max_tokens"
        raise UserError(
            f"some captions are over the limit of {limit} tokens, and none is ever cut. That of "
            f"tile {samples[tokens.argmax()][1]} needs model.max_tokens={longest}.\n"
            f"  {fix}, or build the dataset with smaller tiles."
        )
    return tokens


@dataclass(frozen=True)
class Memory:
    """How training fits in `limit_bytes`: the size of its micro-batches, and what they take."""

    micro_tokens: int
    tile_tokens: int  # what a tile costs besides its answer: its prefix, and a tuned encoder
    recompute: bool  # whether some tile is over `micro_tokens`, and must be checkpointed to fit
    peak_bytes: float
    limit_bytes: float


def fit_memory(model: RoadModel, limit_bytes: float, answers: NDArray, batch_size: int) -> Memory:
    """Size micro-batches for steps of `batch_size` tiles, whose `answers` have so many tokens.

    A tile that does not fit goes alone, and only its activations are recomputed.
    """
    fixed = RUNTIME_BYTES[model.device.type] + _weight_bytes(model)
    fixed += CHUNK_LOGITS * LOGIT_BYTES if model.recipe.head == "digits" else 0
    room = USABLE_SHARE * limit_bytes - fixed
    kept, recomputed = (_token_bytes(model, recompute) for recompute in (False, True))
    tokens = max(1, min(int(room / kept), MAX_MICRO_TOKENS[model.device.type]))
    tile_tokens = model.head.prefix_tokens
    if model.recipe.encoder_lora_rank:
        shape, layers = model.encoder.shape, model.encoder.layers
        values = ENCODER_WIDTHS * shape.grid**2 * shape.width / len(layers) * max(layers)
        tile_tokens += int(values * model.dtype.itemsize / kept)
    lengths = answers + tile_tokens
    # Over a whole run, some step is about this long.
    step_tokens = batch_size * lengths.mean() + 3 * batch_size**0.5 * lengths.std()
    recompute = bool(lengths.max() * kept > room)
    held = max(min(tokens, step_tokens) * kept, lengths.max() * (recomputed if recompute else kept))
    return Memory(tokens, tile_tokens, recompute, float(fixed + held), limit_bytes)


def _weight_bytes(model: RoadModel) -> float:
    layers = model.lm.model.get_decoder()
    linear = {m.weight for m in layers.modules() if isinstance(m, nn.Linear)}

    def size(weight: nn.Parameter) -> float:
        if weight.requires_grad:
            return TRAINED_BYTES
        return NF4_BYTES if model.recipe.four_bit and weight in linear else weight.itemsize

    return sum(weight.numel() * size(weight) for weight in model.parameters())


def _token_bytes(model: RoadModel, recompute: bool) -> float:
    """Return what one token keeps for the backward pass."""
    # Beside float16 weights the residual stream is float32, and a 4-bit layer answers in kind.
    config, size = model.lm.config, 2 if model.dtype == torch.bfloat16 else 4
    width, inner, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    # Two norms in fp32; the query, key, value and attention's output; the gated MLP.
    layer = 2 * 4 * width + 4 * model.lm.attention_dtype.itemsize * width + 3 * size * inner
    if model.recipe.lora_rank:
        layer += size * (2 * width + inner)  # the inputs of the linear layers
    kept = layers * size * width + min(layers, 1) * layer if recompute else layers * layer
    if model.recipe.train_qformer:
        kept += QFORMER_TILE_BYTES / model.head.prefix_tokens
    kept += POINTER_BYTES if model.recipe.head == "pointer" else 0
    return kept + layer  # the gradients of the layer that is being passed through
