"""A whole run: from a recipe to a folder that is a model."""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from more_itertools import chunked

from navgpt_lite.adapters.adapter import save_adapter
from navgpt_lite.adapters.publish import check_push
from navgpt_lite.dataset import massachusetts
from navgpt_lite.dataset.storage import SPLITS, TileDataset, Tiles, is_massachusetts, open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.evaluation.evaluation import evaluate_and_push
from navgpt_lite.metrics import pool, tally_roads
from navgpt_lite.model.road_model import RoadModel, is_out_of_memory
from navgpt_lite.recipe import Recipe, load_recipe
from navgpt_lite.roads.conflation import KnownLines, as_one_network, conflate
from navgpt_lite.roads.types import LabelSpec, Predictor, Prompt, Road, Sample, TileSpec, lines_of
from navgpt_lite.terminal import log, track
from navgpt_lite.training.batches import TileReader, make_room, stack
from navgpt_lite.training.folder import check_inputs, claim_folder, pin_bases
from navgpt_lite.training.loop import Trainer, start_accelerator
from navgpt_lite.training.plan import Plan, starting_model

BATCH_TILES = 32  # drawn at once, to score the saved model
SYNTHETIC = "synthetic"
PSEUDO_LABEL_CONFIDENCE = 0.5
LABEL_ERROR_SHARE = 6 / 224  # of a tile's side: how far from its road a label may lie


@dataclass(frozen=True)
class TrainingResult:
    output: Path
    dataset: TileDataset  # of several, the first that has a test split
    steps: int
    seconds: float
    best_step: int | None  # the step whose weights were saved; None without a validation split
    validation_loss: float | None
    validation_scores: dict[str, float]  # of what the saved model draws; empty without that split
    starting_scores: dict[str, float]  # likewise of `model.start_from`, on the same tiles
    url: str | None  # where it was pushed


def train_model(recipe: Recipe | str | Path, *overrides: str) -> TrainingResult:
    """Train an adapter into the recipe's `output`, resuming an interrupted run there.

    `recipe` may be a file or a bundled name, and `overrides` are `key=value`.
    """
    recipe = load_recipe(recipe, overrides)
    accelerator = start_accelerator(recipe.output)
    is_main = accelerator.is_main_process
    if recipe.train.batch_size < accelerator.num_processes:
        raise UserError(
            f"train.batch_size is {recipe.train.batch_size}, too few tiles to share among "
            f"{accelerator.num_processes} processes. Raise it."
        )
    _check_names(pin_bases(recipe))  # before the output is made
    with claim_folder(recipe) if is_main else nullcontext():
        with accelerator.main_process_first():
            datasets = [_open_data(name, recipe.output) for name in recipe.data.names]
            plan = Plan(pin_bases(recipe), *datasets)
            if is_main:
                check_inputs(recipe.output, plan.inputs)
                log.info(plan)
        with ready_to_train(plan) as model:
            validate = partial(score_drawings, model, plan.held_out)
            # A model that is trained further is scored on the same tiles before and after.
            same = plan.schedule.validated() if recipe.model.start_from and is_main else []
            before = validate(same)
            done = Trainer(model, plan).fit()
            scores = validate(same or plan.schedule.validated(done.step)) if is_main else {}
        if is_main:
            training = recipe.model_dump(mode="json", include={"seed", "train"}) | {
                "tiles": plan.schedule.tiles,
                "steps": done.step,
                "validation_loss": done.best_validation_loss,
                "validation_scores": scores,
                "provenance": sorted({place for one in datasets for place in one.provenance}),
            }
            save_adapter(model, recipe.output, training)
    del model, validate  # before a push loads the saved copy
    accelerator.end_training()
    dataset = next((one for one in datasets if "test" in one.splits), datasets[0])
    url = None
    if recipe.push.repo and is_main:
        log.info(f"Saved {recipe.output}. If pushing it fails, try again with `navgpt-lite push`.")
        gc.collect()
        data = dataset.name if "test" in dataset.splits else None
        url = evaluate_and_push(recipe.output, recipe.push.repo, recipe.push.public, data)
    progress = done.step, done.seconds, done.best_step, done.best_validation_loss
    return TrainingResult(recipe.output, dataset, *progress, scores, before, url)


