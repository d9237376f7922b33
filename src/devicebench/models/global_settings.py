"""Undoing what a user's code sets for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_settings_kept() -> Iterator[None]:
    """A training script's global settings would change what a device or a mode means, unrecorded."""
    cudnn = torch.backends.cudnn
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    flags = cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32
    try:
        with torch.enable_grad():
            yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32 = flags
