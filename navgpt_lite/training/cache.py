"""The frozen encoder's features, computed once and kept on disk.

Each feature of each tile is one small file, so an interrupted run keeps what it has computed, a
short run encodes only the tiles that it visits, and a cut file is noticed and made again.
"""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from filelock import FileLock
from more_itertools import chunked
from safetensors import SafetensorError

from navgpt_lite.dataset.tile_dataset import Tiles
from navgpt_lite.errors import UserError
from navgpt_lite.files import cache_folder
from navgpt_lite.model.encoders.encoder import ENCODER_BATCH, Encoder
from navgpt_lite.model.head import Features
from navgpt_lite.model.weights import save_tensors
from navgpt_lite.terminal import log, track
from navgpt_lite.training.tensor_files import is_whole, open_tensors

CACHE_VERSION = 1


class FeatureCache:
    """The features `feature_names` of one split's tiles, from one encoder."""

    def __init__(self, tiles: Tiles, encoder: Encoder, feature_names: Sequence[str]) -> None:
        self.tiles, self.encoder, self.feature_names = tiles, encoder, feature_names
        identity = f"{CACHE_VERSION} {tiles.fingerprint} {encoder.fingerprint}"
        self.folder = (
            cache_folder() / "features" / hashlib.sha256(identity.encode()).hexdigest()[:20]
        )

    def fill(self, indices: Iterable[int]) -> None:
        """Encode the tiles that are missing. Only then does the encoder load its weights."""
        ordered = sorted(indices)
        if not self.missing(ordered):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            missing = set(self.missing(ordered))  # another process may have held the lock
            if missing:
                log.info(f"Encoding {len(missing):,} tiles into {self.folder}")
            # Rounding can depend on the batch, so an interrupted fill goes on with the same ones.
            wanted = [b for b in chunked(ordered, ENCODER_BATCH) if missing.intersection(b)]
            for batch in track(wanted, "Encoding batches"):
                self._encode(batch)

    def missing(self, indices: Sequence[int]) -> list[int]:
        return [
            i for i in indices if not all(is_whole(self._path(n, i)) for n in self.feature_names)
        ]

    def read(self, indices: Sequence[int]) -> Features:
        """Return the tiles' features in 16 bits, on the CPU."""
        return {
            name: torch.stack([self._read(name, i) for i in indices]) for name in self.feature_names
        }

    def _encode(self, indices: Sequence[int]) -> None:
        features = self.encoder([self.tiles.image(i) for i in indices], self.feature_names)
        for name in self.feature_names:
            rows = features[name] if features[name].itemsize == 2 else features[name].half()
            if not rows.isfinite().all():
                raise UserError(
                    f"the encoder's {name} are not finite near tile {self.tiles.ids[indices[0]]}. "
                    "Its weights may be damaged: download model.encoder again."
                )
            for index, row in zip(indices, rows.cpu(), strict=True):
                save_tensors({name: row}, self._path(name, index))

    def _path(self, name: str, index: int) -> Path:
        return self.folder / f"{name}-{index}.safetensors"

    def _read(self, name: str, index: int) -> torch.Tensor:
        try:
            with open_tensors(self._path(name, index)) as file:
                return file.get_tensor(name)
        except (SafetensorError, FileNotFoundError):
            raise UserError(
                f"{self._path(name, index)} was removed or cut while training. "
                "Run the same command to compute it again and resume."
            ) from None
