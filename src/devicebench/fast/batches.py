"""Batches from uint8 images that live on the device, or are streamed to it."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from devicebench.fast.order import Order, Share
from devicebench.fast.pixels import Pixels, Values, crop_and_flip

PREFETCH = 3


class Batch(NamedTuple):
    """What a step needs to make one batch. `BatchSource.decode` turns it into images and labels."""

    tensors: Sequence[torch.Tensor]
    size: int
    weight: float


class BatchSource(ABC):
    order: Order
    device: torch.device

    def __len__(self) -> int:
        return -(-self.order.count // self.order.batch_size)

    def epoch(self, epoch: int) -> Iterator[Batch]:
        """Shuffled by the seed and the epoch's number alone. The last batch may be short."""
        return self._batches(self.order.draws(epoch), self.order.shares())

    def examples(self) -> list[Batch]:
        """One batch of each size that an epoch holds."""
        by_size = {share.size: share for share in self.order.shares()}
        return list(self._batches(self.order.draws(0), list(by_size.values())))

    def _batches(self, draws: np.ndarray, shares: list[Share]) -> Iterator[Batch]:
        for tensors, share in zip(self._tensors(draws, [share.rows for share in shares]), shares, strict=True):
            yield Batch(tensors, share.size, share.weight)

    @abstractmethod
    def _tensors(self, draws: np.ndarray, rows: list[slice]) -> Iterator[Sequence[torch.Tensor]]: ...

    @abstractmethod
    def decode(self, tensors: Sequence[torch.Tensor], layout: torch.memory_format) -> Sequence[torch.Tensor]:
        """From a batch's tensors, once on the device, to float images and their labels."""


class Batches(BatchSource):
    """`images` is uint8, as (count, height, width) or (count, height, width, channels).

    Pixels are scaled to [0, 1], then normalised with `mean` and `std`. `crop` pads and crops at random,
    and `flip` mirrors half of the images. Unless `resident`, images stay where they are (a memory map
    will do) and a thread reads ahead. Each of `ranks` processes gets its share of every batch.
    """

    def __init__(
        self,
        images: np.ndarray | torch.Tensor,
        labels: np.ndarray | torch.Tensor | Sequence[int],
        batch_size: int,
        *,
        device: torch.device | str = "cpu",
        seed: int = 0,
        mean: Values = 0.0,
        std: Values = 1.0,
        crop: int = 0,
        flip: bool = False,
        resident: bool = True,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        with warnings.catch_warnings():  # A read-only array will do, as nothing here writes to it.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            pixels, classes = torch.as_tensor(images), torch.as_tensor(labels, dtype=torch.long)
        pixels = pixels[..., None] if pixels.ndim == 3 else pixels
        if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[3] > 4:
            raise ValueError(
                f"images must be uint8 as (count, height, width[, channels]), not {pixels.dtype} {tuple(pixels.shape)}"
            )
        if classes.shape != (len(pixels),):
            raise ValueError(f"{len(pixels)} images need as many labels, not {tuple(classes.shape)}")
        self.order = Order(len(pixels), batch_size, seed, crop, flip, rank, ranks)
        self.device = torch.device(device)
        self._pixels = Pixels(self.device, mean, std)
        self._resident = resident
        self._images, self._labels = pixels, classes
        if resident:
            self._images, self._labels = pixels.contiguous().to(self.device), classes.to(self.device)
            if self.device.type == "cpu":  # A memory map is read now, not during the first epoch.
                self._images.view(-1)[::4096].max()

    def _tensors(self, draws: np.ndarray, rows: list[slice]) -> Iterator[Sequence[torch.Tensor]]:
        if self._resident:
            on_device = torch.from_numpy(draws).to(self.device, non_blocking=True)
            return ((on_device[part],) for part in rows)
        return self._streamed(draws, rows)

    def _streamed(self, draws: np.ndarray, rows: list[slice]) -> Iterator[Sequence[torch.Tensor]]:
        on_gpu = self.device.type == "cuda"
        images, labels = self._images.numpy(), self._labels.numpy()

        def read(part: slice) -> list[torch.Tensor]:
            # In NumPy, so that this thread starts no pool of its own beside the model's.
            index = draws[part, 0]
            tensors = [torch.from_numpy(array) for array in (draws[part], images[index], labels[index])]
            if not on_gpu:
                return tensors
            with torch.cuda.device(self.device):
                return [tensor.pin_memory() for tensor in tensors]

        with ThreadPoolExecutor(1) as reader:
            ahead = deque(reader.submit(read, part) for part in rows[:PREFETCH])
            queued: deque[torch.cuda.Event] = deque()
            for position in range(len(rows)):
                ahead.extend(reader.submit(read, part) for part in rows[position + PREFETCH : position + PREFETCH + 1])
                yield ahead.popleft().result()
                if on_gpu:  # Stay a few steps ahead of the GPU at most, or pinned batches pile up.
                    queued.append(torch.cuda.current_stream(self.device).record_event())
                    if len(queued) > PREFETCH:
                        queued.popleft().synchronize()

    def decode(self, tensors: Sequence[torch.Tensor], layout: torch.memory_format) -> Sequence[torch.Tensor]:
        if self._resident:
            (draws,) = tensors
            index = draws[:, 0].contiguous()
            images, labels = self._images.index_select(0, index), self._labels.index_select(0, index)
        else:
            draws, images, labels = tensors
        if self.order.crop or self.order.flip:
            images = crop_and_flip(images, draws, self.order.crop)
        return self._pixels(images, layout), labels
