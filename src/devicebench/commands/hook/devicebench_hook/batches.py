"""Ways to find how many items a step takes: from its loader, or from the model's input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.compiler import is_compiling

MOST_NESTING = 3


def batch_size_of(loader: Any) -> int | None:
    size = loader.batch_size
    if size is None and not getattr(loader.batch_sampler, "split_batches", False):
        size = getattr(loader.batch_sampler, "batch_size", None)
    if not isinstance(size, int):
        return None
    return size


def leading_size(batch: Any, depth: int = 0) -> int | None:
    """Return the first dimension of the first tensor in a batch."""
    if isinstance(batch, torch.Tensor) and batch.dim() > 0:
        return int(batch.size(0))
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, (list, tuple)) and depth < MOST_NESTING:
        for part in batch:
            size = leading_size(part, depth + 1)
            if size:
                return size
    return None


class InputProbe:
    """A probe that counts the items in the next call of a model. It is gone again before the model runs."""

    def __init__(self) -> None:
        self.items = 0
        self._plain_call: Any = None

    def arm(self) -> None:
        if self._plain_call:
            return
        plain_call = self._plain_call = torch.nn.Module.__call__

        def probed_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and torch.is_grad_enabled():
                self.disarm()
                self._count(module, [*args, *kwargs.values()])
            return plain_call(module, *args, **kwargs)

        torch.nn.Module.__call__ = probed_call  # type: ignore[method-assign]

    def disarm(self) -> None:
        if self._plain_call:
            torch.nn.Module.__call__ = self._plain_call  # type: ignore[method-assign]
            self._plain_call = None

    def _count(self, model: torch.nn.Module, inputs: list[Any]) -> None:
        for module in model.modules():
            if not getattr(module, "batch_first", True):  # The first dimension may be the sequence.
                return
        self.items += leading_size(inputs) or 0
