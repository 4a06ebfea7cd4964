"""Mapping a scene with the pointer, against the frozen encoder alone on the same windows."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.race import Figures, Race, Work, apart
from benchmarks.workload import Workload
from navgpt_lite.adapters.adapter import load_model
from navgpt_lite.files import CACHE_VARIABLE
from navgpt_lite.geo.scene import open_scene
from navgpt_lite.mapping.mapper import map_roads, tile_windows
from navgpt_lite.model.encoders.encoder import ENCODER_BATCH
from navgpt_lite.model.road_model import RoadModel
from navgpt_lite.training.run import train_model

STAND_IN_EPOCHS = 50


def measure(workload: Workload, race: Race) -> Figures:
    model = workload.model or apart(_stand_in, workload)
    image = workload.root / "mapped.tif"
    figures, found = race(
        {"encoder": partial(encoder, model, image), "mapping": partial(mapping, model, image)}
    )
    larger = {"ten_times": partial(mapping, model, workload.enlarged(image))}
    once, found_once = replace(race, rounds=1)(larger)
    (tiles, roads), (more_tiles, _) = found["mapping"], found_once["ten_times"]
    encoder_s, mapping_s, larger_s = (rival["seconds"] for rival in (figures | once).values())
    return {
        "tiles": {"mapping": tiles, "ten_times": more_tiles},
        "found": roads,
        "rivals": figures | once,
        "time_over_encoder": mapping_s / encoder_s,
        "time_a_tile_at_ten_times_the_area": (larger_s / more_tiles) / (mapping_s / tiles),
    }


def encoder(source: str, image: Path) -> Work:
    model = _loaded(source)
    with open_scene(image, model.tile) as scene:
        windows = tile_windows(scene.width, scene.height, model.tile.size_px)
        tiles = [scene.read(x0, y0, x1 - x0, y1 - y0)[0] for x0, y0, x1, y1 in windows]

    def work() -> None:
        for start in range(0, len(tiles), ENCODER_BATCH):
            model.encoder(tiles[start : start + ENCODER_BATCH], model.feature_names)

    return work


def mapping(source: str, image: Path) -> Work:
    model = _loaded(source)
    with open_scene(image, model.tile) as scene:
        tiles = len(tile_windows(scene.width, scene.height, model.tile.size_px))
    return lambda: (tiles, map_roads(model, image).summary())


def _loaded(source: str) -> RoadModel:
    model = load_model(source)
    model.encoder([np.zeros((model.tile.size_px,) * 2 + (3,), np.uint8)], model.feature_names)
    return model


def _stand_in(workload: Workload) -> str:
    """Train a pointer on the sample. An untrained one would draw nothing, or never stop."""
    os.environ[CACHE_VARIABLE] = str(workload.new_folder())
    keys = f"data.path={workload.sample(workload.tiles).name}", f"train.epochs={STAND_IN_EPOCHS}"
    return str(train_model(workload.recipe("pointer", *keys)).output)
