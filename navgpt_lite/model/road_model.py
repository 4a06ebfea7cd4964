"""The whole model: an encoder, a language model, and the head that is trained."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, repeat
from typing import Any, Self

import numpy as np
import torch
from more_itertools import chunked
from torch import Tensor, nn

from navgpt_lite.errors import UserError
from navgpt_lite.model import device as hardware
from navgpt_lite.model.digits import DigitsHead, start_from_minigpt4
from navgpt_lite.model.encoders.encoder import (
    ENCODER_BATCH,
    Encoder,
    encode_joined,
    fill_out,
    open_encoder,
)
from navgpt_lite.model.head import PIXELS, DecodeLimits, Example, Features, Head
from navgpt_lite.model.lm import LanguageModel, Style, load_language_model
from navgpt_lite.model.pointer.head import PointerHead
from navgpt_lite.model.vlm import VisionLanguageModel, VlmEncoder, VlmHead, load_vlm
from navgpt_lite.recipe import BASES, ModelRecipe
from navgpt_lite.roads.types import (
    LabelSpec,
    Pixels,
    Prediction,
    Prompt,
    Sample,
    TileSpec,
    WindowGrid,
)

DECODING_SHARE = 1 / 3  # of the free memory, for the keys and values of the answers in hand
WINDOW_PX, WINDOW_TILES = 1600, 8  # the pointer's largest window is about the smaller of these


class RoadModel(nn.Module):
    """A `Predictor`. Its parameters that require a gradient are all that training changes."""

    def __init__(
        self,
        recipe: ModelRecipe,
        tile: TileSpec,
        labels: LabelSpec,
        encoder: Encoder,
        lm: LanguageModel,
    ) -> None:
        super().__init__()
        self.recipe, self.tile, self.encoder, self.lm = recipe, tile, encoder, lm
        self.labels = labels if recipe.head == "pointer" else LabelSpec()
        self.source: str | None = None  # a name that loads it again, from any directory
        self.manifest: dict[str, Any] = {}  # of the saved model that it came from, if any
        self.device, self.dtype = encoder.device, encoder.dtype
        grid = encoder.shape.grid
        # In patches, between the encoder's tiles. It is even, so that pens can share it equally.
        self.stride = min(grid, 2 * max(1, int(grid * (1 - recipe.tile_overlap) / 2)))
        self.head: Head[Any]
        if isinstance(lm, VisionLanguageModel):
            self.head = VlmHead(recipe, lm, tile.size_px)
        elif recipe.head == "digits":
            self.head = DigitsHead(recipe, encoder.shape, lm, tile.size_px)
        else:
            self.head = PointerHead(encoder.shape, lm, tile.size_px, labels, self.stride)
        self.feature_names = self.head.feature_names  # what `forward` and `decode` take
        self.qformer: nn.Module | None = None
        has_weights = lm.device.type != "meta"
        if recipe.train_qformer:
            if not hasattr(encoder, "load_qformer"):
                raise UserError(
                    f"model.train_qformer is set, but {recipe.encoder} has no Q-Former. "
                    "Unset it, or set model.encoder to BLIP-2."
                )
            self.qformer = encoder.load_qformer(has_weights)
            self.feature_names = tuple(n.replace("queries", "tokens") for n in self.feature_names)
        rank = recipe.encoder_lora_rank
        self.tuned_encoder = encoder.attach_lora(rank, has_weights) if rank else None
        if has_weights:
            self.trainable_modules().to(self.device)
        self.eval()

    def trainable_modules(self) -> nn.Module:
        """Return the modules that are trained whole."""
        parts = {"head": self.head, "qformer": self.qformer}
        return nn.ModuleDict({name: part for name, part in parts.items() if part is not None})

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.tuned_encoder is not None:  # its batch norms keep their statistics
            self.tuned_encoder.eval()
        return self

    @property
    def windows(self) -> WindowGrid:
        size_px = self.tile.size_px
        if self.recipe.head == "digits":
            return WindowGrid(size_px - size_px // 4, size_px // 4)
        stride_px = round(self.stride * size_px / self.encoder.shape.grid)
        strides = min(WINDOW_PX, WINDOW_TILES * size_px) // stride_px
        return WindowGrid(stride_px, size_px, max(2, strides))

    @property
    def fingerprint(self) -> str:
        """Changes whenever the model's answers could. A saved model's is the same anywhere."""
        lm, recipe = self.lm.repo, self.recipe.model_dump(exclude=set(BASES))
        # A manifest has the checksums of all the weights that were loaded.
        loaded = self.manifest or (self.encoder.fingerprint, lm.pinned, lm.stamps(lm.weights))
        digest = hashlib.sha256(repr((recipe, self.tile, self.labels, loaded)).encode())
        for weight in self.parameters():
            if weight.requires_grad:
                digest.update(weight.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def example(self, sample: Sample, rng: np.random.Generator) -> Example:
        return self.head.example(sample, rng)

    def forward(self, features: Features, examples: Sequence[Example]) -> Tensor:
        """Return the loss summed over `examples`."""
        with hardware.autocast(self.device, self.dtype):
            return self.head.loss(self.lm, self._for_head(features), examples)

    def draw(
        self, images: Iterable[Pixels], prompts: Iterable[Prompt] | None = None
    ) -> list[Prediction]:
        """Answer tiles or, with the pointer head, images of any size."""
        asked = zip(images, repeat(Prompt()) if prompts is None else prompts, strict=False)
        return [answer for batch in self._encoded(asked) for answer in self.decode(*batch)]

    @torch.no_grad()
    def decode(
        self, features: Features, prompts: Sequence[Prompt] | None = None
    ) -> list[Prediction]:
        """Answer encoded images, fewer at a time if memory runs out."""
        prompts = prompts or [Prompt()] * len(next(iter(features.values())))
        cache_bytes = DECODING_SHARE * hardware.free_bytes(self.device)
        cache_tokens = int(cache_bytes / max(1, self.lm.cached_token_bytes))
        self.eval()
        while True:
            limits = DecodeLimits(self.recipe.max_tokens, cache_tokens, self.head.prefix_tokens)
            try:
                with hardware.autocast(self.device, self.dtype):
                    return self.head.draw(self.lm, self._for_head(features), prompts, limits)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if limits.rows(0) == 1:
                raise UserError(
                    f"{self.device} has too little free memory to draw even one answer. Close "
                    "what else is using it, or choose a model with a smaller language model."
                )
            cache_tokens //= 2
            self.encoder.release()

    def _encoded(
        self, asked: Iterator[tuple[Pixels, Prompt]]
    ) -> Iterator[tuple[Features, list[Prompt]]]:
        """Yield tiles in batches, and each larger image alone."""
        size_px, names = self.tile.size_px, self.feature_names
        for is_tile, run in groupby(asked, lambda one: max(one[0].shape[:2]) <= size_px):
            for batch in chunked(run, self.tile.batch_tiles if is_tile else 1):
                if is_tile:
                    tiles = (fill_out(image, size_px, size_px) for image, _ in batch)
                    parts = [self.encoder(some, names) for some in chunked(tiles, ENCODER_BATCH)]
                    features = {name: torch.cat([part[name] for part in parts]) for name in names}
                else:
                    image, mask = batch[0][0], batch[0][1].valid_mask
                    features = encode_joined(self.encoder, image, mask, names, size_px, self.stride)
                yield features, [_masked(*one) for one in batch]

    def _for_head(self, features: Features) -> Features:
        if PIXELS in features:
            features = self.encoder.encode(features[PIXELS], self.feature_names)
        features = {
            n: hardware.upload(features[n], self.device).to(self.dtype) for n in self.feature_names
        }
        if self.qformer is not None:
            features["queries"] = self.qformer(features.pop("tokens")).to(self.dtype)
        return features


def create_model(
    recipe: ModelRecipe, tile: TileSpec, labels: LabelSpec | None = None, weights: bool = True
) -> RoadModel:
    """Return an untrained model.

    Without `weights`, no base model is downloaded and the language model is on the meta device:
    enough to check a recipe, count parameters, make examples and call the encoder.
    """
    encoder, lm = open_bases(recipe, tile.size_px, weights)
    model = RoadModel(recipe, tile, labels or LabelSpec(), encoder, lm)
    if recipe.projection_from:
        start_from_minigpt4(model.head.get_submodule("projection"), recipe.projection_from)
    return model


def open_bases(
    recipe: ModelRecipe,
    size_px: int,
    weights: bool = True,
    style: Style | None = None,
    prompt: str | None = None,
) -> tuple[Encoder, LanguageModel]:
    """Return the frozen stack: two models, or the two sides of one vision-language model."""
    if not recipe.vlm:
        return open_encoder(recipe, size_px), load_language_model(recipe, weights, style, prompt)
    vlm = load_vlm(recipe.lm, weights=False, prompt=prompt)
    encoder = VlmEncoder(vlm, recipe, size_px)  # which refuses a family that cannot work
    if weights:
        encoder.lm = vlm.with_weights(recipe.four_bit)
    return encoder, encoder.lm


def is_out_of_memory(error: Exception) -> bool:
    # A CPU and Apple's GPU raise a plain RuntimeError.
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _masked(image: Pixels, prompt: Prompt) -> Prompt:
    """Return a prompt whose valid mask leaves out the padding around the image."""
    if prompt.valid_mask is not None:
        return prompt
    return replace(prompt, valid_mask=np.broadcast_to(True, image.shape[:2]))
