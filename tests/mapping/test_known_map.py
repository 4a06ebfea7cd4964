from pathlib import Path

import numpy as np
import osmium
import osmnx
import pyogrio
import pytest
import shapely
from painted import Tracer, lines, paint
from PIL import Image
from predicting import (
    NORTH,
    UTM,
    WEST,
    features,
    ground_lines_in,
    in_lonlat,
    lines_in,
    predictor,
    write_features,
    write_geotiff,
)

from navgpt_lite import map_roads

MAIN, GONE, SIDE, ISLAND = lines(
    [(0, 150), (300, 150)],
    [(40, 150), (40, 290)],
    [(200, 20), (200, 150)],
    [(150, 250), (280, 250)],
)
FAR = np.array([(9000.0, 0), (9000, 500)])
PIXELS = paint([MAIN, SIDE, ISLAND], 300, 300)
OSM = """<osm version="0.6">
<node id="1" version="1" lon="{}" lat="{}"/><node id="2" version="1" lon="{}" lat="{}"/>
<way id="9" version="3"><nd ref="1"/><nd ref="2"/><tag k="highway" v="primary"/></way></osm>"""


@pytest.fixture(params=[1, 3], ids=["tiles", "windows"])
def predict(request, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    write_geotiff("town.tif", PIXELS)
    return predictor(monkeypatch, capsys, lambda _: Tracer(max_strides=request.param))


def test_only_new_roads_are_written_and_the_merged_map_keeps_the_users(predict):
    names = [{"name": name} for name in ("Main", "Gone", "Far")]
    write_features("map.geojson", [in_lonlat(line) for line in (MAIN, GONE, FAR)], names)
    before = Path("map.geojson").read_bytes()
    argv = "town.tif --known map.geojson --out new.geojson --merged all.geojson"
    status, out, _ = predict(*argv.split())
    assert status == 0 and Path("map.geojson").read_bytes() == before
    summary = "2 new roads, 0.26 km; with the known roads, 2 separate networks (1 before)"
    assert out.splitlines()[0] == summary
    tips = shapely.points([line[end] for line in ground_lines_in("new.geojson") for end in (0, -1)])
    assert shapely.dwithin(tips, shapely.LineString(MAIN), 0.01).sum() == 1
    rows = [feature["properties"] for feature in features("all.geojson")]
    statuses = sorted((row["status"], row.get("name") or "") for row in rows)
    assert statuses == [("known", "Far"), ("known", "Main"), *[("new", "")] * 2, ("unseen", "Gone")]
    with Image.open("new.overlay.png") as picture:
        assert picture.getpixel((100, 150)) == (53, 195, 255)


def test_a_map_in_another_crs_and_4_m_off_gives_the_same_new_roads(predict):
    line = shapely.LineString(np.add(MAIN, (0, 4)) * (1, -1) + (WEST, NORTH))
    pyogrio.raw.write(
        "map.gpkg", shapely.to_wkb([line]), [], [], geometry_type="LineString", crs=UTM
    )
    assert predict("town.tif", "--known", "map.gpkg", "--out", "new.geojson")[1].startswith("2 new")
    side = min(ground_lines_in("new.geojson"), key=lambda road: road[:, 1].min())
    assert side[:, 1].max() == pytest.approx(154, abs=0.01)


def test_osmnx_routes_from_a_known_way_onto_a_new_one(predict):
    Path("map.osm").write_text(OSM.format(*in_lonlat(MAIN).round(7).ravel()))
    predict("town.tif", "--known", "map.osm", "--out", "new.osm", "--merged", "all.graphml")
    ways = {
        way.id: {node.ref for node in way.nodes}
        for way in osmium.FileProcessor("new.osm", osmium.osm.WAY)
    }
    assert sum(number < 0 and bool(nodes & ways[9]) for number, nodes in ways.items()) == 1
    graph = osmnx.load_graphml("all.graphml")
    west, north = (
        pick(graph, key=lambda n, a=axis: graph.nodes[n][a])
        for pick, axis in ((min, "x"), (max, "y"))
    )
    assert len(osmnx.shortest_path(graph, west, north)) == 3


def test_with_an_empty_map_every_road_is_new(predict):
    write_features("map.geojson", [])
    assert predict("town.tif", "--known", "map.geojson", "--out", "new.gpkg")[1].startswith("4 new")


@pytest.mark.parametrize("image", ["town.tif", "town.png"])
def test_spacenets_table_is_a_known_map(predict, image):
    Image.fromarray(PIXELS).save("town.png")
    Path("map.csv").write_text('ImageId,WKT_Pix\ntown,"LINESTRING (0 150, 300 150)"\n')
    assert predict(image, "--known", "map.csv", "--merged", "all.geojson")[1].startswith("2 new")
    assert len(lines_in("all.geojson")[0]) == 3


def test_an_image_that_the_map_does_not_reach_is_named(predict):
    write_geotiff("far.tif", PIXELS, left=5000)
    write_features("map.geojson", [in_lonlat(MAIN)])
    status, _, err = predict("town.tif", "far.tif", "--known", "map.geojson", "--out", "new")
    assert status == 0 and "does not reach far.tif" in err


def test_spacenets_table_is_refused_for_a_mosaic(predict):
    write_geotiff("east.tif", PIXELS, left=300)
    Path("map.csv").write_text('ImageId,WKT_Pix\ntown,"LINESTRING (0 150, 300 150)"\n')
    status, _, err = predict("town.tif", "east.tif", "--known", "map.csv", "--out", "new.gpkg")
    assert status == 1 and "cannot be placed on a mosaic" in err


def test_images_in_pixels_pair_by_name_and_one_without_a_map_is_named(predict):
    for name in "abc":
        Image.fromarray(PIXELS).save(f"{name}.png")
    write_features("known/a.geojson", [MAIN])
    write_features("known/b.geojson", [MAIN, ISLAND])
    status, _, err = predict("a.png", "b.png", "c.png", "--known", "known", "--out", "new")
    assert status == 1 and "named after c.png" in err
    assert [len(lines_in(f"new/{name}.geojson")) for name in "ab"] == [2, 1]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--known far.geojson --out new.geojson", "touches town.tif"),
        ("--known own.geojson --out own.geojson", "never changed"),
        ("--known own.geojson --out new.gpkg --merged new.gpkg", "Give each its own"),
        ("--known own.geojson --out new.gpkg --merged all.csv", "could not tell"),
        ("--out new.gpkg --merged all.gpkg", "--known"),
    ],
)
def test_a_mistake_about_the_known_map_changes_no_file(predict, tmp_path, argv, message):
    write_features("far.geojson", [in_lonlat(FAR)])
    predict("town.tif", "--out", "own.geojson")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = predict("town.tif", *argv.split())
    assert status == 1 and message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_merged_map_is_refused_for_images_that_are_mapped_apart(predict):
    write_geotiff("east.tif", PIXELS, left=300)
    write_features("map.geojson", [in_lonlat(MAIN)])
    argv = "town.tif east.tif --known map.geojson --out new --merged all.gpkg"
    status, _, err = predict(*argv.split())
    assert status == 1 and "one image or mosaic" in err and not Path("new").exists()


