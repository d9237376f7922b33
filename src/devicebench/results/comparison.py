"""The comparison of one experiment's cells with each other."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from statistics import geometric_mean

from devicebench.records import ExperimentResults, Measurement, Results
from devicebench.results import machines, runs, serving
from devicebench.results.cell import CellFigures
from devicebench.results.crowding import Entrant, explains_lead
from devicebench.results.intervals import Estimate, difference, paired_difference, paired_ratio, ratio
from devicebench.results.learning import different_loss
from devicebench.results.length import Length
from devicebench.results.measures import EPOCH_TIME, ITEM_TIME, TOTAL_TIME, Measure, latency
from devicebench.results.metrics import Metric, measured, metrics_of
from devicebench.results.notes import FLAG, UNRELIABLE_REFERENCE, Note, NoteKind, texts
from devicebench.results.rounds import FIRST_STAGE, counted_rounds
from devicebench.results.samples import MEASURE_AGAIN

MARGIN = 1.03
"""A winner's whole interval must lie beyond this."""
SAME_SITTING = timedelta(hours=8)
"""A study that runs past midnight was not made on different days."""


@dataclass
class Comparison:
    """The cells of one experiment, with their speed-ups, their ranking and the notes on them."""

    name: str
    experiment: ExperimentResults
    cells: list[CellFigures]
    results: Results = field(repr=False)
    """The results of the whole study."""
    measure: Measure = EPOCH_TIME
    """The time that speed-ups, the ranking and the winner are about."""
    peers: list["Comparison"] = field(default_factory=list, repr=False, compare=False)
    """The comparisons of all the study's experiments, this one among them."""

    def samples(self, cell: CellFigures) -> list[float]:
        """Return the cell's times in this comparison's measure. A failed cell has none."""
        if cell.status == "failed":
            return []
        return self.measure.samples(cell)

    @cached_property
    def timed(self) -> list[CellFigures]:
        return [cell for cell in self.cells if self.samples(cell)]

    @cached_property
    def reference(self) -> CellFigures | None:
        """The cell that speed-ups are measured against: the one that was asked for, or the first that did not fail."""
        alive = [cell for cell in self.cells if cell.status not in ("failed", "skipped")]
        if not alive:
            return None
        if self.results.reference:
            device, mode = self.results.reference
            for cell in alive:
                if cell.records.device == device and mode in (None, cell.records.mode):
                    return cell
        return alive[0]

    @property
    def any_run(self) -> Measurement | None:
        for cell in self.cells:
            if cell.any_run:
                return cell.any_run
        return None

    @property
    def length(self) -> Length:
        return Length.of(self.experiment.recipe)

    @cached_property
    def unit(self) -> str | None:
        """The name of the items that are trained on. A task's is known only from its runs or its sweeps."""
        if self.any_run:
            return self.any_run.unit
        for cell in self.cells:
            if cell.records.sweep and cell.records.sweep.fitting:
                return cell.records.sweep.fitting[0].unit
        return self.experiment.kind.unit

    @property
    def serving_unit(self) -> str | None:
        """The name of the items that are served. A task that generates serves requests, whatever it trains on."""
        for cell in self.cells:
            if cell.records.inference:
                return cell.records.inference[0].unit
        return self.unit

    @cached_property
    def serving(self) -> dict[int, "Comparison"]:
        """A comparison of latencies for each batch size, among the cells that served it."""
        by_size = {}
        for size in serving.batch_sizes(*self.cells):
            measure = latency(size)
            served = [cell for cell in self.cells if measure.samples(cell)]
            by_size[size] = replace(self, measure=measure, cells=served)
        return by_size

    @cached_property
    def _metric_values(self) -> dict[str, list[float]]:
        return measured(cell.records for cell in self.cells)

    @cached_property
    def metrics(self) -> list[Metric]:
        return metrics_of(self.experiment, self._metric_values)

    @property
    def metric(self) -> Metric:
        """The metric that leads in tables, sentences and curves."""
        return self.metrics[0]

    @property
    def target_is_unknown(self) -> bool:
        """The target is unknown if runs were scored, but none in the metric that it names."""
        target = self.experiment.target
        return bool(target and self._metric_values and target.metric not in self._metric_values)

    def ratio(self, slow: CellFigures, fast: CellFigures, comparisons: int = 1) -> Estimate:
        """Return the time of one timed cell over another's. Samples that were taken in rounds are paired."""
        above, below = self.samples(slow), self.samples(fast)
        if self.measure.by_round and slow.rounds and slow.records.source == fast.records.source:
            return paired_ratio(above, below, comparisons, max(FIRST_STAGE, len(slow.runs)))
        return ratio(above, below, comparisons)

    def _between(self, slow: CellFigures | None, fast: CellFigures | None) -> Estimate | None:
        """Return the ratio of two cells' times, or None unless both exist and were timed."""
        if not (slow and fast and self.samples(slow) and self.samples(fast)):
            return None
        if slow is not fast:
            return self.ratio(slow, fast)
        if len(self.samples(slow)) > 1:
            return Estimate(1.0, 1.0, 1.0)
        return Estimate(1.0)

    def speedup(self, cell: CellFigures) -> Estimate | None:
        return self._between(self.reference, cell)

    def speedup_with_setup(self, cell: CellFigures) -> Estimate | None:
        return replace(self, measure=TOTAL_TIME).speedup(cell)

    def speedup_from_device(self, cell: CellFigures) -> Estimate | None:
        """Return the speed-up that the cell's device gives in the reference's mode."""
        return self._between(self.reference, self._in_reference_mode(cell))

    def speedup_from_mode(self, cell: CellFigures) -> Estimate | None:
        """Return the speed-up that the cell's mode gives on its device."""
        return self._between(self._in_reference_mode(cell), cell)

    def _in_reference_mode(self, cell: CellFigures) -> CellFigures | None:
        """Return the timed cell that has this cell's device and the reference's mode."""
        if not self.reference:
            return None
        for other in self.timed:
            if other.records.device == cell.records.device and other.records.mode == self.reference.records.mode:
                return other
        return None

    def break_even_epochs(self, cell: CellFigures) -> float | None:
        """Return after how many epochs the extra set-up has paid for itself, or None if the cell is no faster."""
        reference = self.reference
        if not (reference and reference.epoch_seconds and cell.epoch_seconds):
            return None
        saved = reference.epoch_seconds - cell.epoch_seconds
        if saved <= 0:
            return None
        extra = (cell.mean(runs.overhead_seconds) or 0) - (reference.mean(runs.overhead_seconds) or 0)
        return max(0.0, extra / saved)

    def metric_difference(self, metric: Metric, cell: CellFigures, other: CellFigures) -> Estimate | None:
        """Return one cell's score minus another's. Scores from the same seeds are paired."""
        ours, theirs = cell.scores(metric.name), other.scores(metric.name)
        if not ours or not theirs:
            return None
        if list(ours) == list(theirs):
            resolution = metric.resolution(cell.runs[0].trained.dataset.test_count)
            return paired_difference(list(ours.values()), list(theirs.values()), resolution)
        return difference(list(ours.values()), list(theirs.values()))

    @cached_property
    def ranking(self) -> list[CellFigures]:
        """The cells that may win, with the fastest first."""
        sound = [cell for cell in self.timed if not cell.different_loss]
        return sorted(sound or self.timed, key=lambda cell: geometric_mean(self.samples(cell)))

    def clearly_faster(self, fast: CellFigures, slow: CellFigures) -> bool:
        """Return whether one cell beats another by more than noise, the margin and other work can explain.

        The interval is widened as in Hsu's comparisons with the best. A wrong cell can win only by beating the one
        that is truly fastest, so only the comparisons with that one count, however the cell was picked.
        """
        lead, low, _ = self.ratio(slow, fast, max(1, len(self.timed) - 1))
        return low is not None and low > MARGIN and not self.other_work_explains(fast, slow, lead)

    def other_work_explains(self, fast: CellFigures, slow: CellFigures, lead: float) -> bool:
        """Return whether other work could give one cell a lead of this size over another."""
        return explains_lead(self._entrant(fast), self._entrant(slow), lead)

    def was_crowded(self, cells: list[CellFigures]) -> bool:
        """Return whether other work disturbed a sample that counts for any of these cells."""
        return any(sample.was_crowded for cell in cells for sample in self.measure.counted(cell))

    def was_starved(self, cell: CellFigures) -> bool:
        """Return whether other work took cores that a timed CPU needed, in most of its samples."""
        return self._entrant(cell).was_starved

    def _entrant(self, cell: CellFigures) -> Entrant:
        return Entrant(cell, self.measure.counted(cell))

    @cached_property
    def leaders(self) -> list[CellFigures]:
        """The fastest cell, and those that cannot be told apart from it."""
        leaders = self.ranking[:1]
        for cell in self.ranking[1:]:
            if not self.clearly_faster(self.ranking[0], cell):
                leaders.append(cell)
        return leaders

    @property
    def winner(self) -> CellFigures | None:
        """The cell that is clearly faster than all others."""
        if len(self.leaders) == 1 and len(self.ranking) > 1:
            return self.leaders[0]
        return None

    def notes(self, cell: CellFigures) -> list[Note]:
        """Return the cell's own notes and those on its speed-up, with the gravest first."""
        if cell not in self._notes:
            notes = self.measure.notes(cell) + self._speedup_notes(cell)
            self._notes[cell] = sorted(notes, key=lambda note: note.kind.value)
        return self._notes[cell]

    @cached_property
    def _notes(self) -> dict[CellFigures, list[Note]]:
        """The notes that have been made so far. Every label in the report asks for them again."""
        return {}

    def _speedup_notes(self, cell: CellFigures) -> list[Note]:
        reference = self.reference
        if reference is None or cell is reference or not self.speedup(cell):
            return []
        notes = []
        dates = sorted(self.measure.dates(cell) + self.measure.dates(reference))
        if dates and dates[-1] - dates[0] > SAME_SITTING and dates[0].date() != dates[-1].date():
            text = f"its speed-up compares runs from different days ({dates[0]:%F} and {dates[-1]:%F})"
            notes.append(Note(NoteKind.DOUBT, text))
        differences = machines.software_differences(cell.records, reference.records)
        if self.measure.by_round and differences:
            text = f"it and the reference differ in {', '.join(differences)}; {MEASURE_AGAIN}"
            notes.append(Note(NoteKind.DOUBT, text))
        if self.is_doubtful(reference):
            notes.append(Note(NoteKind.DETAIL, UNRELIABLE_REFERENCE))
        return notes

    def note(self, cell: CellFigures) -> str:
        return "; ".join(note.text for note in self.notes(cell))

    def is_doubtful(self, cell: CellFigures) -> bool:
        return bool(texts(self.notes(cell), NoteKind.DOUBT))

    def flagged(self, cell: CellFigures, text: str) -> str:
        """Return the text, with a flag after it if the cell's figures are unreliable."""
        if self.is_doubtful(cell):
            return f"{text} {FLAG}"
        return text

    def label(self, cell: CellFigures) -> str:
        """Return the cell's name for tables and plots, so that its flag goes wherever its numbers go."""
        return self.flagged(cell, cell.name)


