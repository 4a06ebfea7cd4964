"""Whole conversations about the made-up town, read by the parser that ships."""

import os
import re
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from town import open_town

from navgpt_lite import UserError
from navgpt_lite.conversation import guesser, parser

TEXT = Path(__file__).with_name("questions.txt").read_text("utf-8")
CONVERSATIONS = [block.splitlines() for block in TEXT.split("\n\n")[1:]]
BASE, _, REVISION = parser.BASE.partition("@")


@pytest.fixture(scope="module")
def shipped():
    is_cached = try_to_load_from_cache(BASE, "model.safetensors", revision=REVISION)
    if not (is_cached or os.environ.get("CI")):
        pytest.skip(f"needs {BASE}. With CI=1 it is downloaded")
    return parser.Parser()


@pytest.fixture
def chat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(guesser.Guesser, "reply", lambda *_: (piece for piece in ["[A guess] "]))
    return open_town(tmp_path)


def answer(chat, line):
    try:
        return chat.ask(line)
    except UserError as error:
        return f"Error: {error}"


@pytest.mark.parametrize("lines", CONVERSATIONS, ids=lambda lines: lines[0][:30])
def test_the_shipped_parser_gets_each_answer(shipped, chat, lines):
    chat.parser, wrong = shipped, {}
    for line, wanted in (line.split(" => ") for line in lines):
        said = answer(chat, line)
        if not re.search(".*".join(map(re.escape, wanted.split(" ... "))), said, re.DOTALL):
            wrong[line] = said
    assert wrong == {}