def dry_run(recipe: Recipe) -> Plan:
    """Return what `train_model` would do, fetching no weights and leaving no output."""
    _check_names(recipe)
    for name in filter(is_massachusetts, recipe.data.names):
        massachusetts.split_folders(name, SPLITS, fetch=False)
    with tempfile.TemporaryDirectory() as scratch:
        return Plan(recipe, *(_open_data(name, Path(scratch)) for name in recipe.data.names))


def _check_names(recipe: Recipe) -> None:
    """Try all that the recipe names, before any dataset is generated or fetched."""
    if recipe.push.repo:
        check_push(recipe.model, recipe.push.repo, recipe.push.public)
    for name in recipe.data.names:
        if name == SYNTHETIC or is_massachusetts(name):
            starting_model(recipe.model, TileDataset(name, TileSpec(), LabelSpec(), {}))(False)
        else:
            open_dataset(name)


def _open_data(name: str, output: Path) -> TileDataset:
    if name == SYNTHETIC and not (output / "data").exists():
        from navgpt_lite.dataset.synthetic import synthetic_dataset  # imports GDAL

        synthetic_dataset(output / "data")
    return open_dataset(output / "data" if name == SYNTHETIC else name)


@contextmanager
def ready_to_train(plan: Plan) -> Iterator[RoadModel]:
    """Yield the model, with its features cached. Running out of memory becomes advice."""
    try:
        make_room(plan.uncached_bytes())
        for cache, tiles in plan.caches:
            cache.fill(tiles)
        plan.model.encoder.release()
        torch.manual_seed(plan.recipe.seed)
        model = plan.make_model(True)
        if plan.pseudo_labels:
            add_pseudo_labels(model, plan.train.tiles, plan.schedule.visited())
        model.head.prepare(plan.train.tiles.samples)
        if plan.memory.recompute:
            model.lm.checkpoint_activations(plan.memory.micro_tokens)
        yield model
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(f"training ran out of memory. {plan.memory_advice()}") from None
        raise


def add_pseudo_labels(model: RoadModel, tiles: Tiles, indices: Sequence[int]) -> None:
    samples = tiles.samples
    for some in track(list(chunked(indices, model.tile.batch_tiles)), "Finding unlabelled roads"):
        prompts = [Prompt(lines_of(samples[index].roads)) for index in some]
        for index, drawn in zip(some, model.draw(map(tiles.image, some), prompts), strict=True):
            samples[index] = Sample(with_pseudo_labels(model, samples[index].roads, drawn.roads))
    model.encoder.release()


def with_pseudo_labels(model: Predictor, labels: list[Road], proposed: list[Road]) -> list[Road]:
    """Return `labels`, joined by the `proposed` roads that `model` is sure they lack.

    Else training on an incomplete map would teach it to overlook the very roads that are wanted.
    """
    sure = [Road(road.line) for road in proposed if road.confidence > PSEUDO_LABEL_CONFIDENCE]
    known = KnownLines(labels, LABEL_ERROR_SHARE * model.tile.size_px)
    new = conflate(sure, known, model.labels.overpasses).roads
    return list(chain(*as_one_network(new, labels)))


def score_drawings(
    model: RoadModel, reader: TileReader | None, tiles: Sequence[int]
) -> dict[str, float]:
    """Return the share of tiles rightly said to have a road or none, and the roads' scores."""
    if not (reader and tiles):
        return {}
    rng, pixel_m = np.random.default_rng(0), model.tile.resolution_m or 1.0
    right, tallies = [], []
    for some in track(list(chunked(tiles, BATCH_TILES)), "Drawing validation tiles"):
        samples, rows = zip(*(reader.read(index, rng) for index in some), strict=True)
        for truth, answer in zip(samples, model.decode(stack(rows)), strict=True):
            right.append(truth.has_road == bool(answer.roads or answer.unlocated))
            sides = ([road.line * pixel_m for road in side.roads] for side in (truth, answer))
            tallies.append(tally_roads(*sides))
    total = pool(tallies)
    geometry = total.scores()._asdict() if model.recipe.task == "coords" and total.true_m else {}
    return {"presence_accuracy": float(np.mean(right)), **geometry}
