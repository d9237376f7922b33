"""What a step needs of any source of batches."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import distributed

from devicebench.fast.order import Order, Share

PREFETCH = 3

Loaded = tuple[Any, float | None]
"""A part's tensors, and its units of work. None stands for its rows."""


class Part(NamedTuple):
    """What one forward pass takes. `BatchSource.decode` turns the tensors into what the loss is given."""

    tensors: Any
    weight: float
    """Scales its loss, so that the sum over parts and the mean over ranks give the global batch's."""


class _FirstPart(NamedTuple):
    tensors: Any
    size: int
    """Rows in the global batch."""
    weight: float


class Batch(_FirstPart):
    """A tuple of its tensors, size and weight. With micro-batches, those are the first part's."""

    later_parts: Sequence[Part] = ()
    items: float = 0
    """Units of work in the global batch."""

    @property
    def parts(self) -> list[Part]:
        return [Part(self.tensors, self.weight), *self.later_parts]


class BatchSource(ABC):
    has_loader = False
    """Its batches come from a DataLoader, whose workers could make them ahead."""

    def __init__(self, order: Order, device: torch.device | str) -> None:
        self.order, self.device = order, torch.device(device)

    def __len__(self) -> int:
        return self.order.epoch_steps

    def epoch(self, epoch: int) -> Iterator[Batch]:
        """Shuffled by the seed and the epoch's number alone. The last batch may be short."""
        return self._batches(epoch, range(len(self)))

    def steps(self, start: int, stop: int) -> Iterator[Batch]:
        """The batches of these steps of a run, through as many epochs as that takes."""
        for epoch, steps in self.order.spans(start, stop):
            yield from self._batches(epoch, steps)

    def examples(self) -> list[Batch]:
        """One batch of each size that the run meets."""
        return list(self._batches(0, self.order.example_steps()))

    def _batches(self, epoch: int, steps: Sequence[int]) -> Iterator[Batch]:
        parts = (rows for step in steps for rows in self.order.share(step).parts)
        loaded = self._load(epoch, parts)
        for share in map(self.order.share, steps):
            yield self._weighted(share, [next(loaded) for _ in share.parts])

    def _weighted(self, share: Share, loaded: list[Loaded]) -> Batch:
        counts: list[float] = [rows.stop - rows.start for rows in share.parts]
        items: float = share.size
        if loaded[0][1] is not None:
            counts = [count or 0 for _, count in loaded]
            items = self._sum_over_ranks(0 if share.is_filler else sum(counts))
        weights = [0.0 if share.is_filler or not items else count * self.order.ranks / items for count in counts]
        first, *later = (Part(tensors, weight) for (tensors, _), weight in zip(loaded, weights, strict=True))
        batch = Batch(first.tensors, share.size, first.weight)
        batch.later_parts, batch.items = later, items
        return batch

    def _sum_over_ranks(self, count: float) -> float:
        if self.order.ranks == 1:
            return count
        total = torch.tensor(
            count, dtype=torch.float64, device="cpu" if "gloo" in distributed.get_backend() else self.device
        )
        distributed.all_reduce(total)
        return total.item()

    def _at_the_devices_pace(self, loaded: Iterable[Loaded]) -> Iterator[Loaded]:
        """Stay a few steps ahead of a GPU at most, or pinned batches pile up."""
        queued: deque[torch.cuda.Event] = deque()
        for part in loaded:
            yield part
            if self.pins_memory:
                queued.append(torch.cuda.current_stream(self.device).record_event())
                if len(queued) > PREFETCH:
                    queued.popleft().synchronize()

    @property
    def pins_memory(self) -> bool:
        return self.device.type == "cuda"

    @abstractmethod
    def _load(self, epoch: int, parts: Iterable[slice]) -> Iterator[Loaded]:
        """For each of these slices of the epoch's order."""

    def decode(self, tensors: Any, layout: torch.memory_format) -> Any:
        """From a part's tensors, once on the device, to the batch that the loss takes."""
        return tensors
