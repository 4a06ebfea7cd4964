"""What all image encoders share: opening one, LoRA, and encoding an image of any size.

Opening one reads only its configuration. Its weights load on first use.
"""

import gc
import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from more_itertools import chunked
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.errors import UserError
from navgpt_lite.model import device as hardware
from navgpt_lite.model.head import Features, FeatureShape
from navgpt_lite.model.hub import Repo, open_repo
from navgpt_lite.model.lm import attach_lora
from navgpt_lite.model.weights import save_tensors
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.types import Pixels

ENCODER_BATCH = 8  # tiles; on a CPU, more at once are slower
ENCODER_LORA_SCALE = 1  # half the usual, so that the encoder learns more slowly than the head


@dataclass(frozen=True)
class Preprocessing:
    """The whole tile is resized, bicubic and never cropped, so coordinates keep their meaning."""

    size_px: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(
        self, pixels: Tensor, device: torch.device, dtype: torch.dtype, resize: bool = True
    ) -> Tensor:
        """Turn bytes, as (images, height, width, 3), into the network's input."""
        pixels = pixels.permute(0, 3, 1, 2)
        if resize and pixels.shape[2:] != (self.size_px, self.size_px):
            pixels = functional.interpolate(
                pixels.cpu(), self.size_px, mode="bicubic", antialias=True
            )
        mean, std = hardware.upload(torch.tensor([self.mean, self.std]), device)[..., None, None]
        return (hardware.upload(pixels, device) / 255).sub_(mean).div_(std).to(dtype)


