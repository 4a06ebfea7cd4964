"""Tiles as a model is taught them: as pixels, or as a frozen encoder's cached features.

In the cache, each feature of each tile is one small file. So an interrupted run keeps what it has
computed, a short run encodes only the tiles that it visits, and a cut file is made again.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from more_itertools import chunked
from rich.filesize import decimal
from safetensors.torch import load_file

from navgpt_lite.dataset.storage import Tiles
from navgpt_lite.errors import UserError
from navgpt_lite.files import CACHE_VARIABLE, cache_folder
from navgpt_lite.model.encoders.encoder import ENCODER_BATCH, Encoder
from navgpt_lite.model.head import PIXELS, Features
from navgpt_lite.model.weights import is_whole, save_tensors
from navgpt_lite.roads.types import Sample
from navgpt_lite.terminal import log, track
from navgpt_lite.training.augmentation import Augmentation

FEATURES, CACHE_VERSION = "features", 1
CACHE_BYTES = 20 * 2**30  # runs that are going on may hold more
IN_USE_S = 3 * 3600  # features that were used this recently may be those of a run in progress
FEATURE_BYTES = 2


@dataclass
class TileReader:
    """Gives pixels, for an encoder that is being trained. `FeatureCache` gives features."""

    tiles: Tiles
    size_px: int
    augment: bool
    paint: bool

    def read(self, index: int, rng: np.random.Generator) -> tuple[Sample, Features]:
        sample, pixels = self.tiles.samples[index], self.tiles.image(index)
        if self.augment:
            augmentation = Augmentation(sample, self.size_px, rng, self.paint)
            sample, pixels = augmentation.sample, augmentation.pixels(pixels)
        return sample, {PIXELS: torch.from_numpy(pixels)}


@dataclass
class FeatureCache(TileReader):
    """With `augment`, each tile has one augmentation, which is the same on every pass."""

    encoder: Encoder
    feature_names: Sequence[str]

    @property
    def tile_bytes(self) -> int:
        shape = self.encoder.shape
        values = {
            "patches": shape.grid**2 * shape.width,
            "queries": shape.queries * shape.query_width,
            "tokens": (shape.grid**2 + 1) * shape.width // len(self.encoder.layers),
        }
        return FEATURE_BYTES * sum(values[name] for name in self.feature_names)

    @cached_property
    def folder(self) -> Path:
        identity = f"{CACHE_VERSION} {self.tiles.fingerprint} {self.encoder.fingerprint}"
        identity += " augmented" * self.augment + " painted" * self.paint
        return cache_folder() / FEATURES / hashlib.sha256(identity.encode()).hexdigest()[:20]

    def read(self, index: int, rng: np.random.Generator) -> tuple[Sample, Features]:
        """Return a tile's label, and its features in 16 bits."""
        sample = self.tiles.samples[index]
        if self.augment:
            own_rng = np.random.default_rng(index)
            sample = Augmentation(sample, self.size_px, own_rng, self.paint).sample
        if self.missing([index]):
            raise UserError(
                f"a file in {self.folder} was removed or cut while training. "
                "Run the same command to compute it again and resume."
            )
        return sample, {n: load_file(self._path(n, index))[n].clone() for n in self.feature_names}

    def missing(self, indices: Iterable[int]) -> list[int]:
        """Return the tiles that are not in the cache, and mark it as in use."""
        if self.folder.exists():
            os.utime(self.folder)
        names = self.feature_names
        return [i for i in indices if not all(is_whole(self._path(name, i)) for name in names)]

    def fill(self, indices: Iterable[int]) -> None:
        """Encode the tiles that are missing. Only then does the encoder load its weights."""
        ordered = sorted(indices)
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):  # another process may be encoding the same tiles
            if missing := set(self.missing(ordered)):
                log.info(f"Encoding {len(missing):,} tiles into {self.folder}")
            # Rounding can depend on the batch, so an interrupted fill goes on with the same ones.
            wanted = [b for b in chunked(ordered, ENCODER_BATCH) if missing.intersection(b)]
            for batch in track(wanted, "Encoding batches"):
                self._encode(batch)

    def _encode(self, indices: Sequence[int]) -> None:
        read = (TileReader.read(self, index, np.random.default_rng(index)) for index in indices)
        features = self.encoder([one[PIXELS].numpy() for _, one in read], self.feature_names)
        for name, rows in features.items():
            rows = rows if rows.itemsize == 2 else rows.half()
            for index, row in zip(indices, rows.cpu(), strict=True):
                save_tensors({name: row}, self._path(name, index))

    def _path(self, name: str, index: int) -> Path:
        return self.folder / f"{name}-{index}.safetensors"


def stack(rows: Sequence[Features]) -> Features:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def make_room(needed_bytes: int) -> None:
    """Remove the features that were used longest ago, or raise if the disk is still too full."""
    root = cache_folder() / FEATURES
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        oldest_first = sorted(filter(Path.is_dir, root.iterdir()), key=os.path.getmtime)
        sizes = {d: sum(map(os.path.getsize, d.glob("*.safetensors"))) for d in oldest_first}
        room = min(CACHE_BYTES - sum(sizes.values()), shutil.disk_usage(root).free)
        for folder, size in sizes.items():
            if room < needed_bytes and time.time() - folder.stat().st_mtime > IN_USE_S:
                shutil.rmtree(folder)
                room += size
    if needed_bytes > (free := shutil.disk_usage(root).free):
        raise UserError(
            f"the features need {decimal(needed_bytes)} in {root}, which has {decimal(free)} free. "
            f"Empty that folder, or set {CACHE_VARIABLE} to one on a larger disk."
        )
