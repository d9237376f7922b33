"""The check of a training step with techniques against the plain eager step, tensor by tensor."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from devicebench.config.techniques import TECHNIQUES, Effect
from devicebench.devices.runtime import without_tf32
from devicebench.errors import attempt
from devicebench.fast import Batch, TrainStep
from devicebench.fast.fused import STOCK
from devicebench.fast.graph import REHEARSALS
from devicebench.fast.nested import are_equal, to_device
from devicebench.fast.randomness import seed_everything
from devicebench.fast.source import BatchSource
from devicebench.fast.spilled import SpilledTensors, fill, pieces
from devicebench.fast.stopwatch import clock
from devicebench.measure.differences import LIMITS, norm_of
from devicebench.measure.room import make_room
from devicebench.measure.step_errors import (
    Differs,
    Errors,
    PlainStep,
    compare_changes,
    compare_gradients,
    describe_error,
    gradients_of,
    refuse_unless_roughly_alike,
    starting_pieces,
)
from devicebench.measure.tuner import HALF_PRECISIONS, without_half_precision
from devicebench.tasks.modes import dropout_layers_off, is_random, only_statistics_on
from devicebench.tasks.task import spread_over
from devicebench.tasks.workload import Workload

CPU_BATCH = 8
STAND_IN_LR = 1e-3
"""The learning rate for an optimizer that leaves its rate to a scheduler, and starts at 0."""
JITTER = 2**-19
"""The relative change of the weights that shows how a model magnifies rounding: some units in fp32's last place."""
LEAST_PATIENCE_SECONDS = 10.0


