"""`build_dataset`: imagery and its labels in, a dataset of captioned tiles out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rasterio import Env
from rasterio.crs import CRS

from navgpt_lite.dataset.writer import CONTACT_SHEET, SplitCounts, check_replaceable, write_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.geo.pairing import Paths, find_files, separate
from navgpt_lite.geo.raster import RASTER_SUFFIXES
from navgpt_lite.geo.tile_server import find_server
from navgpt_lite.road_files.road_file import VECTOR_SUFFIXES, RoadFile, read_roads
from navgpt_lite.roads.geometry import Box
from navgpt_lite.roads.tile import TileSpec
from navgpt_lite.terminal import log
from navgpt_lite.tiling.captioned import captioned_rows
from navgpt_lite.tiling.sampling import Sampling
from navgpt_lite.tiling.scenes import infer_tile_spec, scene_rows
from navgpt_lite.tiling.service import DEFAULT_TILES, MAX_TILES, service_rows
from navgpt_lite.tiling.source import csv_sources, mask_sources
from navgpt_lite.tiling.vectors import surroundings, vector_sources

DEFAULT_RESOLUTION_M = 1.0
MAX_CROPS = 1000


@dataclass(frozen=True)
class BuildSummary:
    out: Path
    tile: TileSpec
    splits: dict[str, SplitCounts]

    def __str__(self) -> str:
        metres = self.tile.resolution_m
        scale = f"{metres:.3g} m a pixel" if metres else "the images' own scale"
        lines = [
            f"Built {self.out}: tiles of {self.tile.size_px} px at {scale}.",
            f"  {'split':<12}{'tiles':>8}{'empty':>8}{'roads':>10}",
            *(
                f"  {name:<12}{n.tiles:>8,}{n.empty / n.tiles:>8.0%}{n.roads:>10,}"
                for name, n in self.splits.items()
            ),
            f"Check that the lines lie on the roads: {self.out / CONTACT_SHEET}",
        ]
        return "\n".join(lines)


def build_dataset(
    images: Paths,
    out: str | Path,
    *,
    roads: Paths | None = None,
    masks: Paths | None = None,
    captions: str | Path | None = None,
    split: str | None = None,
    tile_size: int | None = None,
    resolution_m: float | None = None,
    crops: float | None = None,
    empty_share: float | None = None,
    max_tiles: int | None = None,
    seed: int = 0,
    bands: Sequence[int] | None = None,
    layer: str | None = None,
    where: str | None = None,
    crs: str | None = None,
    complete: bool = False,
) -> BuildSummary:
    """Build a dataset in `out` from `images` and one of `roads`, `masks` and `captions`.

    The options are the flags of `navgpt-lite build`. An earlier dataset in `out` is replaced
    only once the new one is whole.
    """
    if sum(labels is not None for labels in (roads, masks, captions)) != 1:
        raise UserError("give exactly one of roads, masks and captions.")
    out = Path(out).expanduser()
    sampling = Sampling(split, Sampling.crops if crops is None else crops, empty_share, seed)
    tile = TileSpec(
        TileSpec.size_px if tile_size is None else tile_size,
        DEFAULT_RESOLUTION_M if resolution_m is None else resolution_m,
        tuple(bands) if bands else None,
    )
    most_tiles = DEFAULT_TILES if max_tiles is None else max_tiles
    _check_options(sampling, most_tiles)
    check_replaceable(out)
    assumed = _parse_crs(crs)

    def read(paths: list[Path], near: Box | None = None) -> list[RoadFile]:
        files = [read_roads(path, layer, where, near) for path in paths]
        if not complete and len(files) == 1 and not files[0].roads:
            cause = f"pass --where {where!r}" if where else "are roads"
            raise UserError(f"no lines in {paths[0]} {cause}. Check --layer and --where.")
        return files

    if server := find_server(images):
        if not roads:
            raise UserError("an imagery service is queried where roads lie, so it needs --roads.")
        _refuse_unused("an imagery service", crops=crops, bands=bands)
        lines = read(find_files(roads, VECTOR_SUFFIXES))
        tile, rows = service_rows(server, lines, assumed, tile, sampling, most_tiles, complete)
    elif captions:
        _refuse_unused(
            "captions", crops=crops, max_tiles=max_tiles, layer=layer, where=where, crs=crs
        )
        files = find_files(images, RASTER_SUFFIXES)
        path = Path(captions).expanduser()
        tile, rows = captioned_rows(files, path, tile_size, resolution_m, tile.bands, sampling)
    else:
        _refuse_unused("image files", max_tiles=max_tiles)
        files = find_files(images, RASTER_SUFFIXES)
        if masks:
            _refuse_unused("masks", layer=layer, where=where)
            sources = mask_sources(*separate(files, find_files(masks, RASTER_SUFFIXES)), assumed)
        else:
            paths = find_files(roads or [], VECTOR_SUFFIXES)
            if all(path.suffix.lower() == ".csv" for path in paths):
                _refuse_unused("SpaceNet's CSV", layer=layer, where=where)
                sources = csv_sources(files, paths, tile, assumed)
            else:
                paths = [path for path in paths if path.suffix.lower() != ".csv"]
                lines = read(paths, surroundings(files))
                sources = vector_sources(files, lines, tile, assumed, complete)
        tile = infer_tile_spec(sources, tile, scale_given=resolution_m is not None)
        rows = scene_rows(sources, tile, sampling)
    counts = write_dataset(out, tile, rows)
    if split is None and len(counts) < 3:
        log.warning("There is too little ground for all of train, validation and test.")
    return BuildSummary(out, tile, counts)


def _check_options(sampling: Sampling, max_tiles: int) -> None:
    split = sampling.split
    rules = {
        f"--crops is from 0 to {MAX_CROPS}, not {sampling.crops}": 0 <= sampling.crops <= MAX_CROPS,
        f"--empty-share is from 0 to below 1, such as 0.4, not {sampling.empty_share}": (
            0 <= (sampling.empty_share or 0) < 1
        ),
        f"--split is a word of letters, digits and _ other than 'all', not {split!r}": (
            split is None or (re.fullmatch(r"\w+", split, re.ASCII) and split != "all")
        ),
        f"--seed is 0 or more, not {sampling.seed}": sampling.seed >= 0,
        f"--max-tiles is from 1 to {MAX_TILES:,}, not {max_tiles}": 1 <= max_tiles <= MAX_TILES,
    }
    for rule, holds in rules.items():
        if not holds:
            raise UserError(f"{rule}.")


def _refuse_unused(inputs: str, **options: object) -> None:
    for name, value in options.items():
        if value:
            raise UserError(f"--{name.replace('_', '-')} has no effect on {inputs}. Leave it out.")


def _parse_crs(text: str | None) -> CRS | None:
    try:
        with Env():
            return CRS.from_user_input(text) if text else None
    except ValueError:
        raise UserError(f"--crs {text!r} names no CRS. Write one as EPSG:32633.") from None
