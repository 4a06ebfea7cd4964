import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import shapely
from painted import Diarist, paint, score_roads, street_grid
from PIL import Image
from predicting import ground_lines_in, in_lonlat, predictor, write_features, write_geotiff

from navgpt_lite.cli import main
from navgpt_lite.imagery.scene import Scene
from navgpt_lite.roads.geometry import degrees, split_at_junctions
from navgpt_lite.roads.types import WindowGrid
from navgpt_lite.vectors.tables import read_pixel_csv

SIDE = 500
TOWN = split_at_junctions([road + road[:, ::-1] * (0.05, -0.05) for road in street_grid(SIDE, 110)])
PIXELS = paint(TOWN, SIDE, SIDE)
IN_SMALL_CHUNKS = """
import sys, painted, navgpt_lite.cli, navgpt_lite.mapping.workers, navgpt_lite.roads.types
navgpt_lite.roads.types.BATCH_TILES = 4
navgpt_lite.mapping.workers.load_in_worker = painted.Diarist
navgpt_lite.cli.main(sys.argv[1:])
"""


@pytest.fixture
def predict(monkeypatch, tmp_path, capsys):
    """Map in small chunks, in a folder that holds town.tif and its map as one process draws it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("navgpt_lite.roads.types.BATCH_TILES", 4)
    Path("model").mkdir()
    Path("model/weights").write_text("first")
    write_geotiff("town.tif", PIXELS)
    run = predictor(monkeypatch, capsys, Diarist)
    run("town.tif", "--out", "whole.geojson")
    run.chunks = len(noted("draws"))
    assert run.chunks >= 9
    for diary in ("draws", "loads"):
        Path("model", diary).write_text("")
    return run


def noted(diary):
    return Path("model", diary).read_text().split()


def is_the_same_map(path):
    return Path(path).read_bytes() == Path("whole.geojson").read_bytes()


def has_kept_chunks():
    return any(path.name.startswith(".") for path in Path().iterdir())


def kill_midway():
    Path("model/kill").write_text("4")
    command = [
        sys.executable,
        "-c",
        IN_SMALL_CHUNKS,
        "predict",
        "model",
        "town.tif",
        "--out",
        "roads.geojson",
    ]
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    assert subprocess.run(command, env=os.environ | paths).returncode < 0
    assert has_kept_chunks() and not Path("roads.geojson").exists()


def write_quarters():
    Path("parts").mkdir()
    for left, right in (0, 230), (230, SIDE):
        for top, bottom in (0, 270), (270, SIDE):
            write_geotiff(f"parts/{left}_{top}.tif", PIXELS[top:bottom, left:right], left, top)


def test_small_chunks_give_the_network_of_one_window(predict, monkeypatch):
    monkeypatch.setattr("painted.WindowGrid", lambda *grid: WindowGrid(*grid[:2], 9))
    predict("town.tif", "--out", "one.geojson")
    one, chunked = ground_lines_in("one.geojson"), ground_lines_in("whole.geojson")
    scores = score_roads(one, chunked)
    assert len(noted("draws")) == 1 and scores.f1 >= 0.98 and scores.apls >= 0.95
    inland = [[n for (x, _), n in degrees(own).items() if x < SIDE - 10] for own in (one, chunked)]
    assert sorted(inland[0]) == sorted(inland[1])


def test_four_files_are_the_scene_that_they_were_cut_from(predict):
    write_quarters()
    assert predict("parts", "--out", "roads.geojson")[0] == 0
    assert is_the_same_map("roads.geojson") and not has_kept_chunks()


def test_images_far_apart_share_a_file_and_the_space_between_costs_nothing(predict):
    write_geotiff("far.tif", PIXELS, left=96 * 2000)
    assert predict("town.tif", "far.tif", "--out", "roads.geojson")[0] == 0
    assert len(noted("draws")) <= 2 * predict.chunks + 8
    assert {int(line[0, 0] > 10**5) for line in ground_lines_in("roads.geojson")} == {0, 1}
    assert len(list(Path().glob("roads.?.overlay.png"))) == 2


def test_an_area_gets_the_whole_maps_roads_within_it(predict):
    (west, north), (east, south) = in_lonlat(np.array([(100.0, 120), (260, 300)]))
    predict("town.tif", f"--aoi={west},{south},{east},{north}", "--out", "roads.geojson")
    whole = shapely.MultiLineString(ground_lines_in("whole.geojson"))
    found = shapely.MultiLineString(ground_lines_in("roads.geojson"))
    assert shapely.hausdorff_distance(found, whole & shapely.box(100, 120, 260, 300)) < 2
    assert len(noted("draws")) < predict.chunks


def test_two_workers_load_the_model_once_each_and_draw_the_same_map(predict):
    assert predict("town.tif", "--out", "roads.geojson", "--workers", "2")[0] == 0
    assert is_the_same_map("roads.geojson")
    assert len(noted("loads")) == len(set(noted("loads"))) and str(os.getpid()) not in noted(
        "loads"
    )


def test_workers_are_drawing_before_the_overlays_imagery_is_read(predict, monkeypatch):
    def read_reduced(scene, *args, read=Scene.read_reduced):
        deadline = time.monotonic() + 60
        while len(noted("draws")) < predict.chunks:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return read(scene, *args)

    monkeypatch.setattr(Scene, "read_reduced", read_reduced)
    assert predict("town.tif", "--out", "roads.geojson", "--workers", "2")[0] == 0


class Partner(Diarist):
    """It finishes no drawing until another process has begun one."""

    def draw(self, images, prompts=None):
        answers, deadline = super().draw(images, prompts), time.monotonic() + 60
        while len(set(noted("draws"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return answers


def test_two_workers_share_the_check_and_give_the_same_figures(predict, monkeypatch, capsys):
    write_features("map.geojson", [in_lonlat(line) for line in TOWN[2:]])
    argv = "town.tif", "--known", "map.geojson", "--out", "new.geojson", "--json"
    shared = predictor(monkeypatch, capsys, Partner)(*argv, "--workers", "2")[1]
    assert shared == predict(*argv)[1] and json.loads(shared)["recall"] > 0.8


def test_a_killed_worker_is_explained_and_the_same_command_resumes(predict):
    Path("model/kill").write_text("5")
    status, _, err = predict("town.tif", "--out", "roads.geojson", "--workers", "2")
    assert status == 1 and "same command again" in err
    assert predict("town.tif", "--out", "roads.geojson")[0] == 0
    assert is_the_same_map("roads.geojson") and len(noted("draws")) <= predict.chunks + 2


def test_a_dask_cluster_draws_the_same_map_although_a_worker_is_killed(predict):
    distributed = pytest.importorskip("distributed")
    Path("model/kill").write_text("4")
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        argv = "town.tif", "--out", "roads.geojson", "--scheduler", cluster.scheduler_address
        assert predict(*argv)[0] == 0
    assert is_the_same_map("roads.geojson") and not Path("model/kill").exists()
    assert len(noted("loads")) == len(set(noted("loads"))) <= 3


def test_a_killed_command_resumes_and_draws_no_finished_chunk_again(predict):
    kill_midway()
    assert predict("town.tif", "--out", "roads.geojson")[0] == 0
    assert len(noted("draws")) == predict.chunks
    assert is_the_same_map("roads.geojson") and not has_kept_chunks()


@pytest.mark.parametrize("changed", ["model", "image", "kept files"])
def test_kept_chunks_are_not_used_once_something_has_changed(predict, changed):
    Path("cut.png").write_bytes(b"")
    argv = "town.tif", "cut.png", "--out", "maps"
    assert predict(*argv)[0] == predict(*argv)[0] == 1 and len(noted("draws")) == predict.chunks
    if changed == "model":
        Path("model/weights").write_text("second")
    elif changed == "image":
        write_geotiff("town.tif", PIXELS[::-1])
    else:
        for path in Path("maps").glob(".*/*/*"):
            path.write_text('{"roads": [')
    predict(*argv)
    assert len(noted("draws")) == 2 * predict.chunks


def test_a_cut_image_is_named_and_the_table_holds_the_others(predict):
    for name in "abc":
        Image.fromarray(PIXELS[:200, :200]).save(f"{name}.jpg")
    Path("b.jpg").write_bytes(Path("a.jpg").read_bytes()[:1500])
    status, _, err = predict("a.jpg", "b.jpg", "c.jpg", "--out", "roads.csv")
    assert status == 1 and "b.jpg is truncated" in err
    assert list(read_pixel_csv(Path("roads.csv"))) == ["a", "c"]


def test_a_cut_file_of_a_mosaic_is_named_and_its_repair_redraws_only_its_ground(predict):
    write_quarters()
    os.truncate("parts/230_270.tif", 5000)
    status, _, err = predict("parts", "--out", "roads.geojson")
    assert status == 1 and "230_270.tif" in err
    assert 0.6 < score_roads(TOWN, ground_lines_in("roads.geojson")).recall < 0.9
    write_geotiff("parts/230_270.tif", PIXELS[270:, 230:], 230, 270)
    Path("model/draws").write_text("")
    assert predict("parts", "--out", "roads.geojson")[0] == 0
    assert is_the_same_map("roads.geojson") and len(noted("draws")) < predict.chunks


def test_progress_gives_square_kilometres_and_the_time_left(predict, monkeypatch):
    monkeypatch.setattr("navgpt_lite.mapping.batch.MIN_PAUSE_S", 0)
    assert "Mapped 0.25 of 0.25 km², 0:00:00 left" in predict("town.tif", "--out", "roads.gpkg")[2]


def test_score_leaves_out_the_ground_between_a_mosaics_files(predict, capsys):
    half = SIDE // 2
    write_geotiff("a.tif", PIXELS[:half, :half])
    write_geotiff("b.tif", PIXELS[half:, half:], half, half)
    predict("a.tif", "b.tif", "--out", "diagonal.geojson")
    assert main(["score", "whole.geojson", "diagonal.geojson", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["recall"] > 0.97