class Verifier:
    """A verifier that takes two full batches and a short one, each with another learning rate and with dropout off.

    Before each step the weights are set to the plain step's, so that rounding cannot build up.
    """

    def __init__(self, work: Workload) -> None:
        self._work = _on_three_batches(work)
        self._scale = work.order.batch_size / self._work.order.batch_size
        self._set_mode = self._steadiest_mode()
        self.step_seconds = math.inf
        """A rough time for a step at the real batch size, under the techniques last checked."""
        self._plain: dict[int, list[PlainStep]] = {}
        """The plain steps, by the number of warm-up passes before them."""
        self._own_errors: dict[int, Errors] = {}
        """The errors of the plain steps with jittered weights, by the number of warm-up passes before them."""
        self._plain_steps(self._warm_up_passes([]))

    def verify_last(self, techniques: list[str]) -> list[str]:
        """Run the checks that the last of these techniques calls for, and return the techniques if they pass."""
        newest = TECHNIQUES[techniques[-1]]
        if newest.name == "keep_memory":  # It computes nothing.
            return techniques
        if newest.changes == (Effect.BATCHES,):
            self.verify_batches(techniques)
            return techniques
        self.verify(techniques)
        if HALF_PRECISIONS.intersection(techniques[:-1]):  # 16 bits allow only a loose check.
            self.verify(without_half_precision(techniques))
        if Effect.FORWARD in newest.changes and self._work.check.has_dropout:
            self.try_in_training_mode(techniques)
        return techniques

    def verify(self, techniques: Sequence[str]) -> None:
        """Raise Differs unless steps with these techniques give the plain step's loss, gradients and weights."""
        passes = self._warm_up_passes(techniques)
        errors = self._errors(techniques, passes)
        if HALF_PRECISIONS.intersection(techniques):
            refuse_unless_roughly_alike(errors)
            return
        for (quantity, name), step_errors in errors.items():
            limit = LIMITS[quantity]
            if limit.is_kept(step_errors):
                continue
            if passes not in self._own_errors:  # Deep untrained networks magnify rounding.
                self._own_errors[passes] = self._errors([], passes, JITTER)
            own_error = max(self._own_errors[passes].get((quantity, name), [0.0]))
            if not limit.is_kept(step_errors, own_error):
                raise Differs(describe_error(quantity, name, max(step_errors)))

    def verify_batches(self, techniques: Sequence[str]) -> None:
        """Raise Differs unless these techniques give the plain loader's batches.

        That is enough for a technique that changes only where batches come from, and spares a large model its steps.
        """
        started = time.perf_counter()
        plain = _decoded_batches(self._work.batches(0, []))
        # A fork has none of its parent's threads, so a dataset that waits for one of them would wait for ever.
        self._work.task.loader_timeout = LEAST_PATIENCE_SECONDS + 10 * (time.perf_counter() - started)
        ours = _decoded_batches(self._work.batches(0, techniques))
        # Data that cannot be seeded has no signature, and differs even from itself.
        is_repeatable = self._work.check.data_signature or self._work.experiment.kind.has_prepared_data
        if is_repeatable and not are_equal(ours, plain):
            raise Differs("its batches are not the plain loader's")

    def try_in_training_mode(self, techniques: Sequence[str]) -> None:
        """Warm up a step with dropout on, since a model may then take paths that `verify` does not."""
        make_room(self._work)
        model = self._work.model(seed=0)
        step = self._work.step(model, self._work.batches(0, techniques), techniques)
        step.warm_up()

    def _warm_up_passes(self, techniques: Sequence[str]) -> int:
        """Return the number of passes that come before the compared one. A graph's steps must be replays by then."""
        if "cuda_graph" in techniques:
            return REHEARSALS + 1
        if self._work.check.sets_itself_up:
            return 1
        return 0

    def _plain_steps(self, warm_up_passes: int) -> list[PlainStep]:
        """Return the plain steps that follow so many warm-up passes. They are taken only once."""
        if warm_up_passes in self._plain:
            return self._plain[warm_up_passes]
        found = []
        with self._warm_step([], warm_up_passes) as step:
            before = SpilledTensors(step.model_tensors())
            for number, batch in enumerate(step.batches.epoch(0)):
                loss = self._take_step(step, batch, number)
                after = SpilledTensors(step.model_tensors())
                gradients = gradients_of(step.model)
                norm = norm_of(pieces(gradients.values()))
                found.append(PlainStep(before, after, loss, SpilledTensors(gradients.values()), list(gradients), norm))
                before = after
                del gradients
        self._plain[warm_up_passes] = found
        return found

    def _errors(self, techniques: Sequence[str], warm_up_passes: int, jitter: float = 0.0) -> Errors:
        """Take each step with these techniques from where the plain step started, and return how far off it ends."""
        errors: Errors = defaultdict(list)
        plain_steps = self._plain_steps(warm_up_passes)
        with self._warm_step(techniques, warm_up_passes) as step:
            for number, (batch, plain) in enumerate(zip(step.batches.epoch(0), plain_steps, strict=True)):
                our_starts = (ours for _, ours in starting_pieces(step.model, plain, jitter))
                fill(step.model_tensors(), our_starts)
                loss = self._take_step(step, batch, number)
                if not (math.isnan(loss) and math.isnan(plain.loss)):  # Both are NaN where all labels are ignored.
                    errors["loss", ""].append(abs(loss - plain.loss) / max(abs(plain.loss), 0.01))
                # The parameters show the gradients of the graph that was captured last, which is the full batch's.
                shows_gradients = "cuda_graph" not in techniques or batch.size == step.batches.order.batch_size
                if shows_gradients:
                    compare_gradients(step.model, plain, errors)
                compare_changes(step.model, plain, jitter, errors, shows_gradients)
            step.refuse_unused_techniques()
        return errors

    def _steadiest_mode(self) -> Callable[[nn.Module], None]:
        """Return the function that sets the mode nearest to training in which the model draws no random numbers.

        If it draws them in every mode, the steps stay comparable because each gets the same seed as the plain one.
        """
        work = self._work
        if not work.check.has_dropout:
            return dropout_layers_off
        source = work.batches(0, [])
        model = work.model(seed=0)
        model.to(work.device)

        def loss() -> float:
            batch = source.decode(to_device(source.examples()[0].tensors, work.device), torch.contiguous_format)
            return work.task.loss(model, batch).item()

        for set_mode in (dropout_layers_off, only_statistics_on):
            set_mode(model)
            with attempt(Exception), torch.no_grad():  # A loss may work in training mode alone.
                if not is_random(loss):
                    return set_mode
        return dropout_layers_off

    @contextmanager
    def _warm_step(self, techniques: Sequence[str], warm_up_passes: int) -> Iterator[TrainStep]:
        """Yield a step with these techniques on a new model, after its warm-up passes and with TF32 off."""
        make_room(self._work)
        model = self._work.model(seed=0)
        self._set_mode(model)
        with without_tf32():
            step = self._work.step(model, self._work.batches(0, techniques), techniques)
            if type(step.optimizer) in STOCK and "fused_optimizer" not in techniques:
                for group in step.optimizer.param_groups:
                    group["foreach"] = False  # That form of SGD overwrites the gradients, which are to be compared.
            warm_up_batches: list[Batch] = []
            for _ in range(warm_up_passes):
                warm_up_batches.extend(reversed(step.batches.examples()))
            while warm_up_batches:  # Each is let go once it is used, so that it takes no memory beside the steps.
                seed_everything(0)
                step(warm_up_batches.pop(0), 0.0)
            yield step

    def _take_step(self, step: TrainStep, batch: Batch, number: int) -> float:
        """Take the step with this number and return its loss. Its time becomes the estimate of a step's time."""
        seed_everything(number)
        learning_rate = (step.base_lr or STAND_IN_LR) / 2**number
        started = clock(step.device)
        loss = step(batch, learning_rate).item()
        # The very first step is a cold one, so the second replaces its time.
        if number < 2 and batch.size == step.batches.order.batch_size:
            self.step_seconds = (clock(step.device) - started) * self._scale
        return loss


def _on_three_batches(work: Workload) -> Workload:
    """Return the workload cut down to two full batches and a short one, with rows from all over the training set."""
    order = work.order
    size = order.batch_size
    if work.task.needs_whole_batches:
        last_size = order.share(order.example_steps()[-1]).size
    else:
        if not work.runtime.is_accelerator:  # Large models are slow there, and no technique depends on the size.
            size = min(size, max(CPU_BATCH, 2 * order.micro_batches))
        last_size = min(size, max(2 * order.micro_batches, size // 2))
    count = min(order.epoch_rows, 2 * size + last_size)
    if count > size > 1 and count % size == 1:  # BatchNorm cannot train on one row.
        count -= 1
    task = work.task.trained_on(spread_over(order.count, count))
    return replace(work, task=task, order=replace(order, count=count, batch_size=size, steps=None, drop_last=False))


def _decoded_batches(source: BatchSource) -> list[Any]:
    """Return every micro-batch of the first epoch, as the model would get it."""
    parts = []
    for batch in source.epoch(0):
        for part in batch.parts:
            parts.append(to_device(part.tensors, source.device))
    return [source.decode(part, torch.contiguous_format) for part in parts]
