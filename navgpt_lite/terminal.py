"""What people see while work runs. All of it goes to standard error, and text is never markup."""

import logging
import re
import shlex
import sys
from collections.abc import Iterable
from typing import TypeVar

from rich import markup, progress
from rich.console import Console

from navgpt_lite.errors import printable

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
log = logging.getLogger("navgpt_lite")


def _keep_as_text(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


log.addFilter(_keep_as_text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def command_line(*words: object) -> str:
    """Return a `navgpt-lite` command to print, quoted for this platform's shells."""
    quote = _quote_for_windows if sys.platform == "win32" else shlex.quote
    return " ".join(["navgpt-lite", *(quote(str(word)) for word in words)])


def _quote_for_windows(word: str) -> str:
    """cmd knows only double quotes. Before one, a backslash must be doubled."""
    escaped = re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""')
    return word if re.fullmatch(r"[\w+=:./\\-]+", word) else f'"{escaped}"'


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Yield `items` under a progress bar, which is drawn only on a terminal."""
    text, is_hidden = markup.escape(description), not console.is_terminal
    return progress.track(items, text, total, console=console, transient=True, disable=is_hidden)
