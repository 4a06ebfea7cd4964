"""Score a model on a dataset: centerline F1, APLS, TOPO, attributes and the paper's two tables.

Example: navgpt-lite evaluate runs/cpu --data data/roads --report report.html
"""

import argparse
import json
from pathlib import Path

from navgpt_lite.cli import run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="starter, an adapter or merged folder, or a Hub id")
    parser.add_argument(
        "--data", required=True, metavar="DIR", help="made by build, a Hub id, or massachusetts"
    )
    parser.add_argument("--split", default="test", metavar="NAME", help="default: test")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a web page")


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.evaluation.evaluation import check_report_path, evaluate_model, write_report
    from navgpt_lite.terminal import log

    if args.report:
        check_report_path(args.report)
    evaluation = evaluate_model(args.model, args.data, args.split)
    print(json.dumps(evaluation.as_dict(), indent=2) if args.json else evaluation)
    if args.report:
        write_report(evaluation, args.report, model=args.model, data=args.data, split=args.split)
        log.info("Wrote %s", args.report)


if __name__ == "__main__":
    raise SystemExit(run_command("evaluate"))
