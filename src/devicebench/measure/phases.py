"""The times of a step's phases, from a short pass with the device synchronised after every phase."""

from collections import defaultdict
from contextlib import suppress
from statistics import median

from devicebench.config.techniques import NotApplicable
from devicebench.devices.team import Team
from devicebench.fast import TrainStep
from devicebench.fast.stopwatch import clock

MOST_STEPS = 24
SECONDS = 0.03
"""The time for a pass, which is short because every repeat has one and the report takes their median."""


def measure_phases(step: TrainStep, team: Team, step_seconds: float) -> dict[str, float]:
    """Return the seconds that a step spends in each phase. It trains on, so the weights must have been saved."""
    if "cuda_graph" in step.techniques:  # Scoring may have replaced something that the graphs read.
        with suppress(NotApplicable):
            step.warm_up()
    count = team.broadcast(max(1, min(MOST_STEPS, int(SECONDS / step_seconds))))
    steps: list[dict[str, float]] = []
    last = clock(step.device)

    def mark(phase: str) -> None:
        nonlocal last
        now = clock(step.device)
        steps[-1][phase] += now - last
        last = now

    usual_mark = step.mark
    step.mark = mark
    epoch_steps = step.batches.order.steps or len(step.batches)
    for batch in step.batches.steps(0, min(count, epoch_steps)):
        steps.append(defaultdict(float))
        mark("loading")
        step(batch, 0.0)
    step.mark = usual_mark
    # The median leaves out what happens once an epoch, such as shuffling.
    medians = {}
    for phase in steps[-1]:
        medians[phase] = median(seconds[phase] for seconds in steps)
    return medians
