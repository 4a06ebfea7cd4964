"""One request to a service, and its place in the cache."""

import hashlib
import html
import io
import re
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

import requests
from PIL import Image

from navgpt_lite.files import cache_folder, replacing
from navgpt_lite.geo.sources import web

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF")
MAX_QUOTED = 300

_EXCEPTION = re.compile(
    r"<(?:\w+:)?(?:ServiceException|ExceptionText)\b[^>]*>(?:\s*<!\[CDATA\[)?([^<]*)"
)


@dataclass(frozen=True)
class Piece:
    service: str = field(repr=False)  # its URL
    url: str = field(repr=False)
    x: int  # where the picture lies in a tile
    y: int
    size_px: int

    @property
    def file(self) -> Path:
        return cache_folder() / "imagery" / self._name

    def picture(self) -> Image.Image | None:
        """Return the cached picture as RGBA, or None if there is none."""
        try:
            with Image.open(self.file, formats=FORMATS) as picture:
                return picture.convert("RGBA").resize((self.size_px, self.size_px))
        except FileNotFoundError:
            return None

    def request(self, session: requests.Session) -> bytes | str | None:
        """Return the picture, or why the request failed, or None if the service has none."""
        try:
            reply = web.get(session, self.url)
        except requests.RequestException as error:
            return type(error).__name__  # its text holds the URL
        if reply.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.NO_CONTENT):
            return None
        if reply.status_code != HTTPStatus.OK:
            return f"HTTP {reply.status_code}{self._complaint(reply)}"
        try:
            Image.open(io.BytesIO(reply.content), formats=FORMATS).load()
        except (OSError, SyntaxError, Image.DecompressionBombError):
            return f"the reply is not a whole image{self._complaint(reply)}"
        return reply.content

    def keep(self, picture: bytes) -> None:
        """Cache a picture, unless the service has given the same bytes for another place.

        No two places look alike, so that is its way to say "no imagery here". For each picture
        there is a note of the piece that first had it, whose copy is then removed too.
        """
        note = self.file.parent / "seen" / hashlib.sha256(picture).hexdigest()
        if not note.exists():
            with replacing(note) as draft:
                draft.write_text(self.file.name)
        first = self.file.with_name(note.read_text())
        if first == self.file:
            with replacing(self.file) as draft:
                draft.write_bytes(picture)
        else:
            first.unlink(missing_ok=True)
            with replacing(note) as draft:
                draft.write_text("many")

    @cached_property
    def _name(self) -> str:
        return f"{web.digest(self.service)[:16]}/{web.digest(self.url)}"

    def _complaint(self, reply: requests.Response) -> str:
        """Return what a WMS or WMTS says is wrong, which it may do with status 200."""
        found = _EXCEPTION.search(reply.content.decode(errors="replace"))
        words = " ".join(html.unescape(found[1]).replace("]]>", "").split()) if found else ""
        return words and f": {web.redact(words, self.url)[:MAX_QUOTED]}"
