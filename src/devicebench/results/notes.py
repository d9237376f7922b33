"""The notes that a reader needs beside one cell's training figures."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from devicebench.config.techniques import Effect, that_change
from devicebench.devices.kinds import KINDS
from devicebench.records.course import Course
from devicebench.results import machines, runs
from devicebench.results.cell import CellFigures
from devicebench.results.rounds import RoundKey
from devicebench.results.samples import LeftOut, SampleSet

FLAG = "(!)"
MOST_NAMED = 2
UNRELIABLE_REFERENCE = "its reference is unreliable"


class NoteKind(Enum):
    FAILURE = auto()
    DOUBT = auto()
    """A reason why the numbers are unreliable."""
    CAVEAT = auto()
    """Something that was asked and not done, which changes how the answer reads."""
    DETAIL = auto()
    """A reason why something is blank, or means less than it seems to."""


class Note(NamedTuple):
    kind: NoteKind
    text: str


def texts(notes: Iterable[Note], kind: NoteKind) -> list[str]:
    """Return the texts of the notes of one kind."""
    return [note.text for note in notes if note.kind is kind]


def as_notes(doubts: Iterable[str], caveats: Iterable[str], details: Iterable[str]) -> list[Note]:
    notes = [Note(NoteKind.DOUBT, text) for text in doubts]
    notes += [Note(NoteKind.CAVEAT, text) for text in caveats]
    notes += [Note(NoteKind.DETAIL, text) for text in details]
    return notes


def notes_on(cell: CellFigures) -> list[Note]:
    """Return the notes on a cell's training, with the gravest first."""
    if cell.status == "failed":
        return _failures(cell)
    if not cell.runs:
        return []
    if cell.status == "skipped":
        return [Note(NoteKind.DETAIL, f"not timed, as {cell.runs[0].why_skipped}")]
    samples = _sample_set(cell)
    doubts = [*samples.doubts(), *_training_doubts(cell)]
    details = [*samples.details(), *_timing_details(cell), *_model_details(cell)]
    details += limits_of(cell.runs[0].course)
    return as_notes(doubts, _caveats(cell), details)


def limits_of(course: Course) -> list[str]:
    """Return a clause for each thing that keeps a projection from being the whole run's time."""
    clauses = [f"the whole run is not projected, as {doubt}" for doubt in course.doubts]
    if course.length and course.length.goes_on:
        clauses.append(f"its length is only the first run's, as {course.length.goes_on}")
    if course.length and course.length.is_bound:
        clauses.append("it may stop early, so it takes at most so long")
    if course.unseen:
        clauses.append(f"its time leaves out {unseen_words(course)}")
    return clauses


def unseen_words(course: Course) -> str:
    """Return words such as 'train.py:50 (every 500 steps), which was not reached'."""
    named = []
    for each in sorted(course.unseen, key=lambda each: each.is_minor):
        named.append(f"{each.name} (every {each.every_steps:,} steps)" if each.every_steps else each.name)
    if len(named) > MOST_NAMED:
        named[1:] = [f"{len(named) - 1} more"]
    return f"{' and '.join(named)}, which {'was' if len(named) == 1 else 'were'} not reached"


def precision_caveats(dropped: dict[str, str]) -> list[str]:
    """Return a caveat for each lower precision among the dropped techniques."""
    precisions = that_change(Effect.PRECISION)
    return [f"no {name}: {reason}" for name, reason in dropped.items() if name in precisions]


def _failures(cell: CellFigures) -> list[Note]:
    """Return one note for each cause of failure."""
    by_cause: dict[str, Note] = {}
    for failure in cell.records.failures:
        by_cause.setdefault(failure.cause, Note(NoteKind.FAILURE, failure.text))
    return list(by_cause.values())


