"""The gathering of a study's records, and of the cause of each that is missing."""

import json
from pathlib import Path
from typing import TypeVar

from devicebench.errors import UNEXPLAINED, UserError, error_in
from devicebench.files import digest
from devicebench.forecast.variants import add_other_sizes
from devicebench.records import (
    CellResults,
    DeviceResults,
    Evaluation,
    ExperimentResults,
    Failure,
    Inference,
    Measurement,
    ModelCheck,
    Probe,
    Results,
    Stored,
    Sweep,
    Timings,
)
from devicebench.records.forecast import Forecast, Trace
from devicebench.results.forecasts import Wishes, as_the_check_allows, forecasts_of, with_known_length
from devicebench.study.layout import RUN_RECORD, log_of
from devicebench.study.model import Cell, Study
from devicebench.study.recipe import recipe_with_revisions
from devicebench.study.stages import STAGES, Subject, stages_before, timed_files

StoredRecord = TypeVar("StoredRecord", bound=Stored)
WITH_FIELDS_OF_THEIR_OWN = {"train", "evaluate", "sweep", "inference", "probe", "timing", "forecast", "time_command"}
"""The stages whose records have typed fields in `Results`. Those of any other go into `further_records`."""


def collect(study: Study) -> Results:
    """Return all that was measured. Forecasts are worked out apart, by `forecasts_in`."""
    results = Results(
        config=study.config,
        notes=list(study.notes),
        devices={name: _device(study, name) for name in study.devices},
        experiments={name: _experiment(study, name) for name in study.experiments},
        cells=_cells(study),
        margin_of_error=study.config.get("margin_of_error"),
        on_cluster=study.on_cluster,
    )
    if study.timing:
        results.timing_budget = study.timing.budget_seconds
    for name, stage in STAGES.items():
        if stage.is_reported and name not in WITH_FIELDS_OF_THEIR_OWN:
            _add_further_records(study, name, results)
    return results


def forecasts_in(study: Study, cells: list[CellResults]) -> list[Forecast]:
    return [forecast for name in study.experiments for forecast in _forecasts(study, name, cells)]


def stored_timings(study: Study, experiment: str, cells: list[CellResults]) -> Timings:
    """Return an experiment's timings, or none if a run has been made or replaced since they were taken."""
    path = study.timings(experiment)
    if not path.exists():
        return Timings()
    timings = Timings.read(path)
    present_runs = runs_digest([cell for cell in cells if cell.experiment == experiment])
    if timings.extends not in (None, present_runs):
        return Timings()
    return timings


def runs_digest(cells: list[CellResults]) -> str:
    dates = []
    for cell in cells:
        dates += [run.date.isoformat() for run in cell.runs]
    return digest(sorted(dates))


def _experiment(study: Study, name: str) -> ExperimentResults:
    settings = study.experiments[name].settings
    dataset = None
    if settings.dataset:
        dataset = study.original_name(settings.dataset)
    return ExperimentResults(
        recipe=recipe_with_revisions(study, name),
        dataset=dataset,
        target_accuracy=settings.target_accuracy,
        target=settings.target,
    )


def _forecasts(study: Study, name: str, cells: list[CellResults]) -> list[Forecast]:
    spec = study.experiments[name]
    if not spec.trace_key:
        return []
    if study.trace(name).exists():
        trace = Trace.read(study.trace(name))
    else:
        failure = _failure(study, "forecast", study.trace(name), Subject(spec.settings.dataset, name))
        trace = Trace.failed(name, spec.recipe.get("batch_size"), failure.cause)
    own_cells = [cell for cell in cells if cell.experiment == name]
    add_other_sizes(trace)
    trace = with_known_length(trace, spec.settings.steps, own_cells)
    if spec.settings.kind.has_own_functions:
        trace = as_the_check_allows(trace, ModelCheck.read(study.check(name)) if study.check(name).exists() else None)
    prices = {device: each.settings.price_per_hour for device, each in study.devices.items()}
    wishes = Wishes(study.cards, study.forecasts_rented_cards, study.config["currency"], prices)
    return forecasts_of(trace, wishes, own_cells)


def _device(study: Study, name: str) -> DeviceResults:
    settings = study.devices[name].settings
    shared = settings.model_dump(include=set(DeviceResults.model_fields))
    found = DeviceResults(**shared, memory_limit_bytes=settings.memory_limit_bytes)
    if study.probe and study.probed(name).exists():
        found.probe = Probe.read(study.probed(name))
    elif study.probe:
        found.probe_failure = _failure(study, "probe", study.probed(name), Subject(device=name))
    return found


