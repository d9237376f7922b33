"""Who wins, and what the first screen says, where other work ran beside the timed jobs."""

import pytest

from devicebench.records import Noise
from devicebench.results.comparison import comparisons
from devicebench.results.report.answers import answer
from devicebench.results.report.labels import Prices
from invented import around, cell, results, served

BUSY = "The machine was too busy"


def beside(of, other_cores, *, threads=4, repeats=(0, 1, 2), **noise):
    """Give a cell so many threads of its four cores, with other work on `other_cores` in these repeats."""
    for run in of.runs:
        run.hardware.threads = threads
        if run.repeat in repeats:
            for sample in run.samples:
                others = other_cores * sample.seconds
                sample.noise = Noise(core_seconds=4 * sample.seconds, other_seconds=others, **noise)
    return of


def cpu(seconds, name="cpu", mode="baseline"):
    return cell(name, mode, around(seconds))


def gpu(seconds, name="gpu"):
    return cell(name, "baseline", around(seconds), gpus=1)


def outcome(*cells):
    study = results(*cells, target=0.5)
    (comparison,) = comparisons(study)
    return comparison.winner and comparison.winner.records, answer(comparison, Prices(study))


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param([beside(cpu(30), 1), beside(cpu(1, "one"), 1, threads=1)], id="one thread had a core to spare"),
        pytest.param([beside(cpu(30), 4), beside(cpu(1, "one"), 4, threads=1)], id="no core to spare"),
        pytest.param([beside(cpu(3), 1, repeats=[0, 2]), cpu(1, "other")], id="one sample missed the neighbour"),
        pytest.param([beside(cpu(30), 1), beside(gpu(1), 1)], id="a starved CPU against a GPU"),
        pytest.param([beside(cpu(1.5), 0.3), gpu(1)], id="a small lead over a CPU with a light load"),
        pytest.param([beside(gpu(3, "shared"), 0, other_gpu_processes=1), gpu(1)], id="a shared card"),
        pytest.param([beside(cpu(1), 1), beside(cpu(1.01, "one"), 1, threads=1)], id="a tie"),
        pytest.param([beside(cpu(1), 1)], id="alone"),
        pytest.param([beside(cpu(1), 0.6), beside(cpu(10, "b"), 3.5)], id="both starved"),
        pytest.param([cpu(1), cpu(1.01, "b"), beside(cpu(1.3, "c"), 2)], id="a starved third"),
        pytest.param([gpu(1), cpu(1.5), beside(cpu(30, mode="tuned"), 2)], id="a starved mode"),
    ],
)
def test_what_other_work_could_explain_is_not_a_verdict(cells):
    winner, said = outcome(*cells)
    assert winner is None and said.headline.lead.startswith(BUSY)
    assert not said.sentences


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param([beside(gpu(1), 0.3), beside(cpu(3), 0.3)], id="a large lead over a light load"),
        pytest.param([beside(gpu(1), 2, threads=1), beside(cpu(3), 2, threads=1)], id="cores to spare"),
        pytest.param([beside(cpu(1), 1), beside(cpu(1.5, "one"), 1, threads=1)], id="the winner suffered more"),
        pytest.param([beside(cpu(1, mode="tuned"), 0.3), beside(cpu(1.5), 0.3)], id="modes of one device"),
        pytest.param([beside(cpu(1), 0.6), beside(gpu(10), 0.6)], id="a GPU needs few of its threads"),
        pytest.param([gpu(1), beside(cpu(1.5), 1, repeats=[1])], id="as slow in its quiet repeats"),
        pytest.param([gpu(1), beside(gpu(1.5, "hot"), 0, gpu_throttled=True)], id="a hot card"),
    ],
)
def test_a_lead_that_other_work_cannot_explain_stands(cells):
    winner, said = outcome(*cells)
    assert winner is cells[0] and BUSY not in said.headline.text


def test_modes_on_one_shared_card_keep_their_winner():
    tuned = cell("gpu", "tuned", around(1), gpus=1)
    winner, _ = outcome(*(beside(each, 0, other_gpu_processes=1) for each in (gpu(3), tuned)))
    assert winner is tuned


def test_a_card_alone_keeps_its_figures_beside_a_process_that_may_be_idle():
    _, said = outcome(beside(gpu(1), 1, other_gpu_processes=1))
    assert "1,000 images/s" in said.headline.text and "(!)" in said.headline.lead


def test_serving_has_no_winner_that_other_work_could_explain():
    slow, fast = served(cpu(1), {1: around(0.3)}), served(cpu(1, "other"), {1: around(0.1)})
    for process in slow.inference:
        (latencies,) = process.sizes
        latencies.noise = Noise(core_seconds=4 * sum(latencies.seconds), other_seconds=sum(latencies.seconds))
    (comparison,) = comparisons(results(slow, fast))
    assert comparison.serving[1].winner is None
    (finding,) = outcome(slow, fast)[1].findings
    assert "too busy" in finding.text and "other" not in finding.text
