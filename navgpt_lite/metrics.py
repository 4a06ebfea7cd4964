"""Scores of a proposed network against the truth, in planar metres, for one pair or many.

`tally_roads` gives the five geometric ones. An `Agreement` scores the answers to one question,
such as a road's class, or whether two roads join where they cross.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, dijkstra, maximum_bipartite_matching
from scipy.spatial import KDTree

from navgpt_lite.roads import geometry
from navgpt_lite.roads.geometry import Indices
from navgpt_lite.roads.types import Lines, Roads, lines_of

Floats = NDArray[np.float64]
Answers = Counter[tuple[Any, Any]]  # the amount of each (truth, answer); None: it was not drawn

TOLERANCE_M, STEP_M = 5.0, 1.0  # of the centerline scores
CROSSING_TOLERANCE_M = 2 * TOLERANCE_M  # both roads may be off, the more so where they are oblique
# APLS has the conventions of CosmiQ's reference for SpaceNet.
SPACING_M, SNAP_M = 50.0, 4.0
MIN_DIVIDED_M = 0.75 * SPACING_M  # a shorter edge has control points only at its ends
EXACT_POINTS, MIN_STARTS = 4000, 250  # with more control points, routes start from only some
# TOPO has Sat2Graph's distances.
SEED_STEP_M, WALK_M, MARK_STEP_M, MATCH_M = 50.0, 300.0, 5.0, 11.0
MATCH_DEGREES = 45.0  # a road that merely crosses another does not match it
MAX_SEEDS = 2000
BATCH_POINTS, MAX_TABLE_CELLS = 50_000, 1 << 21  # points snapped, and distances held, at once
EDGE_GAP_M = 1.0  # between edges on a network's axis, so that no station lies on two of them
MIN_STEP_M = 1e-6  # a shorter segment could vanish in the rounding of that axis
RESAMPLES = 1000


class Network:
    """Edges whose ends are the nodes, joined where they are exactly equal.

    They are laid end to end on one axis, so a place on the network is a single number, its
    station, and every step works on whole arrays of them.
    """

    def __init__(self, edges: Lines) -> None:
        counts = np.array([len(edge) for edge in edges], dtype=np.intp)
        last = np.cumsum(counts) - 1
        first = last - counts + 1
        self.edges = edges
        self.vertices = np.concatenate([np.empty((0, 2)), *edges])
        self._segments = np.delete(np.arange(len(self.vertices)), last)  # by first vertex
        steps = np.full(len(self.vertices), EDGE_GAP_M)
        steps[self._segments + 1] = np.hypot(*np.diff(self.vertices, axis=0)[self._segments].T)
        self._axis = np.cumsum(np.maximum(steps, MIN_STEP_M))
        self.starts = self._axis[first]
        self.lengths = self._axis[last] - self.starts
        ends = np.concatenate([first, last])
        self._end_stations = self._axis[ends]
        one_end, self._end_nodes = _number(self.vertices[ends])
        self.nodes = self._end_stations[one_end]  # one station for each

    @classmethod
    def of(cls, roads: Lines) -> "Network":
        """Cut `roads` wherever they share a vertex, and keep a doubled stretch once.

        A line's end stays a node even where only one other line goes on, as APLS counts it.
        """
        if not roads:
            return cls([])
        vertices = np.concatenate(roads).astype(np.float64)
        road = np.repeat(np.arange(len(roads)), [len(road) for road in roads])
        ids = _number(vertices)[1]
        moved = np.append(True, (np.diff(ids) != 0) | (np.diff(road) != 0))
        vertices, road, ids = vertices[moved], road[moved], ids[moved]

        goes_on = np.append(np.diff(road) == 0, False)
        segments = np.flatnonzero(goes_on)
        pairs = np.sort(np.column_stack([ids[segments], ids[segments + 1]]), axis=1)
        distinct = _number(pairs)[0]
        is_node = np.bincount(pairs[distinct].ravel(), minlength=len(ids)) != 2
        is_node[ids[goes_on != np.roll(goes_on, 1)]] = True
        is_node[ids[1:-1][ids[:-2] == ids[2:]]] = True  # a line turns back on itself
        cuts = np.flatnonzero(is_node[ids])
        is_new = np.isin(cuts[:-1], segments[distinct])
        spans = zip(cuts[:-1][is_new], cuts[1:][is_new], strict=True)
        return cls([vertices[start : stop + 1] for start, stop in spans])

    def spread(self, counts: Indices, shares: Indices, phase: float) -> Floats:
        """Return `counts` stations on each edge, the kth at (k + phase) / shares of its length."""
        edge = np.repeat(np.arange(len(counts)), counts)
        k = np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
        return self.starts[edge] + self.lengths[edge] * (k + phase) / shares[edge]

    def sample(self, step_m: float) -> tuple[Floats, Floats]:
        """Return stations about `step_m` apart, and the length of road that each stands for."""
        counts = np.maximum(1, np.round(self.lengths / step_m)).astype(np.intp)
        return self.spread(counts, counts, 0.5), np.repeat(self.lengths / counts, counts)

    def points(self, stations: Floats) -> Floats:
        """Return the (x, y) of each station."""
        if not len(stations):
            return np.empty((0, 2))
        return np.column_stack([np.interp(stations, self._axis, xs) for xs in self.vertices.T])

    def headings(self, stations: Floats) -> Floats:
        """Return the unit vector along the road at each station."""
        segment = self._segments[np.searchsorted(self._axis[self._segments], stations, "right") - 1]
        vectors = self.vertices[segment + 1] - self.vertices[segment]
        return vectors / np.hypot(*vectors.T)[:, None]

    def snap(self, points: Floats, tolerance_m: float) -> Floats:
        """Return the station nearest to each point, or NaN where none is within `tolerance_m`."""
        boxes = shapely.box(*(points - tolerance_m).T, *(points + tolerance_m).T)
        point, segment = self._tree.query(boxes)
        segment = self._segments[segment]
        feet, share = geometry.project(points[point], self.vertices[segment[:, None] + (0, 1)])
        distance = np.hypot(*(points[point] - feet).T)
        low, high = self._axis[segment], self._axis[segment + 1]
        station = np.minimum(low + share * (high - low), high)

        order = np.argsort(distance, kind="stable")
        order = order[distance[order] <= tolerance_m]
        snapped, nearest = np.unique(point[order], return_index=True)
        stations = np.full(len(points), np.nan)
        stations[snapped] = station[order[nearest]]
        return stations

    def graph(self, stations: Floats) -> tuple[csr_array, Indices]:
        """Return the symmetric graph of lengths with a node at each station, and those nodes."""
        stops, stop_of = np.unique(np.append(self._end_stations, stations), return_inverse=True)
        ends, asked = np.split(stop_of, [len(self._end_stations)])
        node = np.full(len(stops), -1)
        node[ends] = self._end_nodes
        size = len(self.nodes) + np.count_nonzero(node < 0)
        node[node < 0] = np.arange(len(self.nodes), size)

        links = np.delete(np.arange(len(stops)), ends[len(self.edges) :])
        links = links[np.argsort(stops[links + 1] - stops[links])]
        pairs = np.sort(np.column_stack([node[links], node[links + 1]]), axis=1)
        shortest = _number(pairs)[0]  # a sparse matrix would add parallel edges up
        (a, b), lengths = pairs[shortest].T, (stops[links + 1] - stops[links])[shortest]
        entries = np.tile(lengths, 2), (np.append(a, b), np.append(b, a))
        return csr_array(entries, shape=(size, size)), node[asked]

    @cached_property
    def _tree(self) -> shapely.STRtree:
        ends = self.vertices[np.column_stack([self._segments, self._segments + 1])]
        return shapely.STRtree(shapely.linestrings(ends))


class Scores(NamedTuple):
    precision: float
    recall: float
    f1: float
    apls: float
    topo_f1: float


TITLES = "Centerline precision", "Centerline recall", "Centerline F1", "APLS", "TOPO F1"
SCORE_NAMES = dict(zip(Scores._fields, TITLES, strict=True))


class Tally(NamedTuple):
    """What one pair of networks adds to a pooled score. Every field is a sum."""

    true_m: float = 0.0
    found_m: float = 0.0
    drawn_m: float = 0.0
    correct_m: float = 0.0
    pairs_with_roads: float = 0.0
    apls: float = 0.0
    seeds: float = 0.0
    found_seeds: float = 0.0  # that have a proposed road within reach
    walk_precision: float = 0.0
    walk_recall: float = 0.0

    def scores(self) -> Scores:
        precision, recall = _share(self.correct_m, self.drawn_m), _share(self.found_m, self.true_m)
        topo_f1 = harmonic_mean(
            _share(self.walk_precision, self.found_seeds), _share(self.walk_recall, self.seeds)
        )
        mean_apls = _share(self.apls, self.pairs_with_roads)
        return Scores(precision, recall, harmonic_mean(precision, recall), mean_apls, topo_f1)


def tally_roads(truth: Lines, proposal: Lines) -> Tally:
    """Compare roads given in planar metres."""
    true, drawn = Network.of(truth), Network.of(proposal)
    true_m, drawn_m = float(true.lengths.sum()), float(drawn.lengths.sum())
    if not true_m + drawn_m:
        return Tally()
    lengths = true_m, length_beside(true, drawn), drawn_m, length_beside(drawn, true)
    return Tally(*lengths, 1, apls(true, drawn), *compare_walks(true, drawn))


def pool(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))


def length_beside(network: Network, other: Network) -> float:
    """Return the metres of `network` that are within the tolerance of `other`."""
    stations, lengths = network.sample(STEP_M)
    batches = np.array_split(stations, len(stations) // BATCH_POINTS + 1)
    snapped = np.concatenate([other.snap(network.points(one), TOLERANCE_M) for one in batches])
    return float(lengths[~np.isnan(snapped)].sum())


def apls(truth: Network, proposal: Network) -> float:
    """Return the average path length similarity, of both directions; 0 if either is empty."""
    return harmonic_mean(path_similarity(truth, proposal), path_similarity(proposal, truth))


def path_similarity(network: Network, other: Network) -> float:
    """Return how well `other` keeps the length of each route between `network`'s control points.

    A route scores 1 less its relative change in length, and 0 if `other` does not have it. The
    share of routes that it has is always counted exactly; only their change is ever sampled.
    """
    # The control points are the nodes, and points that divide each long edge equally.
    shares = np.maximum(2, np.ceil(network.lengths / SPACING_M - 1e-9)).astype(np.intp)
    counts = np.where(network.lengths < MIN_DIVIDED_M, 0, shares - 1)
    controls = np.append(network.nodes, network.spread(counts, shares, 1))
    points = network.points(controls)
    snapped = other.snap(points, SNAP_M)
    found = ~np.isnan(snapped)
    if found.sum() < 2:
        return 0.0
    graph, nodes = network.graph(controls)
    other_graph, other_nodes = other.graph(snapped[found])
    part = connected_components(graph)[1][nodes].astype(np.intp)
    other_part = connected_components(other_graph)[1][other_nodes]
    routes, shared = _partners(part), _partners(part[found] * other_graph.shape[0] + other_part)
    if not shared.any():
        return 0.0

    usable, count = np.flatnonzero(shared), max(MIN_STARTS, EXACT_POINTS**2 // len(controls))
    starts, similarity = usable[_evenly(points[found][usable], count)], 0.0
    true_lengths = _distances(graph, nodes[found][starts], nodes[found])
    other_lengths = _distances(other_graph, other_nodes[starts], other_nodes)
    for own, others in zip(true_lengths, other_lengths, strict=True):
        is_route = np.isfinite(own + others) & (own > 0)
        similarity += np.maximum(0, 1 - abs(others[is_route] / own[is_route] - 1)).sum()
    return float(similarity / shared[starts].sum() * shared.sum() / routes.sum())


def compare_walks(truth: Network, proposal: Network) -> tuple[int, int, float, float]:
    """Return TOPO's fields of a `Tally`: do walks from the same seeds pass the same marks?"""
    truth, proposal = (Network(geometry.split_at_junctions(one.edges)) for one in (truth, proposal))
    seeds = truth.sample(SEED_STEP_M)[0]
    seeds = seeds[_evenly(truth.points(seeds), MAX_SEEDS)]
    snapped = proposal.snap(truth.points(seeds), MATCH_M)
    found = ~np.isnan(snapped)
    if not found.any():
        return len(seeds), 0, 0, 0

    true_marks, true_headings, true_walks = _walks(truth, seeds[found])
    marks, headings, walks = _walks(proposal, snapped[found])
    near = true_marks.sparse_distance_matrix(marks, MATCH_M, output_type="ndarray")
    cosine = abs((true_headings[near["i"]] * headings[near["j"]]).sum(axis=1))
    near = near[cosine >= np.cos(np.radians(MATCH_DEGREES))]
    pairs = csr_array((np.ones(len(near), bool), (near["i"], near["j"])), (true_marks.n, marks.n))
    precision = recall = 0.0
    for wanted, drawn in zip(true_walks, walks, strict=True):
        matches = np.count_nonzero(maximum_bipartite_matching(pairs[wanted][:, drawn]) >= 0)
        precision += matches / len(drawn)
        recall += matches / len(wanted)
    return len(seeds), int(found.sum()), precision, recall


