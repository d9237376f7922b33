"""The job that takes a study's timings, and keeps each experiment's in a record of its own."""

import subprocess
import time
from pathlib import Path

from devicebench.errors import UserError
from devicebench.measure.children import ChildRunner, child_runner
from devicebench.measure.timing_plan import Planner
from devicebench.records import CellResults, Failure, Results, Stored, Timing, Timings
from devicebench.results.collect import collect, runs_digest, stored_timings
from devicebench.study.layout import log_of
from devicebench.study.model import Study

GRACE_SECONDS = 30.0
"""The time that a timing may run past the budget before it is killed."""


def take_timings(study: Study, script: Path) -> None:
    """Take timings until each experiment has enough or the budget is spent. `script` takes one timing.

    An experiment that was finished with the same aim is left as it is.
    """
    if not study.timing:
        raise UserError("timing_budget is 0 in this study, so there is nothing to time. Set it, as in 30s.")
    aims = study.timing.aims
    results = _unfinished_results(study, aims)

    with child_runner(study, [cell.device for cell in results.cells]) as runner:

        def take(cell: CellResults, round_number: int, seconds_left: float) -> Timing | Failure:
            _save(study, results, cell.experiment, finished_for=None)
            return _take_timing(runner, script, cell, round_number, seconds_left + GRACE_SECONDS)

        Planner(results, take, study.timing.most_timings).spend()

    # Started by hand, the job may meet cells that have not trained. Their experiments are not finished.
    untrained = {cell.experiment for cell in results.cells if cell.failures}
    for experiment in {cell.experiment for cell in results.cells}:
        if experiment in untrained:
            _save(study, results, experiment, finished_for=None)
        else:
            _save(study, results, experiment, finished_for=aims[experiment])
    if not untrained:
        Stored().write(study.layout.timed(study.timing.key))


def _unfinished_results(study: Study, aims: dict[str, str]) -> Results:
    """Return the results of the experiments that still need timings, without the failures of earlier timings."""
    results = collect(study)
    unfinished = set()
    for experiment, aim in aims.items():
        if stored_timings(study, experiment, results.cells).finished_for != aim:
            unfinished.add(experiment)
    results.cells = [cell for cell in results.cells if cell.experiment in unfinished]
    for cell in results.cells:
        cell.timing_failure = None
    return results


def _save(study: Study, results: Results, experiment: str, finished_for: str | None) -> None:
    """Write an experiment's timings so far. `finished_for` is the aim for which it needs no more, if any."""
    cells = [cell for cell in results.cells if cell.experiment == experiment]
    timings = {}
    failures = {}
    for cell in cells:
        timings[_name(cell)] = cell.timings
        if cell.timing_failure:
            failures[_name(cell)] = cell.timing_failure
    record = Timings(cells=timings, failures=failures, finished_for=finished_for, extends=runs_digest(cells))
    record.write(study.timings(experiment))


def _name(cell: CellResults) -> str:
    return f"{cell.experiment}/{cell.device}/{cell.mode}"


def _take_timing(
    runner: ChildRunner, script: Path, cell_results: CellResults, round_number: int, timeout: float
) -> Timing | Failure:
    """Run one timing as a child process, and return it or the reason why there is none."""
    study = runner.study
    cell = study.cell(_name(cell_results))
    output = study.layout.last_timing(cell.folder)
    log = log_of(output)

    def failure(cause: str) -> Failure:
        print(f"A timing of {cell.name} failed, so that experiment gets no more: {cause}", flush=True)
        return Failure(stage="timing", cause=cause, log=str(log.relative_to(study.results)))

    started = time.perf_counter()
    try:
        child = runner.run_stage(script, cell, round_number, log, timeout)
    except subprocess.TimeoutExpired:
        return failure(f"it had not ended after {timeout:.0f} s. Raise timing_budget.")
    if child.failed:
        if child.was_killed:  # Something killed it, and may not do so again.
            raise UserError(f"a timing of {cell.name} was killed. Run again.")
        return failure(child.cause)
    timing = Timing.read(output)
    timing.wall_seconds = time.perf_counter() - started
    output.unlink()
    log.unlink()

    trained_on = {run.hardware.label for run in cell_results.runs}
    if timing.hardware.label not in trained_on:
        return Failure(stage="timing", cause=f"it ran on {timing.hardware.label}, unlike the repeats.")
    print(f"Timing {round_number} of {cell.name}: {timing.epoch_seconds:.3g} s per epoch", flush=True)
    return timing
