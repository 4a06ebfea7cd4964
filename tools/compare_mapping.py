"""Our models beside LinkNet on whole scenes: their scores, and their speed from file to file.

    python tools/compare_mapping.py IMAGES MASKS --linknet linknet.safetensors --models runs/cpu

The scenes have 1 m pixels and no georeferencing. LinkNet gets the threshold that scores best on
these very scenes. Times are processor time, with the models loaded and warmed on the first scene.
They take turns on each scene, so that a busy machine slows them alike.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import torch
from linknet import LinkNet, centerlines
from PIL import Image

import navgpt_lite
from navgpt_lite.evaluation.comparison import compare_files
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.metrics import Scores
from navgpt_lite.model import device as hardware
from navgpt_lite.processes import tune_process
from navgpt_lite.roads.types import Road, TileSpec
from navgpt_lite.vectors.export import SceneRoads
from navgpt_lite.vectors.formats import write_roads

THRESHOLDS = (0.03, 0.1, 0.2, 0.3, 0.5)
CALIBRATION_SCENES = 2
Result = tuple[Scores, float]
Mapper = Callable[[Path, Path], object]  # from an image file to a road file


def measure(mappers: Mapping[str, Mapper], images: list[Path], masks: Path) -> dict[str, Result]:
    """Return each mapper's scores, and its seconds for all the images."""
    seconds = dict.fromkeys(mappers, 0.0)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(tempfile.mkdtemp(dir=scratch)) for name in mappers}
        for image, (name, mapper) in product(images, mappers.items()):
            started = time.process_time()
            mapper(image, folders[name] / f"{image.stem}.geojson")
            seconds[name] += time.process_time() - started
        return {n: (compare_files(masks, folders[n])[0].scores(), seconds[n]) for n in mappers}


def write_centerlines(probs: Callable, threshold: float, image: Path, out: Path) -> None:
    roads = list(map(Road, centerlines(probs(image), threshold)))
    write_roads(out, [SceneRoads(open_scene(image, TileSpec()), roads)])


def linknet_mappers(args: argparse.Namespace, images: list[Path]) -> dict[str, Mapper]:
    models = {"LinkNet": LinkNet(args.linknet)}
    if args.no_bfloat16:
        models["LinkNet in int8"] = LinkNet(args.linknet)
        models["LinkNet in int8"].quantize(images[:CALIBRATION_SCENES])
    if not (best := args.threshold):
        probs = {image: models["LinkNet"].probs(image) for image in images}
        tried = {str(one): partial(write_centerlines, probs.get, one) for one in THRESHOLDS}
        scores = {name: one for name, (one, _) in measure(tried, images, args.masks).items()}
        best = float(max(scores, key=lambda name: scores[name].f1 + scores[name].apls))
    return {f"{n}, at {best}": partial(write_centerlines, m.probs, best) for n, m in models.items()}


def our_mapper(source: str) -> Mapper:
    model = navgpt_lite.load_model(source)
    return lambda image, out: navgpt_lite.map_roads(model, image).save(out)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--linknet", type=Path, help="weights from tools/linknet.py")
    parser.add_argument("--threshold", type=float, help="LinkNet's, if the best is known")
    parser.add_argument("--models", nargs="*", default=[])
    parser.add_argument("--no-bfloat16", action="store_true", help="as on a CPU that lacks it")
    args = parser.parse_args()
    tune_process()
    if args.no_bfloat16:
        hardware.pick_dtype = lambda device: torch.float32
    images = sorted(args.images.iterdir())
    mappers = linknet_mappers(args, images) if args.linknet else {}
    mappers |= {source: our_mapper(source) for source in args.models}
    for mapper in mappers.values():
        with tempfile.TemporaryDirectory() as scratch:
            mapper(images[0], Path(scratch, "warm.geojson"))

    area_km2 = sum(math.prod(Image.open(image).size) for image in images) / 1e6
    print("| Model | Precision | Recall | F1 | APLS | TOPO F1 | km² a CPU minute |")
    print("|---" + "|--:" * 6 + "|")
    for name, (scores, seconds) in measure(mappers, images, args.masks).items():
        cells = [name, *(f"{score:.3f}" for score in scores), f"{60 * area_km2 / seconds:.0f}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
