import json
import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import osmium
import osmnx
import pyogrio
import pytest
import rasterio
import shapely
from affine import Affine
from geodata import Plane, read_known, save_roads
from PIL import Image

from navgpt_lite.errors import UserError
from navgpt_lite.roads.types import Road
from navgpt_lite.vectors.formats import read_roads, write_picture, write_roads
from navgpt_lite.vectors.graphml import as_graph
from navgpt_lite.vectors.tables import as_geojson, read_pixel_csv

TABLES = [".geojson", ".gpkg", ".shp", ".fgb", ".parquet"]
FORMATS = [*TABLES, ".graphml", ".osm"]
EXTRACT = """<osm version="0.6">
<node id="1" version="4" lon="15" lat="47"><tag k="highway" v="stop"/></node>
<node id="2" version="1" lon="15.004" lat="47"/><node id="3" version="1" lon="15" lat="47.009"/>
<node id="9000000000" version="1" lon="15.004" lat="47.009"/>
<way id="7" version="5"><nd ref="88"/><nd ref="1"/><nd ref="2"/>
  <tag k="highway" v="primary"/><tag k="name" v="A &amp; B"/></way>
<way id="8" version="1"><nd ref="3"/><nd ref="9000000000"/><tag k="highway" v="track"/></way>
</osm>"""


def road(points, confidence=1.0, sure=None, **attributes):
    """Return a road whose points are thousandths of a degree from 15 east, 47 north."""
    line = (np.array(points, float) / 1000 + (15, 47)).round(9)
    return Road(line, confidence, attributes, dict.fromkeys(attributes, sure) if sure else {})


