"""The choice of which timings to take.

A round times every cell of one experiment once. As in Stein's procedure, a first stage of fixed size shows the
spread, and that sets how many rounds there will be. No interval is looked at until they are all taken.
"""

from collections.abc import Callable

from devicebench.records import CellResults, Failure, Results, Timing
from devicebench.results import precision, runs
from devicebench.results.cell import CellFigures
from devicebench.results.comparison import Comparison, comparisons

TakeTiming = Callable[[CellResults, int, float], Timing | Failure]
"""A function that takes one timing, given the cell, the round's number and the seconds that are left."""
ROUNDS_TO_DISAGREE = 3
"""The rounds that show timings to disagree with the repeats. Fewer may disagree by chance."""


class Planner:
    """A planner that adds timings to the cells of `results`. Those that they have already count against the budget."""

    def __init__(self, results: Results, take: TakeTiming, most_timings: int | None = None) -> None:
        self._results = results
        self._take = take
        self._most_timings = most_timings
        self._goals: dict[str, int] = {}
        """The number of rounds that each experiment is to get."""
        self._closed: set[str] = set()
        """The experiments that get no more rounds, because one failed or did not fit in the budget."""
        self._is_busy = False
        """A flag that is set once a disturbed timing was taken again in vain, until one is undisturbed."""

    def spend(self) -> None:
        """Take rounds until no experiment wants another, or can have it."""
        while True:
            waiting = [each for each in comparisons(self._results) if self._wants_a_round(each)]
            if not waiting:
                return
            comparison = min(waiting, key=self._progress)
            if not self._take_round(comparison):
                self._closed.add(comparison.name)

    def _wants_a_round(self, comparison: Comparison) -> bool:
        """Return whether an experiment is short of its goal. A goal that was reached is first set anew."""
        name = comparison.name
        if name in self._closed or len(comparison.timed) < 2:
            return False
        if _timings_cannot_help(comparison):
            return False
        if precision.rounds(comparison) >= self._goals.get(name, 0):
            self._goals[name] = precision.rounds_wanted(comparison)
        return precision.rounds(comparison) < self._goals[name]

    def _progress(self, comparison: Comparison) -> tuple[int, float]:
        """Return a key that puts first stages first, and then the experiment that is furthest from its goal."""
        done = precision.rounds(comparison)
        return min(done, precision.FIRST_STAGE), done / self._goals[comparison.name]

    def _take_round(self, comparison: Comparison) -> bool:
        """Time each of an experiment's cells, and return whether the round was completed.

        A disturbed timing is taken again, unless the machine is known to be busy.
        """
        number = _next_round_number(comparison)
        cells = list(comparison.timed)
        if number % 2:  # The order alternates, so that no cell is always the later one.
            cells.reverse()
        for position, cell in enumerate(cells):
            cells_left = cells[position:]
            if not self._affords(cells_left):
                return False
            if not self._add_timing(cell, number):
                return False
            if self._was_disturbed(cell) and not self._is_busy and self._affords(cells_left):
                if not self._add_timing(cell, number):
                    return False
                self._is_busy = True
            if not self._was_disturbed(cell):
                self._is_busy = False
        return True

    def _add_timing(self, cell: CellFigures, round_number: int) -> bool:
        """Take a timing, add it or its failure to the cell's records, and return whether it succeeded."""
        found = self._take(cell.records, round_number, self._seconds_left)
        if isinstance(found, Failure):
            cell.records.timing_failure = found
            return False
        cell.records.timings.append(found)
        return True

    def _was_disturbed(self, cell: CellFigures) -> bool:
        """Return whether something disturbed the cell's latest timing."""
        return bool(runs.timing_disturbances(cell.records.timings[-1], cell.runs[0]))

    @property
    def _seconds_left(self) -> float:
        return self._results.timing_budget - precision.seconds_spent(self._results.cells)

    def _affords(self, cells: list[CellFigures]) -> bool:
        """Return whether the budget has room for one timing of each of these cells."""
        taken = sum(len(cell.timings) for cell in self._results.cells)
        if self._most_timings and taken + len(cells) > self._most_timings:
            return False
        return precision.seconds_to_time(cells, self._results.cells) <= self._seconds_left


def _next_round_number(comparison: Comparison) -> int:
    last = -1
    for cell in comparison.cells:
        for timing in cell.records.timings:
            last = max(last, timing.round)
    return last + 1


def _timings_cannot_help(comparison: Comparison) -> bool:
    """Return whether timings have been seen not to stand for this experiment's whole epochs."""
    for cell in comparison.timed:
        if cell.slowing:
            return True
        rounds_taken = cell.timings_taken - cell.timings_retaken
        if cell.why_timings_mislead and rounds_taken >= ROUNDS_TO_DISAGREE:
            return True
    return False
