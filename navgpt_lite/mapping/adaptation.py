"""Adapting a model to the user's imagery, with the user's own map as its labels.

Training on a map teaches a model the map's gaps too. So it goes in short rounds, and before each
the model's own sure proposals fill those gaps (self-training). Some known roads are hidden, and so
are treated exactly as the missing ones are. A round is kept if it finds them better than the given
model, and no worse than the last round.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import shapely
from PIL import Image

from navgpt_lite.adapters.adapter import SavedModel, load_model, save_adapter
from navgpt_lite.dataset.scenes import SYMMETRIES, dihedral_pixels, tile_roads
from navgpt_lite.dataset.storage import Row, make_row, open_dataset, write_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.files import cache_folder, replacing
from navgpt_lite.mapping.check import (
    Plot,
    SceneLabels,
    Trial,
    has_enough_hidden,
    metres_beside,
    run_trial,
    sample_plots,
)
from navgpt_lite.model.hub import MANIFEST
from navgpt_lite.model.pointer.head import PointerHead
from navgpt_lite.recipe import DataRecipe, Recipe, TrainRecipe
from navgpt_lite.roads.geometry import length, to_pieces, to_shapely
from navgpt_lite.roads.types import Predictor, Road, Roads, Sample, lines_of
from navgpt_lite.terminal import log
from navgpt_lite.training.folder import claim_folder
from navgpt_lite.training.loop import Trainer
from navgpt_lite.training.plan import Plan
from navgpt_lite.training.run import ready_to_train, with_pseudo_labels

# The label rates that are tried after each round. The lower, the more readily a model draws.
ROUNDS = (0.8,), (0.95, 0.8, 0.68)
TRAINING = TrainRecipe(max_steps=78, batch_size=4, save_every=20, pseudo_labels=False)
PLOTS, ROADLESS_PLOTS = 18, 6
ANYWHERE_SHARE = 0.25  # of the tiles; the others lie around a known road
HIDDEN_SHARE = 1 / 6
MIN_LEARNED_M = 3000
MIN_GAIN = 1.1  # scores nearer than this ratio may differ by chance
MIN_SCORE = 0.01  # a model that scores less is of no use, however blind the given one is
CALIBRATION = 1.4, -0.6, -0.6  # as in `mapper`; fitted on models adapted to Dubai training scenes
NO_BETTER = "no-better"  # a file that saves trying again

OnStep = Callable[[float], object]  # told the share that is done, and may raise to stop


def adapt(
    model: Predictor,
    labels: Sequence[SceneLabels],
    output: Path | None = None,
    on_step: OnStep = lambda share_done: None,
) -> tuple[Path, float]:
    """Return the adapter's folder, and the share of the hidden roads that it finds.

    The folder is `output` with a digest of all that is learned from, so that the same call finds
    it again or resumes, and no other call replaces it. Without `output` it is in the cache.
    Raises `UserError` if the map teaches the model nothing.
    """
    plots = sample_plots(labels, HIDDEN_SHARE, PLOTS)
    known_m = sum(plot.pixel_m * length(line) for plot in plots for line in plot.shown)
    if known_m < MIN_LEARNED_M or not has_enough_hidden(plots):
        raise UserError(
            "the map is too small or too sparse to learn from: that takes about "
            f"{MIN_LEARNED_M // 1000} km of roads and some dozens of junctions on the imagery."
        )
    # Else shores and field edges, far from any road, would be neither taught nor counted as wrong.
    plots += sample_plots(labels, 0, ROADLESS_PLOTS, with_roads=False)
    key = _digest(model, plots)
    work = cache_folder() / "adaptation" / key
    folder = output.with_name(f"{output.name}-{key}") if output else work / "adapter"
    if not (folder.exists() or (work / NO_BETTER).exists()):
        log.info("Adapting the model to the known roads.")
        _train_rounds(model, plots, work, folder, on_step)
    if not folder.exists():
        raise UserError("learning from the map did not make the model better.")
    return folder, SavedModel.open(folder).manifest.training["hidden_recall"]


def _train_rounds(
    model: Predictor, plots: list[Plot], work: Path, out: Path, on_step: OnStep
) -> None:
    """Write the best round's adapter to `out`, if that is better than the given `model`."""
    trial, best, parent = run_trial(model, plots), None, Path(model.source or "").name
    to_beat = MIN_GAIN * max(trial.score, MIN_SCORE)

    def report(rounds_done: int, share: float) -> None:
        on_step((rounds_done + share) / len(ROUNDS))

    for number, rates in enumerate(ROUNDS):
        data, output = work / f"data-{number}", work / f"round-{number}"
        if not data.exists():
            write_dataset(data, model.tile, _crops(model, plots, trial.proposed, number))
        if (output / MANIFEST).exists():
            trial = run_trial(model := load_model(output), plots)
        else:
            model, trial = _train(model, data, output, plots, rates, partial(report, number))
        log.info(f"Round {number + 1} finds {trial.recall:.0%} of the hidden roads.")
        if trial.score > to_beat:
            best = SavedModel.open(output), trial.recall
            to_beat = max(to_beat, trial.score / MIN_GAIN)
        elif best:
            break
    if best:
        saved, recall = best
        with replacing(out) as draft:
            draft.mkdir()
            for name in saved.manifest.files:
                shutil.copy(saved.repo.folder / name, draft)
            record = {
                "model": saved.manifest.model.model_copy(update={"start_from": parent}),
                "training": saved.manifest.training
                | {"hidden_recall": recall, "calibration": CALIBRATION},
            }
            (draft / MANIFEST).write_text(saved.manifest.model_copy(update=record).text(), "utf-8")
    else:
        (work / NO_BETTER).touch()
    for scratch in [*work.glob("data-*"), *work.glob("round-*")]:
        shutil.rmtree(scratch)


