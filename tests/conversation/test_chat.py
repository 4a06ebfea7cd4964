import io
import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import termios
import time
from pathlib import Path

import numpy as np
import pytest
from chat_model import CAPTION, learned_folder, without_downloads
from painted import Tracer
from PIL import Image, ImageColor
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from rich.text import Text

from navgpt_lite import Conversation
from navgpt_lite.cli import main
from navgpt_lite.conversation.guesser import Guesser
from navgpt_lite.conversation.repl import (
    COMMANDS,
    LABEL_COLUMNS,
    MARKED_COLOUR,
    LineCompleter,
    thumbnail,
)
from navgpt_lite.roads.overlay import ROAD_COLOUR

ODD_NAME = "my [red]café:smile: tile.PNG"
TESTS = str(Path(__file__).parents[1])
PATIENCE_S, JOKE = 300, "Tell me a joke."
# A real reply could end before Ctrl-C arrives.
CHAT_WITH_AN_ENDLESS_REPLY = """
import os, signal, sys, time
sys.path.insert(0, sys.argv[1])
from chat_model import read_by_rote
from navgpt_lite.cli import main
from navgpt_lite.conversation.parser import Parser
from navgpt_lite.conversation.guesser import Guesser

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
def endless(self, image, turns, question, tuned=True):
    yield f"after {len(turns)} turns"
    while True:
        time.sleep(0.01)
        yield "."

Guesser.reply, Parser.readings, Parser.model = endless, read_by_rote, None
os.login_tty(os.dup(0))
raise SystemExit(main(["chat", "model"]))
"""


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return learned_folder(tmp_path_factory.getbasetemp(), tiny.dinov2, tiny.vicuna)


@pytest.fixture
def chat(folder, tmp_path, monkeypatch, capsys):
    """Pipe lines into chat, as Windows saves them, and return its answers and its notes."""
    monkeypatch.chdir(tmp_path)
    without_downloads(monkeypatch, folder / "vlm")
    shutil.copy(folder / "town.png", ODD_NAME)

    def pipe(*lines):
        text = "\r\n".join(lines).encode("utf-8-sig")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
        assert main(["chat", str(folder / "model")]) == 0
        answers, notes = capsys.readouterr()
        return answers.splitlines(), notes.splitlines()

    return pipe


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_piped_questions_get_only_their_answers_on_standard_output(chat, quote):
    answers, notes = chat(f"/open {quote}{ODD_NAME}{quote}", "any roads?", "", "how many", "where?")
    assert answers == ["Found a road", "Found 2 roads.", CAPTION]
    assert notes[-1] == f"{ODD_NAME}, 56 x 56 px."


