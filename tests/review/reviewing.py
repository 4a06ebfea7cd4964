"""A painted town, and a server that reviews it in another process."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
from painted import Tracer, lines, paint

import navgpt_lite
from navgpt_lite.mapping.region import MapOptions
from navgpt_lite.review.review import Review
from navgpt_lite.roads.types import LabelSpec, Prediction, Road

SIDE = 380
MAIN, NORTH, SOUTH, LANE, MISSED = lines(
    [(0, 190), (SIDE, 190)],
    [(100, 0), (100, 190)],
    [(200, 190), (200, SIDE)],
    [(40, 280), (120, 280)],
    [(300, 110), (300, 190)],
)
PIXELS = paint([MAIN, NORTH, SOUTH, LANE, MISSED], SIDE, SIDE)
SERVER = """
import navgpt_lite.review.review as review
import os, sys, reviewing, navgpt_lite.cli
def write_roads(*args, write=review.write_roads, **options):
    assert not os.path.exists("broken"), "the driver broke"
    write(*args, **options)
review.write_roads = write_roads
navgpt_lite.load_model = lambda name: getattr(reviewing, name)()
sys.exit(navgpt_lite.cli.main(sys.argv[1:]))
"""


class Forgetful(Tracer):
    """Surer of a road the further north it lies. It draws the eastmost only from a start."""

    def __init__(self):
        super().__init__(max_strides=9)

    def _draw(self, image, prompt):
        roads = super()._draw(image, prompt).roads
        return Prediction(
            [
                Road(road.line, 1 - road.line[:, 1].mean() / 1000)
                for road in roads
                if prompt.start or np.ptp(road.line[:, 0]) > 9 or road.line[:, 0].max() < 250
            ]
        )


class Narrow(Forgetful):
    """It learned only one class."""

    def __init__(self):
        super().__init__()
        self.labels = LabelSpec({"highway": ("track",)})


class Pupil(Forgetful):
    """It adapts into a model that draws every road, once there is a file named `go`."""

    def __init__(self):
        super().__init__()
        navgpt_lite.load_model = lambda folder: Tracer(max_strides=9)
        sys.modules["navgpt_lite.mapping.adaptation"] = self  # which saves importing torch

    def adapt(self, model, labels, output, on_step):
        while not Path("go").exists():
            on_step(0.5)
            time.sleep(0.05)
        (one,), folder = labels, output.with_name("learned")
        assert (len(one.lines), len(one.rejected)) == (3, 1)  # the known road is split in two
        folder.mkdir()
        return folder, 0.9


class Prolific(Tracer):
    """Proposes 5,100 streets, whatever it sees."""

    def __init__(self):
        super().__init__(max_strides=99)

    def _draw(self, image, prompt):
        at, rng = np.linspace(5, len(image) - 5, 51), np.random.default_rng(0)
        across = [np.linspace((a, y), (b, y), 5) for y in at for a, b in pairwise(at)]
        both = [*across, *(line[:, ::-1] for line in across)]
        return Prediction([Road(line, rng.random()) for line in both])


@contextmanager
def reviewing(*images, out="new.geojson", merged=None, known=None, model=Forgetful):
    with Review(
        list(images or ["town.png"]), Path(out), merged and Path(merged), MapOptions.of(known=known)
    ) as review:
        review.propose(model())
        yield review, review.districts[0]


@contextmanager
def serving(*argv):
    """Yield the process and its address."""
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    # NiceGUI takes a process with this variable for one of its own tests.
    environment = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"} | paths
    command = [sys.executable, "-c", SERVER, "review", *argv]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, re.search(r"http://127\.0\.0\.1:\d+/\S*", server.stdout.readline())[0]
        finally:
            server.kill()
