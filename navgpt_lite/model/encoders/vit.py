"""A transformers vision transformer, such as DINOv2, as the encoder."""

import copy
import inspect
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from navgpt_lite.errors import UserError
from navgpt_lite.model.encoders.encoder import Encoder, Preprocessing
from navgpt_lite.model.head import Features, FeatureShape
from navgpt_lite.model.hub import Repo
from navgpt_lite.model.weights import (
    beyond_layers,
    load_pretrained,
    match_names,
    read_config,
    read_tensors,
)
from navgpt_lite.recipe import ModelRecipe

# Each of these keeps its patches last and in reading order, and takes other image sizes.
VIT_TYPES = (
    "dinov2",
    "dinov2_with_registers",
    "dinov3_vit",
    "vit",
    "clip",
    "clip_vision_model",
    "siglip",
    "siglip_vision_model",
)
DINOV3_LARGEST_PX = 1024
MIN_INT8_WIDTH = 256  # a narrower network gains little
HAS_INT8 = "x86" in torch.backends.quantized.supported_engines
PREPROCESSOR = "preprocessor_config.json"
OTHER_PARTS = ("classifier", "pooler", "text_", "visual_projection", "logit_")


class VitEncoder(Encoder):
    """Sees a tile at its own size, in whole patches, up to the size that it was trained at."""

    def __init__(self, repo: Repo, recipe: ModelRecipe, size_px: int) -> None:
        config = read_config(repo)
        self.config = config = getattr(config, "vision_config", config)
        super().__init__(repo, recipe, config.num_hidden_layers)
        config.num_hidden_layers = max(self.layers)
        if hasattr(config, "stage_names"):  # DINO's list of its layers must agree
            config.stage_names = config.stage_names[: max(self.layers) + 1]
            config.set_output_features_output_indices(None, None)

        largest_px = config.image_size
        if config.model_type == "dinov3_vit":  # its positions are rotary, and suit any size
            largest_px = DINOV3_LARGEST_PX
            self.weight_dtype = torch.float32 if self.dtype == torch.float16 else self.dtype
        grid = max(1, round(min(size_px, largest_px) / config.patch_size))
        self.shape = FeatureShape(grid, config.hidden_size * len(self.layers))
        colours = repo.json(PREPROCESSOR)
        if not (colours.get("image_mean") and colours.get("image_std")):
            raise UserError(f"{PREPROCESSOR} in {repo.name} needs image_mean and image_std.")
        self.config_files = {"config.json": config.to_diff_dict(), PREPROCESSOR: colours}
        self.preprocessing = Preprocessing(
            grid * config.patch_size, tuple(colours["image_mean"]), tuple(colours["image_std"])
        )

    def load(self, weights: bool = True) -> Any:
        # In bfloat16 on a CPU, plain products are twice as fast as the fused kernel.
        attention = "eager" if self.device.type == "cpu" and self.dtype.itemsize == 2 else "sdpa"
        options = {"config": self.config, "dtype": self.weight_dtype}
        options["attn_implementation"] = attention
        if self.config.model_type == "vit":
            options["add_pooling_layer"] = False  # classifiers are saved without one
        with torch.device("meta"):
            empty = AutoModel.from_config(**options)
        if not weights:
            return empty
        if self.config.model_type.startswith("dinov2"):  # a merged one may have either naming
            found = read_tensors(*self.weight_files())
            options["state_dict"] = match_names(found, empty.state_dict())

        def is_spare(key: str) -> bool:
            return key.startswith(OTHER_PARTS) or beyond_layers(key, max(self.layers))

        return load_pretrained(type(empty), self.repo, is_spare, **options)

    def for_mapping(self) -> Encoder:
        """Without bfloat16, an x86 CPU multiplies three times as fast in int8 as in float32."""
        is_slow = self.device.type == "cpu" and self.dtype == torch.float32
        is_training = any(weight.requires_grad for weight in self.network.parameters())
        can_gain = self.config.hidden_size >= MIN_INT8_WIDTH and HAS_INT8
        return self._in_int8 if is_slow and can_gain and not is_training else self

    @cached_property
    def _in_int8(self) -> Encoder:
        from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

        # The first layer's activations have outliers, which would cause a third of the error.
        names = (name for name, one in self.network.named_modules() if type(one) is nn.Linear)
        chosen = {name: per_channel_dynamic_qconfig for name in names if ".0." not in name}
        encoder = copy.copy(self)
        with warnings.catch_warnings(action="ignore"):  # that it is moving to torchao
            encoder._network = quantize_dynamic(self.network, chosen)
        return encoder

    def _encode(self, network: nn.Module, pixels: Tensor, feature_names: Sequence[str]) -> Features:
        options = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
            options["interpolate_pos_encoding"] = True
        states = network(pixels, **options).hidden_states
        return {"patches": self._patches([states[layer] for layer in self.layers])}
