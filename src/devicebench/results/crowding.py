"""The rule that says whether other work on the machine could have caused one cell's lead over another."""

import math
from statistics import geometric_mean, median_high
from typing import NamedTuple

from devicebench.devices.kinds import KINDS
from devicebench.results import runs
from devicebench.results.cell import CellFigures
from devicebench.results.runs import Hindrance
from devicebench.results.samples import TimedSample

LIGHT_SLOWDOWN = 2.0
"""The most that a light load costs a job, as where it shares a core's two hardware threads."""


class Entrant(NamedTuple):
    """A cell, and the samples that its speed comes from."""

    cell: CellFigures
    samples: list[TimedSample]

    @property
    def slowdown(self) -> float:
        """The most by which other work may have slowed it. If it had peace, those samples show how much."""
        if not self.had_peace:
            return median_high(self._worst_slowdown(sample) for sample in self.samples if sample.was_crowded)
        in_peace = [sample.seconds for sample in self.samples if not sample.was_crowded]
        return geometric_mean(sample.seconds for sample in self.samples) / geometric_mean(in_peace)

    @property
    def had_peace(self) -> bool:
        """It had peace in all repeats, or in half of all samples. A few short timings can miss their neighbour."""
        repeats = [sample for sample in self.samples if sample.kind == "repeat"]
        if repeats and not any(sample.was_crowded for sample in repeats):
            return True
        return sum(sample.was_crowded for sample in self.samples) <= len(self.samples) / 2

    @property
    def was_starved(self) -> bool:
        """Other work starved a CPU. An accelerator needs few of its threads, and a process beside it may be idle."""
        return not self._is_accelerator and math.isinf(self.slowdown)

    @property
    def _is_accelerator(self) -> bool:
        return KINDS[self.cell.device.kind].is_accelerator

    def _worst_slowdown(self, sample: TimedSample) -> float:
        unbounded = Hindrance.SHARED_CARD if self._is_accelerator else Hindrance.HEAVY_LOAD
        if any(disturbance.hindrance is unbounded for disturbance in sample.disturbances):
            return math.inf
        return LIGHT_SLOWDOWN


def explains_lead(fast: Entrant, slow: Entrant, lead: float) -> bool:
    """Return whether other work may have slowed the slower cell by the whole factor `lead`.

    An interval cannot show this, as a steady neighbour slows every sample alike.
    """
    if slow.was_starved:
        return True
    if math.isinf(slow.slowdown):  # Its card was shared. Two modes that took turns on it had the same company.
        return fast.had_peace or fast.cell.records.device != slow.cell.records.device
    return slow.slowdown >= lead and not _suffered_as_much(fast, slow)


def _suffered_as_much(fast: Entrant, slow: Entrant) -> bool:
    """Return whether a light load cost the faster cell as much. The more threads wait for a core, the worse."""
    if fast.had_peace or fast.cell.device.kind != slow.cell.device.kind:
        return False
    return runs.busy_threads(fast.cell.runs[0]) >= runs.busy_threads(slow.cell.runs[0])