def _train(
    start: Predictor,
    data: Path,
    output: Path,
    plots: list[Plot],
    rates: Sequence[float],
    on_step: OnStep,
) -> tuple[Predictor, Trial]:
    """Train one round, and save it with the label rate that suits the hidden roads best."""
    recipe = Recipe(
        output=output,
        model=start.recipe.model_copy(update={"start_from": start.source}),
        data=DataRecipe(path=str(data)),
        train=TRAINING,
    )
    with claim_folder(recipe):
        plan = Plan(recipe, dataset := open_dataset(data))
        with ready_to_train(plan) as model:
            Trainer(model, plan).fit(on_step)
            head, trials = cast(PointerHead, model.head), {}
            for rate in rates:
                head.set_label_rate(rate)
                trials[rate] = run_trial(model, plots)
        head.set_label_rate(rate := max(trials, key=lambda rate: trials[rate].score))
        record = {"train": TRAINING.model_dump(), "provenance": dataset.provenance}
        save_adapter(model, output, record)
    model.source = str(output)
    return model, trials[rate]


def _crops(
    model: Predictor, plots: list[Plot], proposed: list[Roads], seed: int
) -> Iterator[tuple[str, Row]]:
    """Yield a tile for each place in a batch, most of them around a random point of a road."""
    labels, size_px = [], model.tile.size_px
    for plot, roads in zip(plots, proposed, strict=True):
        roads = [r for r in roads if not metres_beside([r.line], plot.rejected, plot.pixel_m)]
        labels.append(lines_of(with_pseudo_labels(model, list(map(Road, plot.shown)), roads)))
    points = [to_pieces(plot.shown, size_px / 16)[0].mean(axis=1) for plot in plots]
    counts, rng = np.array(list(map(len, points))), np.random.default_rng(seed)
    count = TRAINING.batch_size * (TRAINING.max_steps or 0)
    places = [plot.scene.provenance for plot in plots]
    for number in range(count):
        anywhere = rng.random() < ANYWHERE_SHARE
        at = rng.choice(len(plots), p=None if anywhere else counts / counts.sum())
        image, symmetry = plots[at].image, int(rng.integers(SYMMETRIES))
        point = rng.uniform(0, image.size) if anywhere else rng.choice(points[at])
        corner = point - rng.uniform(0, size_px, 2)
        x, y = corner.clip(0, np.subtract(image.size, size_px).clip(0)).astype(int).tolist()
        tile = Image.new("RGB", (size_px, size_px))
        tile.paste(image, (-x, -y), image)
        sample = Sample(tile_roads(labels[at], x, y, symmetry, size_px, []))
        row = make_row(str(number), dihedral_pixels(np.array(tile), symmetry), sample, "")
        yield "train", row | {"provenance": places[at]}


def _digest(model: Predictor, plots: list[Plot]) -> str:
    digest = hashlib.sha256(repr((model.fingerprint, TRAINING)).encode())
    for plot in plots:
        lines = to_shapely([*plot.shown, *plot.hidden, *plot.rejected])
        digest.update(b"".join([plot.image.tobytes(), *shapely.to_wkb(lines)]))
    return digest.hexdigest()[:8]
