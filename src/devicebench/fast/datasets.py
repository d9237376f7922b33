"""Batches from any map-style dataset."""

import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from devicebench.fast.items import Collate, Count, ItemReader, epoch_seed
from devicebench.fast.nested import mapped, to_device
from devicebench.fast.order import Order
from devicebench.fast.resident import Columns, read_whole
from devicebench.fast.source import BatchSource, Loaded


class Keys:
    """A DataLoader keeps its sampler for life, so what it should load next is put into this one."""

    upcoming: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.upcoming)


class Loader:
    """A DataLoader over a reader whose index stands for a whole batch."""

    def __init__(self, reader: Any, workers: int, pin_memory: bool = False) -> None:
        self._keys = Keys()
        self._loader = DataLoader(
            reader,
            sampler=self._keys,
            batch_size=None,
            collate_fn=_to_hand_over,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=pin_memory,
            # Any other start method would pickle the whole dataset for each worker.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            # Or it would draw from the generator that dropout uses.
            generator=torch.Generator(),
        )

    def load(self, keys: Iterable[Any]) -> Iterator[Any]:
        self._keys.upcoming = keys
        return iter(self._loader)


def _to_hand_over(loaded: Any) -> Any:
    """A worker moves what it hands over into shared memory. A dataset's own tensors would each keep a file open."""
    if not get_worker_info():
        return loaded
    return mapped(lambda leaf: leaf.clone() if torch.is_tensor(leaf) and not leaf.is_shared() else leaf, loaded)


class DatasetBatches(BatchSource):
    """`collate` makes a batch of items, and `count` gives a batch's units of work, by default its rows.

    With `resident` the dataset is read once, which raises if its items change. It is kept on the device
    if it has no `collate` and holds only tensors and numbers of fixed shapes. In all other cases `workers` processes
    make batches ahead. An item's random numbers depend on `seed`, the epoch and its index alone.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        collate: Collate | None = None,
        count: Count | None = None,
        device: torch.device | str = "cpu",
        seed: int = 0,
        resident: bool = False,
        workers: int = 0,
        pin_memory: bool = True,
        rank: int = 0,
        ranks: int = 1,
        micro_batches: int = 1,
        steps: int | None = None,
    ) -> None:
        super().__init__(Order(len(dataset), batch_size, seed, rank, ranks, micro_batches, steps), device)
        reader = ItemReader(dataset, collate, count)
        self._columns: Columns | None = None
        if resident:
            kept = read_whole(reader)
            if isinstance(kept, Columns):
                self._columns = Columns(to_device(kept.whole, self.device), kept.counts)
                return
            reader = ItemReader(kept, collate, count)
        self.has_loader = True
        self._pins = pin_memory and self.pins_memory
        self._loader = Loader(reader, workers, self._pins)

    def _load(self, epoch: int, parts: Iterable[slice]) -> Iterator[Loaded]:
        index = _shuffled(self.order, epoch)
        if self._columns:
            on_device, counts = torch.from_numpy(index).to(self.device, non_blocking=True), self._columns.counts
            return ((on_device[rows], None if counts is None else float(counts[index[rows]].sum())) for rows in parts)
        seed = epoch_seed(self.order.seed, epoch)
        loaded = self._loader.load((seed, index[rows].tolist()) for rows in parts)
        return self._at_the_devices_pace(loaded) if self._pins else loaded

    def decode(self, tensors: Any, layout: torch.memory_format) -> Any:
        return self._columns.gather(tensors) if self._columns else tensors


@lru_cache(maxsize=1)  # A run of steps asks for one epoch in many stretches.
def _shuffled(order: Order, epoch: int) -> np.ndarray:
    return order.shuffled(epoch)[0]
