"""Reading a mapped file without its pages piling up in the process's memory."""

import mmap

import numpy as np

MOST_KEPT_BYTES = 200 * 2**20
"""A smaller set stays in memory, as torchvision keeps MNIST and CIFAR."""


def read_if_kept(images: np.ndarray) -> None:
    """So that the first steps show all the memory that an epoch takes."""
    if images.nbytes <= MOST_KEPT_BYTES:
        images.reshape(-1)[:: mmap.PAGESIZE].max(initial=0)


def forget_pages(images: object) -> None:
    """Of a large read-only map. They stay in the system's cache, which gives way when memory is short."""
    if not isinstance(images, np.ndarray) or images.nbytes <= MOST_KEPT_BYTES:
        return
    owner: object = images
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)
