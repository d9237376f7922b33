"""The length of a short timing, for taking one and for knowing beforehand what it costs."""

WARM_SECONDS = 0.025
LEAST_SECONDS, MOST_SECONDS = 0.1, 0.25
LEAST_STEPS = 3
"""The fewest steps that are timed after the first."""
MOST_EPOCHS = 5


def timed_seconds(setup_seconds: float) -> float:
    """Return for how long steps are timed: about as long as their set-up took.

    Timings differ more between processes than within one, so where a process is cheap, many short ones tell most.
    """
    return min(max(setup_seconds, LEAST_SECONDS), MOST_SECONDS)


def training_seconds(step_seconds: float, setup_seconds: float) -> float:
    """Return how long a timing trains: its warm-up, its first step alone, and the timed part."""
    return 2 * WARM_SECONDS + 6 * step_seconds + max(timed_seconds(setup_seconds), LEAST_STEPS * step_seconds)
