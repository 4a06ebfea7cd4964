import itertools
import json

import networkx as nx
import numpy as np
import pytest
import shapely
from painted import score_roads

from navgpt_lite.metrics import Network, apls, path_similarity, pool, tally_roads


def lines(*roads):
    return [np.array(road, float) for road in roads]


def town(rng, size=5, keep=0.85, noise_m=0.0):
    """Bent streets between the same junctions every time, with some of them left out."""
    junctions = np.stack(np.mgrid[:size, :size], -1) * 90.0
    junctions += np.random.default_rng(0).normal(0, 15, junctions.shape)
    junctions += rng.normal(0, noise_m, junctions.shape)
    pairs = [
        *zip(junctions[:-1].reshape(-1, 2), junctions[1:].reshape(-1, 2), strict=True),
        *zip(junctions[:, :-1].reshape(-1, 2), junctions[:, 1:].reshape(-1, 2), strict=True),
    ]
    return [np.array([a, (a + b) / 2 + 6, b]) for a, b in pairs if rng.random() < keep]


def test_apls_matches_the_reference_in_both_directions(shared):
    folder = shared / "data/apls"

    def read(name):
        features = json.loads((folder / name).read_text())["features"]
        return Network.of(lines(*(feature["geometry"]["coordinates"] for feature in features)))

    cases = json.loads((folder / "expected.json").read_text())["cases"]
    assert len(cases) == 10
    for case in cases:
        truth, proposal = read(case["truth"]), read(case["proposal"])
        assert apls(truth, proposal) == pytest.approx(case["apls"], abs=1e-9)
        assert path_similarity(truth, proposal) == pytest.approx(case["gt_onto_prop"], abs=1e-9)
        assert path_similarity(proposal, truth) == pytest.approx(case["prop_onto_gt"], abs=1e-9)


def slow_path_similarity(roads, others):
    """The definition, one route at a time."""

    def routes(roads, points):
        shapes = [shapely.LineString(road) for road in roads]
        stops = [
            [(0, tuple(road[0])), (shape.length, tuple(road[-1]))]
            for road, shape in zip(roads, shapes, strict=True)
        ]
        for name, point in enumerate(points):
            nearest = shapely.distance(shapes, point).argmin()
            if shapes[nearest].distance(point) <= 4:
                stops[nearest].append((shapes[nearest].project(point), name))
        graph = nx.MultiGraph()
        for along in stops:
            for (a, u), (b, v) in itertools.pairwise(sorted(along, key=lambda stop: stop[0])):
                graph.add_edge(u, v, weight=b - a)
        return dict(nx.all_pairs_dijkstra_path_length(graph))

    points = [shapely.Point(end) for end in {tuple(road[i]) for road in roads for i in (0, -1)}]
    for shape in map(shapely.LineString, roads):
        parts = 1 if shape.length < 37.5 else max(2, int(np.ceil(shape.length / 50)))
        points += [shape.interpolate(k / parts, normalized=True) for k in range(1, parts)]
    own, other = routes(roads, points), routes(others, points)
    return np.mean(
        [
            max(0, 1 - abs(other.get(a, {}).get(b, np.inf) - own[a][b]) / own[a][b])
            for a, b in itertools.permutations(range(len(points)), 2)
            if b in own[a]
        ]
    )


@pytest.mark.parametrize("seed", range(5))
def test_path_similarity_agrees_with_its_definition(seed):
    rng = np.random.default_rng(seed)
    truth, proposal = town(rng, 4, 0.7), town(rng, 4, 0.7, noise_m=2)
    fast = path_similarity(Network.of(truth), Network.of(proposal))
    assert fast == pytest.approx(slow_path_similarity(truth, proposal))


def test_a_gap_costs_little_centerline_and_much_connectivity():
    scores = score_roads(lines([(0, 0), (200, 0)]), lines([(0, 0), (110, 0)], [(130, 0), (200, 0)]))
    assert (scores.precision, scores.recall) == pytest.approx((1, 0.95))
    assert scores.apls == pytest.approx(2 * 0.4 / 1.4)  # 4 of the 10 routes survive
    recall = (2 * 22 + 2 * 14) / 4 / 40  # two seeds on each side, of 22 and 14 marks out of 40
    assert scores.topo_f1 == pytest.approx(2 * recall / (1 + recall))


