"""Score a model on a dataset: the paper's two tables, centerline F1, APLS and TOPO.

Example: navgpt-lite evaluate runs/cpu --data data/roads --report report.html
"""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from navgpt_lite.cli import run_command

if TYPE_CHECKING:
    from navgpt_lite.evaluation.evaluation import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an adapter or merged folder, or a Hub id")
    parser.add_argument("--data", required=True, metavar="DIR", help="made by build, or a Hub id")
    parser.add_argument("--split", default="test", metavar="NAME", help="default: test")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a web page")


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.adapters.adapter import load_model
    from navgpt_lite.dataset.tile_dataset import open_dataset
    from navgpt_lite.evaluation.evaluation import evaluate_model
    from navgpt_lite.evaluation.report import check_report_path, write_report
    from navgpt_lite.terminal import log

    # A wrong path or split is reported before the model's weights are fetched.
    if args.report:
        check_report_path(args.report)
    open_dataset(args.data).split(args.split)

    evaluation = evaluate_model(load_model(args.model), args.data, args.split)
    print(json.dumps(evaluation.as_dict(), indent=2) if args.json else as_text(evaluation))
    if args.report:
        write_report(evaluation, args.report, model=args.model, data=args.data, split=args.split)
        log.info("Wrote %s", args.report)


def as_text(evaluation: "Evaluation") -> str:
    from navgpt_lite.evaluation.evaluation import NAMES

    lines = []
    for table in evaluation.tables.values():
        lines.append(f"{table.title:28}" + "".join(f"{answer:>12}" for answer in table.answers))
        for truth, row in zip(table.truths, table.tiles, strict=True):
            lines.append(f"  Truth: {truth:19}" + "".join(f"{tiles:12}" for tiles in row))
        lines.append("")
    heading = f"{len(evaluation.tiles)} tiles"
    lines.append(f"{heading:22}{'Score':>6}{'95% interval':>17}{'Constant answer':>18}")
    for key, (low, high) in evaluation.intervals.items():
        line = f"{NAMES[key]:22}{evaluation.scores[key]:6.3f}{low:8.3f} to {high:.3f}"
        constant = evaluation.constant.get(key)
        lines.append(line if constant is None else f"{line}{constant:18.3f}")
    return "\n".join([*lines, "", evaluation.note])


if __name__ == "__main__":
    raise SystemExit(run_command("evaluate"))
