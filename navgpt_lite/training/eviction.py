"""Keeps the feature cache within its bound, by dropping the folders that were used longest ago."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from navgpt_lite.files import cache_folder

CACHE_BYTES = 20 * 2**30  # runs that are going on may hold more
SPARE_BYTES = 2**30  # left free on the disk


def features_folder() -> Path:
    return cache_folder() / "features"


@contextmanager
def reserving(folders: Sequence[Path], needed_bytes: int) -> Iterator[None]:
    """Make room for `needed_bytes` more, and keep other runs from dropping `folders` meanwhile."""
    root = features_folder()
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        with FileLock(root / ".lock"):
            for folder in folders:
                folder.mkdir(exist_ok=True)
                held.enter_context(FileLock(folder / f".used-by-{uuid4().hex}"))
                folder.touch()
            if needed_bytes:
                _evict(root, needed_bytes)
        yield


def _evict(root: Path, needed_bytes: int) -> None:
    oldest_first = sorted(filter(Path.is_dir, root.iterdir()), key=os.path.getmtime)
    sizes = {folder: _size(folder) for folder in oldest_first}
    room = min(CACHE_BYTES - sum(sizes.values()), shutil.disk_usage(root).free - SPARE_BYTES)
    for folder, size in sizes.items():
        if room < needed_bytes and not _is_in_use(folder):
            shutil.rmtree(folder)
            room += size


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def _is_in_use(folder: Path) -> bool:
    with suppress(Timeout):
        for path in folder.glob(".used-by-*"):
            with FileLock(path, blocking=False):
                pass  # its run has ended, or was killed
        return False
    return True
