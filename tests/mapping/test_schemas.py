"""Known maps as their providers write them, with levels: what is proposed, and what is written."""

import json
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import osmium
import osmnx
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely
from geodata import write_osm
from painted import Tracer, paint
from predicting import ground_lines_in, in_lonlat, write_features, write_geotiff

from navgpt_lite import map_roads
from navgpt_lite.errors import UserError
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.mapping.region import KnownMap, MapOptions
from navgpt_lite.mapping.road_map import Summary
from navgpt_lite.roads.conflation import KnownLines, conflate
from navgpt_lite.roads.geometry import length, split_at_junctions, vertices
from navgpt_lite.roads.types import Road, lines_of
from navgpt_lite.vectors.export import SceneRoads
from navgpt_lite.vectors.formats import read_roads, write_roads

STREET = {"highway": "residential"}
BRIDGE, TUNNEL = STREET | {"bridge": "yes", "layer": "1"}, STREET | {"tunnel": "yes", "layer": "-1"}
MOTORWAY = {"highway": "motorway", "oneway": "yes"}
WAYS = [
    ([(0, 60), (40, 60), (300, 60)], STREET | {"name": "High Street", "maxspeed": "50"}),
    ([(40, 60), (40, 100), (40, 150), (40, 210), (40, 230)], STREET | {"oneway": "yes"}),
    ([(40, 100), (300, 100)], TUNNEL),
    ([(40, 150), (144, 150)], STREET),
    ([(144, 150), (156, 150)], BRIDGE),
    ([(156, 150), (300, 150)], STREET),
    ([(40, 210), (155, 210)], MOTORWAY),
    ([(155, 210), (300, 210)], MOTORWAY),
    ([(240, 60), (240, 150)], {"highway": "footway"}),
    ([(0, 255), (300, 255)], {"railway": "rail"}),
]
MISSING = np.array([(150.0, 60), (150, 295)])  # over the tunnel, and under the bridge


def placed(ways):
    return [(in_lonlat(np.array(line, float)).round(7), tags) for line, tags in ways]


def table(path, ways, row, **options):
    rows = [row(number, tags) for number, (_, tags) in enumerate(ways)]
    shapes = shapely.to_wkb([shapely.LineString(line) for line, _ in ways])
    columns = {name: [one.get(name) for one in rows] for one in rows for name in one}
    rows = pa.table(columns | {"geometry": shapes})
    if Path(path).suffix == ".parquet":
        geo = {"primary_column": "geometry", "columns": {"geometry": {"encoding": "WKB"}}}
        pq.write_table(rows.replace_schema_metadata({"geo": json.dumps(geo)}), path)
    else:
        options |= {"geometry_name": "geometry", "geometry_type": "LineString", "crs": "EPSG:4326"}
        pyogrio.write_arrow(rows, path, **options)
    return path


def as_osm(ways, name="map.osm"):
    path = write_osm(Path(name), ways)
    path.write_text(re.sub(r'(<\w+ id="\d+")', r'\1 version="2"', path.read_text()))
    return path


def as_pbf(ways):
    with osmium.SimpleWriter("map.osm.pbf") as writer:
        osmium.apply(as_osm(ways), writer)
    return "map.osm.pbf"


def as_overpass(ways):
    ids = {point: n for n, point in enumerate({p for line, _ in ways for p in vertices(line)}, 1)}
    elements = [
        {"type": "way", "id": number, "nodes": [ids[p] for p in vertices(line)], "tags": tags}
        | {"geometry": [{"lon": x, "lat": y} for x, y in vertices(line)]}
        for number, (line, tags) in enumerate(ways, 1)
    ]
    Path("map.json").write_text(json.dumps({"version": 0.6, "elements": elements}))
    return "map.json"


def as_tags(ways, name="map.geojson"):
    write_features(name, *zip(*ways, strict=True))
    return name


def as_other_tags(ways):
    def row(number, tags):
        others = ",".join(f'"{k}"=>"{v}"' for k, v in tags.items() if k != "highway")
        return {"osm_id": str(number), "highway": tags.get("highway"), "other_tags": others or None}

    return table("map.gpkg", ways, row)


