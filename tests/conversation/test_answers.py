"""Each kind of answer, on a network whose right values can be read off this sketch.

          (60,0)
            | 50
(0,50) -60- + ---- 140 ---- (200,50)
            | 100
 (20,150)-40+         (130,140)
            | 50           \\ 35
         (60,200)         (151,168)
"""

import json
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio import warp
from town import open_town

from navgpt_lite import Conversation, UserError
from navgpt_lite.roads.types import LabelSpec, Prediction, Road, TileSpec, WindowGrid
from navgpt_lite.vectors.formats import read_roads

ROADS = [
    ([(0, 50), (60, 50)], "primary", "asphalt"),
    ([(60, 50), (200, 50)], "primary", "asphalt"),
    ([(60, 0), (60, 50)], "residential", "asphalt"),
    ([(60, 50), (60, 150)], "residential", "asphalt"),
    ([(60, 150), (60, 200)], "residential", "asphalt"),
    ([(20, 150), (60, 150)], "residential", "gravel"),
    ([(130, 140), (151, 168)], "track", "gravel"),
]
LABELS = {"highway": ("primary", "residential", "track"), "surface": ("asphalt", "gravel")}
TILE = np.random.default_rng(0).integers(40, 200, (200, 200, 3), np.uint8)
UTM, WEST, NORTH = "EPSG:32631", 500_000, 5_412_000


class Sketch:
    """Draws `ROADS` on any tile."""

    tile, windows = TileSpec(200, 1.0), WindowGrid(150, 50, 4)
    recipe, manifest = SimpleNamespace(head="digits", task="coords"), MappingProxyType({})

    def __init__(self, attributes=LABELS, roads=ROADS):
        self.labels, self.starts = LabelSpec(attributes, overpasses=True), []
        self.roads = [
            Road(np.array(line, float), 0.9 - 0.1 * i, dict(zip(attributes, values, strict=False)))
            for i, (line, *values) in enumerate(roads)
        ]

    def draw(self, images, prompts):
        (prompt,) = prompts
        self.starts.append(prompt.start)
        seen = [Road(line, float(line[0, 0] < 170)) for line in prompt.known]
        return [Prediction(self.roads, seen=seen)]


def last_answer(*questions, model=None, image=TILE, **options):
    return list(map(Conversation(model or Sketch(), image, **options).ask, questions))[-1]


def write_map(path, north_up=True, pixels=TILE):
    """Write the tile in UTM, at one metre, north up or else with east up."""
    place = rasterio.Affine(
        *((1, 0, WEST, 0, -1, NORTH) if north_up else (0, -1, WEST, -1, 0, NORTH))
    )
    with rasterio.open(path, "w", "GTiff", 200, 200, 3, UTM, place, "uint8") as out:
        out.write(pixels.transpose(2, 0, 1))
    return path


def lonlat(x, y):
    return "{:.6f}, {:.6f}".format(*np.ravel(warp.transform(UTM, 4326, [WEST + x], [NORTH - y])))


def read_answers(name):
    """Return the query and the answer on each pair of lines of a file."""
    lines = Path(__file__).with_name(name).read_text("utf-8").splitlines()[1:]
    return dict(zip(lines[::2], map(str.strip, lines[1::2]), strict=True))


ANSWERS, TOWN_ANSWERS = read_answers("sketch_answers.txt"), read_answers("town_answers.txt")


