"""An XYZ, WMTS, WMS or ArcGIS service, read as one image. Its cache holds no URL or key."""

import copy
import hashlib
import html
import io
import math
import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import shapely
from affine import Affine
from PIL import Image
from rasterio.crs import CRS, epsg_treats_as_latlong, epsg_treats_as_northingeasting

from navgpt_lite.errors import UserError
from navgpt_lite.files import cache_folder, replacing
from navgpt_lite.imagery import web
from navgpt_lite.imagery.crs import LONLAT, WEB_MERCATOR, WORLD_M, Grid, parse_crs, world_grid
from navgpt_lite.imagery.patch import Box, Patch, box_around, corners, moved, squares
from navgpt_lite.imagery.raster import MAX_ZOOM, Source
from navgpt_lite.terminal import log, track

T = TypeVar("T")

XYZ_PX, WMS_PX = 256, 512
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF")
MAX_LATITUDE = 85
MAX_ENLARGEMENT = 1.2  # a zoom level this much coarser than wanted is still sharp enough
MAX_FALLBACK = 3  # and one this much coarser is used where there is nothing sharper
SURROUNDINGS_PX = 4096  # windows reach beyond the area
MAX_REQUESTS, MAX_PROBES, CONNECTIONS = 1_000_000, 200, 4
MAX_EXCESS_FAILURES = 16  # requests stop at this many more failures than pictures
MAX_GAPS = 500  # or after this many replies without a picture
REFUSALS = ("HTTP 400", "HTTP 403")  # as for a bad key, but also beyond the coverage

_SUBDOMAIN = re.compile(r"\{(?:s|(\w)-\w|switch:([^,}]+)[^}]*)\}")  # {s}, {a-c} or {switch:a,b}
_PLACEHOLDER = re.compile(r"\{([-\w@!+]+)\}")
# Other programs' placeholders, as ours or as their values.
_SPELLINGS = {
    "{z}": ("z", "zoom", "tilematrix", "level"),
    "{x}": ("x", "tilecol", "col"),
    "{y}": ("y", "tilerow", "row"),
    "{-y}": ("-y", "ty"),
    "{quadkey}": ("quadkey", "q", "u"),
    "{bbox}": ("bbox", "bbox-epsg-3857"),
    "EPSG:3857": ("proj",),
    "3857": ("wkid",),
    "default": ("style",),
    "": ("r", "ratio", "@2x"),
}
_FORMS = ("z x y", "z x -y", "quadkey", "bbox", "bbox width height")  # the sets that place a tile
_ARCGIS = re.compile(r"/(?:(MapServer|ImageServer)/?|MapServer/export|exportImage)(?=\?|$)")
_SERVICE = re.compile(r"(?i)\{.+\}|[?&](layers=|tilematrixset=|service=wmt?s)|capabilities\.xml")
_MERCATOR_CODES = ("3857", "900913", "102100", "102113", "3785")
_EXCEPTION = re.compile(r"<(?:\w+:)?(?:ServiceException|ExceptionText)\b[^>]*>([^<]*)")


class NoImagery(UserError):
    """A service has, or gives, no picture of the area at one zoom level."""


def is_service(image: Path | str) -> bool:
    url = web.is_url(image) and web.plain_url(image)
    return bool(url and (_SERVICE.search(url) or _ARCGIS.search(url)))


def url_template(pasted: str) -> str:
    """Return a URL in which only the placeholders for a picture's place are left to fill."""
    ours = {name: text for text, names in _SPELLINGS.items() for name in names}
    url = _SUBDOMAIN.sub(lambda match: match[1] or match[2] or "a", web.plain_url(pasted))
    url = _PLACEHOLDER.sub(lambda match: ours.get(match[1].lower(), match[0]), url)
    if not re.search(r"\{(x|quadkey)\}", url):
        url = _as_request(url)
    if set(_PLACEHOLDER.findall(url)) not in [set(form.split()) for form in _FORMS]:
        raise UserError(
            "a service is one http(s) URL, in quotes: XYZ with {z}, {x} and {y} or {quadkey}, WMS "
            "with LAYERS=, WMTS with LAYER= and TILEMATRIXSET=, or an ArcGIS MapServer or "
            "ImageServer. Fill in anything else that is in braces, such as its key."
        )
    code = re.search(r"(?i)EPSG(?:\W|_|%3A)*(\d{4,6})", url)
    if "{z}" in url and code and code[1] not in _MERCATOR_CODES:
        raise UserError(
            f"the tiles of {web.host_of(url)} are in EPSG:{code[1]}, and only tiles in Web "
            "Mercator can be placed. Give the service's EPSG:3857 tiles, or its WMS."
        )
    return url