def _cells(study: Study) -> list[CellResults]:
    by_experiment: dict[str, dict[str, CellResults]] = {name: {} for name in study.experiments}
    for cell in study.cells:
        by_experiment[cell.experiment][cell.name] = _cell(study, cell)
    all_cells: list[CellResults] = []
    for experiment, cells in by_experiment.items():
        timings = stored_timings(study, experiment, list(cells.values()))
        for name, found in cells.items():
            found.timings = timings.cells.get(name, [])
            found.timing_failure = timings.failures.get(name)
        all_cells += cells.values()
    return all_cells


def _cell(study: Study, cell: Cell) -> CellResults:
    found = CellResults(experiment=cell.experiment, device=cell.device, mode=cell.mode, folder=f"runs/{cell.folder}")
    _add_runs(study, cell, found)
    if not found.failures:
        _add_evaluations(study, cell, found)

    sweeps, found.sweep_failure = _records(study, Sweep, "sweep", cell)
    if sweeps:
        found.sweep = sweeps[0]
    found.inference, found.inference_failure = _records(study, Inference, "inference", cell)
    first_run = study.runs(cell)[0] / RUN_RECORD
    if found.inference_failure and not first_run.exists():  # There was no model to serve.
        found.inference_failure = _failure(study, "train", first_run, Subject.of_cell(study, cell))
    return found


def _add_runs(study: Study, cell: Cell, found: CellResults) -> None:
    stage, outputs = timed_files(study, cell)
    record = outputs[0]
    for repeat, folder in enumerate(study.runs(cell)):
        if not all((folder / name).exists() for name in outputs):
            failure = _failure(study, stage, folder / record, Subject.of_cell(study, cell))
            failure.repeat = repeat
            found.failures.append(failure)
            continue
        try:
            found.runs.append(Measurement.read(folder / record))
        except UserError as error:
            found.failures.append(Failure(stage=stage, cause=str(error), repeat=repeat))
    for run in found.runs:
        run.plan_for(study.experiments[cell.experiment].settings.steps)


def _add_evaluations(study: Study, cell: Cell, found: CellResults) -> None:
    for scorer, path in study.evaluations(cell).items():
        if path.exists():
            found.evaluations.append(Evaluation.read(path))
            continue
        failure = _failure(study, "evaluate", path, Subject.of_cell(study, cell))
        if scorer == cell.device:
            found.failures.append(failure)
        else:
            found.parity_failures.append(failure)


def _records(
    study: Study, kind: type[StoredRecord], stage: str, cell: Cell
) -> tuple[list[StoredRecord], Failure | None]:
    """Return the records that a stage has left for a cell, and why one is missing."""
    found, failures = [], []
    for path in STAGES[stage].records(study, cell):
        if not path.exists():
            failures.append(_failure(study, stage, path, Subject.of_cell(study, cell)))
            continue
        try:
            found.append(kind.read(path))
        except UserError as error:
            failures.append(Failure(stage=stage, cause=str(error)))
    # A job that left a log says more than one that never ran.
    return found, min(failures, key=lambda failure: failure.log is None, default=None)


def _add_further_records(study: Study, stage: str, results: Results) -> None:
    for path in STAGES[stage].all_records(study):
        if path.exists():
            results.further_records.setdefault(stage, []).append(json.loads(path.read_bytes()))
        else:
            failure = _failure_in_log(study, stage, path)
            results.notes.append(failure.text if failure else f"{stage} has not run to its end.")


def _failure(study: Study, stage: str, record: Path, subject: Subject) -> Failure:
    """Return why a record is missing: by the log of the earliest job behind it that ran and left no record."""
    jobs = []
    for earlier in stages_before(stage):
        jobs += [(earlier, path) for path in STAGES[earlier].records_behind(study, subject)]
    for name, path in [*jobs, (stage, record)]:
        failure = _failure_in_log(study, name, path)
        if failure:
            return failure
    return Failure(stage=stage, cause="it has not run to its end. See Snakemake's own messages.")


def _failure_in_log(study: Study, stage: str, record: Path) -> Failure | None:
    log = log_of(record)
    if record.exists() or not log.exists():
        return None
    cause = error_in(log.read_text(errors="replace")) or UNEXPLAINED
    return Failure(stage=stage, cause=cause, log=str(log.relative_to(study.results)))
