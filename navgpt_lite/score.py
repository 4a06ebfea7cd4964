"""Compare two road networks by centerline precision, recall and F1, APLS and TOPO.

Each is a road file or a mask, georeferenced or in pixels, or a folder of them. Folders are paired
by name, or with one map by place. Example: navgpt-lite score masks/ predictions/
"""

import argparse
import json

from navgpt_lite.cli import run_command
from navgpt_lite.errors import printable

HEADINGS = ("Precision", "Recall", "F1", "APLS", "TOPO F1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("truth", help="the true roads")
    add("proposal", help="the roads to score")
    add("--json", action="store_true", help="print one JSON object")
    add("--resolution", type=float, default=1, metavar="M", help="metres a pixel (default: 1)")
    add("--layer", action="append", default=[], metavar="NAME", help="repeat it for more layers")
    add("--road-values", metavar="V,...", help="a mask's road classes, such as 100 or '#ffff00'")


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.evaluation.comparison import compare_files
    from navgpt_lite.metrics import SCORE_NAMES

    values = args.road_values.split(",") if args.road_values else ()
    pooled, tallies = compare_files(args.truth, args.proposal, args.resolution, args.layer, values)
    total = pooled.scores()._asdict()
    # An image with no road on either side has no score.
    rows = {
        name: tally.scores()._asdict() if any(tally) else dict.fromkeys(total)
        for name, tally in tallies.items()
        if len(tallies) > 1
    }
    if args.json:
        print(json.dumps(total | {"images": rows} if rows else total, indent=2))
        return
    if rows:
        width = max(map(len, rows))
        print(" " * width + "".join(f"{heading:>11}" for heading in HEADINGS))
        for name, scores in rows.items():
            cells = ("-" if score is None else f"{score:.3f}" for score in scores.values())
            print(f"{printable(name):{width}}" + "".join(f"{cell:>11}" for cell in cells))
        print()
    print("\n".join(f"{SCORE_NAMES[key]:22}{score:.3f}" for key, score in total.items()))


if __name__ == "__main__":
    raise SystemExit(run_command("score"))
