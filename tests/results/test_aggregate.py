import math
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from devicebench.errors import UserError
from devicebench.records import Failure, Measurement, Noise, Plan, Results
from devicebench.results import runs
from devicebench.results.aggregate import write_results
from devicebench.results.comparison import comparisons
from devicebench.results.intervals import ratio
from devicebench.results.length import Length
from devicebench.results.measures import Measure
from devicebench.results.tables import as_csv, tables
from invented import DATE, around, cell, failed, results, task_cell
from support import ROOT


def summary(*cells, **options):
    return tables(comparisons(results(*cells, **options)))[0]


@pytest.mark.parametrize("spreads", [(0.05, 0.05), (0.02, 0.06), (0.01, 0.10)])
def test_the_interval_covers_the_true_ratio(spreads):
    random, covered = np.random.default_rng(0), 0
    for _ in range(4000):
        _, low, high = ratio(3 * random.lognormal(0, spreads[0], 3), random.lognormal(0, spreads[1], 3))
        covered += low <= 3 <= high
    print(f"coverage with spreads {spreads}: {covered / 4000:.1%}")
    assert 0.93 <= covered / 4000 <= 0.99


def test_the_interval_is_welchs():
    slow, fast = [3.0, 3.3, 2.9], [1.0, 1.02, 1.1, 0.97]
    expected = stats.ttest_ind(np.log(slow), np.log(fast), equal_var=False).confidence_interval()
    assert ratio(slow, fast)[1:] == pytest.approx(np.exp(expected))
    assert ratio([3.0], fast).low is None


def test_a_winner_needs_a_margin_and_survives_the_correction():
    def winner(*times):
        (found,) = comparisons(results(*(cell(f"d{n}", "tuned", each) for n, each in enumerate(times))))
        return found.winner and found.winner.records.device

    assert winner(around(1.2), around(1)) == "d1"
    assert winner([1.02, 1.0201, 1.0202], [1, 1.0001, 1.0002]) is None
    assert winner(around(1.065), around(1)) == "d1"
    assert winner(around(1.065), around(1), around(5), around(6), around(7)) is None
    assert winner([9], [1]) is None


def test_speedups_split_and_include_set_up():
    table = summary(
        cell("cpu", "baseline", [8, 8, 8], setup=0),
        cell("gpu", "baseline", [4, 4, 4], gpus=1),
        cell("gpu", "tuned", [0.5, 1, 2], gpus=1, setup=21),
        cell("gpus", "tuned", [2, 2, 2], gpus=4),
        prices={"gpu": 3600},
        target=0.8,
    )
    row = table.iloc[2]
    assert (row.reference, row.speedup) == ("cpu/baseline", pytest.approx(8))
    assert (row.speedup_from_device, row.speedup_from_mode, row.break_even_epochs) == pytest.approx((2, 4, 3))
    assert row.cost_per_run == pytest.approx((26 * 31 * 41) ** (1 / 3)) == pytest.approx(80 / row.speedup_with_setup)
    assert row.seconds_to_target == row.cost_to_target == pytest.approx(21 + 9 * 3.5 / 3)
    assert table.scaling_efficiency[3] == pytest.approx(0.125) and "wide spread" in row.note


def test_a_target_that_one_run_missed_is_missed():
    assert summary(cell("cpu", "tuned", around(1)), target=0.905).seconds_to_target.isna().all()


def test_a_failed_reference_gives_way_and_shows_no_numbers():
    table = summary(failed("cpu", "baseline"), cell("cpu", "tuned", around(2)), cell("b", "tuned", around(1)))
    assert table.status.tolist() == ["failed", "ok", "ok"] and table.repeats.tolist() == [0, 3, 3]
    assert table.speedup[2] == pytest.approx(2) and set(table.reference) == {"cpu/tuned"}
    assert table.iloc[0][["epoch_seconds", "speedup", "test_accuracy"]].isna().all()
    assert "out of memory" in table.note[0] and "run.log" in table.note[0]


