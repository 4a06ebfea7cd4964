"""Cut imagery and its roads into a dataset of captioned tiles.

navgpt-lite build --images sat/ --masks map/ --out data/mass
navgpt-lite build --images town.tif --roads town.osm.pbf --out data/town
navgpt-lite build --images 'https://HOST/{z}/{x}/{y}.jpg' --roads roads.gpkg --out data/web
navgpt-lite build --images image/ --captions filter_cap.json --out data/paper
"""

import argparse

from navgpt_lite.cli import run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--images",
        nargs="+",
        required=True,
        metavar="PATH",
        help="image files, folders of them, a z/x/y folder, or the URL of a COG or a service",
    )
    label = parser.add_mutually_exclusive_group(required=True).add_argument
    label("--roads", nargs="+", metavar="PATH", help="road centerlines: files or a folder")
    label("--masks", nargs="+", metavar="PATH", help="road masks: files or a folder")
    label("--captions", metavar="FILE", help="JSON or JSON Lines of image_id and caption")
    add("--out", required=True, metavar="DIR", help="a new folder, or a dataset to replace")

    add = parser.add_argument_group("tiles").add_argument
    add("--split", metavar="NAME", help="put every tile in this split (default: 90/5/5)")
    add("--tile-size", type=int, metavar="PX", help="default: 224, or a captioned image's own")
    add("--resolution", type=float, metavar="M", help="ground metres of a pixel (default: 1)")
    add("--crops", type=float, metavar="N", help="training tiles for each tile of area; 0: a grid")
    add("--empty-share", type=float, metavar="S", help="of training tiles (default: at most 0.15)")
    add("--max-tiles", type=int, metavar="N", help="to take from a service (default: 10,000)")
    add("--seed", type=int, default=0, help="of crops and splits (default: 0)")

    add = parser.add_argument_group("imagery").add_argument
    add("--bands", type=bands, metavar="R,G,B", help="band numbers from 1, or one for grey")
    add("--image-resolution", type=float, metavar="M", help="of pictures with no georeferencing")
    add("--crs", help="of files that declare none, such as EPSG:32633")

    add = parser.add_argument_group("labels").add_argument
    add("--layer", action="append", metavar="NAME", help="a layer of --roads; repeat it for more")
    add("--where", metavar="SQL", help="which roads to keep (OpenStreetMap default: drivable)")
    add("--attributes", default="", metavar="COLUMN,...", help="categorical columns to learn")
    add("--road-values", default="", metavar="V,...", help="a mask's road classes, such as 100")
    add("--aoi", metavar="AREA", help="the labelled area: a polygon file or WEST,SOUTH,EAST,NORTH")
    add("--complete", action="store_true", help="no road is missing, in --aoi or else anywhere")


def bands(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in text.split(","))


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.dataset.builder import build_dataset

    options = {key.replace("resolution", "resolution_m"): v for key, v in vars(args).items()}
    print(build_dataset(**options))


if __name__ == "__main__":
    raise SystemExit(run_command("build"))
