"""Map the roads of images of any size, or only those that a map lacks.

An overlay goes beside each road file. Without --out, only the captions of tiles are printed.

Examples:
  navgpt-lite predict starter scene.tif --out roads.geojson
  navgpt-lite predict starter scene.tif --known map.osm.pbf --out new.osm --merged all.gpkg
  navgpt-lite predict starter tiles/ --aoi district.geojson --out roads.gpkg --workers 4
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from navgpt_lite.build import bands
from navgpt_lite.cli import run_command
from navgpt_lite.errors import UserError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="starter, an adapter or merged folder, or a Hub id")
    add("images", nargs="+", metavar="IMAGE", help="files, folders, or a COG's or a service's URL")
    add("--out", metavar="PATH", help="a road file, such as .gpkg or .osm, a picture, or a folder")
    add_map_arguments(parser)
    add("--merged", metavar="FILE", help="also write the known and the new roads as one network")
    add("--no-adapt", dest="adapt", action="store_false", help="only check the model on --known")
    add("--min-confidence", type=float, default=0, metavar="C", help="leave out less likely roads")
    add("--json", action="store_true", help="print one JSON object")
    add("--colour-by", default="", metavar="ATTRIBUTE", help="colour the overlay's roads by this")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--workers", type=int, default=1, metavar="N", help="processes, each with a card if it can")
    add("--scheduler", metavar="ADDRESS", help="draw on this Dask cluster")


def add_map_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that become `MapOptions`, which chat and review take too."""
    add = parser.add_argument
    add("--known", nargs="+", metavar="ROADS", help="the map that you have, to find what it lacks")
    add("--layer", action="append", metavar="NAME", help="a layer of --known; repeat it for more")
    add("--where", metavar="SQL", help="use only the lines of --known that pass this filter")
    add("--aoi", metavar="AREA", help="map only a polygon file's area, or WEST,SOUTH,EAST,NORTH")
    add("--resolution", type=float, metavar="M", help="metres a pixel, for an image that lacks it")
    add("--crs", help="the CRS of files that declare none, as EPSG:32633")
    add("--bands", type=bands, metavar="R,G,B", help="band numbers from 1, or one for grey")


def map_keywords(args: argparse.Namespace) -> dict[str, Any]:
    from navgpt_lite.mapping.region import MapKeywords

    return {name: getattr(args, name) for name in MapKeywords.__annotations__ if name in args}


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.mapping.batch import Batch, plan
    from navgpt_lite.mapping.region import MapOptions
    from navgpt_lite.mapping.workers import open_workers

    # Mistakes in the arguments are reported before torch and the model load.
    if args.workers < 1:
        raise UserError(f"--workers is a count from 1, not {args.workers}.")
    options = MapOptions.of(**map_keywords(args))
    jobs = plan(args.images, args.out, args.merged, options.known)
    is_many = len(jobs) > 1 or len(jobs[0].images) > 1

    def show(result: dict[str, Any]) -> None:
        name = f"{printable(Path(result['image']).name)}: " if is_many else ""
        print(name + result["summary"], flush=True)

    results: list[dict[str, Any]] = []
    with open_workers(args.model, args.workers, args.scheduler) as workers:
        batch = Batch(workers, jobs, options, args.colour_by)
        check = batch.run(results.append if args.json else show)
    if args.json:
        whole = {"images": results, "errors": batch.faults} | (check.as_dict() if check else {})
        print(json.dumps(whole, indent=2))
    elif check:
        # Without files, standard output holds only captions.
        print(printable(str(check)), file=sys.stdout if jobs[0].outputs else sys.stderr)
    if faults := list(dict.fromkeys(batch.faults)):
        advice = ["Any other images are mapped. Mend these, run again: finished work is kept."]
        raise UserError("\n  ".join(faults + (advice if is_many and args.out else [])))


if __name__ == "__main__":
    raise SystemExit(run_command("predict"))