def test_a_cell_that_failed_in_one_repeat_wins_nothing_and_has_no_figures():
    diverged = task_cell("fast", "tuned", [1, 1])
    diverged.failures = [Failure(stage="train", cause="the loss is not finite", repeat=2)]
    cells = diverged, task_cell("a", "tuned", around(2)), task_cell("b", "tuned", around(4))
    table, by_run, _, metrics, *_ = tables(comparisons(results(*cells, prices={"fast": 1}, target="loss <= 2")))
    assert table.winner.tolist() == [False, True, False] and "not finite" in table.note[0]
    figures = table.filter(regex="second|speedup|cost|flops|test_|metric_")
    assert figures.iloc[0].isna().all() and set(metrics.device) == {"a", "b"}
    assert by_run.status[:3].tolist() == ["ok", "ok", "failed"] and by_run.speedup[:3].isna().all()


def test_a_task_is_counted_in_its_own_unit_and_stretches():
    cells = task_cell("a", "tuned", [2, 2, 2], others={"=mae": 3.0}), task_cell("b", "tuned", [8] * 3, stopped=True)
    table, by_run, epochs, metrics, *_ = tables(comparisons(results(*cells, target="loss <= 2.15")))
    assert list(table.columns[40:47]) == [
        *("unit", "items_per_second", "test_loss", "batch_size", "epochs", "total_seconds", "projected_total_seconds")
    ]
    done, stopped = table.itertuples()
    assert (done.unit, done.batch_size, done.epochs, done.steps, done.steps_per_epoch) == ("tokens", 12, 9.5, 950, 100)
    assert (done.epoch_seconds, done.items_per_second, done.flops) == pytest.approx((2, 2500, 2500 * 3e6))
    assert (done.test_loss, done.total_seconds, done.seconds_to_target) == pytest.approx((1.91, 19.1, 16.1))
    assert (stopped.epoch_seconds, stopped.items_per_second) == pytest.approx((8, 625))
    assert (stopped.projected_train_seconds, stopped.projected_total_seconds) == pytest.approx((76, 76.1))
    assert pd.isna([done.projected_total_seconds, stopped.total_seconds, stopped.test_loss]).all()
    assert "per 100 steps is scaled from the first 25%" in stopped.note
    for each in (table, by_run, epochs):
        assert each.filter(regex="images|accuracy").isna().all(axis=None)
    assert epochs["items"].tolist()[8:10] == [5000, 2500] and set(epochs.items_per_second) == {2500, 625}
    assert as_csv(metrics).splitlines()[:3] == [
        "experiment,device,mode,repeat,metric,value",
        "lm,a,tuned,0,loss,1.9",
        "lm,a,tuned,0,'=mae,3.0",
    ]


@pytest.mark.parametrize(("steps", "stretch"), [(2009, 200), (7, 1)])
def test_a_stretch_is_a_tenth_of_the_steps_by_default(steps, stretch):
    assert Length.of({"steps": steps}).epoch_steps == stretch


def test_a_short_last_stretch_is_scaled_before_the_median():
    (run,) = task_cell("a", "tuned", [2]).runs
    run.samples = run.samples[-2:]
    assert (runs.epoch_seconds(run), runs.items_per_second(run)) == (2, 2500)


@pytest.mark.parametrize(
    ("others", "target", "leading", "accuracy"),
    [
        ({"dice": 0.7}, None, "loss", None),
        ({"dice": 0.7, "accuracy": 0.8}, None, "accuracy", 0.8),
        ({"dice": 0.7, "accuracy": 80}, "dice >= 0.5", "dice", None),
        ({"dice": 0.7}, "dyce >= 0.5", "loss", None),
    ],
)
def test_the_leading_metric(others, target, leading, accuracy):
    (row,) = summary(task_cell("a", "tuned", [1], others=others), target=target).itertuples()
    assert (row.metric, row.metric_value, row.test_accuracy) == (leading, (others | {"loss": 1.9})[leading], accuracy)


@pytest.mark.parametrize(("others", "least_spread"), [({}, 0), ({"accuracy": 0.5}, 0.1), ({"accuracy": 50}, 10)])
def test_only_an_accuracy_has_a_least_spread(others, least_spread):
    (found,) = comparisons(results(*(task_cell(name, "tuned", around(1), others=others) for name in "ab")))
    high = found.metric_difference(found.metric, *found.cells).high
    assert high == pytest.approx(stats.t.ppf(0.975, 2) * least_spread / math.sqrt(3))


