"""Requests to a server whose URL may hold a key, which must reach no file, message or log."""

import hashlib
import io
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import TypeGuard
from urllib.parse import parse_qs, parse_qsl, quote, quote_plus, unquote, urlencode, urlsplit

import requests
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from navgpt_lite.errors import UserError
from navgpt_lite.terminal import log

USER_AGENT = f"navgpt_lite/{version('navgpt_lite')}"
ATTEMPTS, TIMEOUT_S = 4, 30
FIRST_WAIT_S = 0.5  # doubles with each attempt
LONG_WAIT_S, MAX_WAIT_S = 3, 300
RETRIED = {408, 429, *range(500, 600)}
BLOCK_BYTES, CACHED_BLOCKS = 256 << 10, 256

# The parameters that say who asks, and not what is asked for.
_CREDENTIAL = re.compile(
    r"(api|access|app|auth|client|licen[cs]e|subscription)?[-_]?(key|token|secret)|auth|jwt|tk"
    r"|password|sig|signature|expires|policy|key-pair-id|(aws|google)access(key)?id"
    r"|x-(amz|goog)-.*|s[etv]|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
_PUBLIC = {"service", "version", "request", "layers", "styles", "format", "crs", "srs", "layer"}
_JOSM_PREFIX = re.compile(r"^(tms|wms|wmts)(\[[\d,]*\])?:")
_QGIS_SOURCE = re.compile(r"([\w:-]+(=[^&]*)?&)*url=http")
_QGIS_PARAMETERS = ("crs", "format", "layers", "styles", "tileMatrixSet")
_is_requesting = ContextVar("is_requesting", default=False)

for _name in ("urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry"):
    logging.getLogger(_name).addFilter(lambda _: not _is_requesting.get())  # they quote URLs


def get(
    url: str,
    is_whole: Callable[[requests.Response], bool] = lambda _: True,
    byte_range: str | None = None,
) -> requests.Response:
    """Return the reply, after trying again if the server is busy or its reply is cut short.

    If it never answers, raise a ConnectionError whose text holds no URL.
    """
    headers = {"User-Agent": USER_AGENT}
    if byte_range:
        headers |= {"Range": byte_range, "Accept-Encoding": "identity"}
    for attempt in range(1, ATTEMPTS + 1):
        asked_s, token = 0.0, _is_requesting.set(True)
        try:
            session = _session(os.getpid())
            reply = session.get(url, headers=headers, timeout=TIMEOUT_S, stream=bool(byte_range))
            if (reply.status_code not in RETRIED and is_whole(reply)) or attempt == ATTEMPTS:
                return reply
            with suppress(InvalidHeader):
                asked_s = Retry().parse_retry_after(reply.headers.get("Retry-After", "0"))
        except requests.RequestException as error:
            fault = type(error).__name__
        finally:
            _is_requesting.reset(token)
        if asked_s > MAX_WAIT_S:
            raise UserError(
                f"{host_of(url)} asks for a pause of {asked_s / 60:,.0f} minutes. Run again after "
                "that: what arrived is kept."
            )
        if asked_s >= LONG_WAIT_S:
            log.warning(f"Waiting {asked_s:.0f} s, as the server asks.")
        if attempt < ATTEMPTS:
            time.sleep(asked_s or FIRST_WAIT_S * 2 ** (attempt - 1))
    raise ConnectionError(fault)


@lru_cache(1)
def _session(_process: int) -> requests.Session:
    return requests.Session()


def get_range(url: str, first: int, last: int) -> requests.Response:
    """Return the reply that holds these bytes of a file, both included."""

    def is_whole(reply: requests.Response) -> bool:
        return reply.status_code != 206 or len(reply.content) > last - first

    try:
        with get(url, is_whole, f"bytes={first}-{last}") as reply:
            if reply.status_code == 206 and is_whole(reply):
                return reply
        fault = "it is not served in ranges" if reply.ok else f"HTTP {reply.status_code}"
    except ConnectionError as error:
        fault = str(error)
    raise UserError(
        f"{name_of(url)} at {host_of(url)} cannot be read ({fault}). If the server is busy, run "
        "again later: finished work is kept. Otherwise check the URL and its key, or download the "
        "file. A service's URL has {z}, {x} and {y}, or LAYERS=."
    )


class RangeFile(io.RawIOBase):
    """A file on a server, for GDAL. GDAL cannot pass an exception on, so it goes to `errors`."""

    def __init__(self, url: str, size: int, version: str, errors: list[BaseException]) -> None:
        self.url, self.size, self.version, self.errors, self.at = url, size, version, errors, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.at = offset + (0, self.at, self.size)[whence]
        return self.at

    def read(self, size: int = -1) -> bytes:
        first, end = self.at - self.at % BLOCK_BYTES, min(self.at + size, self.size)
        starts = range(first, end, BLOCK_BYTES) if not self.errors else ()
        try:
            blocks = b"".join(_block(self.url, at, self.size, self.version) for at in starts)
        except BaseException as error:
            self.errors.append(error)
            return b""
        data = blocks[self.at - first : end - first]
        self.at += len(data)
        return data


@lru_cache(CACHED_BLOCKS)
def _block(url: str, start: int, size: int, _version: str) -> bytes:
    return get_range(url, start, min(start + BLOCK_BYTES, size) - 1).content


def plain_url(pasted: str) -> str:
    """Return the URL within an entry of JOSM's imagery list, or a layer's source in QGIS."""
    url = _JOSM_PREFIX.sub("", pasted.strip())
    if _QGIS_SOURCE.match(url):
        fields = parse_qs(url.replace("+", "%2B"))
        url = fields["url"][0].rstrip("?&")
        if "layers" in fields:
            named = {name: ",".join(fields[name]) for name in _QGIS_PARAMETERS if name in fields}
            url += ("&" if "?" in url else "?") + urlencode(named)
    return re.sub(r"(?i)%7B([\w-]+)%7D", r"{\1}", url)


def is_url(image: object) -> TypeGuard[str]:
    """Say whether an image is named by a URL, and refuse one that cannot be requested."""
    if not (isinstance(image, str) and "://" in plain_url(image)):
        return False
    with suppress(ValueError):
        if urlsplit(plain_url(image)).scheme in ("http", "https"):
            return True
    raise UserError(
        "a service is one http(s) URL, in quotes, and so is a GeoTIFF on a server. "
        "For a file in a bucket, give its https address, signed if it is private."
    )


def host_of(url: str) -> str:
    return urlsplit(plain_url(url)).hostname or "the server"


def name_of(url: str) -> str:
    """Return the name of the file at a URL. Without a suffix, the last part could be a key."""
    path = PurePosixPath(unquote(urlsplit(url).path))
    return path.name if path.suffix.lower() in (".tif", ".tiff") else f"{host_of(url)}.tif"


def digest(url: str) -> str:
    """Return a name for what a URL asks for, which stays the same when its key is renewed."""
    parts = urlsplit(url)
    query = [pair for pair in parse_qsl(parts.query, True) if not _CREDENTIAL.fullmatch(pair[0])]
    place = parts.netloc.rpartition("@")[2], parts.path, query
    return hashlib.sha256(repr(place).encode()).hexdigest()


def redact(text: str, url: str) -> str:
    """Return a server's words without any part of `url` that could be a key."""
    parts = urlsplit(url)
    values = [value for name, value in parse_qsl(parts.query) if name.lower() not in _PUBLIC]
    values += map(unquote, [*parts.path.split("/"), parts.username or "", parts.password or ""])
    forms = {form for value in values for form in (value, quote(value), quote_plus(value))}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "...") if len(form) > 3 else text  # no key is so short
    return text
