"""Training's speed and memory at each batch size."""

from typing import Literal

from devicebench.records.base import Stored
from devicebench.records.runs import Hardware, Noise

ABOUT_AS_FAST = 0.9
"""Of the best size's speed."""

Status = Literal["ok", "out_of_memory", "failed"]


class BatchTrial(Stored):
    """A few training steps at one global batch size, in a process of their own."""

    batch_size: int
    status: Status
    items_per_second: float | None = None
    peak_memory_bytes: int | None = None
    """Of one GPU or one CPU process."""
    cause: str | None = None
    """Why it is not ok."""
    hardware: Hardware | None = None
    unit: str | None = None
    """These two are known where it is ok."""
    seconds: float = 0
    noise: Noise = Noise()
    """For how long it was timed, and what else went on."""


class Sweep(Stored):
    trials: list[BatchTrial]
    """From the smallest size up."""
    is_automatic: bool = False
    stopped_by: Literal["data", "time"] | None = None
    """Why an automatic search tried no larger size though all had fitted: it had the whole training set, or no time."""

    @property
    def fitting(self) -> list[BatchTrial]:
        return [trial for trial in self.trials if trial.status == "ok"]

    @property
    def largest(self) -> BatchTrial | None:
        """Of those that fit."""
        return self.fitting[-1] if self.fitting else None

    @property
    def smallest_fast(self) -> BatchTrial | None:
        """The smallest that is about as fast as the best."""
        best = max((trial.items_per_second or 0 for trial in self.fitting), default=0)
        return next((trial for trial in self.fitting if (trial.items_per_second or 0) >= ABOUT_AS_FAST * best), None)