@pytest.mark.parametrize(
    ("shift_m", "expected"),
    [(3.9, (1, 1, 1)), (4.9, (1, 0, 1)), (5.1, (0, 0, 1)), (10.9, (0, 0, 1)), (11.1, (0, 0, 0))],
)
def test_each_score_has_its_own_reach(shift_m, expected):
    scores = score_roads(lines([(0, 0), (200, 0)]), lines([(0, shift_m), (200, shift_m)]))
    assert (scores.f1, scores.apls, scores.topo_f1) == pytest.approx(expected)


def test_topo_matches_a_doubled_road_only_once():
    hairpin = lines([(0, 2), (100, 2), (100, -2), (0, -2)])
    scores = score_roads(lines([(0, 0), (100, 0)]), hairpin)
    assert scores.f1 == 1
    assert scores.topo_f1 == pytest.approx(2 / 3, abs=0.02)


def test_topo_does_not_match_a_road_that_only_crosses():
    assert score_roads(lines([(-20, 0), (20, 0)]), lines([(0, -20), (0, 20)])).topo_f1 == 0


def test_lines_meet_at_shared_vertices_and_not_at_bridges():
    arms = lines(*([(0, 0), end] for end in [(90, 0), (-70, 0), (0, 80), (0, -60)]))
    through = lines([(-70, 0), (0, 0), (90, 0)], [(0, -60), (0, 0), (0, 80)])
    bridge = lines([(-70, 0), (90, 0)], [(0, -60), (0, 80)])
    assert score_roads(arms, through) == pytest.approx((1, 1, 1, 1, 1))
    assert score_roads(through, arms[:3]) == pytest.approx(score_roads(arms, arms[:3]))
    assert score_roads(arms, bridge).apls < 0.7


def test_loops_parallel_edges_and_hairline_segments_score_one_against_themselves():
    roads = lines(
        [(0, 0), (30, 0)],
        [(0, 0), (15, 9), (30, 0)],
        [(30, 0), (60, 20), (60, -20), (30, 0)],
        [(200, 0), (260, 0), (230, 50), (200, 0)],
        [(0, 0), (-1e-15, 0)],
        [(-1e-15, 0), (-80, 0)],
        [(500, 500), (500, 500)],
    )
    assert score_roads(roads, roads) == pytest.approx((1, 1, 1, 1, 1))


def test_the_shorter_of_two_parallel_edges_is_the_route():
    network = Network.of(lines([(0, 0), (15, 9), (30, 0)], [(0, 0), (30, 0)]))
    assert network.graph(network.nodes)[0][0, 1] == pytest.approx(30)


@pytest.mark.parametrize("seed", range(5))
def test_scores_ignore_order_direction_repeats_and_origin(seed):
    rng = np.random.default_rng(seed)
    truth, proposal = town(rng), town(rng, noise_m=2)

    def jumbled(roads):
        roads = [*roads, *(road[::-1] for road in roads[:5]), np.repeat(roads[0], 2, axis=0)]
        origin = np.array([6e5, 4e6])
        return [roads[i][:: rng.choice([-1, 1])] + origin for i in rng.permutation(len(roads))]

    scores = score_roads(truth, proposal)
    assert all(0 < score < 1 for score in scores)
    assert score_roads(jumbled(truth), jumbled(proposal)) == pytest.approx(scores, abs=1e-4)


def test_sampled_routes_in_small_batches_stay_close_to_the_exact_score(monkeypatch):
    rng = np.random.default_rng(1)
    truth, proposal = Network.of(town(rng, 18, 0.95)), Network.of(town(rng, 18, 0.75, noise_m=2))
    exact = apls(truth, proposal)
    monkeypatch.setattr("navgpt_lite.metrics.EXACT_POINTS", 100)
    monkeypatch.setattr("navgpt_lite.metrics.MAX_TABLE_CELLS", 50_000)
    assert 0 < abs(apls(truth, proposal) - exact) < 0.005


def test_an_empty_side_scores_zero():
    road = lines([(0, 0), (100, 0)])
    assert score_roads(road, []) == score_roads([], road) == score_roads([], []) == (0,) * 5


def test_pooling_weighs_centerlines_by_length_and_skips_pairs_with_no_roads():
    long, short = lines([(0, 0), (300, 0)]), lines([(0, 0), (100, 0)])
    scores = pool([tally_roads(long, long), tally_roads(short, []), tally_roads([], [])]).scores()
    assert (scores.precision, scores.recall, scores.apls) == pytest.approx((1, 0.75, 0.5))
