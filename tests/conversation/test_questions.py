import re
from pathlib import Path

import pytest
import yaml

from navgpt_lite.conversation.questions import KINDS, question_reader, training_questions

HELD_OUT = [
    (question, kind)
    for kind, questions in yaml.safe_load(
        Path(__file__).with_name("held_out_questions.yaml").read_text()
    ).items()
    for question in questions
]


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def test_no_held_out_wording_is_trained_on():
    trained = {words(question) for question, _ in training_questions()}
    assert not trained & {words(question) for question, _ in HELD_OUT}


def test_nine_in_ten_held_out_wordings_get_the_right_kind():
    answers = [(question, kind, question_reader().kind(question)) for question, kind in HELD_OUT]
    wrong = [answer for answer in answers if answer[1] != answer[2]]
    print(f"{len(answers) - len(wrong)} of {len(answers)} right. Wrong: {wrong}")
    assert len(wrong) <= 0.1 * len(answers)


@pytest.mark.parametrize(
    ("question", "kind"),
    [
        ("Is there a road?", "presence"),
        ("HOW MANY?", "count"),
        ("where are they", "where"),
        ("How many roads are there?", "count"),
        ("How many buildings are there?", "other"),
        ("Where are the roads?", "where"),
        ("Where are the Alps?", "other"),
    ],
)
def test_the_kind_follows_both_the_form_and_the_subject(question, kind):
    assert question_reader().kind(question) == kind


@pytest.mark.parametrize(
    "text", ["", "???", "道路はどこですか", "blah " * 100_000, "x" * 100_000], ids=range(5)
)
def test_any_text_has_a_kind(text):
    assert question_reader().kind(text) in KINDS
