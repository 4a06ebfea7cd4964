"""The one rule for overwriting: replace only what we wrote and nobody has edited since.

Each output carries a seal, which holds a digest of the rest of its bytes. `sidecars` are the
suffixes of the other files that hold an output's data, such as a Shapefile's `.dbf`.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from navgpt_lite.errors import UserError
from navgpt_lite.files import scratch_beside

GENERATOR, REVIEWED = "navgpt_lite predict", "navgpt_lite checked"  # equally long
UNSEALED = f"{GENERATOR} {0:016}"  # writers put this wherever their format has room
SEAL = re.compile(f"(?:{GENERATOR}|{REVIEWED}) [0-9a-f]{{16}}".encode())
AREA_MARK = " mapped "  # after the seal of new roads comes the outline of their imagery, as WKT
BLOCK_BYTES = 1 << 22


def check_replaceable(path: Path, sidecars: Sequence[str] = (), reviewed: bool = False) -> None:
    """Refuse any existing file but an empty one, or one of ours that nobody has edited.

    What a person has `reviewed` is replaced only by another review.
    """
    taken = [part for part in _parts(path, sidecars) if part.exists()]
    if all(part.is_file() for part in taken):
        found, digest = _seals(taken)
        is_left_over = found and len(taken) == 1 and path not in taken  # of a deleted output
        if f"{REVIEWED} {digest}" in found and not reviewed:
            raise UserError(f"{path} holds the roads that a review accepted. Use another name.")
        is_ours = any(seal.endswith(digest) for seal in found)
        if is_ours or is_left_over or not any(part.stat().st_size for part in taken):
            return
    raise UserError(
        f"{taken[0]} exists, and navgpt-lite did not write it, or it has been edited since. "
        "Choose another name, or remove it."
    )


@contextmanager
def signed_output(
    path: Path, sidecars: Sequence[str] = (), derived: Sequence[str] = (), reviewed: bool = False
) -> Iterator[Path]:
    """Yield a scratch name. What is written there and beside it is sealed, and becomes `path`.

    `derived` are the suffixes of files that programs make from an output, such as an index.
    """
    check_replaceable(path, sidecars, reviewed)
    # A plain name, because GDAL and pyogrio find meaning in a ! or a dot.
    temporary = Path(tempfile.gettempdir(), f"roads{path.suffix.lower()}")
    with scratch_beside(temporary) as scratch:
        yield (draft := scratch / temporary.name)
        _seal([part for part in _parts(draft, sidecars) if part.exists()], reviewed)
        check_replaceable(path, sidecars, reviewed)  # it may have been edited during a long run
        others = [*sidecars, *derived]
        _swap(_parts(draft, others), [part.resolve() for part in _parts(path, others)])


def _swap(drafts: list[Path], targets: list[Path]) -> None:
    """Replace all of an output's files or, if one is locked as Windows does it, none."""
    with scratch_beside(targets[0]) as staging, ExitStack() as undo:
        pairs = zip(drafts, targets, strict=True)
        new = {to: Path(shutil.move(draft, staging)) for draft, to in pairs if draft.exists()}
        old = [target for target in targets if target.exists()]
        try:
            for target in old if len({*old, *new}) > 1 else ():
                undo.callback(target.replace(staging / f"old {target.name}").replace, target)
            for target, draft in new.items():
                undo.callback(draft.replace(target).unlink)
        except PermissionError:
            raise UserError(
                f"{target} is open in another program, or is not yours to replace. Close it and "
                "run again. Nothing was changed."
            ) from None
        undo.pop_all()


def _parts(path: Path, sidecars: Sequence[str]) -> list[Path]:
    return [path, *(path.with_suffix(suffix.format(path.suffix)) for suffix in sidecars)]


def _seals(parts: list[Path]) -> tuple[set[str], str]:
    """Return the seals that are in these files, and the digest of their other bytes."""
    found, digest = set[str](), hashlib.sha256()
    for block in (block for part in parts for block in _blocks(part)):
        found.update(seal.decode() for seal in SEAL.findall(block))
        digest.update(SEAL.sub(b"", block))
    return found, digest.hexdigest()[:16]


def _seal(parts: list[Path], reviewed: bool) -> None:
    seal = f"{REVIEWED if reviewed else GENERATOR} {_seals(parts)[1]}".encode()
    for part in parts:
        with part.open("r+b") as file:
            file.writelines(block.replace(UNSEALED.encode(), seal) for block in _blocks(part))


def _blocks(path: Path) -> Iterator[bytes]:
    """Yield a file in blocks that end where a line does, so that no seal lies across two."""
    with path.open("rb") as file:
        yield from iter(lambda: file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES), b"")