def as_geofabrik(ways, name="map.shp"):
    def row(number, tags):
        own = {"osm_id": str(number), "fclass": tags.get("highway") or tags["railway"]}
        own |= {key: "FT"[key in tags] for key in ("bridge", "tunnel")}
        own |= {key: int(tags.get(key, 0)) for key in ("maxspeed", "layer")}
        return own | {"oneway": "BF"["oneway" in tags], "name": tags.get("name", "")}

    return table(name, ways, row)


def as_overture(ways):
    """The bridge is a stretch of its street, which has no vertex at either end of it."""
    street = np.array([ways[3][0][0], ways[5][0][-1]]), STREET | {"between": [104 / 260, 116 / 260]}

    def row(number, tags):
        own = {"id": f"s{number}", "subtype": "road" if "highway" in tags else "rail"}
        own |= {
            "class": tags.get("highway", "standard_gauge"),
            "names": {"primary": tags.get("name")},
        }
        if "between" in tags or "tunnel" in tags:
            flag = "is_tunnel" if "tunnel" in tags else "is_bridge"
            own["road_flags"] = [{"values": [flag], "between": tags.get("between")}]
        if "oneway" in tags:
            own["access_restrictions"] = [
                {"access_type": "denied", "when": {"heading": "backward"}}
            ]
        if "maxspeed" in tags:
            own["speed_limits"] = [{"max_speed": {"value": 50, "unit": "km/h"}}]
        return own

    return table("map.parquet", [*ways[:3], street, *ways[6:]], row)


