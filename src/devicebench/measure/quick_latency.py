"""A quick timing of a trained model's answers."""

import numpy as np

from devicebench.devices.clock import median_seconds
from devicebench.fast.nested import copied, to_host
from devicebench.tasks.predict import Predictor

SECONDS = 0.04


def measure_inference(predictor: Predictor, rows: int) -> tuple[float, float]:
    """Return the seconds that a batch of so many rows takes eagerly, from host to host, and its units of work."""
    task = predictor.task
    with task.running("making a batch"):
        held_out, items = task.held_out(np.arange(rows) % task.info.test_count)

    def answer() -> None:
        # A task's function may change its batch.
        to_host(task.predict(predictor.model, predictor.on_device(copied(held_out))))

    with predictor.evaluating():
        return median_seconds(answer, predictor.device, SECONDS), items
