"""Checking a step with techniques against the plain eager step."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from devicebench.devices.clock import clock
from devicebench.devices.runtime import without_tf32
from devicebench.fast import Batch, TrainStep
from devicebench.fast.nested import are_equal, to_device
from devicebench.fast.randomness import seed_everything
from devicebench.fast.shelf import Shelf, fill, pieces
from devicebench.fast.source import BatchSource
from devicebench.techniques import Change, StepsAside, that_change
from devicebench.tune.room import make_room
from devicebench.workload.task import spread_over
from devicebench.workload.workload import Workload

CPU_BATCH = 8
LOSS_TOLERANCE = 1e-3
HALF_LOSS_TOLERANCE = 0.1
UPDATE_TOLERANCE = 0.25
"""Adam's first updates are the gradients' signs, so rounding alone flips some whole entries.
A stale batch, a frozen learning rate or a lost gradient gives an error near 1."""
JITTER = 2**-21
"""A few units in the last place of fp32."""
MOST_LOSS_TOLERANCE, MOST_UPDATE_TOLERANCE = 0.02, 0.7
"""However much a model magnifies rounding."""


class Errors(NamedTuple):
    """The worst relative error of a step's loss, and of its change to the parameters or the buffers."""

    loss: float
    update: float


class Differs(StepsAside):
    pass


