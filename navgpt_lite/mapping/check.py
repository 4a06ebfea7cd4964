"""Testing a model on the user's own map: hide some known roads, and count those that come back.

The test runs on a few plots of the imagery, so its cost does not grow with the region.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
import shapely
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import label, uniform_filter

from navgpt_lite.imagery.scene import Scene, on_valid_ground, open_scene
from navgpt_lite.mapping.mapper import Mapper, pixel_metres
from navgpt_lite.mapping.workers import start
from navgpt_lite.metrics import Network, length_beside
from navgpt_lite.roads.conflation import REACH_M
from navgpt_lite.roads.geometry import Points, length, split_at_junctions, to_pieces
from navgpt_lite.roads.topology import find_copies
from navgpt_lite.roads.types import Lines, Point, Predictor, Road, Roads, TileSpec, lines_of
from navgpt_lite.terminal import track

PLOT_TILES = 2.5  # the longest side of a plot
MIN_PLOTS, MAX_PLOTS = 5, 12
GOLDEN_SHARE = (5**0.5 - 1) / 2  # its multiples spread evenly, however many are taken
MIN_KNOWN_M, MIN_HIDDEN_ROADS = 300, 10  # with less, a share would mean little
MIN_SEEN, MIN_RECALL = 0.75, 0.45  # a model that falls short of either is adapted

MAX_OFFSET_M = 40  # that is tried, so that one of 30 m is a whole peak
MIN_PLACED_M = 1000  # of road: with less, some wrong shift may fit best
ROAD_M, SURROUNDINGS_M = 5, 31  # the widths over which the two are averaged, to compare them
MAX_RIDGE_SHARE = 1 / 3  # of all the shifts
PEAK_M, MIN_PEAK_RATIO = 15, 1.3  # an offset must fit this much better than any that far from it


class SceneLabels(NamedTuple):
    """What is known of a scene's roads, in its pixels."""

    scene: Scene
    lines: Lines
    rejected: Lines  # proposals that a person has found wrong
    area: shapely.Geometry  # where the lines tell of the roads


@dataclass(frozen=True, eq=False)
class Plot:
    """A few tiles' worth of imagery and its known roads, in the plot's own pixels."""

    image: Image.Image  # RGBA, transparent where there is no imagery
    scene: Scene  # the part of one that it was read from
    pixel_m: float
    shown: Lines
    hidden: Lines
    rejected: Lines


class Trial(NamedTuple):
    """What a model proposed on some plots, and how that compares with their hidden roads."""

    proposed: list[Roads]
    seen: float | None  # the share of the known length that it detects
    recall: float | None  # the share of the hidden length that it found
    score: float  # recall squared over the drawn length, which ranks models as F1 would
    is_poor: bool  # the model should be adapted