def as_osmnx(ways):
    """The bridge and its approaches become one edge."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            osmnx.settings, "useful_tags_way", [*osmnx.settings.useful_tags_way, "railway"]
        )
        graph = osmnx.graph_from_xml(as_osm(ways), retain_all=True)
    nx.set_edge_attributes(graph, 30, "speed_kph")
    osmnx.save_graphml(osmnx.add_edge_travel_times(graph), "map.graphml")
    return "map.graphml"


@pytest.fixture(autouse=True)
def town(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "navgpt_lite")
    visible = [np.array(line) for line, tags in WAYS if tags is not TUNNEL]
    write_geotiff("town.tif", paint([*visible, MISSING], 300, 300))


def found(*known, **options):
    return map_roads(Tracer(max_strides=3), "town.tif", known=known, adapt=False, **options)


def graph_of(result):
    result.save("all.graphml", merged=True)
    return osmnx.load_graphml("all.graphml")


def node_at(graph, place):
    x, y = in_lonlat(np.array([place], float))[0]
    return min(graph, key=lambda n: np.hypot(graph.nodes[n]["x"] - x, graph.nodes[n]["y"] - y))


def route_m(graph, start, stop):
    lengths = nx.shortest_path_length(graph, node_at(graph, start), weight="length")
    return lengths.get(node_at(graph, stop))


SCHEMAS = {
    **dict.fromkeys([as_osm, as_pbf, as_overpass, as_tags, as_other_tags], "OpenStreetMap"),
    **{as_geofabrik: "Geofabrik", as_overture: "Overture", as_osmnx: "osmnx"},
}


@pytest.mark.parametrize("write", SCHEMAS)
def test_every_schema_gives_the_same_new_roads_and_routes(write, caplog):
    (result := found(write(placed(WAYS)))).save("new.geojson")
    (line,) = ground_lines_in("new.geojson")
    assert np.sort(line[[0, -1]], axis=0) == pytest.approx(MISSING, abs=3)
    assert f"as {SCHEMAS[write]}: " in caplog.text and "2 path(s) or railway(s)" in caplog.text
    graph = graph_of(result)
    assert route_m(graph, (150, 295), (300, 150)) == pytest.approx(235 + 110 + 90 + 260, abs=4)
    assert route_m(graph, (150, 295), (300, 100)) == pytest.approx(235 + 110 + 40 + 260, abs=4)
    assert route_m(graph, (150, 295), (300, 210)) == pytest.approx(235 + 110 + 150 + 260, abs=4)
    assert route_m(graph, (300, 150), (0, 60)) is None  # against the one-way street
    edges = [values for *_, values in graph.edges(data=True)]
    assert {edge["highway"] for edge in edges} == {"residential", "motorway", "road"}
    assert {(e["name"], e["maxspeed"]) for e in edges if "maxspeed" in e} == {("High Street", "50")}


@pytest.mark.parametrize("write", SCHEMAS)
def test_labels_are_the_visible_roads_in_every_schema(write):
    file = read_roads(write(placed(WAYS)), attributes=["highway"])
    metres = sum(length((road.line - file.lines[0][0]) * (78_700, 111_100)) for road in file.roads)
    assert metres == pytest.approx(300 + 170 + 260 + 260, rel=0.01)
    assert {road.attributes["highway"] for road in file.roads} == {"residential", "motorway"}


def test_tiger_has_no_directions_and_lists_a_street_under_each_name():
    codes = {"residential": "S1400", "motorway": "S1100", "footway": "S1710", None: "R1011"}
    ways = placed([WAYS[0], WAYS[0], *WAYS[6:], ([(150, 60), (150, 295)], {"code": "H3010"})])
    ways[0] = np.insert(ways[0][0], 1, ways[0][0][:2].mean(axis=0), axis=0), ways[0][1]
    ways[1] = ways[0][0][::-1][:3], ways[1][1]

    def row(number, tags):
        return {"FULLNAME": f"Rd {number}", "MTFCC": tags.get("code", codes[tags.get("highway")])}

    write_geotiff("town.tif", paint([MISSING, *(np.array(x) for x, _ in WAYS[6:8])], 300, 300))
    graph = graph_of(found(table("tiger.shp", ways, row)))
    edges = Counter(highway for *_, highway in graph.edges(data="highway"))
    assert edges == {"residential": 6, "motorway": 4, "road": 2}
    assert route_m(graph, (150, 295), (300, 210)) is None


def test_geofabriks_folder_asks_for_layers_as_its_zip_does():
    Path("free").mkdir()
    as_geofabrik(placed(WAYS[:-1]), "free/gis_osm_roads_free_1.shp")
    as_geofabrik(placed(WAYS[-1:]), "free/gis_osm_railways_free_1.shp")
    with pytest.raises(UserError, match="2 layers of lines"):
        found("free")
    assert len(found("free", layer=["gis_osm_roads_free_1", "gis_osm_railways_free_1"]).roads) == 1
    assert len(found("free", layer="gis_osm_roads_free_1").roads) == 4


@pytest.mark.parametrize(
    "tags", [{"power": "line"}, {"waterway": "stream"}, {"highway": "proposed"}]
)
def test_what_is_no_way_hides_nothing_and_is_not_routed_on(tags, caplog):
    result = found(as_tags(placed([*WAYS, (MISSING, tags)])))
    assert len(result.roads) == 1 and "Left out 1 other line" in caplog.text
    assert Counter(status for *_, status in graph_of(result).edges(data="status"))["new"] == 2
    assert "cannot hold 3 feature(s) that are not roads" in caplog.text


@pytest.mark.parametrize("write", [as_osm, as_tags, as_geofabrik])
def test_a_filter_takes_roads_out_of_the_known_map(write, caplog):
    result = found(write(placed(WAYS)), where="name IS NULL OR name <> 'High Street'")
    assert sum(result.lengths) > 500 and "1 that fail where=" in caplog.text
    assert "High Street" not in {name for *_, name in graph_of(result).edges(data="name")}


def test_a_filter_that_no_road_passes_is_refused():
    with pytest.raises(UserError, match=r"no road of map\.osm passes"):
        found(as_osm(placed(WAYS)), where="highway = 'residental'")


def test_pandas_words_for_no_value_make_no_tunnel():
    ways = [(line, {"tunnel": "nan", "bridge": "<NA>"} | tags) for line, tags in WAYS]
    assert len(found(as_tags(placed(ways))).roads) == 1


def test_a_known_road_just_beyond_the_area_is_not_proposed_again():
    area = in_lonlat(np.array([(170.0, 120), (230, 61.5)])).ravel().tolist()
    write_geotiff("town.tif", paint([np.array([(0, 63), (300, 63)])], 300, 300))
    assert found(as_tags(placed([WAYS[0], WAYS[5]])), aoi=area).roads == []


def test_a_file_named_after_the_image_does_not_hide_the_others(caplog):
    far = as_tags(placed([([(9e4, 0), (9e4, 99)], STREET)]), "far.geojson")
    files = as_tags(placed(WAYS[:1]), "town.geojson"), as_geofabrik(placed(WAYS[1:])), far
    assert len(found(*files).roads) == 1 and "No road of far.geojson" in caplog.text


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".osm"])
def test_our_own_output_stays_joined_to_a_long_straight_road(suffix):
    ways = placed([([(-2500, 60), (2500, 60)], STREET)])
    write_geotiff("town.tif", paint([MISSING], 300, 300))
    (first := found(as_osm(ways))).save(f"checked{suffix}")
    again = found("map.osm", f"checked{suffix}")
    assert not again.roads and "1 separate network (1 before)" in again.summary()
    for graph in graph_of(first), graph_of(again):
        assert (len(graph), len(graph.edges)) == (4, 6) and nx.is_strongly_connected(graph)


def test_a_graph_keeps_its_ids_and_shares_a_split_edges_length_and_time():
    before = osmnx.load_graphml(as_osmnx(placed(WAYS)))
    after = graph_of(found("map.graphml"))
    start, stop = (node_at(before, place) for place in ((40, 60), (300, 60)))
    for way in (start, stop), (stop, start):
        whole = before.edges[*way, 0]
        parts = [after.edges[*pair, 0] for pair in pairwise(nx.shortest_path(after, *way))]
        assert [(one["osmid"], one["reversed"]) for one in parts] == [(1, whole["reversed"])] * 2
        for name in "length", "travel_time":
            assert sum(one[name] for one in parts) == pytest.approx(whole[name], rel=1e-3)


def lines_written(path):
    """Return each feature's name, vertices and status, read without this package."""
    if path.endswith(".osm"):
        ways = ElementTree.parse(path).iter("way")
        rows = [({t.get("k"): t.get("v") for t in way.iter("tag")}, way) for way in ways]
        return [(tags.get("name"), [n.get("ref") for n in way.iter("nd")]) for tags, way in rows]
    if path.endswith(".graphml"):
        edges = nx.read_graphml(path, force_multigraph=True).edges(data=True)
        return [(values.get("name"), [start, stop]) for start, stop, values in edges]
    rows = pq.read_table(path) if path.endswith(".parquet") else pyogrio.read_arrow(path)[1]
    shapes = shapely.from_wkb(rows.columns[-1].to_pylist())
    names = rows["name"].to_pylist()
    return [(name, list(shape.coords)) for name, shape in zip(names, shapes, strict=True)]


