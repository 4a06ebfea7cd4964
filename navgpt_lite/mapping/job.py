"""Which images go into which files, checked before any work is done."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.pairing import OVERLAY_SUFFIX, find_images, image_name, listed
from navgpt_lite.vectors.formats import check_output, format_of

REVIEW_SUFFIX = ".review"  # of the folder beside an output that a person has checked
CHUNK_CACHE = ".navgpt-lite-chunks"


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
    def adapter(self) -> Path | None:
        """What an adapter that is made for its outputs is named after."""
        return next((path.with_name("adapter") for path in self.outputs), None)

    @property
    def is_mosaic(self) -> bool:
        return len(self.images) > 1

    @property
    def is_table(self) -> bool:
        """Whether its roads go into a CSV, with those of the other jobs."""
        return self.roads is not None and format_of(self.roads).many_images

    @property
    def chunk_cache(self) -> Path | None:
        """The folder of its finished chunks."""
        return next((path.parent / CHUNK_CACHE / path.name for path in self.outputs), None)

    def overlays(self, count: int) -> list[Path | None]:
        """Name an overlay for each of the scenes that a mosaic's images fall into."""
        if self.overlay is None or count == 1:
            return [self.overlay] * count
        name = self.overlay.name
        suffixes = OVERLAY_SUFFIX if name.endswith(OVERLAY_SUFFIX) else self.overlay.suffix
        stem = name.removesuffix(suffixes)
        return [self.overlay.with_name(f"{stem}.{n + 1}{suffixes}") for n in range(count)]


def plan(paths: list[str], out: str | None, merged: str | None, known: list[Path]) -> list[Job]:
    """Return what to write, having checked that nothing would be lost."""
    images = find_images(paths)
    target, is_folder = _target(out or merged)
    whole, merged_is_folder = _target(merged)
    if target is None:
        return [Job([image]) for image in images]
    is_table = not is_folder and format_of(target).many_images
    if whole and len(images) > 1 and merged_is_folder != (is_folder or is_table):
        raise UserError("give --out and --merged a file each, for one mosaic, or a folder each.")

    def named(image: Path | str, path: Path | None, is_folder: bool) -> Path | None:
        return path / f"{_stem(image)}.geojson" if path and is_folder else path

    jobs = []
    for group in [[image] for image in images] if is_folder or is_table else [images]:
        roads = named(group[0], target if out else None, is_folder)
        overlay = target.parent / (target.stem + OVERLAY_SUFFIX)
        if is_folder or (is_table and len(images) > 1):
            overlay = (target if is_folder else target.parent) / (_stem(group[0]) + OVERLAY_SUFFIX)
        elif format_of(target).is_picture:
            roads, overlay = None, target
        jobs.append(Job(group, roads, named(group[0], whole, merged_is_folder), overlay))
    if len(jobs) > 1:
        stems = Counter(_stem(image).casefold() for image in images)
        if twins := [image_name(image) for image in images if stems[_stem(image).casefold()] > 1]:
            raise UserError(f"{listed(twins)} would share their outputs' names. Map them apart.")
    _check(jobs, known)
    return jobs


def _target(given: str | None) -> tuple[Path | None, bool]:
    """Return a path, and whether it is a folder."""
    if not given:
        return None, False
    path = Path(given).expanduser()
    return path, path.is_dir() or not path.suffix or given.endswith(os.sep)


def _stem(image: Path | str) -> str:
    return Path(image_name(image)).stem


def check_names(job: Job, known: list[Path]) -> None:
    """Refuse outputs that clash with each other or with the known map."""
    if job.merged and not known:
        raise UserError("--merged joins the new roads to a map. Name that map with --known.")
    if job.merged and not format_of(job.merged).can_merge:
        raise UserError(f"{job.merged} could not tell known roads from new. End it with .gpkg.")
    if job.roads and job.merged and job.roads.resolve() == job.merged.resolve():
        raise UserError(f"--out and --merged both name {job.roads}. Give each its own.")
    for path in job.outputs:
        if path.resolve() in {one.resolve() for one in known}:
            raise UserError(f"{path} is the known map, which is never changed. Use another name.")


def _check(jobs: list[Job], known: list[Path]) -> None:
    for job in jobs:
        check_names(job, known)
    for path in dict.fromkeys(path for job in jobs for path in job.outputs):
        if path.with_name(path.name + REVIEW_SUFFIX).exists():
            raise UserError(f"{path} holds the roads that a review accepted. Use another name.")
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(f"{nearest} is not a folder that you can write in. Choose another.")
        check_output(path)
