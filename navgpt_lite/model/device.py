"""Where the model runs, and in what precision. Trained weights are float32 everywhere."""

import psutil
import torch

FIRST_BF16_CAPABILITY = 8  # Ampere; a T4 or V100 only emulates bf16, slowly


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


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
