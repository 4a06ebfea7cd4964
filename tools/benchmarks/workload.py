"""What every part works on: a recipe's models, a sample of tiles, and a scratch folder."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from random_checkpoints import VICUNA_7B, write_blip2, write_vicuna

from navgpt_lite.data.builder import build_dataset
from navgpt_lite.data.dataset import TileDataset, open_dataset
from navgpt_lite.data.landscape import synthetic_scene
from navgpt_lite.data.writer import make_row, write_dataset
from navgpt_lite.model.road_model import RoadModel, create_model
from navgpt_lite.recipe import Recipe
from navgpt_lite.recipe_file import load_recipe

SCENE_PX, ROAD_PX = 896, 7
LARGER = 10  # times the area


@dataclass(frozen=True)
class Workload:
    root: Path
    tiles: int  # to train on; `decode` answers twice as many
    overrides: tuple[str, ...] = ()
    data: str | None = None
    model: str | None = None
    scene: Path | None = None

    def prepare(self) -> None:
        pixels, roads = synthetic_scene(0, SCENE_PX)
        mask = Image.new("L", (SCENE_PX, SCENE_PX))
        for road in roads:
            ImageDraw.Draw(mask).line(road.ravel().tolist(), 255, ROAD_PX)
        Image.fromarray(pixels).save(self.root / "scene.tif")
        mask.save(self.root / "mask.tif")
        if not self.data:
            images, masks = self.root / "scene.tif", self.root / "mask.tif"
            build_dataset(images, self.root / "data", masks=masks, split="train", crops=6)
        self.sample(self.tiles)
        if torch.cuda.is_available():
            write_blip2(self.root / "blip2", {}, {})
            write_vicuna(self.root / "vicuna", VICUNA_7B)

    def sample(self, count: int) -> TileDataset:
        """Return a dataset of `count` training tiles, the same ones each time."""
        folder = self.root / f"sample-{count}"
        if not folder.exists():
            whole = open_dataset(self.data or self.root / "data")
            tiles, rng = whole.split("train"), np.random.default_rng(0)
            rows = [
                ("train", make_row(str(n), tiles.image(i), tiles.captions[i], tiles.roads[i], ""))
                for n, i in enumerate(rng.choice(len(tiles), count, replace=count > len(tiles)))
            ]
            write_dataset(folder, whole.tile, rows)
        return open_dataset(folder)

    def recipe(self, head: str, *overrides: str) -> Recipe:
        """Return the device's recipe for `head`, with an empty folder as its output."""
        name, bases = "cpu", []
        if torch.cuda.is_available():
            name = "pointer"
            bases = [f"model.encoder={self.root / 'blip2'}", f"model.lm={self.root / 'vicuna'}"]
        places = [f"data.path={self.root / f'sample-{self.tiles}'}", f"output={self.new_folder()}"]
        fixed = [f"model.head={head}", "train.epochs=3", "train.max_minutes=null"]
        return load_recipe(name, [*bases, *places, *fixed, *self.overrides, *overrides])

    def digits_model(self) -> RoadModel:
        """Return the same untrained model each time. Its LoRA is not zero, so that it counts."""
        torch.manual_seed(0)
        model = create_model(self.recipe("digits").model, self.sample(self.tiles).tile)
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
