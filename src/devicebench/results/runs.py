"""The figures of one run."""

from enum import Enum, auto
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from devicebench.records import BatchTrial, DeviceResults, Epoch, Measurement, Noise, Sample, Target, Timing

LEAST_OTHER_CORES = 0.2
BUSY_SHARE = 0.1
STEAL_SHARE = 0.05
LEAST_SECONDS = 0.1
"""The kernel counts in hundredths of a second, so less than this may be rounding."""
LEAST_SHARE_OF_A_TIMING = 0.4
"""The same for a timing that is too short for that. A false alarm there costs only one more timing."""
STARVING_CORES = 0.5
"""Other work that takes more than this of the cores that a job needs can slow it without bound.

Its threads then wait for each other on one core: one busy core of two has made a step take 27 times as long.
"""


class TargetHit(NamedTuple):
    """The first epoch that ended with the target met, and the training time until then."""

    epoch: int
    seconds: float


class Hindrance(Enum):
    LIGHT_LOAD = auto()
    HEAVY_LOAD = auto()
    """Other work took cores that the job needed."""
    SHARED_CARD = auto()
    OWN_LIMIT = auto()
    """A quota or a hot card, which would slow an idle machine too."""


class Disturbance(NamedTuple):
    """Something that slowed a measurement."""

    phrase: str
    hindrance: Hindrance


def _counted(run: Measurement) -> list[Sample]:
    """Return the complete samples or, if time ran out in the first, its measured part."""
    return [sample for sample in run.samples if sample.complete] or run.samples[:1]


def epoch_seconds(run: Measurement) -> float | None:
    """Return the median time of an epoch, with any part of an epoch scaled to the whole."""
    if not run.samples:
        return None
    return median(sample.seconds / sample.share for sample in _counted(run))


def slowing(run: Measurement) -> float | None:
    """Return how much longer an item took in the last third of the samples than in the first third, as a share."""
    paces = [sample.seconds / sample.items for sample in run.samples if sample.complete and sample.items]
    if len(paces) < 3:
        return None
    third = len(paces) // 3
    return min(paces[-third:]) / median(paces[:third]) - 1


def epoch_items(run: Measurement) -> float | None:
    """Return the mean number of items in an epoch. Epochs may differ in how many items their rows hold."""
    samples = _counted(run)
    if not samples:
        return None
    return sum(sample.items for sample in samples) / sum(sample.share for sample in samples)


def step_seconds(run: Measurement) -> float | None:
    steps = sum(sample.steps for sample in run.samples)
    if not steps:
        return None
    return sum(sample.seconds for sample in run.samples) / steps


def epoch_steps(run: Measurement) -> float | None:
    """Return the number of steps in a whole epoch."""
    seconds = step_seconds(run)
    if not seconds:
        return None
    return sum(sample.seconds for sample in run.samples) / sum(sample.share for sample in run.samples) / seconds


def has_total(run: Measurement) -> bool:
    """Return whether enough is known of a run to give a time for the whole."""
    return bool(run.samples and run.planned_share and run.course.is_whole)


def seconds_between_steps(run: Measurement) -> float:
    """Return what a whole run takes after its set-up, besides its steady steps."""
    steps = run.course.length.steps if run.course.length else 0
    return run.course.once_seconds + steps * run.course.pause_seconds_per_step


def items_per_second(run: Measurement) -> float | None:
    items, seconds = epoch_items(run), epoch_seconds(run)
    if not items or not seconds:
        return None
    return items / seconds


def train_seconds(run: Measurement) -> float | None:
    if not run.samples:
        return None
    return sum(sample.seconds for sample in run.samples)


def projected_train_seconds(run: Measurement) -> float | None:
    """Return how long the whole training would take, for a run that time_limit stopped."""
    seconds = epoch_seconds(run)
    if not seconds or run.status != "timed" or not run.planned_share or run.course.doubts:
        return None
    return seconds * run.planned_share


def tune_seconds(run: Measurement) -> float:
    return run.plan.tune_seconds if run.plan else 0.0


def overhead_seconds(run: Measurement) -> float:
    """Return the time of set-up and tuning. A cell is tuned once, but whoever makes one run pays for all of it."""
    return run.setup_seconds + tune_seconds(run)


