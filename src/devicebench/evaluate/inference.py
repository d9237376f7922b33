"""How fast a trained model answers."""

import numpy as np
import torch

from devicebench.devices.runtime import median_seconds
from devicebench.workload.predict import Predictor

SECONDS = 0.1


def measure_inference(predictor: Predictor, images: np.ndarray) -> tuple[float, float]:
    """Seconds for one image, and images per second at the training batch size.

    Both run from uint8 images on the host to classes on the host, eagerly.
    """

    def seconds_for(count: int) -> float:
        batch = torch.from_numpy(images[np.arange(count) % len(images)])
        return median_seconds(lambda: predictor.forward(batch).argmax(1).cpu(), predictor.device, SECONDS)

    return seconds_for(1), predictor.batch_size / seconds_for(predictor.batch_size)
