"""The times by which cells can be compared."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from devicebench.results.cell import CellFigures
from devicebench.results.notes import Note, notes_on
from devicebench.results.samples import TimedSample
from devicebench.results.serving import Served


def _run_dates(cell: CellFigures) -> list[datetime]:
    return [run.date for run in cell.runs]


class Measure(NamedTuple):
    """A positive amount of which less is better. Speed-ups, the ranking, the winner and the gate take any."""

    name: Callable[[CellFigures], str]
    samples: Callable[[CellFigures], list[float]]
    """A cell's independent samples, or none if the cell was not measured."""
    by_round: bool = False
    """The samples are those of the cell's `rounds`, where it has any."""
    notes: Callable[[CellFigures], list[Note]] = notes_on
    dates: Callable[[CellFigures], list[datetime]] = _run_dates
    """The dates on which the samples were taken, as far as they are known."""
    counted: Callable[[CellFigures], list[TimedSample]] = lambda cell: cell.counted
    """The timed samples behind the amounts, with what disturbed them."""


EPOCH_TIME = Measure(lambda cell: f"time per {cell.length.epoch_name}", lambda cell: cell.epoch_times, by_round=True)
ITEM_TIME = Measure(
    lambda _: "time per item", lambda cell: [each / (cell.batch_size or 1) for each in cell.epoch_times]
)
"""The measure where the batch differs between devices."""
TOTAL_TIME = Measure(lambda _: "time with set-up", lambda cell: cell.total_times)


def latency(batch_size: int) -> Measure:
    return Measure(
        lambda _: f"latency at batch {batch_size}",
        lambda cell: Served(cell, batch_size).median_times,
        notes=lambda cell: Served(cell, batch_size).notes,
        dates=lambda cell: [process.date for process in cell.records.inference],
        counted=lambda cell: [repeat.sample() for repeat in Served(cell, batch_size).repeats],
    )
