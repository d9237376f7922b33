"""The width of an experiment's intervals, and the rounds and seconds that it takes to narrow them."""

import math
from collections.abc import Iterable
from statistics import fmean

from devicebench.records import CellResults
from devicebench.results import runs
from devicebench.results.cell import CellFigures
from devicebench.results.comparison import Comparison
from devicebench.results.rounds import FIRST_STAGE
from devicebench.study.window import training_seconds


def rounds(comparison: Comparison) -> int:
    """Return how many samples every timed cell has."""
    return min(len(comparison.samples(cell)) for cell in comparison.timed)


def widest_error(comparison: Comparison) -> float | None:
    """Return the largest share by which an interval reaches above its speed-up, or None if one has no interval."""
    errors = []
    for cell in comparison.timed:
        speedup = comparison.speedup(cell)
        if speedup is None:
            continue
        if speedup.high is None:
            return None
        errors.append(speedup.high / speedup.value - 1)
    return max(errors, default=None)


def rounds_wanted(comparison: Comparison) -> int:
    """Return how many rounds to take in all: the first stage, and after it as many as the margin of error needs."""
    done = rounds(comparison)
    if done < FIRST_STAGE:
        return FIRST_STAGE
    return max(done, rounds_for_margin(comparison))


def rounds_for_margin(comparison: Comparison) -> int:
    """Return Stein's count of the rounds that bring the widest interval within the margin of error."""
    error = widest_error(comparison)
    margin = comparison.results.margin_of_error
    if error is None or margin is None:
        return FIRST_STAGE
    return math.ceil(rounds(comparison) * (math.log1p(error) / math.log1p(margin)) ** 2)


def seconds_spent(cells: Iterable[CellResults]) -> float:
    """Return how much of the timing budget these cells have used."""
    return sum(_wall_seconds(cell) for cell in cells)


def _wall_seconds(cell: CellResults) -> float:
    return sum(timing.wall_seconds for timing in cell.timings)


def seconds_to_time(cells: Iterable[CellFigures], study: list[CellResults]) -> float:
    """Estimate how long it takes to time each cell once. A cell that has no timing yet is judged by its runs."""
    total = 0.0
    for cell in cells:
        if cell.records.timings:
            total += fmean(timing.wall_seconds for timing in cell.records.timings)
            continue
        setup_seconds = fmean(run.setup_seconds for run in cell.runs)
        total += start_seconds(study) + setup_seconds
        total += training_seconds(cell.mean(runs.step_seconds) or 0, setup_seconds)
    return total


def start_seconds(study: list[CellResults]) -> float:
    """Return the least time that a timing's process took to start and end, or 0 before the first timing."""
    starts = []
    for cell in study:
        for timing in cell.timings:
            starts.append(timing.wall_seconds - timing.setup_seconds - timing.seconds)
    return min(starts, default=0)
