import json
import re
import sqlite3
from contextlib import closing

import networkx as nx
import numpy as np
import pyogrio
import pytest
import rasterio
from painted import Tracer, lines, paint, street_grid
from PIL import Image
from predicting import NORTH, WEST, predictor, write_geotiff

from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.geometry import degrees
from navgpt_lite.roads.types import TileSpec
from navgpt_lite.vectors.formats import read_roads
from navgpt_lite.vectors.tables import read_pixel_csv

CROSS = street_grid(200, 200)
TILE_ROAD = lines([(0, 40), (128, 40)])


@pytest.fixture
def predict(monkeypatch, tmp_path, capsys):
    """Run the command in a scratch folder that holds scene.png and tile.png."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(paint(CROSS, 200, 200)).save("scene.png")
    Image.fromarray(paint(TILE_ROAD, 128, 128)).save("tile.png")

    def run(*argv, task="coords"):
        return predictor(monkeypatch, capsys, lambda _: Tracer(task=task))(*argv)

    return run


def write_cross(path):
    write_geotiff(path, paint(CROSS, 200, 200), times=2)


def test_a_single_tile_prints_its_caption_and_writes_the_same_roads(predict, tmp_path):
    status, out, _ = predict("tile.png", "--out", "Route à faire.GeoJSON")
    (feature,) = json.loads((tmp_path / "Route à faire.GeoJSON").read_text())["features"]
    assert status == 0
    assert feature["geometry"]["coordinates"] == parse_caption(out).roads[0].line.tolist()
    assert feature["properties"] == {"length_px": 127, "confidence": 0.8}
    assert Image.open("Route à faire.overlay.png").size == (128, 128)


@pytest.mark.parametrize("name", ["roads.geojson", "roads.gpkg", "roads.shp", "roads.parquet"])
def test_georeferenced_roads_are_in_degrees_with_lengths_in_metres(predict, name):
    write_cross("utm.tif")
    assert re.fullmatch(
        r"4 roads, 0\.(39|40) km, in 1 network\n", predict("utm.tif", "--out", name)[1]
    )
    written = read_roads(name, attributes=["length_m"])
    assert written.crs.to_epsg() == 4326
    assert degrees(written.lines).most_common(1) == [(pytest.approx((3, 45.15348), abs=2e-5), 4)]
    lengths = [road.attributes["length_m"] for road in written.roads]
    assert lengths == pytest.approx([100] * 4, abs=3)


def test_graphml_routes_both_ways_and_holds_text_as_osmnx_requires(predict):
    write_cross("utm.tif")
    predict("utm.tif", "--out", "roads.graphml")
    graph = nx.read_graphml("roads.graphml", force_multigraph=True)
    assert graph.graph["crs"] == "epsg:4326" and nx.is_strongly_connected(graph)
    for *_, values in [*graph.nodes(data=True), *graph.edges(data=True)]:
        assert all(isinstance(value, str) for value in values.values())
    first, second = [node for node, count in graph.nodes(data="street_count") if count == "1"][:2]
    way_m = nx.shortest_path_length(graph, first, second, lambda a, b, e: float(e[0]["length"]))
    assert way_m == pytest.approx(200, abs=5)


def test_one_csv_holds_every_image_in_its_own_pixels(predict, tmp_path):
    write_cross("RGB_AOI_3_Paris_img7.tif")
    Image.fromarray(paint([], 128, 128)).save("field.png")
    predict("RGB_AOI_3_Paris_img7.tif", "field.png", "--out", "roads.csv")
    table = read_pixel_csv(tmp_path / "roads.csv")
    assert table["field"] == []
    junction, _ = degrees(table["AOI_3_Paris_img7"]).most_common(1)[0]
    assert junction == pytest.approx((200, 200), abs=3)


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".graphml", ".csv", ".png", ".jpg"])
def test_a_scene_with_no_roads_is_written_in_every_format(predict, tmp_path, suffix):
    Image.fromarray(paint([], 200, 130)).save("field.png")
    for _ in range(2):
        assert predict("field.png", "--out", f"roads{suffix}")[:2] == (0, "0 roads, 0 px\n")
    assert (tmp_path / f"roads{suffix}").stat().st_size


def test_a_folder_can_be_mapped_into_itself_twice(predict, tmp_path):
    assert [predict(".", "--out", ".")[0] for _ in range(2)] == [0, 0]
    assert {path.name for path in tmp_path.iterdir()} == {
        stem + suffix
        for stem in ("scene", "tile")
        for suffix in (".png", ".geojson", ".overlay.png")
    }


def test_a_tilde_that_names_no_user_is_part_of_the_name(predict, tmp_path):
    assert predict("scene.png", "--out", "~roads.geojson")[0] == 0
    assert (tmp_path / "~roads.geojson").exists()


def test_a_presence_model_gives_a_caption_and_explains_the_missing_file(predict, tmp_path):
    assert predict("scene.png", task="presence")[:2] == (0, "Found a road\n")
    status, out, err = predict("tile.png", "--out", "roads.geojson", task="presence")
    assert (status, out) == (1, "") and "model.task=coords" in err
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
        ("scene.geojson --out out", "not an image"),
        ("scene.png --out roads.dwg", "names no format"),
        ("scene.png --out scene.png", "did not write"),
        ("scene.png --out .", "did not write"),
        ("scene.png --out scene.geojson", "did not write"),
        ("scene.png --out scene.jpg", "did not write"),
        ("scene.png --out city.gpkg", "did not write"),
        ("scene.png --out tile.png/out", "not a folder"),
        ("scene.png tile.png --out roads.gpkg", "georeferenced"),
        ("scene.png scene.jpg --out out", "share"),
        ("scene.png --out roads.osm", "georeferenced"),
        ("scene.png --out out.gpkg --workers 0", "count from 1"),
        ("scene.png --out out.gpkg --colour-by lanes", "no attribute 'lanes'"),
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
    write_cross("utm.tif")
    monkeypatch.setattr("painted.TileSpec", lambda size_px, **_: TileSpec(size_px))
    assert "at its own 0.5 m a pixel" in predict("utm.tif", "--out", "roads.geojson")[2]
    assert not predict("tile.png")[2]


def test_an_overlay_is_georeferenced(predict):
    write_cross("utm.tif")
    predict("utm.tif", "--out", "roads.gpkg")
    with rasterio.open("roads.overlay.png") as overlay:
        assert overlay.shape == (400, 400) and overlay.crs.to_epsg() == 32631
        assert overlay.bounds == pytest.approx((WEST, NORTH - 200, WEST + 200, NORTH), abs=0.6)


def test_an_image_of_a_given_resolution_is_mapped_at_the_models(predict):
    Image.open("scene.png").resize((800, 800)).save("fine.png")
    _, out, _ = predict("fine.png", "--resolution", "0.25", "--out", "roads.geojson")
    assert out.startswith("4 roads, 1,") and "px (0.40 km)" in out
