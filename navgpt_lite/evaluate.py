"""Score a model on a dataset: centerline F1, APLS, TOPO, attributes and the paper's two tables.

Example: navgpt-lite evaluate runs/cpu --data data/roads --report report.html
"""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from navgpt_lite.cli import run_command
from navgpt_lite.errors import printable

if TYPE_CHECKING:
    from navgpt_lite.evaluation.evaluation import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="starter, an adapter or merged folder, or a Hub id")
    parser.add_argument(
        "--data", required=True, metavar="DIR", help="made by build, a Hub id, or massachusetts"
    )
    parser.add_argument("--split", default="test", metavar="NAME", help="default: test")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a web page")


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.evaluation.evaluation import evaluate_model
    from navgpt_lite.evaluation.report import check_report_path, write_report
    from navgpt_lite.terminal import log

    if args.report:
        check_report_path(args.report)
    evaluation = evaluate_model(args.model, args.data, args.split)
    print(json.dumps(evaluation.as_dict(), indent=2) if args.json else as_text(evaluation))
    if args.report:
        write_report(evaluation, args.report, model=args.model, data=args.data, split=args.split)
        log.info("Wrote %s", args.report)


def as_text(evaluation: "Evaluation") -> str:
    from navgpt_lite.evaluation.evaluation import NAMES
    from navgpt_lite.metrics import SCORE_NAMES

    def row(name: str, score: float | None, interval: list[float], constant: float | None) -> str:
        line = f"{printable(name):22}{score:6.3f}{interval[0]:8.3f} to {interval[1]:.3f}"
        return line if constant is None else f"{line}{constant:18.3f}"

    rows = {
        key: row(NAMES[key], evaluation.scores[key], interval, evaluation.constant.get(key))
        for key, interval in evaluation.intervals.items()
    }
    heading = f"{len(evaluation.tiles)} tiles"
    lines = [f"{heading:22}{'Score':>6}{'95% interval':>17}{'Constant answer':>18}"]
    lines += [rows.pop(key) for key in SCORE_NAMES if key in rows]
    for name, one, extent in evaluation.agreements:
        lines.append(f"{row(name, one.accuracy, one.interval, one.constant)}  on {extent}")
    lines += [*rows.values(), ""]
    for table in evaluation.tables.values():
        lines.append(f"{table.title:28}" + "".join(f"{answer:>12}" for answer in table.answers))
        for truth, counts in zip(table.truths, table.tiles, strict=True):
            lines.append(f"  Truth: {truth:19}" + "".join(f"{tiles:12}" for tiles in counts))
        lines.append("")
    return "\n".join([*lines, evaluation.note])


if __name__ == "__main__":
    raise SystemExit(run_command("evaluate"))
