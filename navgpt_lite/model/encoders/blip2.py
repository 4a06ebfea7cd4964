"""BLIP-2's ViT and Q-Former as the encoder, read out of any BLIP-2 checkpoint.

transformers cannot do this itself: `Blip2VisionModel.from_pretrained` on a whole BLIP-2 returns
random weights, with no error.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Blip2QFormerModel, Blip2VisionModel
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from navgpt_lite.model.encoders.encoder import Encoder, Preprocessing
from navgpt_lite.model.head import Features, FeatureShape
from navgpt_lite.model.hub import Repo
from navgpt_lite.model.weights import fill, read_config, read_tensors
from navgpt_lite.recipe import ModelRecipe

QFORMER = ("qformer.", "query_tokens")
VISION = ("vision_model.",)
TEXT_ONLY = re.compile(r"qformer\.encoder\.layer\.\d+\.(intermediate|output)\.")


class QFormer(nn.Module):
    """The learned queries and their transformer, in float32, under BLIP-2's own tensor names."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.qformer_config.hidden_size
        self.query_tokens = nn.Parameter(torch.empty(1, config.num_query_tokens, width))
        self.qformer = Blip2QFormerModel(config.qformer_config)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return (tiles, queries, width) for the ViT's output."""
        queries = self.query_tokens.expand(len(tokens), -1, -1)
        with torch.autocast(tokens.device.type, enabled=False):
            return self.qformer(queries, encoder_hidden_states=tokens.float()).last_hidden_state


class Blip2Network(QFormer):
    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        super().__init__(config)
        self.vision_model = Blip2VisionModel(config.vision_config).to(dtype)


class Blip2Encoder(Encoder):
    """Gives "patches", "queries", and "tokens": the ViT's output, for a Q-Former in training."""

    def __init__(self, repo: Repo, recipe: ModelRecipe) -> None:
        self.config: Any = read_config(repo)
        self.config.qformer_config.use_qformer_text_input = False
        self.config_files = {"config.json": self.config.to_diff_dict()}
        vision = self.config.vision_config
        super().__init__(repo, recipe, vision.num_hidden_layers)
        self.preprocessing = Preprocessing(
            vision.image_size, tuple(OPENAI_CLIP_MEAN), tuple(OPENAI_CLIP_STD)
        )
        self.shape = FeatureShape(
            grid=vision.image_size // vision.patch_size,
            width=vision.hidden_size * len(self.layers),
            queries=self.config.num_query_tokens,
            query_width=self.config.qformer_config.hidden_size,
        )

    def weight_files(self) -> list[Path]:
        return self.repo.weights(VISION + QFORMER)

    def load(self, weights: bool = True) -> nn.Module:
        with torch.device("meta"):
            network = Blip2Network(self.config, self.dtype)
        if weights:
            self._fill(network, VISION + QFORMER)
        return network.requires_grad_(False).eval()

    def load_qformer(self, weights: bool = True) -> QFormer:
        """Return a Q-Former of its own, to train."""
        with torch.device("meta"):
            qformer = QFormer(self.config)
        if weights:
            self._fill(qformer, QFORMER)
        return qformer

    def _fill(self, module: nn.Module, prefixes: tuple[str, ...]) -> None:
        found = read_tensors(*self.repo.weights(prefixes))
        wanted = [key for key in found if key.startswith(prefixes) and not TEXT_ONLY.match(key)]
        fill(module, {key: found[key] for key in wanted}, self.repo.name)

    def _encode(self, network: Any, pixels: Tensor, feature_names: Sequence[str]) -> Features:
        seen = network.vision_model(pixels, output_hidden_states="patches" in feature_names)
        features = {"tokens": seen.last_hidden_state}
        if "patches" in feature_names:
            features["patches"] = self._patches([seen.hidden_states[n] for n in self.layers])
        if "queries" in feature_names:
            features["queries"] = network(seen.last_hidden_state)
        return features
