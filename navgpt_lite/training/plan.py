"""What a recipe will do with a dataset, worked out and checked before any weights are fetched."""

import importlib.util
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from rich.filesize import decimal
from torch import nn

from navgpt_lite.adapters.adapter import SavedModel
from navgpt_lite.dataset.storage import TileDataset, Tiles
from navgpt_lite.errors import UserError
from navgpt_lite.model.device import device_bytes
from navgpt_lite.model.digits import CHUNK_LOGITS, LOGIT_BYTES
from navgpt_lite.model.road_model import RoadModel, create_model
from navgpt_lite.recipe import ModelRecipe, Recipe
from navgpt_lite.roads.captions import ROAD_FOUND
from navgpt_lite.training.batches import FeatureCache, TileReader
from navgpt_lite.training.schedule import Mixture, join_labels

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
            return TileReader(tiles, size_px, augment, paint=paint)
        return FeatureCache(
            tiles, size_px, augment, model.encoder, model.feature_names, paint=paint
        )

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
    kept += LOGIT_BYTES * config.vocab_size if model.recipe.vlm else 0
    return kept + layer  # the gradients of the layer that is being passed through
