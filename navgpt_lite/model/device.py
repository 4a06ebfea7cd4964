"""Where the model runs, and in what precision. Trained weights are float32 everywhere."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from navgpt_lite.errors import UserError
from navgpt_lite.terminal import log

DEVICE_VARIABLE = "NAVGPT_LITE_DEVICE"
AMPERE = 8  # the first capability with bf16 and FlashAttention; a T4 or V100 has neither
CONTEXT_BYTES = 2**29  # about what CUDA itself takes from the card for one process
NVIDIA_SMI_TIMEOUT_S = 10
BUILDS = "https://pytorch.org/get-started/locally"
MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for cgroups v2 and v1: the limit's file, and the memory that cannot be reclaimed.
CGROUP_KEYS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def pick_device() -> torch.device:
    """Return a CUDA card, else Apple's GPU, else the CPU."""
    if _wants_cpu() or unusable_card():
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps", 0) if torch.backends.mps.is_available() else torch.device("cpu")


@cache
def unusable_card() -> str | None:
    """Return why this machine's NVIDIA card cannot be used, and say so once."""
    if _wants_cpu() or (torch.cuda.is_available() and _has_kernels()):
        return None
    if torch.cuda.is_available():
        cause = f"has no kernels for the {torch.cuda.get_device_name()}"
    elif card := _listed_card():
        cause = f"{'needs a newer driver' if torch.version.cuda else 'has no CUDA'} for the {card}"
    else:
        return None
    fault = f"torch {torch.__version__} {cause}. Install a build that suits it, from {BUILDS}."
    log.warning(f"Warning: {fault} Until then, only the CPU is used.")
    return fault


def _wants_cpu() -> bool:
    if (wanted := os.environ.get(DEVICE_VARIABLE, "")) not in ("", "cpu"):
        raise UserError(
            f"{DEVICE_VARIABLE} is {wanted!r}. Set it to cpu, or unset it to use a GPU. "
            "CUDA_VISIBLE_DEVICES chooses among cards."
        )
    return bool(wanted) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _has_kernels() -> bool:
    """A binary (sm) runs on later cards of its own major version, and PTX on any later card."""
    card = torch.cuda.get_device_capability()
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(  # a build for AMD's cards lists none of these
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in built
    )


def _listed_card() -> str | None:
    with suppress(OSError, subprocess.TimeoutExpired):  # most machines have no nvidia-smi
        command = ["nvidia-smi", "-L"]
        run = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_TIMEOUT_S)
        if listed := re.search(r"^GPU \d+: (.+?) \(UUID|mismatch", run.stdout, re.MULTILINE):
            return listed[1] or "NVIDIA card"  # the driver was updated, with no restart since
    return None


def is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= AMPERE


def has_flash_attention(device: torch.device) -> bool:
    # torch's builds for Windows have none, whatever the card.
    return is_ampere_or_later(device) and torch.backends.cuda.is_flash_attention_available()


def pick_dtype(device: torch.device) -> torch.dtype:
    """Return the type of frozen weights and of matrix products: the fastest that is native."""
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    return torch.bfloat16 if device.type == "mps" or is_ampere_or_later(device) else torch.float16


def device_bytes(device: torch.device) -> int:
    """Return all that this process may hold, which does not change as it loads a model."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return min(total, free + torch.cuda.memory_reserved(device) + CONTEXT_BYTES)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return min(total for total, _ in _host_limits())


def free_bytes(device: torch.device) -> int:
    """Return how much more this process can allocate now."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return max(0, min(free for _, free in _host_limits()))


def _host_limits() -> Iterator[tuple[int, int]]:
    """Yield the total and free bytes of the machine, and of each cgroup around this process."""
    machine = psutil.virtual_memory()
    yield machine.total, machine.available
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.is_file() else []:
        _, controller, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for folder in (CGROUPS / controller / group for group in (own, *own.parents)):
            # It may be another controller, or not mounted, or have "max" as its limit.
            with suppress(KeyError, OSError, ValueError):
                limit_file, used = CGROUP_KEYS[controller]
                limit = int((folder / limit_file).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit, limit - int(stats.get(used, 0))


def upload(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Return `array` on the device. A plain copy to a card would wait for all its queued work."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "mps")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
