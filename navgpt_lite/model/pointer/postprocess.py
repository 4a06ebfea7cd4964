"""The pens' strokes become roads: joined into a network, and pruned by confidence.

The rules for what is kept are all here. Lengths are in cells.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import matrix_power, spsolve
from scipy.special import softmax
from skimage.graph import pixel_graph

from navgpt_lite.model.pointer.decode import Pen
from navgpt_lite.roads import geometry, topology
from navgpt_lite.roads.geometry import Indices, Points, degrees, ends, sizes, to_pieces, to_shapely
from navgpt_lite.roads.topology import inherit
from navgpt_lite.roads.types import LabelSpec, Lines, Point, Prediction, Prompt, Road, lines_of

# The confidence that a road needs. A gap costs routes more than a wrong link, so links need least.
LINK_CONFIDENCE, DEAD_END_CONFIDENCE = 0.25, 0.35
# A known map lowers the prior of a new road, and a click on a road raises it.
KNOWN_ODDS, START_ODDS = 0.3, 3.0
SNAP_CELLS = 1.2  # strokes that end this near a road meet it
KNOWN_CELLS = 1.5  # an end this near a known line is no dead end
STUB_CELLS = 2.2  # no real dead end is shorter
LOOP_CELLS = 10.0  # nor any real loop
JUNCTION_CELLS = 1.0  # junctions nearer than this are one
PIECE_CELLS = 0.35  # lines are read and trimmed in pieces of this length
OVERRUN_CELLS = 2.2  # pens stop early, so dead ends are extended by this before they are trimmed
# A missing link is a path of likely cells. Each cell costs CELL_COST less its log-probability.
MIN_PATH_PROB, CELL_COST = 0.05, 0.1
MAX_COST, DEAD_END_COST = 0.8, 5.0  # the second is added for each dead end that the path continues
DETOUR_STEPS = 6  # places within twice this many vertices of each other need no link
VERTEX_CELLS = 1.25  # between the vertices of lines that are linked and straightened
STIFFNESS, SMOOTH_CELLS = 0.5, 0.25  # how hard lines are straightened, and then simplified
OVERPASS_PROB = 0.5
MIN_CLASS_CELLS = 12.0  # a shorter change of an attribute is flicker
OFFSET_CELLS = 1  # a known line is seen if a road lies this near
DECIMALS = 3  # of a pixel


@dataclass(frozen=True)
class ProbMap:
    """A probability for each cell, read anywhere between them."""

    probs: NDArray[np.float32]

    def at(self, points: NDArray[np.float64]) -> NDArray[np.float32]:
        return ndimage.map_coordinates(self.probs, points.T[::-1] - 0.5, order=1, mode="nearest")

    def with_odds(self, factor: float) -> "ProbMap":
        return ProbMap(factor * self.probs / (1 + (factor - 1) * self.probs))

    def along(self, lines: Lines) -> NDArray[np.float64]:
        """Return the mean along each line."""
        pieces, owners = to_pieces(lines, PIECE_CELLS)
        size, count = sizes(pieces), len(lines)
        total = np.bincount(owners, self.at(pieces.mean(axis=1)) * size, count)
        return total / np.bincount(owners, size, count).clip(min=1e-9)


def to_prediction(
    pens: list[Pen],
    road: ProbMap,
    overpass: ProbMap | None,
    prompt: Prompt,
    labels: LabelSpec,
    cell_px: float,
    tile_px: int | None,
) -> Prediction:
    """Return one image's roads, in pixels. A single tile's, of `tile_px`, are as in a caption."""
    strokes = [np.array(stroke) for pen in pens for stroke in pen.strokes if stroke[1:]]
    known = [line / cell_px for line in prompt.known]
    likely = road.with_odds(START_ODDS if prompt.start is not None else KNOWN_ODDS if known else 1)
    lines = to_network(strokes, likely, known)
    if overpass is not None:
        lines = cut_at_level_crossings(part_overpasses(lines, overpass), known, overpass)
    if tile_px and not known:
        in_caption = geometry.canonical([line * cell_px for line in lines], tile_px)
        lines = [line / cell_px for line in in_caption]
    roads = inherit(lines, _steps_as_roads(pens, labels), MIN_CLASS_CELLS)
    roads = [
        replace(one, line=(one.line * cell_px).round(DECIMALS), confidence=confidence)
        for one, confidence in zip(roads, likely.along(lines_of(roads)).tolist(), strict=True)
    ]
    seen = ProbMap(ndimage.maximum_filter(road.probs, 2 * OFFSET_CELLS + 1)).along(known).tolist()
    complete = all(pen.finished for pen in pens)
    return Prediction(roads, complete=complete, seen=list(map(Road, prompt.known, seen)))


def _steps_as_roads(pens: list[Pen], labels: LabelSpec) -> list[Road]:
    """Return each step as a road, with the attributes that the model gave it."""
    steps = np.array([step for pen in pens for step in pen.steps])
    if not len(steps):
        return []
    values, probs, start = {}, {}, 4  # after the two ends
    for name, known in labels.attributes.items():
        own = softmax(steps[:, start : start + len(known)], axis=1)
        if len(known) > 1:  # a model that has seen one value cannot tell when it does not hold
            values[name], probs[name] = [known[code] for code in own.argmax(1)], own.max(1).tolist()
        start += len(known)
    return [
        Road(line, 1, {n: values[n][row] for n in values}, {n: probs[n][row] for n in probs})
        for row, line in enumerate(steps[:, :4].reshape(-1, 2, 2))
    ]


def to_network(strokes: Lines, road: ProbMap, known: Lines) -> Lines:
    """Return the likely roads among `strokes`, split at junctions."""
    strokes = list(compress(strokes, road.along(strokes) >= LINK_CONFIDENCE))
    lines = _drop_weak_links(topology.connect(strokes, SNAP_CELLS), road)
    lines = _add_missing_links(lines, road, known) if lines else []
    tips = [end for end, degree in degrees(lines).items() if degree == 1]
    tree = shapely.STRtree(to_shapely(known))
    on_known = {tips[n] for n in tree.query(topology.as_shapes(tips), "dwithin", KNOWN_CELLS)[0]}
    lines = topology.drop_stubs(_trim_dead_ends(lines, road, on_known), STUB_CELLS, on_known)
    return _straighten(topology.merge_junctions(lines, JUNCTION_CELLS), road) if lines else []


def _drop_weak_links(lines: Lines, road: ProbMap) -> Lines:
    """Drop the unlikely roads between junctions, and the least likely side of each small loop."""
    confidence, degree, shapes = road.along(lines), degrees(lines), to_shapely(lines)
    is_dead_end = [min(degree[end] for end in ends(line)) == 1 for line in lines]
    keep = np.logical_or(confidence >= LINK_CONFIDENCE, is_dead_end)
    loops = shapely.get_parts(shapely.polygonize(shapes))
    loop, side = shapely.STRtree(shapes).query(loops[shapely.length(loops) < LOOP_CELLS], "covers")
    keep[side[topology.first_of_each(loop, confidence[side])]] = False
    return geometry.merge_lines(list(compress(lines, keep)))


def _add_missing_links(lines: Lines, road: ProbMap, known: Lines) -> Lines:
    """Join roads that the cells show to meet, by the cheapest paths through the cells.

    A pen cannot begin on ink, so it misses the short roads between two drawn ones.
    """
    points, steps, owners = _to_graph(lines + known)
    size, shape = len(points), road.probs.shape
    seeds = np.ravel_multi_index(tuple(points.astype(int).T[::-1]), shape, "clip")
    passable, costs = road.probs > MIN_PATH_PROB, CELL_COST - np.log(road.probs.clip(1e-3))
    passable.flat[seeds] = True
    grid, cells = pixel_graph(
        costs, mask=passable, edge_function=lambda a, b, far: (a + b) / 2 * far, connectivity=2
    )
    seeds, vertex_at = np.searchsorted(cells, seeds), np.zeros(len(cells), int)
    vertex_at[seeds] = np.arange(size)
    # Each cell finds its cheapest way to a road. Where two ways touch, they make a link.
    spent, previous, source = dijkstra(grid, indices=seeds, return_predecessors=True, min_only=True)
    touching = np.stack((grid := grid.tocoo()).coords)
    cost, tips = spent[touching].sum(axis=0) + grid.data, vertex_at[source[touching].clip(0)]

    linked = sparse.coo_array((np.ones(len(steps), bool), steps.T), (size, size))
    linked, is_drawn = linked + linked.T, np.isin(np.arange(size), steps[owners < len(lines)])
    is_dead_end = is_drawn & (linked.sum(axis=1) == 1)
    heading = topology.unit(points - linked @ points) * is_dead_end[:, None]
    way = topology.unit(points[tips[1]] - points[tips[0]])
    onward = (heading[tips] * [way, -way]).sum(axis=2).clip(0).sum(axis=0)  # of two cosines
    allowed = MAX_COST * is_drawn[tips].all(axis=0) + DEAD_END_COST * onward
    near = matrix_power(linked + sparse.eye_array(size, dtype=bool), DETOUR_STEPS)
    usable = np.flatnonzero((cost < allowed) & ~(near @ near)[*tips])

    # Take the cheapest link, strike out the others between the same two places, and so on.
    links, usable = [], usable[np.argsort(cost[usable])]
    while len(usable):
        paths = [[cell] for cell in touching[:, usable[0]]]
        for path in paths:
            while previous[path[-1]] >= 0:
                path.append(previous[path[-1]])
        y, x = np.divmod(cells[(paths[0][::-1] + paths[1])[1:-1]], shape[1])
        first, last = points[pair := tips[:, usable[0]]]
        links.append(np.vstack([first, np.column_stack([x, y]) + 0.5, last]))
        usable = usable[~near[pair].toarray()[:, tips[:, usable]].any(axis=0).all(axis=0)]
    return topology.add_links(lines, links)


def _trim_dead_ends(lines: Lines, road: ProbMap, joined: Container[Point]) -> Lines:
    """End each dead end where its road fades, keeping the stretch with most confidence to spare."""
    _, tips, ahead = topology.dead_ends(lines, OVERRUN_CELLS, joined)
    lines = geometry.merge_lines([*lines, *np.stack([tips, tips + OVERRUN_CELLS * ahead], axis=1)])
    degree, (pieces, owners) = degrees(lines), to_pieces(lines, PIECE_CELLS)
    spare = (road.at(pieces.mean(axis=1)) - DEAD_END_CONFIDENCE) * sizes(pieces)
    kept, bounds = [], np.searchsorted(owners, np.arange(len(lines) + 1))
    for line, first, last in zip(lines, bounds, bounds[1:], strict=False):
        free_start, free_stop = (degree[end] == 1 and end not in joined for end in ends(line))
        if free_start or free_stop:
            gain = np.append(0, spare[first:last].cumsum())
            lowest = np.minimum.accumulate(gain) if free_start else 0
            stop = (gain - lowest).argmax() if free_stop else last - first
            start = gain[: stop + 1].argmin() if free_start else 0
            # The cells of a road spread about two pieces beyond its end.
            start, stop = start + 2 * free_start, max(0, stop - 2 * free_stop)
            line = np.vstack([pieces[first:last, 0], line[-1]])[start : stop + 1]
        kept += [line] if len(line) > 1 else []
    height, width = road.probs.shape
    return geometry.merge_lines(geometry.clip(kept, (0, 0, width, height)))


def _straighten(lines: Lines, road: ProbMap) -> Lines:
    """Centre lines on their cells and take out their jogs, keeping corners (L1 trend filtering)."""
    points, steps, owners = _to_graph(lines)
    bends = np.column_stack([steps[:-1], steps[1:, 1]])[owners[:-1] == owners[1:]]
    across = topology.unit(points[bends[:, 2]] - points[bends[:, 0]])[:, ::-1] * (1, -1)
    offsets = np.linspace(-1.25, 1.25, 6)[:, None, None] * across
    pull = road.at((points[bends[:, 1]] + offsets).reshape(-1, 2)).reshape(6, -1, 1) ** 2
    points[bends[:, 1]] += (pull * offsets).sum(axis=0) / (2 * pull.sum(axis=0) + 0.1)  # half way
    rows = np.tile([1.0, -2, 1], len(bends)), bends.ravel(), 3 * np.arange(len(bends) + 1)
    curvature, bend_cells = sparse.csr_array(rows, (len(bends), len(points))), SMOOTH_CELLS
    for _ in range(2):  # what is still bent after the first round is a corner, and costs less
        stiff = (curvature.T * (STIFFNESS / (bend_cells + 0.05))) @ curvature
        fitted = spsolve((sparse.eye_array(len(points)) + stiff).tocsc(), points)
        bend_cells = np.hypot(*(curvature @ fitted).T)
    fitted = fitted.clip(0, road.probs.shape[::-1])
    runs = np.split(steps, np.flatnonzero(np.diff(owners)) + 1)
    return geometry.simplify([fitted[[*run[:, 0], run[-1, 1]]] for run in runs], SMOOTH_CELLS)


def _to_graph(lines: Lines) -> tuple[Points, Indices, Indices]:
    """Return evenly spaced vertices, the (steps, 2) between them, and each step's line."""
    pieces, owners = to_pieces(lines, VERTEX_CELLS)
    points, steps = np.unique(pieces[..., 0] + 1j * pieces[..., 1], return_inverse=True)
    return np.column_stack([points.real, points.imag]), steps.reshape(-1, 2), owners


