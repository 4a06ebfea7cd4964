import numpy as np
import pytest
from painted import lines

from navgpt_lite.roads.geometry import degrees, length, to_pieces, vertices
from navgpt_lite.roads.topology import connect, find_gaps, insert_junctions, insert_vertices
from navgpt_lite.roads.types import Road


def test_four_strokes_that_stop_short_in_couples_make_one_crossroads():
    left, up = [(0, 50), (48, 49)], [(49, 0), (49, 48)]
    right, down = [(100, 50), (52, 51)], [(51, 100), (51, 52)]
    network = connect(lines(left, up, right, down), snap_px=6)
    assert sorted(degrees(network).values()) == [1, 1, 1, 1, 4]


@pytest.mark.parametrize("seed", range(10))
def test_points_on_lines_become_vertices_and_no_line_changes_shape(seed):
    rng = np.random.default_rng(seed)
    before = list(rng.uniform(0, 99, (3, 4, 2)))
    places = rng.permutation(to_pieces(before, 9)[0][:, 0])[:12] + rng.normal(0, 1e-3, (12, 2))
    after, points = insert_vertices(before, places)
    assert set(vertices(points)) <= set(vertices(np.concatenate(after)))
    for old, new in zip(before, after, strict=True):
        assert [point for point in vertices(new) if point in vertices(old)] == vertices(old)
        assert length(new) == pytest.approx(length(old), abs=1e-3)


def test_a_junction_splits_only_the_nearest_road_and_near_points_share_it():
    main, other = map(Road, lines([(0, 0), (50, 0)], [(0, 9), (50, 9)]))
    roads, nodes = insert_junctions([main, other], [(20, 2), (21, -1), (49, 1), (30, 99)], 5, 2)
    assert nodes == {(20, 2): (20, 0), (21, -1): (20, 0), (49, 1): (50, 0)}
    assert [length(road.line) for road in roads] == [20, 30, 50] and roads[2] is other


def test_a_dead_end_is_linked_to_the_nearest_usable_road():
    others = lines([(0, 13), (40, 13)], [(25, 0), (25, 12)])
    gaps = find_gaps(lines([(0, 10), (20, 10)]), 8, 5, settled={(0, 10)}, others=others)
    assert gaps.shortest(gaps.targets > 0).links.tolist() == [[[20, 10], [20, 13]]]
    assert gaps.shortest(gaps.targets == 2).links.tolist() == [[[20, 10], [25, 10]]]