@pytest.mark.parametrize("seed", range(12))
def test_nothing_joins_across_levels_and_every_format_agrees_with_the_summary(seed):
    rng = np.random.default_rng(seed)
    walks = rng.uniform(30, 270, (16, 1, 2)) + rng.normal(0, 35, (16, 4, 2)).cumsum(axis=1)
    walks = walks.clip(1, 299) + rng.random((16, 4, 2))
    kinds = [[STREET, STREET, BRIDGE, TUNNEL, MOTORWAY][n] for n in rng.integers(5, size=9)]
    ways = [(walks[n], kind | {"name": f"way {n}"}) for n, kind in enumerate(kinds)]
    path = Path([as_osm, as_tags, as_geofabrik][seed % 3](placed(ways)))
    with open_scene("town.tif", Tracer().tile) as scene:
        known = (known_map := KnownMap(MapOptions([path]), [scene])).on(scene)
    drawn = shapely.get_parts(shapely.union_all(shapely.linestrings(walks[7:])))
    drawn = list(map(Road, split_at_junctions([np.array(line.coords) for line in drawn])))
    roads, junctions = conflate(drawn, KnownLines(known, 8), overpasses=False)
    assert min(map(length, lines_of(roads))) > 3
    (summary := Summary(scene)).add(part := SceneRoads(scene, roads, known, junctions))

    for suffix in [
        "geojson",
        "gpkg",
        "shp",
        "fgb",
        "parquet",
        "graphml",
        *["osm"] * (seed % 3 == 0),
    ]:
        write_roads(Path(f"all.{suffix}"), [part], merged=True, files=known_map.files)
        lines = lines_written(f"all.{suffix}")
        assert {name for name, _ in lines} == {None, *(tags["name"] for _, tags in ways)}
        graph = nx.Graph(pair for _, line in lines for pair in pairwise(line))
        assert f" {nx.number_connected_components(graph)} separate network" in str(summary), suffix
        for _, tags in (way for way in ways if way[1].keys() & {"layer", "oneway"}):
            own = [line for name, line in lines if name == tags["name"]]
            passes = Counter(point for line in own for point in line[1:-1])
            others = {point for name, line in lines if name != tags["name"] for point in line}
            assert others.isdisjoint(passes) and len(own) <= 2, suffix
