"""How long a short timing trains: for taking one, and for knowing beforehand what it costs."""

WARM_SECONDS = 0.025
SECONDS = 0.25
LEAST_STEPS = 3
"""After the first."""
MOST_EPOCHS = 5


def training_seconds(step_seconds: float) -> float:
    """Warming up in ever longer passes, the first step alone, and the timed part."""
    return 3 * WARM_SECONDS + 6 * step_seconds + max(SECONDS, LEAST_STEPS * step_seconds)