def test_each_mistake_gets_one_line_and_the_conversation_goes_on(chat, tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    early = ["Is there a road?", "/show", "/base", "/next", "/save a.png"]
    late = [
        *("/opne x", "/", "/open", "/reset now", "/open missing.png", "/open notes.png"),
        *("/open ~nobody-at-all", '/open ""x', "/goto 1", "/goto a,b", "/goto 900,9"),
        *("/goto 2.3,48.9", "/route 1,2", "/route 9,5 9,5", "/route 0,0 99,99", "/save roads.doc"),
        *("/save notes.png/roads.geojson", "/open \x1b[2J.png", '/open ""', "/save a\0.doc"),
    ]
    answers, notes = chat(*early, f"/open {ODD_NAME}", *late, "How many roads?", "/quit", "Where?")
    assert answers == ["Found 2 roads."]
    notes = notes[-len(early) - 2 - len(late) :]
    assert len([note for note in notes if not note.startswith("Error: ")]) == 2  # of the opening
    assert "Error: there is no command /opne. Did you mean /open?" in notes
    assert "\x1b" not in "".join(notes)


def test_save_writes_by_suffix_and_replaces_only_its_own_files(chat, tmp_path):
    (tmp_path / "mine.geojson").write_text("mine")
    tile = (tmp_path / ODD_NAME).read_bytes()
    saves = ["my roads.geojson", "'my roads.geojson'", "new/view.png", "mine.geojson", ODD_NAME]
    _, notes = chat(f"/open {ODD_NAME}", *(f"/save {name}" for name in saves))
    assert [note.split()[0] for note in notes[-5:]] == ["Wrote"] * 3 + ["Error:"] * 2
    assert len(json.loads((tmp_path / "my roads.geojson").read_text())["features"]) == 2
    assert Image.open(tmp_path / "new/view.png").getpixel((9, 15)) == ImageColor.getrgb(ROAD_COLOUR)
    assert (tmp_path / "mine.geojson").read_text() == "mine"
    assert (tmp_path / ODD_NAME).read_bytes() == tile


def test_route_base_reset_and_help(chat, monkeypatch):
    def echo(self, image, turns, question, tuned=True):
        yield from ("[bold]", "|".join([*(answer for _, answer in turns), question]), "[/red]")

    monkeypatch.setattr(Guesser, "reply", echo)
    lines = ["/route (12, 5) (45, 28)", "Any roads?", "/base", JOKE, "/reset", JOKE, "/help"]
    answers, _ = chat(f"/open {ODD_NAME}", *lines)
    assert answers[:5] == [
        "Found 1 route (from pixel (12, 5), to pixel (45, 28)), 61 px in all: "
        "(9, 5), (9, 30), (45, 30) [pixels]. The image has no scale, so that has no time. "
        "It lies 3 px and 2 px from the places given. The ends are 40 px apart in a straight line.",
        "Found a road",
        "[bold]Any roads?[/red]",
        f"[bold]{JOKE}[/red]",
        f"[bold]{JOKE}[/red]",
    ]
    assert [line.split()[0] for line in answers[5:-1]] == [f"/{name}" for name in COMMANDS]


def test_a_missing_image_is_reported_before_the_model_loads(capsys):
    assert main(["chat", "no-model", "missing.png"]) == 1
    assert "missing.png" in capsys.readouterr().err


def test_commands_and_paths_are_completed(chat):
    def completions(line):
        return [c.text for c in LineCompleter().get_completions(Document(line), CompleteEvent())]

    assert completions("/s") == ["/show", "/save"]
    assert completions("/open my ") == completions('/open "my ') == [ODD_NAME[3:]]
    assert completions("/goto my") == completions("my") == []


@pytest.mark.parametrize(("truecolour", "colour"), [(True, ROAD_COLOUR), (False, "color(214)")])
def test_the_thumbnail_draws_a_road_where_it_lies(truecolour, colour):
    view = Conversation(Tracer(), np.full((60, 120, 3), 9, np.uint8)).view
    picture = thumbnail(view, {ROAD_COLOUR: [np.array([(33, 0), (33, 59)])]}, 20, truecolour)
    _, *rows = Text.from_ansi(picture).split()
    assert [len(row) for row in rows] == [LABEL_COLUMNS + 20] * 5
    for row in rows:
        orange = [span.start for span in row.spans if colour in str(span.style)]
        assert orange == [LABEL_COLUMNS + 5]


class Terminal:
    """A command running on a pseudo-terminal of 40 rows and 200 columns."""

    def __init__(self, command, folder):
        self.keyboard, end = pty.openpty()
        termios.tcsetwinsize(end, (40, 200))
        colours = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "NO_COLOR": ""}
        env = os.environ | colours | {"PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"}
        self.process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=end, stdout=end, stderr=end
        )
        os.close(end)
        self.unread = b""

    def type(self, keys, expect):
        """Return what appears up to the first match of `expect`."""
        os.write(self.keyboard, keys.encode())
        deadline = time.monotonic() + PATIENCE_S
        while not (match := re.search(expect.encode(), self.unread, re.DOTALL)):
            assert time.monotonic() < deadline, self.unread[-2000:]
            assert select.select([self.keyboard], [], [], PATIENCE_S)[0], self.unread[-2000:]
            self.unread += os.read(self.keyboard, 1 << 16)
        seen, self.unread = self.unread[: match.end()], self.unread[match.end() :]
        return seen.decode()


def test_a_conversation_through_a_pseudo_terminal(folder):
    prompt = r"\x1b\[\?2004h"  # prompt_toolkit asks for bracketed paste when it is ready for keys
    orange = ";".join(map(str, ImageColor.getrgb(ROAD_COLOUR)))
    terminal = Terminal([sys.executable, "-c", CHAT_WITH_AN_ENDLESS_REPLY, TESTS], folder)
    try:
        terminal.type("", prompt)
        terminal.type("/open tow\t", r"n\.png")
        bare = terminal.type("\r", f"56 x 56 px.*{prompt}")
        assert "\N{UPPER HALF BLOCK}" in bare and orange not in bare
        assert orange in terminal.type("where are the roads?\r", f"{re.escape(CAPTION)}.*{prompt}")

        pink = ";".join(map(str, ImageColor.getrgb(MARKED_COLOUR)))
        assert pink in terminal.type("longest road?\r", f"50 px in all.*{prompt}")

        terminal.type("Tell me a joke.\r", "after 0 turns")
        terminal.type("\x03", f"Stopped.*{prompt}")
        terminal.type("Sing me a song.\r", "after 1 turns")
        terminal.type("\x03", f"Stopped.*{prompt}")
        terminal.type("half a line\x03", prompt)
        terminal.type("\x1b[A", "me a song")
        terminal.type("\x1b[A\x1b[A\x1b[A\r", f"{re.escape(CAPTION)}.*{prompt}")
        os.write(terminal.keyboard, b"\x04")
        assert terminal.process.wait(PATIENCE_S) == 0
    finally:
        terminal.process.kill()
        os.close(terminal.keyboard)
