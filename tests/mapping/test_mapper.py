import pickle

import numpy as np
import pytest
from painted import Tracer, lines, paint, sample_of, score_roads, street_grid
from predicting import in_lonlat, write_geotiff

from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.mapping.mapper import Mapper
from navgpt_lite.mapping.region import map_roads
from navgpt_lite.model.road_model import create_model
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.geometry import clip, degrees, ends, split_at_junctions
from navgpt_lite.roads.types import LabelSpec, Prediction, Road, TileSpec, lines_of

TOWN = split_at_junctions(street_grid(500, 125))
TILE_ROAD = lines([(0, 40), (128, 40)])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("navgpt_lite.roads.types.BATCH_TILES", 4)


@pytest.mark.parametrize(("max_strides", "batches"), [(1, [25]), (2, [1] * 9), (5, [1])])
def test_each_window_is_drawn_once_and_they_become_one_network(max_strides, batches):
    tracer = Tracer(max_strides=max_strides)
    found = map_roads(tracer, paint(TOWN, 500, 500))
    assert tracer.batches == batches
    assert sorted(degrees(found.roads).values()) == [1] * 16 + [4] * 16
    assert score_roads(TOWN, found.roads).apls > 0.98
    assert found.caption is None and found.summary().startswith("40 roads, ")


def test_the_roads_of_a_part_are_those_of_the_whole_and_no_chunk_is_drawn_twice(small_chunks):
    tracer, box = Tracer(), (130, 20, 258, 148)
    mapper = Mapper(tracer, open_scene(paint(TOWN, 500, 500), tracer.tile))
    part = mapper.roads(box)
    assert len(tracer.batches) == 2
    whole = mapper.roads()
    assert len(tracer.batches) == 9
    assert score_roads(clip(whole.roads, box), part.roads).apls > 0.99
    assert len(parse_caption(part.caption).roads) == 4 and part.overlay().size == (128, 128)


def test_a_tile_too_dense_for_the_token_budget_is_mapped_whole():
    truth = street_grid(128, 32)
    found = map_roads(Tracer(most_roads=12), paint(truth, 128, 128))
    assert score_roads(split_at_junctions(truth), found.roads).apls > 0.95
    assert len(parse_caption(found.caption).roads) == 40


def test_a_model_that_never_finishes_is_reported(caplog):
    map_roads(Tracer(most_roads=0), paint(TILE_ROAD, 128, 128))
    assert "ran out of tokens" in caplog.text


@pytest.mark.parametrize(("begun", "caption"), [(TILE_ROAD, "Found 1 road"), ([], "No roads")])
def test_a_cut_answer_is_kept_and_reported_when_its_parts_find_nothing(caplog, begun, caption):
    cut = Prediction(sample_of(begun).roads, unlocated=not begun, complete=False)
    answers, tracer = iter([[cut], [Prediction([])] * 4]), Tracer()
    tracer.draw = lambda images, prompts: next(answers)
    assert map_roads(tracer, paint(TILE_ROAD, 128, 128)).caption.startswith(caption)
    assert "ran out of tokens" in caplog.text


def test_no_data_is_skipped_and_holds_no_road():
    image, tracer = paint(lines([(0, 60), (640, 60)]), 640, 128), Tracer()
    image[:, 200:] = 255  # which the tracer takes for road
    (road,) = map_roads(tracer, image).roads
    assert tracer.batches == [3]
    assert 180 < road[:, 0].max() <= 201


def test_an_image_smaller_than_a_tile_keeps_its_own_pixels():
    found = map_roads(Tracer(), paint(lines([(30, 0), (30, 50)]), 70, 50))
    (road,) = lines_of(parse_caption(found.caption).roads)
    assert road == pytest.approx(np.array([(30, 0), (30, 49)]), abs=3)


def test_a_half_precision_array_is_an_image():
    assert map_roads(Tracer(), paint(TILE_ROAD, 128, 128).astype(np.float16)).roads


@pytest.mark.parametrize("max_strides", [1, 2])
def test_classes_survive_seams_and_colour_the_overlay(max_strides):
    tracer = Tracer(max_strides=max_strides)
    tracer.labels = LabelSpec({"highway": ("primary", "track")})
    main, track = lines([(0, 150), (400, 150)], [(300, 0), (300, 150)])
    found = map_roads(tracer, paint([main], 400, 200, tracks=[track]))
    assert sorted(row["highway"] for row in found.attributes) == ["primary", "primary", "track"]
    picture = found.overlay("highway")
    assert (picture.getpixel((100, 150)), picture.getpixel((300, 80))) == (
        (255, 157, 0),
        (255, 61, 242),
    )


@pytest.mark.parametrize("max_strides", [1, 2])
def test_a_traced_road_is_the_one_clicked_and_ends_on_the_roads_around(max_strides):
    tracer, (top, bottom, *sides) = (
        Tracer(max_strides=max_strides),
        lines(
            [(0, 200), (500, 200)],
            [(0, 280), (500, 280)],
            *[[(x, 200), (x, 280)] for x in (220, 260)],
        ),
    )
    scene = open_scene(paint([top, bottom, *sides], 500, 500), tracer.tile)
    mapper = Mapper(tracer, scene, [Road(top)])
    (road,) = mapper.trace((258, 240), joined_to=[bottom])
    (x0, y0), (x1, y1) = sorted(ends(road.line), key=lambda end: end[1])
    assert (x0, x1) == pytest.approx((260, 260), abs=3) and (y0, y1) == pytest.approx((200, 280))
    assert mapper.trace((60, 60)) == mapper.trace((-50, 200)) == []


def test_a_traced_road_has_the_calibrated_confidence_of_a_mapped_one():
    tracer = Tracer()
    tracer.manifest = {}
    mapper = Mapper(tracer, open_scene(paint(TILE_ROAD, 128, 128), tracer.tile))
    assert [road.confidence for road in mapper.trace((60, 40))] == mapper.roads().confidence


def test_an_area_may_be_an_array_of_bounds(tmp_path):
    write_geotiff(tmp_path / "town.tif", paint(TILE_ROAD, 128, 128))
    bounds = in_lonlat(np.array([(20.0, 100), (80, 10)])).ravel()
    (length_m,) = map_roads(Tracer(), tmp_path / "town.tif", aoi=bounds).lengths
    assert length_m == pytest.approx(60, abs=4)


def test_an_overlay_has_the_imagerys_detail_unless_it_is_huge(monkeypatch, tmp_path):
    write_geotiff(tmp_path / "fine.tif", paint(street_grid(200, 200), 200, 200), times=3)
    found = pickle.loads(pickle.dumps(map_roads(Tracer(), tmp_path / "fine.tif")))
    assert found.overlay().size == pytest.approx((600, 600), abs=1)
    monkeypatch.setattr("navgpt_lite.mapping.road_map.MAX_PIXELS", 100**2)
    picture = found.overlay()
    assert picture.size == (100, 100) and picture.getpixel((20, 50)) == (255, 157, 0)


def test_a_pointer_with_a_long_stride_still_draws_windows(tiny):
    recipe = ModelRecipe(
        encoder=tiny.dinov2, lm=tiny.vicuna, head="pointer", four_bit=False, tile_overlap=0
    )
    windows = create_model(recipe, TileSpec(1024), weights=False).windows
    assert windows.stride_px > 800 and windows.max_strides > 1
