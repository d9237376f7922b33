"""torchvision's usual transforms, on a whole batch at once."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional

from devicebench.fast.order import Order

Values = float | Sequence[float]


class Pixels:
    """uint8 (count, height, width, channels) to what ToTensor and Normalize give, bit for bit."""

    def __init__(self, device: torch.device, mean: Values = 0.0, std: Values = 1.0) -> None:
        on_host = [torch.tensor(values, dtype=torch.float32).view(-1, 1, 1) for values in (mean, std)]
        self._normalizes = bool((on_host[0] != 0).any() or (on_host[1] != 1).any())
        # One value for all channels keeps the CPU's arithmetic vectorised in either layout.
        simplest = [values[0, 0, 0] if (values == values[0]).all() else values for values in on_host]
        self._mean, self._std = (values.to(device) for values in simplest)
        # CUDA divides by a number on the host as a product with its reciprocal, which rounds differently.
        self._brightest = torch.tensor(255.0, device=device)

    def __call__(self, images: torch.Tensor, layout: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
        scaled = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=layout).div_(self._brightest)
        return scaled.sub_(self._mean).div_(self._std) if self._normalizes else scaled


@lru_cache(maxsize=1)  # A run of steps asks for one epoch in many stretches.
def draws_for(order: Order, epoch: int, padding: int, flip: bool) -> np.ndarray:
    """A row per image, in the epoch's order: its index, the crop's top and left, and whether it flips."""
    index, random = order.shuffled(epoch)
    top, left = random.integers(0, 2 * padding + 1, (2, len(index)))
    flipped = random.integers(0, 1 + flip, len(index))
    return np.stack([index, top, left, flipped], axis=1)


def crop_and_flip(images: torch.Tensor, draws: torch.Tensor, padding: int) -> torch.Tensor:
    """Both as one gather, with no shape that depends on the draws, so that a graph can replay it."""
    count, height, width, _ = images.shape
    _, top, left, flipped = draws[:, :, None].unbind(1)
    across = torch.arange(width, device=images.device)
    rows = top + torch.arange(height, device=images.device)
    columns = left + torch.where(flipped.bool(), width - 1 - across, across)
    padded = functional.pad(images, (0, 0, padding, padding, padding, padding))
    return padded[torch.arange(count, device=images.device)[:, None, None], rows[:, :, None], columns[:, None, :]]
