"""The choice among one step's forecasts: the cheapest card that is sure to fit, the fastest, and their ties."""

from dataclasses import dataclass
from functools import cached_property

from devicebench.forecast.changes import LEAST_SAVING
from devicebench.records.forecast import Change, Forecast, Range

ALIKE = 1.05
"""The ratio of two times up to which they count as the same."""
LEAST_GAIN_OF_TWICE_THE_CARDS = 1.5


def lead(fast: Forecast, slow: Forecast) -> Range:
    """Return one card's speed over another's. Their errors partly cancel, so this range is narrower than theirs."""
    ratio = slow.pace_seconds / fast.pace_seconds
    factor = max(fast.lead_factor, slow.lead_factor)
    return Range(ratio, ratio / factor, ratio * factor)


def expense(forecast: Forecast) -> float:
    """Return the cost of `pace_seconds`."""
    assert forecast.price_per_hour is not None
    return forecast.pace_seconds * forecast.price_per_hour / 3600


def best_change(forecast: Forecast) -> Change | None:
    """Return the quickest change that makes it fit these same cards. One that leaves the model alone goes first."""
    changes = [
        each for each in forecast.changes if each.forecast.count == forecast.count and each.forecast.step_seconds
    ]
    if forecast.fits_as_seen or not changes:
        return None
    return min(changes, key=lambda each: (bool(each.learning), each.forecast.pace_seconds))


@dataclass
class Choice:
    forecasts: list[Forecast]
    """The forecasts of one experiment in one precision."""

    @cached_property
    def sure(self) -> list[Forecast]:
        """Those that have a time, and on which all that was seen is sure to fit."""
        return [each for each in self.forecasts if each.step_seconds and each.fits_as_seen]

    @cached_property
    def priced(self) -> list[Forecast]:
        return sorted((each for each in self.sure if each.price_per_hour is not None), key=expense)

    @cached_property
    def fastest(self) -> Forecast | None:
        return min(self.sure, key=lambda each: each.pace_seconds, default=None)

    @cached_property
    def recommended(self) -> Forecast | None:
        return self.priced[0] if self.priced else self.fastest

    def as_cheap(self) -> list[Forecast]:
        """Return those that the errors cannot tell from the cheapest in cost."""
        tied = []
        for each in self.priced[1:]:
            factor = max(ALIKE, each.lead_factor, self.priced[0].lead_factor)
            if expense(each) < factor * expense(self.priced[0]):
                tied.append(each)
        return tied

    def as_fast(self) -> list[Forecast]:
        """Return those that the errors cannot tell from the fastest, with it."""
        assert self.fastest
        leads = [(each, lead(self.fastest, each)) for each in self.sure]
        return [each for each, ratio in leads if ratio.low <= 1 or ratio.value <= ALIKE]

    def cheapest_with_a_change(self) -> Change | None:
        """Return the cheapest way to make it fit a card, if it fits none as it is, or if that beats the cheapest."""
        changes = [change for change in map(best_change, self.forecasts) if change]
        if not self.recommended and not changes:
            changes = [each for forecast in self.forecasts for each in forecast.changes if each.forecast.step_seconds]
        priced = [change for change in changes if change.forecast.price_per_hour is not None]
        if not priced:
            return None if self.recommended else next(iter(changes), None)
        cheapest = min(priced, key=lambda change: expense(change.forecast))
        if not self.priced:
            return cheapest
        to_beat = [
            (1 - LEAST_SAVING) * expense(self.priced[0]),
            *(expense(each.forecast) for each in self.priced[0].changes),
        ]
        return cheapest if expense(cheapest.forecast) < min(to_beat) else None

    def poor_scaling(self) -> tuple[Forecast, Forecast] | None:
        """Return the first two numbers of one card between which more cards stop paying."""
        for more in sorted(self.sure, key=lambda each: each.count):
            fewer = [each for each in self.sure if each.card_title == more.card_title and each.count < more.count]
            if fewer:
                base = max(fewer, key=lambda each: each.count)
                doublings = (more.count // base.count).bit_length() - 1
                if lead(more, base).value < LEAST_GAIN_OF_TWICE_THE_CARDS ** max(1, doublings):
                    return base, more
        return None
