"""Scores of a proposed network against the truth, for one pair or pooled over many.

`tally_roads` gives the five geometric ones. An `Agreement` scores what both networks say of the
roads that they share: their attributes, and how crossings join.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, dijkstra, maximum_bipartite_matching
from scipy.spatial import KDTree

from navgpt_lite.errors import UserError
from navgpt_lite.roads import geometry
from navgpt_lite.roads.geometry import project
from navgpt_lite.roads.types import Lines, Roads, lines_of

# A road network that can be measured along, which every score uses.
#
# Its edges are laid end to end on one axis, so a place on the network is a single number, its
# station, and every step below works on whole arrays of them.

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

EDGE_GAP_M = 1.0  # between edges on the axis, so that no station lies on two of them
MIN_STEP_M = 1e-6  # a shorter segment could vanish in the rounding of the axis


class Network:
    """Edges in planar metres. Their ends are the nodes, joined where they are exactly equal."""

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
        feet, share = project(points[point], self.vertices[segment[:, None] + (0, 1)])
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


def _number(pairs: NDArray) -> tuple[Indices, Indices]:
    """Return the first row of each distinct pair, and each row's number among those."""
    # As complex numbers they sort several times faster than with `axis=0`.
    keys = pairs[:, 0] + 1j * pairs[:, 1]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


MAX_NETWORK_KM = 10_000
MAX_TABLE_CELLS = 1 << 21  # of a table of distances held at once
BATCH_POINTS = 50_000

TOLERANCE_M, STEP_M = 5.0, 1.0  # of the centerline scores

# APLS has the conventions of CosmiQ's reference for SpaceNet.
SPACING_M, SNAP_M = 50.0, 4.0
MIN_DIVIDED_M = 0.75 * SPACING_M  # a shorter edge has control points only at its ends
EXACT_POINTS = 4000  # with more control points than this, routes start from only some of them
MIN_STARTS = 250

# TOPO has Sat2Graph's distances.
SEED_STEP_M, WALK_M, MARK_STEP_M, MATCH_M = 50.0, 300.0, 5.0, 11.0
MATCH_DEGREES = 45.0  # a road that merely crosses another does not match it
MAX_SEEDS = 2000

# How much there is of each truth with each answer. The answer None: that place was not drawn.
Answers = Counter[tuple[str, str | None]]

JOINED, APART = "joined", "apart"
CROSSING_TOLERANCE_M = (
    2 * TOLERANCE_M
)  # both roads may be off, and the more so where they are oblique
RESAMPLES = 1000

SCORE_NAMES = {
    "precision": "Centerline precision",
    "recall": "Centerline recall",
    "f1": "Centerline F1",
    "apls": "APLS",
    "topo_f1": "TOPO F1",
}


