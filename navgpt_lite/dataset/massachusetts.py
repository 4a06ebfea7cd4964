"""The dataset named `massachusetts`: fetched from its publisher, built, and kept in the cache.

Each official split is a dataset folder of its own, so a command fetches only those that it reads.
GDAL and the network are needed only until they are built.
"""

import hashlib
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

from PIL import Image
from rich.filesize import decimal

from navgpt_lite.errors import UserError
from navgpt_lite.files import cache_folder, replacing
from navgpt_lite.imagery import web
from navgpt_lite.roads.types import TileSpec
from navgpt_lite.terminal import log, track

NAME = re.compile(r"massachusetts(?:-(all|[1-9][0-9]{0,3}))?")  # with a number of training scenes
URL, URL_VARIABLE = "https://www.cs.toronto.edu/~vmnih/data/mass_roads", "NAVGPT_LITE_MASSACHUSETTS"
FOLDERS = {"train": "train", "validation": "valid", "test": "test"}  # as the publisher names them
SCENES = {"train": 1108, "validation": 14, "test": 49}
DEFAULT_TRAINING_SCENES = 100
SCENE_BYTES = 1500 * 1500 * 4  # an image and its mask, uncompressed
TILE = TileSpec(size_px=224, resolution_m=1.0)
EMPTY_SHARE = 0.4  # the paper's, so that presence can be learned and tested
TERMS = (
    "Massachusetts Roads is from Volodymyr Mnih's thesis, Machine Learning for Aerial Image "
    "Labeling (2013), with MassGIS imagery and OpenStreetMap roads. Its publisher states no "
    "licence: cite the thesis, and do not redistribute the data."
)


def split_folders(name: str, splits: Iterable[str], fetch: bool = True) -> list[Path]:
    """Return the dataset folder of each split, having fetched and built those not in the cache."""
    asked = name.partition("-")[2] or DEFAULT_TRAINING_SCENES
    root = cache_folder() / "massachusetts"
    counts = SCENES | ({} if asked == "all" else {"train": min(int(asked), SCENES["train"])})
    if unknown := set(splits) - set(counts):
        raise UserError(f"{name} has no split {min(unknown)!r}. Its splits: {', '.join(counts)}.")
    folders = {split: root / f"{split}-{counts[split]}" for split in splits}
    missing = {split: counts[split] for split, folder in folders.items() if not folder.exists()}
    size = f"about {decimal(sum(missing.values()) * SCENE_BYTES)}"
    if missing and not fetch:
        raise UserError(f"a dry run does not fetch {name}, which is {size}. Leave out --dry-run.")
    if missing:
        log.info(
            f"{TERMS}\nFetching {', '.join(missing)} scenes, {size}, into {root}. "
            f"For all {SCENES['train']:,} training scenes, name it massachusetts-all."
        )
    base = os.environ.get(URL_VARIABLE, URL).rstrip("/")
    for split, count in missing.items():
        try:
            pairs = _fetch(f"{base}/{FOLDERS[split]}", count, root / "scenes" / split)
        except ConnectionError as error:
            raise UserError(
                f"could not fetch Massachusetts Roads from {web.host_of(base)} ({error}). What "
                f"arrived is kept, so the same command resumes. Or set {URL_VARIABLE} to a "
                "mirror's address, or make a dataset of your own with `navgpt-lite build`."
            ) from None
        _build(split, pairs, folders[split])
    return list(folders.values())


def _fetch(url: str, count: int, folder: Path) -> list[tuple[Path, Path]]:
    """Return the image and the mask of `count` scenes. A larger count takes the same and more."""
    # Only names are taken from the index, so no link can lead to another host or folder.
    index, pairs = _get(f"{url}/sat/index.html").decode(errors="replace"), []
    if not (names := set(re.findall(r"(\w+)\.tiff\b", index, re.ASCII))):
        raise ConnectionError("sat/index.html lists no images")
    if len(names) < count:
        log.warning(f"The index of {folder.name} lists only {len(names):,} of {count:,} scenes.")
    # Names run from west to east, so in their own order a part would be one corner of the map.
    spread = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())
    for name in track(spread[:count], f"Downloading {folder.name} scenes"):
        pairs.append((folder / "sat" / f"{name}.tiff", folder / "map" / f"{name}.tif"))
        for path in (path for path in pairs[-1] if not path.exists()):
            content = _get(f"{url}/{path.parent.name}/{path.name}")
            try:
                Image.open(io.BytesIO(content)).load()
            except (OSError, ValueError):
                raise ConnectionError(f"{path.name} is not a whole image") from None
            with replacing(path) as draft:
                draft.write_bytes(content)
    return sorted(pairs)


def _get(url: str) -> bytes:
    if not (reply := web.get(url)).ok:
        raise ConnectionError(f"HTTP {reply.status_code} for {url.rpartition('/')[2]}")
    return reply.content


def _build(split: str, pairs: list[tuple[Path, Path]], folder: Path) -> None:
    from navgpt_lite.dataset.builder import with_masks  # these import GDAL
    from navgpt_lite.dataset.sampling import Sampling
    from navgpt_lite.dataset.scenes import LabelledImage, cut_scenes
    from navgpt_lite.dataset.storage import write_dataset

    images = [LabelledImage(image, pixel_m=TILE.resolution_m) for image, _ in pairs]
    sources = with_masks(images, [mask for _, mask in pairs], TILE, ())
    # Every split has training's mix of empty tiles. With no crops, tiles are the plain grid's.
    sampling = Sampling("train", None if split == "train" else 0, EMPTY_SHARE)
    rows = cut_scenes(sources, TILE, sampling).rows
    write_dataset(folder, TILE, ((split, row) for _, row in rows))
