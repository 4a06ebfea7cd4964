"""A review without its page."""

import asyncio
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pyogrio
import pytest
import shapely
from painted import Tracer, lines, paint, score_roads, street_grid
from PIL import Image
from predicting import features, ground_lines_in, in_lonlat, lines_in, write_features, write_geotiff
from reviewing import LANE, MAIN, NORTH, PIXELS, SOUTH, Forgetful, reviewing
from training_runs import command, write_tiles

from navgpt_lite import load_model
from navgpt_lite.cli import main
from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.mapping.batch import plan
from navgpt_lite.roads.geometry import crossings, degrees, length, split_at_junctions, to_segments
from navgpt_lite.roads.types import Road, lines_of

ON_NORTH, ON_LANE = (100, 90), (80, 280)


@pytest.fixture(autouse=True)
def _town(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("town.png")
    write_geotiff("town.tif", PIXELS)
    write_features("png/known.geojson", [MAIN])
    write_features("tif/known.geojson", [in_lonlat(MAIN)])


def at(district, *place):
    return district.within(shapely.Point(place), 5)[0]


def decide(review, verdict, *places):
    district = review.districts[0]
    review.store.apply(district.decide([at(district, *one) for one in places], verdict))


def draw(review, *points):
    review.store.apply(change := review.districts[0].draw(*lines(points)))
    return change.subject


def drag(review, road, end, place):
    vertex = int(np.hypot(*(road.line - end).T).argmin())
    review.store.apply(change := review.districts[0].move_vertex(road, vertex, place))
    return change.subject[0]


def flagged(district):
    return sorted(flag.kind for flag in district.flags())


def test_an_island_and_a_gap_are_flagged_until_they_are_joined():
    with reviewing(known="png") as (review, district):
        lane = at(district, *ON_LANE)
        assert [flag.roads for flag in district.flags()] == [[lane]]
        lane = drag(review, lane, (120, 280), (185, 280))
        assert flagged(district) == ["gap", "island"]
        drag(review, lane, (185, 280), (198, 280))
        assert not district.flags() and max(degrees(lines_of(district.row_ids)).values()) == 3
        review.store.undo()
        assert flagged(district) == ["gap", "island"] and len(district.row_ids) == 3


def test_an_accepted_road_is_an_island_without_its_feeder():
    with reviewing(known="png") as (review, district):
        draw(review, (42, 280), (42, 190))
        decide(review, "accepted", ON_LANE)
        decide(review, "open", (42, 230))
        assert not district.flags() and "1 island" in review.summary("model")  # of the file
        decide(review, "rejected", (42, 230))
        assert flagged(district) == ["island"] and "1 island and 0 gaps" in review.summary("model")
        review.store.apply(district.dismiss(*district.flags()))
    with reviewing(known="png") as (review, district):
        assert not district.flags()


def test_a_gap_is_flagged_to_a_road_that_is_met_elsewhere_but_a_short_spur_has_none():
    with reviewing(known="png") as (review, district):
        draw(review, (20, 190), (22, 175))
        assert flagged(district) == ["island"]
        draw(review, (250, 190), (250, 140), (280, 140), (280, 185))
        (gap,) = (flag for flag in district.flags() if flag.kind == "gap")
        assert gap.lines[0].tolist() == [[280, 185], [280, 190]]


@pytest.mark.parametrize("off", [6, 40])
def test_a_junction_that_is_dragged_off_a_known_road_is_a_gap(off):
    with reviewing(known="png") as (review, district):
        road = drag(review, draw(review, (300, 100), (300, 280))[0], (300, 190), (300, 190 - off))
        assert "gap" in flagged(district)
        drag(review, road, (300, 190 - off), (305, 188))
        assert flagged(district) == ["island"]


def test_a_line_drawn_across_a_proposal_makes_a_junction_and_leaves_its_verdict():
    with reviewing(known="png") as (review, district):
        assert draw(review, (50, 100), (150, 100)) == district.having("accepted")
        assert len(district.having("accepted")) == 2 and len(district.having("open")) == 4
        assert max(degrees(lines_of(district.row_ids)).values()) == 4


@pytest.mark.parametrize(
    ("drawn", "kept"),
    [
        ([(300, 100), (300, 176)], None),
        ([(230, 175), (290, 182)], None),  # it aims at the known road, far ahead
        ([(300, 100), (300, 187)], [(300, 100), (300, 190)]),
        ([(300, 100), (300, 193)], [(300, 100), (300, 190)]),
        ([(300, 189), (300, 184)], [(300, 190), (300, 184)]),
        ([(300, 187), (306, 187)], None),
        (
            [(250, 50), (300, 50), (300, 90), (251, 52)],
            [(250, 50), (300, 50), (300, 90), (250, 50)],
        ),
    ],
)
def test_a_drawn_line_is_kept_but_for_a_small_snap(drawn, kept):
    with reviewing(known="png") as (review, _):
        (road,) = draw(review, *drawn)
    assert road.line == pytest.approx(np.array(kept or drawn))


def test_a_drawn_line_does_not_join_a_bridge_and_is_flagged():
    write_features("png/known.geojson", [MAIN], [{"bridge": "yes"}])
    with reviewing(known="png") as (review, district):
        (road,) = draw(review, (300, 100), (300, 187))
        assert road.line[-1].tolist() == [300, 187]
        assert {flag.kind for flag in district.flags() if road in flag.roads} == {"gap", "island"}


def test_no_drawn_line_moves_far_or_changes_its_shape():
    rng = np.random.default_rng(0)
    with reviewing(known="png") as (review, district):
        for _ in range(60):
            steps = rng.normal(0, rng.choice([4, 30]), (rng.integers(2, 6), 2))
            drawn = shapely.LineString(points := steps.cumsum(axis=0) + NORTH[1])
            kept = shapely.MultiLineString(lines_of(draw(review, *points)))
            assert shapely.hausdorff_distance(drawn, kept) < 6 and kept.length > drawn.length / 5
            assert not len(crossings(to_segments(lines_of(district.row_ids))[0])[1])
            review.store.undo()
        assert len(district.row_ids) == 3


@pytest.mark.parametrize("kind", ["png", "tif"])
def test_finished_ground_goes_back_into_build_without_rejections_or_a_lone_class(kind, capsys):
    with reviewing(f"town.{kind}", known=kind) as (review, district):
        decide(review, "accepted", ON_NORTH)
        decide(review, "rejected", ON_LANE)
        review.store.apply(district.label([at(district, *ON_NORTH)], "highway", "track"))
        assert district.finished_area().area == pytest.approx(128 * 380, rel=0.01)
    build = shlex.split(review.summary("model").splitlines()[-2])
    assert main([*build[1:], "--crops", "0"]) == 0
    dataset = open_dataset(build[build.index("--out") + 1])
    taught = sum(length(road.line) for one in dataset.split("train").samples for road in one.roads)
    assert dataset.labels.complete and taught == pytest.approx(190 + 128, abs=10)
    assert not dataset.labels.attributes and "only 1 road" in capsys.readouterr().err


@pytest.mark.parametrize("out", ["new.csv", "new.gpkg", "new.osm", "new.png"])
def test_any_format_is_written_again_until_someone_edits_it(out):
    written = set()
    for place in ON_NORTH, ON_LANE:
        with reviewing("town.tif", out=out, known="tif") as (review, _):
            decide(review, "accepted", place)
        written.add(Path(out).read_bytes())
    assert len(written) == 2
    Path(out).write_bytes(Path(out).read_bytes() + b"\n")
    with pytest.raises(UserError, match="has been edited"), reviewing("town.tif", out=out):
        pass
    with pytest.raises(UserError, match="review"):
        plan(["town.tif"], out, None, [])


def test_a_file_that_another_review_wrote_is_never_replaced():
    with reviewing(out="done.geojson") as (review, _):
        decide(review, "accepted", ON_NORTH, ON_LANE)
    with reviewing():
        pass
    shutil.rmtree("done.geojson.review")
    shutil.copy("done.geojson", "new.geojson")
    for out in "done.geojson", "new.geojson":
        with pytest.raises(UserError, match="did not write it"), reviewing(out=out) as (review, _):
            decide(review, "rejected", ON_NORTH)
        assert len(features(out)) == 2
    assert not Path("done.geojson.review").exists()


def test_the_file_agrees_with_the_decisions_after_a_kill_or_a_move():
    with reviewing() as (review, _):
        decide(review, "accepted", ON_NORTH)
        review.write()
        Path("new.geojson").rename("moved.geojson")
    assert len(features("new.geojson")) == 1
    with pytest.raises(KeyError), reviewing() as (review, _):
        review.store.undo()
        review._write_output = lambda *_: {}.popitem()  # as a kill would, before the next write
    with reviewing():
        assert not features("new.geojson")


def test_a_finished_review_is_written_merged_and_in_another_format():
    with reviewing("town.tif", known="tif") as (review, _):
        decide(review, "accepted", ON_NORTH)
        decide(review, "rejected", ON_LANE)
    with reviewing("town.tif", known="tif", out="new.gpkg", merged="all.graphml") as (review, _):
        assert "new.gpkg has the 1 accepted road" in review.summary("model")
    with pytest.raises(UserError, match="review"):
        plan(["town.tif"], "new.gpkg", None, [])
    assert pyogrio.read_info("new.gpkg")["features"] == 1
    graph = nx.read_graphml("all.graphml").to_undirected()
    assert nx.is_connected(graph) and len(graph) == 4


def test_a_known_road_that_the_model_does_not_see_is_merged_as_unseen_after_a_restart_too():
    class Checking(Forgetful):
        def _draw(self, image, prompt):
            seen = [Road(line, float(line[:, 1].min() > 100)) for line in prompt.known]
            return replace(super()._draw(image, prompt), seen=seen)

    write_features("png/known.geojson", lines(MAIN, [(200, 30), (350, 30)]))
    for _ in range(2):
        with reviewing(known="png", merged="all.geojson", model=Checking):
            statuses = [one["properties"]["status"] for one in features("all.geojson")]
        assert statuses == ["known", "unseen"]
        Path("all.geojson").unlink()


def test_undoing_a_junction_after_new_proposals_doubles_no_road():
    with reviewing(known="png") as (review, district):
        draw(review, (50, 100), (150, 100))
        district.propose_again(list(map(Road, [NORTH, SOUTH, LANE])))
        review.store.undo()
        assert len(district.row_ids) == 3


def test_new_proposals_leave_what_was_decided_or_edited():
    with reviewing(known="png") as (review, district):
        decide(review, "rejected", ON_LANE)
        decide(review, "accepted", ON_NORTH)
        review.store.apply(district.label([at(district, 200, 300)], "highway", "track"))
        kept, side = list(district.row_ids), np.array([(20, 90), (98, 90.0)])
        district.propose_again(list(map(Road, [NORTH, SOUTH, LANE, side])))
        assert list(district.row_ids)[:-1] == kept and not district.flags()
        decide(review, "accepted", (50, 90))
        assert max(degrees(lines_of(district.having("accepted"))).values()) == 3
        for _ in range(4):
            review.store.undo()
        assert len(district.having("open")) == 4


def test_a_map_that_lies_off_the_imagery_stays_so_after_a_restart():
    streets = split_at_junctions(street_grid(600, 100))
    write_geotiff("town.tif", paint(streets, 600, 600))
    known = [line + np.array([15, 0]) for line in streets[1:]]
    write_features("tif/known.geojson", list(map(in_lonlat, known)))
    for _ in range(2):
        with reviewing("town.tif", known="tif", model=lambda: Tracer(max_strides=9)) as (
            review,
            one,
        ):
            assert "m off the imagery" in review.status
            review.store.apply(one.decide(one.having("open"), "accepted"))
        assert score_roads([streets[0] + (15, 0)], ground_lines_in("new.geojson")).recall > 0.9
        assert score_roads(streets, ground_lines_in("new.geojson.review/labels.geojson")).f1 > 0.95


def test_learn_trains_a_model_with_which_the_review_goes_on(tiny, tmp_path, monkeypatch):
    keys = "train.max_steps=1", "model.max_tokens=128"
    assert main(command(tiny, write_tiles(tmp_path / "tiles"), tmp_path / "model", *keys)) == 0
    from navgpt_lite.mapping import adaptation

    short = adaptation.TRAINING.model_copy(update={"max_steps": 2})
    for name, value in {"TRAINING": short, "MIN_LEARNED_M": 1000, "MIN_GAIN": -1}.items():
        monkeypatch.setattr(adaptation, name, value)
    Image.fromarray(paint(street_grid(200, 20), 200, 200)).save("town.png")
    given = partial(load_model, "model")
    with reviewing(model=given) as (review, district):
        review.store.apply(district.decide(district.having("open"), "rejected"))
        with pytest.raises(UserError, match="too small"):
            asyncio.run(review.learn())
        assert "too small" in review.status
        review.store.apply(district.add(list(map(Road, split_at_junctions(street_grid(200, 20))))))
        accepted = district.having("accepted")
        asyncio.run(review.learn())
        assert district.having("accepted") == accepted
    (adapter,) = Path().glob("adapter-*")
    with reviewing(model=given) as (review, district):
        assert district.mapper.model.fingerprint == load_model(adapter).fingerprint
        assert adapter.name in review.status


def test_images_that_lie_apart_are_districts_of_one_output():
    write_geotiff("far.tif", PIXELS, left=9000)
    with reviewing("town.tif", "far.tif") as (review, _):
        for district in review.districts:
            review.store.apply(district.decide(district.having("open")[:1], "accepted"))
    west, east = lines_in("new.geojson")
    assert np.abs(east - west).max() > 0.1


def test_decisions_outlast_another_model_but_belong_to_their_imagery(caplog):
    with reviewing() as (review, district):
        decide(review, "accepted", ON_NORTH, ON_LANE)
        with pytest.raises(UserError, match="being reviewed already"), reviewing():
            pass
    with reviewing(known="png", model=Tracer) as (_, district):
        assert len(district.having("accepted")) == 2 and "has changed" in caplog.text
    Image.fromarray(PIXELS[::-1]).save("town.png")
    with pytest.raises(UserError, match="other imagery"), reviewing():
        pass
    assert len(features("new.geojson")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "new.osm"}, "georeferenced"),
        ({"out": "png/known.geojson", "known": "png"}, "never changed"),
        ({"merged": "png/known.geojson", "known": "png"}, "never changed"),
        ({"merged": "all.gpkg"}, "--known"),
        ({"merged": "new.geojson", "known": "png"}, "both name"),
        ({"merged": "all.csv", "known": "png"}, "known roads from new"),
    ],
)
def test_an_output_that_cannot_serve_is_refused_before_mapping(options, message):
    model = Forgetful()
    with pytest.raises(UserError, match=message), reviewing(model=lambda: model, **options):
        pass
    assert not model.batches


@pytest.mark.parametrize(
    ("model", "known", "message"),
    [
        (partial(Tracer, task="presence"), None, "no roads to review"),
        (Forgetful, "elsewhere.geojson", "elsewhere.geojson"),
    ],
)
def test_a_start_that_fails_leaves_nothing_in_the_way_of_predict(model, known, message):
    write_features("elsewhere.geojson", [in_lonlat(MAIN + 50_000)])
    before = set(Path().iterdir())
    with pytest.raises(UserError, match=message), reviewing("town.tif", known=known, model=model):
        pass
    assert set(Path().iterdir()) == before and plan(["town.tif"], "new.geojson", None, [])
