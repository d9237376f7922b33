"""The first screen of an experiment's forecasts, and the section with their details."""

import math

import pandas as pd

from devicebench.records.forecast import Forecast
from devicebench.results.choice import ALIKE, best_change
from devicebench.results.comparison import Comparison
from devicebench.results.forecasts import notes_of
from devicebench.results.notes import limits_of
from devicebench.results.report import card_words, figures
from devicebench.results.report.blocks import Answer, Block, Bullets, Details, Figure, Headline, Table, Tone
from devicebench.results.report.card_words import (
    change_words,
    cost_of,
    cost_words,
    gibibytes,
    has_a_run,
    time_words,
    title,
)
from devicebench.results.report.labels import said_once
from devicebench.results.report.outlook import Outlook, how_words
from devicebench.results.report.words import BLANK, duration, duration_and_range, number, number_range, series

DETAILS = ["Card", "Precision", "Step", "Measured step", "Memory (GiB)", "Fits", "Largest batch", "Limited by"]
WORTH_A_PLOT = 1.5
"""The ratio of the slowest card's time to the fastest's from which they are plotted."""


def forecasts(comparison: Comparison) -> list[Block]:
    outlook = Outlook(comparison)
    if not outlook.forecasts:
        return []
    details = Table(DETAILS, [_details(each) for each in outlook.forecasts if each.fits])
    blocks: list[Block] = [
        Details("All changes that make it fit or save a tenth", [_changes(outlook)]),
        Details("Each card and precision", [details]),
    ]
    is_a_script = any(cell.status == "skipped" or cell.was_observed for cell in comparison.cells)
    if is_a_script or not comparison.cells:  # Then the first screen has the forecast.
        return blocks
    plot = _plot(outlook)
    return [_cards_table(outlook), *([plot] if plot else []), Bullets(_notes(outlook)), *blocks]


def forecast_answer(comparison: Comparison) -> Answer:
    outlook = Outlook(comparison)
    if not outlook.forecasts:
        headline = Headline("Nothing was trained.", "Any forecasts are in its study's own report.", Tone.OPEN)
        return Answer(comparison.name, headline, Table([], []), {})
    return Answer(
        title=comparison.name,
        headline=outlook.headline(),
        table=_cards_table(outlook),
        hardware={},
        lists_cards=True,
        figure=_plot(outlook),
        sentences=outlook.sentences(),
        findings=outlook.findings(),
        warnings=_notes(outlook) if outlook.subject.fits else [],
    )


def _as_it_fits(forecast: Forecast) -> tuple[Forecast, str]:
    """Return the forecast with the change that it needs, if there is one, and the words for whether it fits."""
    change = best_change(forecast)
    if change and forecast.fits == "no":
        return change.forecast, f"only with {change_words(change)}"
    if change and change.forecast.fits == "yes":
        return forecast, f"maybe; sure with {change_words(change)}"
    return forecast, forecast.fits or BLANK


def _are_alike(first: Forecast, second: Forecast) -> bool:
    (first, first_fits), (second, second_fits) = _as_it_fits(first), _as_it_fits(second)
    if (first_fits, first.count) != (second_fits, second.count) or first.measured_on or second.measured_on:
        return False
    if first.fits != "no" and (first.price_per_hour is None) != (second.price_per_hour is None):
        return False
    if first.fits == "no" or not first.step_seconds or not second.step_seconds:
        return first.fits == "no" or first.step_seconds == second.step_seconds
    return 1 / ALIKE <= first.pace_seconds / second.pace_seconds <= ALIKE


def _in_order(outlook: Outlook) -> list[Forecast]:
    """Return the cards that it fits as it is, and then the others, each with the cheapest first."""

    def rank(forecast: Forecast) -> tuple[bool, bool, float]:
        shown, _ = _as_it_fits(forecast)
        cost = cost_of(shown)
        return not forecast.fits_as_seen, shown.fits == "no", cost.value if cost else math.inf

    return sorted((each for each in outlook.main if each.fits), key=rank)


def _cards_table(outlook: Outlook) -> Table:
    """Return a row for each card. Cards that do not differ share one."""
    groups: list[list[Forecast]] = []
    for forecast in _in_order(outlook):
        alike = next((group for group in groups if _are_alike(group[0], forecast)), None)
        if alike:
            alike.append(forecast)
        else:
            groups.append([forecast])
    cost = "Cost" if has_a_run(outlook.subject) else f"Cost of {card_words.STEPS_FOR_A_COST:,} steps"
    return Table(["Card", "Forecast time", cost, "Needs GiB", "Fits"], list(map(_row, groups))).without_blank_columns()


