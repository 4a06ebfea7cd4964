"""A model's answers on a split, scored as the paper does and by geometry, and their report."""

import base64
import io
import json
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from navgpt_lite import metrics
from navgpt_lite.adapters.adapter import load_model
from navgpt_lite.adapters.publish import check_push, push_model
from navgpt_lite.dataset.storage import Tiles, is_massachusetts, open_dataset, tile_picture
from navgpt_lite.errors import UserError, naming_keywords, printable
from navgpt_lite.metrics import SCORE_NAMES, Agreement, Tally, bootstrap
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.overlay import ROAD_COLOUR, TRUTH_COLOUR
from navgpt_lite.roads.types import LabelSpec, Prediction, Predictor, lines_of
from navgpt_lite.terminal import counted, log, track
from navgpt_lite.vectors.signature import UNSEALED, check_replaceable, signed_output

MAX_SCALE_RATIO = 1.67  # the zoom that `build` takes from a service may be this much finer
MIN_ROAD_TILES, MIN_EMPTY_TILES = 30, 10  # with fewer, the intervals understate the doubt
UNREADABLE = -1  # the count of an answer that is cut short before its first road: always wrong
GALLERY_TILES, TYPICAL_TILES, PICTURE_PX, CURVE_POINTS = 8, 4, 256, 300  # of the report
LOSSES = {"loss": "Training", "validation_loss": "Validation"}
NAMES = {
    **SCORE_NAMES,
    "presence_accuracy": "Presence",
    "count_class_accuracy": "One road or several",
    "count_accuracy": "Exact count",
    "parse_rate": "Answers that parse",
    "truncated_rate": "Answers cut short",
}
TABLES = {  # the paper's, with their titles and their truths
    "presence_accuracy": ("Table 1: is there a road?", ["Road", "No road"]),
    "count_class_accuracy": ("Table 2: one or several?", ["1 road", "2+ roads"]),
}


