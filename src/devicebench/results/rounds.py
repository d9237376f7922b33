"""The choice of the repeats and timings that an experiment's speeds come from.

A round has one time for every cell: a repeat of each, or a timing of each. Only whole rounds count, so that
the machine's drift reaches all cells alike.
"""

from typing import Literal, NamedTuple

from devicebench.records import Measurement, Timing
from devicebench.results import runs
from devicebench.results.intervals import ratio
from devicebench.results.samples import TimedSample

FIRST_STAGE = 6
"""The least number of rounds, with the repeats. Fewer say too little about the spread to stop by."""
LEAST_UNDISTURBED = 3
GROSS_DISAGREEMENT = 1.5
"""Timings disagree with the repeats if they all lie outside the repeats' range by this factor."""
CLEAR_DISAGREEMENT = 1.1
"""Timings also disagree if the whole 99% interval of their ratio to the repeats lies beyond this factor."""


class RoundKey(NamedTuple):
    kind: Literal["repeat", "timing"]
    number: int


def samples_by_round(repeats: list[Measurement], timings: list[Timing]) -> dict[RoundKey, TimedSample]:
    """Return one cell's samples. A timing that was taken again replaces the one before it."""
    if not repeats:
        return {}
    samples = []
    for run in repeats:
        seconds = runs.epoch_seconds(run)
        if seconds:
            samples.append(TimedSample("repeat", run.repeat, seconds, runs.disturbances(run), run))
    alike = [timing for timing in timings if timing.hardware.label == repeats[0].hardware.label]
    judged = [(timing, runs.timing_disturbances(timing, repeats[0])) for timing in alike]
    steady_causes = runs.steady_disturbances([timing for timing, causes in judged if not causes], repeats[0])
    for timing, own_causes in judged:
        causes = own_causes or steady_causes
        samples.append(TimedSample("timing", timing.round, timing.epoch_seconds, causes, timing, not own_causes))
    return {RoundKey(sample.kind, sample.number): sample for sample in samples}


def disagreement(samples: dict[RoundKey, TimedSample]) -> float | None:
    """Return the timings' ratio to the repeats if the two disagree. Clearly disturbed samples prove nothing."""
    quiet = [sample for sample in samples.values() if sample.seems_quiet or not sample.disturbances]
    repeats = [sample.seconds for sample in quiet if sample.kind == "repeat"]
    timings = [sample.seconds for sample in quiet if sample.kind == "timing"]
    if not repeats or not timings:
        return None
    value, low, high = ratio(timings, repeats, comparisons=5)
    if min(timings) > max(repeats) * GROSS_DISAGREEMENT or max(timings) < min(repeats) / GROSS_DISAGREEMENT:
        return value
    if low and high and (low > CLEAR_DISAGREEMENT or high < 1 / CLEAR_DISAGREEMENT):
        return value
    return None


def counted_rounds(cells: list[dict[RoundKey, TimedSample]]) -> list[RoundKey]:
    """Return the rounds that count, or none unless every cell has a timing of the same round.

    Disturbed rounds are left out where most are undisturbed.
    """
    whole, quiet = [], []
    for key in cells[0]:
        if not all(key in samples for samples in cells):
            continue
        whole.append(key)
        if not any(samples[key].disturbances for samples in cells):
            quiet.append(key)
    if not any(key.kind == "timing" for key in whole):
        return []
    if len(quiet) >= max(LEAST_UNDISTURBED, len(whole) / 2):
        return quiet
    return whole
