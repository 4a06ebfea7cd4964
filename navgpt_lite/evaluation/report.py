"""An evaluation as one web page, with its pictures inside it and no script."""

import base64
import io
import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import jinja2
import numpy as np

from navgpt_lite.dataset.storage import tile_picture
from navgpt_lite.errors import UserError
from navgpt_lite.evaluation.evaluation import NAMES, TABLES, Evaluation
from navgpt_lite.metrics import SCORE_NAMES
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.overlay import ROAD_COLOUR, TRUTH_COLOUR
from navgpt_lite.vectors.signature import UNSEALED, check_replaceable, signed_output

GALLERY_TILES, TYPICAL_TILES = 8, 4
PICTURE_PX = 256
CURVE_POINTS = 300
LOSSES = {"loss": "Training", "validation_loss": "Validation"}


def check_report_path(path: Path) -> None:
    """Refuse a path that is not a web page's, or that holds anything but an earlier report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"the report is a web page, so {path} should end in .html.")
    check_replaceable(path)


def write_report(
    evaluation: Evaluation, path: str | Path, *, model: str | Path, data: str | Path, split: str
) -> None:
    """Write the page. It has the training curve if the folder `model` has a metrics.jsonl."""
    check_report_path(Path(path))
    template, curves = Path(__file__).with_suffix(".html.jinja"), _read_losses(Path(model))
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
    # Not every model has a log, and that of a run which is still going ends in half a line.
    with suppress(OSError, ValueError), (folder / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            rows.append(json.loads(line))
    for key, name in LOSSES.items():
        points = [(row["step"], row[key]) for row in rows if np.isfinite(row.get(key, np.nan))]
        if points:
            groups = np.array_split(points, min(CURVE_POINTS, len(points)))
            curves[name] = np.array([group.mean(axis=0) for group in groups])
    return curves