def _walks(network: Network, seeds: Floats) -> tuple[KDTree, Floats, Iterator[Indices]]:
    """Return a mark every few metres, their headings, and the marks within a walk of each seed."""
    marks = network.sample(MARK_STEP_M)[0]
    graph, nodes = network.graph(np.append(seeds, marks))
    table = _distances(graph, nodes[: len(seeds)], nodes[len(seeds) :], WALK_M)
    walks = (np.flatnonzero(np.isfinite(distances)) for distances in table)
    return KDTree(network.points(marks)), network.headings(marks), walks


def _distances(
    graph: csr_array, sources: Indices, targets: Indices, limit_m: float = np.inf
) -> Iterator[Floats]:
    """Yield each source's distances to the targets, working on only a small table at a time."""
    for batch in np.array_split(sources, len(sources) * graph.shape[0] // MAX_TABLE_CELLS + 1):
        yield from dijkstra(graph, indices=batch, limit=limit_m)[:, targets]


def _partners(labels: Indices) -> Indices:
    """Return, for each item, how many others have its label."""
    _, group, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return sizes[group] - 1


def _evenly(points: Floats, count: int) -> Indices:
    """Pick at most `count` of `points`, spread over the map and whatever their order."""
    ranks = np.linspace(0, len(points), min(count, len(points)), endpoint=False).astype(np.intp)
    return np.lexsort(points.T)[ranks]


def _number(pairs: NDArray) -> tuple[Indices, Indices]:
    """Return the first row of each distinct pair, and each row's number among those."""
    # As complex numbers they sort several times faster than with `axis=0`.
    keys = pairs[:, 0] + 1j * pairs[:, 1]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def harmonic_mean(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0


def _share(part: float, whole: float) -> float:
    return min(1.0, float(part / whole)) if whole else 0.0


def bootstrap(tiles: NDArray, score: Callable[[Any], Any]) -> list[Any]:
    """Return the 95% interval of a score, or of each of several, of the sum of these tiles."""
    rng = np.random.default_rng(0)
    draws = [score(rng.choice(tiles, len(tiles)).sum(axis=0)) for _ in range(RESAMPLES)]
    return np.nanpercentile(draws, [2.5, 97.5], axis=0).T.tolist()


@dataclass(frozen=True)
class Agreement:
    """One question, pooled over tiles. Only places that were drawn can be right or wrong."""

    accuracy: float
    interval: list[float]
    constant: float  # the accuracy of always giving the commonest truth
    drawn: float  # the share of `total` that was drawn
    total: float  # tiles, crossings, or metres of truth with a value
    by_value: dict[str, dict[str, float | None]]  # each truth's own accuracy and total

    @classmethod
    def of(cls, tiles: Sequence[Answers]) -> Self | None:
        """Return None if no place was drawn."""
        values = sorted({truth for tile in tiles for truth, _ in tile})
        table = np.zeros((len(tiles), len(values), 3))  # what is right, what is drawn, and all
        for row, tile in zip(table, tiles, strict=True):
            for (truth, answer), amount in tile.items():
                row[values.index(truth)] += amount * np.r_[answer == truth, answer is not None, 1]
        right, drawn, total = table.sum(axis=(0, 1)).tolist()
        if not drawn:
            return None
        by_value = {
            value: {"accuracy": own[0] / own[1] if own[1] else None, "total": own[2]}
            for value, own in zip(values, table.sum(axis=0).tolist(), strict=True)
        }
        by_tile, commonest = table.sum(axis=1), table[..., 1].sum(axis=0).max().item()
        is_missed = (by_tile[:, 1] == 0) & (by_tile[:, 2] > 0)  # so it says nothing of accuracy
        interval = bootstrap(by_tile[~is_missed], lambda own: own[0] / (own[1] or np.nan))
        return cls(right / drawn, interval, commonest / drawn, drawn / total, total, by_value)


def attribute_answers(truth: Roads, proposal: Roads, name: str) -> Answers:
    """Return the metres of truth by its value and that of the proposed road which runs along it."""
    (places, values, metres), (drawn, answers, _) = _marks(truth, name), _marks(proposal, name)
    nearest = KDTree(drawn).query(places, distance_upper_bound=TOLERANCE_M)[1]
    found: Answers = Counter()
    for value, mark, step_m in zip(values, nearest, metres, strict=True):
        if value:
            found[value, answers[mark] if mark < len(answers) else None] += step_m
    return found


def _marks(roads: Roads, name: str) -> tuple[Floats, list[str], Floats]:
    """Return marks along roads, each one's value of an attribute, and its length.

    A mark holds its heading beside its place, so that a road across it is out of reach.
    """
    pieces, owners = geometry.to_pieces(lines_of(roads), STEP_M)
    angles = 2 * np.arctan2(*(pieces[:, 1] - pieces[:, 0]).T)
    headings = 0.6 * TOLERANCE_M * np.column_stack([np.cos(angles), np.sin(angles)])
    values = [str(roads[owner].attributes.get(name, "")) for owner in owners]
    return np.hstack([pieces.mean(axis=1), headings]), values, geometry.sizes(pieces)


def crossing_answers(truth: Lines, proposal: Lines) -> Answers:
    """Count the truth's crossroads and overpasses by what the proposal has nearest to each."""
    places, kinds = _crossings(truth, min_degree=4)
    drawn, answers = _crossings(proposal, min_degree=3)  # a crossroads may be drawn as two Ts
    nearest = KDTree(drawn).query(places, distance_upper_bound=CROSSING_TOLERANCE_M)[1]
    return Counter((kind, [*answers, None][n]) for kind, n in zip(kinds, nearest, strict=True))


def _crossings(lines: Lines, min_degree: int) -> tuple[Floats, list[str]]:
    degrees = geometry.degrees(geometry.split_at_junctions(lines))
    joined = np.reshape([node for node in degrees if degrees[node] >= min_degree], (-1, 2))
    apart = np.unique(geometry.crossings(geometry.to_segments(lines)[0])[1].round(6), axis=0)
    return np.vstack([joined, apart]), ["joined"] * len(joined) + ["apart"] * len(apart)
