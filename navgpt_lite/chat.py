"""Talk with a model about tiles. Type /help once inside, or pipe questions in, one a line.

Example: navgpt-lite chat runs/cpu tile.png
"""

import argparse

from navgpt_lite.cli import run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an adapter or merged folder, or a Hub id")
    parser.add_argument("image", nargs="?", metavar="IMAGE", help="a tile, a scene or a folder")


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.geo.pairing import find_files
    from navgpt_lite.geo.raster import RASTER_SUFFIXES, open_raster

    if args.image:  # a wrong path is reported before the model's weights are fetched
        open_raster(find_files(args.image, RASTER_SUFFIXES)[0]).close()

    from navgpt_lite.adapters.adapter import load_model
    from navgpt_lite.conversation.conversation import Conversation
    from navgpt_lite.conversation.repl import Repl

    Repl(Conversation(load_model(args.model), args.image)).run()


if __name__ == "__main__":
    raise SystemExit(run_command("chat"))
