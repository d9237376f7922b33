"""One timing, which finds an epoch's time from a moment of training in a process of its own."""

import math
import time
from functools import partial
from statistics import median

from devicebench.devices import memory
from devicebench.devices.noise import NoiseMeter
from devicebench.fast import TrainStep
from devicebench.fast.randomness import seed_everything
from devicebench.measure.ranks import run_on_every_rank
from devicebench.measure.step_timer import calibrate_steps
from devicebench.records import Epoch, Timing
from devicebench.study.model import Cell, Study
from devicebench.study.window import LEAST_STEPS, MOST_EPOCHS, WARM_SECONDS, timed_seconds
from devicebench.tasks.loop import run_epoch
from devicebench.tasks.setup import set_up
from devicebench.tasks.workload import Workload


def time_cell(study: Study, cell: Cell, round_number: int) -> None:
    """Take one timing of a cell, and write it where the timing job looks for it."""
    run_on_every_rank(study.devices[cell.device].settings, partial(_time_on_this_rank, study, cell, round_number))


def _time_on_this_rank(study: Study, cell: Cell, round_number: int) -> None:
    device = study.devices[cell.device].settings
    # Each round has other batches, so that batches of varying length average out as they do over an epoch.
    seed = study.seed + study.repeats + round_number
    with memory.limited(memory.resident_limit(device)):
        ready = set_up(study, cell, seed, only_to_time=True)
        work, step = ready.work, ready.step
        assert step, "an experiment that only evaluates is never timed"
        seed_everything(seed + work.team.rank)
        # The warm-up is watched too, since the timed part alone is too short for the kernel's counters.
        meter, started = NoiseMeter(work.team.family, work.runtime.gpu_uuids), time.perf_counter()
        with work.task.running("training"):
            epoch_seconds, parts = measure(work, step, timed_seconds(ready.seconds))
        watched_seconds, noise = time.perf_counter() - started, meter.read()
    if work.team.leads:
        timing = Timing(
            round=round_number,
            hardware=work.runtime.hardware,
            epoch_seconds=epoch_seconds,
            seconds=sum(part.seconds for part in parts),
            share=sum(part.share for part in parts),
            setup_seconds=ready.seconds,
            noises=[noise],
            watched_seconds=watched_seconds,
        )
        timing.write(study.layout.last_timing(cell.folder))
    work.team.leave()


def time_epoch_start(work: Workload, step: TrainStep, count: int) -> Epoch:
    """Time the first `count` steps of an epoch, in the very loop that a run trains in.

    Ending it by the host's clock would let a GPU queue up far more steps than were meant.
    """
    return run_epoch(work, step, 0, most_steps=count)


def measure(work: Workload, step: TrainStep, seconds: float) -> tuple[float, list[Epoch]]:
    """Return an epoch's seconds, and the epochs or the part of one that were timed.

    Where whole epochs fit in `seconds`, their median counts, as in a run.
    """
    epoch_steps = len(work.steps_of(0))
    first_step, more_steps = _warm_up_and_choose_steps(work, step, seconds)
    parts = [time_epoch_start(work, step, 1 + more_steps)]
    if 1 + more_steps < epoch_steps:
        return whole_epoch_seconds(first_step, parts[0]), parts
    while len(parts) < MOST_EPOCHS:
        has_time_for_another = (len(parts) + 1) * parts[0].seconds < seconds
        if not work.team.broadcast(has_time_for_another):
            break
        parts.append(time_epoch_start(work, step, epoch_steps))
    return median(part.seconds / part.share for part in parts), parts


def _warm_up_and_choose_steps(work: Workload, step: TrainStep, seconds: float) -> tuple[Epoch, int]:
    """Return a timing of an epoch's first step alone, and the number of further steps that are worth timing."""
    epoch_steps = len(work.steps_of(0))
    # The loader's workers deliver a batch each at about the same time, so steps are timed in multiples of them.
    stride = max(1, work.loader_workers(step))
    first_step = time_epoch_start(work, step, 1)
    warm_seconds = 1.5 * first_step.seconds + WARM_SECONDS

    def time_first_step_and(more_steps: int) -> Epoch:
        return time_epoch_start(work, step, 1 + more_steps)

    def needs_more(more_steps: int, part: Epoch) -> bool:
        return 1 + more_steps < epoch_steps and part.seconds < warm_seconds

    first_try = work.team.broadcast(_in_strides(warm_seconds / first_step.seconds, stride))
    more_steps, warm = calibrate_steps(work.team, first_try, time_first_step_and, needs_more)
    if 1 + more_steps >= epoch_steps:
        return first_step, more_steps

    first_step_again = time_epoch_start(work, step, 1)
    if first_step_again.seconds < first_step.seconds:
        first_step = first_step_again
    wanted_seconds = max(seconds, LEAST_STEPS * first_step.seconds)
    wanted_steps = more_steps * wanted_seconds / abs(warm.seconds - first_step.seconds)
    return first_step, work.team.broadcast(_in_strides(wanted_steps, stride))


def _in_strides(steps: float, stride: int) -> int:
    """Round a number of steps up to a multiple of the stride."""
    return stride * math.ceil(steps / stride)


def whole_epoch_seconds(first_step: Epoch, part: Epoch) -> float:
    """Project an epoch's time from its first step alone and from a longer first part.

    Shuffling, starting the loader and waiting for a GPU's queue happen once an epoch. Both timings hold them, so their
    difference is steps alone, and only that is scaled.
    """
    if part.seconds <= first_step.seconds:  # The first step alone was held up, and says nothing.
        return part.seconds / part.share
    seconds_of_steps = part.seconds - first_step.seconds
    share_of_steps = part.share - first_step.share
    return part.seconds + (1 - part.share) * seconds_of_steps / share_of_steps