class Evaluation:
    """Each tile's truth and answer, and their scores. One that the captions cannot give is None."""

    def __init__(
        self, tiles: Tiles, predictions: list[Prediction], pixel_m: float | None, labels: LabelSpec
    ) -> None:
        self.tiles, self.predictions, self.unit = tiles, predictions, "m" if pixel_m else "px"
        self.scores: dict[str, float | None] = dict.fromkeys(NAMES)
        self.intervals: dict[str, list[float]] = {}
        self.constant: dict[str, float | None] = {}  # what the best single answer would score
        self.tables: dict[str, dict[str, dict[str, int]]] = {}  # tiles by truth and answer
        self.tallies: list[Tally] = []  # one for each tile, or none without coordinates
        self.counts: list[tuple[int, int]] = []  # each tile's true and answered number of roads
        roads, scale = [], pixel_m or 1  # likewise, in metres
        for truth, answer in zip(tiles.samples, predictions, strict=True):
            true, drawn = (len(one.roads) + one.unlocated for one in (truth, answer))
            is_unreadable = answer.unlocated and not answer.complete
            self.counts.append((true, UNREADABLE if is_unreadable else drawn))
            roads.append([[r.along(r.line * scale) for r in one.roads] for one in (truth, answer)])
        lines = [(lines_of(true), lines_of(drawn)) for true, drawn in roads]
        finished = [answer for answer in predictions if answer.complete]
        if not any(one.unlocated for one in (*tiles.samples, *finished)):
            self.tallies = [metrics.tally_roads(*pair) for pair in track(lines, "Scoring")]
        self._score_geometry()
        self._score_counts()

        self.attributes: dict[str, Agreement] = {}
        for name in sorted({key for _, drawn in roads for one in drawn for key in one.attributes}):
            answers = [metrics.attribute_answers(true, drawn, name) for true, drawn in roads]
            if agreement := Agreement.of([tile for tile in answers if tile]):
                self.attributes[name] = agreement
        answers = [metrics.crossing_answers(*pair) for pair in lines if labels.overpasses]
        self.crossings = Agreement.of([tile for tile in answers if tile])
        self.warnings = _doubts([true for true, _ in self.counts], labels)

    def _score_geometry(self) -> None:
        if np.any(tallies := np.array(self.tallies)):
            self.scores |= metrics.pool(self.tallies).scores()._asdict()
            bounds = bootstrap(tallies, lambda s: Tally(*s).scores() if s.any() else [np.nan] * 5)
            self.intervals |= zip(SCORE_NAMES, bounds, strict=True)

    def _score_counts(self) -> None:
        """Ask the paper's questions of each tile, and count the answers that were cut short."""
        presence, several = {0: "No road", UNREADABLE: "Unreadable"}, {1: "1 road"}
        located = self.counts if self.tallies else []
        questions: dict[str, list[Any]] = {
            "presence_accuracy": [tuple(presence.get(n, "Road") for n in p) for p in self.counts],
            "count_class_accuracy": [
                tuple(several.get(n, "2+ roads") for n in pair) if min(pair) > 0 else None
                for pair in located
            ],
            "count_accuracy": located,
        }
        for key, pairs in questions.items():
            agreement = Agreement.of([Counter([pair] if pair else []) for pair in pairs])
            self.constant[key] = agreement.constant if agreement else None
            if agreement:
                self.scores[key], self.intervals[key] = agreement.accuracy, agreement.interval
            if agreement and key in TABLES:
                truths = TABLES[key][1]
                answers = dict.fromkeys([*truths, *(pair[1] for pair in pairs if pair)])
                self.tables[key] = {t: {a: pairs.count((t, a)) for a in answers} for t in truths}
        for key, tiles in {
            "parse_rate": np.array([drawn != UNREADABLE for _, drawn in self.counts]),
            "truncated_rate": np.array([not answer.complete for answer in self.predictions]),
        }.items():
            self.scores[key] = float(tiles.mean())
            self.intervals[key] = bootstrap(tiles, lambda total: total / len(self.counts))

    @property
    def agreements(self) -> list[tuple[str, Agreement, str]]:
        """The attributes and the crossings, each with its title and how much it rests on."""
        rows = [(name, one, self.unit) for name, one in self.attributes.items()]
        rows += [("Joined or apart", self.crossings, "crossings")] if self.crossings else []
        return [(name, a, f"{a.drawn:.0%} of {a.total:,.0f} {unit}") for name, a, unit in rows]

    @property
    def note(self) -> str:
        """What a reader must know about the geometric scores."""
        if not self.tallies:
            return "Counts and geometry are not scored: the data or the model gives no coordinates."
        scale = "" if self.unit == "m" else " With no known scale, a pixel counts as 1 m."
        return f"Centerlines match within {metrics.TOLERANCE_M:g} {self.unit}.{scale}"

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
            "tables": {k: [[*row.values()] for row in t.values()] for k, t in self.tables.items()},
            "warnings": self.warnings,
        }

    def __repr__(self) -> str:
        """Return what `evaluate` prints."""

        def row(name: str, score: Any, interval: list[float], constant: float | None) -> str:
            line = f"{name:22}{score:6.3f}{interval[0]:8.3f} to {interval[1]:.3f}"
            return line if constant is None else f"{line}{constant:18.3f}"

        lines = [f"{counted(len(self.counts), 'tile'):23}Score     95% interval   Constant answer"]
        for key, interval in self.intervals.items():
            lines.append(row(NAMES[key], self.scores[key], interval, self.constant.get(key)))
        for name, one, extent in self.agreements:
            lines.append(f"{row(name, one.accuracy, one.interval, one.constant)}  on {extent}")
        for key, table in self.tables.items():
            title, truths = TABLES[key]
            lines += ["", f"{title:28}" + "".join(f"{answer:>12}" for answer in table[truths[0]])]
            for truth, counts in table.items():
                lines.append(f"  Truth: {truth:19}" + "".join(f"{n:12}" for n in counts.values()))
        return printable("\n".join([*lines, "", self.note]))


def _doubts(true_counts: list[int], labels: LabelSpec) -> list[str]:
    """Return the reasons to doubt the scores."""
    doubts, empty = [], true_counts.count(0)
    if (with_roads := len(true_counts) - empty) < MIN_ROAD_TILES:
        doubts.append(
            f"The truth has roads on only {counted(with_roads, 'tile')}, too few to tell how "
            f"good the model is. Score it on at least {MIN_ROAD_TILES}."
        )
    elif empty < MIN_EMPTY_TILES:
        doubts.append(f"The truth has {counted(empty, 'empty tile')}, too few to score presence.")
    if not labels.complete:
        doubts.append(
            "The truth may be incomplete, as it was built without --complete. A real road that "
            "it lacks counts as a mistake, so the model may be better than it scores."
        )
    return doubts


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
            raise UserError(f"{fault} Build it again with --resolution {wanted_m:g}.")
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


