import json
import shutil
from itertools import islice

import numpy as np
import pytest
import rasterio
import torch
from chat_model import CAPTION, FOREST, SIZE_PX, TOWN, learned_folder, without_downloads
from geodata import write_raster
from painted import Tracer, lines, paint, street_grid
from PIL import Image
from random_checkpoints import write_vlm
from rasterio import warp
from sketches import IMAGES, TILE, new_model, teach

from navgpt_lite import Conversation, UserError, load_model, map_roads
from navgpt_lite.adapters.adapter import save_adapter
from navgpt_lite.conversation import guesser
from navgpt_lite.conversation.conversation import Turn
from navgpt_lite.model.road_model import create_model
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.geometry import clip, length
from navgpt_lite.roads.types import Prediction, Road, TileSpec

QUESTIONS = ["Is there a road?", "How many?", "Where are they?"]
UTM, WEST, NORTH = "EPSG:32631", 448_000, 5_412_000


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return learned_folder(tmp_path_factory.getbasetemp(), tiny.dinov2, tiny.vicuna)


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder / "model")


@pytest.fixture(autouse=True)
def tiny_vlm(folder, monkeypatch):
    without_downloads(monkeypatch, folder / "vlm")
    monkeypatch.setattr(guesser, "REPLY_TOKENS", 20)


@pytest.fixture
def scene(tmp_path):
    """A georeferenced forest of 5 x 3 tiles, with the town in the fourth of its last row."""
    pixels = np.tile(FOREST, (3, 5, 1))
    pixels[2 * SIZE_PX :, 3 * SIZE_PX : 4 * SIZE_PX] = TOWN
    path, place = tmp_path / "scene.tif", rasterio.Affine(1, 0, WEST, 0, -1, NORTH)
    with rasterio.open(path, "w", "GTiff", 5 * SIZE_PX, 3 * SIZE_PX, 3, UTM, place, "uint8") as out:
        out.write(pixels.transpose(2, 0, 1))
    return path


def lonlat(x, y):
    return tuple(np.ravel(warp.transform(UTM, "EPSG:4326", [WEST + x], [NORTH - y])))


def untrained(tiny, **keys):
    torch.manual_seed(0)
    recipe = ModelRecipe(encoder=tiny.dinov2, lm=tiny.vicuna, four_bit=False, **keys)
    return create_model(recipe, TileSpec(SIZE_PX))


def test_road_answers_are_the_papers_captions_and_those_of_predict(model):
    chat = Conversation(model, TOWN)
    assert list(map(chat.ask, QUESTIONS)) == ["Found a road", "Found 2 roads.", CAPTION]
    assert map_roads(model, TOWN).caption == CAPTION
    chat.open(Image.fromarray(FOREST))
    assert list(map(chat.ask, QUESTIONS)) == ["No roads found"] * 3


def test_the_pointers_answers_agree_too(tiny):
    model = new_model(tiny.dinov2, tiny.vicuna, head="pointer", lora_rank=0)
    teach(model, 60)
    caption = map_roads(model, IMAGES[1]).caption
    answers = list(map(Conversation(model, IMAGES[1]).ask, QUESTIONS))
    assert answers == ["Found a road", "Found 1 road.", caption]


def test_a_presence_model_says_that_it_cannot_count_or_route(tiny, monkeypatch):
    model = untrained(tiny, task="presence")
    monkeypatch.setattr(model, "draw", lambda *_: [Prediction([], unlocated=True)])
    chat = Conversation(model, TOWN)
    assert chat.ask("Any roads?") == "Found a road"
    assert "only to say whether" in chat.ask("How many roads?")
    with pytest.raises(UserError, match="only to say whether"):
        chat.route((0, 0), (9, 9))


def test_a_tile_is_drawn_once_and_a_changed_file_is_read_again(tmp_path):
    chat, path = Conversation(tracer := Tracer()), tmp_path / "tile.png"
    for roads, count in [(lines([(0, 9), (99, 9)]), "Found 1 road."), ([], "No roads found")]:
        Image.fromarray(paint(roads, 100, 100)).save(path)
        chat.open(path)
        assert list(map(chat.ask, QUESTIONS))[1] == count
    assert tracer.batches == [1, 1]


