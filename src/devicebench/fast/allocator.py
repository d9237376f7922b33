"""Keeping freed memory in the process, and giving it back."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
LARGEST_MMAP_THRESHOLD = 32 * 2**20


def keep_memory() -> None:
    """glibc returns large blocks to the kernel, and each step then faults its activations in again.

    This holds for the rest of the process.
    """
    if platform.libc_ver()[0] != "glibc":
        raise RuntimeError("it needs the GNU C library")
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, 2**30)


def return_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