def test_python_finds_and_merges_the_same(tmp_path):
    write_features(tmp_path / "map.geojson", [MAIN, GONE])
    found = map_roads(Tracer(), PIXELS, known=tmp_path / "map.geojson")
    found.save(tmp_path / "all.geojson", merged=True)
    statuses = [row["properties"]["status"] for row in features(tmp_path / "all.geojson")]
    assert len(found.roads) == 2 and sorted(statuses) == ["known", "new", "new", "unseen"]


def test_a_mosaic_uses_every_images_known_file_and_an_area_may_miss_some_images(predict):
    road = np.array([(0.0, 100), (200, 100)])
    for number in range(3):
        Path("im").mkdir(exist_ok=True)
        write_geotiff(f"im/{number}.tif", paint([road], 200, 200), left=200 * number)
        line = in_lonlat(np.add(road, (200 * number, 0)))
        write_features(f"kn/{number}.geojson", [line], [{"tunnel": "N"}])
    for _ in range(2):  # the second time, the folder holds an overlay too
        printed = predict("im", "--known", "kn", "--out", "im/new.geojson")[1]
        assert printed.startswith("0.tif and 2 more: 0 new roads")
    area = ",".join(map(str, in_lonlat(np.array([(20, 150), (150, 50)])).ravel()))
    assert predict("im", "--aoi", area, "--out", "maps/")[0] == 0
    assert [path.name for path in Path("maps").glob("*.geojson")] == ["0.geojson"]
    status, _, err = predict("im", "--aoi", "10,10,11,11", "--out", "maps/")
    assert status == 1 and "--aoi does not touch" in err
