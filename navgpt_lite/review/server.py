"""The page's server. It answers only this machine's browser, under an address with a token."""

import asyncio
import io
import re
import secrets
import signal
import socket
import warnings
from contextlib import suppress
from functools import cache, partial

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Response
from nicegui import app, ui
from PIL import Image
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from navgpt_lite.errors import UserError
from navgpt_lite.review.page import ZOOMS, Page
from navgpt_lite.review.review import Review

OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")  # any port, for a tunnel
# The page loads nothing from elsewhere, and no other page may frame it.
POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
WRITE_EVERY_S = 0.5
BUSY_S = 30  # a server that does not answer for this long makes the page reload
TILE_PX, BACKGROUND = 256, 24  # Leaflet's tiles, and the grey where there is no imagery


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise UserError(f"--port {port} cannot be used ({error}). Leave it out.") from None


def serve(review: Review, listening: socket.socket, token: str) -> None:
    """Serve under /TOKEN/ until Ctrl-C or SIGTERM.

    The token is not a cookie, which the browser would also send to other users' local servers.
    """
    site = FastAPI(openapi_url=None)
    reader = cache(lambda scene, zoom: scene.reduced(2.0**-zoom))

    @app.get("/imagery/{district}/{zoom}/{x}/{y}")
    def imagery(district: int, zoom: int, x: int, y: int) -> Response:
        scene = review.districts[district % len(review.districts)].scene
        side_px = max(scene.width, scene.height) * 2.0**zoom if zoom in ZOOMS else 0
        if not 0 <= min(x, y) <= max(x, y) * TILE_PX < side_px:
            raise HTTPException(404)
        box = x * TILE_PX, y * TILE_PX, (x + 1) * TILE_PX, (y + 1) * TILE_PX
        try:
            pixels, valid_mask = reader(scene, zoom)(box, [])
        except UserError as error:  # a service has stopped answering
            review.status = str(error)
            raise HTTPException(502) from None
        picture = io.BytesIO()
        shown = np.where(valid_mask[..., None], pixels, BACKGROUND)
        Image.fromarray(shown).save(picture, "JPEG", quality=92, subsampling=0)
        return Response(picture.getvalue(), media_type="image/jpeg")

    @ui.page("/", title="navgpt-lite review", dark=True)
    def page(district: int = 0) -> None:
        Page(review, district % len(review.districts))

    async def write() -> None:
        try:
            await asyncio.to_thread(review.write)
            review.fault = ""
        except Exception as error:  # whatever it is, the page must not look as if all is well
            review.fault = f"Your decisions are saved, but not yet written: {error}"

    app.timer(WRITE_EVERY_S, write)
    app.on_shutdown(lambda: setattr(review, "is_stopping", True))
    ui.run_with(site, mount_path=f"/{token}", reconnect_timeout=BUSY_S, show_welcome_message=False)
    guarded = partial(_guarded, site, token)
    config = uvicorn.Config(
        guarded, interface="asgi3", log_level="warning", timeout_graceful_shutdown=1
    )
    warnings.filterwarnings("ignore", module="nicegui")  # it touches torch's deprecated names
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listening])


async def _guarded(site: ASGIApp, token: str, scope: Scope, receive: Receive, send: Send) -> None:
    async def send_with_policy(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"content-security-policy", POLICY)]
        await send(message)

    if scope["type"] != "lifespan" and not _is_own(scope, token):
        refusal = PlainTextResponse("Open the whole address that navgpt-lite review printed.", 403)
        site = refusal if scope["type"] == "http" else WebSocketClose()
    await site(scope, receive, send_with_policy)


def _is_own(scope: Scope, token: str) -> bool:
    """Another site may link to the page, but may not load any of it."""
    headers = Headers(scope=scope)
    host, given = headers.get("host", ""), scope["path"].lstrip("/").partition("/")[0]
    is_link = headers.get("sec-fetch-dest") == "document"
    return (
        secrets.compare_digest(given.encode(errors="replace"), token.encode())
        and OWN_HOST.fullmatch(host) is not None
        and headers.get("origin", f"http://{host}") == f"http://{host}"
        and (is_link or headers.get("sec-fetch-site", "none") in ("none", "same-origin"))
    )