def _as_request(url: str) -> str:
    """Return the template of a request for a picture, given any URL of an ArcGIS, WMTS or WMS."""
    given, dropped = _parameters(url), {"CRS", "SRS"}
    picture = {"FORMAT": given.get("FORMAT", "image/jpeg")}
    if (arcgis := _ARCGIS.search(url)) and "SERVICE" not in given:
        if kind := arcgis[1]:
            export = "export" if kind == "MapServer" else "exportImage"
            url = _ARCGIS.sub(f"/{kind}/{export}", url, count=1)
        ours = {"f": "image", "format": given.get("FORMAT", "jpg"), "size": "{width},{height}"}
        ours |= {"bbox": "{bbox}", "bboxSR": "3857", "imageSR": "3857"}
    elif "TILEMATRIXSET" in given and (layer := given.get("LAYER") or given.get("LAYERS")):
        ours = {"SERVICE": "WMTS", "VERSION": "1.0.0", "REQUEST": "GetTile", "LAYER": layer}
        ours |= picture | {"STYLE": given.get("STYLE", given.get("STYLES", "default"))}
        name, dropped = given["TILEMATRIXSET"], set()
        level = given.get("TILEMATRIX", f"{name}:" if name.startswith("EPSG:") else "")
        prefix = re.sub(r"(\d+|\{z\})$", "", level)  # GeoServer's levels are as EPSG:3857:17
        ours |= {"TILEMATRIX": prefix + "{z}", "TILEROW": "{y}", "TILECOL": "{x}"}
    elif "LAYERS" in given:
        version = given.get("VERSION", "1.1.1" if "SRS" in given else "1.3.0")
        crs = given.get("CRS") or given.get("SRS") or "EPSG:3857"
        ours = {"SERVICE": "WMS", "VERSION": version, "STYLES": given.get("STYLES", "")} | picture
        ours |= {"REQUEST": "GetMap", "CRS" if version >= "1.3" else "SRS": crs, "BBOX": "{bbox}"}
        ours |= {"WIDTH": "{width}", "HEIGHT": "{height}"}
    else:
        return url
    parts, dropped = urlsplit(url), dropped | set(map(str.upper, ours))
    theirs = [pair for pair in parse_qsl(parts.query, True) if pair[0].upper() not in dropped]
    return parts._replace(query=urlencode([*theirs, *ours.items()], safe="{}:,/")).geturl()


def _parameters(url: str) -> dict[str, str]:
    return {name.upper(): value for name, value in parse_qsl(urlsplit(url).query, True)}