def _sample_set(cell: CellFigures) -> SampleSet:
    first = cell.runs[0]
    left_out = []
    for group in cell.by_hardware[1:]:
        differences = machines.differences(machines.facts(group[0]), machines.facts(first))
        left_out.append(LeftOut([run.repeat for run in group], ", ".join(differences)))
    return SampleSet(
        samples=cell.counted,
        left_out=left_out,
        hardware=first.hardware,
        busy_threads=runs.busy_threads(first),
        cluster_hardware=machines.in_training(cell.records) if cell.on_cluster else [],
        parity_failed=cell.parity_failed,
        has_short_timings=bool(cell.rounds),
    )


def _training_doubts(cell: CellFigures) -> Iterator[str]:
    """Yield the doubts that only training can raise."""
    node_differences = []
    for run in cell.runs:
        node_differences += machines.node_differences(run)
    if node_differences:
        yield f"its nodes differ in {' and '.join(dict.fromkeys(node_differences))}, and the slowest sets the pace"
    choices = {tuple(run.plan.techniques) for run in cell.runs if run.plan}
    if len(choices) > 1:
        yield "its repeats differ in their techniques, as one of them had to drop some"
    if cell.different_loss:
        yield f"it did not learn what baseline learned, with {cell.different_loss}, so it cannot win"


def _caveats(cell: CellFigures) -> Iterator[str]:
    if cell.status == "timed" and cell.runs[0].training:
        yield _time_limit_caveat(cell)
    if cell.slowing:
        yield f"its last epochs take {cell.slowing:.0%} longer than its first, as on a device that slows once it is hot"
    plan = cell.runs[0].plan
    if plan:
        yield from precision_caveats(plan.dropped)
    if cell.evaluation:
        for name in cell.evaluation.cut_dependent:
            yield f"its {name} is left blank, as it changes with the test set's batches; compute it in summarize()"
    for name in cell.non_finite_metrics:
        yield f"its {name} is left blank, as it is not finite in every repeat"


def _time_limit_caveat(cell: CellFigures) -> str:
    text = "stopped by time_limit: it has no final score, and its total time is a projection"
    first_epochs = [run.epochs[0] for run in cell.runs if run.epochs]
    shares = [epoch.share for epoch in first_epochs if not epoch.complete]
    if shares:
        text += f"; its time per {cell.length.epoch_name} is scaled from the first {min(shares):.0%}"
    return text


def _timing_details(cell: CellFigures) -> Iterator[str]:
    """Yield what was not timed, or was timed and does not count."""
    if not cell.has_speed:
        yield "evaluation only: no training was timed"
    for run in cell.runs:
        is_left_out = cell.rounds and RoundKey("repeat", run.repeat) not in cell.rounds
        causes = runs.phrases(runs.disturbances(run))
        if is_left_out and causes:
            yield f"repeat {run.repeat} is left out of its speed, as {' and '.join(causes)}"
    if cell.records.timings and cell.why_timings_mislead:
        yield f"no short timing of this experiment counts, as {cell.why_timings_mislead}"
    if cell.records.timing_failure:
        yield cell.records.timing_failure.text
    resumed = [str(run.repeat) for run in cell.runs if run.resumed_after]
    if resumed:
        yield f"repeat {', '.join(resumed)} was interrupted and resumed"


def _model_details(cell: CellFigures) -> Iterator[str]:
    """Yield the reasons why the model may differ from that of other cells, or was not compared with it."""
    if not cell.runs[0].training:
        return
    model = cell.runs[0].training.model
    is_team = cell.total_count > 1
    changes_masks = not that_change(Effect.DROPOUT_MASKS).isdisjoint(cell.techniques)
    if model.has_dropout and (changes_masks or is_team or KINDS[cell.device.kind].is_accelerator):
        yield "not step-identical: dropout masks depend on the device and the memory layout"
    # micro_batches splits batches too, but it is part of the recipe, and so the same in all cells that are compared.
    if model.has_batch_norm and is_team:
        yield "not step-identical: BatchNorm sees only each device's part of a batch"
    for failure in cell.records.parity_failures:
        yield f"not scored on another device: {failure.text}"
