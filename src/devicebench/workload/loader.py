"""The batches of `baseline`, made as people make them: one PIL image at a time, through a DataLoader."""

import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from devicebench.config.experiment import Normalize
from devicebench.data.prepared import Split
from devicebench.fast.batches import BatchSource
from devicebench.fast.order import Order
from devicebench.train.startup import import_transforms

transforms = import_transforms()
functional = transforms.functional


class Samples(Dataset[tuple[torch.Tensor, int]]):
    """Indexed by a row of `Order.draws`, so that crops and flips are those of every other mode."""

    def __init__(self, split: Split, padding: int, normalize: Normalize | None) -> None:
        self.images = split.images[..., 0] if split.images.shape[3] == 1 else split.images
        self.labels = split.labels
        self.padding = padding
        # A bare number costs torchvision less per image than a list of one.
        values = [each[0] if len(each) == 1 else each for each in (normalize.mean, normalize.std)] if normalize else []
        normalizing = [transforms.Normalize(*values)] if normalize else []
        self.transform = transforms.Compose([transforms.ToTensor(), *normalizing])

    def __getitem__(self, draw: list[int]) -> tuple[torch.Tensor, int]:
        index, top, left, flipped = draw
        image = Image.fromarray(self.images[index])
        if self.padding:
            image = functional.crop(functional.pad(image, self.padding), top, left, image.height, image.width)
        if flipped:
            image = functional.hflip(image)
        return self.transform(image), int(self.labels[index])


class EpochSampler:
    """A DataLoader keeps its sampler for life, so each epoch's rows are put into this one."""

    draws: np.ndarray
    rows: list[slice]

    def __iter__(self) -> Iterator[list[list[int]]]:
        return (self.draws[part].tolist() for part in self.rows)


class LoaderBatches(BatchSource):
    def __init__(
        self, split: Split, order: Order, device: torch.device, normalize: Normalize | None, workers: int
    ) -> None:
        self.order, self.device = order, device
        self._sampler = EpochSampler()
        self._loader = DataLoader(
            Samples(split, order.crop, normalize),
            batch_sampler=self._sampler,
            num_workers=workers,
            persistent_workers=workers > 0,
            # Any other start method would pickle the whole memory map for each worker.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            # Or it would draw from the generator that dropout uses.
            generator=torch.Generator(),
        )

    def _tensors(self, draws: np.ndarray, rows: list[slice]) -> Iterator[Sequence[torch.Tensor]]:
        self._sampler.draws, self._sampler.rows = draws, rows
        return iter(self._loader)

    def decode(self, tensors: Sequence[torch.Tensor], layout: torch.memory_format) -> Sequence[torch.Tensor]:
        return tensors