@pytest.fixture
def town(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return open_town(tmp_path)


@pytest.mark.parametrize("query", ANSWERS)
def test_answers_are_exact(query):
    assert last_answer(query) == ANSWERS[query]


def test_answers_about_a_known_map_are_exact(town):
    said = {}
    for query in TOWN_ANSWERS:
        town.reset()
        said[query] = town.ask(f"{query} as px" if query.startswith("list") else query)
    assert said == TOWN_ANSWERS


@pytest.mark.parametrize("query", ANSWERS)
def test_an_empty_tile_has_an_answer_to_everything(query):
    answer = last_answer(query, model=Sketch(roads=[]))
    assert answer.startswith(("No ", "Found no ", "This ", "Neither ", "Only ", "From "))


def test_geometry_is_printed_as_one_shape():
    assert last_answer("wkt roads most length").endswith(":\nLINESTRING (60 50, 200 50)")
    assert last_answer("wkt junctions").endswith(":\nMULTIPOINT ((60 50), (60 150))")
    shape = json.loads(last_answer("geojson roads most length 2").splitlines()[1])
    assert shape["type"] == "MultiLineString" and len(shape["coordinates"]) == 2


def test_an_answer_singles_out_what_it_speaks_of():
    chat = Conversation(Sketch(), TILE)
    (longest,), (junctions,) = map(chat.respond, ["list roads most length", "list junctions"])
    assert [line.tolist() for line in longest.lines] == [[[60, 50], [200, 50]]]
    assert [line[0].tolist() for line in junctions.lines] == [[60, 50], [60, 150]]


def test_tracing_starts_the_pen_there_once():
    model = Sketch()
    answer = last_answer("list traced [61, 100]", "show length traced [61, 100]", model=model)
    assert answer == "Found 1 road (traced at pixel (61, 100)), 100 px in all."
    assert model.starts == [None, (61, 100)]
    assert last_answer("list traced [150, 100]") == "Found no roads (traced at pixel (150, 100))."
    with pytest.raises(UserError, match="x from 0 to 200"):
        last_answer("list traced [700, 100]")


def test_an_overpass_is_no_junction_but_loose_lines_meet_where_they_cross():
    model = Sketch({}, [([(0, 50), (200, 50)],), ([(60, 0), (60, 200)],)])
    assert last_answer("list junctions", model=model) == "Found no junctions."
    model.windows = WindowGrid(150, 50, 1)
    assert "4 roads meet at (60, 50)" in last_answer("list junctions", model=model)


def test_a_road_that_ends_with_the_imagery_is_no_dead_end():
    alpha = np.where(np.arange(200) < 25, 0, np.full((200, 200), 255)).astype(np.uint8)
    image = Image.fromarray(np.dstack([TILE, alpha]))
    assert " 2 dead ends" in last_answer("summary roads", image=image)


def test_spacenets_codes_are_read_as_words_and_other_columns_by_name():
    values = {
        "road_type": ("2", "5"),
        "paved": ("1", "2"),
        "lane_number": ("1", "2"),
        "lit": (0, 1),
    }
    model = Sketch(values, [(ROADS[0][0], "2", "1", "2", 1), (ROADS[6][0], "5", "2", "1", 0)])
    assert "1 road (unpaved), 35 px" in last_answer("count roads [dirt]", model=model)
    assert "(lane count exactly 2), 60 px" in last_answer("count roads lanes = 2", model=model)
    assert "primary (1, 60 px" in last_answer("show class roads", model=model)
    assert "1 road (lit), 60 px" in last_answer("count roads [lit]", model=model)


def test_places_on_a_map_are_longitude_and_latitude(tmp_path):
    image = write_map(tmp_path / "map.tif")
    assert last_answer("list junctions in south", image=image) == (
        f"Found 1 junction (in the south): 3 roads meet at ({lonlat(60, 150)}) "
        "[longitude, latitude]."
    )
    assert "(60, 150) [pixels]" in last_answer("list junctions as px", image=image)
    route = f"list route from [{lonlat(10, 50)}] to [{lonlat(30, 150)}]"
    assert "180 m in all" in last_answer(route, image=image)
    assert "460 ft in all" in last_answer("show length roads most length as ft", image=image)


def test_north_is_the_maps_and_not_the_pictures(tmp_path):
    image = write_map(tmp_path / "map.tif", north_up=False)  # the picture's left is north
    assert last_answer("list junctions in north", image=image).startswith("Found 2 junctions")
    assert last_answer("list junctions in top", image=image).startswith("Found 1 junction ")
    assert "Heading: north-south" in last_answer("show heading roads most length", image=image)


def test_what_a_known_map_lacks_is_told_from_what_it_has(tmp_path):
    Image.fromarray(TILE).save(image := tmp_path / "tile.png")
    lines = [[(0, 50), (200, 50)], [(180, 100), (180, 200)]]  # the imagery shows only the first
    features = [
        {"type": "Feature", "properties": {}, "geometry": {"type": "LineString", "coordinates": c}}
        for c in lines
    ]
    known = tmp_path / "tile.geojson"
    known.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    chat = Conversation(Sketch(), image, known=known)
    assert chat.ask("count roads new").startswith("Found 5 roads (missing from the map), 275 px")
    assert sum(chat.roads().lengths) == 275
    assert "1 road (in the map but undetected), 100 px" in chat.ask("list roads unseen")
    assert "180 px in all" in chat.ask("list route from [10,50] to [30,150]")  # known, then new


def test_a_follow_up_keeps_its_scope_though_it_names_a_street_or_the_view_moves(town):
    near = "list roads new not meets [Elm Street]"
    assert town.ask(near).startswith("Found 4 roads") and "whole image" in town.turns[-1].answer
    town.ask("list roads new")
    assert town.ask(near).startswith("Found 3 roads") and "this tile" in town.turns[-1].answer
    town.ask("go roads new item 1")
    assert "in the earlier tile, 55 m" in town.ask("go roads new item 4")


def test_what_is_saved_is_what_was_selected(town):
    assert town.ask("save roads new length > 80 m to [a.gpkg]").startswith("Wrote 3 roads (missing")
    assert len(read_roads("a.gpkg").roads) == 3
    said = [town.ask("save roads to gpkg") for _ in range(2)]
    assert said[1].startswith("Wrote the known roads and 4 new") and said[1].endswith(
        "chat-2.gpkg."
    )
    assert len(read_roads("chat-1.gpkg", where="status = 'new'").roads) == 4
    with pytest.raises(UserError, match="add these roads to the map again"):
        town.ask("save roads [Elm Street] to [c.osm]")
