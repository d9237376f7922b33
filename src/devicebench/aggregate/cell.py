"""The figures of one cell, over its repeats."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, geometric_mean, stdev

from devicebench.aggregate import runs
from devicebench.records import CellResults, DeviceResults, Evaluation, ExperimentResults, Run

WIDE_SPREAD = 0.2
FLAG = "(!)"


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


@dataclass(eq=False)
class CellFigures:
    records: CellResults
    device: DeviceResults
    experiment: ExperimentResults

    @property
    def name(self) -> str:
        return f"{self.records.device}, {self.records.mode}"

    @cached_property
    def by_hardware(self) -> list[list[Run]]:
        """The runs, grouped by what they really ran on, the largest group first."""
        groups: dict[str, list[Run]] = {}
        for run in self.records.runs:
            groups.setdefault(run.hardware.label, []).append(run)
        return sorted(groups.values(), key=len, reverse=True)

    @property
    def runs(self) -> list[Run]:
        """Those that the figures come from. Different hardware is never averaged."""
        return self.by_hardware[0] if self.by_hardware else []

    @property
    def status(self) -> str:
        if self.records.failures:
            return "failed"
        return "timed" if any(run.status == "timed" for run in self.runs) else "ok"

    def mean(self, figure: Callable[[Run], float | None]) -> float | None:
        return mean_of(map(figure, self.runs))

    @cached_property
    def epoch_times(self) -> list[float]:
        return [seconds for seconds in map(runs.epoch_seconds, self.runs) if seconds]

    @property
    def has_speed(self) -> bool:
        return self.status != "failed" and bool(self.epoch_times)

    @property
    def epoch_seconds(self) -> float | None:
        return geometric_mean(self.epoch_times) if self.epoch_times else None

    @property
    def images_per_second(self) -> float | None:
        return self.runs[0].dataset.train_count / self.epoch_seconds if self.epoch_seconds else None

    @property
    def total_times(self) -> list[float]:
        return [runs.total_seconds(run) for run in self.runs]

    @property
    def total_seconds(self) -> float | None:
        return geometric_mean(self.total_times) if self.has_speed else None

    @property
    def evaluation(self) -> Evaluation | None:
        """On the cell's own device."""
        return None if self.status == "failed" else next(iter(self.records.evaluations), None)

    def accuracy_of(self, run: Run) -> float | None:
        scores = self.evaluation.scores if self.evaluation else []
        return next((score.test_accuracy for score in scores if score.repeat == run.repeat), None)

    @cached_property
    def accuracies(self) -> dict[int, float]:
        """By seed. A cell that was stopped has none."""
        found = {run.seed: self.accuracy_of(run) for run in self.runs if self.status == "ok"}
        return {seed: accuracy for seed, accuracy in found.items() if accuracy is not None}

    @property
    def accuracy(self) -> float | None:
        return mean_of(self.accuracies.values())

    @property
    def accuracy_spread(self) -> float | None:
        return stdev(self.accuracies.values()) if len(self.accuracies) > 1 else None

    @property
    def target_hits(self) -> list[tuple[int, float]]:
        target = self.experiment.target_accuracy
        return [hit for run in self.runs if target and (hit := runs.reached(run, target))]

    @property
    def seconds_to_target(self) -> float | None:
        """With set-up, and only if every run got there: a mean over the lucky ones would flatter."""
        if not self.has_speed or len(self.target_hits) < len(self.runs):
            return None
        return fmean(seconds for _, seconds in self.target_hits) + fmean(map(runs.overhead_seconds, self.runs))

    def cost(self, seconds: float | None) -> float | None:
        price = self.device.price_per_hour
        return None if price is None or seconds is None else price * seconds / 3600

    @property
    def flops(self) -> float | None:
        rate = self.images_per_second
        return (rate * self.runs[0].model.train_flops_per_item or None) if rate else None

    @property
    def ceiling_flops(self) -> float | None:
        if not (self.device.probe and self.runs):
            return None
        ceilings, run = self.device.probe.ceiling_flops, self.runs[0]
        probed = self.device.probe.hardware
        if (probed.gpus[:1] or probed.cpu) != (run.hardware.gpus[:1] or run.hardware.cpu):
            return None
        precision = next((name for name in (run.plan.techniques if run.plan else []) if name in ceilings), "fp32")
        return ceilings[precision] * self.device.count

    @property
    def parity_failed(self) -> bool:
        scores = [score for evaluation in self.records.evaluations for score in evaluation.scores]
        return any(score.against_trainer.failed or (score.strict and score.strict.failed) for score in scores)

    @cached_property
    def doubts(self) -> list[str]:
        """What makes this cell's numbers less than trustworthy."""
        found = [
            f"repeat {run.repeat} was disturbed: {' and '.join(causes)}"
            for run in self.runs
            if (causes := runs.disturbances(run))
        ]
        if self.epoch_times and (spread := max(self.epoch_times) / min(self.epoch_times) - 1) > WIDE_SPREAD:
            found.append(f"wide spread: its slowest repeat took {spread:.0%} longer than its fastest")
        for group in self.by_hardware[1:]:
            found.append(
                f"different hardware: repeat {', '.join(str(run.repeat) for run in group)} ran on "
                f"{group[0].hardware.label} and is left out; the figures are for {self.runs[0].hardware.label}"
            )
        if self.runs and runs.busy_threads(self.runs[0]) > self.runs[0].hardware.cores:
            found.append(f"its {runs.busy_threads(self.runs[0])} threads shared {self.runs[0].hardware.cores} cores")
        if self.parity_failed:
            found.append("a checkpoint failed the parity check")
        return found

    @property
    def problems(self) -> list[str]:
        """Each cause of failure once."""
        by_cause = {failure.cause: failure for failure in reversed(self.records.failures)}
        return [failure.text for failure in reversed(by_cause.values())]

    @property
    def limits(self) -> list[str]:
        """Why something is blank, or means less than it seems to."""
        if not self.runs:
            return []
        run, found = self.runs[0], []
        if self.status == "timed":
            part = run.epochs[0].rows / run.dataset.train_count
            scaled = f", its epoch time is scaled from {part:.0%} of an epoch" if part < 1 else ""
            found.append(f"stopped by time_limit: it has no accuracy{scaled}, and its total time is a projection")
        if not self.epoch_times:
            found.append("evaluation only: no epochs were timed")
        elif len(self.runs) == 1:
            found.append("one repeat: no interval")
        if resumed := [str(each.repeat) for each in self.runs if each.resumed_after]:
            found.append(f"repeat {', '.join(resumed)} was interrupted and resumed")
        if run.plan:
            found += [f"no {name}: {run.plan.dropped[name]}" for name in ("bf16", "fp16") if name in run.plan.dropped]
        relaid = run.plan is not None and bool({"channels_last", "compile", "cuda_graph"} & set(run.plan.techniques))
        if run.model.has_dropout and (relaid or self.device.count > 1 or self.device.kind == "cuda"):
            found.append("not step-identical: dropout masks depend on the device and the memory layout")
        if run.model.has_batch_norm and self.device.count > 1:
            found.append("not step-identical: BatchNorm sees only each device's part of a batch")
        return found + [f"not scored on another device: {failure.text}" for failure in self.records.parity_failures]
