"""A model's answers on a split, scored as the paper does and by their geometry."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from navgpt_lite.adapters.adapter import load_model
from navgpt_lite.adapters.publish import check_push, push_model
from navgpt_lite.dataset.storage import Tiles, is_massachusetts, open_dataset
from navgpt_lite.errors import UserError, naming_keywords
from navgpt_lite.metrics import (
    RESAMPLES,
    SCORE_NAMES,
    TOLERANCE_M,
    Agreement,
    Tally,
    attribute_answers,
    crossing_answers,
    tally_roads,
)
from navgpt_lite.roads.types import LabelSpec, Prediction, Predictor, Roads, lines_of
from navgpt_lite.terminal import counted, log, track

MAX_SCALE_RATIO = 1.67  # the zoom that `build` takes from a service may be this much finer
MIN_ROAD_TILES, MIN_EMPTY_TILES = 30, 10  # with fewer, the intervals understate the doubt
UNREADABLE = -1  # in place of the count of an answer that does not parse, which is always wrong

NAMES = {
    **SCORE_NAMES,
    "presence_accuracy": "Presence",
    "count_class_accuracy": "One road or several",
    "count_accuracy": "Exact count",
    "parse_rate": "Answers that parse",
    "truncated_rate": "Answers cut short",
}


@dataclass(frozen=True)
class Confusion:
    """One of the paper's tables: a row of tiles for each truth, a column for each answer."""

    title: str
    truths: list[str]
    answers: list[str]
    tiles: list[list[int]]


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Each tile's truth and answer. A score that the captions cannot give is None."""

    tiles: Tiles
    predictions: list[Prediction]
    resolution_m: float | None  # None: unknown, and a pixel counts as a metre
    labels: LabelSpec

    @property
    def unit(self) -> str:
        return "m" if self.resolution_m else "px"

    @cached_property
    def true_counts(self) -> NDArray[np.int_]:
        """Each tile's number of roads. "Found a road" counts as one."""
        return np.array([len(one.roads) + one.unlocated for one in self.tiles.samples])

    @cached_property
    def counts(self) -> NDArray[np.int_]:
        """The same for the answers. One that is cut short before its first road is UNREADABLE."""
        counts = [len(one.roads) + one.unlocated for one in self.predictions]
        return np.where(
            self._truncated & [one.unlocated for one in self.predictions], UNREADABLE, counts
        )

    @cached_property
    def tallies(self) -> NDArray[np.float64] | None:
        """A row of `Tally`'s fields for each tile; None without coordinates."""
        answers = [one.unlocated for one in self.predictions if one.complete]
        if any(answers) or any(one.unlocated for one in self.tiles.samples):
            return None
        return np.array(
            [tally_roads(*map(lines_of, pair)) for pair in track(self._roads, "Scoring")]
        )

    @cached_property
    def scores(self) -> dict[str, float | None]:
        return self._scores(np.arange(len(self.counts)))

    @cached_property
    def constant(self) -> dict[str, float | None]:
        """What giving every tile the best single answer would score."""
        truths = self._classes(self.true_counts, self.counts)
        return {
            key: float(np.bincount(truth).max() / len(truth)) if len(truth) else None
            for key, (truth, _) in truths.items()
        }

    @cached_property
    def intervals(self) -> dict[str, list[float]]:
        """The 95% bootstrap interval of each score, over tiles."""
        rng, size = np.random.default_rng(0), len(self.counts)
        draws = [self._scores(rng.integers(size, size=size)) for _ in range(RESAMPLES)]
        return {
            key: np.nanpercentile(np.array([d[key] for d in draws], float), [2.5, 97.5]).tolist()
            for key, score in self.scores.items()
            if score is not None
        }

    @cached_property
    def attributes(self) -> dict[str, Agreement]:
        """By length, each attribute that both the labels and the model state."""
        stated = {name for _, drawn in self._roads for road in drawn for name in road.attributes}
        found = {
            name: Agreement.of([attribute_answers(t, d, name) for t, d in self._roads])
            for name in sorted(stated)
        }
        return {name: agreement for name, agreement in found.items() if agreement}

    @cached_property
    def crossings(self) -> Agreement | None:
        """The crossings rightly joined or left apart, if the labels can tell."""
        pairs = self._roads if self.labels.overpasses else []
        return Agreement.of([crossing_answers(*map(lines_of, pair)) for pair in pairs])

    @property
    def agreements(self) -> list[tuple[str, Agreement, str]]:
        """Each of those with its title, and how much it rests on."""
        rows = [(name, one, self.unit) for name, one in self.attributes.items()]
        rows += [("Joined or apart", self.crossings, "crossings")] if self.crossings else []
        return [(name, a, f"{a.drawn:.0%} of {a.total:,.0f} {unit}") for name, a, unit in rows]

    @cached_property
    def tables(self) -> dict[str, Confusion]:
        """The paper's tables, by the score that each one gives."""
        labels = {
            "presence_accuracy": ("Table 1: is there a road?", ["Road", "No road"]),
            "count_class_accuracy": ("Table 2: one or several?", ["1 road", "2+ roads"]),
        }
        classes, tables = self._classes(self.true_counts, self.counts), {}
        for key, (title, truths) in labels.items():
            truth, answer = classes[key]
            if len(truth):
                tiles = np.zeros((2, 3 if UNREADABLE in answer else 2), int)
                np.add.at(tiles, (truth, answer), 1)
                answers = [*truths, "Unreadable"][: tiles.shape[1]]
                tables[key] = Confusion(title, truths, answers, tiles.tolist())
        return tables

    @property
    def note(self) -> str:
        """What a reader must know about the geometric scores."""
        if self.tallies is None:
            return "Counts and geometry are not scored: the data or the model gives no coordinates."
        tolerance = f"Centerlines match within {TOLERANCE_M:g} {self.unit}."
        return (
            tolerance
            if self.unit == "m"
            else f"{tolerance} With no known scale, a pixel counts as 1 m."
        )

    @property
    def warnings(self) -> list[str]:
        """The reasons to doubt the scores."""
        found, with_roads = [], int(np.count_nonzero(self.true_counts))
        if with_roads < MIN_ROAD_TILES:
            found.append(
                f"The truth has roads on only {counted(with_roads, 'tile')}, too few to tell how "
                f"good the model is. Score it on at least {MIN_ROAD_TILES}."
            )
        elif (empty := len(self.tiles) - with_roads) < MIN_EMPTY_TILES:
            found.append(
                f"With {counted(empty, 'empty tile')}, presence says little: too few to tell."
            )
        if not self.labels.complete:
            found.append(
                "The truth may be incomplete, as it was built without --complete. A real road that "
                "it lacks counts as a mistake, so the model may be better than it scores."
            )
        return found

    def as_dict(self) -> dict[str, Any]:
        """Return what `evaluate --json` prints."""
        return {
            "tiles": len(self.counts),
            "unit": self.unit,
            **self.scores,
            "attributes": {name: asdict(one) for name, one in self.attributes.items()},
            "crossings": self.crossings and asdict(self.crossings),
            "constant": self.constant,
            "intervals": self.intervals,
            "tables": {key: table.tiles for key, table in self.tables.items()},
            "warnings": self.warnings,
        }

    def __repr__(self) -> str:
        scores = [f"{key}={score:.3f}" for key, score in self.scores.items() if score is not None]
        return f"Evaluation({', '.join(scores)})"

    def _scores(self, rows: NDArray[np.intp]) -> dict[str, float | None]:
        scores: dict[str, float | None] = dict.fromkeys(NAMES)
        counts = self.counts[rows]
        for key, (truth, answer) in self._classes(self.true_counts[rows], counts).items():
            scores[key] = float(np.mean(truth == answer)) if len(truth) else None
        if self.tallies is not None and self.tallies[rows].any():
            scores |= Tally(*self.tallies[rows].sum(axis=0)).scores()._asdict()
        scores["parse_rate"] = float(np.mean(counts != UNREADABLE))
        scores["truncated_rate"] = float(np.mean(self._truncated[rows]))
        return scores

    @cached_property
    def _roads(self) -> list[tuple[Roads, ...]]:
        """Each tile's true and drawn roads, in metres."""
        return [
            tuple([r.along(r.line * (self.resolution_m or 1)) for r in one.roads] for one in pair)
            for pair in zip(self.tiles.samples, self.predictions, strict=True)
        ]

    @cached_property
    def _truncated(self) -> NDArray[np.bool_]:
        return np.array([not one.complete for one in self.predictions])

    def _classes(self, truth: NDArray, counts: NDArray) -> dict[str, tuple[NDArray, NDArray]]:
        """Return the true and the answered class of each tile that a question applies to."""
        has_counts = np.full(len(truth), self.tallies is not None)
        both = has_counts & (truth > 0) & (counts > 0)
        presence = np.where(counts == UNREADABLE, UNREADABLE, counts == 0)
        return {
            "presence_accuracy": ((truth == 0).astype(int), presence),
            "count_class_accuracy": ((truth[both] > 1).astype(int), (counts[both] > 1).astype(int)),
            "count_accuracy": (truth[has_counts], counts[has_counts]),
        }


