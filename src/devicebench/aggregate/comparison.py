"""The cells of one experiment against each other."""

import math
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

from devicebench.aggregate import runs
from devicebench.aggregate.cell import FLAG, CellFigures
from devicebench.aggregate.intervals import Estimate, difference, paired_difference, ratio
from devicebench.records import ExperimentResults, Results, Run

MARGIN = 1.03
"""A winner's whole interval must lie beyond this."""
SAME_SITTING = timedelta(hours=8)
"""A study that runs past midnight was not made on different days."""


@dataclass
class Comparison:
    name: str
    experiment: ExperimentResults
    cells: list[CellFigures]
    preferred: tuple[str, str | None] | None = None
    """The device, and perhaps the mode, that was asked for as the reference."""

    @cached_property
    def timed(self) -> list[CellFigures]:
        return [cell for cell in self.cells if cell.has_speed]

    @cached_property
    def reference(self) -> CellFigures | None:
        alive = [cell for cell in self.cells if cell.status != "failed"]
        asked = [c for c in alive if self.preferred in ((c.records.device, None), (c.records.device, c.records.mode))]
        return next(iter(asked + alive), None)

    @property
    def any_run(self) -> Run | None:
        return next((cell.runs[0] for cell in self.cells if cell.runs), None)

    def _between(self, slow: CellFigures | None, fast: CellFigures | None) -> Estimate | None:
        if not (slow and fast and slow.has_speed and fast.has_speed):
            return None
        if slow is fast:
            return Estimate(1.0, 1.0, 1.0) if len(slow.runs) > 1 else Estimate(1.0)
        return ratio(slow.epoch_times, fast.epoch_times)

    def speedup(self, cell: CellFigures) -> Estimate | None:
        return self._between(self.reference, cell)

    def speedup_with_setup(self, cell: CellFigures) -> Estimate | None:
        if cell is self.reference or not (self.reference and self.speedup(cell)):
            return self.speedup(cell)
        return ratio(self.reference.total_times, cell.total_times)

    def gains(self, cell: CellFigures) -> tuple[Estimate | None, Estimate | None]:
        """What the device gave in the reference's mode, and what this mode gave on the device."""
        wanted = cell.records.device, self.reference and self.reference.records.mode
        between = next((c for c in self.timed if (c.records.device, c.records.mode) == wanted), None)
        return self._between(self.reference, between), self._between(between, cell)

    def break_even_epochs(self, cell: CellFigures) -> float | None:
        """After how many epochs the extra set-up has paid for itself. None for a cell that is no faster."""
        reference = self.reference
        if not (reference and reference.epoch_seconds and cell.has_speed and cell.epoch_seconds):
            return None
        extra = (cell.mean(runs.overhead_seconds) or 0) - (reference.mean(runs.overhead_seconds) or 0)
        saved = reference.epoch_seconds - cell.epoch_seconds
        return max(0.0, extra / saved) if saved > 0 else None

    def scaling(self, cell: CellFigures) -> tuple[CellFigures, Estimate] | None:
        """The cell with one of the same devices, and the speed-up over it."""

        def unit(figures: CellFigures) -> object:
            hardware = figures.runs[0].hardware
            return figures.records.mode, set(hardware.gpus) or (hardware.cpu, hardware.threads)

        if cell.device.count > 1 and cell.has_speed:
            for single in self.timed:
                if single.device.count == 1 and unit(single) == unit(cell):
                    return single, ratio(single.epoch_times, cell.epoch_times)
        return None

    def accuracy_difference(self, cell: CellFigures, other: CellFigures) -> Estimate | None:
        ours, theirs = cell.accuracies, other.accuracies
        if not (ours and theirs):
            return None
        if list(ours) == list(theirs):
            return paired_difference([*ours.values()], [*theirs.values()], 1 / cell.runs[0].dataset.test_count)
        return difference([*ours.values()], [*theirs.values()])

    @cached_property
    def ranking(self) -> list[CellFigures]:
        return sorted(self.timed, key=lambda cell: cell.epoch_seconds or math.inf)

    def clearly_faster(self, fast: CellFigures, slow: CellFigures) -> bool:
        """The fastest is picked after looking, so every pair counts as a comparison."""
        low = ratio(slow.epoch_times, fast.epoch_times, max(1, math.comb(len(self.timed), 2))).low
        return low is not None and low > MARGIN

    @cached_property
    def leaders(self) -> list[CellFigures]:
        """The fastest cell, and those that cannot be told apart from it."""
        return [
            cell for cell in self.ranking if cell is self.ranking[0] or not self.clearly_faster(self.ranking[0], cell)
        ]

    @property
    def winner(self) -> CellFigures | None:
        return self.leaders[0] if len(self.leaders) == 1 and len(self.timed) > 1 else None

    def doubts(self, cell: CellFigures) -> list[str]:
        """The cell's own, and those of its ratio to the reference."""
        if cell is self.reference or not (self.reference and self.speedup(cell)):
            return cell.doubts
        dates = [run.date for run in (*cell.runs, *self.reference.runs)]
        first, last = min(dates), max(dates)
        if last - first > SAME_SITTING and first.date() != last.date():
            return [
                *cell.doubts,
                f"its speed-up compares runs from different days ({first:%F} and {last:%F})",
            ]
        return cell.doubts

    def label(self, cell: CellFigures) -> str:
        """Every table and figure names a cell by this, so that a doubt goes wherever its numbers go."""
        return f"{cell.name} {FLAG}" if self.doubts(cell) else cell.name

    def note(self, cell: CellFigures) -> str:
        inherited = self.reference and self.reference.doubts and cell is not self.reference and self.speedup(cell)
        return "; ".join(
            [
                *cell.problems,
                *self.doubts(cell),
                *["its reference is doubtful"] * bool(inherited),
                *cell.limits,
            ]
        )


def comparisons(results: Results) -> list[Comparison]:
    found = {
        name: Comparison(name, experiment, [], results.reference) for name, experiment in results.experiments.items()
    }
    for cell in results.cells:
        comparison = found[cell.experiment]
        comparison.cells.append(CellFigures(cell, results.devices[cell.device], comparison.experiment))
    return list(found.values())
