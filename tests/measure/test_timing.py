"""The planning and the intervals on a simulated machine."""

import math

import numpy as np
import pytest

from devicebench.measure.timing_plan import Planner
from devicebench.records import Failure, Noise, Timing
from devicebench.results import precision
from devicebench.results.advice import timing_advice
from devicebench.results.comparison import comparisons
from devicebench.results.gate import Outcome, Thresholds, gate
from devicebench.results.merge import merge
from devicebench.results.rounds import disagreement, samples_by_round
from devicebench.results.runs import phrases, timing_disturbances
from devicebench.results.tables import tables
from invented import DATE, cell, results, task_cell

FOUR = ("a2", "b1", "c3", "d1.5")
BUSY = Noise(core_seconds=1, other_seconds=0.9)


class Machine:
    """Its speed wanders by `drift` from one measurement to the next. Timings are half as noisy again as runs."""

    def __init__(self, noise=0.05, drift=0.0, outliers=0.0, cost=0.5, disturbs=lambda count: False):
        self.random, self.level, self.count = np.random.default_rng(0), 0.0, 0
        self.noise, self.drift, self.outliers, self.cost, self.disturbs = noise, drift, outliers, cost, disturbs

    def seconds(self, true, noise):
        self.level = 0.95 * self.level + self.random.normal(0, self.drift)
        stall = 1.6 if self.random.random() < self.outliers else 1
        return true * stall * math.exp(self.level + self.random.normal(0, noise))

    def take(self, records, number, seconds_left):
        self.count += 1
        disturbed = self.disturbs(self.count)
        return Timing(
            date=DATE,
            round=number,
            hardware=records.runs[0].hardware,
            epoch_seconds=self.seconds(float(records.device[1:]) * (3 if disturbed else 1), 1.5 * self.noise),
            seconds=0.25,
            share=0.1,
            setup_seconds=0.1,
            wall_seconds=self.cost,
            noises=[BUSY] if disturbed else [],
        )

    def study(self, found):
        """Measures it anew. A device's name is a letter, and then its true seconds per epoch."""
        for repeat in range(len(found.cells[0].runs)):
            for position in self.random.permutation(len(found.cells)):
                each = found.cells[position]
                each.runs[repeat].samples[0].seconds = self.seconds(float(each.device[1:]), self.noise)
                each.timings = []
        Planner(found, self.take).spend()
        return comparisons(found)[0]


def planned(*devices, repeats=3, budget=15, experiments=("net",), **changes):
    cells = [
        cell(device, "baseline", [float(device[1:])] * repeats, experiment=name, **changes)
        for name in experiments
        for device in devices
    ]
    for run in (run for each in cells for run in each.runs):
        del run.samples[1:], run.epochs[1:]
    return results(*cells).model_copy(update={"margin_of_error": 0.1, "timing_budget": budget})


@pytest.mark.parametrize(
    ("devices", "kind"),
    [(FOUR, {}), (FOUR, {"drift": 0.04}), (FOUR, {"outliers": 0.05}), (FOUR[:2], {"drift": 0.04, "outliers": 0.05})],
)
def test_the_whole_procedure_covers_the_true_ratio(kind, devices):
    machine, found, covered, errors = Machine(**kind), planned(*devices), [], []
    while len(covered) < 900:
        comparison = machine.study(found)
        for each in comparison.cells[1:]:
            value, low, high = comparison.speedup(each)
            covered.append(low <= 2 / float(each.records.device[1:]) <= high)
            errors.append(high / value - 1)
    print(f"{len(devices)} cells, {kind}: coverage {np.mean(covered):.1%}, median error {np.median(errors):.1%}")
    assert 0.93 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("devices", [("a1", "b1"), ("a1", "b1", "c1", "d1")])
def test_twins_seldom_get_a_winner(devices):
    machine, found = Machine(noise=0.1, drift=0.04, outliers=0.05), planned(*devices)
    share = np.mean([machine.study(found).winner is not None for _ in range(150)])
    print(f"{len(devices)} twins: a winner in {share:.1%}")
    assert share <= 0.1


