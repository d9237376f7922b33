"""The advice for an experiment whose speed-ups are not known to within the margin of error."""

import math

from devicebench.config.limits import MOST_REPEATS
from devicebench.results import precision, runs
from devicebench.results.comparison import Comparison
from devicebench.results.intervals import t_quantile
from devicebench.results.rounds import FIRST_STAGE

HEADROOM = 1.5
"""The factor on a suggested budget, since the spread is itself an estimate."""
ABSURD_ERROR = 1.0
"""An interval that reaches further above its speed-up, as a share of it, is not worth quoting."""
JOB_SECONDS = 3.0
"""A rough allowance for a repeat's job and its scoring, which a timing does without."""
WHEN_IDLE = "Run again with --forceall when nothing else is using it."


def timing_advice(comparison: Comparison) -> str | None:
    """Return how well the speed-ups are known and what to do about it, or None if they are known well enough."""
    margin = comparison.results.margin_of_error
    if margin is None or len(comparison.timed) < 2:
        return None
    error = precision.widest_error(comparison)
    if error is not None and error <= margin:
        return None
    remedy = _remedy(comparison)
    if error is None:
        return f"The speed-ups have no range yet, as each was timed only once. {remedy}"
    is_absurd = error > ABSURD_ERROR
    was_crowded = comparison.was_crowded(comparison.timed)
    if was_crowded and is_absurd:
        return f"The machine was too busy to tell how large the speed-ups are. {WHEN_IDLE}"
    if was_crowded:
        return f"The machine was too busy to tell the speed-ups to within {100 * margin:g}%. {WHEN_IDLE} {remedy}"
    if is_absurd:
        return f"The machine was too busy, or the timings too few, to tell how large the speed-ups are. {remedy}"
    # The error is rounded up, so that it never reads as the margin itself.
    percent = math.ceil(100 * error)
    return f"The speed-ups may be off by up to {percent}%, and margin_of_error asks for {100 * margin:g}%. {remedy}"


def _remedy(comparison: Comparison) -> str:
    """Return a sentence with the quickest way to narrow the intervals."""
    results = comparison.results
    if results.on_cluster or any(cell.why_timings_mislead for cell in comparison.timed):
        return _set_repeats(_count_for_margin(comparison))
    if any(cell.records.timing_failure for cell in comparison.cells):
        return f"No more were taken, as a timing failed. {_set_repeats(_count_for_margin(comparison))}"
    if results.timing_budget and any(cell.failures for cell in results.cells):
        return "For a narrower range, mend or remove what failed: more timings are taken only once nothing fails."
    needed = _rounds_needed(comparison)
    if needed > MOST_REPEATS or _seconds_of_repeats(comparison, needed) < _seconds_of_timings(comparison):
        return _set_repeats(needed)
    return f"For a narrower range, set timing_budget: {_as_typed(_budget_wanted(comparison))}."


def _set_repeats(count: int) -> str:
    if count > MOST_REPEATS:
        return f"Timings this noisy would need over {MOST_REPEATS:,} repeats, or a larger margin_of_error."
    return f"For a narrower range, set repeats: {count}."


def _count_for_margin(comparison: Comparison) -> int:
    """Return the rounds that the present interval calls for.

    An absurd interval says nothing about that, so then it is only twice as many as there are.
    """
    error = precision.widest_error(comparison)
    if error is not None and error > ABSURD_ERROR:
        return max(FIRST_STAGE, 2 * precision.rounds(comparison))
    return precision.rounds_for_margin(comparison)


def _rounds_needed(comparison: Comparison) -> int:
    """Estimate how many rounds the margin of error needs in all.

    An interval from two or three samples is wide mostly because they are few. The first stage alone removes that
    part of its width, so it must not be counted as noise.
    """
    needed = _count_for_margin(comparison)
    done = precision.rounds(comparison)
    if done >= FIRST_STAGE:
        return max(done + 1, needed)
    if done > 1:
        freedom = done - 1
        if not comparison.timed[0].rounds:
            freedom *= 2  # Unpaired samples have at most so many.
        narrowing = min(1.0, t_quantile(FIRST_STAGE - 1) / t_quantile(freedom))
        needed = math.ceil(needed * narrowing**2)
    return max(FIRST_STAGE, needed)


def _seconds_of_timings(comparison: Comparison) -> float:
    """Estimate how long the timings take that this experiment lacks."""
    done = precision.rounds(comparison)
    if done >= precision.rounds_wanted(comparison):
        return 0.0
    missing = _rounds_needed(comparison) - done
    return missing * precision.seconds_to_time(comparison.timed, comparison.results.cells)


def _seconds_of_repeats(comparison: Comparison, repeats: int) -> float:
    """Estimate how long it takes to reach so many repeats. The setting holds for the whole study."""
    start = precision.start_seconds(comparison.results.cells) + JOB_SECONDS
    total = 0.0
    for experiment in comparison.peers:
        for cell in experiment.timed:
            run_seconds = (cell.mean(lambda run: run.setup_seconds) or 0) + (cell.mean(runs.train_seconds) or 0)
            total += max(0, repeats - len(cell.runs)) * (start + run_seconds)
    return total


def _budget_wanted(comparison: Comparison) -> float:
    """Return a budget for the whole study. What was already spent counts against it."""
    more = 0.0
    for experiment in comparison.peers:
        if len(experiment.timed) > 1:
            more += _seconds_of_timings(experiment)
    results = comparison.results
    return max(results.timing_budget, precision.seconds_spent(results.cells)) + HEADROOM * more


def _as_typed(seconds: float) -> str:
    """Round a duration up, and write it as a study does."""
    if seconds <= 90:
        return f"{10 * math.ceil(seconds / 10)}s"
    return f"{math.ceil(seconds / 60)}m"
