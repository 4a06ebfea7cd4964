"""The screen of `chat`: it reads lines, runs commands and prints answers, never as markup."""

import difflib
import io
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cache
from itertools import starmap
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.output import create_output
from rich.color import Color, ColorSystem
from rich.console import Console

from navgpt_lite.conversation.answers import Reply
from navgpt_lite.conversation.conversation import Conversation
from navgpt_lite.conversation.query import POINT, Location
from navgpt_lite.conversation.table import STATUS
from navgpt_lite.conversation.view import View
from navgpt_lite.errors import UserError, printable
from navgpt_lite.imagery.pairing import is_url
from navgpt_lite.roads.overlay import ROAD_COLOUR, TRUTH_COLOUR
from navgpt_lite.roads.types import Lines
from navgpt_lite.terminal import console

LABEL_COLUMNS = 5
LABEL_EVERY = 12  # picture pixels, so every 12 columns and 6 rows
# Escape codes are written here, because styling thousands of cells through rich takes longer than
# the model takes to draw.
DIM, PLAIN = "\x1b[2m", "\x1b[0m"
CELL = "\x1b[38;{};48;{}m\N{UPPER HALF BLOCK}"  # two pixels, one above the other


def thumbnail(view: View, layers: Mapping[str, Lines], side: int, truecolour: bool) -> str:
    """Return a picture at most `side` columns wide, with the image file's pixels on its axes.

    `layers` holds the lines of each colour.
    """
    columns, rows = np.maximum(1, np.rint(np.divide(view.size, (1, 2)) * side / max(view.size)))
    size = int(columns), 2 * int(rows)
    picture = Image.fromarray(view.pixels).resize(size, Image.Resampling.BOX)
    if not truecolour:  # 256 colours hold many greys, but hardly an earth tone
        picture = picture.convert("L").convert("RGB")
    # Lines are drawn after shrinking, which would otherwise blur them away.
    pen, stretch = ImageDraw.Draw(picture), np.divide(picture.size, view.size)
    for colour, lines in layers.items():
        for line in lines:
            dots = ((line - view.box[:2]) * stretch).clip(0, np.subtract(picture.size, 1))
            pen.line(np.floor(dots).ravel().tolist(), colour)

    (left, top), (right, bottom) = view.scene.to_source([view.corners])[0]
    xs, ys = np.linspace(left, right, size[0] + 1), np.linspace(top, bottom, size[1] + 1)
    ruler = "".join(f"{x:<{LABEL_EVERY}.0f}" for x in xs[: -LABEL_COLUMNS - 1 : LABEL_EVERY])
    text = [f"{DIM}{'':{LABEL_COLUMNS}}{ruler.rstrip()}{PLAIN}"]
    code = "2;{};{};{}".format if truecolour else _palette_code
    colours = [list(starmap(code, row)) for row in np.asarray(picture).tolist()]
    for row in range(0, picture.height, 2):
        label = "" if row % LABEL_EVERY else round(ys[row])
        cells = "".join(map(CELL.format, *colours[row : row + 2]))
        text.append(f"{DIM}{label:>{LABEL_COLUMNS - 1}} {PLAIN}{cells}{PLAIN}")
    return "\n".join(text)


@cache
def _palette_code(red: int, green: int, blue: int) -> str:
    return f"5;{Color.from_rgb(red, green, blue).downgrade(ColorSystem.EIGHT_BIT).number}"


# Each is the method of `Repl` with its name. What follows it, and what it does:
COMMANDS = {
    "open": ("PATH", "look at a tile, a large scene, a folder of either, or a URL"),
    "next": ("", "look at the folder's next image"),
    "goto": ("X,Y", "move to a pixel of the scene; with decimals, to a longitude and latitude"),
    "show": ("", "show the tile with its roads"),
    "route": ("X,Y X,Y", "find the shortest way between two places"),
    "save": ("FILE", "write the tile's roads or their overlay, by the suffix"),
    "base": ("", "put the last question to the untuned vision-language model"),
    "reset": ("", "forget the conversation"),
    "help": ("", "list the commands"),
    "quit": ("", "leave, as Ctrl-D does"),
}
TAKE_PATHS = ("open", "save")
QUOTES = "'\""
KNOWN_COLOUR, MARKED_COLOUR = TRUTH_COLOUR, "#ff2fd0"
PICTURE_COLUMNS = (24, 80)  # the fewest and the most
TEXT_ROWS = 8  # kept free below a picture


