"""Which images make up each batch, and how each is cropped and flipped.

Every mode and every count of devices draws from here, which is why they all see the same batches.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Share(NamedTuple):
    """One rank's part of a global batch."""

    rows: slice
    size: int
    """Of the global batch."""
    weight: float
    """Scales the rank's mean loss so that the mean over ranks is the global batch's."""


@dataclass(frozen=True)
class Order:
    count: int
    batch_size: int
    seed: int = 0
    crop: int = 0
    flip: bool = False
    rank: int = 0
    ranks: int = 1

    def draws(self, epoch: int) -> np.ndarray:
        """A row per image, in the epoch's order: its index, the crop's top and left, and whether it flips."""
        random = np.random.default_rng([self.seed, epoch])
        index = random.permutation(self.count)
        top, left = random.integers(0, 2 * self.crop + 1, (2, self.count))
        flipped = random.integers(0, 1 + self.flip, self.count)
        return np.stack([index, top, left, flipped], axis=1)

    def shares(self) -> list[Share]:
        shares = []
        for start in range(0, self.count, self.batch_size):
            size = min(self.batch_size, self.count - start)
            each, extra = divmod(size, self.ranks)
            first = start + self.rank * each + min(self.rank, extra)
            mine = each + (self.rank < extra)
            # A rank with nothing to do must still join the exchange of gradients: it takes a weightless image.
            rows = slice(first, first + mine) if mine else slice(start, start + 1)
            shares.append(Share(rows, size, mine * self.ranks / size))
        return shares