def _row(group: list[Forecast]) -> list[str]:
    shown = [_as_it_fits(each)[0] for each in group]
    first, fits = _as_it_fits(group[0])
    assert first.peak_memory_bytes
    size = gibibytes(first.peak_memory_bytes.value)
    time = cost = BLANK
    if first.fits != "no":
        time = time_words(first, with_range=True)
        priced = sorted((each for each in shown if cost_of(each)), key=lambda each: cost_of(each) or ())
        cost = " to ".join(dict.fromkeys(cost_words(each, with_unit=False) for each in priced[:1] + priced[-1:]))
    return [
        ", ".join(map(title, group)),
        time,
        cost or BLANK,
        f"over {size}" if first.memory_is_a_floor else size,
        fits,
    ]


def _changes(outlook: Outlook) -> Bullets:
    items = []
    for change in (each for forecast in outlook.main for each in forecast.changes):
        changed = change.forecast
        assert changed.peak_memory_bytes
        figures = f"{card_words.time_and_cost(changed)}, in {gibibytes(changed.peak_memory_bytes.value)} GiB"
        items.append(f"{title(changed)}, with {change_words(change)}: {figures}. Write {how_words(change)}")
    return Bullets(items)


def _precision(forecast: Forecast) -> str:
    return forecast.precision_name.replace("amp", "autocast")


def _details(forecast: Forecast) -> list[str]:
    assert forecast.peak_memory_bytes and forecast.fits
    return [
        title(forecast),
        _precision(forecast),
        duration_and_range(forecast.step_seconds),
        duration(forecast.measured_step_seconds),
        number_range(forecast.peak_memory_bytes.times(1 / card_words.GIBIBYTE)),
        forecast.fits,
        number(forecast.largest_batch_size, 1),
        forecast.limited_by or BLANK,
    ]


def _notes(outlook: Outlook) -> list[str]:
    """Return each note that the verdict leaves unsaid. One that does not hold for all cards names its own."""
    subject = outlook.subject
    in_the_verdict = [note for note in notes_of(subject) if note not in subject.notes]
    if subject.course.doubts or not subject.step_seconds:
        limits = {clause.lower() for clause in limits_of(subject.course)}
        in_the_verdict = [note for note in in_the_verdict if note.lower() not in limits]
    common, remarks = [], []
    for forecast in outlook.main:
        for note in (each for each in notes_of(forecast) if each not in in_the_verdict):
            sentence = f"{note.removesuffix('.')}."
            if all(note in notes_of(other) for other in outlook.main):
                common.append(sentence)
            elif forecast.count > 1 and all(note in notes_of(other) for other in outlook.main if other.count > 1):
                remarks.append(("Several cards", sentence))
            else:
                remarks.append((title(forecast), sentence))
    if any(best_change(each) for each in outlook.main if each.fits == "no"):
        common.append("A row that names a change has the figures with it. changes.csv says what to write.")
    return [*dict.fromkeys(common), *said_once(dict.fromkeys(remarks)), *_prices(outlook)]


def _prices(outlook: Outlook) -> list[str]:
    costed = [each for each in outlook.main if cost_of(_as_it_fits(each)[0])]
    own = list(dict.fromkeys(each.card_title for each in costed if not each.price_list))
    lists = [each.price_list for each in costed if each.price_list]
    sentences = []
    if lists and own:
        sentences.append(f"Costs are at your own price for the {series(own)}, and otherwise at {lists[0]}.")
    elif lists:
        sentences.append(f"Costs are at {lists[0]}, for the cards alone. Give your own with --price or price_per_hour.")
    unpriced = [title(each) for each in outlook.choice.sure if each.price_per_hour is None]
    if costed and unpriced:
        sentences.append(f"There is no price in {costed[0].currency} for: {series(unpriced)}. That may be cheaper.")
    return sentences


def _plot(outlook: Outlook) -> Figure | None:
    points = []
    for forecast, fits in map(_as_it_fits, _in_order(outlook)):
        cost, seconds = cost_of(forecast), card_words.seconds_of(forecast)
        if cost and cost.value and seconds and forecast.fits != "no":
            label = title(forecast) + ("" if fits == "yes" else "*")
            points.append({"label": label, "cost": cost.value, **seconds._asdict()})
    frame = pd.DataFrame(points)
    if frame.empty or frame["value"].max() < WORTH_A_PLOT * frame["value"].min():
        return None
    currency = next(each.currency for each in outlook.main if each.price_per_hour is not None)
    return figures.cost_against_time(frame, currency or "", is_a_run=has_a_run(outlook.subject))
