"""The work of `predict`: which images go into which files, and writing them.

Drawn chunks are cached on disk. Roads are written as they are finished, and a bad image stops no
other.
"""

import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import shapely
from more_itertools import peekable

from navgpt_lite.errors import UserError
from navgpt_lite.files import expanded
from navgpt_lite.imagery.pairing import OVERLAY_SUFFIX, find_images, image_name, listed
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.mapping.mapper import Chunk, ChunkRoads, Mapper, is_tile
from navgpt_lite.mapping.region import MapOptions, Region
from navgpt_lite.mapping.road_map import NOTHING_DRAWN, MapCheck, Overlay, Summary
from navgpt_lite.mapping.workers import Workers
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.types import Prediction
from navgpt_lite.terminal import log
from navgpt_lite.vectors.export import SceneRoads
from navgpt_lite.vectors.formats import check_output, check_scene, format_of, write_roads

REVIEW_SUFFIX = ".review"  # of the folder beside an output that a person has checked
CHUNK_CACHE = ".navgpt-lite-chunks"
CHUNKS_AHEAD = 512  # so that no worker waits while this process reads an overlay or writes a file
MIN_PAUSE_S = 5  # between lines of progress
PAUSE_SHARE = 1 / 50  # of the time so far, so that a long run logs some hundreds of lines


@dataclass(frozen=True)
class Job:
    images: list[Path | str]  # several are a mosaic
    roads: Path | None = None
    merged: Path | None = None
    overlay: Path | None = None

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.roads, self.merged, self.overlay) if path]

    @property
    def chunk_cache(self) -> Path | None:
        return self.overlay and self.overlay.parent / CHUNK_CACHE / self.outputs[0].name

    def overlays(self, count: int) -> list[Path | None]:
        """Name an overlay for each of the scenes that a mosaic's images fall into."""
        if self.overlay is None or count == 1:
            return [self.overlay] * count
        stem, suffixes, _ = re.split(r"((?:\.overlay)?\.\w+)$", self.overlay.name)
        return [self.overlay.with_name(f"{stem}.{n + 1}{suffixes}") for n in range(count)]


def plan(paths: list[str], out: str | None, merged: str | None, known: list[Path]) -> list[Job]:
    """Return what to write, having checked that nothing would be lost."""
    images = find_images(paths)
    if not (given := out or merged):
        return [Job([image]) for image in images]
    target, whole = expanded(given), expanded(merged) if merged else None
    stems = [Path(image_name(image)).stem for image in images]
    is_folder = out and (target.is_dir() or not target.suffix or out.endswith(os.sep))
    if is_folder or (format_of(target).many_images and len(images) > 1):
        jobs, folder = [], target if is_folder else target.parent
        for image, stem in zip(images, stems, strict=True):
            roads = folder / f"{stem}.geojson" if is_folder else target
            jobs.append(Job([image], roads, whole, folder / (stem + OVERLAY_SUFFIX)))
    elif format_of(target).is_picture:
        jobs = [Job(images, None, whole, target)]
    else:
        overlay = target.with_name(target.stem + OVERLAY_SUFFIX)
        jobs = [Job(images, target if out else None, whole, overlay)]

    counts = Counter(map(str.casefold, stems))
    if len(jobs) > 1 and (twins := [stem for stem in stems if counts[stem.casefold()] > 1]):
        raise UserError(f"images named {listed(twins)} would share their outputs. Map them apart.")
    check_names(jobs, known)
    for path in dict.fromkeys(path for job in jobs for path in job.outputs):
        if path.with_name(path.name + REVIEW_SUFFIX).exists():
            raise UserError(f"{path} holds the roads that a review accepted. Use another name.")
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(f"{nearest} is not a folder that you can write in. Choose another.")
        check_output(path)
    return jobs


def check_names(jobs: list[Job], known: list[Path]) -> None:
    """Refuse outputs that clash with each other or with the known map."""
    inputs, roads, merged = {path.resolve() for path in known}, jobs[0].roads, jobs[0].merged
    if merged and len(jobs) > 1:
        raise UserError("--merged takes one image or mosaic. Give --out one file, as new.gpkg.")
    if merged and not known:
        raise UserError("--merged joins the new roads to a map. Name that map with --known.")
    if merged and not format_of(merged).can_merge:
        raise UserError(f"{merged} could not tell known roads from new. End it with .gpkg.")
    if merged and roads and roads.resolve() == merged.resolve():
        raise UserError(f"--out and --merged both name {roads}. Give each its own.")
    if clashes := [path for job in jobs for path in job.outputs if path.resolve() in inputs]:
        raise UserError(f"{clashes[0]} is the known map, which is never changed. Use another name.")


