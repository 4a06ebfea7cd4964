"""A drawer that needs no training, and images that it can read."""

from types import SimpleNamespace

import numpy as np
from PIL import Image, ImageDraw

from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.geometry import canonical
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.road import Road
from navgpt_lite.roads.sample import Sample
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.tile import TileSpec

GRASS, TARMAC = (40, 110, 50), (220, 200, 200)


def lines(*roads):
    return [np.array(road, float) for road in roads]


def sample_of(lines):
    return Sample([Road(np.array(line, float)) for line in lines])


def caption_of(lines):
    return write_caption(sample_of(lines))


def street_grid(size, step):
    at = [0, *range(step // 2, size, step), size]
    across = [[(x, y) for x in at] for y in at[1:-1]]
    return lines(*across, *[[(y, x) for x, y in road] for road in across])


def paint(roads, width, height):
    picture = Image.new("RGB", (width, height), GRASS)
    for road in roads:
        ImageDraw.Draw(picture).line(road.ravel().tolist(), TARMAC, 5)
    return np.array(picture)


class Tracer:
    """Traces the painted roads, and stops short after `most_roads` as a token budget would."""

    def __init__(self, most_roads=1000, task="coords"):
        self.tile = TileSpec(128, resolution_m=1.0)
        self.recipe = SimpleNamespace(task=task)
        self.most_roads, self.batches = most_roads, []

    def draw(self, images):
        drawings = [self._draw(image) for image in images]
        self.batches.append(len(drawings))
        return drawings

    def _draw(self, image):
        assert image.shape == (128, 128, 3)
        roads = canonical(mask_to_roads(image[..., 0] > 160), 128)
        if self.recipe.task == "presence":
            return Prediction([], unlocated=bool(roads))
        kept = roads[: self.most_roads]
        return Prediction([Road(line, 0.8) for line in kept], complete=len(kept) == len(roads))
