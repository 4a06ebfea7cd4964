"""The rival: a LinkNet on a pretrained ResNet-18, with all its weights trained on our tiles.

    python tools/linknet.py DATA --minutes 20 --out linknet.safetensors

It segments a scene in one pass. The mask is thinned to centerlines, and their gaps are closed.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.model import device as hardware
from navgpt_lite.processes import tune_process
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.topology import connect
from navgpt_lite.roads.types import Lines, Sample

ROAD_PX, GAP_PX, STRIDE_PX = 7, 10.0, 32
BATCH_TILES, LEARNING_RATE, WARMUP_STEPS, HELD_SHARE = 8, 2e-3, 50, 0.1
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class LinkNet(nn.Module):
    def __init__(self, weights: Path | None = None) -> None:
        super().__init__()
        self.device = hardware.pick_device()
        self.dtype = hardware.pick_dtype(self.device)
        self.network = smp.Linknet("tu-resnet18", encoder_weights=None if weights else True)
        if weights:
            self.network.load_state_dict(load_file(weights))
        self.to(self.device).to(memory_format=torch.channels_last).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Return a logit for each of the bytes (images, height, width, 3)."""
        mean, std = torch.tensor([MEAN, STD], device=self.device)
        inputs = (pixels.to(self.device) / 255).sub_(mean).div_(std).permute(0, 3, 1, 2)
        with hardware.autocast(self.device, self.dtype):
            return self.network(inputs)[:, 0].float()

    @torch.no_grad()
    def probs(self, image: Path) -> NDArray[np.float32]:
        pixels = np.asarray(Image.open(image).convert("RGB"))
        height, width, _ = pixels.shape
        padded = np.pad(pixels, [(0, -height % STRIDE_PX), (0, -width % STRIDE_PX), (0, 0)], "edge")
        return self(torch.from_numpy(padded)[None])[0, :height, :width].sigmoid().cpu().numpy()

    def quantize(self, images: list[Path]) -> None:
        """Run in int8 from now on, with the ranges that `images` give. It needs float32."""
        from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

        example = (torch.zeros(1, 3, STRIDE_PX, STRIDE_PX),)
        traceable = _Traceable(self.network).eval()
        self.network = quantize_fx.prepare_fx(traceable, get_default_qconfig_mapping(), example)
        for image in images:
            self.probs(image)
        self.network = quantize_fx.convert_fx(self.network)


class _Traceable(nn.Module):
    """The same network, without the checks of shapes that quantization cannot trace."""

    def __init__(self, network: smp.Linknet) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        *skips, x = self.network.encoder.model(inputs)
        for stage in self.network.decoder.blocks:
            x = stage.block(x) + skips.pop() if skips else stage.block(x)
        return self.network.segmentation_head(x)


def centerlines(probs: NDArray[np.float32], threshold: float) -> Lines:
    return connect(mask_to_roads(probs > threshold), GAP_PX)


def train(data: Path, minutes: float) -> tuple[LinkNet, int]:
    """Train for this much processor time, and return the model and its number of steps."""
    torch.manual_seed(0)
    rng, tiles = np.random.default_rng(0), open_dataset(data).split("train")
    started = time.process_time()
    pixels = torch.from_numpy(np.stack([tiles.image(index) for index in range(len(tiles))]))
    masks = torch.from_numpy(np.stack([_mask(one, pixels.shape[1]) for one in tiles.samples]))
    model, dice, steps = LinkNet().train(), smp.losses.DiceLoss("binary"), 0
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while (left := 1 - (time.process_time() - started) / (60 * minutes)) > 0:
        steps += 1
        rate = LEARNING_RATE * min(1, steps / WARMUP_STEPS) * min(1, left / (1 - HELD_SHARE))
        optimizer.param_groups[0]["lr"] = rate
        batch = rng.choice(len(pixels), BATCH_TILES, replace=len(pixels) < BATCH_TILES)
        logits = model(pixels[batch])
        target = masks[batch].to(logits)
        loss = functional.binary_cross_entropy_with_logits(logits, target) + dice(logits, target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), steps


def _mask(sample: Sample, size_px: int) -> NDArray[np.uint8]:
    mask = Image.new("L", (size_px, size_px))
    for road in sample.roads:
        ImageDraw.Draw(mask).line(road.line.ravel().tolist(), 1, ROAD_PX, joint="curve")
    return np.asarray(mask)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="made by build")
    parser.add_argument("--minutes", type=float, default=20, help="of processor time")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    tune_process()
    model, steps = train(args.data, args.minutes)
    weights = model.network.state_dict()
    save_file({name: weight.cpu().contiguous() for name, weight in weights.items()}, args.out)
    print(f"Trained {steps:,} steps into {args.out}")


if __name__ == "__main__":
    main()
