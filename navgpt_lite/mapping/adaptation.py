"""Adapting a model to the user's imagery, with the user's own map as its labels.

Training on a map teaches a model the map's gaps too. So it goes in short rounds, and before each
the model's own sure proposals fill those gaps (self-training). Some known roads are hidden, and so
are treated exactly as the missing ones are. A round is kept if it finds them better than the given
model, and no worse than the last round.
"""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import shapely
from PIL import Image

from navgpt_lite.adapters.adapter import SavedModel, load_model, save_adapter
from navgpt_lite.dataset.scenes import SYMMETRIES, dihedral_pixels, tile_roads
from navgpt_lite.dataset.storage import Row, make_row, open_dataset, write_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.files import cache_folder, replacing
from navgpt_lite.mapping import check
from navgpt_lite.mapping.check import Plot, SceneLabels, Trial, run_trial, sample_plots
from navgpt_lite.mapping.mapper import OnStep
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


def adapt(
    model: Predictor,
    labels: Sequence[SceneLabels],
    output: Path | None = None,
    on_step: OnStep = lambda share_done: None,
) -> tuple[Path, float]:
    """Return the adapter's folder, and the share of the hidden roads that it finds.

    The folder is beside `output`, or else in the cache. Its name has a digest of all that is
    learned from, so that the same call finds it again or resumes, and no other call replaces it.
    Raises `UserError` if the map teaches the model nothing.
    """
    plots = sample_plots(labels, HIDDEN_SHARE, PLOTS)
    known_m = sum(plot.pixel_m * length(line) for plot in plots for line in plot.shown)
    if known_m < MIN_LEARNED_M or not check.has_enough_hidden(plots):
        raise UserError(
            "the map is too small or too sparse to learn from: that takes about "
            f"{MIN_LEARNED_M // 1000} km of roads and some dozens of junctions on the imagery."
        )
    # Else shores and field edges, far from any road, would be neither taught nor counted as wrong.
    plots += sample_plots(labels, 0, ROADLESS_PLOTS, with_roads=False)
    key = _digest(model, plots)
    work = cache_folder() / "adaptation" / key
    folder = output.with_name(f"adapter-{key}") if output else work / "adapter"
    if not (folder.exists() or (work / NO_BETTER).exists()):
        log.info("Adapting the model to the known roads.")
        if best := _train_rounds(model, plots, work / "rounds", on_step):
            with replacing(folder) as draft:
                shutil.copytree(best, draft)
        else:
            (work / NO_BETTER).touch()
        shutil.rmtree(work / "rounds")
    if not folder.exists():
        raise UserError("learning from the map did not make the model better.")
    return folder, SavedModel.open(folder).manifest.training["hidden_recall"]


def _train_rounds(given: Predictor, plots: list[Plot], work: Path, on_step: OnStep) -> Path | None:
    """Return the best round's adapter, if that is better than the `given` model."""
    trial, best = run_trial(given, plots), None
    to_beat = MIN_GAIN * max(trial.score, MIN_SCORE)
    for number in range(len(ROUNDS)):
        data, adapter = work / f"data-{number}", work / f"adapter-{number}"
        if not data.exists():
            write_dataset(data, given.tile, _crops(given, plots, trial.proposed, number))
        if (adapter / MANIFEST).exists():
            model = load_model(adapter)
            model.manifest = given.manifest  # so its proposals are rated as before the interruption
            trial = run_trial(model, plots)
        else:
            trial = _train(given, plots, work, number, on_step)
        log.info(f"Round {number + 1} finds {trial.recall:.0%} of the hidden roads.")
        if trial.score > to_beat:
            best, to_beat = adapter, max(to_beat, trial.score / MIN_GAIN)
        elif best:
            break
    return best


def _train(given: Predictor, plots: list[Plot], work: Path, number: int, on_step: OnStep) -> Trial:
    """Train one round, and save it with the label rate that suits the hidden roads best."""
    start = str(work / f"adapter-{number - 1}") if number else given.source
    continued, data = given.recipe.model_copy(update={"start_from": start}), work / f"data-{number}"
    tiles, output = DataRecipe(path=str(data)), work / f"run-{number}"
    with claim_folder(recipe := Recipe(output=output, model=continued, data=tiles, train=TRAINING)):
        plan = Plan(recipe, dataset := open_dataset(data))
        with ready_to_train(plan) as model:
            Trainer(model, plan).fit(lambda share: on_step((number + share) / len(ROUNDS)))
            head, trials = cast(PointerHead, model.head), {}
            for rate in ROUNDS[number]:
                head.set_label_rate(rate)
                trials[rate] = run_trial(model, plots)
        head.set_label_rate(rate := max(trials, key=lambda rate: trials[rate].score))
        model.recipe = model.recipe.model_copy(update={"start_from": given.source})
        record: dict[str, Any] = {"train": TRAINING.model_dump(), "provenance": dataset.provenance}
        record |= {"hidden_recall": trials[rate].recall, "calibration": CALIBRATION}
        save_adapter(model, work / f"adapter-{number}", record)
    return trials[rate]


def _crops(
    model: Predictor, plots: list[Plot], proposed: list[Roads], seed: int
) -> Iterator[tuple[str, Row]]:
    """Yield a tile for each place in a batch, most of them around a random point of a road."""
    labels, size_px = [], model.tile.size_px
    for plot, roads in zip(plots, proposed, strict=True):
        new = [r for r in roads if not check.metres_beside([r.line], plot.rejected, plot.pixel_m)]
        labels.append(lines_of(with_pseudo_labels(model, list(map(Road, plot.shown)), new)))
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
