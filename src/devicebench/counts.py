"""The counts of a traced step. They need no library, so that they can also be taken in a user's own Python."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

COUNTS_FILE = "counts.json"
"""The file in a command's scratch folder to which its counts are written."""
UNCOUNTED_FILE = "uncounted.json"
"""The file that says how much memory it had taken, if no step could be counted."""
PASSES_FILE = "passes.json"
"""The file with the passes of its model in other variants."""
CARDS_VARIABLE = "DEVICEBENCH_PRETEND_CARDS"
"""The variable that holds the number of cards that a command finds, unless its launcher has a rank for each."""
AMPERE, TURING = (8, 0), (7, 5)
"""The capabilities that are pretended: one for cards with bf16 and flash attention, and one for those before."""


class Kernels(NamedTuple):
    """Several calls of one kind of operator at one size."""

    kind: str
    """A key of `forecast.step_time.TRAFFIC`."""
    is_half: bool
    """True if it computes in 16 bits."""
    flops: float
    """The arithmetic of one call."""
    traffic_bytes: float
    """The bytes that one call reads and writes."""
    calls: float


class KernelLine(NamedTuple):
    """Kernels whose size is a straight line in the rows of the batch."""

    without_rows: Kernels
    row_flops: float
    row_bytes: float


class MemoryLine(NamedTuple):
    """What a pass holds at one moment, besides the weights and the optimizer's state."""

    gradient_bytes: float
    fixed_bytes: float
    row_bytes: float


class Peak(NamedTuple):
    """The most memory that a step takes, without CUDA's context."""

    live_bytes: int
    """The peak of the tensors themselves."""
    reserved_bytes: int
    """The peak of what the caching allocator holds for them, where it is never short of memory."""


def size_of(row: Any) -> int:
    """Return the numbers, pixels and characters in a row or a batch, by which the largest is found."""
    if isinstance(row, Number):
        return 1
    if isinstance(row, str) or (isinstance(row, list) and set(map(type, row)) <= {int, float}):
        return len(row)
    if isinstance(row, list | tuple):
        return sum(map(size_of, row))
    if isinstance(row, Mapping):
        return sum(map(size_of, row.values()))
    if dataclasses.is_dataclass(row):
        fields = {field.name: getattr(row, field.name, None) for field in dataclasses.fields(row)}
        return size_of({**fields, **getattr(row, "__dict__", {})})
    if hasattr(row, "numel"):  # A nested tensor has no shape.
        return row.numel()
    if hasattr(row, "shape"):
        return math.prod(row.shape)
    if hasattr(row, "getbands"):  # It is one of Pillow's images.
        return row.width * row.height
    return len(str(row))
