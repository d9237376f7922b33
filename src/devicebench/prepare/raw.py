"""What every format's reader hands to the store."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from devicebench.config.settings import Dataset
from devicebench.errors import UserError

CHUNK_BYTES = 2**22
MAX_PIXELS = 100_000_000

Chunks = Iterable[tuple[np.ndarray, np.ndarray]]
"""uint8 images as (count, height, width, channels), with their labels."""


@dataclass
class Raw:
    """A reader may fill in the figures while its chunks are consumed."""

    classes: list[str]
    train: Chunks
    test: Chunks
    notes: list[str] = field(default_factory=list)
    skipped: int = 0
    decode_seconds: float = 0.0


def refuse_oversize(what: object, size_bytes: int, options: Dataset) -> None:
    if size_bytes > options.max_unpacked_gb * 1e9:
        raise UserError(
            f"{what} unpacks to {size_bytes / 1e9:,.3g} GB or more, over the limit of "
            f"{options.max_unpacked_gb:g} GB. If that is right, raise the dataset's max_unpacked_gb."
        )


def number_labels(train: np.ndarray, test: np.ndarray) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Number the classes of both splits together, so that one missing from a split shifts nothing."""
    values, numbers = np.unique(np.concatenate([train, test]), return_inverse=True)
    return [str(value) for value in values], numbers[: len(train)], numbers[len(train) :]
