"""Is it the same model?"""

import math
from collections.abc import Sequence

import numpy as np

from devicebench.aggregate.cell import CellFigures
from devicebench.aggregate.comparison import Comparison
from devicebench.records import Difference
from devicebench.report import figures
from devicebench.report.blocks import Block, Details, Table, Text
from devicebench.report.words import BLANK, percent


def same_model(comparison: Comparison) -> list[Block]:
    columns = [
        "Trained on",
        "Scored on",
        "Check",
        "Against its trainer",
        "Against the CPU, TF32 off",
        "As trained",
    ]
    rows = []
    for cell in comparison.cells:
        for evaluation in cell.records.evaluations:
            judged = [[score.against_trainer for score in evaluation.scores]]
            judged.append([score.strict for score in evaluation.scores if score.strict])
            verdict = "FAILED" if any(found.failed for group in judged for found in group) else "passed"
            shown = [*map(_worst, judged), _worst([score.as_trained for score in evaluation.scores])]
            rows.append([comparison.label(cell), evaluation.scorer, verdict, *shown])
    scored = [cell for cell in comparison.cells if cell.accuracies]
    if not scored:
        return [Table(columns, rows), Text("No cell finished training, so there is no accuracy.")]
    accuracy = Table(
        ["Cell", "Accuracy", "Lowest", "Highest", "Standard deviation", "Against the reference (95%)"],
        [_accuracy_row(comparison, cell) for cell in scored],
    )
    return [accuracy, Table(columns, rows), _per_class(comparison, scored)]


def _worst(differences: Sequence[Difference]) -> str:
    if not differences:
        return BLANK
    largest = max((found.largest for found in differences), key=lambda x: math.inf if math.isnan(x) else x)
    changed = max(found.changed_predictions for found in differences)
    return f"{largest:.1e}; {changed:,} of {differences[0].rows:,} changed".replace("0.0e+00", "0")


def _accuracy_row(comparison: Comparison, cell: CellFigures) -> list[str]:
    reference, against = comparison.reference, BLANK
    if reference and reference is not cell and (found := comparison.accuracy_difference(cell, reference)):
        against = f"{100 * found.value:+.2f} points"
        if found.low is not None and found.high is not None:
            against += f" ({100 * found.low:+.2f} to {100 * found.high:+.2f})"
    values = [
        cell.accuracy,
        min(cell.accuracies.values()),
        max(cell.accuracies.values()),
        cell.accuracy_spread,
    ]
    return [comparison.label(cell), *(percent(value, 2) for value in values), against]


def _confusion(cell: CellFigures, classes: int) -> np.ndarray:
    counts = np.zeros((classes, classes), dtype=np.int64)
    repeats = {run.repeat for run in cell.runs}
    for score in cell.evaluation.scores if cell.evaluation else []:
        for true, predicted, count in score.confusion if score.repeat in repeats else []:
            counts[true, predicted] += count
    return counts


def _per_class(comparison: Comparison, scored: list[CellFigures]) -> Details:
    classes = scored[0].runs[0].dataset.classes
    matrices = [_confusion(cell, len(classes)) for cell in scored]
    rows = [
        [
            name,
            *(percent(counts[row, row] / counts[row].sum()) if counts[row].any() else BLANK for counts in matrices),
        ]
        for row, name in enumerate(classes)
    ]
    table = Table(["Class", *map(comparison.label, scored)], rows)
    figure = figures.confusion(matrices[0], classes, comparison.label(scored[0]))
    return Details("Accuracy per class, and the confusion matrix", [table, figure])