def test_a_comparison_takes_any_measure():
    cells = cell("a", "tuned", around(1)), cell("b", "tuned", around(2)), failed("c", "tuned")
    latencies = {"a": around(9), "b": around(3), "c": around(1)}
    (found,) = comparisons(results(*cells), Measure(lambda _: "latency", lambda each: latencies[each.records.device]))
    assert found.winner is found.cells[1] and found.speedup(found.winner).value == pytest.approx(3)


@pytest.mark.parametrize(
    ("gpus", "techniques", "has", "noted"),
    [
        (0, ["resident", "retired"], "has_dropout", False),
        (0, ["channels_last"], "has_dropout", True),
        (1, [], "has_dropout", True),
        (1, [], "has_batch_norm", False),
        (2, [], "has_batch_norm", True),
    ],
)
def test_what_is_not_step_identical(gpus, techniques, has, noted):
    found = results(cell("a", "tuned", [1], gpus=gpus, plan=Plan(techniques=techniques, dropped={"gone": "why"})))
    found.experiments["net"].recipe["micro_batches"] = 4
    setattr(found.cells[0].runs[0].trained.model, has, True)
    assert ("not step-identical" in tables(comparisons(found))[0].note[0]) == noted


def test_different_hardware_is_flagged_not_averaged():
    mixed = cell("gpu", "tuned", [9, 1, 1], gpus=1)
    mixed.runs[0].hardware.gpus = ["Older GPU"]
    (row,) = summary(mixed).itertuples()
    assert row.epoch_seconds == pytest.approx(1) and row.doubtful and "hardware (Older GPU" in row.note


@pytest.mark.parametrize(("hours", "flagged"), [(13, True), (0.5, False)])
def test_ratios_across_days_are_flagged(hours, flagged):
    late = DATE + timedelta(hours=11.75)
    old, new = (
        cell("a", "tuned", around(1), date=late),
        cell("b", "tuned", around(2), date=late + timedelta(hours=hours)),
    )
    assert ("different days" in summary(old, new).note[1]) == flagged


@pytest.mark.parametrize(
    ("noise", "cause"),
    [
        ({"other_seconds": 0.05}, None),
        ({"other_seconds": 0.9}, "other processes"),
        ({"steal_seconds": 0.5}, "hypervisor"),
        ({"throttled_seconds": 0.3}, "quota"),
        ({"other_gpu_processes": 1}, "its GPU"),
        ({"gpu_throttled": True}, "heat"),
    ],
)
def test_each_kind_of_noise(noise, cause):
    (run,) = cell("cpu", "tuned", [1]).runs
    for epoch in run.samples:
        epoch.noise = Noise(core_seconds=4, **noise)
    assert [cause in text for text in runs.phrases(runs.disturbances(run))] == ([True] if cause else [])


def test_text_is_no_formula_in_a_spreadsheet():
    assert as_csv(pd.DataFrame({"note": ["=1+1", "ok"], "value": [-1.5, None]})) == "note,value\n'=1+1,-1.5\nok,\n"


def test_records_of_format_1_still_open():
    folder = ROOT / "tests" / "format-1" / "results"
    (plan,) = folder.rglob("plan.json")
    assert Measurement.read(plan.parent / "0" / "run.json").plan == Plan.read(plan)
    (comparison,) = comparisons(Results.read(folder / "report" / "results.json"))
    assert [each.status for each in comparison.cells] == ["ok", "ok"] and comparison.speedup(comparison.cells[1])


def test_results_of_format_1_give_the_released_columns_unchanged(tmp_path):
    stored = ROOT / "tests" / "format-1" / "results" / "report"
    write_results(Results.read(stored / "results.json"), tmp_path)
    for name in ("summary.csv", "runs.csv", "epochs.csv"):
        old, new = (pd.read_csv(folder / name, dtype=str, keep_default_na=False) for folder in (stored, tmp_path))
        pd.testing.assert_frame_equal(new.iloc[:, : len(old.columns)], old)
    assert pd.read_csv(tmp_path / "metrics.csv").metric.tolist() == ["loss", "accuracy"] * 4


@pytest.mark.parametrize(("content", "message"), [('{"format_version": 99}', "newer"), ('{"format_ver', "damaged")])
def test_records_that_cannot_be_opened(tmp_path, content, message):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(UserError, match=message):
        Results.read(tmp_path / "results.json")
