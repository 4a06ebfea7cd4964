import bz2
import json
import struct
import zipfile

import geopandas
import numpy as np
import osmium
import pyogrio
import pytest
import shapely
from geodata import read_known, save_roads
from painted import score_roads

from navgpt_lite.errors import UserError
from navgpt_lite.roads.conflation import level_of
from navgpt_lite.roads.geometry import degrees, split_at_junctions
from navgpt_lite.roads.types import Road
from navgpt_lite.vectors.formats import find_road_files, read_area, read_roads
from navgpt_lite.vectors.tables import read_pixel_csv

UTM = "EPSG:32633"
NODES = {1: (15, 47), 2: (15.001, 47), 3: (15.002, 47), 4: (15.003, 47), 5: (15.001, 47.001)}
STREET = {"highway": "residential"}
WAYS = {1: ([1, 2, 3, 4], STREET | {"surface": "gravel"}), 2: ([2, 5], STREET)}
STREETS = [shapely.LineString([(15, 47 + n / 1e3), (15.002, 47 + n / 1e3)]) for n in range(8)]


def layer(path, lines, crs=UTM, columns=None, **options):
    shapes, columns = shapely.to_wkb([shapely.LineString(x) for x in lines]), columns or {}
    arrays = [np.array(values) for values in columns.values()]
    path.parent.mkdir(exist_ok=True)
    pyogrio.raw.write(
        path, shapes, arrays, list(columns), geometry_type="LineString", crs=crs, **options
    )
    return path