class Verifier:
    """Two full batches and a short one, each with another learning rate and with dropout off.

    Before each step the weights are set to the reference's, so that rounding cannot build up.
    """

    def __init__(self, work: Workload) -> None:
        # Large models are slow on a CPU, and no technique there depends on how large a batch is.
        size = work.order.batch_size
        if not work.team.opened.is_accelerator:
            size = min(size, max(CPU_BATCH, 2 * work.order.micro_batches))
        count = min(work.order.count, 2 * size + max(2 * work.order.micro_batches, size // 2))
        if count > size > 1 and count % size == 1:  # BatchNorm cannot train on one row.
            count -= 1
        task = work.task.trained_on(spread_over(work.order.count, count))
        self._work = replace(work, task=task, order=replace(work.order, count=count, batch_size=size, steps=None))
        self._scale = work.order.batch_size / size
        self._set_mode = self._steadiest_mode()
        self.step_seconds = math.inf
        """A rough time for a step at the real batch size, under the techniques last checked."""
        self._losses: list[float] = []
        self._weights: list[Shelf] = []
        """The plain step's, before its first step and after each."""
        with self._step([]) as step:
            self._weights.append(Shelf(step.model_tensors()))
            for number, batch in enumerate(step.batches.epoch(0)):
                self._losses.append(self._take(step, batch, number))
                self._weights.append(Shelf(step.model_tensors()))

    def verify(self, techniques: Sequence[str]) -> None:
        loss, update = self._errors(techniques)
        if that_change(Change.PRECISION).intersection(techniques):
            # 16 bits change small gradients, and loss scaling skips steps: there we ask for finite values.
            loss_limit, update_limit = HALF_LOSS_TOLERANCE, sys.float_info.max
        elif loss <= LOSS_TOLERANCE and update <= UPDATE_TOLERANCE:
            return
        else:
            loss_limit, update_limit = self._own_tolerances
        for what, error, limit in [("loss", loss, loss_limit), ("update", update, update_limit)]:
            if not error <= limit:
                raise Differs(f"its {what} is {error:.1%} off the plain step's")

    def verify_batches(self, techniques: Sequence[str]) -> None:
        """For a technique that changes only where batches come from, which spares a large model its steps."""

        def batches(source: BatchSource) -> list[Any]:
            parts = [to_device(part.tensors, source.device) for batch in source.epoch(0) for part in batch.parts]
            return [source.decode(part, torch.contiguous_format) for part in parts]

        # Data that cannot be seeded has no signature, and differs even from itself.
        is_repeatable = self._work.check.data_signature or not self._work.experiment.task
        ours, plain = (batches(self._work.batches(0, each)) for each in (techniques, []))
        if is_repeatable and not are_equal(ours, plain):
            raise Differs("its batches are not the plain loader's")

    @cached_property
    def _own_tolerances(self) -> tuple[float, float]:
        """Deep untrained networks magnify rounding. The plain step shows by how much, if its weights are jittered."""
        loss, update = self._errors([], jitter=JITTER)
        return (
            min(max(LOSS_TOLERANCE, 3 * loss), MOST_LOSS_TOLERANCE),
            min(max(UPDATE_TOLERANCE, 3 * update), MOST_UPDATE_TOLERANCE),
        )

    def _errors(self, techniques: Sequence[str], jitter: float = 0.0) -> Errors:
        losses, updates = [], []
        with self._step(techniques) as step:
            for number, batch in enumerate(step.batches.epoch(0)):
                before, after = self._weights[number : number + 2]
                parameters = sum(1 for _ in pieces(step.model.parameters()))
                fill(step.model_tensors(), (start for _, start in _jittered(before, parameters, jitter)))
                loss, true_loss = self._take(step, batch, number), self._losses[number]
                losses.append(abs(loss - true_loss) / max(abs(true_loss), 0.01))
                changes = zip(_jittered(before, parameters, jitter), after, pieces(step.model_tensors()), strict=True)
                squares = np.array([_squares(*starts, true, ours) for starts, true, ours in changes])
                for group in (squares[:parameters], squares[parameters:]):
                    error, size = np.sqrt(group.sum(axis=0)).tolist()
                    updates.append(error / max(size, 1e-12))
        return Errors(float(np.max(losses)), float(np.max(updates)))  # NaN is the worst of all.

    def try_in_training_mode(self, techniques: Sequence[str]) -> None:
        """With dropout on, a model may take paths that `verify` does not. Making a step runs it."""
        make_room(self._work)
        self._work.step(self._work.model(seed=0), self._work.batches(0, techniques), techniques)

    def _steadiest_mode(self) -> Callable[[nn.Module], None]:
        """The one nearest to training that draws no random numbers. If all do, every step gets the same seed."""
        work = self._work
        if not work.check.has_dropout:
            return _dropout_layers_off
        source, model = work.batches(0, []), work.model(seed=0).to(work.device)
        for set_mode in (_dropout_layers_off, _only_statistics_on):
            set_mode(model.train())
            losses = []
            with suppress(Exception), torch.no_grad():  # A loss may work in training mode alone.
                for seed in range(2):
                    batch = source.decode(to_device(source.examples()[0].tensors, work.device), torch.contiguous_format)
                    seed_everything(seed)
                    losses.append(work.task.loss(model, batch).item())
                if math.isclose(*losses, rel_tol=1e-6):
                    return set_mode
        return _dropout_layers_off

    @contextmanager
    def _step(self, techniques: Sequence[str]) -> Iterator[TrainStep]:
        make_room(self._work)
        model = self._work.model(seed=0)
        self._set_mode(model)
        with without_tf32():
            yield self._work.step(model, self._work.batches(0, techniques), techniques)

    def _take(self, step: TrainStep, batch: Batch, number: int) -> float:
        seed_everything(number)
        started = clock(step.device)
        loss = step(batch, step.base_lr / 2**number).item()
        if number == 0:
            self.step_seconds = (clock(step.device) - started) * self._scale
        return loss


def _jittered(weights: Shelf, parameters: int, jitter: float) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each piece as it is, and as a step starts from it. The first are parameters, shaken alike each time."""
    random = torch.Generator().manual_seed(0)
    for number, piece in enumerate(weights):
        if jitter and number < parameters:
            yield piece, piece * (1 + jitter * torch.randn(piece.shape, generator=random))
        else:
            yield piece, piece


def _squares(
    true_start: torch.Tensor, our_start: torch.Tensor, true_end: torch.Tensor, our_end: torch.Tensor
) -> tuple[float, float]:
    """The squared norms of our change's error, and of the true change."""

    def change(start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
        # A mask of infinities has not changed, though infinity less itself is NaN.
        return (end.cpu().float() - start.float()).masked_fill(start.isinf(), 0)

    true = change(true_start, true_end)
    return float((change(our_start, our_end) - true).norm()) ** 2, float(true.norm()) ** 2


def _dropout_layers_off(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.eval()


def _only_statistics_on(model: nn.Module) -> None:
    """cuDNN's recurrent layers have no backward pass in evaluation mode."""
    for module in model.modules():
        if not isinstance(module, nn.modules.batchnorm._NormBase | nn.RNNBase):
            module.training = False