def part_overpasses(lines: Lines, overpass: ProbMap) -> Lines:
    """Let the roads of each four-way junction that is an overpass cross without a vertex."""
    arms: dict[Point, list[tuple[int, int]]] = defaultdict(list)
    for number, line in enumerate(lines):
        for side, end in zip((0, -1), ends(line), strict=True):
            arms[end].append((number, side))
    lines = [line.copy() for line in lines]
    for node, four in arms.items():
        if len(four) == 4 and overpass.at(np.array([node]))[0] > OVERPASS_PROB:
            ways = np.array([lines[number][1 + 3 * side] - node for number, side in four])
            order = np.argsort(np.arctan2(*ways.T))
            for first, opposite in (order[[0, 2]], order[[1, 3]]):
                # Each road's shared vertex slides a little along it, away from the other road.
                for number, side in (four[first], four[opposite]):
                    lines[number][side] = node + ways[first] / 2
    return geometry.split_at_junctions(lines)


def cut_at_level_crossings(lines: Lines, known: Lines, overpass: ProbMap) -> Lines:
    """Cut lines where they cross a `known` one and meet it. Over it, they run on."""
    drawn, others = (shapely.multilinestrings(to_shapely(side)) for side in (lines, known))
    points = shapely.get_coordinates(shapely.intersection(drawn, others))
    level = geometry.vertices(points[overpass.at(points) <= OVERPASS_PROB])
    roads, _ = topology.insert_junctions(list(map(Road, lines)), level, merge_px=JUNCTION_CELLS / 2)
    return lines_of(roads)
