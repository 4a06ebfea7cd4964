"""The whole model: a frozen encoder, a language model, and the head that is trained."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from more_itertools import chunked
from torch import Tensor, nn

from navgpt_lite.errors import UserError
from navgpt_lite.model import device as hardware
from navgpt_lite.model.digits.minigpt4 import start_from_minigpt4
from navgpt_lite.model.encoders.encoder import ENCODER_BATCH, Encoder
from navgpt_lite.model.encoders.opening import open_encoder
from navgpt_lite.model.head import Example, Features, Head
from navgpt_lite.model.language.folding import folding_lora
from navgpt_lite.model.language.language_model import LanguageModel, load_language_model
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.label_spec import LabelSpec
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.prompt import Prompt
from navgpt_lite.roads.sample import Sample
from navgpt_lite.roads.tile import Pixels, TileSpec
from navgpt_lite.roads.window_grid import WindowGrid

DECODING_SHARE = 1 / 8  # of the device's memory, for the keys and values of one batch of answers
USUAL_TOKENS = 256  # most answers are shorter


class RoadModel(nn.Module):
    """A `Drawer`. Its parameters that require a gradient are all that training changes."""

    def __init__(
        self, recipe: ModelRecipe, tile: TileSpec, encoder: Encoder, lm: LanguageModel
    ) -> None:
        super().__init__()
        self.recipe, self.tile, self.encoder, self.lm = recipe, tile, encoder, lm
        self.labels = LabelSpec()

        self.device, self.dtype = encoder.device, encoder.dtype
        self.head = _build_head(recipe, encoder, lm, tile.size_px)
        self.feature_names = (
            self.head.feature_names
        )  # the features that `forward` and `decode` take
        self.qformer: nn.Module | None = None
        has_weights = lm.device.type != "meta"
        if recipe.train_qformer:
            if not hasattr(encoder, "load_qformer") or "queries" not in self.feature_names:
                raise UserError(
                    f"model.train_qformer is set, but {recipe.encoder} has no Q-Former. "
                    "Unset it, or set model.encoder to BLIP-2."
                )
            self.qformer = encoder.load_qformer(has_weights)
            self.feature_names = tuple(
                "tokens" if name == "queries" else name for name in self.feature_names
            )
        if has_weights:
            self.trainable_modules().to(self.device)
        self.eval()

    def trainable_modules(self) -> nn.Module:
        """Return the trained modules outside the language model."""
        parts = {"head": self.head, "qformer": self.qformer}
        return nn.ModuleDict({name: part for name, part in parts.items() if part is not None})

    def example(self, sample: Sample, rng: np.random.Generator) -> Example:
        return self.head.example(sample, rng)

    def forward(self, features: Features, examples: Sequence[Example]) -> Tensor:
        """Return the loss summed over `examples`."""
        with hardware.autocast(self.device, self.dtype):
            return self.head.loss(self.lm, self._for_head(features), examples)

    @torch.inference_mode()
    def decode(self, features: Features) -> list[Prediction]:
        was_training = self.training
        self.eval()
        try:
            with hardware.autocast(self.device, self.dtype), folding_lora(self.lm):
                return self._answers(features)
        finally:
            self.train(was_training)

    @property
    def fingerprint(self) -> str:
        """Changes whenever the model's answers could."""
        digest = hashlib.sha256(repr((self.recipe, self.tile)).encode())
        for weight in self.parameters():
            if weight.requires_grad:
                digest.update(weight.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    @property
    def windows(self) -> WindowGrid:
        overlap_px = self.tile.size_px // 4
        return WindowGrid(self.tile.size_px - overlap_px, overlap_px)

    def draw(
        self, images: Iterable[Pixels], prompts: Iterable[Prompt] | None = None
    ) -> list[Prediction]:
        """Answer tiles of `tile.size_px` a side."""
        encoded = (
            self.encoder(some, self.feature_names) for some in chunked(images, ENCODER_BATCH)
        )
        predictions = []
        for parts in chunked(encoded, math.ceil(self.tile.batch_tiles / ENCODER_BATCH)):
            predictions += self.decode(
                {n: torch.cat([part[n] for part in parts]) for n in self.feature_names}
            )
        return predictions

    def _answers(self, features: Features) -> list[Prediction]:
        """If memory could not hold every answer at its longest, redo the long ones apart."""
        tiles, longest = list(range(len(features[self.feature_names[0]]))), self.recipe.max_tokens
        fits = self._rows_that_fit(longest) >= len(tiles) or longest <= USUAL_TOKENS
        predictions: dict[int, Prediction] = {}
        for limit in [longest] if fits else [USUAL_TOKENS, longest]:
            for rows in chunked(tiles, self._rows_that_fit(limit)):
                some = self._for_head({name: features[name][rows] for name in self.feature_names})
                predictions.update(zip(rows, self.head.decode(self.lm, some, limit), strict=True))
            tiles = [tile for tile in tiles if not predictions[tile].complete]
        return list(predictions.values())

    def _rows_that_fit(self, answer_tokens: int) -> int:
        row_bytes = (self.head.prefix_tokens + answer_tokens) * self.lm.cached_token_bytes
        return max(1, int(DECODING_SHARE * hardware.device_bytes(self.device) / max(1, row_bytes)))

    def _for_head(self, features: Features) -> Features:
        features = {name: features[name].to(self.device, self.dtype) for name in self.feature_names}
        if self.qformer is not None:
            features["queries"] = self.qformer(features.pop("tokens")).to(self.dtype)
        return features


def create_model(recipe: ModelRecipe, tile: TileSpec, weights: bool = True) -> RoadModel:
    """Return an untrained model.

    Without `weights`, no base model is downloaded and the language model is on the meta device:
    enough to check a recipe, count parameters, make examples and call the encoder.
    """
    encoder = open_encoder(recipe, tile.size_px)
    model = RoadModel(recipe, tile, encoder, load_language_model(recipe, weights))
    if recipe.projection_from and recipe.head != "digits":
        raise UserError("model.projection_from needs model.head=digits. Change one of the two.")
    if recipe.projection_from:
        start_from_minigpt4(model.head.get_submodule("projection"), recipe.projection_from)
    return model


def _build_head(
    recipe: ModelRecipe, encoder: Encoder, lm: LanguageModel, size_px: int
) -> Head[Any]:
    if recipe.head == "digits":
        from navgpt_lite.model.digits.head import DigitsHead

        return DigitsHead(recipe, encoder.shape, lm, size_px)
    from navgpt_lite.model.pointer.head import PointerHead

    return PointerHead(recipe, encoder.shape, lm, size_px)
