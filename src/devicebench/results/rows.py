"""The rows of the CSV files, with the figures that take more than a look-up."""

import re
from dataclasses import dataclass

from devicebench.records import BatchTrial, Epoch, Measurement, Sweep, Timing
from devicebench.results import machines, runs, scaling
from devicebench.results.cell import CellFigures
from devicebench.results.comparison import Comparison
from devicebench.results.notes import UNRELIABLE_REFERENCE
from devicebench.results.serving import Served


@dataclass
class CellRow:
    comparison: Comparison
    cell: CellFigures

    def if_images(self, value: float | None) -> float | None:
        """Return the value if the items are images, and otherwise leave it blank."""
        if self.comparison.unit != "images":
            return None
        return value

    def if_share(self, accuracy: float | None) -> float | None:
        """Return the accuracy, or leave it blank where a task gives it in percent."""
        if not any(metric.is_share for metric in self.comparison.metrics):
            return None
        return accuracy

    def total_seconds_if(self, status: str) -> float | None:
        if self.cell.status != status:
            return None
        return self.cell.total_seconds

    def folder_of(self, repeat: int) -> str:
        return f"{self.cell.records.folder}/{repeat}"

    @property
    def note(self) -> str:
        """The notes, in the words of released files, which name the column `doubtful`."""
        return self.comparison.note(self.cell).replace(UNRELIABLE_REFERENCE, "its reference is doubtful")

    @property
    def reference_name(self) -> str | None:
        reference = self.comparison.reference
        if not reference:
            return None
        return f"{reference.records.device}/{reference.records.mode}"

    @property
    def parity(self) -> str | None:
        if not self.cell.evaluation:
            return None
        if self.cell.parity_failed:
            return "failed"
        return "ok"

    @property
    def planned_epochs(self) -> float | None:
        run = self.comparison.any_run
        if run and run.training:
            return run.planned_share
        return self.cell.experiment.recipe.get("epochs")

    @property
    def scaling_efficiency(self) -> float | None:
        found = scaling.device_scaling(self.comparison, self.cell)
        return found.efficiency if found else None

    @property
    def node_scaling_efficiency(self) -> float | None:
        found = scaling.node_scaling(self.comparison, self.cell)
        return found.efficiency if found else None

    @property
    def parameters(self) -> int | None:
        if not self.cell.any_run:
            return None
        return self.cell.any_run.parameters

    @property
    def hardware(self) -> str | None:
        if not self.cell.any_run:
            return None
        return machines.label(self.cell.any_run)


@dataclass
class RunRow(CellRow):
    run: Measurement

    @property
    def scores(self) -> dict[str, float]:
        return self.cell.metrics_of(self.run)

    @property
    def speedup(self) -> float | None:
        reference, seconds = self.comparison.reference, runs.epoch_seconds(self.run)
        if not (reference and reference.epoch_seconds and seconds and self.cell.has_speed):
            return None
        return reference.epoch_seconds / seconds

    @property
    def note(self) -> str:
        length = self.cell.length
        resumed = [f"resumed after {length.unit} {length.end_of(epoch)}" for epoch in self.run.resumed_after]
        return "; ".join([*runs.phrases(runs.disturbances(self.run)), *resumed])

    def total_seconds_if(self, status: str) -> float | None:
        if not runs.has_total(self.run) or self.run.status != status:
            return None
        return runs.total_seconds(self.run)


@dataclass
class EpochRow(RunRow):
    epoch: Epoch
    elapsed_seconds: float


@dataclass
class MetricRow(RunRow):
    metric: str


@dataclass
class TimingRow(CellRow):
    timing: Timing

    @property
    def is_counted(self) -> bool:
        return any(sample.record is self.timing for sample in self.cell.counted)

    @property
    def disturbances(self) -> list[str]:
        for sample in self.cell.samples.values():
            if sample.record is self.timing:
                return runs.phrases(sample.disturbances)
        if not self.cell.any_run:
            return []
        return runs.phrases(runs.timing_disturbances(self.timing, self.cell.any_run))


@dataclass
class TrialRow(CellRow):
    sweep: Sweep
    trial: BatchTrial


@dataclass
class ServedRow(CellRow):
    """A cell's serving at one batch size. Its comparison is the one at that size."""

    served: Served

    @property
    def note(self) -> str:
        """The notes, in the words of released files, which count serving's repeats in the column `rounds`."""
        return re.sub(r"\brepeat(?= \d| took|: no interval)", "round", super().note)

    @property
    def tune_seconds(self) -> float | None:
        if not self.served.choice:
            return None
        return self.served.choice.tune_seconds

    @property
    def techniques(self) -> str | None:
        if not self.served.choice:
            return None
        return " ".join(self.served.choice.techniques)

    @property
    def dropped(self) -> str | None:
        if not self.served.choice:
            return None
        return "; ".join(f"{name}: {reason}" for name, reason in self.served.choice.dropped.items())

    @property
    def hardware(self) -> str | None:
        if not self.served.hardware:
            return None
        return self.served.hardware.label
