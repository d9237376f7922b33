"""Learning rates as a function of the step, which is all that a graph and a resumed run need."""

import math
from collections.abc import Callable


def learning_rates(
    name: str,
    lr: float,
    epochs: float,
    steps_per_epoch: int,
    *,
    warmup: int = 0,
    eta_min: float = 0.0,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
    step_size: int | None = None,
    gamma: float = 0.1,
) -> Callable[[int], float]:
    """The curves of PyTorch's CosineAnnealingLR and OneCycleLR, per step, and of its StepLR, per epoch.

    In the first `warmup` steps the rate rises evenly to `lr`. The cosine then spans the steps that are left.
    """
    steps = round(epochs * steps_per_epoch)
    period = (step_size or math.ceil(epochs / 3)) * steps_per_epoch
    first, top = lr / div_factor, pct_start * steps - 1

    def one_cycle(step: int) -> float:
        if step < top:
            return _half_cosine(first, lr, step / top)
        return _half_cosine(lr, first / final_div_factor, (step - top) / (steps - 1 - top))

    curves: dict[str, Callable[[int], float]] = {
        "constant": lambda step: lr,
        "cosine": lambda step: _half_cosine(lr, eta_min, (step - warmup) / max(1, steps - warmup)),
        "one-cycle": one_cycle,
        "step": lambda step: lr * gamma ** (step // period),
    }
    if name not in curves:
        raise ValueError(f"'{name}' is not a schedule. Choose from: {', '.join(curves)}.")
    curve = curves[name]
    return lambda step: lr * (step + 1) / warmup if step < warmup else curve(step)


def _half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
