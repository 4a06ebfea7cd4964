from itertools import chain, pairwise

import numpy as np
import pytest
import shapely
from painted import lines, score_roads, street_grid

from navgpt_lite.mapping.seams import cover, stitch
from navgpt_lite.roads.geometry import clip, degrees, length, split_at_junctions
from navgpt_lite.roads.types import Road, WindowGrid, lines_of

SIZE, SEAM = 560, 196
GRID = WindowGrid(168, 56)


def windows_of(size=SIZE, grid=GRID):
    return cover(shapely.box(0, 0, size, size), (0, 0, size, size), (0, 0), grid)


def stitched(draw, windows=None, tile_px=224, describe=lambda _: (0.9,)):
    """Stitch windows of which the nth draws its part of `draw(n)`."""
    drawn = [
        (w.core, [Road(line, *describe(n)) for line in clip(split_at_junctions(draw(n)), w.box)])
        for n, w in enumerate(windows or windows_of())
    ]
    return list(chain(*stitch(drawn, tile_px)))


def shape(network):
    return sorted(degrees(network).values())


NETWORKS = {
    "nothing": [],
    "junctions on the seams": street_grid(SIZE, 56),
    "junctions beside them": [(road - 1.5).clip(0) for road in street_grid(SIZE, 56)],
    "a shallow crossing": lines([(0, SEAM - 9), (SIZE, SEAM + 9)]),
    "carriageways across": lines([(0, 100), (SIZE, 400)], [(0, 109), (SIZE, 409)]),
    "carriageways along": lines(
        [(0, SEAM - 4), (SIZE, SEAM - 4)], [(0, SEAM + 4), (SIZE, SEAM + 4)]
    ),
    "a bridge": lines([(0, 190), (SIZE, 200)], [(300, 0), (310, SIZE)]),
    "a ring": lines([(90, 90), (400, 99), (300, 450), (90, 90)]),
    "a loop on a stem": lines([(20, 20), (90, 90)], [(90, 90), (400, 99), (300, 450), (90, 90)]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_windows_that_agree_give_their_roads_back(name):
    truth = split_at_junctions(NETWORKS[name])
    roads = stitched(lambda _: truth)
    assert shape(lines_of(roads)) == shape(truth)
    assert sum(map(length, lines_of(roads))) == pytest.approx(sum(map(length, truth)), rel=1e-3)
    assert [road.confidence for road in roads] == pytest.approx([0.9] * len(roads))


@pytest.mark.parametrize("name", list(NETWORKS)[1:])
@pytest.mark.parametrize("seed", range(3))
def test_windows_that_disagree_by_pixels_leave_no_gap_double_or_stub(name, seed):
    truth = split_at_junctions(NETWORKS[name])
    shifts = np.random.default_rng(seed).uniform(-1, 1, (9, 2))
    network = lines_of(stitched(lambda n: [road + shifts[n] for road in truth]))
    assert shape(network) == shape(truth)
    assert score_roads(truth, network).apls > 0.97


@pytest.mark.parametrize("seed", range(10))
def test_a_road_that_wanders_along_a_seam_stays_one_road(seed):
    along = np.arange(0, SIZE + 1, 8.0)
    wobble = np.random.default_rng(seed).normal(0, 0.8, (9, len(along)))
    (road,) = stitched(lambda n: [np.column_stack([along, SEAM + wobble[n]])])
    assert length(road.line) == pytest.approx(SIZE, rel=0.03)


def test_distances_scale_with_the_tile():
    scale, truth = 1280 / 224, split_at_junctions(street_grid(SIZE, 140))
    shifts = np.random.default_rng(0).uniform(-1, 1, (9, 2))
    windows = windows_of(3200, WindowGrid(960, 320))
    roads = stitched(lambda n: [(road + shifts[n]) * scale for road in truth], windows, 1280)
    assert len(roads) == len(truth) == 40


def test_a_road_that_only_one_window_drew_joins_the_road_across_the_seam():
    main, side = lines([(0, 199), (100, 199), (SIZE, 199)], [(100, 20), (100, 199)])
    roads = stitched(lambda n: [main, side] if n == 0 else [main])
    assert shape(lines_of(roads)) == [1, 1, 1, 3]


def test_a_roads_class_does_not_change_at_a_seam():
    def describe(number):
        return 0.9, {"highway": "track" if number == 1 else "primary"}, {"highway": 0.8}

    (road,) = stitched(lambda _: lines([(0, 50), (SIZE, 60)]), describe=describe)
    assert road.attributes == {"highway": "primary"}
    assert road.attribute_confidence["highway"] == pytest.approx(0.8 * 0.7, abs=0.03)


def test_finished_roads_are_yielded_before_the_last_row_is_drawn():
    truth, windows = split_at_junctions(street_grid(SIZE, 56)), windows_of()
    drawn = iter([(w.core, list(map(Road, clip(truth, w.box)))) for w in windows])
    assert len(next(stitch(drawn, 224))) > 20 and len(list(drawn)) >= 5


@pytest.mark.parametrize("seed", range(30))
def test_any_scribbles_stitch_into_roads(seed):
    rng = np.random.default_rng(seed)
    walks = rng.uniform(170, 220, (9, 6, 1, 2)) + rng.normal(0, 9, (9, 6, 5, 2)).cumsum(axis=2)
    walks = (walks / 4).round() * 4 if seed % 2 else walks
    roads = stitched(lambda n: list(walks[n]))
    assert roads and all(length(road.line) > 0 and 0 < road.confidence <= 1 for road in roads)


@pytest.mark.parametrize("seed", range(20))
def test_windows_lie_on_the_grounds_grid_and_their_cores_tile_the_scene(seed):
    rng = np.random.default_rng(seed)
    (width, height), origin = rng.integers(1, 3000, 2), tuple(rng.integers(-(10**7), 10**7, 2))
    grid = WindowGrid(196, 224, int(rng.integers(2, 6)))
    windows = cover(shapely.box(0, 0, width, height), (0, 0, width, height), origin, grid)
    assert sum(shapely.box(*w.core).area for w in windows) == width * height
    for window in windows:
        assert not (np.add(window.box[:2], origin) % 196).any()
        assert max(window.size) <= grid.max_strides * 196 + 224
    assert all(a.box[2] - b.box[0] == 224 for a, b in pairwise(windows) if a.core[1] == b.core[1])


def test_empty_space_takes_no_window():
    area = shapely.box(10, 10, 90, 90) | shapely.box(10**6, 10**6, 10**6 + 9, 10**6 + 9)
    windows = cover(area, (0, 0, 2 * 10**6, 2 * 10**6), (0, 0), WindowGrid(196, 224, 11))
    assert [max(window.size) for window in windows] == [420, 420]