class Encoder(ABC):
    """Not a module, so that it stays out of a model's parameters and off its device until used."""

    preprocessing: Preprocessing
    shape: FeatureShape
    config_files: dict[str, Any]  # what `save` writes as JSON, by file name
    saved_file, saved_prefix = "model.safetensors", ""
    any_size = False  # a convolutional network reads an image of any size in one pass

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
        self.weight_dtype = self.dtype  # differs for a network that would overflow
        self._network: nn.Module | None = None
        self._is_tuned = False

    @torch.no_grad()
    def __call__(
        self, images: Sequence[Pixels], feature_names: Sequence[str], resize: bool = True
    ) -> Features:
        features = self.encode(torch.from_numpy(np.stack(images)), feature_names, resize)
        if not all(value.sum(dtype=torch.float32).isfinite() for value in features.values()):
            raise UserError(
                f"the features from {self.repo.name} are not finite. Its weights may be damaged: "
                f"download it again. If they are not, it overflows in {self.weight_dtype}."
            )
        return features

    def encode(self, pixels: Tensor, feature_names: Sequence[str], resize: bool = True) -> Features:
        """Like a call, with a gradient for LoRA. `pixels` are (images, height, width, 3)."""
        inputs = self.preprocessing(pixels, self.device, self.weight_dtype, resize)
        has_lora = any(weight.requires_grad for weight in self.network.parameters())
        with hardware.autocast(self.device, self.weight_dtype if has_lora else torch.float32):
            features = self._encode(self.network, inputs, feature_names)
        return {name: features[name].to(self.dtype) for name in feature_names}

    @property
    def network(self) -> nn.Module:
        if self._network is None:
            self._network = self.load().to(self.device)
        return self._network

    def lora_layers(self, network: nn.Module) -> dict[str, nn.Module]:
        """Return the layers of `network` that take LoRA. From now on, `release` keeps them."""
        self._is_tuned = network is self._network
        plain = {name: layer for name, layer in network.named_modules() if _takes_lora(layer)}
        return {name: layer for name, layer in plain.items() if self._is_worth_tuning(name)}

    def attach_lora(self, rank: int, weights: bool = True) -> nn.Module:
        """Give the network LoRA, and return it."""
        network = self.network if weights else self.load(weights=False)
        attach_lora(network, rank, list(self.lora_layers(network)), ENCODER_LORA_SCALE)
        return network

    def for_mapping(self) -> "Encoder":
        """Return this encoder in the form that maps fastest, whose features may differ a little."""
        return self

    def release(self) -> None:
        """Free the weights, until the next call. Those with LoRA stay."""
        self._network = self._network if self._is_tuned else None
        if self.device.type == "cuda":
            gc.collect()  # layers that were given Liger's kernels refer to themselves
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

    def _is_worth_tuning(self, module_name: str) -> bool:
        """Choose the upper half of the layers that are read. No gradient goes further down."""
        layer, depth = re.search(r"\b(?:layers?|resblocks)\.(\d+)\.", module_name), max(self.layers)
        return bool(layer and depth // 2 <= int(layer[1]) < depth and "qformer" not in module_name)

    def _patches(self, states: Sequence[Tensor]) -> Tensor:
        """Join one (tiles, tokens, width) for each layer. Class tokens come first and are cut."""
        grid = self.shape.grid
        normed = [functional.layer_norm(s[:, -grid * grid :], s.shape[-1:]) for s in states]
        return torch.cat(normed, dim=-1).unflatten(1, (grid, grid))

    def weight_files(self) -> list[Path]:
        """Fetch and return the files that `load` reads."""
        return self.repo.weights()

    def save(self, folder: Path) -> None:
        """Write a folder that `open_encoder` reads as this same encoder."""
        folder.mkdir()
        for name, config in self.config_files.items():
            (folder / name).write_text(json.dumps(config, indent=2))
        save_tensors(self.network.state_dict(prefix=self.saved_prefix), folder / self.saved_file)

    @abstractmethod
    def load(self, weights: bool = True) -> nn.Module:
        """Return the frozen network on the CPU, or without `weights` on the meta device."""

    @abstractmethod
    def _encode(
        self, network: nn.Module, pixels: Tensor, feature_names: Sequence[str]
    ) -> Features: ...


def _takes_lora(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)


def open_encoder(recipe: ModelRecipe, size_px: int) -> Encoder:
    """Return the encoder that `recipe` names, for tiles of `size_px`."""
    # Each kind is imported only when it is used: their libraries take seconds to load.
    if recipe.encoder.startswith("open_clip:"):
        from navgpt_lite.model.encoders.clip import ClipEncoder

        return ClipEncoder.from_name(recipe)
    repo = open_repo(recipe.encoder)
    if repo.find("open_clip_config.json"):
        from navgpt_lite.model.encoders.clip import CONFIG, ClipEncoder

        return ClipEncoder(repo, recipe, repo.json(CONFIG))
    config = repo.json("config.json")
    if {"architecture", "pretrained_cfg"} <= config.keys():
        from navgpt_lite.model.encoders.timm_backbone import TimmEncoder

        return TimmEncoder(repo, recipe, size_px)
    kind = config.get("model_type")
    if kind == "blip-2":
        from navgpt_lite.model.encoders.blip2 import Blip2Encoder

        return Blip2Encoder(repo, recipe)
    from navgpt_lite.model.encoders.vit import VIT_TYPES, VitEncoder

    if kind not in VIT_TYPES:
        raise UserError(
            f"{repo.name} is a {kind} model. Set model.encoder to BLIP-2, an open_clip tower, a "
            f"timm backbone, or a model of one of these types: {', '.join(VIT_TYPES)}."
        )
    return VitEncoder(repo, recipe, size_px)


def encode_joined(
    encoder: Encoder,
    image: Pixels,
    valid_mask: NDArray[np.bool_] | None,
    feature_names: Sequence[str],
    tile_px: int,
    stride: int,
) -> Features:
    """Encode tiles that are `stride` patches apart, and blend their patches where they overlap.

    Any other feature comes for each tile, row by row. Tiles with no valid pixel are left at zero.
    """
    encoder, grid = encoder.for_mapping(), encoder.shape.grid
    patch_px = tile_px / grid
    rows, columns = (max(grid, math.ceil(side / patch_px - 1e-6)) for side in image.shape[:2])
    if encoder.any_size and encoder.preprocessing.size_px == tile_px:
        whole = fill_out(image, round(rows * patch_px), round(columns * patch_px))
        return encoder([whole], feature_names, resize=False)

    ys, xs = (tile_starts(count, grid, stride) for count in (rows, columns))
    image = fill_out(image, *(round(starts[-1] * patch_px) + tile_px for starts in (ys, xs)))
    places = list(product(ys, xs))
    corners = np.round(np.multiply(places, patch_px)).astype(int)
    boxes = [np.s_[y : y + tile_px, x : x + tile_px] for y, x in corners]
    wanted = [n for n, box in enumerate(boxes) if valid_mask is None or valid_mask[box].any()]

    # A patch counts for more the deeper inside its tile it is, where it sees more around it.
    depth = torch.arange(grid, device=encoder.device) + 0.5
    weight = torch.outer(*[torch.minimum(depth, grid - depth)] * 2)[..., None]
    total = weight.new_zeros(ys[-1] + grid, xs[-1] + grid, encoder.shape.width)
    weights, others = torch.zeros_like(total[..., :1]), dict[str, torch.Tensor]()
    for batch in chunked(wanted or [0], ENCODER_BATCH):
        features = encoder([image[boxes[number]] for number in batch], feature_names)
        for number, patches in zip(batch, features.pop("patches"), strict=True):
            y, x = places[number]
            total[y : y + grid, x : x + grid].addcmul_(patches, weight)
            weights[y : y + grid, x : x + grid] += weight
        for name, values in features.items():
            by_tile = others.setdefault(name, values.new_zeros(len(places), *values.shape[1:]))
            by_tile[batch] = values
    joined = total.div_(weights.clamp(min=1e-3))[None, :rows, :columns]
    return {"patches": joined.to(encoder.dtype), **others}


def tile_starts(patches: int, grid: int, stride: int) -> range:
    """Return where the tiles of `grid` patches start that cover a row of `patches`."""
    return range(0, patches - grid + stride, stride)


def fill_out(image: Pixels, height: int, width: int) -> Pixels:
    """Enlarge an image with its mean colour, which keeps the scale and adds no roads."""
    if image.shape[:2] == (height, width):
        return image
    filled = np.empty((height, width, 3), np.uint8)
    filled[0] = image[::8, ::8].mean(axis=(0, 1))
    filled[1:] = filled[0]
    filled[: image.shape[0], : image.shape[1]] = image
    return filled
