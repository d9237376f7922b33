"""How much faster, how soon accurate, and at what cost."""

import math
from statistics import fmean

import pandas as pd

from devicebench.aggregate import runs
from devicebench.aggregate.cell import CellFigures
from devicebench.aggregate.comparison import Comparison
from devicebench.report import figures
from devicebench.report.blocks import Block, Bullets, Table, Text
from devicebench.report.words import BLANK, duration, money, number, percent, times


def overview(comparison: Comparison) -> Table:
    return Table(
        ["Cell", "Status", "Epoch", "Images/s", "Speed-up (95%)", "Accuracy", "Set-up"],
        [
            [
                comparison.label(cell),
                cell.status,
                duration(cell.epoch_seconds),
                number(cell.images_per_second),
                "reference" if cell is comparison.reference else times(comparison.speedup(cell)),
                percent(cell.accuracy),
                duration(cell.mean(lambda run: run.setup_seconds)),
            ]
            for cell in comparison.cells
        ],
    )


def _projected(cell: CellFigures, text: str) -> str:
    return f"{text} (projected)" if cell.status == "timed" and text != BLANK else text


def speedup(comparison: Comparison) -> list[Block]:
    notes = [f"{cell.name}: {note}" for cell in comparison.cells if (note := comparison.note(cell))]
    blocks: list[Block] = [overview(comparison), Bullets(notes)]
    estimates = {comparison.label(cell): found for cell in comparison.timed if (found := comparison.speedup(cell))}
    if not (estimates and comparison.reference):
        return blocks
    columns = [
        "Cell",
        "From the device",
        "From tuning",
        "Training",
        "Tuning",
        "With set-up",
        "Set-up repaid after",
    ]
    rows = [_split_row(comparison, cell) for cell in comparison.timed]
    blocks += [figures.speedups(estimates, comparison.label(comparison.reference)), Table(columns, rows)]
    scaling = [_scaling_row(comparison, cell) for cell in comparison.timed if cell.device.count > 1]
    return [*blocks, Table(["Several devices", "Against", "Speed-up (95%)", "Scaling efficiency"], scaling)]


def _scaling_row(comparison: Comparison, cell: CellFigures) -> list[str]:
    if not (found := comparison.scaling(cell)):
        return [comparison.label(cell), "no cell has just one such device", BLANK, BLANK]
    single, gain = found
    return [comparison.label(cell), comparison.label(single), times(gain), percent(gain.value / cell.device.count, 0)]


def _split_row(comparison: Comparison, cell: CellFigures) -> list[str]:
    epochs = comparison.break_even_epochs(cell)
    repaid = "never" if epochs is None else f"{math.ceil(epochs)} epoch{'s' * (math.ceil(epochs) != 1)}"
    projection = "timed" in (cell.status, comparison.reference and comparison.reference.status)
    return [
        comparison.label(cell),
        *map(times, comparison.gains(cell)),
        _projected(cell, duration(cell.mean(runs.projected_train_seconds) or cell.mean(runs.train_seconds))),
        duration(cell.mean(runs.tune_seconds) or None),
        times(comparison.speedup_with_setup(cell)) + " (projected)" * projection,
        BLANK if cell is comparison.reference else repaid,
    ]


def time_to_accuracy(comparison: Comparison) -> list[Block]:
    target = comparison.experiment.target_accuracy
    points = pd.DataFrame(
        (comparison.label(cell), run.repeat, epoch.epoch, seconds, epoch.test_accuracy)
        for cell in comparison.timed
        for run in cell.runs
        for epoch, seconds in zip(run.epochs, runs.elapsed_seconds(run), strict=True)
        if epoch.test_accuracy is not None
    )
    if points.empty:
        return [Text("No epoch was finished, so there are no learning curves.")]
    points.columns = ["cell", "repeat", "epochs", "seconds of training", "accuracy"]
    blocks: list[Block] = [figures.learning_curves(points, along, target) for along in points.columns[2:4]]
    if target is None:
        return [*blocks, Text("Set target_accuracy to see how soon each cell gets there.")]
    rows = [_target_row(comparison, cell) for cell in comparison.timed]
    return [
        *blocks,
        Table(["Cell", f"Target of {100 * target:g}%", "Epochs", "Training", "With set-up"], rows),
    ]


def _target_row(comparison: Comparison, cell: CellFigures) -> list[str]:
    hits = cell.target_hits
    if cell.seconds_to_target is None:
        verdict = "stopped before it" if cell.status == "timed" else "missed"
        return [
            comparison.label(cell),
            f"{verdict} in {len(cell.runs) - len(hits)} of {len(cell.runs)} runs",
            *[BLANK] * 3,
        ]
    epochs, seconds = (fmean(values) for values in zip(*hits, strict=True))
    return [
        comparison.label(cell),
        "reached",
        f"{epochs:.3g}",
        duration(seconds),
        duration(cell.seconds_to_target),
    ]


def cost(comparison: Comparison) -> list[Block]:
    if all(cell.device.price_per_hour is None for cell in comparison.timed):
        return [Text("No timed device has a price_per_hour.")]
    unreached = "missed" if comparison.experiment.target_accuracy else "no target"
    rows = [
        [
            comparison.label(cell),
            "no price" if cell.device.price_per_hour is None else money(cell.device.price_per_hour),
            _projected(cell, duration(cell.total_seconds)),
            _projected(cell, money(cell.cost(cell.total_seconds))),
            unreached if cell.seconds_to_target is None else money(cell.cost(cell.seconds_to_target)),
        ]
        for cell in comparison.timed
    ]
    return [Table(["Cell", "Per hour", "Time per run", "Cost per run", "Cost to the target"], rows)]


def inference(comparison: Comparison) -> list[Block]:
    rows = [
        [comparison.label(cell), duration(found.latency_seconds), number(found.inference_items_per_second)]
        for cell in comparison.cells
        if (found := cell.evaluation)
    ]
    batch = comparison.experiment.recipe["batch_size"]
    return [Table(["Cell", "Latency at batch 1", f"Images/s at batch {batch}"], rows)]
