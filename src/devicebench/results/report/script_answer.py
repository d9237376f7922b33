"""The first screen of a script that was watched: its step, its whole run, where that goes, and what to change."""

from collections import Counter

from devicebench.records import Measurement
from devicebench.records.observation import Observation
from devicebench.results import runs
from devicebench.results.advice import WHEN_IDLE
from devicebench.results.cell import CellFigures
from devicebench.results.comparison import Comparison
from devicebench.results.notes import unseen_words
from devicebench.results.remedies import Remedy, parts_of, remedies, seconds_with_pauses
from devicebench.results.report.blocks import Finding, Headline, Table, Tone
from devicebench.results.report.contest import Contest, Standing
from devicebench.results.report.labels import Prices, projected, run_time
from devicebench.results.report.overview import speedup_text
from devicebench.results.report.part_words import PHASE_NAMES, cost_words, what_words
from devicebench.results.report.words import counted, duration, memory, number, percent, series

PROTECTION_MATTERS = 0.05
LEAST_NAMED_SHARE = 0.01
MOST_NAMED_PAUSES = 3
MOST_REMEDIES = 2
NEARLY_ALL = 0.9


def headline(contest: Contest) -> Headline:
    comparison = contest.comparison
    if not comparison.ranking:
        return Headline("It failed on every device.", "", Tone.BAD)
    cell = comparison.ranking[0]
    if contest.standing is Standing.TOO_BUSY:
        step = f"A step took {duration(cell.step_seconds)} on {_name(comparison, cell)}"
        if comparison.was_starved(cell):
            step += ", which may be many times too long"
        lead = f"The machine was too busy to tell {contest.question}."
        return Headline(lead, f"{WHEN_IDLE} {step}. {_memory(cell)}", Tone.OPEN)
    is_clear = not comparison.is_doubtful(cell) and cell.runs[0].course.is_whole
    lead = f"A step takes {duration(cell.step_seconds)} on {_name(comparison, cell)},"
    return Headline(lead, f"{_whole_run(cell)}. {_memory(cell)}", Tone.CLEAR if is_clear else Tone.OPEN)


def sentences(contest: Contest) -> list[str]:
    comparison = contest.comparison
    if not comparison.ranking:
        return []
    if contest.standing is Standing.TOO_BUSY:
        return [*_differences(comparison), *_limits(comparison)]
    best = comparison.ranking[0].runs[0]
    return [*_lead(contest), *_differences(comparison), *_between(best), *_limits(comparison)]


def findings(contest: Contest) -> list[Finding]:
    """Return where the time goes on the fastest device, and what to change."""
    if not contest.contenders or contest.standing is Standing.TOO_BUSY:
        return []
    run = contest.best.runs[0]
    texts = {
        "Where the time goes": _shares(run),
        "What to change": " ".join(_advice(run, remedy) for remedy in remedies(run)[:MOST_REMEDIES]),
    }
    return [Finding(topic, text) for topic, text in texts.items() if text]


def table(comparison: Comparison, prices: Prices) -> Table:
    if not comparison.ranking:
        return Table([], [])
    rows = []
    for cell in comparison.cells:
        rows.append(
            [
                cell.records.device,
                comparison.flagged(cell, cell.records.mode),
                speedup_text(comparison, cell),
                number(cell.items_per_second),
                duration(cell.step_seconds),
                percent(cell.data_wait_share, 0),
                run_time(cell),
                memory(cell.peak_memory_bytes),
                prices.run_cost(cell),
            ]
        )
    columns = ["Device", "Mode", "Speed-up", "Items/s", "Step", "Data wait", "Whole run", "Memory", "Cost"]
    return Table(columns, rows).without_blank_columns()


def _seen(run: Measurement) -> Observation:
    assert run.observation
    return run.observation


def _name(comparison: Comparison, cell: CellFigures) -> str:
    return comparison.flagged(cell, cell.records.device)


def _whole_run(cell: CellFigures) -> str:
    """Return the clause that follows the step's time. It reaches no further than what was seen."""
    run = cell.runs[0]
    course, length = run.course, run.course.length
    without = f", without {unseen_words(course)}" if course.unseen else ""
    if course.doubts:
        return f"but the whole run is not projected, as {series(course.doubts)}"
    if not length:
        return f"but its length is not known{without}. For a projection, give `steps`"
    seconds = cell.total_seconds
    if seconds is None:
        seconds = run.setup_seconds + length.steps * (cell.step_seconds or 0) + runs.seconds_between_steps(run)
    time, steps = projected(duration(seconds), cell), counted(length.steps, "step")
    if _seen(run).ended_by_itself and length.steps == _seen(run).steps_seen:
        time = duration(seconds)
    if length.is_bound:
        time, steps = f"at most {time}", f"at most {steps}"
        without += ", as it may stop early"
    elif not all(each.is_minor for each in course.unseen):
        time = f"at least {time}"
    if length.goes_on:
        return f"and its first run of {steps} takes {time}{without}. That may not be all, as {length.goes_on}"
    return f"and its whole run of {steps} takes {time}{without}"


