"""The rule that says whether other work on the machine could have caused one cell's lead over another."""

from statistics import geometric_mean, median_high
from typing import NamedTuple

from devicebench.results import runs
from devicebench.results.cell import CellFigures
from devicebench.results.samples import TimedSample


class Entrant(NamedTuple):
    """A cell, and the samples that its speed comes from."""

    cell: CellFigures
    samples: list[TimedSample]

    @property
    def slowdown(self) -> float:
        """The most by which other work may have slowed it. If half of its samples had peace, they show how much."""
        if self.was_mostly_crowded:
            return median_high(sample.worst_slowdown for sample in self.samples if sample.was_crowded)
        in_peace = [sample.seconds for sample in self.samples if not sample.was_crowded]
        return geometric_mean(sample.seconds for sample in self.samples) / geometric_mean(in_peace)

    @property
    def was_mostly_crowded(self) -> bool:
        """A few samples that seem to have had peace prove nothing, as a short timing can miss its neighbour."""
        return sum(sample.was_crowded for sample in self.samples) > len(self.samples) / 2


def explains_lead(fast: Entrant, slow: Entrant, lead: float) -> bool:
    """Return whether other work may have slowed the slower cell by the whole factor `lead`.

    An interval cannot show this, as a steady neighbour slows every sample alike.
    """
    return slow.slowdown >= lead and not _suffered_as_much(fast, slow)


def _suffered_as_much(fast: Entrant, slow: Entrant) -> bool:
    """Return whether the faster cell bore at least the same load. The more threads wait for a core, the worse."""
    if fast.cell.device.kind != slow.cell.device.kind:
        return False
    if not fast.was_mostly_crowded or fast.slowdown < slow.slowdown:
        return False
    return runs.busy_threads(fast.cell.runs[0]) >= runs.busy_threads(slow.cell.runs[0])