class Scores(NamedTuple):
    precision: float
    recall: float
    f1: float
    apls: float
    topo_f1: float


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
    if max(true_m, drawn_m) > MAX_NETWORK_KM * 1000:
        raise UserError(
            f"a network of {max(true_m, drawn_m) / 1000:,.0f} km is over the {MAX_NETWORK_KM:,} km "
            "that can be scored at once. Clip it, or cut it into a folder of smaller files."
        )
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
    controls = control_points(network)
    points = network.points(controls)
    snapped = other.snap(points, SNAP_M)
    found = ~np.isnan(snapped)
    if found.sum() < 2:
        return 0.0
    graph, nodes = network.graph(controls)
    other_graph, other_nodes = other.graph(snapped[found])
    part = connected_components(graph)[1][nodes].astype(np.intp)
    other_part = connected_components(other_graph)[1][other_nodes]
    shared_part = part[found] * other_graph.shape[0] + other_part
    routes, shared_routes = _partners(part), _partners(shared_part)
    if not shared_routes.any():
        return 0.0

    nodes, usable = nodes[found], np.flatnonzero(shared_routes)
    count = max(MIN_STARTS, EXACT_POINTS**2 // len(controls))
    starts = usable[_evenly(points[found][usable], count)]
    similarity = 0.0
    for batch in _in_batches(starts, graph, other_graph):
        is_route = shared_part[batch, None] == shared_part
        is_route[np.arange(len(batch)), batch] = False
        lengths = dijkstra(graph, indices=nodes[batch])[:, nodes][is_route]
        others = dijkstra(other_graph, indices=other_nodes[batch])[:, other_nodes][is_route]
        similarity += np.maximum(0, 1 - np.abs(others - lengths) / lengths).sum()
    return float(similarity / shared_routes[starts].sum() * shared_routes.sum() / routes.sum())


def control_points(network: Network) -> Floats:
    """Return the stations of the nodes, and of points that divide each long edge equally."""
    shares = np.maximum(2, np.ceil(network.lengths / SPACING_M - 1e-9)).astype(np.intp)
    counts = np.where(network.lengths < MIN_DIVIDED_M, 0, shares - 1)
    return np.append(network.nodes, network.spread(counts, shares, 1))


def _partners(labels: Indices) -> Indices:
    """Return, for each item, how many others have its label."""
    _, group, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return sizes[group] - 1


def compare_walks(truth: Network, proposal: Network) -> tuple[int, int, float, float]:
    """Return TOPO's fields of a `Tally`: do walks from the same seeds pass the same marks?"""
    truth, proposal = (
        Network(geometry.split_at_junctions(side.edges)) for side in (truth, proposal)
    )
    seeds = truth.sample(SEED_STEP_M)[0]
    seeds = seeds[_evenly(truth.points(seeds), MAX_SEEDS)]
    snapped = proposal.snap(truth.points(seeds), MATCH_M)
    found = ~np.isnan(snapped)
    if not found.any():
        return len(seeds), 0, 0, 0

    true, proposed = _Marked(truth, seeds[found]), _Marked(proposal, snapped[found])
    candidates = _candidates(true, proposed)
    precision = recall = 0.0
    for batch in _in_batches(np.arange(found.sum()), true.graph, proposed.graph):
        for wanted, drawn in zip(true.walk(batch), proposed.walk(batch), strict=True):
            matching = maximum_bipartite_matching(candidates[wanted][:, drawn])
            matches = np.count_nonzero(matching >= 0)
            precision += matches / len(drawn)
            recall += matches / len(wanted)
    return len(seeds), int(found.sum()), precision, recall


class _Marked:
    """A network with a mark every few metres, ready to be walked from its seeds."""

    def __init__(self, network: Network, seeds: Floats) -> None:
        marks = network.sample(MARK_STEP_M)[0]
        self.points, self.headings = network.points(marks), network.headings(marks)
        self.graph, nodes = network.graph(np.append(seeds, marks))
        self._seeds, self._marks = np.split(nodes, [len(seeds)])

    def walk(self, seeds: Indices) -> list[Indices]:
        """Return the marks within a walk of each of these seeds."""
        distances = dijkstra(self.graph, indices=self._seeds[seeds], limit=WALK_M)
        return [np.flatnonzero(reached[self._marks]) for reached in np.isfinite(distances)]


def _candidates(true: _Marked, proposed: _Marked) -> csr_array:
    """Return which true marks (rows) may match which proposed ones (columns)."""
    near = KDTree(true.points).sparse_distance_matrix(
        KDTree(proposed.points), MATCH_M, output_type="ndarray"
    )
    cosine = np.abs((true.headings[near["i"]] * proposed.headings[near["j"]]).sum(axis=1))
    near = near[cosine >= np.cos(np.radians(MATCH_DEGREES))]
    entries = np.ones(len(near), dtype=bool), (near["i"], near["j"])
    return csr_array(entries, shape=(len(true.points), len(proposed.points)))


def _evenly(points: Floats, count: int) -> Indices:
    """Pick at most `count` of `points`, spread over the map and whatever their order."""
    ranks = np.linspace(0, len(points), min(count, len(points)), endpoint=False).astype(np.intp)
    return np.lexsort(points.T)[ranks]


def _in_batches(sources: Indices, *graphs: csr_array) -> list[Indices]:
    """Cut `sources` into batches whose distance tables stay small."""
    size = max(1, MAX_TABLE_CELLS // max(graph.shape[0] for graph in graphs))
    return [sources[start : start + size] for start in range(0, len(sources), size)]


def harmonic_mean(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0


def _share(part: float, whole: float) -> float:
    return min(1.0, float(part / whole)) if whole else 0.0


@dataclass(frozen=True)
class Agreement:
    """One question, pooled over tiles. Only places that were drawn can be right or wrong."""

    accuracy: float
    interval: list[float]  # 95%, over tiles
    constant: float  # the accuracy of always giving the commonest truth
    drawn: float  # the share of `total` that was drawn
    total: float  # metres of truth with a value, or crossings
    by_value: dict[str, dict[str, float]]  # each truth's own accuracy and total

    @classmethod
    def of(cls, tiles: Sequence[Answers]) -> "Agreement | None":
        """Return None if no place was drawn."""
        values = sorted({truth for tile in tiles for truth, _ in tile})
        table = np.zeros((len(tiles), len(values), 3))
        for row, tile in zip(table, tiles, strict=True):
            for (truth, answer), amount in tile.items():
                row[values.index(truth)] += amount * np.array(
                    [answer == truth, answer is not None, 1]
                )
        right, drawn, total = table.sum(axis=0).T
        if not drawn.any():
            return None
        scored = table.sum(axis=1)[table[..., 1].any(axis=1)]
        rng = np.random.default_rng(0)
        draws = np.array([rng.choice(scored, len(scored)).sum(axis=0) for _ in range(RESAMPLES)])
        by_value: dict[str, Any] = {
            value: {
                "accuracy": float(right[n] / drawn[n]) if drawn[n] else None,
                "total": float(total[n]),
            }
            for n, value in enumerate(values)
        }
        return cls(
            float(right.sum() / drawn.sum()),
            np.percentile(draws[:, 0] / draws[:, 1], [2.5, 97.5]).tolist(),
            float(drawn.max() / drawn.sum()),
            float(drawn.sum() / total.sum()),
            float(total.sum()),
            by_value,
        )


def attribute_answers(truth: Roads, proposal: Roads, name: str) -> Answers:
    """Return the metres of truth by its value and that of the proposed road which runs along it."""
    truth = [road for road in truth if name in road.attributes]
    (places, owners, metres), (drawn, drawn_owners, _) = _marks(truth), _marks(proposal)
    nearest = KDTree(drawn).query(places, distance_upper_bound=TOLERANCE_M)[1]
    values = [*(str(road.attributes.get(name, "")) for road in proposal), None]
    answers: Answers = Counter()
    for true, answer, step in zip(
        owners, np.append(drawn_owners, -1)[nearest], metres, strict=True
    ):
        answers[str(truth[true].attributes[name]), values[answer]] += step
    return answers


def crossing_answers(truth: Lines, proposal: Lines) -> Answers:
    """Count the truth's crossroads and overpasses by what the proposal has nearest to each."""
    places, kinds = _crossings(truth, min_degree=4)
    drawn, answers = _crossings(proposal, min_degree=3)  # a crossroads may be drawn as two Ts
    nearest = KDTree(drawn).query(places, distance_upper_bound=CROSSING_TOLERANCE_M)[1]
    return Counter((kind, [*answers, None][n]) for kind, n in zip(kinds, nearest, strict=True))


def _marks(roads: Roads) -> tuple[Floats, np.ndarray, np.ndarray]:
    """Return marks along roads, with their owners and lengths.

    A mark holds its heading beside its place, so that a road across it is out of reach.
    """
    pieces, owners = geometry.to_pieces(lines_of(roads), STEP_M)
    angles = 2 * np.arctan2(*(pieces[:, 1] - pieces[:, 0]).T)
    headings = 0.6 * TOLERANCE_M * np.column_stack([np.cos(angles), np.sin(angles)])
    return np.hstack([pieces.mean(axis=1), headings]), owners, geometry.sizes(pieces)


def _crossings(lines: Lines, min_degree: int) -> tuple[Floats, list[str]]:
    joined = [
        at
        for at, count in geometry.degrees(geometry.split_at_junctions(lines)).items()
        if count >= min_degree
    ]
    apart = np.unique(geometry.crossings(geometry.to_segments(lines)[0])[1].round(6), axis=0)
    kinds = [JOINED] * len(joined) + [APART] * len(apart)
    return np.vstack([np.reshape(joined, (-1, 2)), apart]), kinds
