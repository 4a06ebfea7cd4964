"""Where files go: outputs that appear whole or not at all, and the cache."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from navgpt_lite.errors import UserError

CACHE_VARIABLE = "NAVGPT_LITE_CACHE"
SCRATCH_PREFIX = ".partial-"
NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
FULL_BYTES = 1 << 20  # GDAL and PyTorch do not say why a write failed, so the disk is asked


def cache_folder() -> Path:
    """Return where downloaded imagery and computed features are kept. All of it can be deleted."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache / "navgpt_lite").expanduser()


def expanded(path: str | Path) -> Path:
    """Expand a leading ~ as shells do: one that names no user stays, where pathlib would raise."""
    return Path(os.path.expanduser(path))


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path of the same name; the file or folder made there becomes `target`.

    If the block raises, `target` is left as it was. The caller decides whether it may be replaced.
    """
    target = target.resolve()
    with scratch_beside(target) as scratch:
        draft = scratch / target.name
        yield draft
        if draft.is_dir() and target.is_dir():
            (old := scratch.with_name("old")).mkdir()
            target.rename(old / target.name)
        draft.replace(target)


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Yield an empty folder in which to make `target`. A full disk is an error that names it.

    The folder is locked while in use, so that a later command can tell if it was abandoned.
    """
    root = None
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(target.parent)
        root = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=target.parent))
        with FileLock(root / "lock"):
            (root / "new").mkdir()  # only now may others try the lock
            yield root / "new"
    except Exception as error:
        causes = [cause for cause in NO_ROOM if cause in str(error)] if root else [str(error)]
        is_unwritable = causes or shutil.disk_usage(target.parent).free < FULL_BYTES
        if isinstance(error, UserError) or not is_unwritable:
            raise
        raise UserError(
            f"could not write {target}: {(causes or NO_ROOM)[0]}. If the disk is full, free some "
            "space and run the same command again. Otherwise choose another place."
        ) from None
    finally:
        if root:
            _remove(root)


@cache  # a folder of many files, such as a cache, is too slow to search at every write
def _clear_abandoned(folder: Path) -> None:
    for root in folder.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):  # it is in use, or another user's
            if (root / "new").is_dir() and not (root.is_symlink() or (root / "old").is_symlink()):
                with FileLock(root / "lock", blocking=False):
                    pass
                _remove(root)


def _remove(root: Path) -> None:
    for old in root.glob("old/*"):  # stopped in the middle of a swap, it holds the only copy
        if not (root.parent / old.name).exists():
            old.rename(root.parent / old.name)
    shutil.rmtree(root, ignore_errors=True)
