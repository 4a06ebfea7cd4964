"""Train an adapter from a recipe. The same command resumes an interrupted run.

examples:
  navgpt-lite train quickstart
  navgpt-lite train recipes/cpu.yaml data.path=tiles train.max_minutes=10
  navgpt-lite train coords data.path=tiles --dry-run
"""

import argparse
import os
import shlex

from navgpt_lite.cli import run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="a YAML file, or the name of a bundled recipe")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="replaces a key of the recipe"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="show sizes, steps and memory without fetching weights or training",
    )


def run(args: argparse.Namespace) -> None:
    from navgpt_lite.recipe_file import load_recipe
    from navgpt_lite.training.folder import check_folder

    # Both can refuse before torch, which takes seconds to import.
    recipe = load_recipe(args.recipe, args.overrides)
    if not args.dry_run:
        check_folder(recipe)

    from navgpt_lite.training.monitor import clock
    from navgpt_lite.training.run import dry_run, train_model

    if args.dry_run:
        print(dry_run(recipe))
        return
    result = train_model(recipe)
    if os.environ.get("RANK", "0") != "0":
        return
    model = shlex.quote(str(result.output))
    print(f"Trained {result.steps:,} steps in {clock(result.seconds)}. The model is in {model}")
    if result.validation_loss is None:
        print("The dataset has no validation split, so it holds the last step's weights.")
    else:
        print(f"Best validation loss: {result.validation_loss:.3f}, at step {result.best_step:,}")
    if result.url:
        print(f"Pushed to {result.url}")
    if "test" in result.dataset.splits:
        print(f"Next: navgpt-lite evaluate {model} --data {shlex.quote(result.dataset.name)}")
    else:
        print(f"Next: navgpt-lite predict {model} IMAGE --out roads.geojson")


if __name__ == "__main__":
    raise SystemExit(run_command("train"))