class Batch:
    """The jobs of one call, with all their images opened."""

    def __init__(self, workers: Workers, jobs: list[Job], options: MapOptions, colour_by: str):
        self._workers, self._colour_by, learned = workers, colour_by, workers.labels.attributes
        if colour_by and colour_by not in learned:
            names = ", ".join(learned) or "none"
            raise UserError(f"the model has no attribute {colour_by!r}. It has: {names}.")
        self._is_presence = workers.recipe.task == "presence"
        if self._is_presence and jobs[0].outputs:
            raise UserError(f"there are no roads to write: {NOTHING_DRAWN}")
        self.faults: list[str] = []  # why any image could not be mapped
        self._region = Region(workers, [job.images for job in jobs], options, self.faults)
        self._jobs: list[tuple[Job, list[Mapper]]] = []
        for job, mappers in zip(jobs, self._region.groups, strict=True):
            for path, mapper in product(job.outputs, mappers):
                check_scene(path, mapper.scene)
            if mappers and (job.outputs or is_tile(mappers[0].scene) or self._is_presence):
                self._jobs.append((job, mappers))
            elif mappers:
                self.faults.append(
                    f"{mappers[0].scene.name} is larger than one tile, so it has no caption. "
                    "Add --out roads.geojson, or --out FOLDER."
                )

    def run(self, report: Callable[[dict[str, Any]], object]) -> MapCheck | None:
        """Check the model, write each job's files, and `report` each scene's caption or figures."""
        if not self._jobs:
            return None
        first, self._report = self._jobs[0][0], report
        check = self._region.check(first.overlay)
        self._progress = AreaProgress([mapper.scene for _, own in self._jobs for mapper in own])
        self._queue = peekable(self._start_chunks())
        self._queue[:CHUNKS_AHEAD]  # looking at them starts them
        table: list[SceneRoads] = []  # one CSV holds the roads of all the jobs
        for job, mappers in self._jobs:
            parts: Iterable[SceneRoads] = (
                part
                for mapper, overlay in zip(mappers, job.overlays(len(mappers)), strict=True)
                for part in self._roads(job, mapper, overlay)
            )
            with self._region.noting_faults():
                if not job.roads or job.merged:
                    parts = list(parts)
                if job.roads and format_of(job.roads).many_images:
                    table += list(parts)
                elif job.roads:
                    self._write(job.roads, parts)
                if job.merged:
                    self._write(job.merged, parts, merged=True)
        if table and first.roads:
            self._write(first.roads, table)
        for job, _ in self._jobs:
            if job.chunk_cache and not self.faults:
                shutil.rmtree(job.chunk_cache, ignore_errors=True)
                with suppress(OSError):  # another run may have chunks beside these
                    job.chunk_cache.parent.rmdir()
        return check

    def _write(self, path: Path, parts: Iterable[SceneRoads], merged: bool = False) -> None:
        write_roads(path, parts, merged=merged, files=self._region.known_files)
        log.info(f"Wrote {path}")

    def _roads(self, job: Job, mapper: Mapper, overlay: Path | None) -> Iterator[SceneRoads]:
        """Yield a scene's roads as they are finished. Then write its overlay, and report."""
        scene, drawn = mapper.scene, self._drawn(mapper)
        if self._is_presence:
            found = Prediction([], unlocated=any(chunk.unlocated for chunk in drawn))
            self._report({"image": scene.name, "summary": write_caption(found)})
            return
        summary, captioned = Summary(scene), []
        has_caption = is_tile(scene) and not (job.outputs and self._region.known_map)
        if overlay:
            values = mapper.model.labels.attributes.get(self._colour_by, ())
            skipped = self.faults if len(job.images) > 1 else None
            picture = Overlay(scene, self._colour_by, values, skipped)
        for part in mapper.network(drawn):
            summary.add(part)
            captioned += part.roads if has_caption else []
            if overlay:
                picture.add(part)
            yield part
        if overlay:
            picture.save(overlay)
            log.info(f"Wrote {overlay}")
        answer = write_caption(Prediction(captioned)) if has_caption else str(summary)
        length = {"length_m" if scene.crs else "length_px": round(summary.length, 2)}
        self._report({"image": scene.name, "summary": answer, "roads": summary.count, **length})

    def _start_chunks(self) -> Iterator[tuple[Chunk, ChunkRoads | Callable[[], ChunkRoads]]]:
        """Yield each chunk with its cached roads, or with a function that waits for them."""
        for job, mappers in self._jobs:
            cache, is_mosaic = job.chunk_cache, len(job.images) > 1
            for chunk in (mapper.chunk(window) for mapper in mappers for window in mapper.windows):
                path = cache and cache / f"{chunk.key(self._workers.fingerprint)}.json"
                draw = replace(chunk, skips_faults=is_mosaic).draw
                cached, save = path and ChunkRoads.load(path), partial(ChunkRoads.save, path=path)
                yield chunk, cached or self._workers.start(draw, save)

    def _drawn(self, mapper: Mapper) -> Iterator[ChunkRoads]:
        """Yield a scene's chunks, having passed over any that a failed scene left."""
        own = (started for started in self._queue if started[0].scene is mapper.scene)
        for chunk, result in islice(own, len(mapper.windows)):
            self._queue[:CHUNKS_AHEAD]
            drawn = result() if callable(result) else result
            self.faults += drawn.faults
            self._progress.advance(chunk, was_drawn=callable(result))
            yield drawn


class AreaProgress:
    """How much is mapped and how long the rest will take, in lines that suit a log too."""

    def __init__(self, scenes: list[Scene]) -> None:
        pixel_m = scenes[0].tile.resolution_m
        self._unit, self._scale = ("km²", pixel_m**2 / 1e6) if pixel_m else ("megapixels", 1e-6)
        self._total = self._scale * sum(scene.footprint.area for scene in scenes)
        self._done = self._drawn = 0.0
        self._started = self._logged = time.monotonic()

    def advance(self, chunk: Chunk, was_drawn: bool) -> None:
        size = self._scale * shapely.clip_by_rect(chunk.area, *chunk.window.core).area
        self._done += size
        self._drawn += size * was_drawn
        elapsed = (now := time.monotonic()) - self._started
        if was_drawn and now - self._logged >= max(MIN_PAUSE_S, PAUSE_SHARE * elapsed):
            self._logged = now
            left = timedelta(seconds=round(elapsed * (self._total - self._done) / self._drawn))
            log.info(f"Mapped {self._done:,.2f} of {self._total:,.2f} {self._unit}, {left} left.")