class Service(Source):
    """The coarsest zoom level that is sharp enough, around an area in longitude and latitude.

    `download` and `picture` take boxes of `world`, the grid of the whole level.
    """

    declares_crs = True

    def __init__(
        self, url: str, aoi: shapely.Geometry | None, resolution_m: float, wms_px: int = WMS_PX
    ) -> None:
        self.url, self.name = url_template(url), web.host_of(url)
        if aoi is None:
            raise UserError(f"{self.name} is a service. Say where: --aoi WEST,SOUTH,EAST,NORTH.")
        given = _parameters(self.url) if "{bbox}" in self.url else {}
        code = given.get("CRS") or given.get("SRS") or "3857"
        is_mercator = code.rpartition(":")[2] in _MERCATOR_CODES
        self.crs: CRS = WEB_MERCATOR if is_mercator else parse_crs(code, "the URL's CRS")
        y_first = epsg_treats_as_latlong(self.crs) or epsg_treats_as_northingeasting(self.crs)
        self._is_swapped = y_first and given.get("VERSION", "") >= "1.3"
        _, south, _, north = aoi.bounds
        self._place = Grid(crs=self.crs).from_map(shapely.get_coordinates(aoi), LONLAT)[0]
        if max(-south, north) > MAX_LATITUDE or not np.isfinite(self._place).all():
            raise UserError(
                f"--aoi lies beyond latitude {MAX_LATITUDE} or outside {self.crs}, where "
                f"{self.name} has no pictures. Check that longitude comes first."
            )
        self.aoi, self.wanted_m = aoi, resolution_m
        self.side = wms_px if "{width}" in self.url else XYZ_PX
        self._absent: set[Path] = set()  # cache files for which the service has no picture
        self._served: str | None = None  # a URL that gave a picture
        self._run = time.time_ns()  # tells this run's warnings from another's; 0: it gives none
        zoom_0_m = WORLD_M / XYZ_PX * math.cos(math.radians((south + north) / 2))
        zoom = math.ceil(math.log2(zoom_0_m / resolution_m / MAX_ENLARGEMENT))
        zoom = min(max(zoom, 0), MAX_ZOOM)
        # Another CRS has no levels, so it is asked for the very resolution.
        self._set_level(zoom, zoom_0_m / 2**zoom if is_mercator else resolution_m)

    def _set_level(self, zoom: int, resolution_m: float) -> None:
        self.zoom, self.resolution_m = zoom, resolution_m
        self._has_fallback = zoom and 2 * resolution_m <= MAX_FALLBACK * self.wanted_m
        pixels = world_grid(XYZ_PX << zoom).transform
        if self.crs != WEB_MERCATOR:
            across_m, down_m = Grid(crs=self.crs).pixel_m(self._place)  # of a unit of the CRS
            pixels = Affine.scale(resolution_m / across_m, -resolution_m / down_m)
        self.world = Grid(pixels, self.crs, self._place[0])
        self._area = self.world.shape_from_grid(self.aoi, Grid(crs=LONLAT))
        left, top, right, bottom = box_around(shapely.get_coordinates(self._area), SURROUNDINGS_PX)
        if self.crs == WEB_MERCATOR:
            top, bottom = max(top, 0), min(bottom, XYZ_PX << zoom)
        self._corner, self.size = (left, top), (right - left, bottom - top)
        self.grid, self.version = self.world.moved(left, top), f"{web.digest(self.url)} {pixels!r}"

    def _zoomed_out(self, steps: int) -> Self:
        level = copy.copy(self)
        level._set_level(self.zoom - steps, self.resolution_m * 2**steps)
        return level

    def coarser(self, factor: float) -> Self:
        level = self._zoomed_out(steps := min(int(math.log2(max(factor, 1))), self.zoom))
        level._run = 0 if steps else self._run  # the gaps in an overlay are not worth a warning
        return level

    def at_sharpest_zoom(self, use: Callable[[Self], T]) -> T:
        """Return what `use` makes of this level or, while it finds no imagery, of a coarser one."""
        try:
            return use(self)
        except NoImagery:
            if not self._has_fallback:
                raise
        self._warn_of_gap("the area")
        return self._zoomed_out(1).at_sharpest_zoom(use)

    def _warn_of_gap(self, where: str) -> None:
        gap = f"{self.name} gives no imagery at zoom {self.zoom} for {where}"
        coarser = f"so zoom {self.zoom - 1} is tried, at {2 * self.resolution_m:.2g} m a pixel"
        _warn_once(f"{gap}, {coarser if self._has_fallback else 'which is left out'}.", self._run)

    def read(self, box: Box) -> Patch:
        pixels = np.array(self._filled(moved(box, *self._corner)))
        return Patch(pixels[..., :3], pixels[..., 3] > 0, pixels[..., 3] > 0)

    def _filled(self, box: Box) -> Image.Image:
        """Fetch a box. Tiles of the area that have no imagery are taken from a coarser level."""
        if faults := self._fetch(tiles := list(squares(box, self.side))):
            raise self._error(faults)
        whole = self.picture(box)
        for tile in tiles:
            if not self._is_cached(tile) and self._area.intersects(shapely.box(*tile)):
                self._warn_of_gap("part of the area")
                if self._has_fallback:
                    part = self._zoomed_out(1)._filled(box_around(corners(tile) / 2))
                    whole.paste(part.resize((self.side,) * 2), moved(tile, -box[0], -box[1]))
        return whole

    def picture(self, box: Box) -> Image.Image:
        """Return what the cache has of a box, as RGBA."""
        whole = Image.new("RGBA", (box[2] - box[0], box[3] - box[1]))
        for tile in squares(box, self.side):
            with suppress(FileNotFoundError), Image.open(self._file(tile), formats=FORMATS) as part:
                pixels = part.convert("RGBA").resize((self.side, self.side))
                whole.paste(pixels, moved(tile, -box[0], -box[1]))
        return whole

    def checked(self) -> Self:
        """Refuse too large an area, and a level that shows nothing of it."""
        self._check_size(self._area.area, "Give a smaller --aoi.")
        low, high = np.reshape(self._area.bounds, (2, 2))
        points = np.random.default_rng(0).uniform(low, high, (100 * MAX_PROBES, 2))
        inside = points[shapely.contains_xy(self._area, *points.T)][:MAX_PROBES]
        points = np.vstack([self._area.representative_point().coords, inside]).astype(int).tolist()
        tiles = [*dict.fromkeys(next(squares((x, y, x + 1, y + 1), self.side)) for x, y in points)]
        # It takes two pictures to tell a placeholder, so an area of one tile needs its neighbour.
        faults = self._fetch(tiles if tiles[1:] else [*tiles, moved(tiles[0], self.side, 0)], 2)
        if not (served := next(filter(self._is_cached, tiles), None)):
            raise self._error(faults)
        self._served = self._url(served)
        return self

    def download(self, boxes: Sequence[Box]) -> list[bool]:
        """Cache the pictures of many boxes, and say which are whole. A few failures only warn."""
        area = sum((right - left) * (bottom - top) for left, top, right, bottom in boxes)
        self._check_size(area, "Lower --max-tiles or --tile-size.")
        tiles = list(dict.fromkeys(tile for box in boxes for tile in squares(box, self.side)))
        random.shuffle(tiles)  # so that a gap on one side does not look like a dead service
        faults = self._fetch(tiles, is_bulk=True)
        cached = set(filter(self._is_cached, tiles))
        if len(faults) > len(cached) or (tiles and not cached):
            raise self._error(faults)
        if faults:
            log.warning(f"{len(faults):,} requests failed ({faults[-1]}). Run again to retry them.")
        return [cached.issuperset(squares(box, self.side)) for box in boxes]

    def _fetch(self, tiles: list[Box], enough: float = np.inf, is_bulk: bool = False) -> list[str]:
        """Cache the tiles that the service has, or `enough` of them. Return why any failed."""
        needed = [t for t in tiles if not self._is_cached(t)]
        pictures, faults = len(tiles) - len(needed), list[str]()
        if is_bulk:
            log.info(f"{len(needed):,} requests to {self.name}; {pictures:,} more are cached.")
        needed = [tile for tile in needed if self._file(tile) not in self._absent]
        if not needed or pictures >= enough:
            return faults
        with ThreadPool(CONNECTIONS) as pool:  # of daemons, so Ctrl-C does not wait for a server
            replies = pool.imap_unordered(lambda tile: (tile, self._ask(tile)), needed)
            shown = track(replies, "Downloading", len(needed)) if is_bulk else replies
            for count, (tile, reply) in enumerate(shown):
                if isinstance(reply, str):
                    faults.append(reply)
                elif reply and _cache(self._file(tile), reply):
                    pictures, self._served = pictures + 1, self._url(tile)
                else:
                    self._absent.add(self._file(tile))
                # Many requests outlive a few failures, and a probe outlives a few refusals.
                is_patient = is_bulk or all(fault.startswith(REFUSALS) for fault in faults)
                max_faults = MAX_EXCESS_FAILURES + pictures if is_patient else 0
                is_empty = is_bulk and count >= MAX_GAPS and pictures < 2  # or a placeholder
                if is_empty or pictures >= enough or len(faults) > max_faults:
                    break
        return faults

    def _ask(self, tile: Box) -> bytes | str | None:
        """Request a tile. A refusal means no imagery if the key still gets another picture."""
        reply = _request(self._url(tile))
        if self._served and isinstance(reply, str) and reply.startswith(REFUSALS):
            return None if isinstance(_request(self._served), bytes) else reply
        return reply

    def _url(self, tile: Box) -> str:
        left, top, side = tile[0], tile[1], self.side
        if self.crs == WEB_MERCATOR:
            left %= XYZ_PX << self.zoom  # across the antimeridian
        ends = self.world.transform @ (left, top + side), self.world.transform @ (left + side, top)
        edges = [edge for end in ends for edge in (end[::-1] if self._is_swapped else end)]
        x, y, bits = left // side, top // side, reversed(range(self.zoom))
        values = {"z": self.zoom, "x": x, "y": y, "-y": 2**self.zoom - 1 - y}
        quadkey = "".join(str((x >> bit & 1) + 2 * (y >> bit & 1)) for bit in bits)
        bbox = ",".join(f"{edge:.{10 if self.crs.is_geographic else 4}f}" for edge in edges)
        named = values | {"quadkey": quadkey, "bbox": bbox, "width": side, "height": side}
        return _PLACEHOLDER.sub(lambda match: str(named[match[1]]), self.url)

    def _file(self, tile: Box) -> Path:
        return cache_folder() / "imagery" / web.digest(self.url)[:16] / web.digest(self._url(tile))

    def _is_cached(self, tile: Box) -> bool:
        return self._file(tile).exists()

    def _check_size(self, area_px: float, advice: str) -> None:
        if (count := area_px / self.side**2) > MAX_REQUESTS:
            raise UserError(
                f"{self.name} would get about {count:,.0f} requests, and the limit is "
                f"{MAX_REQUESTS:,}. {advice}"
            )

    def _error(self, faults: list[str]) -> UserError:
        cause = faults[-1] if faults else "it answers 404, 204 or always the same picture"
        return (NoImagery if all(fault.startswith(REFUSALS) for fault in faults) else UserError)(
            f"{self.name} gives no imagery here ({cause}). Check the URL, its key, and that the "
            "service has this place at this resolution. Running again resumes from the cache."
        )


