"""Safetensors files that are read without being mapped into memory."""

from pathlib import Path

from safetensors import SafetensorError, safe_open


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
