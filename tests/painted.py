"""A drawer that needs no training, and images that it can read."""

import os
import signal
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image, ImageDraw

from navgpt_lite.metrics import tally_roads
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.geometry import canonical, to_pieces
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.types import (
    LabelSpec,
    Prediction,
    Prompt,
    Road,
    Sample,
    TileSpec,
    WindowGrid,
)

GRASS, TARMAC, GRAVEL = (40, 110, 50), (220, 200, 200), (220, 190, 120)


def score_roads(truth, proposal):
    return tally_roads(truth, proposal).scores()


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


def paint(roads, width, height, tracks=()):
    picture = Image.new("RGB", (width, height), GRASS)
    for some, colour in (tracks, GRAVEL), (roads, TARMAC):
        for road in some:
            ImageDraw.Draw(picture).line(road.ravel().tolist(), colour, 5)
    return np.array(picture)


class Tracer:
    """Traces the painted roads of tiles or, with `max_strides`, of whole windows.

    It stops short after `most_roads`, as a token budget would, and draws known roads too.
    """

    def __init__(self, most_roads=10_000, task="coords", max_strides=1):
        self.tile = TileSpec(128, resolution_m=1.0)
        self.windows = WindowGrid(96, 32, max_strides)
        self.labels = LabelSpec()
        self.recipe, self.fingerprint = SimpleNamespace(task=task, head="pointer"), "tracer"
        self.manifest, self.source = {"training": {"calibration": (1, 0, 0)}}, None
        self.most_roads, self.batches = most_roads, []

    def draw(self, images, prompts=None):
        drawings = list(map(self._draw, images, prompts or repeat(Prompt())))
        self.batches.append(len(drawings))
        return drawings

    def _draw(self, image, prompt):
        most_px = self.windows.max_strides * self.windows.stride_px + self.windows.overlap_px
        assert self.tile.size_px <= min(image.shape[:2]) <= max(image.shape[:2]) <= most_px
        is_road = image[..., 0] > 160
        roads = mask_to_roads(is_road)
        if self.recipe.task == "presence":
            return Prediction([], unlocated=bool(roads))
        if self.windows.max_strides == 1:
            roads = canonical(roads, self.tile.size_px)
        kept = [Road(line, 0.8, self._attributes(image, line)) for line in roads[: self.most_roads]]
        seen = [Road(line, _along(line, is_road).mean()) for line in prompt.known]
        return Prediction(kept, complete=len(kept) == len(roads), seen=seen)

    def _attributes(self, image, line):
        is_track = np.median(_along(line, image[..., 2])) < TARMAC[2]
        return {name: values[int(is_track)] for name, values in self.labels.attributes.items()}


def _along(line, array):
    x, y = to_pieces([line], 2)[0].mean(axis=1).astype(int).T
    return array[y.clip(0, len(array) - 1), x.clip(0, array.shape[1] - 1)]


class Diarist(Tracer):
    """A tracer for other processes. Its model is a folder, in which it notes what it does.

    If the folder holds a file `kill`, the process that starts that many chunks in is killed.
    """

    def __init__(self, folder):
        super().__init__(max_strides=2)
        self.folder = Path(folder)
        self.fingerprint = (self.folder / "weights").read_text()
        self._note("loads")

    def draw(self, images, prompts=None):
        kill = self.folder / "kill"
        with suppress(FileNotFoundError):
            if len((self.folder / "draws").read_text().split()) >= int(kill.read_text()):
                kill.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        self._note("draws")
        return super().draw(images, prompts)

    def _note(self, name):
        with (self.folder / name).open("a") as diary:
            print(os.getpid(), file=diary)
