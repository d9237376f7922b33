"""The one epoch loop, for all modes and devices."""

import math
import time
from collections.abc import Callable
from statistics import fmean

import torch
from torch import nn

from devicebench.devices.noise import NoiseMeter
from devicebench.devices.team import Team
from devicebench.errors import UserError
from devicebench.fast import TrainStep
from devicebench.records import Epoch
from devicebench.tasks.workload import Workload

LOG_EVERY_STEPS = 100
PROGRESS_SECONDS = 15.0
LOSS_SECONDS = 2.0
"""The time between two looks at the loss, each of which waits for the device."""


class Pace:
    """A watch that shows an epoch's progress, and ends it when its time is up or its weights are no longer finite.

    It looks at the host's clock at steps that the first rank chooses, so that all ranks stop together, and waits for
    a GPU only once in some seconds, to see a loss. That is good enough to decide by; nothing is measured with it.
    """

    def __init__(self, team: Team, seconds_left: float, steps: int, say: Callable[[str], None]) -> None:
        self._team = team
        self._seconds_left = seconds_left
        self._steps = steps
        self._say = say
        self._started = time.perf_counter()
        self._said_at = self._started
        self._saw_loss_at = self._started
        self._next_look = 1

    def should_stop(self, done: int, loss: torch.Tensor, model: nn.Module) -> bool:
        """Return whether the epoch must end early, now that `done` of its steps have been taken."""
        if done < self._next_look or done == self._steps:
            return False
        now = time.perf_counter()
        if now - self._said_at > PROGRESS_SECONDS:
            self._said_at = now
            self._say(f"step {done} of {self._steps}")

        spent = now - self._started
        seconds_to_next_look = min((self._seconds_left - spent) / 2, spent, LOSS_SECONDS)
        if now - self._saw_loss_at > LOSS_SECONDS:
            self._saw_loss_at = now
            if not loss.isfinite() and not _has_finite_weights(model):
                seconds_to_next_look = 0

        steps_to_next_look = 0  # No further step means that the epoch ends here.
        if seconds_to_next_look > 0:
            steps_to_next_look = math.ceil(seconds_to_next_look * done / spent)
        steps_to_next_look = self._team.broadcast(steps_to_next_look)
        self._next_look = done + steps_to_next_look
        return steps_to_next_look == 0


def run_epoch(
    work: Workload,
    step: TrainStep,
    epoch: int,
    seconds_left: float = math.inf,
    say: Callable[[str], None] = print,
    after_first_step: Callable[[], None] | None = None,
    most_steps: int | None = None,
) -> Epoch:
    """Train an epoch, counted from 0. Losses stay on the device until the clock has stopped.

    The epoch's time leaves out what `step.setup` has timed meanwhile, which includes `after_first_step`.
    """
    team = work.team
    steps = work.steps_of(epoch)[:most_steps]
    learning_rate = work.learning_rates(step)
    losses = torch.zeros(len(steps), dtype=torch.float32, device=step.device)
    items: list[float] = []
    rows = 0
    team.runtime.forget_peak_memory()
    meter = NoiseMeter(team.family, team.runtime.gpu_uuids)

    setup_before = step.setup.seconds
    started = team.clock()
    pace = Pace(team, seconds_left, len(steps), lambda text: say(f"epoch {epoch + 1}, {text}"))
    for done, batch in enumerate(step.batches.steps(steps.start, steps.stop)):
        rate = None  # A task's own scheduler sets the rate itself.
        if not step.scheduler:
            rate = learning_rate(steps.start + done)
        loss = step(batch, rate)
        losses[done] = loss
        if after_first_step and done == 0:
            with step.setup.running():
                after_first_step()
        items.append(batch.items)
        rows += batch.size
        if pace.should_stop(done + 1, loss, step.model):
            break
    seconds = team.clock() - started - (step.setup.seconds - setup_before)

    noise = meter.read()
    mean_losses = team.mean(losses[: len(items)].cpu().double()).tolist()
    loss_by_step = dict(enumerate(mean_losses, start=steps.start + 1))
    finite_losses = _finite_losses(loss_by_step, step.model, epoch)
    item_counts = [items[number - steps.start - 1] for number in finite_losses]
    if any(item_counts):
        train_loss = fmean(finite_losses.values(), weights=item_counts)
    else:
        train_loss = fmean(finite_losses.values())
    return Epoch(
        epoch=epoch + 1,
        seconds=seconds,
        rows=rows,
        items=sum(items),
        share=work.share(len(items), rows),
        complete=len(items) == len(steps),
        train_loss=train_loss,
        step_losses={number: loss for number, loss in finite_losses.items() if number % LOG_EVERY_STEPS == 0},
        noise=noise,
    )


def _has_finite_weights(model: nn.Module) -> bool:
    """Return whether no parameter holds a NaN or an infinity."""
    return all(parameter.isfinite().all() for parameter in model.parameters())


def _finite_losses(loss_by_step: dict[int, float], model: nn.Module, epoch: int) -> dict[int, float]:
    """Return the losses that are finite, or raise if training has diverged.

    A batch whose labels are all ignored has a loss of NaN and a gradient of zero, and a plain loop goes on. So such a
    loss counts as divergence only if no loss is finite, or the weights are not.
    """
    finite = {}
    other_steps = []
    for number, loss in loss_by_step.items():
        if math.isfinite(loss):
            finite[number] = loss
        else:
            other_steps.append(number)
    if other_steps and (not finite or not _has_finite_weights(model)):
        first = other_steps[0]
        raise _divergence_error(loss_by_step[first], first, epoch)
    return finite


def _divergence_error(loss: float, step_number: int, epoch: int) -> UserError:
    """Return the error for the first loss that is not finite. Steps count from 1, and epochs from 0."""
    what = "infinite"
    if math.isnan(loss):
        what = "NaN"
    if step_number == 1:
        return UserError(
            f"the loss is {what} at the first step, before any update. Look for NaN or infinity in the data and "
            "the starting weights, and for a division by zero, a log or a root in the model and its loss."
        )
    return UserError(
        f"the loss became {what} in epoch {epoch + 1}, at step {step_number}. Lower the optimizer's lr, set "
        "grad_clip, or look for NaN and very large values in the data."
    )
