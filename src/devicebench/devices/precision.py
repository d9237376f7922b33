"""How many bits PyTorch keeps in fp32 products, which it has an older and a newer set of switches for."""

from contextlib import suppress
from typing import Any

import torch
from torch import backends

OPERATIONS: list[Any] = [
    backends.cuda.matmul,
    *(getattr(backends.cudnn, name) for name in ("conv", "rnn")),
    *(getattr(backends.mkldnn, name) for name in ("matmul", "conv", "rnn")),
]
GROUPS: list[Any] = [backends, backends.cudnn]
"""An operation whose fp32_precision is "none" follows these."""

Precision = tuple[str | None, bool | None, list[str]]


def fp32_precision() -> Precision:
    """PyTorch refuses to read an older switch that the newer ones contradict. It is then None."""
    matmul = cudnn = None
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32
    return matmul, cudnn, [each.fp32_precision for each in GROUPS + OPERATIONS]


def set_fp32_precision(precision: Precision) -> None:
    matmul, cudnn, newer = precision
    if matmul is not None:
        torch.set_float32_matmul_precision(matmul)
    if cudnn is not None:
        backends.cudnn.allow_tf32 = cudnn
    for switch, value in zip(GROUPS + OPERATIONS, newer, strict=True):
        switch.fp32_precision = "none"
        if switch.fp32_precision != value:
            switch.fp32_precision = value


def use_full_fp32() -> None:
    set_fp32_precision(("highest", False, ["ieee" for _ in GROUPS + OPERATIONS]))
