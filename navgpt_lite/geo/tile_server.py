"""Fetching pictures from an XYZ or WMS service, with a cache and a limit on retries.

The URL may hold a key. So it appears in no message, and the cache knows it only by a digest.
"""

import hashlib
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import requests
from PIL import Image
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from navgpt_lite.errors import UserError
from navgpt_lite.files import cache_folder, replacing
from navgpt_lite.geo.pairing import Paths
from navgpt_lite.terminal import log, track

WORLD_M = 40_075_016.685_578_49  # the side of Web Mercator's square
XYZ_PX = 256
CONNECTIONS = 4
ATTEMPTS = 4
FIRST_WAIT_S = 0.5  # doubles with each attempt
MAX_WAIT_S = 60
TIMEOUT_S = 30
RETRIED = (408, 429, 500, 502, 503, 504)
HOPELESS_FAILURES = 12  # in a row, with no success before them


@dataclass(frozen=True)
class Piece:
    """One request, and where its picture lies in a tile."""

    url: str = field(repr=False)
    x: int
    y: int
    size_px: int

    @property
    def file(self) -> Path:
        return cache_folder() / "imagery" / hashlib.sha256(self.url.encode()).hexdigest()


@dataclass(frozen=True)
class TileServer:
    url: str = field(repr=False)

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or "the service"

    def pieces(self, zoom: int, x: int, y: int, size_px: int) -> list[Piece]:
        """Return the requests for a square of the world's pixels at `zoom`."""
        if "{z}" not in self.url:
            return [Piece(self._get_map(zoom, x, y, size_px), 0, 0, size_px)]
        columns, rows = (range(at // XYZ_PX, (at + size_px - 1) // XYZ_PX + 1) for at in (x, y))
        pieces = []
        for column, row in product(columns, rows):
            url = self.url
            for name, value in {"z": zoom, "x": column, "y": row, "-y": 2**zoom - 1 - row}.items():
                url = url.replace(f"{{{name}}}", str(value))
            pieces.append(Piece(url, column * XYZ_PX - x, row * XYZ_PX - y, XYZ_PX))
        return pieces

    def fetch(self, pieces: Sequence[Piece]) -> None:
        """Bring pieces into the cache. One that fails stays out of it."""
        unique = {piece.url: piece for piece in pieces}
        needed = [piece for piece in unique.values() if not piece.file.exists()]
        successes, failures = len(unique) - len(needed), []
        log.info(f"{len(needed):,} requests to {self.host}; {successes:,} more are cached.")
        retry = Retry(
            ATTEMPTS - 1,
            status_forcelist=RETRIED,
            backoff_factor=FIRST_WAIT_S,
            raise_on_status=False,
            retry_after_max=MAX_WAIT_S,
        )
        with requests.Session() as session, ThreadPoolExecutor(CONNECTIONS) as pool:
            session.mount(urlsplit(self.url).scheme + "://", HTTPAdapter(max_retries=retry))
            try:
                faults = pool.map(lambda piece: _download(session, piece), needed)
                for fault in track(faults, "Downloading", len(needed)):
                    failures += [fault] if fault else []
                    successes += not fault
                    if len(failures) >= HOPELESS_FAILURES + successes:
                        break
            finally:
                pool.shutdown(cancel_futures=True)
        if len(failures) > successes:
            raise UserError(
                f"{len(failures):,} requests to {self.host} failed ({failures[-1]}). Check the "
                "URL, its key, and that the service has this place at this --resolution. What "
                "arrived is cached, so running again resumes."
            )
        if failures:
            log.warning(
                f"{len(failures):,} requests failed ({failures[-1]}), and their tiles are left "
                "out. Run again to retry them."
            )

    def _get_map(self, zoom: int, x: int, y: int, size_px: int) -> str:
        parts = urlsplit(self.url)
        given = parse_qsl(parts.query, keep_blank_values=True)
        defaults = {"SERVICE": "WMS", "VERSION": "1.3.0", "STYLES": "", "FORMAT": "image/jpeg"}
        named = defaults | {key.upper(): value for key, value in given}
        pixel_m = WORLD_M / (XYZ_PX << zoom)
        west, north = x * pixel_m - WORLD_M / 2, WORLD_M / 2 - y * pixel_m
        box = west, north - size_px * pixel_m, west + size_px * pixel_m, north
        ours = {key: named[key] for key in defaults} | {
            "REQUEST": "GetMap",
            "CRS" if named["VERSION"] >= "1.3" else "SRS": "EPSG:3857",
            "BBOX": ",".join(f"{side:.4f}" for side in box),
            "WIDTH": str(size_px),
            "HEIGHT": str(size_px),
        }
        theirs = [pair for pair in given if pair[0].upper() not in (*ours, "CRS", "SRS")]
        return parts._replace(query=urlencode([*theirs, *ours.items()])).geturl()


def find_server(images: Paths) -> TileServer | None:
    """Return the service that `images` names, or None if it names files."""
    names = [str(images)] if isinstance(images, str | Path) else [str(name) for name in images]
    if not any("://" in name for name in names):
        return None
    url = names[0]
    xyz = "{z}" in url and "{x}" in url and ("{y}" in url or "{-y}" in url)
    try:
        is_web = urlsplit(url).scheme in ("http", "https")
    except ValueError:
        is_web = False
    if len(names) > 1 or not is_web or not (xyz or "layers=" in url.lower()):
        raise UserError(
            "a service is one http(s) URL, in quotes: XYZ with {z}, {x} and {y}, or WMS with "
            "LAYERS=. Download single images first."
        )
    return TileServer(url)


def assemble(pieces: Sequence[Piece], size_px: int) -> Image.Image:
    """Lay cached pieces out as one tile."""
    tile = Image.new("RGBA", (size_px, size_px))
    for piece in pieces:
        with Image.open(piece.file) as picture:
            tile.paste(picture.convert("RGBA").resize((piece.size_px,) * 2), (piece.x, piece.y))
    return tile


def _download(session: requests.Session, piece: Piece) -> str | None:
    """Cache one piece, or return why not."""
    try:
        reply = session.get(piece.url, timeout=TIMEOUT_S, headers={"User-Agent": "navgpt_lite"})
        if reply.status_code != requests.codes.ok:
            return f"HTTP {reply.status_code}"
        Image.open(io.BytesIO(reply.content)).load()
    except requests.RequestException as error:
        return type(error).__name__  # its text holds the URL
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return "the reply is not a whole image"  # WMS reports its errors with status 200
    with replacing(piece.file) as draft:
        draft.write_bytes(reply.content)
    return None
