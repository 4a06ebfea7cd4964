"""Where files go: outputs that appear whole or not at all, and the cache."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CACHE_VARIABLE = "NAVGPT_LITE_CACHE"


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
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        yield draft
        old = draft.with_name(f"{draft.name}.old")
        try:
            if draft.is_dir() and target.is_dir():
                target.rename(old)
            draft.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
