"""The pen beside a skeleton of the same cells: the model's own, and cells made from the true roads.

    python tools/pen_vs_skeleton.py MODEL IMAGES MASKS

The scenes have 1 m pixels and no georeferencing. With true cells only the road logits are replaced,
so what the pen loses there is the decoder's fault. Seconds are processor time without the encoder.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import cast
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import zoom

from navgpt_lite import load_model
from navgpt_lite.metrics import pool, tally_roads
from navgpt_lite.model.encoders.encoder import encode_joined
from navgpt_lite.model.pointer.features import ink_of
from navgpt_lite.model.pointer.head import PointerHead
from navgpt_lite.model.pointer.losses import road_target
from navgpt_lite.processes import tune_process
from navgpt_lite.roads.geometry import clip
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.types import Prompt, lines_of

THRESHOLDS = {"The model's": 0.35, "True": 0.5}  # of the cells that are thinned to a skeleton


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path)
    args = parser.parse_args()
    tune_process()
    model, tallies, seconds = load_model(args.model), defaultdict(list), defaultdict(list)
    head, masks = cast(PointerHead, model.head), {path.stem: path for path in args.masks.iterdir()}
    for path in sorted(args.images.iterdir()):
        image = np.asarray(Image.open(path).convert("RGB"))
        truth = mask_to_roads(np.asarray(Image.open(masks[path.stem]).convert("L")) > 127)
        (height, width), names = image.shape[:2], model.feature_names
        features = encode_joined(model.encoder, image, None, names, head.size_px, model.stride)
        own = head.cells(features["patches"].float())
        taught = road_target(ink_of([[line / head.cell_px for line in truth]], own.road))
        for name, cells in zip(
            THRESHOLDS, (own, replace(own, road=taught.logit(1e-3))), strict=True
        ):
            started = time.process_time()
            with patch.object(head.cells, "forward", return_value=cells):
                (drawn,) = model.decode(
                    features, [Prompt(valid_mask=np.ones((height, width), bool))]
                )
            seconds[name].append(time.process_time() - started)
            probs = cells.road[0].sigmoid().cpu().numpy()
            probs = zoom(probs, head.cell_px, order=1, mode="nearest", grid_mode=True)
            skeleton = mask_to_roads(probs[:height, :width] > THRESHOLDS[name])
            for way, lines in ("pen", lines_of(drawn.roads)), ("skeleton", skeleton):
                tallies[name, way].append(tally_roads(truth, clip(lines, (0, 0, width, height))))

    print("| Cells | Decoder | F1 | APLS | Seconds a scene |\n|---|---|--:|--:|--:|")
    for (name, way), own in tallies.items():
        scores, spent = pool(own).scores(), f"{np.mean(seconds[name]):.2f}" * (way == "pen")
        print(f"| {name} | {way} | {scores.f1:.3f} | {scores.apls:.3f} | {spent} |")


if __name__ == "__main__":
    main()
