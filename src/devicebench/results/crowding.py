"""The rule that says whether other work on the machine could have caused one cell's lead over another."""

from statistics import geometric_mean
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
        """The most by which other work may have slowed it. Where some samples had peace, they show how much."""
        in_peace = [sample.seconds for sample in self.samples if not sample.was_crowded]
        if in_peace:
            return geometric_mean(sample.seconds for sample in self.samples) / geometric_mean(in_peace)
        return max(sample.worst_slowdown for sample in self.samples)

    @property
    def had_no_peace(self) -> bool:
        return all(sample.was_crowded for sample in self.samples)


def explains_lead(fast: Entrant, slow: Entrant, lead: float) -> bool:
    """Return whether other work may have slowed the slower cell by the whole factor `lead`.

    An interval cannot show this, as a steady neighbour slows every sample alike.
    """
    return slow.slowdown >= lead and not _suffered_as_much(fast, slow)


def _suffered_as_much(fast: Entrant, slow: Entrant) -> bool:
    """Return whether the faster cell bore at least the same load. The more threads wait for a core, the worse."""
    if not fast.had_no_peace or fast.slowdown < slow.slowdown or fast.cell.device.kind != slow.cell.device.kind:
        return False
    return runs.busy_threads(fast.cell.runs[0]) >= runs.busy_threads(slow.cell.runs[0])