def geojson(path, *features):
    listed = [
        {"type": "Feature", "properties": values, "geometry": shape and shape.__geo_interface__}
        for shape, values in features
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": listed}))
    return path


def osm(path, nodes=NODES, ways=WAYS, sign=1, extra="", ways_first=False):
    points = [
        f'<node id="{sign * n}" version="3" lon="{x}" lat="{y}"/>' for n, (x, y) in nodes.items()
    ]
    lines = [
        f'<way id="{sign * number}" version="2">'
        + "".join(f'<nd ref="{sign * ref}"/>' for ref in refs)
        + "".join(f'<tag k="{k}" v="{v}"/>' for k, v in tags.items())
        + "</way>"
        for number, (refs, tags) in ways.items()
    ]
    body = "\n".join((lines + points[::-1]) if ways_first else (points + lines))
    text = f'<?xml version="1.0"?>\n<osm version="0.6">\n{body}{extra}</osm>'.encode()
    path.write_bytes(bz2.compress(text) if path.suffix == ".bz2" else text)
    return path


def listed(file):
    return [line.tolist() for line in file.lines]


def junctions(lines):
    return sorted(count for count in degrees(split_at_junctions(lines)).values() if count > 2)


@pytest.mark.parametrize("miss", [0, 0.05, -0.05])
def test_a_road_that_ends_on_another_joins_it(tmp_path, miss):
    lines = [[(0, 0), (50, 0), (100, 0)], [(30, miss), (30, 50)], [(50, miss), (50, 50)]]
    assert junctions(read_roads(layer(tmp_path / "a.gpkg", lines)).lines) == [3, 3]


def test_a_dead_end_short_of_a_road_stays_apart(tmp_path):
    lines = [[(0, 0), (100, 0)], [(30, 1), (30, 50)]]
    assert listed(read_roads(layer(tmp_path / "a.gpkg", lines))) == np.array(lines).tolist()


def test_long_roads_in_degrees_are_not_joined_as_if_they_were_pixels(tmp_path):
    lines = [[[15, 47], [16, 47]], [[15.5, 47.1], [15.5, 48]]]
    path = geojson(tmp_path / "a.json", *((shapely.LineString(line), {}) for line in lines))
    assert listed(read_roads(path)) == lines


def test_crossings_are_joined_in_a_file_where_hardly_any_shares_a_vertex(tmp_path):
    rows = [np.array([(0, at), (100, at + 1)]) for at in (20, 50, 80)]
    file = read_roads(layer(tmp_path / "a.gpkg", rows + [row[:, ::-1] for row in rows]))
    assert junctions(file.lines) == [4] * 9 and not file.overpasses


def test_a_bridge_stays_one_in_a_file_whose_other_crossings_are_joined(tmp_path):
    lines = [[(0, 0), (20, 0), (99, 0)], [(20, -9), (20, 0), (20, 9)]]
    lines += [[(x, -9), (x, 9)] for x in (50, 60)]
    file = read_roads(layer(tmp_path / "a.gpkg", lines))
    assert junctions(file.lines) == [4] and file.overpasses


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_of_pixels_is_noded(tmp_path, delimiter):
    table = tmp_path / "a.csv"
    text = 'ImageId|WKT_Pix\na|"LINESTRING (0 0, 9 0)"\na|"LINESTRING (4 0, 4 9)"\n'
    table.write_text(text.replace("|", delimiter), encoding="utf-8-sig")
    assert junctions(read_pixel_csv(table)["a"]) == [3]


def test_attributes_keep_their_own_values(tmp_path):
    values = [{"lanes": 2, "kind": "05", "lit": True}, {"lanes": None, "kind": " ", "lit": None}]
    path = geojson(tmp_path / "a.geojson", *zip(STREETS, values, strict=False))
    first, second = (road.attributes for road in read_known(path).roads)
    assert repr(first) == repr(values[0]) and second == {}
    assert read_roads(path, attributes=["kind"]).roads[0].attributes == {"kind": "05"}
    with pytest.raises(UserError, match=r"no column 'class'.*lanes, kind, lit"):
        read_roads(path, attributes=["class"])


def test_a_layer_and_a_filter_choose_the_roads(tmp_path):
    path = layer(tmp_path / "a.gpkg", STREETS, "EPSG:4326", {"n": range(8)}, layer="streets")
    layer(path, STREETS[:1], "EPSG:4326", {"n": [0]}, layer="rivers")
    with pytest.raises(UserError, match=r"2 layers of lines.*--layer: streets .*rivers"):
        read_roads(path)
    assert len(read_roads(path, "streets", "n >= 5").roads) == 3
    with pytest.raises(UserError, match="its fields: fid, n"):
        read_roads(path, "streets", "kind = 1")


def test_a_loop_stored_as_a_polygon_is_a_road_and_the_rest_is_counted(tmp_path, caplog):
    ring, road = shapely.box(15.002, 47, 15.004, 47.001), {"kind": "road"}
    others = [
        (ring, road),
        (ring, {"building": "house"}),
        (shapely.box(16, 47, 17, 48), road),
        (ring, {"highway": "pedestrian", "area": "yes"}),
        (shapely.box(14, 46, 16, 48), {}),
        (shapely.Point(15, 47), road),
        (shapely.LineString([(15, 47), (15, 47)]), road),
        (None, road),
    ]
    file = read_roads(geojson(tmp_path / "a.geojson", *((s, road) for s in STREETS), *others))
    assert len(file.roads) == 9 and shapely.Polygon(file.lines[-1]).equals(ring)
    skipped = [message.split()[1] + message.split()[-1] for message in caplog.messages]
    assert {"4polygons.", "1points.", "1length.", "1geometry."} <= set(skipped)


def test_geojson_as_programs_bend_it_is_read_whole(tmp_path):
    path = geojson(tmp_path / "a.geojson", *((street, {}) for street in STREETS))
    path.write_text(path.read_text().replace('"Feature"', '"feature"', 2))
    path.write_text(path.read_text().replace("47.0]", "47.0, 310, 1700000000]", 1))  # from a GPS
    assert np.array_equal(read_roads(path).lines, [street.coords for street in STREETS])


def test_a_zip_of_one_map_in_two_folders_is_read_whole(tmp_path):
    layer(tmp_path / "a/major.shp", STREETS[:3], "EPSG:4326")
    layer(tmp_path / "b/minor.shp", STREETS[3:], "EPSG:4326")

    def zipped():
        with zipfile.ZipFile(tmp_path / "roads.zip", "w") as archive:
            for file in tmp_path.glob("*/*"):
                archive.write(file, file.relative_to(tmp_path))
        return tmp_path / "roads.zip"

    assert len(read_roads(zipped()).roads) == 8
    layer(tmp_path / "c/rivers.shp", STREETS[:1], "EPSG:4326", {"depth": [2]})
    with pytest.raises(UserError, match="3 layers of lines"):
        read_roads(zipped())


def test_a_folder_gives_every_format_and_names_what_it_leaves_out(tmp_path, caplog):
    roads = [Road(np.array(line.coords), attributes={"n": n}) for n, line in enumerate(STREETS)]
    for suffix in (".fgb", ".parquet", ".graphml", ".shp", ".osm"):
        save_roads(tmp_path / f"r{suffix}", roads)
    gdb = layer(
        tmp_path / "r.gdb",
        STREETS,
        "EPSG:4326",
        {"n": np.arange(8, dtype="i4")},
        driver="OpenFileGDB",
    )
    (tmp_path / "r.gpx").touch()
    (tmp_path / "download.tar.gz").touch()
    found = find_road_files(tmp_path)
    assert len(found) == 6 and "r.gpx" in caplog.text and find_road_files(gdb) == [gdb]
    for path in found:
        assert np.allclose(read_roads(path).lines, [road.line for road in roads], rtol=0)
        assert len(read_roads(path, where="CAST(n AS integer) < 3").roads) == 3


@pytest.mark.parametrize("suffix", [".gpkg", ".parquet"])
def test_only_what_is_near_is_held_and_a_file_elsewhere_still_shows_where(tmp_path, suffix):
    path = tmp_path / f"r{suffix}"
    save_roads(path, [Road(np.array(line.coords)) for line in STREETS])
    assert len(read_roads(path, near=(15.0005, 46.9, 15.001, 47.0025)).roads) == 3
    assert read_roads(path, near=(0, 0, 1, 1)).roads


@pytest.mark.parametrize("suffix", [".parquet", ".graphml", ".osm", ".gpkg", ".geojson"])
def test_a_cut_file_is_called_damaged(tmp_path, suffix):
    save_roads(path := tmp_path / f"r{suffix}", [Road(np.array(STREETS[0].coords))])
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(UserError, match="truncated"):
        read_roads(path)


@pytest.mark.parametrize("part", [".shp", ".dbf"])
def test_a_shapefile_with_a_cut_part_is_called_damaged(tmp_path, part):
    path = layer(tmp_path / "a.shp", STREETS, "EPSG:4326", {"n": range(8)})
    path.with_suffix(part).write_bytes(path.with_suffix(part).read_bytes()[:-10])
    with pytest.raises(UserError, match="truncated"):
        read_roads(path)


def test_a_wrong_encoding_matters_only_when_the_text_is_wanted(tmp_path):
    path = layer(tmp_path / "a.shp", STREETS[:1], "EPSG:4326", {"名称": ["长安街"]}, encoding="GBK")
    assert read_known(path).roads[0].attributes == {"名称": "长安街"}
    (tmp_path / "a.cpg").write_text("UTF-8")
    assert len(read_roads(path).roads) == 1
    with pytest.raises(UserError, match=r"a\.cpg"):
        read_known(path)


@pytest.mark.parametrize("encoding", ["UTF-8", "ISO-8859-1"])
def test_a_shapefile_that_names_no_encoding_keeps_its_text(tmp_path, caplog, encoding):
    columns = {"name": ["Müllerstraße"]}
    path = layer(tmp_path / "a.shp", STREETS[:1], "EPSG:4326", columns, encoding=encoding)
    (tmp_path / "a.cpg").unlink()
    assert read_known(path).roads[0].attributes == {"name": "Müllerstraße"}
    assert ("Latin-1" in caplog.text) == (encoding != "UTF-8")


def test_geojson_that_is_not_utf8_is_called_that(tmp_path):
    path = geojson(tmp_path / "a.geojson", (STREETS[0], {"name": "?"}))
    path.write_bytes(path.read_bytes().replace(b"?", "ü".encode("latin-1")))
    assert len(read_roads(path).roads) == 1
    with pytest.raises(UserError, match="not UTF-8"):
        read_known(path)


def test_ways_without_their_nodes_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"none of the 2 features.*no nodes"):
        read_known(osm(tmp_path / "a.osm", nodes={}), near=(14, 46, 16, 48))