def comparisons(results: Results, measure: Measure = EPOCH_TIME) -> list[Comparison]:
    """Return a comparison for each experiment."""
    study: list[Comparison] = []
    for name, experiment in results.experiments.items():
        cells = []
        for records in results.cells:
            if records.experiment == name:
                cells.append(CellFigures(records, results.devices[records.device], experiment, results.on_cluster))
        _share_rounds([cell for cell in cells if cell.has_speed])
        _compare_with_baselines(cells)
        chosen = measure
        batch_sizes = {cell.batch_size for cell in cells if cell.has_speed}
        if len(batch_sizes) > 1 and all(batch_sizes):
            chosen = ITEM_TIME
        study.append(Comparison(name, experiment, cells, results, chosen, peers=study))
    return list(study)


def _compare_with_baselines(cells: list[CellFigures]) -> None:
    """Mark the cells that did not learn what their baseline did. A device that has no baseline borrows another's."""
    baselines = [cell for cell in cells if cell.records.mode == "baseline" and cell.runs]
    if not baselines:
        return
    baseline_by_device = {cell.records.device: cell for cell in baselines}
    for cell in cells:
        if cell.records.mode != "baseline":
            baseline = baseline_by_device.get(cell.records.device, baselines[0])
            cell.different_loss = different_loss(cell.runs, baseline.runs)


def _share_rounds(cells: list[CellFigures]) -> None:
    """Give the cells of each study the rounds that count, unless timings mislead for any of them."""
    for source in {cell.records.source for cell in cells}:
        together = [cell for cell in cells if cell.records.source == source]
        if any(cell.why_timings_mislead for cell in together):
            continue
        rounds = counted_rounds([cell.samples for cell in together])
        for cell in together:
            cell.rounds = rounds
