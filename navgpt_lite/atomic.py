"""Outputs that appear whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
