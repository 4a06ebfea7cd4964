"""The pointer's rival: segment, then skeletonize. No language model takes part.

    python tools/mask_baseline.py recipes/cpu.yaml data.path=DIR train.epochs=100 \\
        --images SCENES --out FOLDER

It trains the pointer's own convolutions as a mask head, on the same cached features and through
the same loop. Its steps are quicker, so many epochs let it use all of `train.max_minutes`. The
threshold that scores best on the dataset's validation split is kept. Scenes are then mapped with
the same tiles and stitching as `predict` uses, into FOLDER/STEM.geojson for `navgpt-lite score`.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.batching import batches
from navgpt_lite.data.dataset import open_dataset
from navgpt_lite.data.pairing import find_files
from navgpt_lite.data.raster import RASTER_SUFFIXES
from navgpt_lite.inference.evaluation import evaluate_tiles
from navgpt_lite.inference.scene import map_roads
from navgpt_lite.model.cells import CellProjection, confidence, road_loss
from navgpt_lite.model.device import autocast, pick_device, pick_dtype
from navgpt_lite.model.encoder import ENCODER_BATCH, Encoder, open_encoder
from navgpt_lite.model.head import Features
from navgpt_lite.recipe import Recipe
from navgpt_lite.recipe_file import load_recipe
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.geometry import canonical
from navgpt_lite.roads.repair import connect
from navgpt_lite.roads.scores import pool, tally_roads
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.tile import Drawing, Pixels, Roads, TileSpec
from navgpt_lite.terminal import log
from navgpt_lite.training.batches import Budget
from navgpt_lite.training.cache import FeatureCache
from navgpt_lite.training.loop import Trainer
from navgpt_lite.training.schedule import Schedule

READS = ("patches",)
WHOLE_STEPS = Budget(tokens=4096, prefix_tokens=0)
THRESHOLDS = (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
GAP_PX = 10.0


@dataclass(frozen=True)
class Label:
    roads: Roads
    seed: int
    tokens: int = 1


class MaskModel(nn.Module):
    def __init__(self, encoder: Encoder, tile: TileSpec) -> None:
        super().__init__()
        self.encoder, self.tile, self.threshold = encoder, tile, 0.5
        self.device = pick_device()
        self.dtype = pick_dtype(self.device)
        self.cells = CellProjection(encoder.shape).to(self.device)

    def example(self, caption: str, roads: Roads, rng: np.random.Generator) -> Label:
        scale = self.cells.side / self.tile.size_px
        return Label([road * scale for road in roads], int(rng.integers(2**63)))

    def forward(self, features: Features, labels: Sequence[Label]) -> Tensor:
        with autocast(self.device, self.dtype):
            cells = self.cells(features["patches"].to(self.dtype), [label.seed for label in labels])
        return road_loss(cells, [label.roads for label in labels]) / self.cells.side**2

    @torch.no_grad()
    def decode(self, features: Features) -> list[Drawing]:
        size_px = self.tile.size_px
        with autocast(self.device, self.dtype):
            chances = self.cells(features["patches"].to(self.device, self.dtype)).road.sigmoid()
        masks = functional.interpolate(chances[:, None], size_px, mode="bilinear") > self.threshold
        drawings = []
        for mask, chance in zip(masks[:, 0].cpu().numpy(), chances.cpu().numpy(), strict=True):
            roads = canonical(connect(mask_to_roads(mask), GAP_PX), size_px)
            sure = confidence(roads, chance, size_px).tolist()
            drawings.append(Drawing(write_caption(roads), roads, sure))
        return drawings

    def draw(self, images: Iterable[Pixels]) -> list[Drawing]:
        encoded = (self.encoder(some, READS) for some in batches(images, ENCODER_BATCH))
        return [drawing for features in encoded for drawing in self.decode(features)]


def train_baseline(recipe: Recipe) -> MaskModel:
    dataset = open_dataset(recipe.data.path)
    encoder = open_encoder(recipe.model, dataset.tile.size_px)
    train, held_out = (
        FeatureCache(dataset.split(name), encoder, READS) for name in ("train", "validation")
    )
    schedule = Schedule(recipe.train, recipe.seed, len(train.tiles), len(held_out.tiles))
    train.fill(schedule.visited())
    held_out.fill(range(len(held_out.tiles)))
    torch.manual_seed(recipe.seed)
    model = MaskModel(encoder, dataset.tile)
    with tempfile.TemporaryDirectory() as scratch:
        Trainer(model, schedule, train, held_out, Path(scratch), WHOLE_STEPS).fit()

    features = held_out.read(range(len(held_out.tiles)))

    def merit(threshold: float) -> float:
        model.threshold = threshold
        drawn = [drawing.roads for drawing in model.decode(features)]
        scores = pool(map(tally_roads, held_out.tiles.roads, drawn)).scores()
        return scores.f1 + scores.apls

    model.threshold = max(THRESHOLDS, key=merit)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--images", nargs="+", required=True, help="scenes to map")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", help="also evaluate on this dataset's test split")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)

    images = find_files(args.images, RASTER_SUFFIXES)
    model = train_baseline(load_recipe(args.recipe, args.overrides))
    print(f"threshold {model.threshold}")
    for image in images:
        map_roads(model, image).save(args.out / f"{image.stem}.geojson")
    if args.data:
        print(evaluate_tiles(model, open_dataset(args.data).split("test")).scores)


if __name__ == "__main__":
    main()
