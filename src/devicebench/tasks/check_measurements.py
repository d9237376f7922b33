"""The check's measurements, which need passes that a plain loop would not take and so are allowed to fail."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from devicebench.devices.precision import CoarsestRounding
from devicebench.errors import attempt
from devicebench.fast.nested import copied
from devicebench.records import ModelCheck
from devicebench.tasks.example import CPU, Example, batch_of, example_batch, held_out_batch, parts_of
from devicebench.tasks.modes import DROPOUT, NORMS, is_random, steady_training_mode
from devicebench.tasks.predict import Predictor
from devicebench.tasks.task import Task

SPLIT_ROWS = 4
"""The size of the batches that are split in two, to see whether that changes the gradient."""
MOST_SPLITS = 16
SPLIT_FLOPS = 1e10
"""The arithmetic that may be spent on such batches. A large model gets fewer than `MOST_SPLITS`."""
SPLIT_LOSS_TOLERANCE = 1e-4
SPLIT_GRADIENT_TOLERANCE = 1e-3
GROSS_GRADIENT_ERROR = 0.2


def measure(task: Task, model: nn.Module, example: Example, check: ModelCheck) -> None:
    """Add each measurement to the check. One that fails is left blank."""
    with attempt(Exception):
        _count_flops(task, model, example, check)
    if not check.train_flops_per_item:
        check.notes.append("PyTorch's counter cannot count this model's arithmetic, so its GFLOP/s are blank.")
    check.trains_on_one_row = False
    with attempt(Exception):  # BatchNorm fails where it gets one value per channel.
        _try_one_row(task, model, check)
        check.trains_on_one_row = True
    if task.experiment.source_file:  # The built-in models and the zoos' take rows one by one.
        with attempt(Exception):
            _try_splitting(task, model, example, check)
    if task.experiment.kind.has_own_functions:
        with attempt(Exception):
            check.generates = _generates(task, model)


def _count_flops(task: Task, model: nn.Module, example: Example, check: ModelCheck) -> None:
    """Record the arithmetic per item of a forward pass, and of a forward and a backward pass together."""
    with FlopCounterMode(display=False) as counter:
        loss = task.loss(model, copied(example.decoded))
        forward_flops = counter.get_total_flops()
        loss.backward()
    items = example.items or 1
    check.forward_flops_per_item = forward_flops / items
    check.train_flops_per_item = counter.get_total_flops() / items


def _try_one_row(task: Task, model: nn.Module, check: ModelCheck) -> None:
    """Take a training pass on a single row, which is also the likeliest to leave a routed or skipped layer out."""
    model.zero_grad()
    task.loss(model, example_batch(task, rows=1).decoded).backward()
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.grad is None:
            check.has_unused_parameters = True


def _try_splitting(task: Task, model: nn.Module, example: Example, check: ModelCheck) -> None:
    """Record whether splitting a batch changes its gradient. That shows only in a mode where nothing is random."""
    if not task.draws_by_batch():
        # Attention and `F.dropout` draw in training mode too, so the second choice is to turn every layer off.
        for layers_off in (DROPOUT | NORMS, nn.Module):
            with steady_training_mode(model, layers_off), attempt(Exception):
                if not _is_loss_random(task, model, example):
                    check.split_error = _split_error(task, model, check.train_flops_per_item * example.items)
                    return
    if task.experiment.micro_batches > 1:
        check.notes.append("The loss or its batches are random, so splitting a batch could not be tested.")


def _split_error(task: Task, model: nn.Module, example_flops: float) -> float | None:
    """Return how far a split batch's gradient is from the whole batch's, if it is further than rounding explains."""
    splits = SPLIT_ROWS
    if example_flops:
        affordable = int(SPLIT_FLOPS / example_flops)
        splits = max(1, min(MOST_SPLITS, affordable))
    random = np.random.default_rng(0)
    with CoarsestRounding() as rounding:
        task.loss(model, example_batch(task).decoded)
    for _ in range(splits):
        rows = random.integers(task.epoch_rows, size=SPLIT_ROWS)
        whole = batch_of(task, rows)
        halves = parts_of(task, rows, 2)
        if not whole.items:
            continue
        loss_error, gradient_error = _errors_of_parts(task, model, whole, halves)
        if not _is_beyond_rounding(loss_error, gradient_error, rounding.epsilon):
            continue
        # A loss that counts its calls differs even from itself, and then nothing can be said.
        own_loss_error, own_gradient_error = _errors_of_parts(task, model, whole, [whole])
        if _is_beyond_rounding(own_loss_error, own_gradient_error, rounding.epsilon):
            return None
        return gradient_error
    return None


def _is_beyond_rounding(loss_error: float, gradient_error: float, epsilon: float) -> bool:
    """Return whether these relative errors are too large for rounding at this precision.

    Rounding can flip a ReLU, which moves the gradient but not the loss. So a moderate error must show in both.
    """
    if gradient_error > max(GROSS_GRADIENT_ERROR, 100 * epsilon):
        return True
    return loss_error > max(SPLIT_LOSS_TOLERANCE, 10 * epsilon) and gradient_error > SPLIT_GRADIENT_TOLERANCE


def _errors_of_parts(task: Task, model: nn.Module, whole: Example, parts: list[Example]) -> tuple[float, float]:
    """Return the relative errors of the parts' combined loss and gradient, against the whole batch's.

    The parts' gradients are subtracted from the whole's where it lies, so that none has to be copied.
    """

    def backward(example: Example, weight: float) -> float:
        loss = task.loss(model, copied(example.decoded)) * weight
        loss.backward()
        return loss.item()

    model.zero_grad()
    whole_loss = backward(whole, 1)
    whole_norm = _gradient_norm(model)

    items = sum(part.items for part in parts)
    negated_losses = []
    for part in parts:
        if part.items:
            negated_losses.append(backward(part, -part.items / items))
    loss_error = abs(whole_loss + sum(negated_losses)) / max(abs(whole_loss), 1e-12)
    gradient_error = _gradient_norm(model) / max(whole_norm, 1e-12)
    return loss_error, gradient_error


def _gradient_norm(model: nn.Module) -> float:
    """Return the norm of all of the model's gradients together."""
    norms = []
    for parameter in model.parameters():
        if parameter.grad is not None:
            norms.append(float(parameter.grad.norm()))
    return math.hypot(*norms)


def _is_loss_random(task: Task, model: nn.Module, example: Example) -> bool:
    """Return whether two seeds give the same batch different losses."""
    return is_random(lambda: task.loss(model, copied(example.decoded)).item())


def _generates(task: Task, model: nn.Module) -> bool:
    """Return whether `predict` runs a layer more often than the loss does, as generating text does."""

    def count_layer_calls(function: Callable[[nn.Module, Any], Any]) -> Counter[nn.Module]:
        calls: Counter[nn.Module] = Counter()
        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: calls.update([module])))
            function(model, held_out_batch(task))
        return calls

    with Predictor(task, model, CPU).evaluating():
        held_out_loss = task.scoring_functions()[0]
        in_loss = count_layer_calls(held_out_loss)
        in_predict = count_layer_calls(task.predict)
    return any(count > max(1, in_loss[module]) for module, count in in_predict.items())
