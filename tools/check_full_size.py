"""Train, save, predict with and merge the paper's stack at its true size, with random weights.

ViT-g, the Q-Former and a 7B Llama are written in the real repos' layouts, so nothing is
downloaded. It needs 36 GB of disk. A card is used if there is one, with only 8 GiB left free.

    python tools/check_full_size.py [--scratch DIR]
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmarks.peak import Peak, on_card
from benchmarks.race import Figures, apart
from PIL import Image
from random_checkpoints import write_full_size

from navgpt_lite.adapters.adapter import load_model, read_manifest
from navgpt_lite.adapters.merging import write_merged
from navgpt_lite.dataset.storage import make_row, open_dataset, write_dataset
from navgpt_lite.files import CACHE_VARIABLE
from navgpt_lite.mapping.region import map_roads
from navgpt_lite.model.device import CONTEXT_BYTES, free_bytes, pick_device
from navgpt_lite.model.hub import open_repo
from navgpt_lite.model.road_model import RoadModel
from navgpt_lite.recipe import load_recipe
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.types import Road, Sample, TileSpec
from navgpt_lite.training.plan import GIB
from navgpt_lite.training.run import dry_run, train_model

RECIPES = ("coords", "pointer")
TILE = TileSpec(size_px=224, resolution_m=1.0)
STEPS = 2
DISK_BYTES = 36e9
MAX_HOST_GIB, MAX_CARD_GIB, MAX_PROJECTION_MB = 20, 8, 13
ESTIMATE_TOLERANCE, LOSS_TOLERANCE = 0.2, 0.02  # relative
MERGED_GIB = 17  # what a card needs to hold the merged model
CARD_TILES, MAX_ROADS, CARD_SCENE_PX, CARD_ANSWER_TOKENS = 24, 24, 560, 320
COLUMNS = {
    "card_gib": "Card GiB",
    "own_gib": "Own GiB",
    "resident_gib": "Resident GiB",
    "seconds": "Seconds",
}
RESULTS = {
    "adapter_mb": "adapter of {:.1f} MB",
    "estimate_gib": "estimated at {:.1f} GiB",
    "tokens_a_second": "{:.0f} tokens a second",
    "roads": "{} roads",
    "loss": "loss {:.3f}",
    "merged_gb": "merged folder of {:.1f} GB",
}


def write_tiles(root: Path) -> None:
    """A card gets crowded tiles, and a CPU the least that tries every part."""
    rng, rows = np.random.default_rng(0), []
    for number in range(CARD_TILES if on_card() else 2):
        roads = [np.array([[0.0, 9 * n], [60, 9 * n]]) for n in range(number % MAX_ROADS + 1)]
        pixels = rng.integers(256, size=(TILE.size_px, TILE.size_px, 3), dtype=np.uint8)
        rows.append(("train", make_row(str(number), pixels, Sample(list(map(Road, roads))), "")))
    write_dataset(root / "tiles", TILE, rows)


def train(root: Path, name: str) -> Figures:
    bases = [f"model.encoder={root / 'blip2'}", f"model.lm={root / 'vicuna'}"]
    places = [f"data.path={root / 'tiles'}", f"output={root / name}"]
    batch = [] if on_card() else ["train.batch_size=1"]
    recipe = load_recipe(name, [*bases, *places, *batch, f"train.max_steps={STEPS}"])
    estimate = dry_run(recipe).memory.peak_bytes
    result = train_model(recipe)
    last = json.loads((result.output / "metrics.jsonl").read_text().splitlines()[-1])
    adapter = result.output.glob("*.safetensors")
    return {
        "adapter_mb": sum(path.stat().st_size for path in adapter) / 1e6,
        "estimate_gib": estimate / GIB,
        "tokens_a_second": last["tokens_per_second"],
    }


def predict(root: Path, name: str) -> Figures:
    """Map noise. Random weights seldom stop, so the answers' length is set here."""
    side, tokens = (CARD_SCENE_PX, CARD_ANSWER_TOKENS) if on_card() else (TILE.size_px, 8)
    pixels = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(root / "noise.png")
    model = load_model(root / name)
    model.recipe = model.recipe.model_copy(update={"max_tokens": tokens})
    return {"roads": len(map_roads(model, root / "noise.png").roads)}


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
    tiles = open_dataset(root / "tiles").split("train")
    features = model.encoder([tiles.image(0)], model.feature_names)
    example = model.example(tiles.samples[0], np.random.default_rng(0))
    loss = model(features, [example]).item() / example.tokens
    model.recipe = model.recipe.model_copy(update={"max_tokens": example.tokens + 4})
    return {"loss": loss, "caption": write_caption(model.decode(features)[0])}


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _measured(stage: Callable[..., Figures], *arguments: Any) -> Figures:
    peak, start = Peak(), time.perf_counter()
    figures = stage(*arguments) | {"seconds": time.perf_counter() - start}
    memory = {"own_gib": peak.own_gib, "resident_gib": peak.resident_gib}
    return figures | memory | ({"card_gib": peak.card_gib} if on_card() else {})


