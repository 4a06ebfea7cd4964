"""The grammar, the guards around the parser's model, and the examples that it learns from."""

import random
import re

import parser_examples
import pytest
from town import open_town

from navgpt_lite import UserError
from navgpt_lite.conversation import parser
from navgpt_lite.conversation.guesser import Guesser
from navgpt_lite.conversation.query import Location, Step, parse, unquoted

SAMPLE = 300  # of the conversations and patterns


def read(line, *readings, previous=""):
    """Return what is made of a line if the model offers `readings`, likeliest first."""
    reader = parser.Parser()
    reader.readings = lambda *_: [(parser.spaced(x), 0.4 - n / 25) for n, x in enumerate(readings)]
    (query,) = reader.read(line, previous, ["Elm Street"])
    return f"cannot use {unquoted(query.argument)}" if query.verb == "cannot" else query.text


def test_a_query_is_a_verb_and_steps():
    (query,) = parse("show length roads not new or in north within 50 m [10, 20] as ft")
    assert (query.verb, query.argument, query.unit) == ("show", "length", "ft")
    assert query.steps[1:] == (
        Step("flag", "new", negated=True, alternative=Step("in", "north")),
        Step("within", number=50, unit="m", place=Location((10, 20))),
    )


@pytest.mark.parametrize(
    "text", ["count", "count roads red", "list route from north", "list roads to north", "list new"]
)
def test_what_is_no_query_is_refused(text):
    with pytest.raises(ValueError, match=r"not a|a start and an end"):
        parse(text)


@pytest.mark.parametrize("text", ["2.3, -48.5", "lat -48.5 lon 2.3", "(48.5° S, 2.3° E)"])
def test_a_place_is_read_in_the_order_that_it_states(text):
    assert Location.read(text) == Location((2.3, -48.5), lonlat=True)


@pytest.mark.parametrize(
    ("line", "reading"),
    [
        ("roads over 100 yards", "list roads length > 10 yd"),
        ("how long is Baker Street", "show length roads [bakery street]"),
        ("save to out/a.gpkg", "save roads to [a.gpkg]"),
        ("save to new-a.gpkg", "save roads to [a.gpkg]"),
        ("road at -10.5, 20.5", "list roads nearest [10.5, 20.5]"),
        ("road at 110, 20", "list roads nearest [10, 20]"),
        ("any streets", "list list"),
        ("count the roads", "count roads in north"),
        ("how long is Elm Street", "show length roads [Elm Street] most speed"),
        ("from 1,2 to 3,4", "list route from [1,2] to [3,4] walk"),
        ("from 1,2 to 3,4", "list route from [1,2] neighbours to [3,4]"),
        ("1,2 to 3,4 using my map", "list route from [1,2] to [3,4] roads known"),
        ("the farthest spot from a road", "list roads farthest ( roads )"),
        ("save our map and the new roads to a.shp", "save roads new to [a.shp]"),
        ("which are missing a maxspeed", "list roads new most speed"),
    ],
)
def test_a_reading_that_invents_is_not_used(line, reading):
    assert read(line, reading) == "unclear"


@pytest.mark.parametrize(
    ("line", "reading", "words"),
    [
        ("roads with confidence below 0.5", "list roads", "0.5, confidence"),
        ("roads over 5 cm", "list roads length > 5 m", "cm"),
        ("roads over 50 feet", "list roads length > 50", "feet"),
        ("paved roads that aren't tracks", "list roads [paved] [tracks]", "aren't tracks, aren't"),
        ("new roads off Elm Street", "list roads new", "elm street"),
        ("the ten longest", "list roads most length", "ten"),
        ("the shortest road", "list roads most length", "shortest"),
        ("roads in the north-east", "list roads in north", "east"),
        ("roads under 50m", "list roads length > 50 m", "under 50"),
        ("drop roads under 50 m", "list roads length < 50 m", "under 50"),
        ("paved, not gravel", "list roads not [paved] [gravel]", "not gravel"),
        ("any wrong roads in my map", "list roads new", "wrong"),
        ("any new roads nearby", "list roads new", "nearby"),
        ("roads with no name", "list roads named", "no name"),
        ("how wide is the road", "show length roads", "wide"),
        ("a shapefile in EPSG:2154", "save roads to shp", "epsg:2154"),
        ("go back to where I was", "go whole", "where i was"),
        ("what is near this point", "list roads near middle", "this point"),
        ("drop roads under 20 m", "list roads within 20 m ( roads new )", "under 20"),
        ("remove the shortest", "list roads least length", "remove the shortest"),
        ("what recall do you get", "list roads known", "recall"),
        ("is 1,2 to 3,4 any shorter", "list route from [1,2] to [3,4]", "any shorter"),
        ("give me directions", "list roads", "directions"),
        ("what is it called", "general", "called"),
        ("how many houses are there", "look", "how many"),
    ],
)
def test_words_that_a_reading_drops_are_named_back(line, reading, words):
    assert read(line, reading) == f"cannot use {words}"


