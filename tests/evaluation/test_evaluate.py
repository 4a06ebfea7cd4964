import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from painted import caption_of

from navgpt_lite.cli import main
from navgpt_lite.dataset.storage import make_row, write_dataset
from navgpt_lite.errors import UserError
from navgpt_lite.evaluation.evaluation import evaluate_model, write_report
from navgpt_lite.roads.captions import NO_ROADS, ROAD_FOUND, parse_caption
from navgpt_lite.roads.types import LabelSpec, Prediction, Road, Sample, TileSpec

TILE = TileSpec(64, 1.0)
CUT_SHORT = "Found 2 roads. Image coor"


def streets(count, shift_px=0):
    return caption_of([np.array([(0, y), (60, y)]) for y in np.arange(count) * 20 + 5 + shift_px])


def dataset(folder, captions, tile=TILE, name="tile"):
    """Tile number i is grey i, so that a model can tell which one it was given."""
    rows = [
        make_row(
            f"{name}{i}", np.full((tile.size_px,) * 2 + (3,), i, np.uint8), parse_caption(text), ""
        )
        for i, text in enumerate(captions)
    ]
    write_dataset(folder, tile, [("test", row) for row in rows])
    return folder


class Scripted:
    def __init__(self, answers, tile=TILE, cut_short=()):
        self.answers, self.tile, self.cut_short = answers, tile, cut_short

    def draw(self, images):
        return [self.drawing(image[0, 0, 0]) for image in images]

    def drawing(self, i):
        answer = self.answers[i]
        said = parse_caption(ROAD_FOUND if answer == CUT_SHORT else answer)
        complete = answer != CUT_SHORT and i not in self.cut_short
        return Prediction(said.roads, said.unlocated, complete)


