"""Train, save, merge and decode the paper's stack at its true size, with random weights.

ViT-g, the Q-Former and a 7B Llama are written in the real repos' layouts, so nothing is
downloaded. It runs on CUDA if there is a card, and needs 36 GB of disk while it runs.

    python tools/check_full_size.py [--scratch DIR]
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from random_checkpoints import VICUNA_7B, write_blip2, write_vicuna

from navgpt_lite.adapters.adapter import load_model
from navgpt_lite.adapters.manifest import read_manifest
from navgpt_lite.adapters.merging import write_merged
from navgpt_lite.dataset.tile_dataset import open_dataset
from navgpt_lite.dataset.writer import make_row, write_dataset
from navgpt_lite.files import CACHE_VARIABLE
from navgpt_lite.model.hub import open_repo
from navgpt_lite.model.road_model import RoadModel
from navgpt_lite.recipe_file import load_recipe
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.road import Road
from navgpt_lite.roads.sample import Sample
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.training.memory import GIB
from navgpt_lite.training.run import dry_run, train_model

RECIPES = ("coords", "pointer")
TILE = TileSpec(size_px=224, resolution_m=1.0)
STEPS = 2
DISK_BYTES = 36e9
MAX_HOST_GIB, MAX_CARD_GIB, MAX_PROJECTION_MB = 20, 8, 13
ESTIMATE_TOLERANCE, LOSS_TOLERANCE = 0.2, 0.02  # relative
# A card gets the recipes' own batches and crowded tiles; a CPU the least that tries every part.
ON_CARD = torch.cuda.is_available()
TILES, MOST_ROADS = (24, 24) if ON_CARD else (2, 1)
BATCH = [] if ON_CARD else ["train.batch_size=1"]

Figures = dict[str, Any]


def write_bases(root: Path) -> Figures:
    write_blip2(root / "blip2", {}, {})
    write_vicuna(root / "vicuna", VICUNA_7B)
    return {"checkpoints_gb": _bytes(root) / 1e9}


def write_tiles(root: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    for number in range(TILES):
        roads = [np.array([[0.0, 9 * n], [60, 9 * n]]) for n in range(number % MOST_ROADS + 1)]
        pixels = rng.integers(256, size=(TILE.size_px, TILE.size_px, 3), dtype=np.uint8)
        rows.append(("train", make_row(str(number), pixels, Sample(list(map(Road, roads))), "")))
    write_dataset(root / "data", TILE, rows)


def train(root: Path, name: str) -> Figures:
    bases = [f"model.encoder={root / 'blip2'}", f"model.lm={root / 'vicuna'}"]
    places = [f"data.path={root / 'data'}", f"output={root / name}"]
    recipe = load_recipe(name, [*bases, *places, *BATCH, f"train.max_steps={STEPS}"])
    estimate = dry_run(recipe).memory.peak_bytes
    result = train_model(recipe)
    last = json.loads((result.output / "metrics.jsonl").read_text().splitlines()[-1])
    adapter = result.output.glob("*.safetensors")
    return {
        "adapter_mb": sum(path.stat().st_size for path in adapter) / 1e6,
        "estimate_gib": estimate / GIB,
        "seconds_a_step": result.seconds / result.steps,
        "tokens_a_second": last["tokens_per_second"],
    }


def merge(root: Path, name: str) -> Figures:
    model = load_model(root / name)
    figures = _answer(model, root)
    model.encoder.release()
    write_merged(model, read_manifest(open_repo(str(root / name))), root / "merged")
    return figures | {"merged_gb": _bytes(root / "merged") / 1e9}


def run_merged(root: Path) -> Figures:
    return _answer(load_model(root / "merged"), root)


@torch.no_grad()
def _answer(model: RoadModel, root: Path) -> Figures:
    """Score and decode one tile. Random weights leave near ties, so the loss is what to compare."""
    tiles = open_dataset(root / "data").split("train")
    features = model.encoder([tiles.image(0)], model.feature_names)
    example = model.example(tiles.samples[0], np.random.default_rng(0))
    loss = model(features, [example]).item() / example.tokens
    model.recipe = model.recipe.model_copy(update={"max_tokens": example.tokens + 4})
    return {"loss": loss, "caption": write_caption(model.decode(features)[0])}


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _measured(stage: Callable[..., Figures], *arguments: Any) -> Figures:
    """`resident_gib` includes the mapped weight files, which the system can drop when it must."""
    process, own_bytes = psutil.Process(), 0

    def watch() -> None:
        nonlocal own_bytes
        while True:
            memory = process.memory_info()
            own_bytes = max(own_bytes, memory.rss - memory.shared)
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    figures = stage(*arguments)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    if ON_CARD:
        figures["card_gib"] = torch.cuda.max_memory_reserved() / GIB
    return figures | {
        "own_gib": own_bytes / GIB,
        "resident_gib": usage.ru_maxrss * 1024 / GIB,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
    }


def in_own_process(title: str, stage: Callable[..., Figures], *arguments: Any) -> Figures:
    """Run and print one stage. A new process gives it a peak of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(_measured, stage, *arguments).result()
    print(title)
    for key, value in figures.items():
        print(f"  {key:16} {value if isinstance(value, str) else round(value, 3)}", flush=True)
    return figures


def judge(name: str, trained: Figures, adapter: Figures, merged: Figures) -> dict[str, bool]:
    peak = max(stage["resident_gib"] for stage in (trained, adapter, merged))
    drift = abs(merged["loss"] / adapter["loss"] - 1)
    checks = {
        f"every stage stays within {MAX_HOST_GIB} GiB": peak <= MAX_HOST_GIB,
        f"merging moves the loss by {drift:.2%}": drift <= LOSS_TOLERANCE,
    }
    if name == "coords":
        is_small = trained["adapter_mb"] <= MAX_PROJECTION_MB
        checks[f"the adapter is at most {MAX_PROJECTION_MB} MB"] = is_small
    if ON_CARD:
        error = abs(trained["estimate_gib"] / trained["card_gib"] - 1)
        checks[f"training fits in {MAX_CARD_GIB} GiB"] = trained["card_gib"] <= MAX_CARD_GIB
        checks[f"the dry run's estimate is off by {error:.0%}"] = error <= ESTIMATE_TOLERANCE
    return {f"{name}: {claim}": holds for claim, holds in checks.items()}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scratch", type=Path, default=Path(), metavar="DIR", help="default: here")
    scratch = parser.parse_args().scratch
    if not scratch.is_dir() or shutil.disk_usage(scratch).free < DISK_BYTES:
        parser.error(f"--scratch must be a folder with {DISK_BYTES / 1e9:.0f} GB free")

    checks: dict[str, bool] = {}
    with tempfile.TemporaryDirectory(prefix="full-size-", dir=scratch) as folder:
        root = Path(folder).resolve()
        os.environ[CACHE_VARIABLE] = str(root / "features")
        in_own_process("Random base models", write_bases, root)
        write_tiles(root)
        for name in RECIPES:
            trained = in_own_process(f"{name}: train in 4 bits", train, root, name)
            adapter = in_own_process(f"{name}: load, decode and merge", merge, root, name)
            merged = in_own_process(f"{name}: decode with the merged model", run_merged, root)
            shutil.rmtree(root / "merged")
            checks |= judge(name, trained, adapter, merged)
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
