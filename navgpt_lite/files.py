"""Where files go: outputs that appear whole or not at all, and the cache."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from navgpt_lite.errors import UserError

CACHE_VARIABLE = "NAVGPT_LITE_CACHE"
SCRATCH_PREFIX = ".partial-"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FULL_BYTES = 1 << 20  # GDAL and PyTorch do not say why a write failed, so the disk is asked
CROWDED_FILES = 1000

_crowded: set[Path] = set()  # folders too large to search at every write, such as a cache


def cache_folder() -> Path:
    """Return where downloaded imagery and computed features are kept. All of it can be deleted."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache / "navgpt_lite").expanduser()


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

    The folder is locked while in use, so the next write beside it can tell that it was abandoned.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(target.parent)
        root = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=target.parent))
    except OSError as error:
        raise _unwritable(target, error.strerror) from None
    try:
        with FileLock(root / "lock"):
            (root / "new").mkdir()  # only now may others try the lock
            yield root / "new"
    except Exception as error:
        if not isinstance(error, UserError) and (cause := _lack_of_room(error, target.parent)):
            raise _unwritable(target, cause) from None
        raise
    finally:
        _remove(root)


def _clear_abandoned(folder: Path) -> None:
    if folder in _crowded:
        return
    names = os.listdir(folder)
    if len(names) > CROWDED_FILES:
        _crowded.add(folder)
    for root in (folder / name for name in names if name.startswith(SCRATCH_PREFIX)):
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


def _lack_of_room(error: Exception, folder: Path) -> str | None:
    named = [cause for cause in map(os.strerror, NO_ROOM) if cause in str(error)]
    if named or shutil.disk_usage(folder).free >= FULL_BYTES:
        return next(iter(named), None)
    return os.strerror(errno.ENOSPC)


def _unwritable(target: Path, cause: str | None) -> UserError:
    return UserError(
        f"could not write {target}: {cause}. If the disk is full, free some space and run the "
        "same command again. Otherwise choose another place."
    )
