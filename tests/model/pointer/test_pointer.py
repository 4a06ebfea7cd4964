import numpy as np
import pytest
import torch
from painted import sample_of

from navgpt_lite.model.pointer.canvas import REACH_CELLS
from navgpt_lite.model.pointer.cells import distances
from navgpt_lite.model.pointer.strokes import OFF_TILE, Pen, plan_moves
from navgpt_lite.model.road_model import create_model
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import parse_caption, write_caption
from navgpt_lite.roads.geometry import canonical, to_segments
from navgpt_lite.roads.tile import TileSpec

SIDE = 48
CROSS = [np.array([[24.0, 24.0], end]) for end in ([24, 0], [24, 47], [0, 24], [47, 24])]


def random_roads(rng):
    lines = [rng.integers(0, 6, (rng.integers(2, 5), 2)) * 40.0 for _ in range(rng.integers(1, 5))]
    return canonical(lines, 224)


def distance_to(segments):
    start, end = torch.tensor(np.array(segments), dtype=torch.float32).unbind(1)
    return distances(start, end, SIDE).amin(0)


@pytest.mark.parametrize("seed", range(40))
def test_moves_cover_the_roads_and_stay_on_them(seed, monkeypatch):
    monkeypatch.setattr("navgpt_lite.model.pointer.strokes.JITTER_CELLS", 0)
    rng = np.random.default_rng(seed)
    roads = [road * SIDE / 224 for road in random_roads(rng)]
    moves = plan_moves(roads, rng)
    steps = np.stack([moves.at, moves.target], axis=1)[moves.target[:, 0] != OFF_TILE[0]]
    true, drawn = distance_to(to_segments(roads)[0]), distance_to(steps)
    assert drawn[true < 0.75].max() < 2
    assert true[drawn < 0.75].max() < 2
    assert np.abs(steps[:, 1] - steps[:, 0]).max() < REACH_CELLS
    assert len(moves.undrawn) == (moves.pen == Pen.UP).sum()
    assert [len(points) > 0 for points in moves.undrawn][-2:] == [True, False]


def test_a_crossing_is_two_strokes_in_either_order(monkeypatch):
    monkeypatch.setattr("navgpt_lite.model.pointer.strokes.BREAK_CHANCE", 0)
    plans = [plan_moves(CROSS, np.random.default_rng(seed)) for seed in range(20)]
    assert {(moves.pen == Pen.DOWN).sum() for moves in plans} == {2}
    assert {np.ptp(moves.undrawn[1][:, 0]) > 0 for moves in plans} == {True, False}


def test_an_empty_tile_is_one_token():
    assert plan_moves([], np.random.default_rng(0)).tokens == 1


@pytest.fixture
def model(tiny, float32):
    torch.manual_seed(0)
    recipe = ModelRecipe(
        encoder=tiny.dinov2, lm=tiny.vicuna, four_bit=False, head="pointer", max_tokens=60
    )
    model = create_model(recipe, TileSpec())
    torch.nn.init.normal_(model.head.choose.weight, std=0.02)
    torch.nn.init.constant_(model.head.cells.road.bias, 0)
    return model


@pytest.fixture
def features(model):
    images = np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), np.uint8)
    return model.encoder(list(images), model.feature_names)


def rows(features, index):
    return {name: value[index : index + 1] for name, value in features.items()}


def test_the_loss_of_a_batch_is_the_sum_of_its_tiles(model, features):
    rng = np.random.default_rng(0)
    examples = [model.example(sample_of(roads), rng) for roads in (random_roads(rng), [], CROSS)]
    model.train()
    alone = sum(model(rows(features, i), [example]) for i, example in enumerate(examples))
    assert model(features, examples).item() == pytest.approx(alone.item(), rel=1e-5)


def test_a_batch_draws_what_single_tiles_draw(model, features):
    together = model.decode(features)
    assert any(drawing.roads for drawing in together)
    for index, drawing in enumerate(together):
        assert write_caption(model.decode(rows(features, index))[0]) == write_caption(drawing)


def test_an_answer_that_runs_out_of_tokens_says_so_and_still_parses(model, features):
    for drawing in model.decode(features):
        assert not drawing.complete
        assert len(parse_caption(write_caption(drawing)).roads) == len(drawing.roads)
        assert all(road.line.min() >= 0 and road.line.max() < 224 for road in drawing.roads)