def check_report_path(path: Path) -> None:
    """Refuse a path that is not a web page's, or that holds anything but an earlier report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"the report is a web page, so {path} should end in .html.")
    check_replaceable(path)


def write_report(
    evaluation: Evaluation, path: str | Path, *, model: str | Path, data: str | Path, split: str
) -> None:
    """Write one web page with no script, and a training curve if `model` has a metrics.jsonl."""
    template, curves = Path(__file__).with_name("report.html.jinja"), _read_losses(Path(model))
    page = jinja2.Template(template.read_text("utf-8"), autoescape=True).render(
        seal=UNSEALED,
        evaluation=evaluation,
        names=NAMES,
        tables=TABLES,
        map_scores=SCORE_NAMES,
        model=_public_name(model),
        data=_public_name(data),
        split=split,
        curves=curves,
        top=np.vstack([(1, 1e-6), *curves.values()]).max(axis=0),  # the last step, the largest loss
        galleries=_galleries(evaluation),
        picture=partial(_picture, evaluation),
        rank=partial(_rank, evaluation),
        caption=write_caption,
        road_colour=ROAD_COLOUR,
        truth_colour=TRUTH_COLOUR,
    )
    with signed_output(Path(path)) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _public_name(source: str | Path) -> str:
    """Return a Hub id, or a folder's own name: a page that gets shared shows no local path."""
    return Path(source).resolve().name if Path(source).exists() else str(source)


def _galleries(evaluation: Evaluation) -> dict[str, list[int]]:
    """Return typical, the best and the worst tiles, but none twice and none rightly left empty."""
    ranks = {n: _rank(evaluation, n) for n, counts in enumerate(evaluation.counts) if any(counts)}
    ranked = sorted(ranks, key=lambda tile: ranks[tile], reverse=True)
    count = min(GALLERY_TILES, len(ranked) // 3)
    best = [tile for tile in ranked[:count] if ranks[tile][0] > 0]
    worst = [tile for tile in ranked[::-1][:count] if ranks[tile][:2] < (1, 1)]
    quarters = np.array_split(ranked[len(best) : len(ranked) - len(worst)], TYPICAL_TILES)
    typical = [int(part[len(part) // 2]) for part in quarters if len(part)]
    return {"typical": typical, "best": best, "worst": worst}


def _rank(evaluation: Evaluation, tile: int) -> tuple[float, float, float]:
    """Return F1 and APLS as the page shows them, and among equals the metres rightly drawn."""
    if not evaluation.tallies:
        is_found = min(evaluation.counts[tile]) > 0
        return is_found, is_found, 0
    tally = evaluation.tallies[tile]
    balance_m = 2 * (tally.found_m + tally.correct_m) - tally.true_m - tally.drawn_m
    return round(tally.scores().f1, 2), round(tally.scores().apls, 2), balance_m


def _picture(evaluation: Evaluation, tile: int) -> str:
    tiles, drawn, jpeg = evaluation.tiles, evaluation.predictions[tile].roads, io.BytesIO()
    picture = tile_picture(tiles.image(tile), PICTURE_PX, drawn, tiles.samples[tile].roads)
    picture.save(jpeg, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def _read_losses(folder: Path) -> dict[str, np.ndarray]:
    """Return (step, loss) rows for each curve, averaged down to what a chart can show."""
    rows, curves = [], {}
    with suppress(OSError):  # not every model has a log
        for line in (folder / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # a run that is still going ends in half a line
                rows.append(json.loads(line))
    for key, name in LOSSES.items():
        points = [(row["step"], row[key]) for row in rows if np.isfinite(row.get(key, np.nan))]
        if points:
            groups = np.array_split(points, min(CURVE_POINTS, len(points)))
            curves[name] = np.array([group.mean(axis=0) for group in groups])
    return curves
