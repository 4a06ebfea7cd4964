import json
import shutil
import subprocess
import sys

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from affine import Affine
from geodata import save_roads, write_osm, write_raster
from PIL import Image
from rasterio.crs import CRS

from navgpt_lite.cli import main
from navgpt_lite.imagery.crs import reproject
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.mapping.region import KnownMap, MapOptions
from navgpt_lite.roads.conflation import KnownLines, conflate
from navgpt_lite.roads.types import Road, TileSpec
from navgpt_lite.vectors.export import SceneRoads
from navgpt_lite.vectors.formats import write_picture, write_roads

TEE = [np.array([(0, 40), (70, 40), (160, 40)], float), np.array([(70, 40), (70, 160)], float)]
UTM, CORNER = "EPSG:32632", (500_000, 6_650_000)  # at 60 degrees north


def geojson(path, roads, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    lines = [{"type": "LineString", "coordinates": road.tolist()} for road in roads]
    features = [{"type": "Feature", "properties": {}, "geometry": line} for line in lines]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding)
    return path


def on_earth(roads, crs, shift_m=0):
    points = [(road + shift_m) * (1, -1) + CORNER for road in roads]
    return [reproject(road, CRS.from_string(UTM), CRS.from_string(crs)) for road in points]


def vector(path, roads, crs, layer=None):
    lines = shapely.to_wkb([shapely.LineString(road) for road in roads])
    pyogrio.raw.write(path, lines, [], [], layer=layer, geometry_type="LineString", crs=crs)
    return path


def drawn_on(folder, lines, shift_m=0, known=()):
    """Return roads as `predict` has them, on an image of 160 m a side."""
    place = Affine(1, 0, CORNER[0] + shift_m, 0, -1, CORNER[1] - shift_m)
    image = write_raster(folder / f"{shift_m}.tif", np.full((160, 160, 3), 99, "u1"), place, UTM)
    scene, roads = open_scene(image, TileSpec()), list(map(Road, lines))
    if not known:
        return SceneRoads(scene, roads)
    ways = [(line, {"highway": "road"}) for line in on_earth(known, "EPSG:4326")]
    placed = KnownMap(MapOptions([write_osm(folder / "map.osm", ways)]), [scene]).on(scene)
    roads, junctions = conflate(roads, KnownLines(placed, 8), overpasses=False)
    return SceneRoads(scene, roads, placed, junctions)


def tee_mask(scale=1):
    mask = np.zeros((160, 160), np.uint8)
    mask[37:43] = mask[40:, 67:73] = 255
    return mask.repeat(scale, 0).repeat(scale, 1)


