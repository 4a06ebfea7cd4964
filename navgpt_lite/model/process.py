"""Settings of the whole process, which commands apply and the library never does."""

import ctypes
import logging
import os
import platform

KEPT_KERNELS = 128
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_process() -> None:
    """Suit memory to batches whose size changes at every step, and quieten the libraries."""
    # oneDNN compiles a kernel for each shape, and the 1,024 that it would keep pin about 0.4 GiB.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KEPT_KERNELS))
    # Else glibc returns each step's activations to the system, and the next faults them in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("kernels").setLevel(logging.ERROR)  # it misses one that is not used