@naming_keywords("data", "split")
def evaluate_model(
    model: Predictor | str | Path, data: str | Path, split: str = "test"
) -> Evaluation:
    """Score `model`, or the MODEL of that name, on one split of a dataset."""
    if isinstance(model, str | Path):
        if not is_massachusetts(data):  # try the quick name first, and fetch only if both are right
            open_dataset(data).split(split)
        model = load_model(model)
    dataset = open_dataset(data, [split])
    tiles = dataset.split(split)
    model.tile.check_size(dataset.tile, data)
    wanted_m, given_m = model.tile.resolution_m, dataset.tile.resolution_m
    if (ratio := model.tile.scale_ratio(dataset.tile)) > 1:
        fault = f"{data} has pixels of {given_m:g} m, but the model learned {wanted_m:g} m."
        if ratio > MAX_SCALE_RATIO:
            advice = f"Build it again with --resolution {wanted_m:g}, from georeferenced imagery."
            raise UserError(f"{fault} {advice}")
        log.warning(f"{fault} `predict` resamples, so its maps may score a little differently.")
    predictions = model.draw(map(tiles.image, track(range(len(tiles)), "Drawing tiles")))
    evaluation = Evaluation(tiles, predictions, given_m or wanted_m, dataset.labels)
    for warning in evaluation.warnings:
        log.warning(warning)
    return evaluation


def evaluate_and_push(
    source: str | Path, repo_id: str, public: bool, data: str | None, split: str = "test"
) -> str:
    """Upload a saved model, with its scores on `data` if that is given, and return its address."""
    scores = None
    if data:
        check_push(None, repo_id, public)  # before the scoring, which is slow
        scores = evaluate_model(source, data, split).as_dict() | {"split": split}
    return push_model(source, repo_id, public, scores)
