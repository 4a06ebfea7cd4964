"""Mapping a scene with the pointer, against the frozen encoder alone on the same windows."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.race import Figures, Race, Work, apart
from benchmarks.workload import Workload
from navgpt_lite.cache_folder import CACHE_VARIABLE
from navgpt_lite.data.imagery import open_scene
from navgpt_lite.inference.scene import map_roads, tile_windows
from navgpt_lite.model.adapter import load_model
from navgpt_lite.model.road_model import RoadModel
from navgpt_lite.training.cache import ENCODER_BATCH
from navgpt_lite.training.run import train_model

STAND_IN_EPOCHS = 50


def measure(workload: Workload, race: Race) -> Figures:
    model = workload.model or apart(_stand_in, workload)
    image = workload.scene or workload.root / "scene.tif"
    figures, found = race(
        {"encoder": partial(encoder, model, image), "mapping": partial(mapping, model, image)}
    )
    larger = {"ten_times": partial(mapping, model, workload.enlarged(image))}
    figures |= replace(race, rounds=1)(larger)[0]
    seconds = {name: rival["seconds"] for name, rival in figures.items()}
    return {
        "tiles": found["encoder"],
        "found": found["mapping"],
        "rivals": figures,
        "time_over_encoder": seconds["mapping"] / seconds["encoder"],
        "time_at_ten_times_the_area": seconds["ten_times"] / seconds["mapping"],
    }


def encoder(source: str, image: Path) -> Work:
    model = _loaded(source)
    with open_scene(image, model.tile) as scene:
        windows = tile_windows(scene.width, scene.height, model.tile.size_px)
        tiles = [scene.read(x0, y0, x1 - x0, y1 - y0)[0] for x0, y0, x1, y1 in windows]

    def work() -> int:
        for start in range(0, len(tiles), ENCODER_BATCH):
            model.encoder(tiles[start : start + ENCODER_BATCH], model.reads)
        return len(tiles)

    return work


def mapping(source: str, image: Path) -> Work:
    model = _loaded(source)
    return lambda: map_roads(model, image).summary()


def _loaded(source: str) -> RoadModel:
    model = load_model(source)
    model.encoder([np.zeros((model.tile.size_px,) * 2 + (3,), np.uint8)], model.reads)
    return model


def _stand_in(workload: Workload) -> str:
    """Train a pointer on the sample. An untrained one would draw nothing, or never stop."""
    os.environ[CACHE_VARIABLE] = str(workload.new_folder())
    return str(train_model(workload.recipe("pointer", f"train.epochs={STAND_IN_EPOCHS}")).output)
