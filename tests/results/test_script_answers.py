"""The figures and the advice for a script, from invented measurements."""

import pytest

import invented
from devicebench.config.cards import Card
from devicebench.counts import Kernels, Peak
from devicebench.forecast.forecasts import forecasts_for
from devicebench.records import ExperimentResults, Noise, Results, Sample
from devicebench.records.course import Course, Part, Place, RunLength, Unseen
from devicebench.records.forecast import CountedStep, Trace
from devicebench.records.observation import LoaderCost, Observation
from devicebench.results.comparison import comparisons
from devicebench.results.remedies import remedies
from devicebench.results.report.answers import answer
from devicebench.results.report.labels import Prices
from devicebench.results.tables import tables

LENGTH = RunLength(steps=1000, source="the loop", epoch_steps=100)
HERE = Place(file="train.py", line=40)
SCORING = Part(phase="scoring", seconds=5, every_steps=100, card_steps=30, place=HERE)


def script_cell(device="cpu", step=0.1, course=Course(length=LENGTH), batch_size=8, wait=None, **seen):  # noqa: B008
    cell = invented.cell(device, "baseline", [1], experiment="train", setup=3)
    cell.evaluations = []
    (run,) = cell.runs
    run.status, run.training, run.unit_steps, run.course, run.batch_size = "timed", None, 1, course, batch_size
    run.planned_share = course.length.steps if course.length and not course.length.goes_on else 0
    run.samples, run.data_wait_share = [Sample(seconds=50 * step, steps=50, items=50 * batch_size, share=50)], wait
    run.observation = Observation(steps_seen=60, start_seconds=4, start_steps=10, **seen)
    return cell


def answer_for(*cells):
    experiments = {"train": ExperimentResults(recipe={"command": "python train.py"}, dataset=None)}
    devices = {cell.device: {"kind": "cpu", "price_per_hour": 36} for cell in cells}
    results = Results(config={}, devices=devices, experiments=experiments, cells=list(cells))
    (comparison,) = comparisons(results)
    return tables([comparison])[0], answer(comparison, Prices(results))


def test_the_whole_run_is_the_start_the_steps_and_all_that_recurs():
    summary, said = answer_for(script_cell(course=Course(length=LENGTH, pauses=[SCORING], once_seconds=2)))
    (row,) = summary.itertuples()
    assert (row.projected_train_seconds, row.projected_total_seconds) == pytest.approx((100, 3 + 100 + 50 + 2))
    assert row.projected_cost_per_run == pytest.approx(1.55)
    assert "2.58 minutes" in said.headline.text and "train.py:40" in said.sentences[0]


@pytest.mark.parametrize(
    ("course", "words"),
    [
        (Course(), "not known"),
        (Course(length=LENGTH, doubts=["it drifts"]), "not projected, as it drifts"),
        (Course(length=LENGTH, unseen=[Unseen(name="train.py:9", every_steps=500)]), "at least 103 s"),
        (Course(length=LENGTH.model_copy(update={"goes_on": "a loop goes on"})), "first run of 1,000 steps"),
    ],
)
def test_a_run_that_is_not_known_whole_has_no_total_and_says_why(course, words):
    summary, said = answer_for(script_cell(course=course))
    assert summary[["projected_total_seconds", "projected_cost_per_run"]].isna().all(axis=None)
    assert words in said.headline.text


def test_early_stopping_gives_a_bound_and_an_epochs_time():
    summary, said = answer_for(script_cell(course=Course(length=LENGTH.model_copy(update={"is_bound": True}))))
    assert "at most 103 s" in said.headline.text and "10.0 s" in said.sentences[1] and "at most" in summary.note[0]


def test_devices_with_different_batches_are_compared_by_items():
    summary, said = answer_for(script_cell("slow", 0.1, batch_size=16), script_cell("fast", 0.2, batch_size=64))
    assert summary.speedup[1] == pytest.approx(2)
    assert "The batch size differs: 16 on slow and 64 on fast." in said.sentences


@pytest.mark.parametrize(
    ("busy_seconds", "change", "workers", "gain"),
    [(0.1, "workers", 2, 2.5), (0.22, "workers", 1, 1 / 0.6), (0.4, "without", None, 2.5)],
)
def test_workers_are_proposed_as_far_as_the_cores_allow(busy_seconds, change, workers, gain):
    """The loader takes 60 of a step's 100 ms, on 4 cores."""
    loader = LoaderCost(workers=0, place=HERE, seconds=0.06, busy_seconds=0.06)
    cell = script_cell(wait=0.6, loader=loader, busy_seconds=busy_seconds, parts=[Part(phase="data", seconds=0.06)])
    (remedy,) = remedies(cell.runs[0])
    assert (remedy.change, remedy.workers, remedy.gain) == (change, workers, pytest.approx(gain))
    assert "num_workers=0 at train.py:40" in answer_for(cell)[1].findings[1].text


def test_a_metric_and_saving_are_named_with_their_gains():
    parts = [Part(phase="other", seconds=0.06, place=HERE), Part(phase="backward", seconds=0.04, place=HERE)]
    course = Course(pauses=[Part(phase="saving", seconds=1, every_steps=10)])
    found = remedies(script_cell(course=course, parts=parts).runs[0])
    assert [each.part.phase for each in found] == ["saving", "other"]
    assert [each.gain for each in found] == pytest.approx([200 / 110, 200 / 140])


def test_no_forecast_is_quicker_than_the_host_and_its_run_holds_the_pauses():
    step = CountedStep(kernels=[Kernels("product", False, 1e11, 1e6, 1)], peak=Peak(1, 1))
    trace = Trace(experiment="train", batch_size=8, steps=1000, counted={"fp32": step})
    (bare,) = forecasts_for(trace, Card.model_validate("h100"))
    trace.other_host_seconds, trace.setup_seconds, trace.course = 0.1, 3, Course(length=LENGTH, pauses=[SCORING])
    (forecast,) = forecasts_for(trace, Card.model_validate("h100"))

    assert (forecast.limited_by, forecast.host_seconds) == ("host", 0.1) and 0.1 <= forecast.step_seconds.low < 0.101
    between = forecast.run_seconds.value - forecast.total_seconds.value
    assert between == pytest.approx(3 + 10 * (5 + 30 * bare.step_seconds.value))


def test_a_script_that_was_starved_on_one_device_says_so_first():
    starved = script_cell(step=3, watched_seconds=20)
    starved.runs[0].samples[0].noise = Noise(core_seconds=4 * 20, other_seconds=20)
    _, said = answer_for(starved, script_cell("one"))
    assert said.headline.lead.startswith("The machine was too busy")


@pytest.mark.parametrize(("other_cores", "is_too_busy"), [(0.3, False), (1.0, True)])
def test_a_starved_script_gets_no_projection_and_no_advice(other_cores, is_too_busy):
    """Its 5 s of steps were watched for 20 s, with their pauses."""
    cell = script_cell(course=Course(length=LENGTH, pauses=[SCORING]), watched_seconds=20)
    cell.runs[0].samples[0].noise = Noise(core_seconds=4 * 20, other_seconds=other_cores * 20)
    summary, said = answer_for(cell)
    assert f"{other_cores} of its 4 cores" in summary.note[0]
    assert said.headline.lead.startswith("The machine was too busy") == is_too_busy
    assert ("whole run" in said.headline.text) == bool(said.findings) == (not is_too_busy)