@pytest.mark.parametrize("tags", [{"bridge": "yes"}, {"TUNNEL": "T"}, {"highway": "motorway"}])
def test_a_file_that_was_never_noded_is_not_joined_across_levels(tmp_path, tags):
    across = [shapely.LineString([(x, 46.999), (x, 47.009)]) for x in (15.0005, 15.001)]
    features = [*((street, {}) for street in STREETS), (across[0], {}), (across[1], tags)]
    file = read_known(geojson(tmp_path / "a.geojson", *features))
    assert list(map(len, file.lines)) == [3] * 8 + [10, 2] and file.overpasses


@pytest.mark.parametrize("name", ["a.parquet", "a.zip", "a.shp"])
def test_an_area_is_read_from_what_roads_are(tmp_path, name):
    box = shapely.box(500_000, 5_200_000, 501_000, 5_201_000)
    geopandas.GeoSeries([box], crs=UTM).to_frame("geometry").to_parquet(tmp_path / "a.parquet")
    geopandas.GeoSeries([box], crs=UTM).to_file(tmp_path / "a.shp")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for suffix in ("shp", "shx", "dbf", "prj"):
            archive.write(tmp_path / f"a.{suffix}", f"folder/a.{suffix}")
    (tmp_path / "a.prj").unlink()
    area = read_area(tmp_path / name, crs=UTM if name == "a.shp" else None)
    assert area.bounds == pytest.approx((15, 46.9535, 15.0131, 46.9625), abs=1e-4)


