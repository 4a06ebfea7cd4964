"""A frozen image encoder. Opening one reads only its configuration; weights load on first use."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.errors import UserError
from navgpt_lite.model import device as hardware
from navgpt_lite.model.head import Features, FeatureShape
from navgpt_lite.model.hub import Repo
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.tile import Pixels

ENCODER_BATCH = 8  # tiles; on a CPU, more at once are slower


@dataclass(frozen=True)
class Preprocessing:
    """The whole tile is resized, bicubic and never cropped, so coordinates keep their meaning."""

    size_px: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        if pixels.shape[2:] != (self.size_px, self.size_px):
            pixels = functional.interpolate(pixels, self.size_px, mode="bicubic", antialias=True)
        mean, std = torch.tensor([self.mean, self.std])[..., None, None]
        return (pixels / 255 - mean) / std


class Encoder(ABC):
    """Not a module, so that it stays out of a model's parameters and off its device until used."""

    preprocessing: Preprocessing
    shape: FeatureShape

    def __init__(self, repo: Repo, recipe: ModelRecipe, depth: int) -> None:
        self.repo = repo
        self.layers = recipe.encoder_layers or (depth,)
        if not all(1 <= layer <= depth for layer in self.layers):
            raise UserError(
                f"model.encoder_layers is {list(self.layers)}, but {repo.name} has layers 1 to "
                f"{depth}. Choose among those, or leave it unset to use the last."
            )
        self.device = hardware.pick_device()
        self.dtype = hardware.pick_dtype(self.device)
        self._network: nn.Module | None = None

    @torch.no_grad()
    def __call__(self, images: Sequence[Pixels], feature_names: Sequence[str]) -> Features:
        if self._network is None:
            self._network = self.load().to(self.device)
        pixels = self.preprocessing(images).to(self.device, self.dtype)
        with torch.autocast(self.device.type, enabled=False):
            features = self._encode(self._network, pixels, feature_names)
        return {name: features[name].to(self.dtype) for name in feature_names}

    def release(self) -> None:
        """Free the weights, until the next call."""
        self._network = None
        torch.cuda.empty_cache()

    @property
    def pinned(self) -> str:
        """A value of `model.encoder` that always means these same weights."""
        return self.repo.pinned

    @property
    def fingerprint(self) -> str:
        """Changes whenever the features could. Needs no download."""
        stamps = self.repo.stamps(self.weight_files)
        identity = (self.pinned, stamps, self.layers, self.preprocessing)
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def _patches(self, states: Sequence[Tensor]) -> Tensor:
        """Join one (tiles, tokens, width) for each layer. Class tokens come first and are cut."""
        grid = self.shape.grid
        normed = [functional.layer_norm(s[:, -grid * grid :], s.shape[-1:]) for s in states]
        return torch.cat(normed, dim=-1).unflatten(1, (grid, grid))

    @abstractmethod
    def weight_files(self) -> list[Path]:
        """Fetch and return the files that `load` reads."""

    @abstractmethod
    def load(self, weights: bool = True) -> nn.Module:
        """Return the frozen network on the CPU, or without `weights` on the meta device."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write, as safetensors, a folder that `open_encoder` reads as this same encoder."""

    @abstractmethod
    def _encode(
        self, network: nn.Module, pixels: Tensor, feature_names: Sequence[str]
    ) -> Features: ...
