"""The first screen: per experiment, which device to use, in sentences computed from the records."""

from devicebench.aggregate.cell import CellFigures
from devicebench.aggregate.comparison import MARGIN, Comparison
from devicebench.aggregate.intervals import Estimate
from devicebench.aggregate.notes import FLAG, NoteKind
from devicebench.report.blocks import Answer
from devicebench.report.words import duration, goal, money, number, score, score_change, series


def answer(comparison: Comparison) -> Answer:
    sentences: list[str] = []
    if len(comparison.timed) > 1 and (reference := comparison.reference):
        best = comparison.ranking[0]
        other = comparison.ranking[1] if best is reference or not reference.has_speed else reference
        sentences += [
            _speed(comparison, best, other),
            _quality(comparison, best, other),
            _saving(best, other),
        ]
        sentences += _cheapest(comparison, best) + _scaling(comparison)
    else:
        metric = comparison.metric
        for cell in comparison.cells:
            if (value := cell.score(metric.name)) is not None:
                sentences.append(f"Test {metric.name} of {_name(cell)}: {score(metric, value)}.")
    sentences += _target(comparison)
    return Answer(comparison.name, _headline(comparison), sentences, _warnings(comparison))


def _name(cell: CellFigures) -> str:
    return f"{cell.records.device} ({cell.records.mode})"


def _headline(comparison: Comparison) -> str:
    if all(cell.status == "failed" for cell in comparison.cells):
        return "Every cell failed."
    if not comparison.timed:
        return "Nothing was trained, so there are no speeds to compare."
    best = comparison.ranking[0]
    if len(comparison.timed) == 1:
        time = f"{duration(best.epoch_seconds)} per {comparison.length.epoch_name}"
        return f"Only {_name(best)} was timed: {time}, or {_rate(comparison, best)}."
    if comparison.winner:
        return f"Fastest: {_name(best)}."
    if any(len(cell.runs) < 2 for cell in comparison.leaders):
        why = "one repeat gives no interval"
    elif len(comparison.timed) > 2:
        why = f"the interval, corrected for comparing every pair, allows a lead under {MARGIN - 1:.0%}"
    else:
        why = f"the interval allows a lead under {MARGIN - 1:.0%}"
    return f"{series([*map(_name, comparison.leaders)])} cannot be told apart: {why}."


def _as_fast(estimate: Estimate) -> str:
    interval = "" if estimate.low is None else f" (95% interval {number(estimate.low)} to {number(estimate.high)})"
    return f"{number(estimate.value)}x{interval}"


def _rate(comparison: Comparison, cell: CellFigures) -> str:
    return f"{number(cell.items_per_second)} {comparison.unit}/s"


def _speed(comparison: Comparison, best: CellFigures, other: CellFigures) -> str:
    verb = "trains" if comparison.clearly_faster(best, other) else "was measured"
    lead = _as_fast(comparison.ratio(other, best))
    text = f"{_name(best)} {verb} at {_rate(comparison, best)}, {lead} the speed of {_name(other)}"
    second = comparison.ranking[1]
    if comparison.winner and second is not other:
        text += f", and {_as_fast(comparison.ratio(second, best))} that of the next, {_name(second)}"
    return f"{text}."


def _quality(comparison: Comparison, best: CellFigures, other: CellFigures) -> str:
    metric = comparison.metric
    found = comparison.metric_difference(metric, best, other)
    if found is None:
        stopped = [_name(cell) for cell in (best, other) if cell.status == "timed"]
        why = f"time_limit stopped {series(stopped)}" if stopped else "it has no finite value in every repeat"
        return f"Test {metric.name} was not compared, as {why}."
    ours, theirs = (score(metric, cell.score(metric.name)) for cell in (best, other))
    # Rounding alone can give a tiny difference of one sign in every repeat, which an interval would call real.
    if ours == theirs and not metric.is_share:
        return f"Test {metric.name} is {ours} for both."
    both = f"{ours} against {theirs}"
    if found.low is None or found.high is None:
        return f"Test {metric.name} is {both}; one repeat cannot show whether that differs."
    amount, interval = score_change(metric, found)
    figures = f"{both} ({amount}, 95% interval {interval})"
    if found.low <= 0 <= found.high:
        return f"Test {metric.name}: no difference detected, {figures}."
    is_higher = found.value > 0
    verdict = "higher" if is_higher else "lower"
    if metric.higher_is_better is not None:
        verdict += ", which is better" if is_higher == metric.higher_is_better else ", which is worse"
    return f"Its {metric.name} is {verdict}: {figures}."


def _saving(best: CellFigures, other: CellFigures) -> str:
    ours, theirs = best.total_seconds or 0.0, other.total_seconds or 0.0
    text = (
        f"With set-up and tuning it takes {duration(abs(theirs - ours))} {'less' if ours < theirs else 'more'} per run"
    )
    our_cost, their_cost = best.cost(ours), other.cost(theirs)
    if our_cost is not None:
        text += f", for {money(our_cost)} a run"
        if their_cost is not None:
            text += f" in place of {money(their_cost)}"
    return text + (" (a projection)." if "timed" in (best.status, other.status) else ".")


def _cheapest(comparison: Comparison, best: CellFigures) -> list[str]:
    costs = {cell: cost for cell in comparison.ranking if (cost := cell.cost(cell.total_seconds)) is not None}
    cheapest = min(costs, key=costs.__getitem__, default=best)
    if cheapest is best or len(costs) < 2:
        return []
    projected = " (a projection)" if cheapest.status == "timed" else ""
    return [f"The lowest cost is that of {_name(cheapest)}: {money(costs[cheapest])} a run{projected}."]


def _target(comparison: Comparison) -> list[str]:
    finished = [cell for cell in comparison.ranking if cell.status == "ok"]
    target = comparison.experiment.target
    if not (finished and target) or comparison.target_is_unknown:
        return []
    aim = f"the target of {goal(target, comparison.metric)}"
    for cell in finished:
        if (seconds := cell.seconds_to_target) is not None:
            return [f"{_name(cell)} reached {aim} in {duration(seconds)}, with set-up."]
    return [f"No cell reached {aim} in every run."]


def _scaling(comparison: Comparison) -> list[str]:
    found = []
    for cell in comparison.timed:
        if (scaling := comparison.scaling(cell)) and scaling[1].value < 1:
            single, speedup = scaling
            verdict = "are slower here" if speedup.high and speedup.high < 1 else "were slower here, within noise"
            found.append(
                f"More devices {verdict}: {_name(cell)} ran at {_as_fast(speedup)} the speed of {_name(single)}."
            )
    return found


def _warnings(comparison: Comparison) -> list[str]:
    cells_by_text: dict[str, list[str]] = {}
    for cell in comparison.cells:
        for kind, text in comparison.notes(cell):
            if kind is not NoteKind.DETAIL:
                shown = f"{FLAG} {text}" if kind is NoteKind.DOUBT else text
                cells_by_text.setdefault(shown, []).append(_name(cell))
    found = [f"{series(names)}: {text}" for text, names in cells_by_text.items()]
    if comparison.target_is_unknown and (target := comparison.experiment.target):
        known = ", ".join(metric.name for metric in comparison.metrics)
        found.append(f"The target names '{target.metric}', which was not measured. Choose from: {known}.")
    if run := comparison.any_run:
        found += [*run.model.warnings, *run.dataset.warnings]
    return found