def test_a_reading_may_take_from_the_previous_query_and_gets_its_case_back():
    previous, reading = "list roads length > 50 m", "save roads length > 50 m to [My Roads.gpkg]"
    assert read("save those to 'My Roads.gpkg'", reading, previous=previous) == reading
    assert read("the five longest", "list roads most length 5") == "list roads most length 5"


@pytest.mark.parametrize(
    ("line", "reading"),
    [
        ("what is the recall on my map", "count roads unseen"),
        ("the difference between gravel and dirt", "show length roads [gravel] or [dirt]"),
        ("which allow both directions", "list roads not oneway"),
        ("the road of minimal length", "list roads least length"),
        ("put the new roads together in a.gpkg", "save roads new to [a.gpkg]"),
        ("save those missing from my map and call it a.gpkg", "save roads new to [a.gpkg]"),
    ],
)
def test_a_right_reading_passes_the_guards(line, reading):
    assert read(line, reading) == reading


def test_a_file_that_the_line_names_is_the_one_written():
    reading = "save roads to geojson"
    assert read("save the roads to C.geojson", reading) == "save roads to [C.geojson]"
    assert read("save c.geojson please", reading) == "cannot use c.geojson"


def test_a_reading_in_capitals_is_understood():
    reader = parser.Parser()
    reader.readings = lambda *_: [(" about map", 0.9), (" About map", 0.05)]
    assert reader.read("which columns has my map", "") == parse("about map")


def test_the_likeliest_reading_that_passes_the_guards_is_used():
    right = "count roads [paved] not [residential]"
    line = "How many paved roads are not residential?"
    assert read(line, "cannot [paved]", "count roads not [paved]", right) == right
    assert read("roads near the school", "cannot [school]", "list roads") == "cannot use school"


def test_a_follow_up_keeps_its_subject_and_has_none_after_a_refusal():
    line, reading = "how long are they", "show length roads"
    assert read(line, reading, previous="list roads new") == "cannot use they"
    assert read(line, reading, previous="cannot [school]") == "unclear"
    assert read(line, reading, previous="count roads") == reading


@pytest.mark.parametrize(
    ("line", "shown"), [("Which is the shortest road?", ""), ("the shortest one", "list roads new")]
)
def test_a_whole_question_is_read_without_the_previous_query(line, shown):
    reader, seen = parser.Parser(), []
    reader.readings = lambda previous, _: seen.append(previous) or []
    reader.read(line, "list roads new")
    assert seen == [shown]


def test_a_name_of_the_map_is_noticed_however_it_is_spelled(tmp_path):
    chat = open_town(tmp_path)
    chat.parser.readings = lambda *_: [(" show length roads", 1)]
    assert chat.ask("how long is elm st").startswith('I cannot use "elm st"')


def test_a_reading_with_a_close_rival_is_shown_and_not_answered_and_can_be_typed(tmp_path):
    chat = open_town(tmp_path)
    chat.parser.readings = lambda *_: [(" count roads new", 0.4), (" count roads unseen", 0.3)]
    assert chat.ask("what is lacking").endswith("type it: count roads new")
    assert chat.previous == "unclear" and chat.ask("count roads new").startswith("Found 4 roads")


def test_an_unlikely_reading_is_not_answered_even_with_no_rival(tmp_path):
    chat = open_town(tmp_path)
    chat.parser.readings = lambda *_: [(" count roads new", 0.1)]
    assert chat.ask("what is lacking").startswith("I am not sure")


def test_without_the_base_model_queries_and_the_papers_questions_are_answered(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(parser, "BASE", str(tmp_path / "absent"))
    chat = open_town(tmp_path)
    assert chat.ask("How many roads are there?").startswith("Found 9 roads")
    assert chat.ask("count roads new").startswith("Found 4 roads")
    assert "not answered" in chat.ask("Which roads are new?")
    assert caplog.text.count("can read little but queries") == 1


def test_the_examples_queries_get_an_answer_or_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Guesser, "reply", lambda *_: (piece for piece in ["[A guess] "]))
    monkeypatch.setattr(parser_examples, "_point", lambda: random.choice(["210, 290", "390, 410"]))
    names = [(name, None) for name in ("Elm Street", "Oak Avenue", "Mill Lane", "Main Street")]
    monkeypatch.setitem(parser_examples.PHRASES, "name", names)
    monkeypatch.setitem(parser_examples.PHRASES, "file", [("a.geojson", None)])
    random.seed(0)
    paths = [parser_examples.FOLDER / name for name in ("templates.txt", "conversations.txt")]
    chat, sampler, said = open_town(tmp_path), parser_examples.Sampler(is_plain=True), []
    for example in random.sample(list(parser_examples.read_examples(paths)), SAMPLE):
        chat.goto(300, 300)
        for _, _, reading in sampler.turns(example):
            chat.parser.read = lambda *_, reading=reading: parse(reading)
            try:
                said.append(chat.ask("a line"))
            except UserError as error:
                said.append(str(error))
    assert all(said) and sum(bool(re.match(r"Found \d", text)) for text in said) > len(said) / 3
