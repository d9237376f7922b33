"""Did an upgrade make anything slower, or any model worse?"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from devicebench.aggregate.cell import CellFigures
from devicebench.aggregate.comparison import Comparison, comparisons
from devicebench.aggregate.intervals import Estimate, ratio
from devicebench.aggregate.measures import EPOCH_TIME, Measure
from devicebench.aggregate.metrics import ACCURACY
from devicebench.aggregate.notes import NoteKind, notes_on, texts
from devicebench.compare.merge import basis, differences
from devicebench.records import Results, Run


@dataclass
class Verdict:
    passed: bool = True
    lines: list[str] = field(default_factory=list)

    def add(self, passed: bool, text: str) -> None:
        self.passed &= passed
        self.lines.append(f"{'ok  ' if passed else 'FAIL'}  {text}")


class Limits(NamedTuple):
    """Shares such as 0.05. None where that is not guarded."""

    slower: float | None
    worse: float | None


def gate(before: Results, after: Results, limits: Limits, measure: Measure = EPOCH_TIME) -> Verdict:
    verdict, old_cells, new_cells = Verdict(), _cells(before), _cells(after)
    experiments = {comparison.name: comparison for comparison in comparisons(before)}
    changes: dict[str, None] = {}
    timed = scored = 0
    for key, old in old_cells.items():
        name, new = "/".join(key), new_cells.get(key)
        if new is None:
            verdict.add(False, f"{name}: missing afterwards")
        elif fault := _fault(new):
            verdict.add(False, f"{name}: {fault}")
        elif unlike := differences(basis(before, key[0]), basis(after, key[0])):
            verdict.add(False, f"{name}: missing afterwards, as the experiment now differs in {', '.join(unlike)}")
        elif old.status == "failed":
            verdict.add(True, f"{name}: no earlier result to compare with")
        else:
            if limits.slower is not None:
                timed += _guard_speed(verdict, name, old, new, limits.slower, measure)
            if limits.worse is not None:
                scored += _guard_quality(verdict, name, old, new, limits.worse, experiments[key[0]])
            changes |= dict.fromkeys(f"{key[1]}: {change}" for change in _changes(old.runs[0], new.runs[0]))
    for key, new in new_cells.items():
        if key not in old_cells:
            verdict.add(not _fault(new), f"{'/'.join(key)}: {_fault(new) or 'new'}")
    for limit, pairs, what in [(limits.slower, timed, "times"), (limits.worse, scored, "scores")]:
        if limit is not None and not pairs:
            verdict.add(
                False, f"nothing pairs: no cell has {what} for the same experiment, device name and mode in both"
            )
    verdict.lines += [
        "",
        "What changed:",
        *(f"  {change}" for change in changes or ["nothing in hardware or software"]),
    ]
    return verdict


def _cells(results: Results) -> dict[tuple[str, str, str], CellFigures]:
    cells = [cell for comparison in comparisons(results) for cell in comparison.cells]
    return {(cell.records.experiment, cell.records.device, cell.records.mode): cell for cell in cells}


def _fault(cell: CellFigures) -> str:
    if cell.status == "failed":
        return "; ".join(texts(notes_on(cell), NoteKind.FAILURE))
    return "a checkpoint failed the parity check" if cell.parity_failed else ""


def _guard_speed(
    verdict: Verdict, name: str, old: CellFigures, new: CellFigures, limit: float, measure: Measure
) -> bool:
    """Returns whether there was anything to judge, as `_guard_quality` does."""
    if not (measure.samples(old) and measure.samples(new)):
        verdict.add(True, f"{name}: no earlier time to compare with")
        return False
    found = ratio(measure.samples(new), measure.samples(old))
    passed, text = _judge(Estimate(*(each - 1 for each in found if each is not None)), limit, "slower")
    for doubt in texts([*notes_on(old), *notes_on(new)], NoteKind.DOUBT):
        text += f"; doubtful: {doubt}"
    verdict.add(passed, f"{name}: {measure.name(new)} {text}")
    return True


def _guard_quality(
    verdict: Verdict, name: str, old: CellFigures, new: CellFigures, limit: float, earlier: Comparison
) -> bool:
    """By the earlier study's leading metric: an accuracy in points, any other as a share of its earlier value."""
    metric = earlier.metric
    before, after = old.score(metric.name), new.score(metric.name)
    if before is None:
        verdict.add(True, f"{name}: no earlier {metric.name} to compare with")
        return False
    worse = earlier.metric_difference(metric, *((old, new) if metric.higher_is_better else (new, old)))
    if after is None or worse is None:
        verdict.add(False, f"{name}: it has no {metric.name} afterwards")
        return True
    unit = abs(before) or math.ulp(1)
    if metric.name == ACCURACY:
        unit = 1 if metric.is_share else 100
    passed, text = _judge(Estimate(*(each / unit for each in worse if each is not None)), limit, "worse")
    verdict.add(passed, f"{name}: {metric.name} {before:.4g} -> {after:.4g}, a loss of {text}")
    return True


def _judge(growth: Estimate, limit: float, word: str) -> tuple[bool, str]:
    value, low, high = growth
    text = f"{value:+.1%}"
    if low is None or high is None:
        return value <= limit, f"{text} (one repeat, so noise cannot be allowed for)"
    text += f" (95% interval {low:+.1%} to {high:+.1%})"
    if low > limit:
        return False, f"{text}: {word} by more than {limit * 100:g}%"
    if value > limit:
        text += ", over the limit but within noise; more repeats would tell"
    return True, text


def _changes(old: Run, new: Run) -> list[str]:
    def facts(run: Run) -> dict[str, object]:
        techniques = " ".join(run.plan.techniques) if run.plan else None
        settings = {
            "workers": run.settings["experiment"]["workers"],
            "time_limit": run.settings["device"]["time_limit"],
        }
        return run.hardware.model_dump() | run.versions | settings | {"image": run.image, "techniques": techniques}

    before, after = facts(old), facts(new)
    return [
        f"{key} {before.get(key)} -> {after.get(key)}" for key in before | after if before.get(key) != after.get(key)
    ]
