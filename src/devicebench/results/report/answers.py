"""The first screen of an experiment: the verdict, what comes second, a table, a chart and what went wrong."""

from collections.abc import Iterator
from dataclasses import replace

from devicebench.devices.kinds import KINDS
from devicebench.records import Failure
from devicebench.results import machines
from devicebench.results.advice import timing_advice
from devicebench.results.cell import CellFigures, by_device
from devicebench.results.comparison import Comparison
from devicebench.results.notes import FLAG, NoteKind, texts
from devicebench.results.report import fit, overview, script_answer, serving
from devicebench.results.report.blocks import Answer
from devicebench.results.report.contest import CLOSE, Contest, Standing
from devicebench.results.report.labels import (
    Prices,
    imposed_limits,
    name,
    said_once,
    share_of_cores,
    simulation_alarms,
)
from devicebench.results.report.outlook import Outlook
from devicebench.results.report.sections.forecasts import forecast_answer
from devicebench.results.report.verdict import TrainingVerdict, mode_rank, quality
from devicebench.results.report.words import duration, goal, percent, series, times
from devicebench.results.scaling import device_scaling, node_scaling
from devicebench.results.serving import failure_of


def answer(comparison: Comparison, prices: Prices) -> Answer:
    if not comparison.cells:
        return forecast_answer(comparison)
    if any(cell.was_observed for cell in comparison.cells):
        return _observed_answer(comparison, prices)
    if any(cell.status == "skipped" for cell in comparison.cells):
        return _answer_without_times(comparison)
    contest = Contest(comparison)
    sentences = _after_the_verdict(contest, prices)
    sentences += imposed_limits({cell.records.device: cell.device for cell in comparison.cells})
    findings = fit.finding(comparison), serving.finding(comparison, prices), Outlook(comparison).finding()
    return Answer(
        title=comparison.name,
        headline=TrainingVerdict(contest, prices).headline(),
        table=overview.table(comparison, prices),
        hardware=overview.hardware(comparison),
        chart=overview.chart(comparison),
        alarms=_alarms(comparison),
        sentences=sentences,
        findings=[finding for finding in findings if finding],
        warnings=[*_failures(comparison), *serving.unserved(comparison), *_warnings(comparison)],
    )


def _after_the_verdict(contest: Contest, prices: Prices) -> list[str]:
    """Return the sentences on what else the times show. On a machine that was too busy they show nothing."""
    comparison = contest.comparison
    if contest.standing is Standing.TOO_BUSY:
        return []
    sentences = []
    headline_is_about_tuning = contest.is_about_modes and len(comparison.timed) == 2
    if not headline_is_about_tuning:
        sentences += _tuning(comparison)
    sentences += [*_cheapest(comparison, prices), *_scaling(comparison), *_target(comparison)]
    sentences += _unused_cores(comparison)
    advice = timing_advice(comparison)
    if advice:
        sentences.append(advice)
    return sentences


def _observed_answer(comparison: Comparison, prices: Prices) -> Answer:
    contest = Contest(comparison)
    forecast = None
    if Outlook(comparison).forecasts:
        forecast = replace(forecast_answer(comparison), title=f"{comparison.name}, forecast for a GPU")
    return Answer(
        title=comparison.name,
        headline=script_answer.headline(contest),
        table=script_answer.table(comparison, prices),
        hardware=overview.hardware(comparison),
        chart=overview.chart(comparison),
        alarms=_alarms(comparison),
        sentences=[*script_answer.sentences(contest), *_cheapest(comparison, prices), *_unused_cores(comparison)],
        findings=script_answer.findings(contest),
        warnings=[*_failures(comparison), *_skipped(comparison), *_warnings(comparison)],
        forecast=forecast,
    )


def _answer_without_times(comparison: Comparison) -> Answer:
    found = forecast_answer(comparison)
    found.sentences += _skipped(comparison)
    found.warnings += _failures(comparison)
    return found


def _skipped(comparison: Comparison) -> list[str]:
    skipped = [cell for cell in comparison.cells if cell.status == "skipped"]
    return [f"It was not timed on {cell.records.device}, as {cell.runs[0].why_skipped}." for cell in skipped]


def _tuning(comparison: Comparison) -> list[str]:
    """Return sentences that compare, on each device, the plainest mode with the fastest of the others."""
    gains, losses = [], []
    for device, cells in by_device(comparison.ranking).items():
        plainest = min(cells, key=mode_rank)
        others = [cell for cell in cells if cell is not plainest]
        if not others:
            continue
        best = others[0]
        gain = f"{_gain(comparison, best, plainest)} on {device}"
        if comparison.is_doubtful(best) or comparison.is_doubtful(plainest):
            gain += f" {FLAG}"
        gains.append(gain)
        model = quality(comparison, best, plainest)
        if model.is_worse:
            losses.append(f"{name(comparison, best)} differs from {plainest.records.mode}: {model.clause}.")
    if not gains:
        return []
    return [f"Tuning gave {series(gains)}.", *losses]


def _gain(comparison: Comparison, best: CellFigures, plainest: CellFigures) -> str:
    """Return a speed-up as it reads after 'Tuning gave'."""
    ratio = comparison.ratio(plainest, best)
    if comparison.clearly_faster(best, plainest):
        return times(ratio)
    if ratio.value < CLOSE:
        return f"no clear gain, at {times(ratio)},"
    return f"an unconfirmed {times(ratio)}"