def test_the_budget_goes_where_the_answer_is_in_doubt():
    found, machine = planned("a2", "b1", budget=30, experiments=["calm", "noisy"]), Machine()

    def take(records, *arguments):
        machine.noise = 0.001 if records.experiment == "calm" else 0.3
        return machine.take(records, *arguments)

    Planner(found, take).spend()
    calm, noisy = comparisons(found)
    assert [each.timings_taken for each in calm.cells + noisy.cells] == [3, 3, 27, 27]
    assert timing_advice(calm) is None and calm.winner is calm.cells[1]
    assert "asks for 10%. For a narrower range, set timing_budget: " in timing_advice(noisy)


def test_only_the_default_budget_also_limits_the_number_of_timings(project):
    two = {"devices": [{"name": name, "threads": 1} for name in ("cpu", "twin")]}
    default, given = (project.write(timing_budget=budget, **two).study().timing for budget in (None, "30s"))
    assert default.key != given.key
    for timing, expected in [(default, 48), (given, 120)]:
        found = planned("a2", "b1", budget=timing.budget_seconds)
        Planner(found, Machine(noise=0.5, cost=0.25).take, timing.most_timings).spend()
        assert sum(len(each.timings) for each in found.cells) == expected


def brief_timing(records, number, other_cores, **changes):
    noise = Noise(core_seconds=4 * 0.16, other_seconds=other_cores * 0.16)
    brief = {"seconds": 0.1, "watched_seconds": 0.16, "noises": [noise]}
    return Machine().take(records, number, 1).model_copy(update=brief | changes)


@pytest.mark.parametrize(("other_cores", "is_disturbed"), [(0.3, False), (0.5, True)])
def test_a_brief_timing_sees_a_neighbour_by_its_warm_up_too(other_cores, is_disturbed):
    (records,) = planned("a2").cells
    timing = brief_timing(records, 0, other_cores)
    causes = phrases(timing_disturbances(timing, records.runs[0]))
    assert causes == ["other processes used 0.5 of its 4 cores"] * is_disturbed


@pytest.mark.parametrize(("other_cores", "is_disturbed"), [(0.1, False), (0.3, True)])
def test_a_light_load_that_no_brief_timing_sees_shows_in_their_sum(other_cores, is_disturbed):
    (records,) = planned("a2").cells
    timings = [brief_timing(records, number, other_cores) for number in range(3)]
    samples = samples_by_round(records.runs, timings).values()
    assert [sample.was_crowded for sample in samples if sample.kind == "timing"] == [is_disturbed] * 3


def test_timings_under_a_light_load_are_still_checked_against_whole_epochs():
    (records,) = planned("a2").cells
    too_fast = records.runs[0].epochs[0].seconds / 4
    timings = [brief_timing(records, number, 0.3, epoch_seconds=too_fast) for number in range(3)]
    assert disagreement(samples_by_round(records.runs, timings)) == pytest.approx(0.25, rel=0.1)


def test_the_suggested_budget_usually_settles_it():
    machine, settled = Machine(noise=0.1), []
    for _ in range(30):
        found = planned("a2", "b1", budget=6)
        if advice := timing_advice(machine.study(found)):
            typed = advice.split("timing_budget: ")[1].split()[0].rstrip(".")
            found.timing_budget = float(typed[:-1]) * {"s": 1, "m": 60}[typed[-1]]
            Planner(found, machine.take).spend()
            settled.append(timing_advice(comparisons(found)[0]) is None)
    assert len(settled) > 20 and np.mean(settled) >= 0.7


def test_no_timing_starts_that_the_budget_cannot_afford():
    for found in (planned("a2", "b1", setup=8), planned("a2", "b100")):
        comparison = Machine(noise=0.2).study(found)
        assert comparison.cells[0].timings_taken == 0 and "For a narrower range, set " in timing_advice(comparison)
    slow_to_start = planned("a2", "b1", "c1", "d1")
    comparison = Machine(cost=4).study(slow_to_start)
    assert precision.seconds_spent(slow_to_start.cells) == 4 and not comparison.cells[0].rounds