def _memory(cell: CellFigures) -> str:
    run = cell.runs[0]
    size = memory(cell.peak_memory_bytes)
    if _seen(run).workers_memory_bytes:
        size += f", with {memory(_seen(run).workers_memory_bytes)} for its loader's workers"
    if any(each.scores for each in run.course.unseen):
        return f"Its steps need {size}, and what was not reached may need more."
    return f"It needs {size}."


def _lead(contest: Contest) -> list[str]:
    if contest.standing is Standing.ALONE:
        return []
    lead = contest.lead(contest.best, contest.rival, _name(contest.comparison, contest.rival))
    if contest.standing is Standing.WIN:
        return [f"Its steps are {lead}."]
    if len(contest.best.runs) == 1:
        return [f"Its steps run at {lead}, in one repeat."]
    return [f"Its steps run at {lead}, which is no clear lead."]


def _differences(comparison: Comparison) -> list[str]:
    """Return a sentence for each thing that the script does differently on different devices."""
    by_aspect: dict[str, dict[str, object]] = {"batch size": {}, "precision": {}, "number of parameters": {}}
    for cell in comparison.timed:
        run = cell.runs[0]
        for by_device, value in zip(
            by_aspect.values(), [run.batch_size, _seen(run).precision, run.parameters], strict=True
        ):
            by_device[cell.records.device] = value
    found = []
    for words, by_device in by_aspect.items():
        if len(set(by_device.values())) > 1:
            each = series([f"{value or 'unknown'} on {device}" for device, value in by_device.items()])
            found.append(f"The {words} differs: {each}.")
    if found and all(cell.batch_size for cell in comparison.timed):
        found.append("The speed-ups compare items a second.")
    return found


def _between(run: Measurement) -> list[str]:
    """Return what lies between the steady step and the whole run."""
    whole, length = seconds_with_pauses(run), run.course.length
    pauses = [part for part in parts_of(run) if part in run.course.pauses]
    costs = [cost_words(part) for part in pauses if part.seconds_per_step >= LEAST_NAMED_SHARE * whole]
    start = f"{duration(run.setup_seconds)} on its start"
    found = [f"Besides its steps, it spends {series([start, *costs[:MOST_NAMED_PAUSES]])}."]
    if costs:
        found.append(f"With those pauses, a step takes {duration(whole)}.")
    if length and length.epoch_steps and length.is_bound:
        found.append(f"An epoch of {counted(length.epoch_steps, 'step')} takes {duration(length.epoch_steps * whole)}.")
    return found


def _shares(run: Measurement) -> str:
    seconds: Counter[str] = Counter()
    for part in parts_of(run):
        seconds[PHASE_NAMES[part.phase]] += part.seconds_per_step  # type: ignore[assignment]
    whole = seconds_with_pauses(run)
    shares = [
        f"{name} {percent(each / whole, 0)}" for name, each in seconds.most_common() if each > LEAST_NAMED_SHARE * whole
    ]
    return f"{series(shares)}." if shares else ""


def _advice(run: Measurement, remedy: Remedy) -> str:
    share, gain, part = percent(remedy.share, 0), f"{number(remedy.gain, 2)}x", remedy.part
    loader = _seen(run).loader
    if remedy.change == "less often":
        return f"{share} goes to {what_words(part)}. A tenth as often would give {gain}."
    if part.phase != "data" or not loader:
        if remedy.share > NEARLY_ALL:
            return f"{share} goes to {what_words(part)}, so only a change there can help."
        return f"{share} goes to {what_words(part)}. Making that cheaper or rarer would give at most {gain}."
    waits = f"{share} waits for data, with num_workers={loader.workers}"
    if loader.place:
        waits += f" at {loader.place}"
    if part.place and part.place.function:
        waits += f", most of all in {part.place}"
    if remedy.change == "workers":
        return f"{waits}. num_workers={remedy.workers} would give at most {gain}."
    return f"{waits}. More workers would find no free core here. Preparing items beforehand would give at most {gain}."


def _limits(comparison: Comparison) -> list[str]:
    """Return what we changed for the script, and what that has cost where it was too much to leave unsaid."""
    found = []
    for cell in comparison.timed:
        seen = _seen(cell.runs[0])
        found += seen.notes
        if seen.held_share >= PROTECTION_MATTERS:
            found.append(
                f"On {cell.records.device}, about {percent(seen.held_share, 0)} of each step went to the protection "
                "of files. To time it without, use --no-protect-files or `protect_files: false`."
            )
    return list(dict.fromkeys(found))
