"""What every part works on: a recipe's models, a sample of tiles, and a scratch folder."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from random_checkpoints import write_full_size

from benchmarks.peak import on_card
from navgpt_lite.dataset.builder import build_dataset
from navgpt_lite.dataset.landscape import synthetic_scene
from navgpt_lite.dataset.storage import TileDataset, make_row, open_dataset, write_dataset
from navgpt_lite.model.road_model import RoadModel, create_model
from navgpt_lite.recipe import Recipe, load_recipe
from navgpt_lite.roads.captions import write_caption

SCENE_PX, ROAD_PX = 784, 7
SMALL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
OWN_BASES = ("model.encoder", "model.lm")  # keys that mean nothing to a vision-language model
LARGER = 10  # times the area


@dataclass(frozen=True)
class Workload:
    root: Path
    tiles: int
    overrides: tuple[str, ...] = ()
    data: str | None = None
    vlm: str | None = None

    def prepare(self) -> None:
        pixels, roads = synthetic_scene(0, SCENE_PX)
        mask = Image.new("L", (SCENE_PX, SCENE_PX))
        for road in roads:
            ImageDraw.Draw(mask).line(road.line.ravel().tolist(), 255, ROAD_PX)
        Image.fromarray(pixels).save(self.root / "scene.tif")
        mask.save(self.root / "mask.tif")
        if not self.data:
            images, masks = self.root / "scene.tif", self.root / "mask.tif"
            build_dataset(images, self.root / "data", masks=masks, split="train", crops=6)
        if on_card():
            write_full_size(self.root)

    def sample(self, count: int, alike: int = 1) -> TileDataset:
        """Return `count` training tiles that span the captions' lengths, the same ones each time.

        They come in runs of `alike` with nearly one length, as grouping gives on a large dataset.
        """
        folder = self.root / f"sample-{count}-{alike}"
        if not folder.exists():
            whole = open_dataset(self.data or self.root / "data")
            tiles, runs = whole.split("train"), math.ceil(count / alike)
            by_length = np.argsort(
                [len(write_caption(one)) for one in tiles.samples], kind="stable"
            )
            middles = (np.random.default_rng(0).permutation(runs) + 0.5) * len(tiles) // runs
            places = middles.astype(int)[:, None] + np.arange(alike) - alike // 2
            rows = [
                ("train", make_row(str(n), tiles.image(i), tiles.samples[i], ""))
                for n, i in enumerate(by_length.take(places.ravel()[:count], mode="clip"))
            ]
            write_dataset(folder, whole.tile, rows)
        return open_dataset(folder)

    def training_tiles(self) -> TileDataset:
        return self.sample(self.tiles, self.recipe("digits").train.batch_size)

    def recipe(self, head: str, *overrides: str) -> Recipe:
        """Return the device's recipe for `head`, with an empty folder as its output."""
        name, bases = "cpu", []
        if head == "vlm":
            name, head = "vlm", "digits"
            bases = [f"model.vlm={self.vlm or SMALL_VLM}", "model.four_bit=false"]
        elif on_card():
            name = "pointer"
            bases = [f"model.encoder={self.root / 'blip2'}", f"model.lm={self.root / 'vicuna'}"]
        places = [f"data.path={self.root / 'data'}", f"output={self.new_folder()}"]
        fixed = [f"model.head={head}", "train.epochs=3", "train.max_minutes=null"]
        # The stock stack has a frozen encoder, and passes over each tile as it is.
        fixed += ["model.encoder_lora_rank=0", "train.min_steps=1"]
        fixed += ["train.augment=false", "train.favour_roads=false"]
        given = [key for key in self.overrides if name != "vlm" or not key.startswith(OWN_BASES)]
        return load_recipe(name, [*bases, *places, *fixed, *given, *overrides])

    def digits_model(self, head: str = "digits") -> RoadModel:
        """Return the same untrained model each time. Its LoRA is not zero, so that it counts."""
        torch.manual_seed(0)
        model = create_model(self.recipe(head).model, self.training_tiles().tile)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.02)
        return model

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.root))

    def enlarged(self, path: Path) -> Path:
        """Return an image with `LARGER` times the area and the same ground, by mirroring."""
        pixels = np.array(Image.open(path))
        growth = [(0, len(pixels)), (0, pixels.shape[1] * (LARGER // 2 - 1)), (0, 0)]
        larger = self.new_folder() / path.name
        Image.fromarray(np.pad(pixels, growth[: pixels.ndim], "symmetric")).save(larger)
        return larger
