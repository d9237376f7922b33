"""What watching an unchanged script has shown, besides its times."""

from typing import Literal

from devicebench.records.base import Record
from devicebench.records.course import Part, Place

Precision = Literal["fp32", "amp", "bf16", "fp16"]


class LoaderCost(Record):
    """The DataLoader that a script trains on."""

    workers: int
    place: Place | None = None
    """The line that builds it."""
    seconds: float | None = None
    """The time that one process takes for the batches of a step."""
    busy_seconds: float | None = None
    """The part of that time for which it needs a core."""


class Observation(Record):
    steps_seen: int
    """All steps that the script took, steady or not."""
    step_error: float | None = None
    """The standard error of the steady steps' mean, as a share of it. It is None if there were too few."""
    start_seconds: float
    """The time from the start of the command to its first steady step."""
    start_steps: int
    """The steps that were taken in that time."""
    pause_seconds: float = 0.0
    """The time that pauses added to the steps that were seen after the start."""
    pause_count: int = 0
    ended_by_itself: bool = False
    precision: Precision = "fp32"
    """It is `amp` under autocast, and `bf16` or `fp16` if the parameters themselves have that type."""
    autocast_dtype: str | None = None
    parts: list[Part] = []
    """The parts of a steady step, by the host's clock."""
    busy_seconds: float | None = None
    """The time that a steady step takes of all cores together, without the loader's workers."""
    watched_seconds: float | None = None
    """The time in which noise was measured, which takes in the pauses between steps."""
    loader: LoaderCost | None = None
    workers_memory_bytes: int = 0
    """The part of the peak memory that is the loader's workers'."""
    protection: str | None = None
    """The mechanism that protected its files."""
    held_share: float = 0.0
    """The share of a step that this protection may have taken."""
    notes: list[str] = []
    """Sentences on what we changed for it, and on what its figures rest on."""
