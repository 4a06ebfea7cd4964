"""Safetensors files that appear whole, and are read without being mapped into memory."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing


def write_tensors(
    path: Path, tensors: dict[str, Tensor], header: dict[str, str] | None = None
) -> None:
    try:
        with replacing(path) as draft:
            save_file(tensors, draft, header)
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"could not write {path}: {error}\n"
            "  If the disk is full, free some space and run the same command to carry on."
        ) from None


def open_tensors(path: Path) -> safe_open:
    # Mapped pages would count as the process's own memory.
    return safe_open(path, framework="pt", backend="pread")


def is_whole(path: Path) -> bool:
    """Return whether `path` exists and holds every byte that its header promises."""
    try:
        with open_tensors(path):
            return True
    except (SafetensorError, FileNotFoundError):
        return False
