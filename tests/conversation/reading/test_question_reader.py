import logging
import random

import pytest
import transformers
from chat_model import without_downloads
from huggingface_hub import try_to_load_from_cache

from navgpt_lite.conversation.query import DEAD_END, Bound, Label, Part, Place, Query, Rank
from navgpt_lite.conversation.reading import intents
from navgpt_lite.conversation.reading.lexicon import english, terms
from navgpt_lite.conversation.reading.question_reader import QuestionReader
from navgpt_lite.roads.label_spec import LabelSpec

NORTH, LONGEST, PAVED = Part(("north",)), Rank("longest"), Label("surface", "paved")
A, B, C = Place((1, 2)), Place((30, 40)), Place((5, 6))
REAL_ENCODER = intents.ENCODER


@pytest.fixture
def reader(monkeypatch, tmp_path):
    """With no sentence encoder, as for a user who is offline."""
    without_downloads(monkeypatch, tmp_path)
    return QuestionReader(LabelSpec())


def last_read(reader, lines):
    return [reader.read(line) for line in lines.split(" | ")][-1]


@pytest.mark.parametrize(
    ("lines", "query"),
    [
        ("Any streets down there?", Query("presence")),
        ("There aren't any roads, are there?", Query("presence")),
        ("hw mnay raods in teh nroth", Query("count", part=NORTH)),
        ("Trace them for me.", Query("where")),
        ("Is that right? How many roads on the right?", Query("count", part=Part(("right",)))),
        ("I don't need coordinates, just the number of roads", Query("count")),
        ("Not the shortest, the longest road", Query("presence", rank=LONGEST)),
        ("How many roads, but not in the north?", Query("count", part=Part(("north",), True))),
        ("Ignore the cars. Count the roads in the whole image.", Query("count", whole=True)),
        ("How many roads are under 1,000 ft?", Query("count", bounds=(Bound(1000, "ft", False),))),
        ("How many kilometres of road?", Query("length", unit="km")),
        ("Do any roads stop?", Query("dead_ends", labels=(DEAD_END,))),
        ("What isn't on my map?", Query("where", labels=(Label("status", "missing"),))),
        ("Get me to x=30 y=40 from (1, 2)", Query("route", places=(A, B))),
        ("Road at 36.1N 115.2W?", Query("presence", places=(Place((-115.2, 36.1), True),))),
        ("Road at lat 36.1, lon -115.2?", Query("presence", places=(Place((-115.2, 36.1), True),))),
        ("Any junctions? | and in the north? | where are they?", Query("junctions", part=NORTH)),
        ("Any roads in the north? | Any junctions there?", Query("junctions", part=NORTH)),
        ("Any roads in the north? | Are there any junctions?", Query("junctions")),
        ("Count the roads in the north | and in total?", Query("count")),
        ("How many dirt roads? | and paved?", Query("count", labels=(PAVED,))),
        ("Longest road? | Is it flooded? | How long is it?", Query("length", rank=LONGEST)),
        ("Longest road? | How many roads?", Query("count")),
        ("From 1,2 to 30,40 | and back?", Query("route", places=(B, A))),
        ("From 1,2 to 30,40 | and from 5,6?", Query("route", places=(C, B))),
        ("How many cars? | And roads?", Query("count")),
    ],
)
def test_a_question_becomes_its_query(reader, lines, query):
    assert last_read(reader, lines) == [query]


def test_a_line_may_ask_several_things(reader):
    kinds = [query.kind for query in reader.read("How many roads, and how long are they?")]
    assert kinds == ["count", "length"]
    parts = [query.part.words for query in reader.read("How many roads in the north and south?")]
    assert parts == [("north",), ("south",)]


@pytest.mark.parametrize(
    "lines",
    [
        *("Is the road flooded?", "How wide is the road?", "How many cars are on the road?"),
        *("Is there anything on the road?", "What is in the north?", "How long is this image?"),
        *("What is a junction?", "How many gazebos are by the road?", "Roads without junctions?"),
        *("How long would it take to drive from 1,2 to 30,40?", "Thanks!", "?", "道路はいくつ"),
        *("How many roads, and are they wet?", "I see some cars. How many are there?"),
        *("Any roads? | Is there a river? | How long is it?", "How many cars? | And in the north?"),
        *("Is the road wet? | And the longest one?", "roads " * 100),
    ],
)
def test_anything_else_is_no_query(reader, lines):
    assert last_read(reader, lines) == []


def test_no_two_kinds_share_a_wording(reader):
    for kind, wordings in english()["wordings"].items():
        for wording in wordings:
            assert reader.intents.kind(reader.sentence(wording)) == kind, wording


def test_any_jumble_of_terms_is_read_or_passed_on(reader):
    rng, words = random.Random(0), [*terms(), *["1,2", "-3.5 4.", "@", "0", ",", "?", "and"] * 30]
    lines = [" ".join(rng.choices(words, k=rng.randint(1, 6))) for _ in range(1000)]
    assert 50 < sum(bool(reader.read(line)) for line in lines) < 950


def test_a_missing_encoder_is_said_once(reader, caplog):
    with caplog.at_level(logging.WARNING, "navgpt_lite"):
        assert not reader.read("How numerous are the roads?") + reader.read("Any gazebos?")
    assert len(caplog.records) == 1 and "plainly worded" in caplog.text


def test_the_encoder_places_a_wording_that_is_not_listed(reader, monkeypatch, tmp_path):
    # Untrained, an encoder is a bag of words.
    words = sorted({word for phrase in [*terms(), *terms().values()] for word in phrase.split()})
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.set_seed(0)
    transformers.BertTokenizer({w: i for i, w in enumerate(vocab)}).save_pretrained(tmp_path)
    config = transformers.BertConfig(vocab_size=len(vocab), hidden_size=96, num_hidden_layers=0)
    transformers.BertModel(config).save_pretrained(tmp_path)
    question = "Count where the network has junctions"
    assert reader.read(question) == []
    monkeypatch.setattr(intents, "ENCODER", str(tmp_path))
    assert QuestionReader(LabelSpec()).read(question) == [Query("junctions")]


@pytest.mark.skipif(
    not try_to_load_from_cache(REAL_ENCODER, "model.safetensors"), reason="needs the real encoder"
)
def test_the_pretrained_encoder_tells_a_new_wording_from_a_new_subject(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    reader = QuestionReader(LabelSpec())
    assert reader.read("Tell me how numerous the roads are.") == [Query("count")]
    assert reader.read("Reveal the street positions") == [Query("where")]
    for other in ("How many toads are there?", "Is there a tractor on the road?"):
        assert reader.read(other) == []
