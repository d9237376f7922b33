"""The rules and phrases that say which device or mode is the fastest, in training and in serving alike."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from devicebench.results.cell import CellFigures, by_device
from devicebench.results.comparison import MARGIN, Comparison
from devicebench.results.report.words import times

CLOSE = 1.1
"""A larger lead that the intervals do not confirm is an open question, and no tie."""
WIDE = 1.5
"""An interval that spans more than this factor may hide a real lead."""


class Standing(Enum):
    ALONE = auto()
    """There is at most one contender."""
    WIN = auto()
    TIE = auto()
    """Several contenders have about the same speed."""
    GUESS = auto()
    """One contender is well ahead, but noise could explain its lead."""
    TOO_BUSY = auto()
    """Other work has disturbed the leaders so much that their times say nothing."""


@dataclass
class Contest:
    """The devices of a comparison, each at its best, or else the modes of its only device."""

    comparison: Comparison

    @cached_property
    def is_about_modes(self) -> bool:
        return len(by_device(self.comparison.timed)) == 1

    @cached_property
    def contenders(self) -> list[CellFigures]:
        """The contenders, with the fastest first."""
        ranking = self.comparison.ranking
        if self.is_about_modes:
            return ranking
        return [cells[0] for cells in by_device(ranking).values()]

    @property
    def best(self) -> CellFigures:
        return self.contenders[0]

    @cached_property
    def _unbeaten(self) -> list[CellFigures]:
        """The other contenders that the best one does not clearly beat."""
        return [cell for cell in self.contenders[1:] if cell in self.comparison.leaders]

    @property
    def rival(self) -> CellFigures:
        """The fastest contender that the best one does not clearly beat, or else the runner-up."""
        if self._unbeaten:
            return self._unbeaten[0]
        return self.contenders[1]

    @cached_property
    def tied(self) -> list[CellFigures]:
        """The best contender, and those that are about as fast."""
        close = [cell for cell in self._unbeaten if self.comparison.ratio(cell, self.best).value < CLOSE]
        return [self.best, *close]

    @cached_property
    def standing(self) -> Standing:
        # A failed parity check is the graver news, and the headline must give it.
        if self.contenders and not self.best.parity_failed and self._was_too_busy():
            return Standing.TOO_BUSY
        if len(self.contenders) < 2:
            return Standing.ALONE
        if not self._unbeaten:
            return Standing.WIN
        if len(self.tied) > 1:
            return Standing.TIE
        return Standing.GUESS

    def _was_too_busy(self) -> bool:
        if len(self.contenders) == 1:
            return self.comparison.was_starved(self.best)
        others = self.comparison.leaders[1:]
        if not self.is_about_modes:
            others = [cell for cell in others if cell.records.device != self.best.records.device]
        return any(map(self._is_hidden_by_other_work, others))

    def _is_hidden_by_other_work(self, other: CellFigures) -> bool:
        """Return whether other work hides how a cell that is not clearly beaten compares with the best one."""
        comparison, best = self.comparison, self.best
        lead, low, high = comparison.ratio(other, best)
        if low and high and high / low > WIDE and comparison.was_crowded([best, other]):
            return True
        if lead >= CLOSE:
            return comparison.other_work_explains(best, other, lead)
        # A tie is false if other work has taken away the lead of either.
        return comparison.other_work_explains(best, other, CLOSE) or comparison.other_work_explains(other, best, CLOSE)

    @property
    def question(self) -> str:
        """What a machine that was too busy could not tell."""
        if len(self.contenders) == 1:
            return "how fast the model is"
        return "which is the fastest"

    def lead(self, cell: CellFigures, other: CellFigures, other_name: str) -> str:
        """Return words such as '2.00x (1.96 to 2.05) as fast as cpu'. Only a win is called 'as fast'."""
        ratio = times(self.comparison.ratio(other, cell))
        if self.standing is Standing.WIN:
            return f"{ratio} as fast as {other_name}"
        return f"{ratio} the speed of {other_name}"

    def best_guess(self, best_name: str) -> str:
        """Return a clause that names the best contender, and says why it is no winner."""
        low = self.comparison.ratio(self.rival, self.best).low
        if low is None:
            doubt = "one repeat cannot confirm it"
        elif low > MARGIN:
            doubt = "with this many to choose from, its lead could be chance"
        else:
            doubt = "its lead is not certain"
        return f"the best guess is {best_name}, but {doubt}"
