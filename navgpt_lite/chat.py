"""Talk with a model about tiles. Type /help once inside, or pipe questions in, one a line.

Example: navgpt-lite chat starter tile.png
"""

import argparse

from navgpt_lite.cli import run_command
from navgpt_lite.predict import add_map_arguments, map_keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="starter, an adapter or merged folder, or a Hub id")
    add("image", nargs="?", metavar="IMAGE", help="a tile, a scene, a folder or a URL")
    add_map_arguments(parser)
    add("--vlm", metavar="MODEL", help="the image-text model that guesses at looks (SmolVLM-256M)")


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.imagery.pairing import find_images
    from navgpt_lite.vectors.formats import find_road_files

    # A wrong path is reported before the model's weights are fetched.
    if args.image:
        find_images([args.image])
    if args.known:
        find_road_files(args.known)

    from navgpt_lite.conversation.conversation import Conversation
    from navgpt_lite.conversation.repl import Repl

    Repl(Conversation(args.model, args.image, vlm=args.vlm, **map_keywords(args))).run()


if __name__ == "__main__":
    raise SystemExit(run_command("chat"))