ROADS = [road([(0, 0), (1, 0)], 0.5), road([(1, 0), (1, 1)], 0.9, sure=0.75, kind=5)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_roads_come_back_with_their_attributes(tmp_path, suffix):
    save_roads(path := tmp_path / f"Straße! 1.2{suffix}", iter(ROADS))
    file = read_known(path)
    assert file.crs.to_epsg() == 4326 and np.array_equal(file.lines, [r.line for r in ROADS])
    first, second = (one.attributes for one in file.roads)
    value = (lambda x: x) if suffix in TABLES else str
    assert "kind" not in first and repr(second["kind"]) == repr(value(5))
    assert second["kind_confi" if suffix == ".shp" else "kind_confidence"] == value(0.75)
    assert second["confidence"] == value(0.9)
    assert second["length_m"] == 111.17 if suffix in TABLES else second["highway"] == "road"


@pytest.mark.parametrize("suffix", FORMATS)
def test_our_own_file_is_replaced_until_someone_edits_it(tmp_path, suffix):
    path = tmp_path / f"roads{suffix}"
    for roads in (ROADS, [], ROADS[:1]):
        save_roads(path, roads)
        assert len(read_roads(path).roads) == len(roads)
    edited = path.with_suffix(".dbf") if suffix == ".shp" else path
    edited.write_bytes(edited.read_bytes() + b" ")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(UserError, match="edited since"):
        save_roads(path, ROADS)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_shapefile_does_not_take_the_prj_of_an_image(tmp_path):
    (tmp_path / "town.prj").write_text("the image's")
    with pytest.raises(UserError, match=r"town\.prj exists"):
        save_roads(tmp_path / "town.shp", ROADS)


@pytest.mark.parametrize("locked", [".shp", ".dbf", ".shp.xml"])
def test_a_locked_shapefile_is_not_half_replaced(tmp_path, monkeypatch, locked):
    path, replace = save_roads(tmp_path / "town.shp", ROADS), Path.replace
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def as_on_windows(source, target):
        if path.with_suffix(locked) in (source, target):
            raise PermissionError
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    with pytest.raises(UserError, match="open in another program"):
        save_roads(path, ROADS[:1])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_file_that_gdal_cut_short_does_not_replace_a_good_one(tmp_path, monkeypatch):
    path, write = save_roads(tmp_path / "roads.fgb", ROADS), pyogrio.write_arrow

    def to_a_full_disk(batches, draft, **options):
        write(batches, draft, **options)
        draft.write_bytes(draft.read_bytes()[:-200])

    monkeypatch.setattr(pyogrio, "write_arrow", to_a_full_disk)
    with pytest.raises(UserError, match="free some space"):
        save_roads(path, ROADS * 9)
    assert len(read_roads(path).roads) == 2


def test_a_name_that_looks_like_a_formula_stays_text(tmp_path):
    names = ["=1+1", "-71_42", "'=2", "'quoted"]
    write_roads(path := tmp_path / "a.csv", [Plane(False, name).part([]) for name in names])
    assert all(line.startswith("'") for line in path.read_text().splitlines()[1:])
    assert list(read_pixel_csv(path)) == names


def test_a_stream_that_fails_leaves_the_earlier_file(tmp_path):
    save_roads(path := tmp_path / "roads.gpkg", ROADS)
    with pytest.raises(ZeroDivisionError):
        write_roads(path, (Plane().part([ROADS[1 // n]]) for n in (1, 0)))
    assert list(tmp_path.iterdir()) == [path] and len(read_roads(path).roads) == 2


def test_memory_does_not_grow_with_the_roads(tmp_path, monkeypatch):
    monkeypatch.setattr("navgpt_lite.vectors.tables.BATCH_FEATURES", 20)
    monkeypatch.setattr("navgpt_lite.vectors.signature.BLOCK_BYTES", 1 << 16)
    peaks, scene = [], Plane(lonlat=False)
    for count in (50, 50, 500):
        line = np.arange(400.0).reshape(-1, 2)
        parts = (scene.part([Road(line + n)]) for n in range(count))
        tracemalloc.start()
        write_roads(tmp_path / "roads.gpkg", parts)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_a_geopackage_is_of_a_version_that_older_gdal_knows(tmp_path):
    save_roads(tmp_path / "roads.gpkg", ROADS)
    with closing(sqlite3.connect(tmp_path / "roads.gpkg")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (10200,)


@pytest.mark.parametrize("east", [-179.999, 180.001])
def test_a_road_is_cut_at_180_degrees_but_a_graph_stays_joined(east):
    roads = [Road(np.array([(179.999, -16), (east, -16.002)]))]
    assert [
        one["geometry"]["coordinates"] for one in as_geojson(Plane().part(roads))["features"]
    ] == [
        [[179.999, -16], [180, -16.001]],
        [[-180, -16.001], [-179.999, -16.002]],
    ]
    lengths = [metres for *_, metres in as_graph(Plane().part(roads)).edges(data="length")]
    assert lengths == pytest.approx([308, 308], abs=1)


def test_a_junction_is_made_across_180_degrees(tmp_path):
    known = [Road(np.array([(179.999, -16), (180.003, -16)]))]
    new = [Road(np.array([(180.001, -16), (180.001, -16.001)]))]
    save_roads(path := tmp_path / "all.json", new, known=known, merged=True)
    east = json.loads(path.read_text())["features"][0]["geometry"]["coordinates"][1]
    assert east == [[-180, -16], [-179.999, -16], [-179.997, -16]]


@pytest.mark.parametrize("seed", range(5))
def test_ends_on_a_known_line_are_still_on_it_and_the_surest_road_is_first(tmp_path, seed):
    rng = np.random.default_rng(seed)
    known = shapely.LineString(rng.uniform(0, 1500, (4, 2)))
    tips = shapely.get_coordinates(known.interpolate([0, *rng.random(9)], normalized=True))
    new = [Road(np.array([tip, tip + 2000]), rng.random()) for tip in tips]
    save_roads(tmp_path / "a.json", new, lonlat=False, known=[Road(np.array(known.coords))])
    roads = read_known(tmp_path / "a.json").roads
    assert max(known.distance(shapely.Point(one.line[0])) for one in roads) < 0.001
    confidence = [one.attributes["confidence"] for one in roads]
    assert len(roads) == 10 and confidence == sorted(confidence, reverse=True)


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".parquet"])
def test_merged_roads_keep_all_that_they_had_and_gain_only_junctions(tmp_path, suffix):
    known = [road([(0, 0), (4, 0)], status="open", fid=3, lanes=2), road([(0, 5), (4, 5)], fid=3)]
    new = [road([(1, 0), (1, 2)], 0.8, lanes="one")]
    path = tmp_path / f"all{suffix}"
    save_roads(path, new, known=known, merged=True, unseen={1})
    met, unseen, added = read_known(path).roads
    assert [one.attributes["status"] for one in (added, met, unseen)] == ["new", "known", "unseen"]
    assert np.array_equal(met.line, np.insert(known[0].line, 1, added.line[0], axis=0))
    assert np.array_equal(unseen.line, known[1].line)
    assert met.attributes["status_"] == "open" and "confidence" not in met.attributes
    assert met.attributes["fid_" if suffix == ".gpkg" else "fid"] == 3


def test_osmnx_routes_onto_new_roads_and_prefers_the_main_road(tmp_path):
    known = [
        road([(0, 0), (0, 2), (4, 2), (4, 0)], highway="primary", maxspeed=80, name="<A>\x01"),
        road([(4, 0), (8, 0)], oneway="-1", grade="steep"),
    ]
    new = [road([(0, 0), (4, 0)], sure=0.9, highway="track"), road([(6, 0), (6, 3)])]
    save_roads(tmp_path / "all.graphml", new, known=known, merged=True)
    graph = osmnx.load_graphml(tmp_path / "all.graphml")
    graph = osmnx.add_edge_travel_times(osmnx.add_edge_speeds(graph, hwy_speeds={"track": 15}))
    nodes = {
        (round(at["x"] * 1000) - 15_000, round(at["y"] * 1000) - 47_000): node
        for node, at in graph.nodes(data=True)
    }

    def way(start, stop, weight="length", name="highway"):
        route = osmnx.shortest_path(graph, nodes[start], nodes[stop], weight=weight)
        return route and list(osmnx.routing.route_to_gdf(graph, route, weight=weight)[name])

    assert way((0, 0), (4, 0)) == ["track"]
    assert way((0, 0), (4, 0), "travel_time") == ["primary"]
    assert way((0, 0), (4, 0), "travel_time", "speed_kph") == [80]
    assert way((8, 0), (6, 3), name="status") == ["known", "new"]
    assert way((8, 0), (6, 3)) == ["road", "road"]
    assert way((6, 3), (8, 0)) is None  # against the one-way street


@pytest.mark.parametrize(
    ("attributes", "directions"),
    [
        ({"ONEWAY": "yes"}, [False]),
        ({"oneway": "T", "fclass": "primary"}, [True]),
        ({"oneway": "F"}, [False, True]),
        ({"junction": "roundabout"}, [False]),
    ],
)
def test_a_one_way_road_is_one_edge(tmp_path, attributes, directions):
    known = [road([(0, 0), (1, 0)], **attributes)]
    graph = osmnx.load_graphml(save_roads(tmp_path / "a.graphml", [], known=known, merged=True))
    assert [backward for *_, backward in graph.edges(data="reversed")] == directions


def test_a_new_motorway_is_two_way_even_when_it_is_given_back(tmp_path):
    new = [road([(0, 0), (1, 0)], highway="motorway")]
    assert list(as_graph(Plane().part(new)).edges()) == [(0, 1), (1, 0)]
    assert "oneway" not in read_known(save_roads(tmp_path / "a.gpkg", new)).roads[0].attributes


@pytest.mark.parametrize("merged", [False, True])
def test_new_ways_share_nodes_with_known_ways_which_gain_only_those(tmp_path, merged):
    (tmp_path / "town.osm").write_text(EXTRACT)
    known = read_known(tmp_path / "town.osm").roads
    new = [road([(1, 0), (1, 2)], paved="unpaved"), road([(1, 2), (4, 0)], 0.5, highway="service")]
    save_roads(path := tmp_path / "new.osm", new, known=known, merged=merged)
    ways = {
        way.id: ([node.ref for node in way.nodes], dict(way.tags), way.version)
        for way in osmium.FileProcessor(path, osmium.osm.WAY)
    }
    assert ways.pop(7) == ([88, 1, -1, 2], {"highway": "primary", "name": "A & B"}, 5)
    assert ways.pop(-1)[:2] == (
        [-1, -2],
        {"highway": "road", "surface": "unpaved", "confidence": "1.0"},
    )
    assert ways.pop(-2)[0] == [-2, 2]
    assert list(ways) == [8] * merged
    root = ElementTree.parse(path).getroot()
    assert root.get("upload") == "false"
    assert [one.get("id") for one in root if one.get("action")] == ["7"]
    stop = root.find("node[@id='1']")
    assert (stop.get("version"), stop[0].get("v")) == ("4", "stop")
    assert (tmp_path / "town.osm").read_text() == EXTRACT


def test_pixels_cannot_be_openstreetmap(tmp_path):
    with pytest.raises(UserError, match="georeferenced"):
        save_roads(tmp_path / "a.osm", [], lonlat=False)


def test_a_multispectral_chip_is_counted_in_the_pixels_of_the_sharper_bands(tmp_path):
    lines = [np.array([(0, 10), (325, 10)], float)]
    roads, chip = [Road(lines[0])], (325, 325)
    parts = [Plane(False, name, chip).part(roads) for name in ("MUL_AOI_2_Vegas_img1", "farm")]
    write_roads(tmp_path / "a.csv", [*parts, Plane(False, "field").part([])])
    assert {k: np.ravel(v).tolist() for k, v in read_pixel_csv(tmp_path / "a.csv").items()} == {
        "AOI_2_Vegas_img1": [0, 40, 1300, 40],
        "farm": [0, 10, 325, 10],
        "field": [],
    }


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_a_picture_is_georeferenced_and_safe_once_edited(tmp_path, suffix):
    path, picture = tmp_path / f"view{suffix}", Image.new("RGB", (32, 32), "teal")
    place = Affine(2, 0, 500_000, 0, -2, 5_000_000)
    write_picture(path, picture, place, rasterio.CRS.from_epsg(32633))
    with rasterio.open(path) as file:
        assert (file.transform, file.crs.to_epsg()) == (place, 32633)
    write_picture(path, picture)
    assert list(tmp_path.iterdir()) == [path]
    Image.open(path).rotate(90).save(path)
    with pytest.raises(UserError, match="edited since"):
        write_picture(path, picture)
