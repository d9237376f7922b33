"""The figures of one cell, over its repeats."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, geometric_mean, stdev

from devicebench.records import CellResults, DeviceResults, Evaluation, ExperimentResults, Measurement
from devicebench.results import machines, runs
from devicebench.results.length import Length
from devicebench.results.rounds import RoundKey, disagreement, samples_by_round
from devicebench.results.runs import TargetHit
from devicebench.results.samples import TimedSample

CLEAR_SLOWING = 0.1
LEAST_WARMING_SECONDS = 10.0
"""A device does not warm up in a shorter run, and such a run's epochs vary by chance."""


def mean_of(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return fmean(known)


@dataclass(eq=False)
class CellFigures:
    """The speed, quality and cost of one experiment on one device in one mode."""

    records: CellResults
    device: DeviceResults
    experiment: ExperimentResults
    on_cluster: bool = False
    rounds: list[RoundKey] = field(default_factory=list)
    """The rounds that its speed comes from. Without timings the list is empty, and all its runs count."""
    different_loss: str | None = None
    """The cell's loss and the baseline's, as text, if it clearly learned something else. It then cannot win."""

    @property
    def name(self) -> str:
        return f"{self.records.device}, {self.records.mode}"

    @property
    def total_count(self) -> int:
        """The number of its GPUs or CPU processes on all nodes."""
        return self.device.count * self.device.nodes

    @property
    def length(self) -> Length:
        run = self.any_run
        if run and run.unit_steps:
            return Length(round(run.planned_share * run.unit_steps) or None, run.unit_steps)
        return Length.of(self.experiment.recipe)

    @cached_property
    def by_hardware(self) -> list[list[Measurement]]:
        """The runs, grouped by what they really ran on, the largest group first."""
        newest_first = sorted(self.records.runs, key=lambda run: run.date, reverse=True)
        measured = [run for run in newest_first if run.status != "skipped"]
        groups = machines.grouped(measured or newest_first, machines.facts)
        return [sorted(group, key=lambda run: run.repeat) for group in groups]

    @property
    def runs(self) -> list[Measurement]:
        """The runs that the figures come from. Different hardware is never averaged, and a failed cell has none."""
        if self.records.failures or not self.by_hardware:
            return []
        return self.by_hardware[0]

    @property
    def any_run(self) -> Measurement | None:
        """A run to describe the cell by, even if another of its runs failed."""
        if not self.by_hardware:
            return None
        return self.by_hardware[0][0]

    @property
    def was_observed(self) -> bool:
        """Whether it is a script that was watched from outside."""
        return bool(self.any_run and self.any_run.observation)

    @property
    def techniques(self) -> list[str]:
        if self.any_run and self.any_run.plan:
            return self.any_run.plan.techniques
        return []

    @property
    def status(self) -> str:
        """The status is 'failed', 'skipped' if no run has times, 'timed' if we stopped one, or else 'ok'."""
        if self.records.failures:
            return "failed"
        if self.runs and all(run.status == "skipped" for run in self.runs):
            return "skipped"
        for run in self.runs:
            if run.status == "timed":
                return "timed"
        return "ok"

    def mean(self, figure: Callable[[Measurement], float | None]) -> float | None:
        """Return the mean of a figure over the runs that have it."""
        return mean_of(map(figure, self.runs))

    @cached_property
    def samples(self) -> dict[RoundKey, TimedSample]:
        return samples_by_round(self.runs, self.records.timings)

    @property
    def slowing(self) -> float | None:
        """Return by how much its epochs slow down in the course of a run, if they clearly do so in every run."""
        shares = [runs.slowing(run) or 0.0 for run in self.runs]
        if not shares or min(shares) < CLEAR_SLOWING:
            return None
        if (self.mean(runs.train_seconds) or 0) < LEAST_WARMING_SECONDS:
            return None
        return fmean(shares)

    @property
    def why_timings_mislead(self) -> str | None:
        """Return why short timings cannot stand for its whole epochs, or None if they can."""
        if self.slowing:
            return "it slows down in the course of a run"
        factor = disagreement(self.samples)
        if factor:
            return f"they took {factor:.2g} times as long as its whole epochs"
        return None

    @property
    def counted(self) -> list[TimedSample]:
        """The samples that its speed comes from."""
        if self.rounds:
            return [self.samples[key] for key in self.rounds]
        return self._repeat_samples

    @property
    def _repeat_samples(self) -> list[TimedSample]:
        return [sample for sample in self.samples.values() if sample.kind == "repeat"]

    @property
    def epoch_times(self) -> list[float]:
        return [sample.seconds for sample in self.counted]

    @property
    def timings_taken(self) -> int:
        """The number of its timings, with those that were taken again."""
        return len(self.records.timings)

    @property
    def timings_retaken(self) -> int:
        return self.timings_taken - len({timing.round for timing in self.records.timings})

    @property
    def has_speed(self) -> bool:
        return bool(self.epoch_times)

    @property
    def epoch_seconds(self) -> float | None:
        if not self.epoch_times:
            return None
        return geometric_mean(self.epoch_times)

    @property
    def step_seconds(self) -> float | None:
        """The time of a step at the pace of `epoch_seconds`."""
        if not self.epoch_seconds:
            return None
        steps_in_an_epoch = self.mean(runs.epoch_steps)
        return self.epoch_seconds / steps_in_an_epoch if steps_in_an_epoch else None

    @property
    def batch_size(self) -> int | None:
        if self.any_run:
            return self.any_run.batch_size
        return self.experiment.recipe.get("batch_size")

    @property
    def items_per_second(self) -> float | None:
        items = self.mean(runs.epoch_items)
        if not items or not self.epoch_seconds:
            return None
        return items / self.epoch_seconds

    @property
    def projected_train_seconds(self) -> float | None:
        if self.rounds and self.epoch_seconds and self.status == "timed":
            return self.epoch_seconds * self.runs[0].planned_share
        return self.mean(runs.projected_train_seconds)

    @property
    def total_times(self) -> list[float]:
        """The total time of each run. Timings move a projection as much as they moved `epoch_seconds`."""
        correction = 1.0
        if self.rounds and self.epoch_seconds:
            correction = self.epoch_seconds / geometric_mean(sample.seconds for sample in self._repeat_samples)
        return [runs.total_seconds(run, correction) for run in self.runs if runs.has_total(run)]

    @property
    def total_seconds(self) -> float | None:
        """The time of a run with set-up and tuning. It is a projection if time_limit stopped the cell."""
        if not self.total_times:
            return None
        return geometric_mean(self.total_times)

    @property
    def data_wait_share(self) -> float | None:
        return self.mean(lambda run: run.data_wait_share)

    @property
    def peak_memory_bytes(self) -> int | None:
        peaks = [run.peak_memory_bytes for run in self.runs if run.peak_memory_bytes]
        return max(peaks, default=None)

    @property
    def evaluation(self) -> Evaluation | None:
        """The evaluation on the cell's own device."""
        if self.status == "failed" or not self.records.evaluations:
            return None
        return self.records.evaluations[0]

    @property
    def latency_seconds(self) -> float | None:
        return self.evaluation.latency_seconds if self.evaluation else None

    @property
    def inference_items_per_second(self) -> float | None:
        return self.evaluation.inference_items_per_second if self.evaluation else None

    def metrics_of(self, run: Measurement) -> dict[str, float]:
        """Return the metrics of a run's saved checkpoint."""
        if self.evaluation:
            for score in self.evaluation.scores:
                if score.repeat == run.repeat:
                    return score.metrics
        return {}

    @cached_property
    def non_finite_metrics(self) -> list[str]:
        names = []
        for run in self.runs:
            for name, value in self.metrics_of(run).items():
                if not math.isfinite(value) and name not in names:
                    names.append(name)
        return names

    def scores(self, metric: str) -> dict[int, float]:
        """Return a metric's value by seed, or nothing if the cell was stopped or any value is not finite."""
        if self.status != "ok" or metric in self.non_finite_metrics:
            return {}
        by_seed = {}
        for run in self.runs:
            metrics = self.metrics_of(run)
            if metric in metrics:
                by_seed[run.trained.seed] = metrics[metric]
        return by_seed

    def score(self, metric: str) -> float | None:
        return mean_of(self.scores(metric).values())

    def spread(self, metric: str) -> float | None:
        """Return a metric's standard deviation over the repeats."""
        values = self.scores(metric).values()
        if len(values) < 2:
            return None
        return stdev(values)

    @property
    def target_hits(self) -> list[TargetHit]:
        """The point at which each run reached the target, for the runs that did."""
        target = self.experiment.target
        if not target:
            return []
        hits = [runs.reached(run, target) for run in self.runs]
        return [hit for hit in hits if hit]

    @property
    def seconds_to_target(self) -> float | None:
        """The time to the target, with set-up, if every run got there. A mean over the lucky runs would flatter."""
        if not self.has_speed or len(self.target_hits) < len(self.runs):
            return None
        return fmean(hit.seconds for hit in self.target_hits) + fmean(map(runs.overhead_seconds, self.runs))

    def cost(self, seconds: float | None) -> float | None:
        """Return what the device costs for so long."""
        if self.device.price_per_hour is None or seconds is None:
            return None
        return self.device.price_per_hour * seconds / 3600

    @property
    def flops(self) -> float | None:
        """The FLOP per second that training reached, if the model's operations could be counted."""
        if not self.items_per_second or not self.runs[0].training:
            return None
        return self.items_per_second * self.runs[0].trained.model.train_flops_per_item or None

    @property
    def ceiling_flops(self) -> float | None:
        """The probe's peak rate in the cell's precision, unless the runs had other hardware than the probe."""
        probe = self.device.probe
        if not probe or not self.runs:
            return None
        probed_processor = probe.hardware.gpus[:1] or probe.hardware.cpu
        for node in machines.nodes_of(self.runs[0]):
            if (node.gpus[:1] or node.cpu) != probed_processor:
                return None
        for technique in self.techniques:
            if technique in probe.ceiling_flops:
                return probe.ceiling_flops[technique] * self.total_count
        return probe.ceiling_flops["fp32"] * self.total_count

    @property
    def parity_failed(self) -> bool:
        return any(map(fails_parity, self.records.evaluations))


def fails_parity(evaluation: Evaluation) -> bool:
    """Return whether any checkpoint's outputs differ too much from its trainer's or from the CPU's."""
    for score in evaluation.scores:
        if score.against_trainer.failed:
            return True
        if score.strict and score.strict.failed:
            return True
    return False


def by_device(cells: Iterable[CellFigures]) -> dict[str, list[CellFigures]]:
    """Group cells by their device's name, and keep their order."""
    groups: dict[str, list[CellFigures]] = {}
    for cell in cells:
        groups.setdefault(cell.records.device, []).append(cell)
    return groups
