"""Modes between `train()` and `eval()`, for passes that must be repeatable or leave no trace."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from devicebench.fast.randomness import seed_everything

DROPOUT = nn.modules.dropout._DropoutNd
NORMS = nn.modules.batchnorm._NormBase


@contextmanager
def steady_training_mode(model: nn.Module, off: Any = DROPOUT | NORMS) -> Iterator[None]:
    """Put the model in training mode for the block, except for the kinds of layer in `off`.

    By default dropout is off and BatchNorm learns nothing. Only the flags change, so a `train` method of the user's
    sees nothing of it.
    """
    flags = [(module, module.training) for module in model.modules()]
    for module, _ in flags:
        module.training = not isinstance(module, off)
    try:
        yield
    finally:
        for module, training in flags:
            module.training = training


def dropout_layers_off(model: nn.Module) -> None:
    """Put the model's dropout layers in evaluation mode."""
    for module in model.modules():
        if isinstance(module, DROPOUT):
            module.eval()


def only_statistics_on(model: nn.Module) -> None:
    """Put every layer in evaluation mode but those that keep statistics, such as BatchNorm.

    cuDNN's recurrent layers stay on too, since they have no backward pass in evaluation mode.
    """
    for module in model.modules():
        if not isinstance(module, NORMS | nn.RNNBase):
            module.training = False


def is_random(loss: Callable[[], float]) -> bool:
    """Return whether two seeds give losses that differ by more than rounding."""
    losses = []
    for seed in range(2):
        seed_everything(seed)
        losses.append(loss())
    return not all(map(math.isnan, losses)) and not math.isclose(*losses, rel_tol=1e-6)
