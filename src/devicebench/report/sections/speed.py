"""How much faster, and at what cost."""

import math

from devicebench.aggregate import runs
from devicebench.aggregate.cell import CellFigures
from devicebench.aggregate.comparison import Comparison
from devicebench.report import figures
from devicebench.report.blocks import Block, Bullets, Table, Text
from devicebench.report.words import BLANK, counted, duration, money, number, percent, rate_heading, score, times


def overview(comparison: Comparison) -> Table:
    metric, epoch = comparison.metric, comparison.length.epoch_name.capitalize()
    return Table(
        ["Cell", "Status", epoch, rate_heading(comparison.unit), "Speed-up (95%)", f"Test {metric.name}", "Set-up"],
        [
            [
                comparison.label(cell),
                cell.status,
                duration(cell.epoch_seconds),
                number(cell.items_per_second),
                "reference" if cell is comparison.reference else times(comparison.speedup(cell)),
                score(metric, cell.score(metric.name)),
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
    if steps := comparison.length.steps:
        stretch = comparison.length.epoch_name
        blocks.insert(0, Text(f"A run is {counted(steps, 'step')}, timed and scored every {stretch}."))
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
    length, epochs = comparison.length, comparison.break_even_epochs(cell)
    repaid = "never" if epochs is None else counted(math.ceil(length.in_units(epochs)), length.unit)
    with_setup = times(comparison.speedup_with_setup(cell))
    if "timed" in (cell.status, comparison.reference and comparison.reference.status):
        with_setup += " (projected)"
    return [
        comparison.label(cell),
        *map(times, comparison.gains(cell)),
        _projected(cell, duration(cell.mean(runs.projected_train_seconds) or cell.mean(runs.train_seconds))),
        duration(cell.mean(runs.tune_seconds) or None),
        with_setup,
        BLANK if cell is comparison.reference else repaid,
    ]


def cost(comparison: Comparison) -> list[Block]:
    if all(cell.device.price_per_hour is None for cell in comparison.timed):
        return [Text("No timed device has a price_per_hour.")]
    rows = [
        [
            comparison.label(cell),
            "no price" if cell.device.price_per_hour is None else money(cell.device.price_per_hour),
            _projected(cell, duration(cell.total_seconds)),
            _projected(cell, money(cell.cost(cell.total_seconds))),
            _cost_to_target(comparison, cell),
        ]
        for cell in comparison.timed
    ]
    return [Table(["Cell", "Per hour", "Time per run", "Cost per run", "Cost to the target"], rows)]


def _cost_to_target(comparison: Comparison, cell: CellFigures) -> str:
    if not comparison.experiment.target or comparison.target_is_unknown:
        return "no target"
    if cell.seconds_to_target is None:
        return "stopped before it" if cell.status == "timed" else "missed"
    return money(cell.cost(cell.seconds_to_target))


def inference(comparison: Comparison) -> list[Block]:
    rows = [
        [comparison.label(cell), duration(cell.latency_seconds), number(cell.inference_items_per_second)]
        for cell in comparison.cells
        if cell.latency_seconds or cell.inference_items_per_second
    ]
    rate = f"{rate_heading(comparison.unit)} at batch {comparison.experiment.recipe['batch_size']}"
    return [Table(["Cell", "Latency at batch 1", rate], rows).without_blank_columns()]