def test_one_repeat_gets_an_interval_and_the_figures_agree():
    found = planned("a2", "b1", repeats=1, status="timed")
    comparison = Machine().study(found)
    table, *_, timings = tables([comparison])
    assert table.speedup_low[1] < table.speedup[1] == pytest.approx(table.epoch_seconds[0] / table.epoch_seconds[1])
    assert table.projected_train_seconds.tolist() == pytest.approx((10 * table.epoch_seconds).tolist())
    assert table.projected_total_seconds.tolist() == pytest.approx((10 * table.epoch_seconds + 0.1).tolist())
    assert "no interval" not in table.note[1] and timings.counted.all() and len(timings) == table.timings_taken.sum()


def test_a_disturbed_timing_is_taken_again():
    comparison = Machine(noise=0, disturbs=lambda count: count == 2).study(planned("a2", "b1"))
    assert [(each.timings_taken, each.timings_retaken) for each in comparison.cells] == [(3, 0), (4, 1)]
    assert comparison.speedup(comparison.cells[1]) == pytest.approx((2, 2, 2)) and not comparison.notes(
        comparison.cells[1]
    )
    assert tables([comparison])[-1].counted.tolist() == [True] * 3 + [False] + [True] * 3


def test_a_disturbed_repeat_is_made_up_for():
    found = planned("a2", "b1")
    epoch = found.cells[1].runs[0].samples[0]
    epoch.seconds, epoch.noise = 9, Noise(core_seconds=36, other_seconds=18)
    Planner(found, Machine(noise=0).take).spend()
    (comparison,) = comparisons(found)
    fast = comparison.cells[1]
    assert (fast.epoch_seconds, fast.timings_taken) == (pytest.approx(1), 4) and not comparison.is_doubtful(fast)
    assert "repeat 0 is left out" in comparison.note(fast)


def test_a_neighbour_that_is_always_busy_leaves_no_winner():
    comparison = Machine(noise=0, disturbs=lambda count: True).study(planned("a2", "b1", repeats=1))
    assert sum(each.timings_retaken for each in comparison.cells) == 1
    assert comparison.winner is None and "5 of its 5 timings stayed" in comparison.note(comparison.cells[1])
    assert all(map(comparison.is_doubtful, comparison.cells))


def test_a_slow_timing_is_kept_and_one_of_other_hardware_is_not():
    found = planned("a2", "b1")
    Machine(noise=0).study(found)
    found.cells[1].timings[0].epoch_seconds = 2**6
    assert comparisons(found)[0].cells[1].epoch_seconds == pytest.approx(2)
    found.cells[1].timings[0].hardware = found.cells[1].runs[0].hardware.model_copy(update={"cpu": "Other"})
    assert comparisons(found)[0].cells[1].epoch_seconds == pytest.approx(1)


def test_a_failed_timing_fails_no_cell():
    found = planned("a2", "b1", repeats=1)
    Planner(found, lambda *_: Failure(stage="timing", cause="no luck")).spend()
    table = tables(comparisons(found))[0]
    assert set(table.status) == {"ok"} and "no luck" in table.note[0] and table.speedup[1] == pytest.approx(2)
    assert "a timing failed" in timing_advice(comparisons(found)[0])


def test_studies_share_no_rounds_and_the_gate_uses_timings():
    before, after = planned("a2", "b1", repeats=1), planned("a2", "b1", repeats=1)
    for found in (before, after):
        Machine().study(found)
    (merged,) = comparisons(merge({"before": before, "after": after}))
    assert merged.speedup(merged.cells[2]).low < 0.99 and timing_advice(merged) is None
    assert merged.speedup(merged.cells[1]) == (own := comparisons(before)[0]).speedup(own.cells[1])
    assert gate(before, after, Thresholds(0.05, None)).outcome is Outcome.PASSED
    for timing in after.cells[1].timings:
        timing.epoch_seconds *= 2
    assert gate(before, after, Thresholds(0.05, None)).outcome is Outcome.FAILED


def test_a_cluster_is_told_to_repeat():
    found = results(task_cell("a", "tuned", [1, 1.1, 1.2]), task_cell("b", "tuned", [2, 2.2, 2.4]))
    found.margin_of_error, found.on_cluster = 0.1, True
    assert timing_advice(comparisons(found)[0]) == (
        "The speed-ups may be off by up to 23%, and margin_of_error asks for 10%. "
        "For a narrower range, set repeats: 15."
    )
