"""What is merged or uploaded keeps all that the user gave."""

import datetime
import json
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import osmium
import pyarrow as pa
import pyogrio
import pytest
import shapely
from geodata import Plane, read_known, save_roads

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, reproject
from navgpt_lite.roads.types import Road
from navgpt_lite.vectors.formats import check_output, read_roads, write_roads

STREET = [[15.0, 47.0], [15.004, 47.0]]
SIDE = Road(np.array([(15.001, 47.0), (15.001, 47.002)]), 0.9, {"highway": "track", "kind": 5})
NEAR = (14.9, 46.9, 15.1, 47.1)
EXTRACT = """<osm version="0.6"><bounds minlon="15" minlat="47" maxlon="16" maxlat="48"/>
<node id="1" version="4" user="A" lon="15" lat="47"/>
<node id="2" version="1" lon="15.004" lat="47"/>
<node id="3" version="1" lon="15" lat="47.009"><tag k="amenity" v="bench"/></node>
<way id="7" version="5"><nd ref="1"/><nd ref="2"/><tag k="highway" v="primary"/></way>
<way id="8" version="1"><nd ref="2"/><nd ref="3"/><tag k="waterway" v="stream"/></way>
<relation id="7" version="2"><member type="way" ref="7" role=""/>
<tag k="type" v="route"/></relation>
</osm>"""
EDITS = """<node id='-1' action='modify' lon='15.005' lat='47'/>
<way id='-2' action='modify'><nd ref='2'/><nd ref='-1'/><tag k='highway' v='primary'/></way>
<way id='9' version='3' action='delete'><tag k='highway' v='path'/></way></osm>"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, *sources, new=(SIDE,), merged=True, **options):
    file = read_known(*map(Path, sources), near=NEAR)
    write_roads(Path(path), [Plane().part(new, file.roads)], merged=merged, files=[file], **options)


def text(name, content):
    Path(name).write_text(content)
    return name


def objects(path):
    return {(one.tag, int(one.get("id", 0))): one for one in ElementTree.parse(path).getroot()}


def refs(way):
    return [int(node.get("ref")) for node in way.iter("nd")]


def collection(*features):
    return text("map.geojson", json.dumps({"type": "FeatureCollection", "features": features}))


def feature(values, kind="LineString", coordinates=STREET, **members):
    geometry = {"type": kind, "coordinates": coordinates}
    return {"type": "Feature", "properties": values, "geometry": geometry, **members}


def test_geojson_comes_back_value_for_value(caplog):
    values = {"big": 617700169958293503, "ref": "12-05-30", "list": [1, 2], "empty": None}
    given = [
        feature(
            values | {"mix": 2}, coordinates=[[15.0, 47.0, 100.0], [15.004, 47.0, 104.0]], id=77
        ),
        feature({"mix": "2;3", "nested": {"a": 1}, "blank": " "}, "Point", [15.0, 47.5], id="p"),
        feature({}, "MultiLineString", [[[15.0, 47.1], [15.1, 47.1]], [[None, 1], [15.0, 47.2]]]),
    ]
    write("all.geojson", collection(*given))
    *known, new = json.loads(Path("all.geojson").read_text())["features"]
    assert known[0]["geometry"]["coordinates"].pop(1) == [15.001, 47, pytest.approx(101)]
    for one in known:
        assert one["properties"].pop("status") == "known"
        one["properties"].pop("length_m", None)
    assert repr([sorted(one.items()) for one in known]) == repr(
        [sorted(one.items()) for one in given]
    )
    assert new["properties"]["status"] == "new" and "null or broken geometry" in caplog.text


def typed_map():
    (a, b), far = (
        reproject(np.array(STREET), LONLAT, "EPSG:32633"),
        [(6e5, 5e6, 7), (6e5, 5.1e6, 8)],
    )
    shapes = [shapely.LineString([(*a, 1), (*b, 5)]), shapely.MultiLineString([far]), None]
    columns = {
        "fid": [101, 205, 400],
        "built": [datetime.date(2020, 1, 2), None, None],
        "big": [2**53 + 1, None, 3],
        "small": pa.array([1, 2, 3], pa.int16()),
        "empty": pa.array([None] * 3, pa.string()),
        "blob": [b"\0\1", None, b"\2"],
        "flag": [True, None, False],
    }
    rows = pa.table(columns | {"geometry": shapely.to_wkb(shapes, flavor="iso")})
    pyogrio.write_arrow(
        rows, "map.gpkg", geometry_name="geometry", geometry_type="Unknown", crs="EPSG:32633"
    )
    return rows, shapes


@pytest.mark.parametrize("suffix", [".gpkg", ".parquet"])
def test_a_geopackage_keeps_its_types_ids_heights_and_crs(suffix, caplog):
    rows, shapes = typed_map()
    write(f"all{suffix}", "map.gpkg")
    (layer,) = read_known(Path(f"all{suffix}")).layers
    met, *others, new = layer.features()
    assert layer.crs == "EPSG:32633" and "cannot hold" not in caplog.text
    for name in rows.column_names[:-1]:
        assert layer.columns[name] == rows[name].type
        assert [one.values[name] for one in (met, *others)] == rows[name].to_pylist()
    assert [one.geometry for one in others] == shapes[1:]
    start, junction, stop = met.geometry.coords
    assert [start, stop] == list(shapes[0].coords) and junction[:2] == new.geometry.coords[0]
    assert junction[2] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    ("suffix", "lost"),
    [
        (".shp", "2 value(s)"),
        (".fgb", "1 feature(s)"),
        (".geojson", "3 value(s)"),
        (".osm", "3 known"),
    ],
)
def test_what_a_format_cannot_hold_is_counted(suffix, lost, caplog):
    typed_map()
    write(f"all{suffix}", "map.gpkg")
    assert f"all{suffix} cannot hold {lost}" in caplog.text


@pytest.mark.parametrize("source", ["map.osm", "map.osm.pbf"])
def test_openstreetmaps_other_objects_are_kept_or_counted(source, caplog):
    with osmium.SimpleWriter("map.osm.pbf") as writer:
        osmium.apply(text("map.osm", EXTRACT), writer)
    write("all.osm", source)
    before, after = objects("map.osm"), objects("all.osm")
    assert refs(after["way", 7]) == [1, -1, 2] and refs(after["way", -1]) == [-1, -2]
    assert {key for key in after if key[1] > 0} == {key for key in before if key[1] > 0}
    assert after["node", 1].get("user") == "A" and after["relation", 7][0].get("ref") == "7"
    write("new.osm", source, merged=False)
    assert {key for key in objects("new.osm") if key[1] > 0} == {
        ("node", 1),
        ("node", 2),
        ("way", 7),
    }
    assert "cannot hold" not in caplog.text
    write("all.gpkg", source)
    assert "cannot hold 3 other way(s), relation(s)" in caplog.text


@pytest.mark.parametrize("merged", [False, True])
def test_unsent_edits_are_kept_and_only_proposals_are_scored(merged):
    write("new.osm", text("map.osm", EXTRACT.replace("</osm>", EDITS)), merged=merged)
    after = objects("new.osm")
    assert after["way", 9].get("action") == "delete" and refs(after["way", -2]) == [2, -1]
    assert refs(after["way", 7]) == [1, -3, 2] and refs(after["way", -3]) == [-3, -4]
    lines = read_roads("new.osm", proposals=True).lines
    assert len(lines) == 3 if merged else np.array_equal(lines, [SIDE.line])


def test_an_earlier_output_beside_its_map_doubles_nothing():
    write("first.osm", text("map.osm", EXTRACT), merged=False)
    write("all.osm", "map.osm", "first.osm", new=[SIDE.along(np.add(SIDE.line, (0.002, 0)))])
    ways = {
        number: refs(one) for (kind, number), one in objects("all.osm").items() if kind == "way"
    }
    assert ways == {-1: [-1, -2], -3: [-3, -4], 7: [1, -1, -3, 2], 8: [2, 3]}
    write("all.gpkg", "map.osm", "first.osm", new=[])
    assert sorted(pyogrio.read_arrow("all.gpkg")[1]["osm_id"].to_pylist()) == [-1, 7]


def test_a_files_other_layers_are_counted(caplog):
    for kind, shape in ("LineString", STREET), ("Point", STREET[0]):
        wkb = shapely.to_wkb([getattr(shapely, kind)(shape)])
        pyogrio.raw.write("map.gpkg", wkb, [], [], layer=kind, geometry_type=kind, crs="EPSG:4326")
    write("all.gpkg", "map.gpkg")
    assert "cannot hold 1 other layer(s) of map.gpkg" in caplog.text


def test_no_version_is_invented(caplog):
    write("new.osm", text("map.osm", EXTRACT.replace(' version="5"', "")), merged=False)
    assert "version" not in objects("new.osm")["way", 7].attrib and "out meta" in caplog.text


def test_no_way_passes_the_servers_limit():
    nodes = "".join(
        f'<node id="{n}" version="1" lon="{15 + n * 3e-6}" lat="47"/>' for n in range(1, 2001)
    )
    way = "".join(f'<nd ref="{n}"/>' for n in range(1, 2001)) + '<tag k="highway" v="road"/>'
    text("map.osm", f'<osm version="0.6">{nodes}<way id="7" version="1">{way}</way></osm>')
    write("new.osm", "map.osm", new=[Road(np.linspace(*SIDE.line, 2500))], merged=False)
    old, first, second = (refs(objects("new.osm")["way", number]) for number in (7, -1, -2))
    assert (len(old), len(first), len(second)) == (2000, 2000, 501)
    assert first[0] == 333 and first[-1] == second[0]


def test_roads_from_elsewhere_are_never_new_ways(caplog):
    write("all.osm", collection(feature({"highway": "primary"})))
    assert [key for key in objects("all.osm") if key[0] == "way"] == [("way", -1)]
    assert "1 known feature(s) that are not from" in caplog.text and "1 junction" in caplog.text


def test_a_reviewed_road_has_only_tags_for_upload_and_only_a_review_replaces_it():
    road = Road(SIDE.line, 0.9, {"paved": "unpaved", "kind": 5}, {"paved": 0.8, "kind": 0.7})
    for _ in range(2):
        save_roads(Path("new.osm"), [road], reviewed=True)
    tags = {tag.get("k"): tag.get("v") for tag in objects("new.osm")["way", -1].iter("tag")}
    assert tags == {"highway": "road", "surface": "unpaved"}
    with pytest.raises(UserError, match="a review accepted"):
        check_output(Path("new.osm"))


@pytest.mark.parametrize("suffix", [".gpkg", ".osm"])
def test_memory_does_not_grow_with_the_extract(suffix, monkeypatch):
    monkeypatch.setattr("navgpt_lite.vectors.tables.BATCH_FEATURES", 20)
    monkeypatch.setattr("navgpt_lite.vectors.signature.BLOCK_BYTES", 1 << 14)
    peaks, node = [], '<node id="{}" version="1" lon="17" lat="{}"/>\n'
    way = '<way id="{0}"><nd ref="{0}"/><nd ref="{1}"/><tag k="highway" v="road"/></way>\n'
    for count in 10, 200, 800:
        far = "".join(node.format(n, n / 100) + way.format(n, n + 1) for n in range(10, 10 + count))
        text("map.osm", EXTRACT.replace("</osm>", f"{far}</osm>"))
        tracemalloc.start()
        write(f"all{suffix}", "map.osm")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("suffix", [".gpkg", ".fgb", ".shp"])
def test_a_layer_of_multi_part_lines_keeps_its_kind_and_heights(suffix):
    shape = shapely.MultiLineString([[(15, 47, 10), (15.004, 47, 14)]])
    options = {"geometry_type": "MultiLineString Z", "crs": "EPSG:4326"}
    pyogrio.raw.write("map.gpkg", shapely.to_wkb([shape]), [], [], **options)
    write(f"all{suffix}", "map.gpkg")
    about, _, shapes, _ = pyogrio.raw.read(f"all{suffix}")
    assert about["geometry_type"] == "Multi" * (suffix != ".shp") + "LineString Z"
    heights = shapely.get_coordinates(shapely.from_wkb(shapes[0]), include_z=True)[:, 2]
    assert heights == pytest.approx([10, 11, 14])


def test_an_id_is_not_rounded_to_fit_a_column_of_fractions():
    with pytest.raises(UserError, match=r"try \.geojson"):
        write("all.gpkg", collection(feature({"id": 2**60 + 1}), feature({"id": 0.5})))


def test_rare_tags_share_one_column_and_are_still_understood():
    common = {f"tag{number}": "x" for number in range(250)}
    rare = feature({"tunnel": "yes"}, coordinates=[[15, 47.1], [15.1, 47.1]])
    write("all.gpkg", collection(feature(common), feature(common), rare))
    fields = list(pyogrio.read_info("all.gpkg")["fields"])
    assert fields[250:] == ["other_tags", "highway", "kind"]  # a new road's values keep their own
    assert len(read_roads("all.gpkg").roads) == 3


def test_a_graph_nodes_and_filters_the_roads_far_from_the_imagery_too():
    far = [[(17, 47), (17.004, 47)], [(17.001, 47), (17.001, 47.002)], [(17.002, 47), (17.002, 48)]]
    shapes, numbers = shapely.to_wkb(shapely.linestrings([STREET, *far])), [np.arange(4)]
    pyogrio.raw.write(
        "map.gpkg", shapes, numbers, ["n"], geometry_type="LineString", crs="EPSG:4326"
    )
    file = read_known(Path("map.gpkg"), near=NEAR, where="n < 3")
    write_roads(Path("all.graphml"), [Plane().part([SIDE], file.roads)], merged=True, files=[file])
    graph = nx.read_graphml("all.graphml")
    assert len(file.roads) == 1 and list(map(len, nx.weakly_connected_components(graph))) == [4, 4]


def test_roads_with_longitudes_beyond_180_stay_joined_whether_or_not_they_are_met():
    lines = (
        [[179.999, -16.123456789012], [180.003, -16.123456789012]],
        [[180.003, -16.123456789012], [180.004, -16]],
    )
    file = read_known(Path(collection(*(feature({}, coordinates=line) for line in lines))))
    write_roads(Path("all.json"), [Plane().part([], file.roads)], merged=True, files=[file])
    cut, whole = (
        one["geometry"]["coordinates"]
        for one in json.loads(Path("all.json").read_text())["features"]
    )
    assert cut[1][-1] == whole[0] == [-179.997, -16.123456789012]


@pytest.mark.parametrize(
    "suffix", [".geojson", ".gpkg", ".shp", ".fgb", ".parquet", ".graphml", ".osm"]
)
def test_new_roads_say_what_area_was_mapped(suffix):
    area = read_roads(save_roads(Path(f"new{suffix}"), [SIDE])).mapped_area
    assert area.equals(Plane().outline(LONLAT))
    assert read_roads(collection(feature({}))).mapped_area is None


def test_a_feature_beyond_the_maps_crs_is_not_written_as_infinity():
    typed_map()
    shapes = shapely.to_wkb(shapely.linestrings([STREET, [(105, 0), (105.001, 0)]]))
    pyogrio.raw.write("world.gpkg", shapes, [], [], geometry_type="LineString", crs="EPSG:4326")
    with pytest.raises(UserError, match=r"beyond the reach .*try \.geojson"):
        write("all.gpkg", "map.gpkg", "world.gpkg")


def test_an_empty_line_does_not_spoil_a_flatgeobuf(caplog):
    write("all.fgb", collection(feature({}), feature({}, coordinates=[])))
    assert len(read_roads("all.fgb").roads) == 2 and "cannot hold 1 feature(s)" in caplog.text


def test_text_that_is_not_unicode_is_refused_with_a_way_out():
    with pytest.raises(UserError, match=r"try \.geojson"):
        write("all.parquet", collection(feature({"name": "\ud800"})))


def test_a_graphs_street_counts_may_have_been_through_pandas():
    graph = nx.MultiDiGraph([(1, 2)], crs="epsg:4326")
    graph.add_node(1, x=15.0, y=47.0, street_count="3.0")
    graph.add_node(2, x=15.004, y=47.0, street_count="nan")
    nx.write_graphml(graph, "map.graphml")
    write("all.graphml", "map.graphml")
    counts = nx.read_graphml("all.graphml").nodes(data="street_count")
    assert (counts["1"], counts["2"]) == ("3", "1")
