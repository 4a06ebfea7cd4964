"""Cut true roads into predict's tiles, stitch them again, and score APLS against the originals.

python tools/check_stitching.py MASK_FOLDER
python tools/check_stitching.py spacenet_roads.csv --resolution 0.3
"""

import argparse
from collections.abc import Iterator
from math import ceil
from pathlib import Path

import numpy as np
from PIL import Image

from navgpt_lite.data.pairing import find_files
from navgpt_lite.data.raster import RASTER_SUFFIXES
from navgpt_lite.data.vectors import read_pixel_csv
from navgpt_lite.inference.scene import tile_windows
from navgpt_lite.roads.apls import apls
from navgpt_lite.roads.geometry import canonical, clip
from navgpt_lite.roads.graph import Network
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.stitching import stitch
from navgpt_lite.roads.tile import Roads, TileSpec
from navgpt_lite.roads.voting import View

TILE_PX = TileSpec().size_px  # of 1 m


def networks(path: Path) -> Iterator[Roads]:
    for file in find_files(path, RASTER_SUFFIXES):
        if file.suffix.lower() == ".csv":
            yield from read_pixel_csv(file).values()
        else:
            yield mask_to_roads(np.array(Image.open(file).convert("L")) > 127)


def round_trip(truth: Roads, as_captions: bool) -> float:
    width, height = map(ceil, np.concatenate(truth).max(axis=0))
    views = []
    for window in tile_windows(width, height, TILE_PX):
        roads, origin = clip(truth, window), window[:2]
        if as_captions:
            roads = [road + origin for road in canonical([r - origin for r in roads], TILE_PX)]
        views.append(View(window, roads, [1.0] * len(roads)))
    return apls(Network.of(truth), Network.of(stitch(views)[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("truth", type=Path, help="a folder of 0/255 masks, or SpaceNet's CSV")
    parser.add_argument("--resolution", type=float, default=1.0, help="metres a pixel")
    args = parser.parse_args()
    truths = [[road * args.resolution for road in roads] for roads in networks(args.truth) if roads]
    for name, as_captions in (("exact tiles", False), ("tiles as captions hold them", True)):
        scores = [round_trip(truth, as_captions) for truth in truths]
        print(f"{name}: APLS {np.mean(scores):.4f}, lowest {min(scores):.4f}, {len(scores)} scenes")


if __name__ == "__main__":
    main()
