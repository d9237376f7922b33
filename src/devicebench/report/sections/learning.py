"""How soon the leading metric gets good."""

import math
from statistics import fmean

import pandas as pd

from devicebench.aggregate import runs
from devicebench.aggregate.cell import CellFigures
from devicebench.aggregate.comparison import Comparison
from devicebench.report import figures
from devicebench.report.blocks import Block, Table, Text
from devicebench.report.words import BLANK, duration, goal


def time_to_quality(comparison: Comparison) -> list[Block]:
    metric, length = comparison.metric, comparison.length
    target = None if comparison.target_is_unknown else comparison.experiment.target
    axes = [f"{length.unit}s", "seconds of training"]
    points = pd.DataFrame(
        [
            (comparison.label(cell), run.repeat, value, length.end_of(epoch.epoch), seconds)
            for cell in comparison.timed
            for run in cell.runs
            for epoch, seconds in zip(run.epochs, runs.elapsed_seconds(run), strict=True)
            if math.isfinite(value := epoch.metrics.get(metric.name, math.nan))
        ],
        columns=["cell", "repeat", "value", *axes],
    )
    if points.empty:
        return [Text(f"No run has a test {metric.name} from its training, so there are no learning curves.")]
    level = target.value if target else None
    blocks: list[Block] = [figures.learning_curves(points, along, metric, level) for along in axes]
    if target is None:
        relation = ">=" if metric.higher_is_better else "<="
        return [*blocks, Text(f"Set 'target: {metric.name} {relation} VALUE' to see how soon each cell gets there.")]
    columns = ["Cell", f"Target of {goal(target, metric)}", axes[0].capitalize(), "Training", "With set-up"]
    return [*blocks, Table(columns, [_target_row(comparison, cell) for cell in comparison.timed])]


def _target_row(comparison: Comparison, cell: CellFigures) -> list[str]:
    label, hits = comparison.label(cell), cell.target_hits
    if cell.seconds_to_target is None:
        verdict = "stopped before it" if cell.status == "timed" else "missed"
        return [label, f"{verdict} in {len(cell.runs) - len(hits)} of {len(cell.runs)} runs", BLANK, BLANK, BLANK]
    reached_at = fmean(comparison.length.end_of(epoch) for epoch, _ in hits)
    training = duration(fmean(seconds for _, seconds in hits))
    return [label, "reached", f"{reached_at:,.1f}".removesuffix(".0"), training, duration(cell.seconds_to_target)]
