"""`navgpt-lite NAME`: finds the command, runs it, and turns a user's mistake into a message.

A command is a module with a docstring, `add_arguments(parser)` and `run(args)`. It imports
heavy libraries inside `run`, so that `--help` is instant.
"""

import argparse
import atexit
import gc
import importlib
import logging
import re
import sys
from importlib.metadata import version

from navgpt_lite.errors import UserError, naming_keywords
from navgpt_lite.processes import tune_process

NUMBERS = re.compile(r"-[\d.]+(,[-\d.]+)+")
COMMANDS = "build", "train", "evaluate", "predict", "review", "score", "chat", "merge", "push"


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] not in COMMANDS:  # --help, --version or a mistake, each of which exits
        parser = argparse.ArgumentParser("navgpt-lite", description="Roads from aerial imagery.")
        release = f"%(prog)s {version('navgpt_lite')}"
        parser.add_argument("--version", action="version", version=release)
        commands = parser.add_subparsers(required=True, metavar="COMMAND")
        for name in COMMANDS:
            about = importlib.import_module(f"navgpt_lite.{name}").__doc__ or ""
            commands.add_parser(name, help=about.partition("\n")[0])
        parser.parse_args(argv)
    return run_command(argv[0], argv[1:])


def run_command(name: str, argv: list[str] | None = None) -> int:
    """Run one command and return its exit status."""
    command = importlib.import_module(f"navgpt_lite.{name}")
    parser = argparse.ArgumentParser(f"navgpt-lite {name}", description=command.__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    command.add_arguments(parser)
    # argparse takes a list of numbers that starts with a minus, as in --aoi, for a flag.
    given = sys.argv[1:] if argv is None else argv
    args = parser.parse_intermixed_args([f" {a}" if NUMBERS.fullmatch(a) else a for a in given])

    # Else the collector walks torch's and transformers' objects for seconds, and again at exit.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    tune_process()
    log, handler = logging.getLogger("navgpt_lite"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with naming_keywords():
            command.run(args)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
    return 0
