"""How long a short timing trains: for taking one, and for knowing beforehand what it costs."""

WARM_SECONDS = 0.05
SECONDS = 0.25
LEAST_STEPS = 4
MOST_EPOCHS = 5


def training_seconds(step_seconds: float) -> float:
    """Warming up, the first step alone, and the timed part, which may end a step late."""
    return max(WARM_SECONDS, step_seconds) + max(SECONDS, LEAST_STEPS * step_seconds) + 2 * step_seconds