def _unused_cores(comparison: Comparison) -> list[str]:
    """Return a sentence if even the largest CPU device had only a part of its machine."""
    cpus = [cell for cell in comparison.timed if not KINDS[cell.device.kind].is_accelerator]
    if not cpus:
        return []
    largest = max(cpus, key=lambda cell: cell.runs[0].hardware.threads * cell.device.count)
    hardware = largest.runs[0].hardware
    share = share_of_cores(hardware, largest.device)
    if not share:
        return []
    sentence = f"The CPU worked with {share}"
    if len(cpus) < len(comparison.timed):
        sentence += ", so a GPU's lead over the whole CPU may be smaller"
    if comparison.results.on_cluster:
        return [f"{sentence}. To use them all, give its device threads: {hardware.machine_cores}."]
    return [f"{sentence}. To use them all, run with --cores {hardware.machine_cores}, and set no threads."]


def _cheapest(comparison: Comparison, prices: Prices) -> list[str]:
    """Return a sentence if speed and cost point to different devices."""
    priced = [cell for cell in comparison.ranking if cell.cost(cell.total_seconds) is not None]
    if len(by_device(priced)) < 2:
        return []
    if not prices.are_comparable(priced):
        return ["The prices are not in one currency, so costs are not compared."]
    cheapest = min(priced, key=lambda cell: cell.cost(cell.total_seconds) or 0)
    if cheapest.records.device in by_device(comparison.leaders):
        return []
    return [f"The cheapest run is on {name(comparison, cheapest)}, at {prices.run_cost(cheapest)}."]


def _target(comparison: Comparison) -> list[str]:
    """Return a sentence on where the target was reached soonest."""
    target = comparison.experiment.target
    if not target or comparison.target_is_unknown:
        return []
    aim = f"target of {goal(target, comparison.metric)}"
    reached = [cell for cell in comparison.ranking if cell.seconds_to_target is not None]
    if reached:
        first = min(reached, key=lambda cell: cell.seconds_to_target or 0)
        return [f"The {aim} took {duration(first.seconds_to_target)} on {name(comparison, first)}, with set-up."]
    if any(cell.status == "ok" for cell in comparison.timed):
        return [f"No device or mode reached the {aim} in every run."]
    return []


def _scaling(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence for each device that has several nodes, or is slower than one of its parts."""
    for cells in by_device(comparison.ranking).values():
        best = cells[0]
        scaling = device_scaling(comparison, best)
        across = node_scaling(comparison, best)
        if scaling and comparison.clearly_faster(scaling.base, best):
            yield (
                f"More devices are slower here: {name(comparison, best)} ran at {times(scaling.speedup)} "
                f"the speed of {name(comparison, scaling.base)}."
            )
        elif across:
            yield (
                f"On {best.device.nodes} nodes, {name(comparison, best)} ran at {times(across.speedup)} the speed of "
                f"{name(comparison, across.base)}, a scaling efficiency of {percent(across.efficiency, 0)}."
            )


def _alarms(comparison: Comparison) -> list[str]:
    """Return what the reader must know before the headline."""
    used = []
    for cell in comparison.cells:
        used += machines.in_any_job(cell.records)
        if cell.device.probe:
            used.append(cell.device.probe.hardware)
    alarms = simulation_alarms(used)
    broken = [name(comparison, cell) for cell in comparison.cells if cell.parity_failed]
    if broken:
        alarms.append(
            f"PARITY CHECK FAILED for {series(broken)}: a saved checkpoint does not give the outputs that it should. "
            "Do not use it before reading 'Same model?' in the report."
        )
    for cell in comparison.cells:
        if cell.different_loss:
            alarms.append(
                f"NOT THE SAME MODEL: {name(comparison, cell)} ends with {cell.different_loss} in baseline, from the "
                "same seed and batches. It is left out of the ranking."
            )
    return alarms


def _failures(comparison: Comparison) -> Iterator[str]:
    """Yield each cause of failure once, with the cells that it hit and the first log that has it."""
    by_cause: dict[tuple[str, str], dict[CellFigures, Failure]] = {}
    for cell in comparison.cells:
        for failure in [*cell.records.failures[:1], cell.records.sweep_failure, failure_of(cell)]:
            if failure:
                by_cell = by_cause.setdefault((failure.stage, failure.cause), {})
                by_cell.setdefault(cell, failure)
    for by_cell in by_cause.values():
        cells = list(by_cell)
        text = " ".join(by_cell[cells[0]].text.split())
        yield f"{series([name(comparison, cell) for cell in cells])}: {text}"


def _warnings(comparison: Comparison) -> list[str]:
    """Return the cells' caveats, and the warnings on the target, the model and the data."""
    caveats = []
    for cell in comparison.cells:
        for text in texts(comparison.notes(cell), NoteKind.CAVEAT):
            caveats.append((name(comparison, cell), text))
    warnings = said_once(caveats)
    target = comparison.experiment.target
    if target and comparison.target_is_unknown:
        known = ", ".join(metric.name for metric in comparison.metrics)
        warnings.append(f"The target names '{target.metric}', which was not measured. Choose from: {known}.")
    run = comparison.any_run
    if run and run.training:
        warnings += run.training.model.warnings + run.training.dataset.warnings
    return warnings
