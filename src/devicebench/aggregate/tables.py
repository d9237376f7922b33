"""The tidy tables: a row per cell, per run and per epoch. What was not measured is blank."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from devicebench.aggregate import runs
from devicebench.aggregate.cell import CellFigures
from devicebench.aggregate.comparison import Comparison
from devicebench.aggregate.intervals import Estimate

Row = dict[str, Any]
KEYS = ["experiment", "device", "mode"]
RUN_COLUMNS = [
    *(*KEYS, "repeat", "status", "epoch_seconds", "images_per_second", "train_seconds", "setup_seconds"),
    *("test_accuracy", "reference", "speedup", "note", "projected_train_seconds", "tune_seconds"),
    *("peak_memory_bytes", "seed", "date", "hardware", "image", "resumed", "disturbed", "run_dir"),
]
EPOCH_COLUMNS = [
    *(*KEYS, "repeat", "epoch", "epoch_seconds", "images_per_second", "train_seconds", "images", "complete"),
    *("train_loss", "test_loss", "test_accuracy", "run_dir"),
]


def tables(comparisons: list[Comparison]) -> list[pd.DataFrame]:
    cells = [(comparison, cell) for comparison in comparisons for cell in comparison.cells]
    whole_numbers = {"peak_memory_bytes": "Int64"}
    return [
        pd.DataFrame([_cell_row(*pair) for pair in cells]).astype(whole_numbers),
        pd.DataFrame([row for pair in cells for row in _run_rows(*pair)], columns=RUN_COLUMNS).astype(
            whole_numbers | {"seed": "Int64"}
        ),
        pd.DataFrame([row for _, cell in cells for row in _epoch_rows(cell)], columns=EPOCH_COLUMNS),
    ]


def _keys(cell: CellFigures) -> Row:
    return {key: getattr(cell.records, key) for key in KEYS}


def _reference_name(comparison: Comparison) -> str | None:
    reference = comparison.reference
    return f"{reference.records.device}/{reference.records.mode}" if reference else None


def _with_interval(name: str, estimate: Estimate | None) -> Row:
    return dict(zip([name, f"{name}_low", f"{name}_high"], estimate or [None] * 3, strict=True))


def _cell_row(comparison: Comparison, cell: CellFigures) -> Row:
    from_device, from_mode = comparison.gains(cell)
    scaling, evaluation = comparison.scaling(cell), cell.evaluation
    return {
        **_keys(cell),
        "status": cell.status,
        "repeats": len(cell.records.runs),
        "epoch_seconds": cell.epoch_seconds,
        "images_per_second": cell.images_per_second,
        "train_seconds": cell.mean(runs.train_seconds),
        "setup_seconds": cell.mean(lambda run: run.setup_seconds),
        "test_accuracy": cell.accuracy,
        "reference": _reference_name(comparison),
        **_with_interval("speedup", comparison.speedup(cell)),
        "note": comparison.note(cell),
        "projected_train_seconds": cell.mean(runs.projected_train_seconds),
        "tune_seconds": cell.mean(lambda run: run.plan.tune_seconds if run.plan else None),
        "test_accuracy_std": cell.accuracy_spread,
        **_with_interval("speedup_with_setup", comparison.speedup_with_setup(cell)),
        "speedup_from_device": from_device and from_device.value,
        "speedup_from_mode": from_mode and from_mode.value,
        "break_even_epochs": comparison.break_even_epochs(cell),
        "scaling_efficiency": scaling[1].value / cell.device.count if scaling else None,
        "winner": cell is comparison.winner,
        "doubtful": bool(comparison.doubts(cell)),
        "seconds_to_target": cell.seconds_to_target,
        "cost_per_run": cell.cost(cell.total_seconds) if cell.status == "ok" else None,
        "projected_cost_per_run": cell.cost(cell.total_seconds) if cell.status == "timed" else None,
        "cost_to_target": cell.cost(cell.seconds_to_target),
        "parity": ("failed" if cell.parity_failed else "ok") if evaluation else None,
        "flops": cell.flops,
        "ceiling_flops": cell.ceiling_flops,
        "peak_memory_bytes": max((run.peak_memory_bytes or 0 for run in cell.runs), default=0) or None,
        "latency_seconds": evaluation and evaluation.latency_seconds,
        "inference_images_per_second": evaluation and evaluation.inference_items_per_second,
        "parameters": cell.runs[0].model.parameters if cell.runs else None,
        "techniques": " ".join(cell.runs[0].plan.techniques) if cell.runs and cell.runs[0].plan else None,
        "hardware": cell.runs[0].hardware.label if cell.runs else None,
    }


def _run_rows(comparison: Comparison, cell: CellFigures) -> Iterator[Row]:
    reference_seconds = comparison.reference and comparison.reference.epoch_seconds
    for run in cell.records.runs:
        seconds, disturbances = runs.epoch_seconds(run), runs.disturbances(run)
        yield {
            **_keys(cell),
            **run.model_dump(include={"repeat", "status", "setup_seconds", "peak_memory_bytes", "seed", "image"}),
            "epoch_seconds": seconds,
            "images_per_second": seconds and run.dataset.train_count / seconds,
            "train_seconds": runs.train_seconds(run),
            "test_accuracy": cell.accuracy_of(run),
            "reference": _reference_name(comparison),
            "speedup": reference_seconds / seconds if reference_seconds and seconds else None,
            "note": "; ".join([*disturbances, *(f"resumed after epoch {epoch}" for epoch in run.resumed_after)]),
            "projected_train_seconds": runs.projected_train_seconds(run),
            "tune_seconds": run.plan and run.plan.tune_seconds,
            "date": run.date.isoformat(timespec="seconds"),
            "hardware": run.hardware.label,
            "resumed": bool(run.resumed_after),
            "disturbed": bool(disturbances),
            "run_dir": f"{cell.records.folder}/{run.repeat}",
        }
    for failure in cell.records.failures:
        if failure.repeat is not None:
            failed = {"repeat": failure.repeat, "status": "failed", "note": failure.text}
            yield _keys(cell) | failed | {"run_dir": f"{cell.records.folder}/{failure.repeat}"}


def _epoch_rows(cell: CellFigures) -> Iterator[Row]:
    for run in cell.records.runs:
        for epoch, elapsed in zip(run.epochs, runs.elapsed_seconds(run), strict=True):
            yield {
                **_keys(cell),
                **epoch.model_dump(include=set(EPOCH_COLUMNS)),
                "repeat": run.repeat,
                "images": epoch.rows,
                "epoch_seconds": epoch.seconds,
                "images_per_second": epoch.rows / epoch.seconds,
                "train_seconds": elapsed,
                "run_dir": f"{cell.records.folder}/{run.repeat}",
            }


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    text = {name: column.map(as_text) for name, column in table.items() if not pd.api.types.is_numeric_dtype(column)}
    return str(table.assign(**text).to_csv(index=False, lineterminator="\n"))
