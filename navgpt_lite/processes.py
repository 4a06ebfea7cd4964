"""Worker processes, and the settings of any process that runs a model."""

import ctypes
import multiprocessing
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager
from itertools import starmap
from multiprocessing.sharedctypes import Synchronized
from typing import Any, TypeVar

from more_itertools import peekable

from navgpt_lite.errors import UserError

T = TypeVar("T")

MAX_CACHED_KERNELS = 128
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

worker_number = 0  # of this process in its pool


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def process_pool(count: int, advice: str) -> Iterator[Executor]:
    """Yield `count` workers that share the cores, and end with the block or with this process.

    If one is killed, the error gives `advice`. On Linux they are forked, so that they need not
    import the libraries again. If they are to use torch, this process must not have used it yet.
    """
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(count, context, _start_worker, (context.Value("i"), count))
    try:
        yield pool
    except BrokenExecutor:
        cause = "a worker process was killed, most likely for lack of memory"
        raise UserError(f"{cause}. {advice}") from None
    finally:
        pool.shutdown(cancel_futures=True)


def run_jobs(work: Callable[..., T], jobs: Sequence[tuple[Any, ...]]) -> Iterator[T]:
    """Yield `work(*job)` for each job, in order, using every core and holding few results."""
    count = min(len(jobs), usable_cores())
    if count <= 1:
        yield from starmap(work, jobs)
        return
    advice = "Free some, or allow fewer cores (`taskset -c 0 navgpt-lite ...`), and run it again."
    with process_pool(count, advice) as pool:
        running = peekable(pool.submit(work, *job) for job in jobs)
        for future in running:
            running[: 2 * count]  # looking at the next ones starts them
            yield future.result()


def _start_worker(started: "Synchronized[int]", count: int) -> None:
    global worker_number
    with started.get_lock():
        worker_number = started.value
        started.value += 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def tune_process() -> None:
    """Suit memory to batches whose size changes at every step, and quieten the libraries.

    It changes the whole process, so commands and workers call it, and the library never does.
    """
    # oneDNN compiles a kernel for each shape, and the 1,024 that it would keep pin about 0.4 GiB.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(MAX_CACHED_KERNELS))
    # Else glibc returns each step's activations to the system, and the next faults them in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
