"""The batch of a training set's largest rows, which a script whose batches vary in size is given once."""

import random
import time
from typing import Any

from torch.utils.data import IterableDataset

from devicebench.counts import size_of

SEARCH_SECONDS = 3.0
ROWS_AT_ONCE = 64


def largest_batch(iterator: Any, rows: int | None) -> tuple[Any, bool]:
    """Return a loader's largest batch or None, and whether no larger one can come."""
    dataset = iterator._dataset
    if not rows or isinstance(dataset, IterableDataset) or not iterator._auto_collation:
        return None, False
    indices = random.Random(0).sample(range(len(dataset)), len(dataset))
    sizes: dict[int, int] = {}
    deadline = time.perf_counter() + SEARCH_SECONDS
    for start in range(0, len(indices), ROWS_AT_ONCE):
        some = indices[start : start + ROWS_AT_ONCE]
        sizes.update(zip(some, map(size_of, _read(dataset, some)), strict=True))
        if time.perf_counter() > deadline:
            break
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)
    return iterator._collate_fn(_read(dataset, largest[:rows])), len(sizes) == len(indices)


def _read(dataset: Any, indices: list[int]) -> list[Any]:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]
