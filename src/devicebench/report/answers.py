"""The first screen: per experiment, which device to use, in sentences computed from the records."""

from devicebench.aggregate.cell import FLAG, CellFigures
from devicebench.aggregate.comparison import MARGIN, Comparison
from devicebench.aggregate.intervals import Estimate, ratio
from devicebench.report.blocks import Answer
from devicebench.report.words import duration, money, number, percent, series


def answer(comparison: Comparison) -> Answer:
    sentences: list[str] = []
    if len(comparison.timed) > 1 and (reference := comparison.reference):
        best = comparison.ranking[0]
        other = comparison.ranking[1] if best is reference or not reference.has_speed else reference
        sentences += [
            _speed(comparison, best, other),
            _accuracy(comparison, best, other),
            _saving(best, other),
        ]
        sentences += _cheapest(comparison, best) + _scaling(comparison)
    else:
        scored = [cell for cell in comparison.cells if cell.accuracy is not None]
        sentences += [f"Accuracy of {_name(cell)}: {percent(cell.accuracy)}." for cell in scored]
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
        return f"Only {_name(best)} was timed: {duration(best.epoch_seconds)} per epoch."
    if comparison.winner:
        return f"Fastest: {_name(best)}."
    single = any(len(cell.runs) < 2 for cell in comparison.leaders)
    corrected = ", corrected for comparing every pair," * (len(comparison.timed) > 2)
    why = "one repeat gives no interval" if single else f"the interval{corrected} allows a lead under {MARGIN - 1:.0%}"
    return f"{series([*map(_name, comparison.leaders)])} cannot be told apart: {why}."


def _as_fast(estimate: Estimate) -> str:
    interval = "" if estimate.low is None else f" (95% interval {number(estimate.low)} to {number(estimate.high)})"
    return f"{number(estimate.value)}x{interval}"


def _speed(comparison: Comparison, best: CellFigures, other: CellFigures) -> str:
    verb = "trains" if comparison.clearly_faster(best, other) else "was measured"
    text = f"{_name(best)} {verb} at {_as_fast(ratio(other.epoch_times, best.epoch_times))} the speed of {_name(other)}"
    second = comparison.ranking[1]
    if comparison.winner and second is not other:
        text += f", and {_as_fast(ratio(second.epoch_times, best.epoch_times))} that of the next, {_name(second)}"
    return f"{text}."


def _accuracy(comparison: Comparison, best: CellFigures, other: CellFigures) -> str:
    found = comparison.accuracy_difference(best, other)
    if found is None:
        stopped = series([_name(cell) for cell in (best, other) if not cell.accuracies])
        return f"Accuracy was not compared, as time_limit stopped {stopped}."
    both = f"{percent(best.accuracy)} against {percent(other.accuracy)}"
    if found.low is None or found.high is None:
        return f"Accuracy is {both}; one repeat cannot show whether that differs."
    interval = f"{100 * found.value:+.2f} points, 95% interval {100 * found.low:+.2f} to {100 * found.high:+.2f}"
    if found.low <= 0 <= found.high:
        return f"Accuracy: no difference detected, {both} ({interval})."
    return f"Its accuracy is {'higher' if found.value > 0 else 'lower'}: {both} ({interval})."


def _saving(best: CellFigures, other: CellFigures) -> str:
    ours, theirs = best.total_seconds or 0.0, other.total_seconds or 0.0
    text = (
        f"With set-up and tuning it takes {duration(abs(theirs - ours))} {'less' if ours < theirs else 'more'} per run"
    )
    our_cost, their_cost = best.cost(ours), other.cost(theirs)
    if our_cost is not None:
        text += f", for {money(our_cost)} a run"
        text += "" if their_cost is None else f" in place of {money(their_cost)}"
    return text + (" (a projection)." if "timed" in (best.status, other.status) else ".")


def _cheapest(comparison: Comparison, best: CellFigures) -> list[str]:
    costs = {cell: cost for cell in comparison.ranking if (cost := cell.cost(cell.total_seconds)) is not None}
    cheapest = min(costs, key=costs.__getitem__, default=best)
    if cheapest is best or len(costs) < 2:
        return []
    projected = " (a projection)" * (cheapest.status == "timed")
    return [f"The lowest cost is that of {_name(cheapest)}: {money(costs[cheapest])} a run{projected}."]


def _target(comparison: Comparison) -> list[str]:
    finished = [cell for cell in comparison.ranking if cell.status == "ok"]
    if not finished or not (target := finished[0].experiment.target_accuracy):
        return []
    goal = f"the target of {100 * target:g}%"
    for cell in finished:
        if (seconds := cell.seconds_to_target) is not None:
            return [f"{_name(cell)} reached {goal} in {duration(seconds)}, with set-up."]
    return [f"No cell reached {goal} in every run."]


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
        limits = [limit for limit in cell.limits if limit.startswith(("no bf16", "no fp16", "stopped by"))]
        for text in [*cell.problems, *(f"{FLAG} {doubt}" for doubt in comparison.doubts(cell)), *limits]:
            cells_by_text.setdefault(text, []).append(_name(cell))
    found = [f"{series(names)}: {text}" for text, names in cells_by_text.items()]
    run = comparison.any_run
    return found + ([*run.model.warnings, *run.dataset.warnings] if run else [])
