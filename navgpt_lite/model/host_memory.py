"""The machine's memory, or less where a container or a job scheduler sets a limit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for cgroups v2 and v1: the limit's file, and the memory that cannot be reclaimed.
ACCOUNTS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


@dataclass(frozen=True)
class HostMemory:
    total: int
    free: int


def host_memory() -> HostMemory:
    machine = psutil.virtual_memory()
    totals, frees = zip((machine.total, machine.available), *_cgroup_limits(), strict=True)
    return HostMemory(min(totals), max(0, min(frees)))


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit of each cgroup around this process, and what is left of it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.is_file() else []:
        _, controller, path = line.split(":", 2)
        if controller not in ACCOUNTS:
            continue
        (limit_file, held), own = ACCOUNTS[controller], PurePosixPath(path.lstrip("/"))
        for folder in (CGROUPS / controller / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not mounted, or its limit is "max"
                limit = int((folder / limit_file).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit, limit - int(stats.get(held, 0))
