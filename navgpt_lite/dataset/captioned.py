"""Tiles that are captioned already: the paper's JSON list, `filter_cap.json`, or JSON Lines.

Each image is one tile, and its roads keep their order and vertices.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from navgpt_lite.dataset.labels import LabelledImage, infer_tile_spec
from navgpt_lite.dataset.sampling import Sampling, cut_windows, make_windows
from navgpt_lite.dataset.storage import Row, Rows, make_row
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.pairing import listed
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.types import Sample, TileSpec
from navgpt_lite.terminal import log

MAX_CAPTION_CHARACTERS = 100_000
_VALUE_START = re.compile(r"\S")


def captioned_rows(
    images: list[Path], path: Path, size_px: int | None, tile: TileSpec, sampling: Sampling
) -> tuple[TileSpec, Rows, dict[str, float]]:
    """Return the tile's form, by default that of the first image, and what `scene_rows` does."""
    captions = read_captions(path)
    files = _find_images(list(captions), images, path)
    sources = list(map(LabelledImage, files.values()))
    with sources[0].open(TileSpec(bands=tile.bands)) as first:
        size = size_px or first.source_size[0]
    tile = infer_tile_spec(sources, TileSpec(size, None, tile.bands), has_scale=False)
    windows = make_windows(np.outer(range(len(files)), (size, 0)), size)
    windows["scene"], windows["has_road"] = range(len(files)), [captions[n].has_road for n in files]
    jobs = [(name, file, captions[name], tile) for name, file in files.items()]
    return tile, *cut_windows(
        windows, replace(sampling, crops=0, max_empty_share=1), _make_tile, jobs
    )


def read_captions(path: Path) -> dict[str, Sample]:
    """Return the caption of each `image_id`."""
    captions: dict[str, Sample] = {}
    for number, record in enumerate(_records(path), 1):
        if not isinstance(record, dict) or not {"image_id", "caption"} <= set(record):
            raise UserError(f'record {number} of {path} needs an "image_id" and a "caption".')
        name = _composed(str(record["image_id"]))
        if name in captions:
            raise UserError(f"image_id {name!r} appears twice in {path}. Keep one caption.")
        if len(str(record["caption"])) > MAX_CAPTION_CHARACTERS:
            raise UserError(
                f"the caption of image_id {name!r} in {path} is over the limit of "
                f"{MAX_CAPTION_CHARACTERS:,} characters. Cut that image into smaller tiles."
            )
        try:
            captions[name] = parse_caption(str(record["caption"]))
        except UserError as error:
            raise UserError(f"image_id {name!r} in {path}: {error}") from None
    if not captions:
        raise UserError(f"{path} holds no captions.")
    return captions


def _records(path: Path) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(strict=False), 0  # the paper breaks lines inside a caption
    try:
        text = path.read_text(encoding="utf-8-sig")
        while start := _VALUE_START.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            value = value.get("annotations", value) if isinstance(value, dict) else value
            yield from value if isinstance(value, list) else [value]
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a list of captions.") from None
    except ValueError as error:
        raise UserError(f"{path} is not JSON or JSON Lines in UTF-8: {error}.") from None


def _find_images(ids: list[str], images: list[Path], path: Path) -> dict[str, Path]:
    named: dict[str, list[Path]] = {}
    for image in images:
        for name in (image.stem, image.name):
            named.setdefault(_composed(name), []).append(image)
    missing = [name for name in ids if name not in named]
    if len(missing) == len(ids):
        raise UserError(
            f"no image_id in {path} names an image.\n  ids: {listed(ids)}\n"
            f"  images: {listed(images)}\n  An id is its image's file name without the suffix."
        )
    if missing:
        log.warning(f"Left out {len(missing):,} unpaired, with no image: {listed(missing)}")
    for name in ids:
        if len(named.get(name, [])) > 1:
            raise UserError(f"image_id {name!r} names {listed(named[name])}. Keep one of them.")
    return {name: named[name][0] for name in ids if name in named}


def _make_tile(name: str, path: Path, caption: Sample, tile: TileSpec, _: object) -> list[Row]:
    with open_scene(path, tile, bands=tile.bands) as scene:
        width, height = scene.source_size
        if width != height:
            raise UserError(f"{path} is {width} x {height} px. A captioned tile must be square.")
        pixels, _ = scene.read(0, 0, scene.width, scene.height)
    pixels = np.asarray(Image.fromarray(pixels).resize((tile.size_px, tile.size_px)))
    if (farthest := max((road.line.max() for road in caption.roads), default=0)) > width:
        raise UserError(
            f"the caption of image_id {name!r} has the coordinate {farthest:.0f}, but {path} is "
            f"{width} px wide. Give the image at the size that it was captioned at."
        )
    scale, last = tile.size_px / width, tile.size_px - 1
    roads = [road.along((road.line * scale).round().clip(0, last)) for road in caption.roads]
    return [make_row(name, pixels, replace(caption, roads=roads), path.name)]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents in file names apart
