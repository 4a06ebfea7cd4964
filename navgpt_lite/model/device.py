"""Where the model runs, and in what precision. Trained weights are float32 everywhere."""

import ctypes
import os
import platform

import psutil
import torch

FIRST_BF16_CAPABILITY = 8  # Ampere; a T4 or V100 only emulates bf16, slowly
KEPT_KERNELS = 128
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def pick_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def pick_dtype(device: torch.device) -> torch.dtype:
    """Return the type of frozen weights and of matrix products: the fastest that is native."""
    if device.type == "cuda":
        recent = torch.cuda.get_device_capability(device)[0] >= FIRST_BF16_CAPABILITY
        return torch.bfloat16 if recent else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def device_bytes(device: torch.device) -> int:
    # The total, where what is free would size a resumed run differently.
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def tune_cpu() -> None:
    """Suit this process's memory to batches whose size changes at every step."""
    # oneDNN compiles a kernel for each shape, and the 1,024 that it would keep pin about 0.4 GiB.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KEPT_KERNELS))
    # Else glibc returns each step's activations to the system, and the next faults them in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