def evaluate(folder, pairs, **options):
    truths, answers = zip(*pairs, strict=True)
    return evaluate_model(Scripted(answers, **options), dataset(folder / "data", truths))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `evaluate` on four tiles with a scripted model in the folder `<i>model`."""
    answers = [streets(1), streets(1), NO_ROADS, CUT_SHORT]
    monkeypatch.setattr("navgpt_lite.evaluation.evaluation.load_model", lambda _: Scripted(answers))
    truths = [streets(1), streets(3), NO_ROADS, streets(1)]
    data = dataset(tmp_path / "données", truths, name='"><b onclick=x>')
    (tmp_path / "<i>model").mkdir()
    return lambda *flags: main(
        ["evaluate", str(tmp_path / "<i>model"), "--data", str(data), *map(str, flags)]
    )


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_the_papers_first_table_gives_its_accuracy_and_the_constant_answer_beats_it(tmp_path):
    yes, no = ROAD_FOUND, NO_ROADS
    pairs = [(yes, yes)] * 61 + [(yes, no)] * 13 + [(no, yes)] * 18 + [(no, no)] * 8
    result = evaluate(tmp_path, pairs).as_dict()
    assert result["tables"] == {"presence_accuracy": [[61, 13], [18, 8]]}
    assert (result["presence_accuracy"], result["constant"]["presence_accuracy"]) == (0.69, 0.74)
    margin = 1.96 * np.sqrt(0.69 * 0.31 / 100)
    interval = result["intervals"]["presence_accuracy"]
    assert interval == pytest.approx([0.69 - margin, 0.69 + margin], abs=0.015)


def test_the_papers_second_table_counts_only_tiles_where_both_have_roads(tmp_path):
    counts = [(1, 1)] * 12 + [(1, 2)] * 3 + [(2, 1)] * 19 + [(3, 2), (0, 1), (2, 0), (0, 0)]
    evaluation = evaluate(tmp_path, [(streets(a), streets(b)) for a, b in counts])
    assert evaluation.as_dict()["tables"]["count_class_accuracy"] == [[12, 3], [19, 1]]
    assert evaluation.scores["count_class_accuracy"] == 13 / 35
    assert evaluation.constant["count_class_accuracy"] == 20 / 35
    assert evaluation.scores["count_accuracy"] == 13 / 38
    assert evaluation.constant["count_accuracy"] == 20 / 38


def test_geometry_is_pooled_over_tiles_and_false_roads_cost_precision(tmp_path):
    pairs = [(streets(3), streets(3)), (streets(2), NO_ROADS), (NO_ROADS, streets(1))]
    scores = evaluate(tmp_path, [*pairs, (NO_ROADS, NO_ROADS)]).scores
    assert (scores["precision"], scores["recall"]) == pytest.approx((3 / 4, 3 / 5))
    assert scores["apls"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(("resolution_m", "f1"), [(0.5, 1), (1.0, 0), (None, 0)])
def test_the_tolerance_is_in_ground_metres(tmp_path, resolution_m, f1):
    tile = TileSpec(64, resolution_m)
    data = dataset(tmp_path / "data", [streets(1)], tile)
    evaluation = evaluate_model(Scripted([streets(1, shift_px=8)], tile), data)
    assert evaluation.scores["f1"] == pytest.approx(f1)
    assert evaluation.unit == ("m" if resolution_m else "px")


@pytest.mark.parametrize("pair", [(ROAD_FOUND, streets(2)), (streets(2), ROAD_FOUND)])
def test_a_presence_model_or_dataset_is_scored_on_presence_alone(tmp_path, pair):
    scores = evaluate(tmp_path, [pair, (NO_ROADS, NO_ROADS)]).scores
    measured = {key: score for key, score in scores.items() if score is not None}
    assert measured == {"presence_accuracy": 1, "parse_rate": 1, "truncated_rate": 0}


def test_an_answer_cut_short_before_its_first_road_does_not_hide_the_geometry(tmp_path):
    pairs = [(streets(1), ROAD_FOUND), (streets(1), streets(1))]
    scores = evaluate(tmp_path, pairs, cut_short=[0]).scores
    assert (scores["recall"], scores["count_accuracy"]) == pytest.approx((0.5, 0.5))


def test_a_split_with_no_roads_and_none_drawn_has_no_geometry_score(tmp_path):
    scores = evaluate(tmp_path, [(NO_ROADS, NO_ROADS)]).scores
    assert (scores["count_accuracy"], scores["f1"]) == (1, None)


def test_an_unreadable_answer_is_wrong_even_on_an_empty_tile(tmp_path):
    evaluation = evaluate(tmp_path, [(NO_ROADS, CUT_SHORT), (streets(1),) * 2], cut_short=[1])
    assert evaluation.as_dict()["tables"]["presence_accuracy"] == [[1, 0, 0], [0, 0, 1]]
    keys = "presence_accuracy", "count_accuracy", "parse_rate", "truncated_rate"
    assert [evaluation.scores[key] for key in keys] == [0.5, 0.5, 0.5, 1]


@pytest.mark.parametrize(
    ("tile", "advice"),
    [(TileSpec(224, 1.0), "--tile-size 224"), (TileSpec(64, 0.3), "--resolution 0.3")],
)
def test_tiles_unlike_the_models_own_are_refused(tmp_path, tile, advice):
    with pytest.raises(UserError, match=advice):
        evaluate(tmp_path, [(NO_ROADS, NO_ROADS)], tile=tile)


def test_a_services_nearest_zoom_level_is_scored_with_a_warning(tmp_path, caplog):
    assert evaluate(tmp_path, [(NO_ROADS, NO_ROADS)], tile=TileSpec(64, 0.74)).unit == "m"
    assert "but the model learned 0.74 m" in caplog.text


def street(points, **attributes):
    return Road(np.array(points, float), attributes=attributes)


def evaluate_roads(folder, pairs, labels):
    image = np.zeros((64, 64, 3), np.uint8)
    rows = [make_row(f"{i}", image + i, Sample(truth), "") for i, (truth, _) in enumerate(pairs)]
    write_dataset(folder, TILE, [("test", row) for row in rows], labels)
    model = Scripted([])
    model.drawing = lambda i: Prediction(pairs[i][1])
    return evaluate_model(model, folder)


def test_an_attribute_is_scored_by_length_where_the_road_was_drawn(tmp_path):
    truth = [
        street([(0, 10), (60, 10)], kind="<i>main"),
        street([(30, 10), (30, 30)], kind="lane"),  # drawn as a main road
        street([(0, 50), (20, 50)], kind="lane"),  # not drawn
        street([(40, 50), (60, 50)]),  # of no known kind
    ]
    drawn = [street(truth[n].line + 2 * np.eye(2)[1 - n % 2], kind="<i>main") for n in (0, 1, 3)]
    labels = LabelSpec({"kind": ("<i>main", "lane")})
    evaluation = evaluate_roads(tmp_path / "data", [(truth, drawn), ([], [])], labels)
    result = json.loads(json.dumps(evaluation.as_dict()))
    kind = result["attributes"]["kind"]
    assert [kind[key] for key in ("accuracy", "constant", "drawn", "total")] == pytest.approx(
        [0.75, 0.75, 0.8, 100]
    )
    assert [own["accuracy"] for own in kind["by_value"].values()] == [1, 0]
    assert result["crossings"] is None and "on 80% of 100 m" in str(evaluation)
    write_report(evaluation, tmp_path / "r.html", model="m", data="d", split="test")
    assert "<i>main" in Page(tmp_path / "r.html").text


@pytest.mark.parametrize("overpasses", [True, False])
def test_crossings_are_scored_where_the_labels_tell_overpasses(tmp_path, overpasses):
    bridge = [street([(0, 30), (60, 30)]), street([(30, 0), (30, 60)])]
    junction = [street([end, (30, 30)]) for road in bridge for end in road.line]
    pairs = [(bridge, bridge), (bridge, junction), (bridge, bridge[:1])] + [
        (junction, junction)
    ] * 3
    crossings = evaluate_roads(tmp_path / "data", pairs, LabelSpec({}, overpasses)).crossings
    scores = crossings and (crossings.accuracy, crossings.constant, crossings.drawn)
    assert scores == ((4 / 5, 3 / 5, 5 / 6) if overpasses else None)


def test_the_command_prints_tables_or_only_json(command, capsys):
    assert command() == 0
    words = " ".join(capsys.readouterr().out.split())
    assert "Road No road Unreadable Truth: Road 2 0 1 Truth: No road 0 1 0" in words
    assert "Centerline recall 0.400" in words
    assert command("--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["precision"], result["recall"]) == pytest.approx((1, 0.4))
    assert {"presence_accuracy", "count_class_accuracy", "count_accuracy"} < set(result)
    assert {"f1", "apls", "topo_f1"} < set(result)


def test_the_report_stands_alone_and_keeps_users_text_as_text(command, tmp_path):
    report = tmp_path / "new folder" / "Report.HTML"
    assert command("--report", report) == 0
    page = Page(report)
    assert [image["src"][:16] for image in page.all("img")] == ["data:image/jpeg;"] * 3
    assert not page.all("script") + page.all("link") + page.all("i")
    assert not any("onclick" in attributes for _, attributes in page.tags)
    for text in ("cut short", '"><b onclick=x>1', "<i>model", "données", "0.400"):
        assert text in page.text
    assert str(tmp_path) not in page.text
    best, worst = page.text.split("Best tiles")[1].split("Worst tiles")
    assert "F1 1.00" in best and "F1 1.00" not in worst
    assert "Training curve" not in page.text
    order = "Typical tiles", "Centerline F1", "Best tiles", "The paper's tables", "Presence"
    assert sorted(order, key=page.text.index) == list(order)


@pytest.mark.parametrize("count", [1, 2, 7, 40])
def test_the_galleries_follow_their_scores_and_show_no_tile_twice(tmp_path, count):
    rng, pairs = np.random.default_rng(count), []
    for length, share in zip(rng.integers(8, 60, count), rng.uniform(0.2, 1, count), strict=True):
        rows = np.arange(rng.integers(1, 4)) * 20 + 5
        pairs.append([[street([(0, y), (x, y)]) for y in rows] for x in (length, length * share)])
    evaluation = evaluate_roads(tmp_path / "data", pairs, LabelSpec())
    write_report(evaluation, tmp_path / "r.html", model="m", data="d", split="test")
    page = Page(tmp_path / "r.html")
    names = [image["alt"] for image in page.all("img")]
    assert len(set(names)) == len(names) == min(count, 20)
    typical, best, worst = (
        re.findall(r"F1 (\S+), APLS (\S+)", text)
        for text in [*re.split("Best tiles|Worst tiles", page.text), "", ""][:3]
    )
    shown = [*best, *typical, *worst[::-1]]
    assert shown == sorted(shown, reverse=True)


@pytest.mark.parametrize(
    ("with_roads", "empty", "complete", "doubts"),
    [
        (30, 10, True, []),
        (30, 10, False, ["may be incomplete"]),
        (1, 40, True, ["only 1 tile, too few"]),
        (30, 2, True, ["2 empty tiles"]),
    ],
)
def test_doubts_about_the_truth_are_said(tmp_path, caplog, with_roads, empty, complete, doubts):
    road = [street([(0, 10), (60, 10)])]
    pairs = [(road, road)] * with_roads + [([], [])] * empty
    evaluation = evaluate_roads(tmp_path / "data", pairs, LabelSpec(complete=complete))
    write_report(evaluation, tmp_path / "r.html", model="m", data="d", split="test")
    for doubt, warning in zip(doubts, evaluation.as_dict()["warnings"], strict=True):
        assert (
            doubt in warning
            and warning in caplog.text
            and warning in Page(tmp_path / "r.html").text
        )


def test_a_model_may_be_given_by_its_name(command, tmp_path):
    assert evaluate_model("any/name", tmp_path / "données").scores["recall"] == pytest.approx(0.4)


def test_the_report_draws_the_curve_of_a_run_that_is_still_going(command, tmp_path):
    rows = [{"step": step, "loss": 9 / step} for step in range(1, 2000)]
    rows += [{"step": 500, "validation_loss": 0.5}, {"step": 2000, "loss": float("nan")}]
    lines = "\n".join(map(json.dumps, rows))
    (tmp_path / "<i>model" / "metrics.jsonl").write_text(lines + '\n{"step": 20')
    assert command("--report", tmp_path / "report.html") == 0
    curves = [line["points"].split() for line in Page(tmp_path / "report.html").all("polyline")]
    assert [len(curve) for curve in curves] == [300, 1]
    heights = [float(point.split(",")[1]) for point in curves[0]]
    assert heights == sorted(heights) and heights[0] < heights[-1]


def test_a_report_replaces_an_earlier_one_and_nothing_else(command, tmp_path, capsys):
    assert command("--report", tmp_path / "report.html") == 0
    assert command("--report", tmp_path / "report.html") == 0
    with (tmp_path / "report.html").open("a") as page:
        page.write("<p>My notes")
    assert command("--report", tmp_path / "report.html") == 1
    for name in ("index.html", "notes.txt"):
        (tmp_path / name).write_text("mine")
        assert command("--report", tmp_path / name) == 1
        assert name in capsys.readouterr().err
        assert (tmp_path / name).read_text() == "mine"


def test_a_wrong_split_is_reported_before_the_model_is_loaded(tmp_path, capsys):
    data = dataset(tmp_path / "data", [NO_ROADS])
    assert main(["evaluate", str(tmp_path / "none"), "--data", str(data), "--split", "tset"]) == 1
    assert "no split 'tset'" in capsys.readouterr().err
