"""A timed sample of training or serving, and the rules that say when samples are unreliable."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from devicebench.records import Hardware, Latencies, Measurement, Timing
from devicebench.results.runs import Disturbance, Hindrance, phrases

WIDE_SPREAD = 0.2
MEASURE_AGAIN = "run with --forceall to measure all again"
PARITY_DOUBT = "a checkpoint failed the parity check"
SIMULATED_DOUBT = "the card was simulated, so its figures are no real GPU's"


class TimedSample(NamedTuple):
    """The time that one process measured. Times within a process share its luck, so they count as one sample."""

    kind: Literal["repeat", "timing"]
    number: int
    seconds: float
    """The time of an epoch, or the median time of a request."""
    disturbances: list[Disturbance]
    record: Measurement | Timing | Latencies
    seems_quiet: bool = False
    """It is a timing that shows no disturbance by itself. Any that it has were seen in the sum of several."""

    @property
    def was_crowded(self) -> bool:
        """A sample was crowded if other work disturbed it."""
        return any(disturbance.hindrance is not Hindrance.OWN_LIMIT for disturbance in self.disturbances)


class LeftOut(NamedTuple):
    """Repeats that ran on other hardware or software than the rest, and so do not count."""

    numbers: list[int]
    differences: str


@dataclass
class SampleSet:
    """The samples behind one figure, and the conditions in which they were taken."""

    samples: list[TimedSample]
    left_out: list[LeftOut]
    hardware: Hardware
    busy_threads: int
    cluster_hardware: list[Hardware]
    """The hardware of each job on a cluster. The list is empty elsewhere."""
    parity_failed: bool
    has_short_timings: bool = False

    def doubts(self) -> list[str]:
        """Return every reason not to rely on the figure."""
        doubts = []
        if self.hardware.simulated:
            doubts.append(SIMULATED_DOUBT)
        doubts += self._disturbances()
        # Among many short timings some are always far apart, and there the interval says all that is needed.
        if not self.has_short_timings:
            share = spread([sample.seconds for sample in self.samples])
            if share is not None and share > WIDE_SPREAD:
                doubts.append(f"wide spread: its slowest repeat took {share:.0%} longer than its fastest")
        for group in self.left_out:
            numbers = ", ".join(map(str, group.numbers))
            doubts.append(
                f"different hardware or software: repeat {numbers} is left out, "
                f"as it differs from the others in {group.differences}; {MEASURE_AGAIN}"
            )
        doubts += shared_card_doubts(self.cluster_hardware)
        if self.busy_threads > self.hardware.cores:
            doubts.append(f"its {self.busy_threads} threads shared {self.hardware.cores} cores")
        if self.parity_failed:
            doubts.append(PARITY_DOUBT)
        return doubts

    def details(self) -> list[str]:
        """Return the reason why the figure has no interval, if it has none."""
        if len(self.samples) == 1:
            return ["one repeat: no interval"]
        return []

    def _disturbances(self) -> list[str]:
        """Return a sentence for each disturbed repeat, and one for all disturbed timings."""
        sentences = []
        for sample in self.samples:
            if sample.kind == "repeat" and sample.disturbances:
                causes = " and ".join(phrases(sample.disturbances))
                sentences.append(f"repeat {sample.number} was disturbed: {causes}")
        timings = [sample for sample in self.samples if sample.kind == "timing"]
        disturbed = [timing for timing in timings if timing.disturbances]
        if disturbed:
            causes = " and ".join(phrases(disturbed[-1].disturbances))
            sentences.append(f"{len(disturbed)} of its {len(timings)} timings stayed disturbed: {causes}")
        return sentences


def spread(seconds: Sequence[float]) -> float | None:
    """Return the share by which the slowest time exceeds the fastest, or None without two times."""
    if len(seconds) < 2:
        return None
    return max(seconds) / min(seconds) - 1


def shared_card_doubts(cluster_hardware: Iterable[Hardware]) -> list[str]:
    """Return a doubt if a cluster's job saw cards that it had not asked for. Elsewhere, spare cards are the user's."""
    most = max((hardware.unasked_gpus for hardware in cluster_hardware), default=0)
    if not most:
        return []
    return [f"a job saw more cards than it asked for ({most} more), so another job may have shared its card"]