def sample_plots(
    labels: Sequence[SceneLabels],
    hidden_share: float = 1 / 3,
    count: int | None = None,
    with_roads: bool = True,
) -> list[Plot]:
    """Return plots with known roads, or without, in an order whose start is a fair sample too.

    Without `count`, a small region gives about a quarter of its plots.
    """
    boxes = [(one, box) for one in labels for box in _boxes(one, with_roads)]
    count = count or min(max(len(boxes) // 4, MIN_PLOTS), MAX_PLOTS)
    # Chips give smaller plots, and more of them make up for that.
    tiles = [(b[2] - b[0]) * (b[3] - b[1]) / one.scene.tile.size_px**2 for one, b in boxes]
    count *= max(1, int(PLOT_TILES**2 / max([1, *tiles])))
    order = np.argsort(np.arange(len(boxes)) * GOLDEN_SHARE % 1)[: 4 * count]
    plots = (_read_plot(one, box, hidden_share) for one, box in (boxes[n] for n in order))
    fit = (p for p in plots if (p.shown or p.hidden if with_roads else p.image.getbbox()))
    return list(islice(fit, count))


def run_trial(model: Predictor, plots: Sequence[Plot]) -> Trial:
    """Map each plot as `predict` would, with only its shown roads for a map."""
    tile, started = TileSpec(model.tile.size_px, model.tile.resolution_m), []
    for plot in plots:
        mapper = Mapper(model, open_scene(plot.image, tile), list(map(Road, plot.shown)))
        started.append((plot, mapper, [start(model, mapper.chunk(w).draw) for w in mapper.windows]))
    proposed, total_m = [], np.zeros(5)
    for plot, mapper, chunks in track(started, "Checking on the known roads"):
        (part,) = mapper.network(wait() for wait in chunks)
        proposed.append(part.roads)
        drawn = lines_of(part.roads)
        sides = plot.shown, lines_of(mapper.unseen), plot.hidden, drawn
        lengths_m = [plot.pixel_m * sum(map(length, lines)) for lines in sides]
        total_m += *lengths_m, metres_beside(plot.hidden, drawn, plot.pixel_m)
    shown_m, unseen_m, hidden_m, drawn_m, found_m = total_m.tolist()
    recall = found_m / hidden_m if has_enough_hidden(plots) else None
    seen = 1 - unseen_m / shown_m if shown_m >= MIN_KNOWN_M else None
    # The digits head is shown no known roads, so the hidden ones tell what it sees of them all.
    seen = seen if model.recipe.head == "pointer" else recall
    is_poor = (seen is not None and seen < MIN_SEEN) or (recall is not None and recall < MIN_RECALL)
    return Trial(proposed, seen, recall, found_m**2 / max(1, hidden_m * drawn_m), is_poor)


def has_enough_hidden(plots: Sequence[Plot]) -> bool:
    return sum(len(plot.hidden) for plot in plots) >= MIN_HIDDEN_ROADS


def metres_beside(lines: Lines, others: Lines, pixel_m: float) -> float:
    return length_beside(*(Network([line * pixel_m for line in own]) for own in (lines, others)))


def find_offset(plots: Sequence[Plot]) -> Point | None:
    """Return the metres from the imagery's roads to the map's, or None if that is not clear.

    It is the shift at which the pixels under the known roads differ most from their surroundings,
    by the Mahalanobis distance of their colour and roughness. That needs no model, and a model
    that is blind to this imagery would mislead.
    """
    if sum(p.pixel_m * length(line) for p in plots for line in p.shown + p.hidden) < MIN_PLACED_M:
        return None
    pixel_m, under, covariance = plots[0].pixel_m, 0, np.eye(4)
    radius, road, around = (math.ceil(m / pixel_m) for m in (MAX_OFFSET_M, ROAD_M, SURROUNDINGS_M))
    for plot in plots:
        colour, alpha = np.dsplit(np.asarray(plot.image, np.float32), [3])
        looks = np.dstack([colour, np.hypot(*np.gradient(colour.mean(axis=2)))])
        near, far = (uniform_filter(looks, size | 1, axes=(0, 1)) for size in (road, around))
        contrast = (near - far) * (alpha > 0)
        covariance += np.cov(contrast[::4, ::4].reshape(-1, 4).T, bias=True) / len(plots)
        padded = np.pad(contrast, [(radius, radius + 1)] * 2 + [(0, 0)])
        windows = sliding_window_view(padded, (2 * radius + 1,) * 2, axis=(0, 1))
        points = to_pieces(plot.shown + plot.hidden, road)[0].mean(axis=1).astype(int)
        under += sum(windows[y, x] for x, y in points)
    fit = np.einsum("iyx,ij,jyx->yx", under, np.linalg.inv(covariance), under) ** 0.5
    shifts_px = radius - np.indices(fit.shape, dtype=np.float64)[::-1].reshape(2, -1).T
    return _best_shift(fit, pixel_m * shifts_px)


def _best_shift(fit: NDArray[np.float64], shifts_m: Points) -> Point | None:
    """Return the peak of `fit`, if it stands alone.

    Where most roads run one way, it is a ridge, and only the shift across them can be told.
    """
    good = (fit > fit.max() / MIN_PEAK_RATIO).ravel()
    best = shifts_m[fit.argmax()]
    if not good.any() or np.hypot(*(shifts_m[good] - best).T).max() > PEAK_M:
        regions = label(fit > fit.max() / 2)[0].ravel()
        ridge = regions == regions[fit.argmax()]
        if ridge.mean() > MAX_RIDGE_SHARE or not ridge[good].all():
            return None
        nearest = shifts_m[good][np.hypot(*shifts_m[good].T).argmin()]
        best = shifts_m[(fit.ravel() * (np.hypot(*(shifts_m - nearest).T) < ROAD_M)).argmax()]
    return tuple(best.tolist()) if abs(best).max() < shifts_m.max() else None


def _boxes(labels: SceneLabels, with_roads: bool) -> list[list[int]]:
    scene = labels.scene
    size, max_px = np.array([scene.width, scene.height]), PLOT_TILES * scene.tile.size_px
    counts = np.ceil(size / max_px).astype(int)
    points = to_pieces(labels.lines, max_px / 4)[0].mean(axis=1)
    points = points[shapely.intersects_xy(labels.area, points)]
    cells = np.argwhere(
        (np.histogramdd(points, counts, [(0, n) for n in size])[0] > 0) == with_roads
    )
    if not with_roads:
        cells = cells[shapely.intersects_xy(labels.area, (cells + 0.5) * size / counts)]
    return (np.hstack([cells, cells + 1]) * np.tile(size / counts, 2)).astype(int).tolist()


def _read_plot(labels: SceneLabels, box: list[int], hidden_share: float) -> Plot:
    left, top, right, bottom = box
    pixels, valid = labels.scene.read(left, top, right - left, bottom - top, skipped=[])
    if not labels.area.contains(shapely.box(left, top, right, bottom)):
        rows, columns = np.ogrid[top:bottom, left:right]
        valid = valid & shapely.intersects_xy(labels.area, columns, rows)
    lines, rejected = (
        [line - box[:2] for line in split_at_junctions(on_valid_ground(own, valid, (left, top)))]
        for own in (labels.lines, labels.rejected)
    )
    # Roads are taken evenly from the shortest to the longest, which steadies the share found.
    lines.sort(key=length)
    phase = np.random.default_rng([len(lines), abs(left), abs(top)]).random()
    is_hidden = np.diff((phase + hidden_share * np.arange(len(lines) + 1)) // 1) > 0
    # A line that doubles a shown one could never be proposed, so it stays shown too.
    pixel_m = pixel_metres(labels.scene)
    pieces, owners = to_pieces(lines, reach_px := REACH_M / pixel_m)
    copies = find_copies(pieces, pieces[~is_hidden[owners]], reach_px)[0]
    is_hidden &= 2 * np.bincount(owners[copies], minlength=len(lines)) < np.bincount(owners)
    shown, hidden = (list(compress(lines, chosen)) for chosen in (~is_hidden, is_hidden))
    image = Image.fromarray(np.dstack([pixels, valid * np.uint8(255)]))
    return Plot(image, labels.scene.crop(*box), pixel_m, shown, hidden, rejected)
