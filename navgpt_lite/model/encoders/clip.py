"""An open_clip image tower, such as RemoteCLIP's, as the encoder.

`model.encoder` is a repo or folder in open_clip's own format, or `open_clip:ARCHITECTURE:WEIGHTS`,
where WEIGHTS is one of open_clip's tags, a file, or `owner/name/file` on the Hub.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import open_clip
import torch
from torch import Tensor, nn

from navgpt_lite.errors import UserError
from navgpt_lite.model.encoders.encoder import Encoder, Preprocessing
from navgpt_lite.model.head import Features, FeatureShape
from navgpt_lite.model.hub import Repo, open_file, open_repo
from navgpt_lite.model.weights import fill, read_tensors
from navgpt_lite.recipe import ModelRecipe

CONFIG = "open_clip_config.json"
WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
TOWER = "visual."


class ClipEncoder(Encoder):
    """Only the image tower is built, and it sees a tile at the size that it was trained at."""

    saved_file, saved_prefix = WEIGHTS[0], TOWER

    def __init__(
        self, repo: Repo, recipe: ModelRecipe, config: dict[str, Any], filename: str | None = None
    ) -> None:
        self.config, self.filename, self.source = config, filename, recipe.encoder
        self.config_files = {CONFIG: config}
        tower = config.get("model_cfg", {}).get("vision_cfg", {})
        if tower.get("timm_model_name") or not isinstance(tower.get("layers"), int):
            raise UserError(
                f"{recipe.encoder} is not one of open_clip's own vision transformers. "
                "Choose one such as ViT-B-16 or ViT-L-14."
            )
        super().__init__(repo, recipe, tower["layers"])
        sizes = open_clip.CLIPVisionCfg(**tower)
        colours = config.get("preprocess_cfg", {})
        self.preprocessing = Preprocessing(
            sizes.image_size,
            tuple(colours.get("mean") or open_clip.OPENAI_DATASET_MEAN),
            tuple(colours.get("std") or open_clip.OPENAI_DATASET_STD),
        )
        self.shape = FeatureShape(
            sizes.image_size // sizes.patch_size, sizes.width * len(self.layers)
        )

    @classmethod
    def from_name(cls, recipe: ModelRecipe) -> "ClipEncoder":
        _, architecture, weights = [*recipe.encoder.split(":", 2), ""][:3]
        if architecture not in open_clip.list_models() or not weights:
            raise UserError(
                f"model.encoder is {recipe.encoder!r}. Write open_clip:ARCHITECTURE:WEIGHTS, with "
                "an architecture from open_clip.list_models(), as in open_clip:ViT-B-16:openai."
            )
        config = {"model_cfg": open_clip.get_model_config(architecture)}
        tag = open_clip.get_pretrained_cfg(architecture, weights)
        if tag.get("hf_hub"):
            # A tag is short for a repo whose configuration knows its activation and colours.
            repo = open_repo("/".join(tag["hf_hub"].split("/")[:2]))
            return cls(repo, recipe, repo.json(CONFIG))
        repo, filename = open_file(weights)
        return cls(repo, recipe, config, filename)

    @property
    def pinned(self) -> str:
        if self.filename is None:
            return self.repo.pinned
        return f"open_clip:{self.source.split(':')[1]}:{self.repo.pinned}/{self.filename}"

    def weight_files(self) -> list[Path]:
        if self.filename:
            return [self.repo.file(self.filename)]
        return [self.repo.find(WEIGHTS[0]) or self.repo.file(WEIGHTS[1])]

    def load(self, weights: bool = True) -> nn.Module:
        model = self.config["model_cfg"]
        with torch.device("meta"):
            sizes = model["embed_dim"], model["vision_cfg"], {"layers": 1}  # the last is the text's
            tower = open_clip.CLIP(*sizes, model.get("quick_gelu", False)).visual.to(self.dtype)
        if weights:
            found = read_tensors(*self.weight_files()).items()
            named = ((key.removeprefix("module."), tensor) for key, tensor in found)
            ours = {key.removeprefix(TOWER): t for key, t in named if key.startswith(TOWER)}
            fill(tower, ours, self.source)
        return tower.requires_grad_(False).eval()

    def _encode(self, network: Any, pixels: Tensor, feature_names: Sequence[str]) -> Features:
        indices = sorted({layer - 1 for layer in self.layers})
        states = network.forward_intermediates(
            pixels, indices, stop_early=True, intermediates_only=True, output_fmt="NLC"
        )["image_intermediates"]
        return {"patches": self._patches([states[indices.index(n - 1)] for n in self.layers])}
