"""Running jobs on every core that this process may use."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import starmap
from typing import Any, TypeVar

T = TypeVar("T")


def run_jobs(work: Callable[..., T], jobs: Sequence[tuple[Any, ...]]) -> Iterator[T]:
    """Yield `work(*job)` for each job, in order, holding only a few results at a time."""
    linux = sys.platform == "linux"
    workers = min(len(jobs), len(os.sched_getaffinity(0)) if linux else os.cpu_count() or 1)
    if workers <= 1:
        yield from starmap(work, jobs)
        return
    # Forked workers start at once, and need no `if __name__ == "__main__"` in the caller's script.
    context = multiprocessing.get_context("fork" if linux else "spawn")
    ignore_interrupts = signal.SIGINT, signal.SIG_IGN  # Ctrl-C is for the parent to handle
    with ProcessPoolExecutor(workers, context, signal.signal, ignore_interrupts) as pool:
        running: deque[Future[T]] = deque()
        for job in jobs:
            running.append(pool.submit(work, *job))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