@pytest.fixture
def score(capsys):
    def run(*arguments):
        assert main(["score", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main(["score", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    return run


def test_the_reference_files_score_as_the_reference_says(shared, score):
    folder = shared / "data/apls"
    for case in json.loads((folder / "expected.json").read_text())["cases"]:
        scores = score(folder / case["truth"], folder / case["proposal"])
        assert scores["apls"] == pytest.approx(case["apls"], abs=1e-9)


def test_score_prints_five_scores_and_imports_no_torch(tmp_path):
    roads = geojson(tmp_path / "roads.geojson", TEE)
    command = [sys.executable, "-X", "importtime", "-m", "navgpt_lite.score", roads, roads]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [line.split()[-1] for line in done.stdout.splitlines()] == ["1.000"] * 5
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "shapely" in imported and "torch" not in imported


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "+proj=utm +zone=32 +units=ft"])
@pytest.mark.parametrize(("shift_m", "f1"), [(3.5, 1), (5.5, 0)])
def test_distances_are_ground_metres_in_any_crs(tmp_path, score, crs, shift_m, f1):
    road = [np.array([(0, 0), (100, -100)], float)]
    truth = vector(tmp_path / "truth.gpkg", on_earth(road, crs), crs)
    proposal = geojson(tmp_path / "p.geojson", on_earth(road, "EPSG:4326", shift_m / np.sqrt(2)))
    scores = score(truth, proposal)
    assert (scores["f1"], scores["apls"]) == pytest.approx((f1, f1), abs=1e-4)


def test_roads_across_the_date_line_are_one_network(tmp_path, score):
    road = np.array([(179.999, -16.8), (179.9995, -16.8), (-179.999, -16.8)])
    roads = geojson(tmp_path / "roads.geojson", [road])
    half = geojson(tmp_path / "half.geojson", [road[:2]])
    assert score(roads, half)["recall"] == pytest.approx((53 + 5) / 213, abs=0.01)


def test_small_pixel_coordinates_are_not_taken_for_degrees(tmp_path, score):
    road = np.array([(10, 10), (60, 10)], float)
    truth = geojson(tmp_path / "truth.geojson", [road])
    proposal = geojson(tmp_path / "proposal.geojson", [np.add(road, (0, 8))])
    assert score(truth, proposal)["f1"] == 0
    assert score(truth, proposal, "--resolution", 0.3)["f1"] == 1


def test_files_as_people_save_them_score_the_same(tmp_path, score):
    split = [TEE[0][:2], TEE[0][1:], TEE[1]]
    clean = geojson(tmp_path / "clean.geojson", split)
    saved = geojson(tmp_path / "mes données" / "Routes.GEOJSON", TEE, encoding="utf-8-sig")
    proposal = geojson(tmp_path / "proposal.geojson", split[:2])
    assert score(saved, proposal) == score(clean, proposal)


def test_a_georeferenced_mask_is_traced_and_placed(tmp_path, score):
    transform = Affine.translation(*CORNER) @ Affine.scale(0.5, -0.5)
    mask = tmp_path / "mask.tif"
    with rasterio.open(mask, "w", "GTiff", 320, 320, 1, UTM, transform, "uint8") as out:
        out.write(tee_mask(2), 1)
    proposal = geojson(tmp_path / "proposal.geojson", on_earth(TEE, "EPSG:4326"))
    assert min(score(mask, proposal).values()) > 0.97


def test_folders_are_paired_by_name_and_pooled(tmp_path, score, refusal):
    masks, predictions = tmp_path / "masks", tmp_path / "predictions"
    masks.mkdir()
    Image.fromarray(tee_mask()).save(masks / "a_mask.png")
    Image.fromarray(tee_mask().T).save(masks / "b_mask.JPG")
    Image.new("RGB", (160, 160), "green").save(masks / "a_sat.jpg")
    first = geojson(predictions / "a.geojson", TEE)
    Image.new("RGB", (160, 160), "green").save(predictions / "a.png")
    assert "has nothing for b_mask.JPG" in refusal(masks, predictions)
    assert score(masks, first)["f1"] == pytest.approx(1)

    geojson(predictions / "b.geojson", [])
    scores = score(masks, predictions)
    assert (scores["precision"], scores["recall"], scores["apls"]) == pytest.approx(
        (1, 0.5, 0.5), abs=0.01
    )


def test_each_image_gets_a_row(tmp_path, score, capsys):
    for name, true, drawn in [("a", TEE, TEE), ("b", TEE, []), ("c", [], [])]:
        geojson(tmp_path / f"truth/{name}.geojson", true)
        geojson(tmp_path / f"maps/{name}.geojson", drawn)
    images = score(tmp_path / "truth", tmp_path / "maps")["images"]
    assert {name: row["recall"] for name, row in images.items()} == {"a": 1, "b": 0, "c": None}
    main(["score", str(tmp_path / "truth"), str(tmp_path / "maps")])
    assert capsys.readouterr().out.splitlines()[2].split() == ["b", *["0.000"] * 5]


def test_one_map_is_compared_with_a_folder_by_place(tmp_path, score, refusal):
    towns = [on_earth(TEE, "EPSG:4326", shift_m) for shift_m in (0, 1000, 2000)]
    whole = vector(
        tmp_path / "all.gpkg", [r for m in (0, 1000, 2000) for r in on_earth(TEE, UTM, m)], UTM
    )
    maps = tmp_path / "maps"
    for name, roads in zip("ab", towns, strict=False):
        geojson(maps / f"{name}.geojson", roads)
    scores = score(whole, maps)
    assert (scores["precision"], scores["recall"]) == pytest.approx((1, 2 / 3))
    assert scores["images"]["b"]["apls"] == pytest.approx(1, abs=0.01)
    assert list(scores["images"]) == ["a", "b"]
    assert score(maps, whole)["precision"] == pytest.approx(2 / 3, abs=0.01)
    far = geojson(tmp_path / "far.geojson", on_earth(TEE, "EPSG:4326", 90_000))
    assert "km apart" in refusal(far, maps)

    # Our files say what area was mapped: what was missed there counts, and the rest not.
    shutil.rmtree(maps)
    write_roads(maps / "a.geojson", [drawn_on(tmp_path, TEE)])
    write_roads(maps / "b.geojson", [drawn_on(tmp_path, [], shift_m=1000)])
    assert score(whole, maps)["recall"] == pytest.approx(0.5)
    assert score(whole, maps / "a.geojson")["recall"] == pytest.approx(1)


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".osm"])
def test_an_overlay_beside_a_file_changes_nothing(tmp_path, score, suffix):
    truth = vector(tmp_path / "all.gpkg", on_earth(TEE, UTM) + on_earth(TEE, UTM, 1000), UTM)
    write_roads(ours := tmp_path / f"a{suffix}", [drawn_on(tmp_path, TEE)])
    alone = score(truth, ours)
    place = Affine(1, 0, CORNER[0], 0, -1, CORNER[1])
    picture = Image.new("RGB", (1200, 1200), "green")
    write_picture(tmp_path / "a.overlay.png", picture, place, CRS.from_string(UTM))
    assert score(truth, ours) == alone and alone["recall"] == pytest.approx(1)


