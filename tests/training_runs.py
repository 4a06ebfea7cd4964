"""Tiny datasets and `train` commands, for the tests of training."""

import json
import multiprocessing
import os

import numpy as np
from painted import sample_of
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from navgpt_lite.cli import main
from navgpt_lite.dataset.storage import make_row, write_dataset
from navgpt_lite.roads.types import TileSpec

SIZE_PX = 56
ROADS = [
    [[(12, 0), (40, 55)]],
    [],
    [[(0, 14), (55, 9)], [(0, 44), (55, 38)]],
    [[(45, 0), (8, 55)]],
]


def paint(roads, ground):
    image = Image.new("RGB", (SIZE_PX, SIZE_PX), ground)
    for road in roads:
        ImageDraw.Draw(image).line(road, "white", 5)
    return np.array(image)


def write_tiles(folder, ground="green", splits=("train", "validation")):
    rows = []
    for split in splits:
        for number, lines in enumerate(ROADS):
            roads = [np.array(line, float) for line in lines]
            row = make_row(f"{split}{number}", paint(lines, ground), sample_of(roads), "")
            rows.append((split, row))
    write_dataset(folder, TileSpec(SIZE_PX), rows)
    return folder


def command(tiny, data, output, *overrides):
    """Return a short run of the pointer head, which draws random numbers wherever it can."""
    models = [
        f"model.encoder={tiny.dinov2}",
        "model.encoder_layers=null",
        "model.encoder_lora_rank=0",
        f"model.lm={tiny.vicuna}",
    ]
    sizes = ["model.lora_rank=2", "train.batch_size=3", "train.max_steps=6", "train.save_every=2"]
    places = [f"data.path={data}", f"output={output}"]
    return ["train", "cpu", *models, *sizes, "train.max_minutes=null", *places, *overrides]


def saved_weights(output):
    return {k: v for path in output.glob("*.safetensors") for k, v in load_file(path).items()}


def metrics(output, name):
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row[name]) for row in rows if name in row]


def processes():
    """Return a context whose processes start with the slow imports already made."""
    context = multiprocessing.get_context("forkserver")
    ours = [
        "navgpt_lite.training.run",
        "navgpt_lite.model.pointer.head",
        "navgpt_lite.model.encoders.vit",
    ]
    networks = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "dinov2")]
    context.set_forkserver_preload([*ours, *networks, "peft", "bitsandbytes"])
    return context


def run_in_child(argv, environment):
    """Run a command in float32 on one thread, so that every process rounds alike."""
    import torch

    from navgpt_lite.model import device

    # Else accelerate raises the thread count again, and OpenMP hangs in a forked process.
    os.environ.update(environment, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    device.pick_device = lambda: torch.device("cpu")
    device.pick_dtype = lambda _: torch.float32
    if status := main(argv):
        raise SystemExit(status)
