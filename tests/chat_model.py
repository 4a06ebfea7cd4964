"""A tiny digits model that has learned two tiles by heart, for tests that need true answers."""

from functools import cache

import numpy as np
import torch
from PIL import Image

from navgpt_lite.adapters.adapter import save_adapter
from navgpt_lite.model.road_model import create_model
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.tile import TileSpec

SIZE_PX = 56
TOWN = np.random.default_rng(0).integers(100, 250, (SIZE_PX, SIZE_PX, 3), np.uint8)
FOREST = np.random.default_rng(1).integers(20, (50, 120, 50), TOWN.shape, np.uint8)
CAPTION = (
    "Found 2 roads. Image coordinates are as follows: [[(9, 0), (9, 40)], [(0, 30), (50, 30)]]"
)


@cache
def learned_folder(root, encoder, lm):
    """Return a folder that holds `model`, `town.png` and `forest.png`."""
    torch.manual_seed(0)
    recipe = ModelRecipe(encoder=encoder, lm=lm, four_bit=False, lora_rank=16)
    model, rng = create_model(recipe, TileSpec(SIZE_PX, 1.0)), np.random.default_rng(0)
    features = model.encoder([TOWN, FOREST], model.feature_names)
    examples = [model.example(parse_caption(c), rng) for c in (CAPTION, "No roads found")]
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    for _ in range(150):
        optimizer.zero_grad()
        model(features, examples).backward()
        optimizer.step()
    folder = root / "learned"
    save_adapter(model, folder / "model")
    Image.fromarray(TOWN).save(folder / "town.png")
    Image.fromarray(FOREST).save(folder / "forest.png")
    return folder
