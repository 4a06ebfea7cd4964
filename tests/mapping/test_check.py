"""Checking a model on the user's map, allowing for its offset, and adapting to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from painted import Tracer, lines, paint, score_roads, street_grid
from PIL import Image
from predicting import (
    features,
    ground_lines_in,
    in_lonlat,
    predictor,
    write_features,
    write_geotiff,
)
from training_runs import command, saved_weights, write_tiles

from navgpt_lite import load_model, map_roads
from navgpt_lite.cli import main
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.mapping import adaptation
from navgpt_lite.mapping.check import SceneLabels, sample_plots
from navgpt_lite.roads.geometry import split_at_junctions
from navgpt_lite.roads.types import Prediction, Road

SIDE = 600
TOWN = split_at_junctions(street_grid(SIDE, 100))
MISSING = [line for line in TOWN[::7] if line.min() > 0 and line.max() < SIDE]
KNOWN = [line for line in TOWN if not any(line is one for one in MISSING)]
PIXELS = paint(TOWN, SIDE, SIDE)
ARGV = "town.tif", "--known", "map.geojson", "--out", "new.geojson", "--json"


@pytest.fixture
def predict(monkeypatch, tmp_path, capsys):
    """Return the JSON of a run on town.tif, whose map is `known`."""
    monkeypatch.chdir(tmp_path)
    write_geotiff("town.tif", PIXELS)

    def run(model, known=KNOWN, *argv):
        write_features("map.geojson", [in_lonlat(line) for line in known])
        status, out, run.errors = predictor(monkeypatch, capsys, lambda _: model)(*ARGV, *argv)
        assert status == 0
        return json.loads(out)

    return run


def tracer():
    return Tracer(max_strides=9)


def test_a_model_that_sees_the_map_is_left_as_it_is(predict):
    result = predict(tracer())
    assert result["seen"] > 0.95 and result["recall"] > 0.9 and result["offset_m"] < 2
    assert result["adapted"] is None and result["images"][0]["roads"] == len(MISSING)
    assert result["verdict"].startswith("On this imagery it found 10 in 10 of the known roads")


def test_a_model_that_misses_half_says_so_and_the_overlay_shows_which(predict):
    across = [line for line in TOWN if line[0, 1] == line[-1, 1]]
    write_geotiff("town.tif", paint(across, SIDE, SIDE))
    result = predict(tracer(), KNOWN, "--no-adapt")
    assert result["seen"] == pytest.approx(0.5, abs=0.1)
    assert result["recall"] == pytest.approx(0.5, abs=0.15)
    assert "Leave out --no-adapt" in result["verdict"]
    with Image.open("new.overlay.png") as picture:
        assert picture.getpixel((550, 20)) == (255, 45, 85)


@pytest.mark.parametrize("shift", [(12, 0), (-14, 14), (0, -28)])
def test_an_offset_is_reported_and_new_roads_join_the_map_where_it_lies(predict, shift):
    known = [line + shift for line in KNOWN]
    result = predict(tracer(), known, "--merged", "all.geojson")
    assert result["offset_m"] == pytest.approx(np.hypot(*shift), abs=2)
    assert "m off the imagery" in result["verdict"] and result["seen"] > 0.9
    new = ground_lines_in("new.geojson")
    assert score_roads([line + shift for line in MISSING], new).f1 > 0.97
    tips = shapely.points([line[end] for line in new for end in (0, -1)])
    assert shapely.dwithin(tips, shapely.MultiLineString(known), 0.01).all()
    rows = zip(features("all.geojson"), ground_lines_in("all.geojson"), strict=True)
    kept = [line for row, line in rows if row["properties"]["status"] != "new"]
    assert shapely.hausdorff_distance(*map(shapely.MultiLineString, (kept, known))) < 0.01


def test_a_second_carriageway_is_no_offset(predict):
    first, second = lines([(0, 100), (SIDE, 100)], [(0, 120), (SIDE, 120)])
    write_geotiff("town.tif", paint([first, second], SIDE, SIDE))
    result = predict(tracer(), [first])
    assert "off the imagery" not in result["verdict"] and result["images"][0]["roads"] == 1


@pytest.mark.parametrize("south", [0, 20])
def test_roads_that_all_run_one_way_tell_the_offset_across_them(predict, south):
    valley = lines(*[[(0, y), (SIDE, y)] for y in range(70, SIDE, 110)])
    write_geotiff("town.tif", paint(valley, SIDE, SIDE))
    result = predict(tracer(), [np.add(line, (0, south)) for line in valley])
    assert result["offset_m"] == pytest.approx(south, abs=4.9)
    assert result["images"][0]["roads"] == 0


def test_plots_show_no_imagery_beyond_the_area_whose_roads_were_read(tmp_path):
    write_geotiff(tmp_path / "town.tif", PIXELS)
    corridor = shapely.LineString([(0, 0), (SIDE, SIDE)]).buffer(60)
    scene = open_scene(
        tmp_path / "town.tif", tracer().tile, aoi=shapely.transform(corridor, in_lonlat)
    )
    shares = [
        np.mean(plot.image.getchannel("A")) / 255
        for plot in sample_plots([SceneLabels(scene, TOWN, [], scene.footprint)])
    ]
    assert shares and max(shares) < 0.6


def test_a_line_that_doubles_a_shown_one_is_not_counted_as_missed(predict):
    assert predict(tracer(), [*KNOWN, *(line + 3 for line in KNOWN)])["recall"] > 0.9


def test_an_offset_beyond_the_limit_gives_no_false_figure(predict):
    result = predict(tracer(), [line + 46 for line in KNOWN], "--no-adapt")
    assert result["offset_m"] is None and "within 30 m" in result["verdict"]


def test_a_map_that_fits_nowhere_has_no_offset(predict):
    noise = np.random.default_rng(0).integers(20, 120, (SIDE // 4, SIDE // 4, 3), np.uint8)
    write_geotiff("town.tif", noise.repeat(4, axis=0).repeat(4, axis=1))
    result = predict(tracer(), KNOWN, "--no-adapt")
    assert result["offset_m"] is None and result["seen"] < 0.05
    assert "found almost none" in result["verdict"]


def test_a_map_that_is_too_small_gives_no_figure(predict):
    result = predict(tracer(), KNOWN[:1])
    assert result["seen"] is result["recall"] is None and "too few roads" in result["verdict"]


def test_the_check_draws_no_more_in_a_larger_region():
    scene = open_scene(PIXELS, tracer().tile)
    plots = sample_plots([SceneLabels(scene, KNOWN, [], scene.footprint)] * 500)
    hidden, shown = (sum(len(getattr(p, side)) for p in plots) for side in ("hidden", "shown"))
    assert len(plots) == 12 and hidden / (hidden + shown) == pytest.approx(1 / 3, abs=0.02)


def test_confidence_is_calibrated_unless_the_model_has_its_own_calibration(predict):
    model, found = tracer(), []
    for manifest in model.manifest, {}:
        model.manifest = manifest
        predict(model)
        found.append({row["properties"]["confidence"] for row in features("new.geojson")})
    assert found == [{0.8}, {0.971}]


def test_min_confidence_says_what_it_cuts_off(predict):
    main_road, link, beyond = lines(
        [(0, 50), (SIDE, 50)], [(100, 50), (100, 150)], [(100, 150), (200, 150)]
    )
    write_geotiff("town.tif", PIXELS[:200, :250])
    model, other = tracer(), np.array([(100.0, 150), (20, 150)])
    drawn = [Road(link, 0.4), Road(beyond, 0.9), Road(other, 0.9)]
    model.draw = lambda images, prompts: [Prediction(drawn)]
    model.windows = type(model.windows)(1, 1, 999)
    assert predict(model, [main_road], "--min-confidence", "0.5")["images"][0]["roads"] == 2
    assert "Left out 1 road" in predict.errors and "cuts 2 of the others off" in predict.errors


@pytest.fixture(scope="module")
def blind(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blind")
    data, keys = write_tiles(folder / "tiles"), ["train.max_steps=1", "model.max_tokens=128"]
    assert main(command(tiny, data, folder / "model", *keys)) == 0
    return str(folder / "model")


class TestAdapting:
    """With a tiny untrained model, which sees nothing, and a few steps."""

    @pytest.fixture(autouse=True)
    def small(self, monkeypatch, tmp_path):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("NAVGPT_LITE_CACHE", str(tmp_path / "cache"))
        short = adaptation.TRAINING.model_copy(update={"max_steps": 4, "save_every": 2})
        settings = {"TRAINING": short, "MIN_LEARNED_M": 1000, "MIN_GAIN": -1}
        for name, value in settings.items():
            monkeypatch.setattr(adaptation, name, value)
        monkeypatch.setattr("navgpt_lite.mapping.check.MIN_SEEN", 2)
        streets = split_at_junctions(street_grid(140, 20))
        for name in "ab":
            Image.fromarray(paint(streets, 140, 140)).save(f"{name}.png")
            write_features(f"known/{name}.geojson", streets)

    def run(self, capsys, model, *argv):
        common = "a.png", "b.png", "--known", "known", "--out", "maps", "--json"
        status = main(["predict", model, *common, *argv])
        out, self.errors = capsys.readouterr()
        return json.loads(out) if status == 0 else status

    def test_one_adapter_is_saved_beside_the_output_and_used_again(self, blind, capsys):
        before = {path: path.read_bytes() for path in Path(blind).glob("*.*")}
        first = self.run(capsys, blind)
        assert self.errors.count("Adapting") == 1 and Path(first["adapted"]).parent.name == "maps"
        assert load_model(first["adapted"]).fingerprint != load_model(blind).fingerprint
        assert before == {path: path.read_bytes() for path in Path(blind).glob("*.*")}
        shutil.rmtree("cache")
        assert self.run(capsys, blind) == first and "Adapting" not in self.errors
        assert "flatters" not in first["verdict"]
        assert "flatters" in self.run(capsys, first["adapted"], "--no-adapt")["verdict"]

    def test_a_killed_adaptation_resumes_to_the_same_weights(self, blind, capsys, monkeypatch):
        folder = Path(self.run(capsys, blind)["adapted"])
        whole = {name: weight.clone() for name, weight in saved_weights(folder).items()}
        shutil.rmtree("maps")

        def die(monitor, *_):
            if monitor.progress.step == 3:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr("navgpt_lite.training.loop.Monitor.trained", die)
            assert self.run(capsys, blind) == 130
        assert self.run(capsys, blind)["adapted"] and "Resuming from step 2" in self.errors
        assert all(weight.equal(whole[name]) for name, weight in saved_weights(folder).items())

    def test_a_finished_round_is_not_trained_again_and_the_adapter_names_its_parent(
        self, blind, capsys, monkeypatch
    ):
        def die(given, plots, work, number, on_step, train=adaptation._train):
            if number:
                raise KeyboardInterrupt
            return train(given, plots, work, number, on_step)

        with monkeypatch.context() as patch:
            patch.setattr(adaptation, "_train", die)
            assert self.run(capsys, blind) == 130
        first_round = next(Path("cache").rglob("adapter-0/head.safetensors")).read_bytes()
        monkeypatch.setattr(adaptation, "ROUNDS", adaptation.ROUNDS[:1])
        monkeypatch.setattr(adaptation, "_train", None)
        folder = Path(self.run(capsys, blind)["adapted"])
        assert (folder / "head.safetensors").read_bytes() == first_round
        assert load_model(folder).recipe.start_from == Path(blind).name

    def test_the_given_model_draws_if_the_adapted_one_is_no_better(
        self, blind, capsys, monkeypatch
    ):
        monkeypatch.setattr(adaptation, "MIN_GAIN", 10**9)
        for trains in True, False:
            result = self.run(capsys, blind)
            assert (
                result["adapted"] is None and "did not make the model better" in result["verdict"]
            )
            assert ("Adapting" in self.errors) == trains and not list(Path("maps").glob("adapter*"))

    def test_a_small_map_is_said_to_be_so(self, blind, monkeypatch):
        monkeypatch.setattr(adaptation, "MIN_LEARNED_M", 10**6)
        check = map_roads(blind, "a.png", known="known/a.geojson").check
        assert check.adapted is None and "too small or too sparse" in str(check)


def test_a_cluster_is_sent_the_files_of_a_new_model(tmp_path, monkeypatch):
    from painted import Diarist

    from navgpt_lite.mapping.workers import open_workers

    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("navgpt_lite.mapping.workers.load_in_worker", Diarist)
    for name in "given", "adapted":
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_text(name)
    with (
        distributed.LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster,
        open_workers(str(tmp_path / "given"), 1, cluster.scheduler_address) as workers,
    ):
        assert workers.load(tmp_path / "adapted").fingerprint == "adapted"
    assert not (tmp_path / "adapted" / "loads").exists()
