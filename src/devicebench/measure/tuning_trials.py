"""The trials in which tuning times two ways against each other. A turn is some steps that are timed together."""

import math
import time
from functools import partial
from statistics import median, quantiles
from typing import Protocol

from devicebench.fast import TrainStep
from devicebench.fast.source import BatchSource
from devicebench.fast.stopwatch import clock
from devicebench.measure.step_timer import endless_batches, time_steps

LEAST_GAIN = 0.02
"""The share of the time by which a trial must show a difference."""
NOTCH = 2.0
"""The factor that makes a median's margin of error from the quartiles' distance, a little more than in a box plot."""
LEAST_TURNS, USUAL_TURNS, MOST_TURNS = 3, 7, 30
TURN_SECONDS = 0.04
MOST_STEPS_PER_TURN = 50
LOADED_BATCHES = 4


class Side(Protocol):
    """A side in a trial: a training step, or a server of requests."""

    step_seconds: float
    """The latest time of one step, or of one pass through the requests."""

    def time(self, steps: int) -> float:
        """Take so many steps, and return the seconds for each."""


class Contender:
    """A warm training step in a trial, with the time that it took to set up and its latest time per step."""

    def __init__(self, step: TrainStep, setup_seconds: float) -> None:
        self.step = step
        self.setup_seconds = setup_seconds
        self.step_seconds = self.time(1)

    def time(self, steps: int) -> float:
        """Return the seconds per step, with loading. Every turn takes the same batches, as their shapes may vary."""
        order = self.step.batches.order
        full_batches = max(1, order.count // order.batch_size)
        batches = endless_batches(self.step, full_batches)
        next(batches)  # Starting a loader happens once an epoch.
        return time_steps(self.step, batches, steps, partial(clock, self.step.device)).seconds / steps


def time_ratio(challenger: Side, holder: Side, seconds: float) -> float:
    """Return the challenger's time over the holder's, from at most about so many seconds.

    Turns alternate, so that drift cancels. A close trial goes on, since a wrong choice costs the whole run.
    """
    steps, turns = _steps_and_turns(holder, seconds, MOST_TURNS)
    pairs: list[tuple[float, float]] = []
    ratios: list[float] = []
    while len(pairs) < turns and (len(pairs) < USUAL_TURNS or _is_close(ratios)):
        pairs.append((challenger.time(steps), holder.time(steps)))
        ratios.append(pairs[-1][0] / pairs[-1][1])
    challenger.step_seconds, holder.step_seconds = map(median, zip(*pairs, strict=True))
    return median(ratios)


def _is_close(ratios: list[float]) -> bool:
    """Return whether more turns might still show a gain or a loss to be none, or no difference to be one."""
    low, middle, high = quantiles(ratios)
    error = NOTCH * (high - low) / math.sqrt(len(ratios))
    return abs(abs(middle - 1) - LEAST_GAIN) < error


def time_alone(contender: Side, seconds: float) -> float:
    """Return a contender's step time, where there is no room for another to take turns with."""
    steps, turns = _steps_and_turns(contender, seconds, USUAL_TURNS)
    contender.step_seconds = median(contender.time(steps) for _ in range(turns))
    return contender.step_seconds


def _steps_and_turns(contender: Side, seconds: float, most_turns: int) -> tuple[int, int]:
    """Return the steps of a turn, and the number of turns that each of two contenders has time for."""
    steps = round(TURN_SECONDS / contender.step_seconds)
    steps = max(1, min(MOST_STEPS_PER_TURN, steps))
    turns = int(seconds / (2 * steps * contender.step_seconds))
    return steps, max(LEAST_TURNS, min(most_turns, turns))


def loading_seconds(source: BatchSource) -> float:
    """Return the mean time that a batch takes to load, once the loader has started."""
    batches = source.steps(0, 1 + LOADED_BATCHES)
    next(batches)
    started = time.perf_counter()
    for _ in batches:
        pass
    return (time.perf_counter() - started) / LOADED_BATCHES


def least_trial_seconds(step_seconds: float) -> float:
    """Return the least time that it takes to warm a challenger up and time it against the holder."""
    return 3 * step_seconds + 2 * LEAST_TURNS * max(step_seconds, TURN_SECONDS)
