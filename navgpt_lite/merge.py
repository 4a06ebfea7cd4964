"""Fold an adapter and its base models into one folder that runs offline.

Example: navgpt-lite merge runs/cpu --out models/roads
"""

import argparse
from pathlib import Path

from navgpt_lite.cli import run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="starter, or an adapter's folder or Hub id")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--four-bit",
        action="store_true",
        help="load the merged language model in 4 bits: less memory, but its answers change",
    )


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.adapters.merging import merge_model

    print(merge_model(args.model, args.out, args.four_bit))


if __name__ == "__main__":
    raise SystemExit(run_command("merge"))
