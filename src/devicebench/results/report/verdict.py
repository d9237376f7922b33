"""The one sentence that says which device to use. With one device, it says which mode."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

from devicebench.config.experiment import MODES
from devicebench.results.advice import WHEN_IDLE
from devicebench.results.cell import CellFigures, by_device
from devicebench.results.comparison import Comparison
from devicebench.results.report.blocks import Headline, Tone
from devicebench.results.report.contest import WIDE, Contest, Standing
from devicebench.results.report.labels import Prices, name, run_time
from devicebench.results.report.words import number, score, series


class Quality(NamedTuple):
    """A clause that compares two models, such as 'its loss is worse (2.1 against 1.9)'."""

    clause: str
    is_worse: bool = False


def quality(comparison: Comparison, cell: CellFigures, other: CellFigures) -> Quality:
    """Compare one cell's model with another's in the leading metric."""
    metric = comparison.metric
    difference = comparison.metric_difference(metric, cell, other)
    if difference is None:
        if "timed" in (cell.status, other.status):
            return Quality(f"{metric.name} was not compared, as time_limit stopped the training")
        return Quality(f"{metric.name} was not compared, as it is not finite in every repeat")
    ours = score(metric, cell.score(metric.name))
    theirs = score(metric, other.score(metric.name))
    both = f"{ours} against {theirs}"
    if difference.low is None or difference.high is None:
        return Quality(f"its {metric.name} is {both}")
    # Rounding alone can give a tiny difference of one sign in every repeat, which an interval would call real.
    if ours == theirs:
        return Quality(f"{metric.name} is the same ({ours})")
    if difference.low <= 0 <= difference.high:
        return Quality(f"{metric.name} shows no clear difference ({both})")
    is_higher = difference.value > 0
    if metric.higher_is_better is None:
        return Quality(f"its {metric.name} is {'higher' if is_higher else 'lower'} ({both})")
    if is_higher == metric.higher_is_better:
        return Quality(f"its {metric.name} is better ({both})")
    return Quality(f"its {metric.name} is worse ({both})", is_worse=True)


@dataclass
class TrainingVerdict:
    """The writer of an experiment's headline."""

    contest: Contest
    prices: Prices

    @property
    def comparison(self) -> Comparison:
        return self.contest.comparison

    def headline(self) -> Headline:
        if all(cell.status == "failed" for cell in self.comparison.cells):
            return Headline("It failed on every device and in every mode.", "", Tone.BAD)
        if not self.comparison.timed:
            return self._untrained()
        standing = self.contest.standing
        if standing is Standing.ALONE:
            return self._alone()
        if standing is Standing.WIN:
            return self._win()
        if standing is Standing.TOO_BUSY:
            return Headline(f"The machine was too busy to tell {self.contest.question}.", WHEN_IDLE, Tone.OPEN)
        if standing is Standing.TIE:
            return self._tie()
        return self._guess()

    def _untrained(self) -> Headline:
        cells, metric = self.comparison.cells, self.comparison.metric
        rest = "so there are no speeds to compare"
        if any(cell.records.sweep or cell.records.inference for cell in cells):
            rest = "so there are no training times to compare"
        means = [cell.score(metric.name) for cell in cells]
        values = [mean for mean in means if mean is not None]
        if values:
            low, high = score(metric, min(values)), score(metric, max(values))
            if low == high:
                rest += f"; {metric.name} is {low}"
            else:
                rest += f"; {metric.name} is between {low} and {high}"
        return Headline("Nothing was trained,", f"{rest}.", Tone.OPEN)

    def _alone(self) -> Headline:
        comparison, cell = self.comparison, self.contest.best
        lead = f"Only {name(comparison, cell)} was timed:"
        if len(comparison.timed) > 1:
            lead = f"Only {name(comparison, cell)} can be relied on:"
        clauses = [f"it trains at {number(cell.items_per_second)} {comparison.unit}/s", self._run_clause(cell)]
        value = cell.score(comparison.metric.name)
        if value is not None:
            clauses.append(f"its {comparison.metric.name} is {score(comparison.metric, value)}")
        return Headline(lead, f"{_joined(clauses)}.", Tone.BAD if cell.parity_failed else Tone.OPEN)

    def _win(self) -> Headline:
        best, second = self.contest.best, self.contest.rival
        second_name = self._name(second)
        if len(self.contest.contenders) > 2:
            second_name = f"the runner-up, {second_name}"
        speed = f"it trains {self.contest.lead(best, second, second_name)}"
        if quality(self.comparison, best, second).is_worse:
            lead = f"the fastest is {self._name(best)}, but it gives a worse model"
            return self._sentence(lead, speed, best, second, Tone.OPEN)
        lead = f"use {self._name(best)}"
        if (best.total_seconds or 0) > (second.total_seconds or 0):
            lead += " for longer runs than this"
        tone = Tone.CLEAR
        if self.comparison.is_doubtful(best) or self.comparison.is_doubtful(second):
            tone = Tone.OPEN
        return self._sentence(lead, speed, best, second, tone)

    def _tie(self) -> Headline:
        cells = self.contest.tied
        choice, reason = self._preferred(cells)
        others = [cell for cell in cells if cell is not choice]
        other = others[0]
        names = series([self._short_name(cell) for cell in cells], "or")
        lead = f"either {names} will do"
        if len(cells) > 2:
            lead = f"any of {names} will do"
        ratio = self.comparison.ratio(other, choice)
        is_narrow = ratio.low and ratio.high and ratio.high / ratio.low < WIDE
        if not is_narrow:
            lead = f"as far as these timings show, {lead}"
        subject = self._name(choice)
        if self._models_differ(cells):
            lead = f"speed does not decide between {series([self._name(cell) for cell in cells])}"
        elif reason:
            lead = f"{lead}, so take {self._name(choice)}, {reason}"
            subject = "it"
        speed = f"{subject} measured {self.contest.lead(choice, other, self._name(other))}"
        if ratio.low is None:
            speed += " in one repeat"
        return self._sentence(lead, speed, choice, other, Tone.OPEN)

    def _guess(self) -> Headline:
        best, rival = self.contest.best, self.contest.rival
        speed = f"it measured {self.contest.lead(best, rival, self._name(rival))}"
        return self._sentence(self.contest.best_guess(self._name(best)), speed, best, rival, Tone.OPEN)

    def _models_differ(self, cells: list[CellFigures]) -> bool:
        """Return whether any of the cells failed the parity check, or gives a worse model than another."""
        for cell, other in permutations(cells, 2):
            if cell.parity_failed or quality(self.comparison, cell, other).is_worse:
                return True
        return False

    def _preferred(self, cells: list[CellFigures]) -> tuple[CellFigures, str | None]:
        """Choose among cells of about one speed, and return the reason if there is one."""
        grounds: dict[str, Callable[[CellFigures], Any]] = {}
        if self.contest.is_about_modes:
            grounds["which is simpler"] = mode_rank
        if self.prices.are_comparable(cells):
            grounds["which is cheaper per hour"] = lambda cell: cell.device.price_per_hour
        grounds["which is smaller"] = _size
        for reason, key in grounds.items():
            if len(set(map(key, cells))) > 1:
                return min(cells, key=key), reason
        return cells[0], None

    def _sentence(self, lead: str, speed: str, cell: CellFigures, other: CellFigures, tone: Tone) -> Headline:
        """Complete a headline. `lead` starts with a word of ours, so that a user's name never changes its case."""
        model = quality(self.comparison, cell, other).clause
        broken = [self._name(each) for each in (cell, other) if each.parity_failed]
        if broken:
            model = f"{series(broken)} FAILED the parity check, so the model may not be the same"
        if cell.parity_failed:
            lead = f"do not rely on {self._name(cell)} yet"
            tone = Tone.BAD
        if not self.contest.is_about_modes:
            lead = lead[0].upper() + lead[1:]
        elif len(by_device(self.comparison.cells)) > 1:
            lead = f"On {cell.records.device}, the only device that was timed, {lead}"
        else:
            lead = f"On {cell.records.device}, {lead}"
        return Headline(f"{lead}:", f"{_joined([speed, self._run_clause(cell, other), model])}.", tone)

    def _run_clause(self, cell: CellFigures, other: CellFigures | None = None) -> str:
        """Return a clause on the time and the cost of a whole run."""
        text = f"a run with set-up takes {run_time(cell)}"
        if other:
            text += f" against {run_time(other)}"
        if cell.device.price_per_hour is not None:
            text += f" and costs {self.prices.run_cost(cell)}"
        return text

    def _name(self, cell: CellFigures) -> str:
        """Name a cell by its device and mode, or by its mode alone if there is one device."""
        if self.contest.is_about_modes:
            return self._short_name(cell)
        return name(self.comparison, cell)

    def _short_name(self, cell: CellFigures) -> str:
        """Name a cell by its device, or by its mode if there is one device."""
        if self.contest.is_about_modes:
            return self.comparison.flagged(cell, cell.records.mode)
        return self.comparison.flagged(cell, cell.records.device)


def mode_rank(cell: CellFigures) -> int:
    """Return a key that sorts the plainest mode first."""
    return list(MODES).index(cell.records.mode)


def _size(cell: CellFigures) -> tuple[int, int]:
    """Return the cell's GPUs and, if it has none, its CPU threads."""
    hardware = cell.runs[0].hardware
    if hardware.gpus:
        return cell.total_count, 0
    return 0, cell.total_count * hardware.threads


def _joined(clauses: list[str]) -> str:
    return f"{', '.join(clauses[:-1])}, and {clauses[-1]}"