def test_only_the_proposals_of_our_own_osm_count(tmp_path, score):
    truth = geojson(tmp_path / "missing.geojson", on_earth(TEE[1:], "EPSG:4326"))
    for name in ("new.geojson", "new.osm"):
        write_roads(tmp_path / name, [drawn_on(tmp_path, TEE[1:], known=TEE[:1])])
        assert score(truth, tmp_path / name)["precision"] == pytest.approx(1), name
    assert (tmp_path / "new.osm").read_text().count("<way") == 2


@pytest.mark.parametrize("lonlat", [True, False])
def test_graphml_scores_as_the_same_roads_in_geojson(tmp_path, score, lonlat):
    lines = [TEE[0][:2], TEE[0][1:], TEE[1]]
    lines = on_earth(lines, "EPSG:4326") if lonlat else lines
    save_roads(tmp_path / "a.graphml", map(Road, lines), lonlat)
    assert min(score(geojson(tmp_path / "a.json", lines), tmp_path / "a.graphml").values()) > 0.999


def test_parts_of_one_map_in_a_folder_are_scored_together(tmp_path, score):
    lines = on_earth(TEE, "EPSG:4326")
    geojson(tmp_path / "parts/major.geojson", lines[:1])
    geojson(tmp_path / "parts/minor.geojson", lines[1:])
    assert score(geojson(tmp_path / "a.json", lines), tmp_path / "parts")["apls"] == pytest.approx(
        1
    )


def test_unnoded_roads_score_as_noded_ones(tmp_path, score):
    loose = vector(tmp_path / "a.gpkg", on_earth([TEE[0][::2], TEE[1]], UTM), UTM)
    assert score(loose, geojson(tmp_path / "b.json", on_earth(TEE, "EPSG:4326")))["apls"] > 0.999


@pytest.mark.parametrize("seed", range(60))
def test_degenerate_geometry_scores_1_against_itself_and_never_crashes(tmp_path, score, seed):
    rng = np.random.default_rng(seed)
    scale, origin = [(60, 0), (1, 0), (3e-4, (15, 47)), (3e-4, (179.9997, -16))][seed % 4]
    paths = []
    for name in ("a.json", "b.json"):
        lines = [rng.integers(4, size=(rng.integers(2, 5), 2)) for _ in range(rng.integers(7))]
        lines = [line * (1, seed % 3 > 0) * scale + origin for line in lines + lines[:2]]
        paths.append(geojson(tmp_path / name, lines))
    assert all(0 <= value <= 1 for value in score(*paths).values())
    same, real = score(paths[1], paths[1]), any(np.ptp(line, axis=0).any() for line in lines)
    assert same["f1"] == pytest.approx(int(real))


