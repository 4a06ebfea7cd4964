"""A timm backbone, convolutional or not, as the encoder.

Its layers are the stages or blocks that timm lists in `feature_info`. Finer feature maps are folded
into the coarsest one's grid, so that none of their detail is lost.
"""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.errors import UserError
from navgpt_lite.model.encoders.encoder import Encoder, Preprocessing
from navgpt_lite.model.head import Features, FeatureShape
from navgpt_lite.model.hub import Repo
from navgpt_lite.model.weights import fill, read_tensors
from navgpt_lite.recipe import ModelRecipe


class TimmEncoder(Encoder):
    def __init__(self, repo: Repo, recipe: ModelRecipe, size_px: int) -> None:
        self.config = repo.json("config.json")
        self.config_files = {"config.json": self.config}
        name, trained = self.config["architecture"], self.config["pretrained_cfg"]
        with torch.device("meta"):
            network: Any = self._build() if timm.is_model(name) else None
        if not hasattr(network, "prune_intermediate_layers"):
            raise UserError(
                f"timm cannot give the inner layers of {repo.name}, a {name}. Set model.encoder to "
                "another backbone, such as timm/resnet18.a1_in1k."
            )
        super().__init__(repo, recipe, len(network.feature_info))
        self.indices = sorted({layer - 1 for layer in self.layers})
        stages = [network.feature_info[index] for index in self.indices]
        patch_px, is_fixed = stages[-1]["reduction"], trained.get("fixed_input_size", False)
        grid = max(1, round((trained["input_size"][-1] if is_fixed else size_px) / patch_px))
        width = sum(stage["num_chs"] * (patch_px // stage["reduction"]) ** 2 for stage in stages)
        self.shape = FeatureShape(grid, width)
        self.any_size = not is_fixed
        self.preprocessing = Preprocessing(
            grid * patch_px, tuple(trained["mean"]), tuple(trained["std"])
        )

    def load(self, weights: bool = True) -> nn.Module:
        with torch.device("cpu" if weights else "meta"), torch.random.fork_rng([]):
            network = self._build().to(self.weight_dtype)
        whole = set(network.state_dict())
        network.prune_intermediate_layers(self.indices, prune_norm=True)
        if weights:
            spare = whole - set(network.state_dict())
            found = read_tensors(*self.weight_files())
            fill(network, {key: found[key] for key in found.keys() - spare}, self.repo.name)
        return network.to(memory_format=torch.channels_last).requires_grad_(False).eval()

    def _build(self) -> Any:
        config = self.config
        options = {"num_classes": config.get("num_classes"), **config.get("model_args", {})}
        options["pretrained_cfg"] = config["pretrained_cfg"]
        return timm.create_model(config["architecture"], **options)

    def _is_worth_tuning(self, module_name: str) -> bool:
        return True  # a backbone is shallow, and its unread stages are pruned

    def _encode(self, network: Any, pixels: Tensor, feature_names: Sequence[str]) -> Features:
        maps = network.forward_intermediates(
            pixels, indices=self.indices, stop_early=True, intermediates_only=True
        )
        folded = [functional.pixel_unshuffle(m, m.shape[-1] // maps[-1].shape[-1]) for m in maps]
        normed = [functional.layer_norm(m.permute(0, 2, 3, 1), m.shape[1:2]) for m in folded]
        return {"patches": torch.cat(normed, dim=-1)}