def test_a_tile_of_a_scene_shows_the_roads_of_predict_and_questions_widen_to_all():
    image, model = paint(street_grid(300, 100), 300, 300), Tracer(max_strides=4)
    chat, everything = Conversation(model, image), map_roads(model, image)
    in_view = clip(everything.roads, (86, 86, 214, 214))
    assert sum(chat.roads().lengths) == pytest.approx(sum(map(length, in_view)), abs=0.01)
    assert (
        chat.ask("list junctions")
        == "Found 1 junction in this tile: 4 roads meet at (150, 150) [pixels]."
    )
    whole = chat.ask("list junctions whole")
    assert whole.startswith("Found 9 junctions in the whole image")
    assert "(150, 150)" in whole and whole.endswith("[pixels].")


def test_a_route_takes_the_coordinates_that_roads_gives_on_an_image_larger_than_a_tile():
    chat = Conversation(Tracer(max_strides=4), paint(street_grid(300, 100), 300, 300))
    first = chat.roads().roads[0]
    assert chat.route(first[0], first[-1]).roads[0][[0, -1]] == pytest.approx(first[[0, -1]])
    assert chat.route((50, 50), (250, 50)).lengths == pytest.approx([200], abs=1)  # beyond the view


def test_a_folder_is_stepped_through_past_a_bad_file(model, folder, tmp_path):
    shutil.copy(folder / "forest.png", tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes((folder / "town.png").read_bytes()[:500])
    shutil.copy(folder / "town.png", tmp_path / "c.PNG")
    chat = Conversation(model, tmp_path)
    with pytest.raises(UserError, match=r"b\.png"):
        chat.next()
    assert chat.ask("Is there a road?") == "No roads found"
    chat.next()
    assert chat.ask("Is there a road?") == "Found a road"
    with pytest.raises(UserError, match="no next image"):
        chat.next()


@pytest.mark.parametrize("by_lonlat", [False, True])
def test_roads_found_in_a_scene_keep_their_place_on_the_map(tmp_path, by_lonlat):
    pixels, path = paint(lines([(470, 0), (470, 384)]), 640, 384), tmp_path / "scene.tif"
    write_raster(path, pixels, rasterio.Affine(1, 0, WEST, 0, -1, NORTH), UTM)
    chat, centre = Conversation(Tracer(max_strides=8), path), (448, 256)
    assert chat.ask("Where are the roads?").startswith("Found no roads in this tile.")
    chat.goto(*(lonlat(*centre) if by_lonlat else centre), lonlat=by_lonlat)
    (road,) = parse_caption(chat.roads().caption).roads
    assert np.sort(road.line, axis=0) == pytest.approx(np.array([(86, 0), (86, 128)]), abs=1)

    assert chat.roads().overlay().size == (128, 128)
    chat.roads().save(tmp_path / "roads.geojson")
    (feature,) = json.loads((tmp_path / "roads.geojson").read_text())["features"]
    northmost = max(feature["geometry"]["coordinates"], key=lambda point: point[1])
    assert northmost == pytest.approx(lonlat(470.5, 192), abs=1e-5)
    route = chat.route(lonlat(470, 200), lonlat(470, 220), lonlat=True)
    assert route.lengths == pytest.approx([20], abs=0.1)


def test_a_place_off_the_image_is_refused_and_the_view_stays(model, scene):
    chat = Conversation(model, scene)
    view = chat.view
    with pytest.raises(UserError, match="x from 0 to 280"):
        chat.goto(281, 0)
    for place in (lonlat(-9, 9), (500.0, 500.0)):
        with pytest.raises(UserError, match=r"longitude from 2\.2"):
            chat.goto(*place, lonlat=True)
    assert chat.view is view
    chat.goto(*lonlat(9, 9)[::-1], lonlat=True)  # the other order can mean only one place
    assert chat.view.box[:2] == (0, 0)
    with pytest.raises(UserError, match="not georeferenced"):
        Conversation(model, TOWN).goto(2.29, 48.85, lonlat=True)


def test_a_route_turns_where_drawn_roads_cross(model):
    route = Conversation(model, TOWN).route((12, 5), (45, 28))
    assert route.roads[0].tolist() == [[9, 5], [9, 30], [45, 30]]
    assert route.lengths == [25 + 36]


def test_lengths_and_routes_are_measured(model):
    chat = Conversation(model, TOWN)
    assert chat.ask("show length roads").startswith("Found 2 roads, 90 px in all.")
    assert "71 px in all" in chat.ask("list route from [9, 0] to [50, 30]")


def test_a_conversation_refuses_to_adapt():
    with pytest.raises(UserError, match="cannot adapt"):
        Conversation(Tracer(), TOWN, adapt=True)
    assert Conversation(Tracer(), TOWN, adapt=False).view.size == (SIZE_PX, SIZE_PX)


def test_the_shortest_way_round_a_ring_is_at_most_half_of_it(monkeypatch):
    ring = np.array([(10, 10), (40, 10), (40, 30), (10, 30), (10, 10)], float)
    chat, rng = Conversation(tracer := Tracer(max_strides=4), TOWN), np.random.default_rng(0)
    monkeypatch.setattr(tracer, "draw", lambda *_: [Prediction([Road(ring), Road(ring / 5)])])
    for a, b in rng.uniform(0, 100, (50, 2)):
        start, end = (
            tuple(np.interp(s, [0, 30, 50, 80, 100], xs) for xs in ring.T) for s in (a, b)
        )
        (way,) = chat.route(start, end).roads
        assert length(way) == pytest.approx(min(abs(a - b), 100 - abs(a - b)), abs=0.03)
        assert way[[0, -1]] == pytest.approx(np.array([start, end]), abs=0.01)
    with pytest.raises(UserError, match="no roads join"):
        chat.route((10, 10), (2, 2))


def test_other_questions_carry_the_image_and_earlier_replies_and_base_only_the_image(model):
    chat = Conversation(model, TOWN)
    first, second = chat.ask("Tell me a joke."), chat.ask("Tell me a joke.")
    assert second != first == "".join(chat.base())
    assert first != Conversation(model, FOREST).ask("Tell me a joke.")
    assert first.startswith("[A guess by vlm] ") and first.endswith(guesser.CUT_SHORT)
    assert "".join(chat.vlm.reply(TOWN, [], "Is <image> \udc80 a word?")).startswith("[A guess")
    with pytest.raises(UserError, match="Shorten it"):
        chat.ask("Tell me a joke. " * 2000)


def test_a_tuned_vision_language_model_answers_and_base_is_the_same_without_its_adapter(
    tmp_path, float32
):
    base = str(write_vlm(tmp_path / "base", "llava"))
    model = create_model(ModelRecipe(vlm=base, four_bit=False, lora_rank=8), TILE)
    teach(model, 5, rate=2e-2)
    save_adapter(model, tmp_path / "run")
    chat, stock = (
        Conversation(tmp_path / "run", IMAGES[1]),
        Conversation(model, IMAGES[1], vlm=base),
    )
    tuned, untuned = chat.ask("Tell me a joke."), stock.ask("Tell me a joke.")
    assert tuned.startswith("[A guess by tuned base] ") and "tuned" not in untuned[:20]
    assert "".join(chat.base()) == untuned != tuned.replace("tuned ", "", 1)
    chat.reset()
    assert chat.ask("Tell me a joke.") == tuned


def test_without_a_vision_language_model_road_questions_still_work(model, tiny, tmp_path):
    for name, cause in [
        (tmp_path / "absent", "neither a folder"),
        (tiny.vicuna, "not read images"),
    ]:
        chat = Conversation(model, TOWN, vlm=str(name))
        with pytest.raises(UserError, match=cause):
            chat.ask("Is the road flooded?")
        assert chat.ask("How many roads?") == "Found 2 roads."


def test_a_reply_left_unfinished_is_remembered(model):
    chat = Conversation(model, TOWN)
    pieces = chat.stream("Tell me a joke.")
    said = "".join(islice(pieces, 1))
    pieces.close()
    assert chat.turns == [Turn("Tell me a joke.", said, False)]
