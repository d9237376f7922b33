"""What cells can be compared in."""

from collections.abc import Callable
from typing import NamedTuple

from devicebench.aggregate.cell import CellFigures


class Measure(NamedTuple):
    """A positive amount of which less is better. Speed-ups, the ranking, the winner and the gate take any."""

    name: Callable[[CellFigures], str]
    samples: Callable[[CellFigures], list[float]]
    """Independent ones, or none if the cell was not measured."""
    by_round: bool = False
    """The samples are those of the cell's `rounds`, where it has any."""


EPOCH_TIME = Measure(lambda cell: f"time per {cell.length.epoch_name}", lambda cell: cell.epoch_times, by_round=True)
TOTAL_TIME = Measure(lambda _: "time with set-up", lambda cell: cell.total_times)