def test_columns_that_only_look_like_a_schemas_are_left_alone(tmp_path):
    values = {"SUBTYPE": "road", "oneway": "yes", "bridge": "yes"}, {"Layer": 2, "barrier": "fence"}
    file = read_known(geojson(tmp_path / "a.geojson", *zip(STREETS, values, strict=False)))
    assert [level_of(road) for road in file.roads] == ["layer 1", "ground"]
    assert file.roads[0].attributes["oneway"] == "yes"


def test_an_areas_broken_polygon_is_counted(tmp_path, caplog):
    boxes = [(shapely.box(15, y, 16, y + 1), {}) for y in (40, 47)]
    path = geojson(tmp_path / "a.geojson", *boxes)
    path.write_text(path.read_text().replace("41.0", "null", 1))
    assert read_area(path).bounds == (15, 47, 16, 48) and "Skipped 1 feature" in caplog.text


def test_roads_cut_at_180_degrees_are_one_piece_of_ground(tmp_path):
    halves = [[(179.999, -16), (180, -16.001)], [(-180, -16.001), (-179.999, -16)]]
    file = read_roads(geojson(tmp_path / "a.json", *((shapely.LineString(x), {}) for x in halves)))
    assert len(split_at_junctions(file.lines)) == 1
    assert file.coverage.bounds == pytest.approx((179.999, -16.001, 180.001, -16))


def test_openstreetmap_gives_ids_classes_and_surfaces(tmp_path):
    file = read_roads(path := osm(tmp_path / "a.osm"))
    way = read_known(path).roads[0].feature
    assert (way.key, way.node_ids) == (1, [1, 2, 3, 4]) and file.overpasses
    assert [road.attributes for road in file.roads] == [STREET | {"paved": "unpaved"}, STREET]
    with pytest.raises(UserError, match="tag 'lanes'"):
        read_roads(path, attributes=["lanes"])


def test_openstreetmap_as_people_save_it_reads_the_same(tmp_path):
    deleted = """<way id='9' action='delete'><nd ref='1'/><nd ref='5'/>
        <tag k='highway' v='primary'/></way>"""
    plain = osm(tmp_path / "plain.osm")
    with osmium.SimpleWriter(tmp_path / "a.osm.pbf") as writer:
        osmium.apply(plain, writer)
    for path in (
        osm(tmp_path / "josm.OSM", sign=-1),
        osm(tmp_path / "edited.osm", extra=deleted),
        osm(tmp_path / "overpass.osm", ways_first=True),
        osm(tmp_path / "a.osm.bz2", extra=deleted),
        tmp_path / "a.osm.pbf",
    ):
        assert listed(read_roads(path, near=(14, 46, 16, 48))) == listed(read_roads(plain)), path


def test_of_an_extract_only_the_ways_near_are_held(tmp_path):
    path = osm(tmp_path / "a.osm")
    assert [r.feature.key for r in read_known(path, near=(15.0014, 46, 15.0016, 48)).roads] == [1]
    assert [r.feature.key for r in read_known(path, near=(14, 47.0005, 16, 48)).roads] == [2]
    assert len(read_roads(path, near=(0, 0, 1, 1)).roads) == 2  # to say where they are


def test_a_way_is_cut_where_its_file_lacks_a_node(tmp_path):
    path = osm(tmp_path / "a.osm", ways={1: ([1, 2, 77, 3, 4], STREET)})
    assert listed(read_roads(path)) == [[[15, 47], [15.001, 47]], [[15.002, 47], [15.003, 47]]]


def test_openstreetmap_keeps_what_a_car_can_use_and_a_camera_can_see(tmp_path):
    kinds = [STREET, {"highway": "track"}, STREET | {"tunnel": "yes"}, STREET | {"area": "yes"}]
    kinds += [{"highway": "footway"}, {"railway": "rail"}]
    path = osm(tmp_path / "a.osm", ways={n: ([1, 2], tags) for n, tags in enumerate(kinds, 1)})

    def ids(where):
        return [
            r.attributes["osm_id"] for r in read_roads(path, None, where, None, ["osm_id"]).roads
        ]

    assert ids(None) == [1]
    assert [road.feature.key for road in read_known(path).roads] == [1, 2, 3]
    assert ids("highway = 'footway' OR railway IS NOT NULL") == [5, 6]
    assert ids("highway = 'residential' AND tunnel IS NULL AND bridge IS NULL") == [1, 4]


