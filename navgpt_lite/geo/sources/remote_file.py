"""A cloud-optimized GeoTIFF at a URL, of which GDAL fetches only the ranges that are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import rasterio
import requests
from rasterio.errors import RasterioError

from navgpt_lite.errors import UserError
from navgpt_lite.geo.raster import gdal_reading
from navgpt_lite.geo.sources import web
from navgpt_lite.geo.sources.raster_file import RasterFile


class RemoteFile(RasterFile):
    is_file = False
    driver = "GTiff"  # other formats can name further files and hosts

    def __init__(self, url: str, bands: tuple[int, ...] | None) -> None:
        self.name, self.location = web.name_of(url), f"/vsicurl/{url}"
        self._where = f"{self.name} at {web.host_of(url)}"
        self._version = repr((web.digest(url), self._probe(url)))
        with self._reading():
            raster = self._raster()
        self._describe(raster, bands)

    def _probe(self, url: str) -> list[str | None]:
        """Return what the server says of the file's version, having checked that it can be read."""
        try:
            with web.session() as session:
                reply = web.get(session, url, headers={"Range": "bytes=0-0"}, stream=True)
                reply.close()
        except requests.RequestException as error:
            fault = type(error).__name__  # its text holds the URL
        else:
            if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
                return list(map(reply.headers.get, ("ETag", "Last-Modified", "Content-Range")))
            fault = "it is not served in ranges" if reply.ok else f"HTTP {reply.status_code}"
        raise UserError(
            f"{self._where} cannot be read ({fault}). Check the URL and its key, or download the "
            "file. A service's URL has {z}, {x} and {y}, or LAYERS=."
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        options = {
            "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
            "GDAL_HTTP_MAX_RETRY": web.ATTEMPTS - 1,
            "GDAL_HTTP_RETRY_DELAY": web.FIRST_WAIT_S,
            "GDAL_HTTP_CONNECTTIMEOUT": web.TIMEOUT_S,
            "GDAL_HTTP_LOW_SPEED_TIME": web.TIMEOUT_S,
            "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
            "GDAL_HTTP_USERAGENT": web.USER_AGENT,
            "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/",  # or a changed file is read as it was
        }
        with gdal_reading(self.name), rasterio.Env(**options), web.unlogged():
            try:
                yield
            except RasterioError:  # its text holds the URL
                raise UserError(
                    f"{self._where} is not a whole GeoTIFF, or its server stopped answering. "
                    "Check the URL and its key, and run again."
                ) from None
