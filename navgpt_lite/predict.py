"""Map the roads of images of any size. For a single tile, print its caption too.

Example: navgpt-lite predict runs/cpu scene.tif --out roads.geojson
"""

import argparse
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from navgpt_lite.cli import run_command
from navgpt_lite.errors import UserError, printable

OVERLAY_SUFFIX = ".overlay.png"


@dataclass(frozen=True)
class Job:
    image: Path
    roads: Path | None
    overlay: Path | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an adapter or merged folder, or a Hub id")
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE", help="image files, or folders of them"
    )
    parser.add_argument(
        "--out",
        metavar="PATH",
        help="a .geojson, .gpkg, .graphml, .csv or .png file, or a folder that gets STEM.geojson "
        "for each image; an overlay goes beside each. Without it, only captions are printed",
    )


def run(args: argparse.Namespace) -> None:
    jobs = plan(args.images, args.out)  # mistakes are reported before torch and the model load

    from navgpt_lite.adapters.adapter import load_model
    from navgpt_lite.geo.scene import open_scene
    from navgpt_lite.mapping.mapper import map_scene
    from navgpt_lite.mapping.road_map import NOTHING_DRAWN
    from navgpt_lite.road_files.export import write_picture, write_roads
    from navgpt_lite.roads.captions import write_caption
    from navgpt_lite.terminal import log

    model = load_model(args.model)
    presence_only = model.recipe.task == "presence"
    layers = []  # not yet written: one CSV holds every image
    for job in jobs:
        with open_scene(job.image, model.tile) as scene:
            has_caption = presence_only or max(scene.width, scene.height) <= model.tile.size_px
            if not (args.out or has_caption):
                raise UserError(
                    f"{job.image} is larger than one tile, so it has no caption. "
                    "Add --out roads.geojson, or --out FOLDER."
                )
            if scene.crs and not model.tile.resolution_m:
                log.warning(
                    f"{args.model} does not know the scale that it was trained at, so {job.image} "
                    f"is read at its own {scene.pixel_m:.3g} m a pixel. If that differs, set "
                    "tile.resolution_m in the model's navgpt_lite.json."
                )
            found = map_scene(model, scene)
            answer = write_caption(found.prediction) if has_caption else found.summary()
            print(
                answer if len(jobs) == 1 else f"{printable(job.image.name)}: {answer}", flush=True
            )
            if presence_only:
                continue
            layers.append(found.layer)
            if job.roads and (job is jobs[-1] or job.roads != jobs[-1].roads):
                write_roads(layers, job.roads)
                log.info("Wrote %s", job.roads)
                layers.clear()
            if job.overlay:
                write_picture(found.overlay(), job.overlay)
                log.info("Wrote %s", job.overlay)
    if presence_only and args.out:
        raise UserError(f"{args.out} was not written: {NOTHING_DRAWN}")


def plan(paths: list[str], out: str | None) -> list[Job]:
    """Return what to write for each image, having checked that nothing would be lost."""
    from navgpt_lite.geo.pairing import find_files, listed
    from navgpt_lite.geo.raster import RASTER_SUFFIXES, open_raster
    from navgpt_lite.road_files import export

    images = find_files(paths, RASTER_SUFFIXES)
    # A folder of images may hold the overlays of an earlier run.
    images = [image for image in images if not image.name.endswith(OVERLAY_SUFFIX)] or images
    for image in images:
        open_raster(image).close()
    if not out:
        return [Job(image, None, None) for image in images]

    stems = Counter(image.stem.casefold() for image in images)
    if twins := [image for image in images if stems[image.stem.casefold()] > 1]:
        raise UserError(f"{listed(twins)} would share their outputs' names. Map them separately.")
    target = Path(out).expanduser()
    if target.is_dir() or not target.suffix or out.endswith(os.sep):
        folder = target
        jobs = [
            Job(image, folder / f"{image.stem}.geojson", folder / f"{image.stem}{OVERLAY_SUFFIX}")
            for image in images
        ]
    else:
        folder, suffix = target.parent, target.suffix.lower()
        if len(images) > 1 and suffix != ".csv":
            raise UserError(
                f"{target} can hold one image's roads, not {len(images)}. "
                "Give --out a folder, or a .csv file."
            )
        if suffix in export.PICTURE_SUFFIXES:
            jobs = [Job(images[0], None, target)]
        elif len(images) == 1:
            jobs = [Job(images[0], target, target.with_suffix(OVERLAY_SUFFIX))]
        else:
            jobs = [
                Job(image, target, folder / f"{image.stem}{OVERLAY_SUFFIX}") for image in images
            ]

    nearest = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"{nearest} is not a folder that you can write in. Choose another --out.")
    # Even the file that --out names may be the labels that the model was trained on.
    for path in (path for job in jobs for path in (job.roads, job.overlay)):
        if path:
            export.check_target(path)
    return jobs


if __name__ == "__main__":
    raise SystemExit(run_command("predict"))
