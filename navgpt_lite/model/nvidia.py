"""An NVIDIA card that is present, but that the installed torch cannot use."""

import re
import shutil
import subprocess
from contextlib import suppress

import torch

LISTING_S = 10
BUILDS = "https://pytorch.org/get-started/locally"


def card_fault() -> str | None:
    """Return the cause and the next step, or None if there is no card or it works."""
    build = f"torch {torch.__version__}"
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        if torch.version.hip or _has_kernels(major, minor):
            return None
        return (
            f"{build} has no kernels for the {torch.cuda.get_device_name()} (compute capability "
            f"{major}.{minor}). Install a build that has, from {BUILDS}: an old card needs one "
            "for an older CUDA."
        )
    if not (card := _listed_card()):
        return None
    if not torch.version.cuda:
        return f"{build} has no CUDA, so it cannot use the {card}. Install one from {BUILDS}."
    return (
        f"{build} cannot start CUDA {torch.version.cuda} on the {card}. Update the NVIDIA driver, "
        f"or install a build for an older CUDA from {BUILDS}."
    )


def _has_kernels(major: int, minor: int) -> bool:
    """A binary (sm) runs on later cards of its own major version, and PTX on any later card."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(its_major), int(its_minor)) <= (major, minor)
        and (kind == "compute" or int(its_major) == major)
        for kind, its_major, its_minor in built
    )


def _listed_card() -> str | None:
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.TimeoutExpired):
            run = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=LISTING_S)
            if listed := re.search(r"^GPU \d+: (.+?) \(UUID", run.stdout, re.MULTILINE):
                return listed[1]
            if "mismatch" in run.stdout:  # the driver was updated, with no restart since
                return "NVIDIA card"
    return None
