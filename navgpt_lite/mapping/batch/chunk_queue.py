"""The chunks of all scenes, drawn ahead by the workers, kept on disk, and handed back in order."""

import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import shapely

from navgpt_lite.mapping.batch.progress import Progress
from navgpt_lite.mapping.batch.workers import Workers
from navgpt_lite.mapping.drawing import Drawing
from navgpt_lite.mapping.mapper import Mapper
from navgpt_lite.mapping.window import Window


@dataclass(frozen=True, eq=False)
class Order:
    """A scene to be drawn."""

    mapper: Mapper
    kept: Path | None  # the folder for its finished chunks
    in_mosaic: bool


@dataclass(frozen=True)
class _Started:
    order: Order
    window: Window
    area_px: float
    wait: Callable[[], Drawing]
    was_kept: bool


class ChunkQueue:
    """Ask for the `orders` in turn. What is left of one that fails is passed over."""

    def __init__(self, workers: Workers, orders: list[Order]) -> None:
        self._workers, self._orders = workers, orders
        self._waiting = ((order, window) for order in orders for window in order.mapper.windows)
        self._started: deque[_Started] = deque()
        self._has_scale = all(order.mapper.scene.pixel_m for order in orders)
        total = sum(self._area(order, order.mapper.scene.footprint.area) for order in orders)
        self._progress = Progress(total, "km²" if self._has_scale else "megapixels")

    def drawings(self, order: Order) -> Iterator[tuple[Window, Drawing]]:
        for _ in order.mapper.windows:
            while (chunk := self._next()).order is not order:
                self._progress.total -= self._area(chunk.order, chunk.area_px)
            drawing = chunk.wait()
            self._progress.advance(self._area(order, chunk.area_px), chunk.was_kept)
            yield chunk.window, drawing

    def remove_kept(self) -> None:
        for folder in {order.kept for order in self._orders if order.kept}:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # another run may have chunks beside these
                folder.parent.rmdir()

    def _next(self) -> _Started:
        while len(self._started) <= self._workers.ahead and (item := next(self._waiting, None)):
            self._started.append(self._start(*item))
        return self._started.popleft()

    def _start(self, order: Order, window: Window) -> _Started:
        chunk = replace(order.mapper.chunk(window), in_mosaic=order.in_mosaic)
        area_px = shapely.clip_by_rect(chunk.area, *window.core).area
        path = order.kept and order.kept / f"{chunk.key(self._workers.fingerprint)}.json"
        if path and (kept := Drawing.load(path)):
            return _Started(order, window, area_px, lambda: kept, was_kept=True)
        wait = self._workers.start(chunk.draw, partial(_keep, path))
        return _Started(order, window, area_px, wait, was_kept=False)

    def _area(self, order: Order, area_px: float) -> float:
        pixel_m = order.mapper.scene.pixel_m
        return area_px * (pixel_m**2 if pixel_m and self._has_scale else 1) / 1e6


def _keep(path: Path | None, drawing: Drawing) -> None:
    if path and not drawing.faults:
        drawing.save(path)