@lru_cache
def _warn_once(message: str, run: int) -> None:
    if run:
        log.warning(message)


def _request(url: str) -> bytes | str | None:
    """Return the picture, or why the request failed, or None if the service has none."""
    try:
        reply = web.get(url, lambda reply: reply.status_code != 200 or _is_picture(reply.content))
    except ConnectionError as error:
        return str(error)
    if reply.status_code in (204, 404):
        return None
    if reply.status_code == 200 and _is_picture(reply.content):
        return reply.content
    fault = "the reply is not a whole image" if reply.ok else f"HTTP {reply.status_code}"
    text = re.sub(r"<!\[CDATA\[|\]\]>", "", reply.content.decode(errors="replace"))
    words = " ".join(html.unescape(" ".join(_EXCEPTION.findall(text))).split())  # a WMS explains
    return fault + (words and f": {web.redact(words, url)[:300]}")


def _is_picture(data: bytes) -> bool:
    try:
        Image.open(io.BytesIO(data), formats=FORMATS).load()
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return False
    return True


def _cache(file: Path, picture: bytes) -> bool:
    """Save a picture and return True, unless the service gave the same bytes for another place.

    No two places look alike, so such a picture is a placeholder for "no imagery here". For each
    picture there is a note of the file that first had it, which is then removed too.
    """
    note = file.parent / "seen" / hashlib.sha256(picture).hexdigest()
    first = note.read_text() if note.exists() else file.name
    with replacing(note) as draft:
        draft.write_text(first if first == file.name else "many")
    if first == file.name:
        with replacing(file) as draft:
            draft.write_bytes(picture)
    else:
        file.with_name(first).unlink(missing_ok=True)
    return first == file.name