@pytest.mark.parametrize("seed", range(40))
def test_noding_only_adds_junctions_whatever_the_geometry(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lines = [rng.integers(4, size=(rng.integers(2, 5), 2)) * 100.0 for _ in range(seed % 9)]
    lines = [line * (1, seed % 4 > 0) for line in lines + lines[:2]]  # repeated, and collinear
    file = read_roads(geojson(tmp_path / "a.json", *((shapely.LineString(x), {}) for x in lines)))
    real = [line for line in lines if np.ptp(line, axis=0).any()]
    for before, after in zip(real, file.lines, strict=True):
        assert shapely.LineString(after).length == pytest.approx(shapely.LineString(before).length)
        assert {*map(tuple, before)} <= {*map(tuple, after)}
    assert score_roads(real, file.lines).f1 == pytest.approx(1 if real else 0)


def test_arcs_are_read_as_lines(tmp_path, caplog):
    arc = struct.pack("<BII6d", 1, 8, 3, 15, 47.001, 15.001, 47.002, 15.002, 47.001)
    shapes, path = np.array([STREETS[0].wkb, arc], object), tmp_path / "r.gpkg"
    pyogrio.raw.write(path, shapes, [np.arange(2)], ["n"], geometry_type="Unknown", crs="EPSG:4326")
    straight, curved = (file := read_known(path)).roads
    assert (straight.attributes["n"], curved.attributes["n"]) == (0, 1) and len(curved.line) > 9
    assert np.allclose(np.hypot(*(curved.line - (15.001, 47.001)).T), 0.001)
    save_roads(tmp_path / "all.gpkg", [], known=file.roads, merged=True, files=[file])
    assert "arcs, so they are lines" in caplog.text


def test_each_of_josms_downloads_is_labelled_ground(tmp_path):
    path, box = osm(tmp_path / "a.osm"), '<bounds minlon="{}" minlat="46" maxlon="{}" maxlat="48"/>'
    boxes = box.format(15, 15.001) + box.format(15.002, 15.0025)
    path.write_text(path.read_text().replace("<node", boxes + "<node", 1))
    spans = sorted(part.bounds[::2] for part in read_roads(path).coverage.geoms)
    assert spans == [(15, 15.001), (15.002, 15.0025)]


def test_an_answer_that_overpass_broke_off_is_refused(tmp_path):
    remark = 'runtime error: Query timed out in "query" at line 1 after 26 seconds.'
    (tmp_path / "a.json").write_text(json.dumps({"elements": [], "remark": remark}))
    for path in tmp_path / "a.json", osm(tmp_path / "a.osm", extra=f"<remark> {remark} </remark>"):
        with pytest.raises(UserError, match=r"truncated.*Query timed out"):
            read_known(path)


@pytest.mark.parametrize(("mark", "indent"), [("", None), ("\x1e", None), ("\x1e", 2)])
def test_a_damaged_line_of_a_geojson_sequence_is_not_skipped(tmp_path, mark, indent):
    records = [mark + json.dumps(line.__geo_interface__, indent=indent) for line in STREETS]
    (path := tmp_path / "r.geojsonl").write_text("\n".join(records))
    assert len(read_roads(path).roads) == 8
    path.write_text("\n".join([records[0], records[1][:-9], *records[2:]]))
    with pytest.raises(UserError, match="damaged"):
        read_roads(path)


def test_a_folder_of_archives_is_not_an_empty_map(tmp_path):
    (tmp_path / "roads.tar.gz").touch()
    with pytest.raises(UserError, match="holds no file"):
        find_road_files(tmp_path)


def test_values_that_break_their_schema_name_the_file(tmp_path):
    beyond = {"subtype": "road", "level_rules": [{"between": [0.5, 7], "value": 1}]}
    roads = read_known(geojson(tmp_path / "r.json", (STREETS[0], beyond))).roads
    assert [road.attributes.get("layer") for road in roads] == [None, 1]
    for values in {"subtype": "road", "speed_limits": [{"max_speed": 50}]}, ["a list"]:
        with pytest.raises(UserError, match=r"r\.json is truncated, damaged"):
            read_known(geojson(tmp_path / "r.json", (STREETS[0], values)))


def test_a_second_file_beyond_the_firsts_crs_is_named(tmp_path):
    first = layer(tmp_path / "a.gpkg", [[(5e5, 5e6), (5e5, 5.001e6)]])
    swapped = geojson(tmp_path / "b.json", (shapely.LineString([(47, -120), (47.001, -120)]), {}))
    with pytest.raises(UserError, match=r"b\.json has roads beyond the reach of .*a\.gpkg"):
        read_known(first, swapped)
