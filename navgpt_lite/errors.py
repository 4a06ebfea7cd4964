"""The one error that a user can act on."""

import re

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Keep a file's name or a model's words from steering the terminal."""
    return _UNPRINTABLE.sub("?", text)


class UserError(Exception):
    """A mistake in the input. The message names the file or key, the cause and the next step."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))
