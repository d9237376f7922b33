"""The one epoch loop, for all modes and devices."""

import math
import time
from collections.abc import Callable
from statistics import fmean

import torch

from devicebench.devices.noise import NoiseMeter
from devicebench.devices.team import Team
from devicebench.errors import UserError
from devicebench.fast import TrainStep
from devicebench.records import Epoch

LOG_EVERY_STEPS = 100
PROGRESS_SECONDS = 15.0


class Pace:
    """Ends an epoch when its time is up, and shows progress during a long one.

    It looks at the host's clock at steps that the first rank chooses, so that all ranks stop together,
    and never waits for a GPU. That is good enough to decide by; nothing is measured with it.
    """

    def __init__(self, team: Team, seconds_left: float, steps: int, say: Callable[[str], None]) -> None:
        self._team, self._seconds_left, self._steps, self._say = team, seconds_left, steps, say
        self._started = self._said = time.perf_counter()
        self._next_look = 1

    def is_up(self, done: int) -> bool:
        if done < self._next_look or done == self._steps:
            return False
        now = time.perf_counter()
        if now - self._said > PROGRESS_SECONDS:
            self._said = now
            self._say(f"step {done} of {self._steps}")
        spent = now - self._started
        wait = min((self._seconds_left - spent) / 2, spent, PROGRESS_SECONDS / 2)
        ahead = self._team.leaders(math.ceil(wait * done / spent) if wait > 0 else 0)
        self._next_look = done + ahead
        return ahead == 0


def run_epoch(
    step: TrainStep,
    epoch: int,
    learning_rate: Callable[[int], float],
    team: Team,
    seconds_left: float = math.inf,
    say: Callable[[str], None] = print,
) -> Epoch:
    """`epoch` counts from 0. Losses stay on the device until the clock has stopped."""
    steps = len(step.batches)
    losses = torch.zeros(steps, device=step.device)
    sizes: list[int] = []
    team.opened.forget_peak_memory()
    meter = NoiseMeter(team.family, team.opened.gpu_uuids)

    started = team.clock()
    pace = Pace(team, seconds_left, steps, lambda text: say(f"epoch {epoch + 1}, {text}"))
    for number, batch in enumerate(step.batches.epoch(epoch)):
        losses[number] = step(batch, learning_rate(epoch * steps + number))
        sizes.append(batch.size)
        if pace.is_up(number + 1):
            break
    seconds = team.clock() - started

    noise = meter.read()
    measured = team.mean(losses[: len(sizes)].cpu().double())
    numbered = dict(enumerate(measured.tolist(), start=epoch * steps + 1))
    for number, loss in numbered.items():
        if not math.isfinite(loss):
            raise UserError(
                f"the loss became {'NaN' if math.isnan(loss) else 'infinite'} in epoch {epoch + 1}, at step "
                f"{number}. Lower the optimizer's lr, or normalize the images."
            )
    return Epoch(
        epoch=epoch + 1,
        seconds=seconds,
        images=sum(sizes),
        complete=len(sizes) == steps,
        train_loss=fmean(numbered.values(), sizes),
        step_losses={number: loss for number, loss in numbered.items() if number % LOG_EVERY_STEPS == 0},
        noise=noise,
    )