def total_seconds(run: Measurement, correction: float = 1.0) -> float:
    """Return the time with set-up and tuning. A stopped run's training is projected, and multiplied by `correction`."""
    projected = projected_train_seconds(run)
    if projected:
        return overhead_seconds(run) + projected * correction + seconds_between_steps(run)
    return overhead_seconds(run) + (train_seconds(run) or 0.0)


def epochs_with_times(run: Measurement) -> list[tuple[Epoch, float]]:
    """Return each epoch of a run's training, with the training time at its end."""
    return list(zip(run.epochs, accumulate(epoch.seconds for epoch in run.epochs), strict=True))


def reached(run: Measurement, target: Target) -> TargetHit | None:
    """Return when the run first met the target, or None if it never did."""
    for epoch, seconds in epochs_with_times(run):
        if target.is_met(epoch.metrics):
            return TargetHit(epoch.epoch, seconds)
    return None


def busy_threads(run: Measurement) -> int:
    """Return the threads of all the run's processes on one node."""
    return run.hardware.threads * run.processes


def disturbances(run: Measurement) -> list[Disturbance]:
    seconds = train_seconds(run)
    if run.observation and run.observation.watched_seconds:
        seconds = run.observation.watched_seconds
    return disturbances_in([sample.noise for sample in run.samples], seconds, busy_threads(run))


def timing_disturbances(timing: Timing, run: Measurement) -> list[Disturbance]:
    """Return what disturbed a timing. `run` is any run of the same cell."""
    if not timing.watched_seconds:
        return disturbances_in(timing.noises, timing.seconds, busy_threads(run))
    least_seconds = min(LEAST_SECONDS, LEAST_SHARE_OF_A_TIMING * timing.watched_seconds)
    return disturbances_in(timing.noises, timing.watched_seconds, busy_threads(run), least_seconds)


def steady_disturbances(timings: list[Timing], run: Measurement) -> list[Disturbance]:
    """Return what shows in the sum of these timings. One alone is too short to see a light load."""
    noises = [noise for timing in timings for noise in timing.noises]
    seconds = sum(timing.watched_seconds or timing.seconds for timing in timings)
    return disturbances_in(noises, seconds, busy_threads(run))


def trial_disturbances(trial: BatchTrial, device: DeviceResults) -> list[Disturbance]:
    if not trial.hardware:
        return []
    threads = trial.hardware.threads
    if device.parallel == "ddp":
        threads *= device.count
    return disturbances_in([trial.noise], trial.seconds, threads)


def disturbances_in(
    noises: list[Noise], seconds: float | None, threads: int, least_seconds: float = LEAST_SECONDS
) -> list[Disturbance]:
    """Return each thing that slowed work of so many seconds and threads."""
    if not seconds:
        return []
    cores = sum(noise.core_seconds for noise in noises) / seconds
    others = sum(noise.other_seconds or 0 for noise in noises)
    stolen = sum(noise.steal_seconds or 0 for noise in noises)
    throttled = sum(noise.throttled_seconds or 0 for noise in noises)
    # A job that fills every core suffers from any guest; one with cores to spare, from a busy machine.
    tolerated = max(LEAST_OTHER_CORES, min(BUSY_SHARE * cores, cores - threads))
    load = Hindrance.LIGHT_LOAD
    if (others + stolen) / seconds > max(0, cores - threads) + STARVING_CORES:
        load = Hindrance.HEAVY_LOAD
    found = []
    if others > max(least_seconds, tolerated * seconds):
        found.append(Disturbance(f"other processes used {others / seconds:.1f} of its {cores:.0f} cores", load))
    if stolen > max(least_seconds, STEAL_SHARE * cores * seconds):
        found.append(Disturbance(f"the hypervisor took {stolen / cores / seconds:.0%} of its CPU time", load))
    if throttled > max(least_seconds, STEAL_SHARE * seconds):
        found.append(Disturbance(f"a CPU quota held it back for {throttled:.1f} s", Hindrance.OWN_LIMIT))
    if any(noise.other_gpu_processes for noise in noises):
        found.append(Disturbance("another process was using its GPU", Hindrance.SHARED_CARD))
    if any(noise.gpu_throttled for noise in noises):
        found.append(Disturbance("its GPU slowed down for heat or power", Hindrance.OWN_LIMIT))
    return found


def phrases(found: list[Disturbance]) -> list[str]:
    return [disturbance.phrase for disturbance in found]
