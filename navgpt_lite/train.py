"""Train an adapter from a recipe. The same command resumes an interrupted run.

examples:
  navgpt-lite train quickstart
  navgpt-lite train recipes/cpu.yaml data.path=tiles train.max_minutes=10
  navgpt-lite train coords data.path=tiles --dry-run
"""

import argparse
import os

from navgpt_lite.cli import run_command
from navgpt_lite.recipe import bundled_recipes, load_recipe
from navgpt_lite.terminal import command_line
from navgpt_lite.training.folder import check_folder

USEFUL_F1 = 0.3
NAMES = {"f1": "F1", "apls": "APLS", "presence_accuracy": "presence"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help=f"a YAML file, or one of: {', '.join(bundled_recipes())}")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="replaces a key of the recipe"
    )
    parser.add_argument("--dry-run", action="store_true", help="show sizes; fetch no weights")


def run(args: argparse.Namespace) -> None:
    # Both can refuse before torch, which takes seconds to import.
    recipe = load_recipe(args.recipe, args.overrides)
    if not args.dry_run:
        check_folder(recipe)

    from navgpt_lite.training.loop import clock
    from navgpt_lite.training.run import dry_run, train_model

    if args.dry_run:
        print(dry_run(recipe))
        return
    result = train_model(recipe)
    if os.environ.get("RANK", "0") != "0":
        return
    model = result.output
    print(f"Trained {result.steps:,} steps in {clock(result.seconds)}. The model is in {model}")
    if result.validation_loss is None:
        print("The dataset has no validation split, so it holds the last step's weights.")
    else:
        print(f"Best validation loss: {result.validation_loss:.3f}, at step {result.best_step:,}")
        print(f"On validation tiles: {_listed(result.validation_scores)}")
    if result.starting_scores:
        print(f"The starting model, on the same tiles: {_listed(result.starting_scores)}")
    if result.validation_scores.get("f1", 1) < USEFUL_F1:
        print(
            "This model draws few of the roads, so it is not ready to map with. Check the "
            "dataset's contact sheet, and train for more steps or on more tiles."
        )
    if result.url:
        print(f"Pushed to {result.url}")
    if "test" in result.dataset.splits:
        print("Next:", command_line("evaluate", model, "--data", result.dataset.name))
    else:
        print("Next:", command_line("predict", model, "IMAGE", "--out", "roads.geojson"))


def _listed(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {scores[key]:.2f}" for key, name in NAMES.items() if key in scores)


if __name__ == "__main__":
    raise SystemExit(run_command("train"))
