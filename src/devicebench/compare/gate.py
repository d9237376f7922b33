"""Did an upgrade make anything slower?"""

from dataclasses import dataclass, field

from devicebench.aggregate.cell import CellFigures
from devicebench.aggregate.comparison import comparisons
from devicebench.aggregate.intervals import ratio
from devicebench.aggregate.measures import EPOCH_TIME, Measure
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


def gate(before: Results, after: Results, limit: float, measure: Measure = EPOCH_TIME) -> Verdict:
    """`limit` is the share by which the measure may grow, such as 0.05."""
    verdict, old_cells, new_cells = Verdict(), _cells(before), _cells(after)
    changes: dict[str, None] = {}
    pairs = 0
    for key, old in old_cells.items():
        name, new = "/".join(key), new_cells.get(key)
        if new is None:
            verdict.add(False, f"{name}: missing afterwards")
        elif new.status == "failed":
            verdict.add(False, f"{name}: {_failures(new)}")
        elif unlike := differences(basis(before, key[0]), basis(after, key[0])):
            verdict.add(False, f"{name}: missing afterwards, as the experiment now differs in {', '.join(unlike)}")
        elif old.status == "failed" or not (measure.samples(old) and measure.samples(new)):
            verdict.add(True, f"{name}: no earlier time to compare with")
        else:
            pairs += 1
            passed, text = _judge(measure.samples(old), measure.samples(new), limit)
            for doubt in texts([*notes_on(old), *notes_on(new)], NoteKind.DOUBT):
                text += f"; doubtful: {doubt}"
            verdict.add(passed, f"{name}: {measure.name(new)} {text}")
            changes |= dict.fromkeys(f"{key[1]}: {change}" for change in _changes(old.runs[0], new.runs[0]))
    for key, new in new_cells.items():
        if key not in old_cells:
            verdict.add(new.status != "failed", f"{'/'.join(key)}: {_failures(new) or 'new'}")
    if not pairs:
        verdict.add(False, "nothing pairs: no cell has times for the same experiment, device name and mode in both")
    verdict.lines += [
        "",
        "What changed:",
        *(f"  {change}" for change in changes or ["nothing in hardware or software"]),
    ]
    return verdict


def _cells(results: Results) -> dict[tuple[str, str, str], CellFigures]:
    cells = [cell for comparison in comparisons(results) for cell in comparison.cells]
    return {(cell.records.experiment, cell.records.device, cell.records.mode): cell for cell in cells}


def _failures(cell: CellFigures) -> str:
    return "; ".join(texts(notes_on(cell), NoteKind.FAILURE))


def _judge(old: list[float], new: list[float], limit: float) -> tuple[bool, str]:
    value, low, high = ratio(new, old)
    text = f"{value - 1:+.1%}"
    if low is None or high is None:
        return value <= 1 + limit, f"{text} (one repeat, so noise cannot be allowed for)"
    text += f" (95% interval {low - 1:+.1%} to {high - 1:+.1%})"
    if low > 1 + limit:
        return False, f"{text}: slower by more than {limit * 100:g}%"
    if value > 1 + limit:
        text += ", over the limit but within noise; more repeats or timings would tell"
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
