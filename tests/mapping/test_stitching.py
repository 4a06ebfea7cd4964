import numpy as np
import pytest
from painted import lines, street_grid
from PIL import Image

from navgpt_lite.mapping.mapper import tile_windows
from navgpt_lite.mapping.stitching import stitch
from navgpt_lite.mapping.voting import View
from navgpt_lite.metrics.scores import score_roads
from navgpt_lite.roads.geometry import clip, degrees, length, split_at_junctions
from navgpt_lite.roads.skeleton import mask_to_roads

SIZE = 560
WINDOWS = tile_windows(SIZE, SIZE, 224)


def views_of(draw, windows=WINDOWS):
    drawn = [clip(draw(number), window) for number, window in enumerate(windows)]
    return [View(w, roads, [0.9] * len(roads)) for w, roads in zip(windows, drawn, strict=True)]


def shape(roads):
    return sorted(degrees(split_at_junctions(roads)).values())


@pytest.mark.parametrize(
    "truth",
    [
        pytest.param([], id="nothing"),
        pytest.param(street_grid(SIZE, 112), id="junctions midway between tiles"),
        pytest.param(street_grid(SIZE, 224), id="roads along tile edges"),
        pytest.param(lines([(0, 100), (SIZE, 400)], [(0, 104), (SIZE, 404)]), id="carriageways"),
        pytest.param(lines([(0, 200), (SIZE, 210)], [(300, 0), (310, SIZE)]), id="a bridge"),
        pytest.param(lines([(0, 200), (SIZE, 200)], [(300, 0), (300, 196)]), id="a dead end"),
        pytest.param(lines([(90, 90), (400, 99), (300, 450), (90, 90)]), id="a ring"),
    ],
)
def test_tiles_that_agree_give_their_roads_back(truth):
    roads, confidence = stitch(views_of(lambda _: truth))
    assert shape(roads) == shape(truth)
    assert sum(map(length, roads)) == pytest.approx(sum(map(length, truth)), abs=0.5)
    assert confidence == pytest.approx([0.9] * len(roads))


@pytest.mark.parametrize("step", [112, 150])
@pytest.mark.parametrize("seed", range(3))
def test_tiles_that_disagree_by_pixels_leave_no_seam_double_or_stub(seed, step):
    truth, rng = street_grid(SIZE, step), np.random.default_rng(seed)
    shifts = rng.uniform(-1.5, 1.5, (len(WINDOWS), 2))
    roads, _ = stitch(views_of(lambda number: [road + shifts[number] for road in truth]))
    assert shape(roads) == shape(truth)
    assert score_roads(split_at_junctions(truth), roads).apls > 0.98


def test_a_crossroads_stays_one_wherever_tiles_hand_over():
    truth, rng = street_grid(SIZE, 29), np.random.default_rng(0)
    bends = rng.normal(0, 0.7, (len(WINDOWS), SIZE // 29 + 2, SIZE // 29 + 2, 2))

    def draw(number):
        return [road + bends[number][*(road // 29).astype(int).T] for road in truth]

    roads, _ = stitch(views_of(draw))
    assert sum(degree - 2 for degree in shape(roads) if degree > 2) == 2 * 19**2


def test_a_road_that_one_tile_misses_is_whole_but_less_sure():
    truth = lines([(0, 200), (SIZE, 220)])
    (road,), (confidence,) = stitch(views_of(lambda number: [] if number == 5 else truth))
    assert length(road) == pytest.approx(length(truth[0]), abs=0.5)
    assert 0.6 < confidence < 0.85


def test_a_dead_end_that_one_tile_imagines_goes_but_a_link_stays():
    truth = lines([(0, 150), (SIZE, 150)], [(0, 200), (SIZE, 200)])
    link, spur = lines([(160, 150), (160, 200)], [(280, 150), (280, 180)])
    roads, _ = stitch(views_of(lambda number: [*truth, link, spur] if number == 5 else truth))
    assert shape(roads) == [1, 1, 1, 1, 3, 3]


def test_a_road_that_every_tile_doubts_goes():
    roads = lines([(0, 150), (SIZE, 150)], [(0, 200), (SIZE, 200)])
    views = [View(w, clip(roads, w), [0.9, 0.3]) for w in WINDOWS if w[1] < 150]
    (road,), _ = stitch(views)
    assert road[:, 1] == pytest.approx(150)


def test_roads_that_only_different_tiles_drew_meet_where_they_cross():
    across, down = lines([(0, 170), (336, 170)], [(170, 0), (170, 336)])
    views = views_of(lambda n: [across if n in (0, 3) else down], tile_windows(336, 336, 224))
    assert 4 in shape(stitch(views)[0])


def test_any_scribbles_stitch_into_a_network():
    for seed in range(15):
        rng = np.random.default_rng(seed)
        walks = rng.uniform(0, 96, (4, 6, 1, 2)) + rng.normal(0, 9, (4, 6, 5, 2)).cumsum(axis=2)
        walks = (walks / 4).round() * 4 if seed % 2 else walks
        roads, confidence = stitch(
            views_of(lambda n, walks=walks: list(walks[n]), tile_windows(96, 96, 64))
        )
        assert len(split_at_junctions(roads)) == len(roads) == len(confidence)
        assert all(0 < sure <= 1 for sure in confidence)


def test_real_roads_survive_tiling(shared):
    mask = Image.open(shared / "data/massachusetts/train/masks/10078675_15.png").convert("L")
    truth = mask_to_roads(np.array(mask) > 127)
    roads, _ = stitch(views_of(lambda _: truth, tile_windows(*mask.size, 224)))
    assert score_roads(truth, roads).apls >= 0.98