def test_spacenet_tables_are_paired_by_image(tmp_path, score):
    header, road = "ImageId,WKT_Pix\r\n", '"LINESTRING (0 9, 200 9)"'
    truth, proposal = tmp_path / "truth.csv", tmp_path / "proposal.csv"
    truth.write_text(f"{header}v1.a,{road}\r\nv1.b,{road}\r\n")
    proposal.write_text(f"{header}v1.b,LINESTRING EMPTY\r\nv1.a,{road}\r\n")
    scores = score(truth, proposal)
    assert (scores["precision"], scores["recall"], scores["apls"]) == (1, 0.5, 0.5)


def test_a_file_with_several_layers_of_lines_needs_one_named(tmp_path, score, refusal):
    truth = vector(tmp_path / "town.gpkg", on_earth(TEE, UTM, 30), UTM, "rivers")
    vector(truth, on_earth(TEE, UTM), UTM, "streets")
    proposal = geojson(tmp_path / "proposal.geojson", on_earth(TEE, "EPSG:4326"))
    assert "--layer" in refusal(truth, proposal)
    assert score(truth, proposal, "--layer", "streets")["f1"] == pytest.approx(1)
    assert score(truth, proposal, "--layer", "streets", "--layer", "rivers")["recall"] < 0.7


def test_files_that_cannot_be_compared_are_refused_with_the_cause(tmp_path, refusal):
    lonlat = on_earth(TEE, "EPSG:4326")
    truth = geojson(tmp_path / "truth.geojson", lonlat)
    pixels = geojson(tmp_path / "pixels.geojson", TEE)
    assert "pixels.geojson is in pixels" in refusal(truth, pixels)
    swapped = geojson(tmp_path / "swapped.geojson", [road[:, ::-1] for road in lonlat])
    assert "longitude first" in refusal(truth, swapped)
    off_earth = geojson(tmp_path / "off.geojson", [np.add(road, (0, 60)) for road in lonlat])
    assert "off.geojson lies nowhere on Earth" in refusal(off_earth, truth)
    bare = vector(tmp_path / "bare.shp", lonlat, "EPSG:4326")
    bare.with_suffix(".prj").unlink()
    assert "look like degrees" in refusal(bare, bare)
    long = geojson(tmp_path / "long.geojson", [np.array([(0, 0), (1e12, 0)])])
    assert "over the 10,000 km" in refusal(long, pixels)
    assert "no file or folder" in refusal(truth, tmp_path / "absent.geojson")
    assert "--resolution is metres" in refusal(pixels, pixels, "--resolution", 0)


def test_an_empty_map_of_a_place_is_not_compared_with_pixels(tmp_path, refusal):
    write_roads(tmp_path / "a.geojson", [drawn_on(tmp_path, [])])
    assert "is in pixels" in refusal(geojson(tmp_path / "b.geojson", TEE), tmp_path / "a.geojson")


def test_an_option_that_fits_no_file_is_not_passed_over(tmp_path, score, refusal, caplog):
    roads = vector(tmp_path / "town.gpkg", on_earth(TEE, UTM), UTM, "streets")
    assert "no layer 'strets'" in refusal(roads, roads, "--layer", "strets")
    score(roads, roads, "--road-values", "100")
    assert "--road-values has no effect" in caplog.text
    Image.fromarray(tee_mask()).save(mask := tmp_path / "mask.png")
    score(mask, mask, "--layer", "streets")
    assert "--layer has no effect" in caplog.text


def test_files_of_one_stem_in_a_folder_all_count(tmp_path, score):
    truth = vector(tmp_path / "all.gpkg", on_earth(TEE, UTM) + on_earth(TEE, UTM, 1000), UTM)
    write_roads(tmp_path / "maps/a.geojson", [drawn_on(tmp_path, [])])
    write_roads(tmp_path / "maps/a.gpkg", [drawn_on(tmp_path, TEE, shift_m=1000)])
    scores = score(truth, tmp_path / "maps")
    assert scores["recall"] == pytest.approx(0.5) and len(scores["images"]) == 2


def test_a_table_without_rows_is_not_blamed_on_the_truth(tmp_path, refusal):
    (table := tmp_path / "none.csv").write_text("ImageId,WKT_Pix\n")
    truth = geojson(tmp_path / "truth.geojson", on_earth(TEE, "EPSG:4326"))
    assert "nothing in" in refusal(truth, table) and "nothing in" in refusal(table, truth)
