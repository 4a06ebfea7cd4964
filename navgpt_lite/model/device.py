"""Where the model runs, and in what precision. Trained weights are float32 everywhere."""

import os
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from navgpt_lite.errors import UserError
from navgpt_lite.model.host_memory import host_memory
from navgpt_lite.model.nvidia import card_fault
from navgpt_lite.terminal import log

DEVICE_VARIABLE = "NAVGPT_LITE_DEVICE"
AMPERE = 8  # the first capability with bf16 and FlashAttention; a T4 or V100 has neither
CONTEXT_BYTES = 2**29  # about what CUDA itself takes from the card for one process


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
    if fault := None if _wants_cpu() else card_fault():
        log.warning(f"Warning: {fault} Until then, only the CPU is used.")
    return fault


def _wants_cpu() -> bool:
    if (wanted := os.environ.get(DEVICE_VARIABLE, "")) not in ("", "cpu"):
        raise UserError(
            f"{DEVICE_VARIABLE} is {wanted!r}. Set it to cpu, or unset it to use a GPU. "
            "CUDA_VISIBLE_DEVICES chooses among cards."
        )
    return bool(wanted) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= AMPERE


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
    return torch.mps.recommended_max_memory() if device.type == "mps" else host_memory().total


def free_bytes(device: torch.device) -> int:
    """Return how much more this process can allocate now."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return host_memory().free


def upload(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Return `array` on the device. A plain copy to a card would wait for all its queued work."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "mps")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
