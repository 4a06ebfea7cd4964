import json
import sqlite3
from contextlib import closing
from pathlib import Path

import networkx as nx
import numpy as np
import pyogrio
import pytest
import rasterio
from affine import Affine
from painted import Tracer, lines, paint, sample_of, street_grid
from PIL import Image

from navgpt_lite.cli import main
from navgpt_lite.mapping.mapper import map_roads
from navgpt_lite.metrics.scores import score_roads
from navgpt_lite.road_files.road_file import gdal_path, read_pixel_csv, read_roads
from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.geometry import degrees, split_at_junctions
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.road import lines_of
from navgpt_lite.roads.tile import TileSpec

CROSS = street_grid(200, 200)
TILE_ROAD = lines([(0, 40), (128, 40)])


@pytest.fixture
def predict(monkeypatch, tmp_path, capsys):
    """Run the command in a scratch folder that holds scene.png and tile.png."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(paint(CROSS, 200, 200)).save("scene.png")
    Image.fromarray(paint(TILE_ROAD, 128, 128)).save("tile.png")

    def run(*argv, task="coords"):
        monkeypatch.setattr("navgpt_lite.adapters.adapter.load_model", lambda _: Tracer(task=task))
        return main(["predict", "model", *argv]), *capsys.readouterr()

    return run


def write_geotiff(path):
    """The cross at 0.5 m a pixel, on the central meridian of UTM zone 31."""
    pixels = paint(CROSS, 200, 200).repeat(2, axis=0).repeat(2, axis=1)
    place = {"crs": "EPSG:32631", "transform": Affine(0.5, 0, 499_900, 0, -0.5, 5_000_100)}
    with rasterio.open(path, "w", "GTiff", 400, 400, 3, dtype="uint8", **place) as file:
        file.write(pixels.transpose(2, 0, 1))


def test_a_scene_is_drawn_in_batches_and_becomes_one_network(monkeypatch):
    monkeypatch.setattr("navgpt_lite.roads.tile.BATCH_TILES", 32)
    truth, tracer = street_grid(500, 125), Tracer()
    found = map_roads(tracer, paint(truth, 500, 500))
    assert tracer.batches == [32, 17]
    assert sorted(degrees(found.roads).values()) == [1] * 16 + [4] * 16
    assert score_roads(split_at_junctions(truth), found.roads).apls > 0.98
    assert found.caption is None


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
    tracer.draw = lambda images: next(answers)
    assert map_roads(tracer, paint(TILE_ROAD, 128, 128)).caption.startswith(caption)
    assert "ran out of tokens" in caplog.text


def test_no_data_is_skipped_and_holds_no_road():
    image, tracer = paint(lines([(0, 60), (640, 60)]), 640, 128), Tracer()
    image[:, 200:] = 255  # which the tracer takes for road
    found = map_roads(tracer, image)
    assert tracer.batches == [4]
    assert 180 < np.concatenate(found.roads)[:, 0].max() <= 201


def test_an_image_smaller_than_a_tile_keeps_its_own_pixels():
    found = map_roads(Tracer(), paint(lines([(30, 0), (30, 50)]), 70, 50))
    (road,) = lines_of(parse_caption(found.caption).roads)
    assert road == pytest.approx(np.array([(30, 0), (30, 49)]), abs=3)


def test_a_huge_overlay_is_shrunk(monkeypatch):
    monkeypatch.setattr("navgpt_lite.mapping.road_map.LARGEST_OVERLAY_PX", 70)
    picture = map_roads(Tracer(), paint(CROSS, 200, 200)).overlay()
    assert picture.size == (67, 67) and picture.getpixel((15, 33)) == (255, 157, 0)


def test_a_single_tile_prints_its_caption_and_writes_the_same_roads(predict, tmp_path):
    status, out, _ = predict("tile.png", "--out", "Route à faire.GeoJSON")
    (feature,) = json.loads((tmp_path / "Route à faire.GeoJSON").read_text())["features"]
    assert status == 0
    assert feature["geometry"]["coordinates"] == parse_caption(out).roads[0].line.tolist()
    assert feature["properties"] == {"length_px": 127, "confidence": 0.8}
    assert Image.open("Route à faire.overlay.png").size == (128, 128)


@pytest.mark.parametrize("name", ["roads.geojson", "roads.gpkg", "new!roads.gpkg"])
def test_georeferenced_roads_are_in_degrees_with_lengths_in_metres(predict, name):
    write_geotiff("utm.tif")
    assert predict("utm.tif", "--out", name)[:2] == (0, "4 roads, 0.40 km\n")
    written = read_roads(name)
    assert written.crs.to_epsg() == 4326
    assert degrees(written.roads).most_common(1) == [(pytest.approx((3, 45.15348), abs=2e-5), 4)]
    lengths = pyogrio.raw.read(gdal_path(Path(name)), columns=["length_m"])[3][0]
    assert lengths == pytest.approx([100] * 4, abs=2)


def test_graphml_routes_both_ways_and_holds_text_as_osmnx_requires(predict):
    write_geotiff("utm.tif")
    predict("utm.tif", "--out", "roads.graphml")
    graph = nx.read_graphml("roads.graphml", force_multigraph=True)
    assert graph.graph["crs"] == "epsg:4326" and nx.is_strongly_connected(graph)
    for *_, values in [*graph.nodes(data=True), *graph.edges(data=True)]:
        assert all(isinstance(value, str) for value in values.values())
    first, second = [node for node, count in graph.nodes(data="street_count") if count == "1"][:2]
    way_m = nx.shortest_path_length(graph, first, second, lambda a, b, e: float(e[0]["length"]))
    assert way_m == pytest.approx(200, abs=3)


def test_one_csv_holds_every_image_in_its_own_pixels(predict, tmp_path):
    write_geotiff("RGB_AOI_3_Paris_img7.tif")
    Image.fromarray(paint([], 128, 128)).save("field.png")
    predict("RGB_AOI_3_Paris_img7.tif", "field.png", "--out", "roads.csv")
    table = read_pixel_csv(tmp_path / "roads.csv")
    assert table["field"] == []
    junction, _ = degrees(table["AOI_3_Paris_img7"]).most_common(1)[0]
    assert junction == pytest.approx((200, 200), abs=3)


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".graphml", ".csv", ".png", ".jpg"])
def test_a_scene_with_no_roads_is_written_in_every_format(predict, tmp_path, suffix):
    Image.fromarray(paint([], 200, 130)).save("field.png")
    for _ in range(1 if suffix == ".csv" else 2):
        assert predict("field.png", "--out", f"roads{suffix}")[:2] == (0, "0 roads, 0 px\n")
    assert (tmp_path / f"roads{suffix}").stat().st_size


def test_a_folder_can_be_mapped_into_itself_twice(predict, tmp_path):
    assert [predict(".", "--out", ".")[0] for _ in range(2)] == [0, 0]
    assert {path.name for path in tmp_path.iterdir()} == {
        stem + suffix
        for stem in ("scene", "tile")
        for suffix in (".png", ".geojson", ".overlay.png")
    }


def test_a_presence_model_gives_a_caption_and_explains_the_missing_file(predict, tmp_path):
    assert predict("scene.png", task="presence")[:2] == (0, "Found a road\n")
    status, out, err = predict("tile.png", "--out", "roads.geojson", task="presence")
    assert (status, out) == (1, "Found a road\n") and "model.task=coords" in err
    assert not (tmp_path / "roads.geojson").exists()


@pytest.mark.parametrize("name", ["roads.geojson", "roads.graphml", "roads.gpkg"])
def test_its_own_output_is_replaced_until_someone_corrects_it(predict, tmp_path, name):
    assert predict("scene.png", "--out", name)[0] == predict("scene.png", "--out", name)[0] == 0
    if name.endswith(".gpkg"):
        with closing(sqlite3.connect(name)) as database, database:
            database.execute("DELETE FROM roads WHERE fid = 1")
    else:
        (tmp_path / name).write_text((tmp_path / name).read_text().replace("confidence", "checked"))
    corrected = (tmp_path / name).read_bytes()
    status, _, err = predict("scene.png", "--out", name)
    assert status == 1 and "edited since" in err and (tmp_path / name).read_bytes() == corrected


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("scene.png", "Add --out"),
        ("missing.png --out out", "no file or folder"),
        ("tile.png scene.geojson --out out", "not an image"),
        ("scene.png --out roads.shp", "names no format"),
        ("scene.png --out scene.png", "did not write"),
        ("scene.png --out .", "did not write"),
        ("scene.png --out scene.geojson", "did not write"),
        ("scene.png --out scene.jpg", "did not write"),
        ("scene.png --out city.gpkg", "did not write"),
        ("scene.png --out tile.png/out", "not a folder"),
        ("scene.png tile.png --out roads.gpkg", "Give --out a folder"),
        ("scene.png scene.jpg --out out", "share"),
    ],
)
def test_a_mistake_is_explained_and_changes_no_file(predict, tmp_path, argv, message):
    (tmp_path / "scene.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    Image.open("scene.png").save("scene.jpg")
    pyogrio.raw.write("city.gpkg", None, [np.array([1])], ["floors"], layer="buildings")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = predict(*argv.split())
    assert status == 1 and message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_model_of_unknown_scale_says_so_for_a_georeferenced_image(predict, monkeypatch):
    write_geotiff("utm.tif")
    monkeypatch.setattr("painted.TileSpec", lambda size_px, **_: TileSpec(size_px))
    assert "at its own 0.5 m a pixel" in predict("utm.tif", "--out", "roads.geojson")[2]
    assert not predict("tile.png")[2]


def test_a_half_precision_array_is_an_image():
    assert map_roads(Tracer(), paint(TILE_ROAD, 128, 128).astype(np.float16)).roads