def run_stage(title: str, stage: Callable[..., Figures], *arguments: Any) -> Figures:
    """Run one stage and print its row. A new process gives it a peak of its own."""
    figures = apart(_measured, stage, *arguments)
    sizes = [f"{figures[key]:.1f}" if key in figures else "" for key in COLUMNS]
    results = [text.format(figures[key]) for key, text in RESULTS.items() if key in figures]
    print(f"| {title} | {' | '.join(sizes)} | {'; '.join(results)} |", flush=True)
    return figures


@contextmanager
def small_card() -> Iterator[None]:
    """Hold all but `MAX_CARD_GIB` of the card, as another program might."""
    ballast = None
    if _card_gib() > MAX_CARD_GIB + 1:  # else this process's own context would be too much
        spare = free_bytes(pick_device()) - MAX_CARD_GIB * GIB
        ballast = torch.empty(max(0, spare), dtype=torch.uint8, device=pick_device())
    yield
    del ballast
    torch.cuda.empty_cache()


def _card_gib() -> float:
    return torch.cuda.get_device_properties().total_memory / GIB if on_card() else 0


def judge(name: str, stages: dict[str, Figures]) -> dict[str, bool]:
    trained, peak = stages["train"], max(stage["resident_gib"] for stage in stages.values())
    checks = {f"every stage stays within {MAX_HOST_GIB} GiB": peak <= MAX_HOST_GIB}
    if "merged" in stages:
        drift = abs(stages["merged"]["loss"] / stages["merge"]["loss"] - 1)
        checks[f"merging moves the loss by {drift:.2%}"] = drift <= LOSS_TOLERANCE
    if name == "coords":
        is_small = trained["adapter_mb"] <= MAX_PROJECTION_MB
        checks[f"the adapter is at most {MAX_PROJECTION_MB} MB"] = is_small
    if "card_gib" in trained:
        for stage in ("train", "predict"):
            needed = stages[stage]["card_gib"] + CONTEXT_BYTES / GIB
            checks[f"{stage} fits in {MAX_CARD_GIB} GiB"] = needed <= MAX_CARD_GIB
        error = abs(trained["estimate_gib"] / trained["card_gib"] - 1)
        checks[f"the dry run's estimate is off by {error:.0%}"] = error <= ESTIMATE_TOLERANCE
    return {f"{name}: {claim}": holds for claim, holds in checks.items()}


def check(root: Path) -> dict[str, bool]:
    """Print a table of the stages, and return what they show."""
    apart(write_full_size, root)
    write_tiles(root)
    print(f"| Stage | {' | '.join(COLUMNS.values())} | Result |\n|---|--:|--:|--:|--:|---|")
    checks: dict[str, bool] = {}
    for name in RECIPES:
        with small_card():
            stages = {
                "train": run_stage(f"{name}: train in 4 bits", train, root, name),
                "predict": run_stage(f"{name}: predict", predict, root, name),
            }
        stages["merge"] = run_stage(f"{name}: merge", merge, root, name)
        if 0 < _card_gib() < MERGED_GIB:
            print(f"| {name}: decode when merged | | | | | not run: the card is too small |")
        else:
            stages["merged"] = run_stage(f"{name}: decode when merged", run_merged, root)
        shutil.rmtree(root / "merged")
        checks |= judge(name, stages)
    print()
    return checks


def report(checks: dict[str, bool]) -> int:
    print("| Check | Result |\n|---|---|")
    for claim, holds in checks.items():
        print(f"| {claim} | {'ok' if holds else '**FAILED**'} |")
    return 0 if all(checks.values()) else 1


def parse_with_scratch(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--scratch", type=Path, default=Path(), metavar="DIR", help="default: here")
    args = parser.parse_args()
    if not args.scratch.is_dir() or shutil.disk_usage(args.scratch).free < DISK_BYTES:
        parser.error(f"--scratch must be a folder with {DISK_BYTES / 1e9:.0f} GB free")
    return args


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="full-size-", dir=parent) as folder:
        os.environ[CACHE_VARIABLE] = str(Path(folder, "features").resolve())
        yield Path(folder).resolve()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    with scratch_folder(parse_with_scratch(parser).scratch) as root:
        return report(check(root))


if __name__ == "__main__":
    raise SystemExit(main())
