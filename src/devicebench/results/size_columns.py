"""The columns of the tables that have a row per batch size. New ones are appended."""

from devicebench.results.columns import KEYS, MEMORY_LIMIT, UNIT, Column, with_interval
from devicebench.results.comparison import Comparison
from devicebench.results.rows import ServedRow, TrialRow
from devicebench.results.runs import phrases, trial_disturbances

STATUS = "`ok`, `out_of_memory`, or `failed` for any other cause."
CAUSE = "The reason why it is not `ok`."

BATCHES: list[Column[TrialRow]] = [
    *KEYS,
    Column("batch_size", lambda row: row.trial.batch_size, "The global batch. Blank if the whole sweep failed."),
    Column("status", lambda row: row.trial.status, STATUS),
    Column("items_per_second", lambda row: row.trial.items_per_second, "The speed in one short trial of training."),
    Column("peak_memory_bytes", lambda row: row.trial.peak_memory_bytes, "The memory of one GPU or CPU process."),
    Column("cause", lambda row: row.trial.cause, CAUSE),
    UNIT,
    Column("largest", lambda row: row.trial is row.sweep.largest, "True if it is the largest tried that fits."),
    Column(
        "smallest_fast",
        lambda row: row.trial is row.sweep.smallest_fast,
        "True if it is the smallest with at least 90% of the best speed.",
    ),
    Column(
        "stopped_by",
        lambda row: row.sweep.stopped_by,
        "`data` or `time`, if `auto` ran out of either while every size still fitted.",
    ),
    MEMORY_LIMIT,
    Column("hardware", lambda row: row.trial.hardware and row.trial.hardware.label, "The hardware that it ran on."),
    Column(
        "disturbed",
        lambda row: " and ".join(phrases(trial_disturbances(row.trial, row.cell.device))) or None,
        "Anything else that went on and makes the trial's speed unreliable.",
    ),
]

INFERENCE: list[Column[ServedRow]] = [
    *KEYS,
    Column("batch_size", lambda row: row.served.batch_size, "The rows in a request. Blank if no repeat succeeded."),
    Column("p50_seconds", lambda row: row.served.p50_seconds, "The median latency of all requests."),
    Column("p99_seconds", lambda row: row.served.p99_seconds, "Their 99th percentile."),
    Column("items_per_second", lambda row: row.served.items_per_second, "Their items over their summed seconds."),
    Column(
        "cost_per_million",
        lambda row: row.served.cost_per_million,
        "The cost of a million items, at one GPU's or CPU process's share of the price. Blank without a price.",
    ),
    Column("status", lambda row: row.served.status, STATUS),
    Column("cause", lambda row: row.served.cause, CAUSE),
    Column(
        "unit", lambda row: row.comparison.serving_unit, "The kind of item, or `requests` for a task that generates."
    ),
    Column("samples", lambda row: len(row.served.seconds) or None, "The requests that were timed."),
    Column(
        "rounds",
        lambda row: len(row.served.repeats) or None,
        "The repeats that timed them, each in a process of its own.",
    ),
    Column("reference", lambda row: row.reference_name, "The first `DEVICE/MODE` that served this size."),
    *with_interval(
        "speedup",
        Comparison.speedup,
        "The reference's latency over this row's, each the geometric mean of its repeats' medians.",
    ),
    Column("winner", lambda row: row.cell is row.comparison.winner, "True if it is clearly the fastest at this size."),
    Column(
        "doubtful",
        lambda row: row.comparison.is_doubtful(row.cell),
        "True if its figures are unreliable. `note` says why.",
    ),
    Column("note", lambda row: row.note, "Limits, and reasons not to rely on the figures."),
    Column("warm_up_seconds", lambda row: row.served.warm_up_seconds, "A repeat's set-up and first calls."),
    Column("tune_seconds", lambda row: row.tune_seconds, "The time spent choosing techniques."),
    Column("techniques", lambda row: row.techniques, "The techniques in use."),
    Column("dropped", lambda row: row.dropped, "Each other technique that was considered, and why it is not used."),
    MEMORY_LIMIT,
    Column("hardware", lambda row: row.hardware, "The hardware that the figures are for."),
]
