"""Reports a run as it goes: on the terminal, in metrics.jsonl and to a tracker."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from accelerate import Accelerator
from rich import progress as bars

from navgpt_lite.files import replacing
from navgpt_lite.terminal import console, log
from navgpt_lite.training.schedule import Schedule
from navgpt_lite.training.state import Progress

METRICS = "metrics.jsonl"
SMOOTHED_STEPS = 50
PLAIN_LINE_EVERY_S = 30


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Monitor:
    """Only the main process reports."""

    def __init__(
        self, accelerator: Accelerator, schedule: Schedule, output: Path, progress: Progress
    ) -> None:
        self.accelerator, self.schedule, self.progress = accelerator, schedule, progress
        self.path = output / METRICS
        self.losses: deque[float] = deque(maxlen=SMOOTHED_STEPS)
        self.recent = deque([replace(progress)], maxlen=SMOOTHED_STEPS + 1)
        self.next_line_s = 0.0
        self.bar = bars.Progress(
            bars.BarColumn(bar_width=12),
            bars.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not (console.is_terminal and accelerator.is_main_process),
        )
        self.task = self.bar.add_task("Training", total=1)

    @contextmanager
    def running(self) -> Iterator[None]:
        if self.accelerator.is_main_process:
            self._forget_lost_steps()
        self.accelerator.init_trackers("navgpt_lite")
        try:
            with self.bar:
                yield
        finally:
            for tracker in self.accelerator.trackers:
                tracker.finish()

    def trained(self, loss: float, learning_rate: float) -> None:
        now, then, schedule = self.progress, self.recent[0], self.schedule
        self.recent.append(replace(now))
        self.losses.append(loss)
        seconds = now.seconds - then.seconds
        speed = (now.tokens - then.tokens) / seconds
        left_s = (schedule.steps - now.step) * seconds / (now.step - then.step)
        left_s = max(0, min(left_s, schedule.limit_s - now.seconds))
        line = (
            f"step {now.step:,}/{schedule.steps:,}  loss {sum(self.losses) / len(self.losses):.3f}"
            f"  {speed:,.0f} tokens/s  {clock(left_s)} left"
        )
        done = schedule.share_done(now.step, now.seconds)
        self.bar.update(self.task, completed=done, description=line)
        if not console.is_terminal and now.seconds >= self.next_line_s:
            self.next_line_s = now.seconds + PLAIN_LINE_EVERY_S
            self._say(line)
        self._record(loss=loss, learning_rate=learning_rate, tokens_per_second=round(speed, 1))

    def validated(self, loss: float) -> None:
        best = " (best)" if self.progress.best_step == self.progress.step else ""
        self._say(f"step {self.progress.step:,}  validation loss {loss:.3f}{best}")
        self._record(validation_loss=loss)

    def _say(self, line: str) -> None:
        if self.accelerator.is_main_process:
            console.print(line) if console.is_terminal else log.info(line)

    def _record(self, **values: float) -> None:
        if self.accelerator.is_main_process:
            row = {"step": self.progress.step, "seconds": round(self.progress.seconds, 3), **values}
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
            self.accelerator.log(values, step=self.progress.step)

    def _forget_lost_steps(self) -> None:
        """Drop the rows after the checkpoint, whose steps are about to be taken again."""
        kept = []
        for line in self.path.read_text().splitlines() if self.path.exists() else []:
            try:
                if json.loads(line)["step"] <= self.progress.step:
                    kept.append(line + "\n")
            except ValueError:
                continue  # cut by a kill or a full disk
        with replacing(self.path) as draft:
            draft.write_text("".join(kept))
