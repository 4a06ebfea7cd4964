"""Time training, decoding, mapping and building, side by side with their rivals.

On a CPU the models are those of recipes/cpu.yaml. On CUDA they are those of recipes/pointer.yaml
at their true size with random weights, which needs no network and 20 GB of disk.

    python tools/benchmark.py [train] [decode] [scene] [build] [key=value ...] [--json]
"""

import argparse
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from benchmarks import build, decode, scene, train
from benchmarks.race import Figures, Race, apart
from benchmarks.workload import Workload

from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing
from navgpt_lite.terminal import log

PARTS = {"train": train, "decode": decode, "scene": scene, "build": build}
MARK = "<!-- figures -->"
TILES = 128 if torch.cuda.is_available() else 32


def as_markdown(parts: list[Figures], cpu_time: bool) -> Iterator[str]:
    on_card = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if on_card else f"{torch.get_num_threads()} CPU thread(s)"
    yield f"{'Processor' if cpu_time else 'Wall-clock'} time on {device}.\n"
    yield "| Part | Rival | Median s | Range s | Peak GiB |\n|---|---|--:|--:|--:|"
    for part in parts:
        for name, run in part["rivals"].items():
            times = f"{run['seconds']:.2f} | {run['fastest']:.2f} to {run['slowest']:.2f}"
            yield f"| {part['part']} | {name} | {times} | {run['peak_gib']:.2f} |"
    yield "\n| Part | Figure | Value |\n|---|---|---|"
    for part in parts:
        for key, value in part.items():
            if key not in ("part", "rivals"):
                yield f"| {part['part']} | `{key}` | {_as_text(value)} |"


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_as_text(one)}" for name, one in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="PART | key=value", help="default: every part")
    add("--data", metavar="DIR", help="take the tiles from this dataset; default: synthetic")
    add("--model", metavar="MODEL", help="a pointer to map with; default: one trained in seconds")
    add(
        "--scene",
        type=Path,
        metavar="IMAGE",
        help="an image whose corner is mapped; default: synthetic",
    )
    add("--tiles", type=int, default=TILES, help=f"how many to train on; default: {TILES}")
    add("--rounds", type=int, default=3, help="runs of each rival; default: 3")
    add("--into", type=Path, metavar="PAGE", help="also replace the tables in this Markdown page")
    add("--cpu-time", action="store_true", help="count processor time, for a busy machine")
    add("--json", action="store_true", help="print one object for each part")
    args = parser.parse_intermixed_args(argv)
    overrides = tuple(word for word in args.words if "=" in word)
    names = [word for word in args.words if "=" not in word] or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}: choose among {', '.join(PARTS)}")
    if min(args.tiles, args.rounds) < 1:
        parser.error("--tiles and --rounds are 1 or more")
    for path in filter(None, (args.scene, args.into)):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if args.into and args.into.read_text(encoding="utf-8").count(MARK) != 2:
        parser.error(f"{args.into} needs {MARK} before and after its tables")

    parts = []
    with tempfile.TemporaryDirectory(prefix="benchmark-") as root:
        workload = Workload(Path(root), args.tiles, overrides, args.data, args.model, args.scene)
        apart(workload.prepare)
        for name in names:
            log.info(name)
            figures = PARTS[name].measure(workload, Race(args.rounds, args.cpu_time))
            parts.append({"part": name} | figures)
            if args.json:
                print(json.dumps(parts[-1]), flush=True)
    tables = "\n".join(as_markdown(parts, args.cpu_time))
    if not args.json:
        print(tables)
    if args.into:
        before, _, after = args.into.read_text(encoding="utf-8").split(MARK)
        with replacing(args.into) as draft:
            draft.write_text(MARK.join([before, f"\n\n{tables}\n\n", after]), encoding="utf-8")
    return 0


if __name__ == "__main__":
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    try:
        raise SystemExit(main())
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
