"""The dataset that `data.path: synthetic` means: painted scenes, cut as `build` cuts real ones."""

from pathlib import Path

from PIL import Image

from navgpt_lite.dataset.landscape import HIGHWAYS, synthetic_scene
from navgpt_lite.dataset.sampling import Sampling
from navgpt_lite.dataset.scenes import LabelledImage, cut_scenes
from navgpt_lite.dataset.storage import Rows, check_replaceable, write_dataset
from navgpt_lite.files import replacing, scratch_beside
from navgpt_lite.processes import run_jobs
from navgpt_lite.roads.types import LabelSpec, TileSpec
from navgpt_lite.terminal import track

TILE = TileSpec(size_px=224, resolution_m=1.0)
LABELS = LabelSpec({"highway": HIGHWAYS}, overpasses=True, complete=True)
SCENE_PX = 4 * TILE.size_px
SEEDS = {"train": range(100, 150), "validation": range(200, 204), "test": range(300, 308)}
CROPS = 2.5  # for each tile of area, which makes 2,000 training tiles
UNSEEN_SEED, UNSEEN_PX = 38, 700  # one connected network, with every class and kind of crossing


def synthetic_dataset(folder: Path) -> None:
    """Write the dataset, in which each split has scenes of its own.

    One more scene, which is in no split, is left as `scene.png`.
    """
    check_replaceable(folder)
    with replacing(folder) as draft, scratch_beside(draft) as scenes:
        write_dataset(draft, TILE, _rows(scenes), LABELS)
        Image.fromarray(synthetic_scene(UNSEEN_SEED, UNSEEN_PX)[0]).save(draft / "scene.png")


def _rows(scenes: Path) -> Rows:
    for split, seeds in SEEDS.items():
        jobs = [(scenes / f"scene{seed}.tif", seed) for seed in seeds]
        sources = list(track(run_jobs(_save_scene, jobs), f"Painting {split} scenes", len(jobs)))
        yield from cut_scenes(sources, TILE, Sampling(split, CROPS)).rows


def _save_scene(path: Path, seed: int) -> LabelledImage:
    pixels, roads = synthetic_scene(seed, SCENE_PX)
    Image.fromarray(pixels).save(path)
    return LabelledImage(path, roads)
