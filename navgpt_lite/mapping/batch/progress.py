"""How much ground is mapped and how long the rest will take, in lines that suit a log too."""

import time
from datetime import timedelta

from navgpt_lite.terminal import log

LEAST_PAUSE_S = 5
PAUSE_SHARE = 1 / 50  # of the time so far, so that a long run logs some hundreds of lines


class Progress:
    def __init__(self, total: float, unit: str) -> None:
        self.total, self.unit = total, unit
        self.done = self._drawn = 0.0
        self._started = self._said = time.monotonic()

    def advance(self, area: float, was_kept: bool) -> None:
        self.done += area
        if was_kept:
            return
        self._drawn += area
        now = time.monotonic()
        elapsed = now - self._started
        if now - self._said >= max(LEAST_PAUSE_S, PAUSE_SHARE * elapsed):
            self._said = now
            left = timedelta(seconds=round(elapsed * (self.total - self.done) / self._drawn))
            log.info(f"Mapped {self.done:,.2f} of {self.total:,.2f} {self.unit}, {left} left.")