class Repl:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.answers = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._plain: View | None = None  # whose roads the latest picture shows, with no highlight

    def run(self) -> None:
        if sys.stdin.isatty():
            _ = self.conversation.parser.model  # so that the first answer is prompt
            self._note("Ask about the roads, or how the tile looks. /help lists commands.")
        self._arrive()
        with suppress(EOFError):
            for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
                try:
                    self._obey(line.strip())
                except (UserError, OSError) as error:
                    if isinstance(error, BrokenPipeError):
                        raise
                    self._note(" ".join(["Error:", *str(error).splitlines()]), "red")
                except KeyboardInterrupt:
                    if not sys.stdin.isatty():
                        raise
                    self._note("Stopped.")

    def open(self, path: str) -> None:
        self.conversation.open(url if is_url(url := path.strip(QUOTES)) else _path(path))
        self._arrive()

    def next(self) -> None:
        self.conversation.next()
        self._arrive()

    def goto(self, text: str) -> None:
        if not (place := Location.read(text)):
            raise _usage("goto")
        self.conversation.goto(*place.point, lonlat=place.lonlat)
        self._arrive()

    def show(self) -> None:
        if not self._picture(self.conversation.view, []):
            self._note("The picture needs a colour terminal. /save FILE.png writes it.")

    def route(self, text: str) -> None:
        places = [match[0] for match in POINT.finditer(text)]
        if len(places) != 2 or POINT.sub("", text).strip("()[],; "):
            raise _usage("route")
        self._say(self.conversation.respond("list route from [{}] to [{}]".format(*places)))

    def save(self, file: str) -> None:
        self.conversation.roads().save(path := _path(file))
        self._note(f"Wrote {path}")

    def base(self) -> None:
        self._say(self.conversation.base())

    def reset(self) -> None:
        self.conversation.reset()
        self._note("The conversation is forgotten.")

    def help(self) -> None:
        for name, (argument, purpose) in COMMANDS.items():
            self.answers.print(f"{f'/{name} {argument}':16}{purpose}")
        self.answers.print("Any other line is a question. Ctrl-C stops an answer.")

    def quit(self) -> None:
        raise EOFError

    def _obey(self, line: str) -> None:
        if not line.startswith("/"):
            return self._say(self.conversation.respond(line)) if line else None
        typed, *rest = line.split(maxsplit=1)
        name = typed[1:].lower()
        if name not in COMMANDS:
            near = difflib.get_close_matches(name, COMMANDS, 1)
            advice = f"Did you mean /{near[0]}?" if near else "/help lists them."
            raise UserError(f"there is no command {typed}. {advice}")
        if bool(rest) != bool(COMMANDS[name][0]):
            raise _usage(name)
        return getattr(self, name)(*rest)

    def _say(self, pieces: Generator[Reply | str, None, None]) -> None:
        with closing(pieces), ExitStack() as line:
            for number, piece in enumerate(pieces):
                if not number:
                    line.callback(self.answers.print)  # the line ends, however the answer does
                reply = piece if isinstance(piece, Reply) else Reply(piece)
                if reply.view and (reply.lines or reply.view != self._plain):
                    self._picture(reply.view, reply.lines)
                self.answers.print("\n".join(map(printable, reply.text.split("\n"))), end="")

    def _arrive(self) -> None:
        """Show the tile in view, and say where it is."""
        try:
            view, left = self.conversation.view, len(self.conversation.queued)
        except UserError as error:
            return self._note(str(error)[0].upper() + str(error)[1:])
        self._picture(view, None)
        notes = [f"{view} /goto moves." if view.scope else str(view)]
        if not view.scene.read(*view.box[:2], *view.size)[1].any():
            notes.append("There is no imagery here.")
        return self._note(" ".join([*notes, f"/next has {left} more."] if left else notes))

    def _picture(self, view: View, marked: Lines | None) -> bool:
        """Show the imagery and, unless `marked` is None, the roads with those lines on top."""
        screen = self.answers
        if screen.no_color or not screen.color_system or not screen.encoding.startswith("utf"):
            return False
        layers: dict[str, Lines] = {KNOWN_COLOUR: [], ROAD_COLOUR: [], MARKED_COLOUR: marked or []}
        for road in [] if marked is None else self.conversation.atlas.table(view).roads:
            layers[KNOWN_COLOUR if STATUS in road.attributes else ROAD_COLOUR].append(road.line)
        self._plain = view if marked is not None and not marked else None
        room = min(screen.width - LABEL_COLUMNS, 2 * (screen.height - TEXT_ROWS))
        side, truecolour = int(np.clip(room, *PICTURE_COLUMNS)), screen.color_system == "truecolor"
        print(thumbnail(view, layers, side, truecolour), flush=True)
        return True

    def _note(self, text: str, style: str = "dim") -> None:
        console.print(printable(text), style=style)


class LineCompleter(Completer):
    """Completes the name of a command, and the path after one that takes a path."""

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed, space, rest = document.text_before_cursor.partition(" ")
        if not typed.startswith("/"):
            return []
        if not space:
            names = [f"/{name}" for name in COMMANDS]
            return [Completion(name, -len(typed)) for name in names if name.startswith(typed)]
        paths = Document(rest.lstrip(f" {QUOTES}"))
        takes_path = typed[1:] in TAKE_PATHS
        return PathCompleter(expanduser=True).get_completions(paths, event) if takes_path else []


def _typed_lines() -> Iterator[str]:
    session: PromptSession[str] = PromptSession(
        "> ",
        completer=LineCompleter(),
        complete_while_typing=False,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        with suppress(KeyboardInterrupt):  # it only clears the line
            yield session.prompt()


def _piped_lines() -> Iterable[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
    return (line.replace("\0", "") for line in sys.stdin)


def _path(text: str) -> Path:
    """Return the path that is all of `text`, less any quotes around it."""
    if text[0] in QUOTES:
        text = text[1:].removesuffix(text[0]) or text
    path = Path(os.path.expanduser(text))
    return path.absolute() if text.startswith("~") else path  # ~ and no user's name is a file's


def _usage(command: str) -> UserError:
    argument, purpose = COMMANDS[command]
    return UserError(f"write {f'/{command} {argument}'.strip()} to {purpose}.")
