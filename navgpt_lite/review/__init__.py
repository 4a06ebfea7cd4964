"""Check a model's proposed roads on a local page, and keep those that are right.

Example: navgpt-lite review starter town.tif --known town.osm.pbf --out new.geojson
"""

import argparse
import importlib.util
import secrets

import navgpt_lite
from navgpt_lite.errors import UserError, printable
from navgpt_lite.files import expanded
from navgpt_lite.predict import add_map_arguments, map_keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="starter, an adapter or merged folder, or a Hub id")
    add("images", nargs="+", metavar="IMAGE", help="as for predict")
    add("--out", required=True, metavar="FILE", help="the accepted roads, in any format of predict")
    add("--merged", metavar="FILE", help="also write them and the known roads as one network")
    add_map_arguments(parser)
    add("--no-adapt", dest="adapt", action="store_false", help="only check the model on --known")
    add("--port", type=int, default=0, metavar="N", help="default: any that is free")


def run(args: argparse.Namespace) -> None:
    if not importlib.util.find_spec("nicegui"):
        raise UserError("review needs NiceGUI. In the clone, run: pip install '.[review]'")

    from navgpt_lite.mapping.region import MapOptions
    from navgpt_lite.review.review import Review
    from navgpt_lite.review.server import listen, serve

    options = MapOptions.of(**map_keywords(args))
    out, merged = expanded(args.out), expanded(args.merged) if args.merged else None
    with listen(args.port) as socket, Review(args.images, out, merged, options) as review:
        review.propose(navgpt_lite.load_model(args.model))
        port, token = socket.getsockname()[1], secrets.token_hex(16)
        print(f"Open http://127.0.0.1:{port}/{token}/ to review. Ctrl-C stops.", flush=True)
        serve(review, socket, token)
    print(printable(review.summary(args.model)))
