"""Compare two road networks by centerline precision, recall and F1, APLS and TOPO.

Each is a road file or a mask, georeferenced or in pixels, or a folder of them. Folders are paired
by name and pooled. Example: navgpt-lite score masks/ predictions/
"""

import argparse
import json

from navgpt_lite.cli import run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("truth", help="the true roads")
    parser.add_argument("proposal", help="the roads to score")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--resolution",
        type=float,
        default=1.0,
        metavar="METRES",
        help="the size of a pixel, for files with no georeferencing (default: 1)",
    )
    parser.add_argument("--layer", metavar="NAME", help="for a file with several layers of lines")


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.evaluation.comparison import score_files
    from navgpt_lite.metrics.scores import SCORE_NAMES

    scores = score_files(
        args.truth, args.proposal, resolution_m=args.resolution, layer=args.layer
    )._asdict()
    lines = [f"{SCORE_NAMES[key]:22}{score:.3f}" for key, score in scores.items()]
    print(json.dumps(scores, indent=2) if args.json else "\n".join(lines))


if __name__ == "__main__":
    raise SystemExit(run_command("score"))
